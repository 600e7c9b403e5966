"""Cutting pynvml down to what the agent uses."""

import ast
import sys
import types
from pathlib import Path

import pynvml
import pytest

from fleetctl.transport.trim import attributes_used, trim
from tests.driver import ROOT

CASES = {
    "what a used name needs is kept, in order": ("a = 1\nb = 2\nused = a\n", "a = 1\nused = a\n"),
    "an unused import goes": ("import os\nimport re as r\nused = r\n", "import re as r\nused = r\n"),
    "a star import stays": ("from os import *\na = 1\n", "from os import *\n"),
    "a prefix keeps a name": ("KEEP_A = 1\nb = 2\n", "KEEP_A = 1\n"),
    "a call stays with what it needs": ("def f(): pass\ndef g(): pass\nf()\n", "def f(): pass\nf()\n"),
    "a decorator stays with its function": ("d = id\n@d\ndef a(): pass\n@d\ndef used(): pass\n", "d = id\n@d\ndef used(): pass\n"),
    "a string is not code": ("a = 1\nused = '''\na = 2\n'''\n", "used = '''\na = 2\n'''\n"),
    "statements on one line are separate": ("a = 'é'; used = 2; b = a\n", "used = 2\n"),
}  # fmt: skip


@pytest.mark.parametrize(("source", "expected"), CASES.values(), ids=CASES)
def test_trim(source, expected):
    assert trim(source.encode(), {"used"}, "KEEP_").decode() == expected


def test_trimmed_pynvml_is_small_and_has_all_that_the_agent_uses(monkeypatch):
    source = Path(pynvml.__file__).read_bytes()
    used = attributes_used((ROOT / "fleetctl/agent/nvml.py").read_bytes(), "pynvml")
    trimmed = trim(source, used, "NVML_ERROR_")
    module = types.ModuleType("trimmed")
    monkeypatch.setitem(sys.modules, "trimmed", module)
    exec(compile(ast.parse(trimmed, feature_version=(3, 8)), "trimmed", "exec"), vars(module))
    assert "nvmlDeviceGetMemoryInfo" in used
    assert used <= vars(module).keys()
    assert len(trimmed) < len(source) / 10
