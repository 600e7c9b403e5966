"""Getting the agent to run on a host that has only sshd and Python.

Three stages: a fixed command line that finds Python; the loader, sent on stdin; and the agent itself, which is sent
only if the host has not cached it.
"""

import binascii
import functools
import hashlib
import importlib.util
import marshal
import re
import zlib
from pathlib import Path

from fleetctl.errors import FleetError

NO_PYTHON = "fleetctl-found-no-python"
_AGENT = Path(__file__).parent.parent / "agent"
_PYTHONS = (
    "python3 /usr/bin/python3 /opt/conda/bin/python3 /venv/main/bin/python3 ~/miniconda3/bin/python3 "
    "~/miniforge3/bin/python3 ~/anaconda3/bin/python3 ~/mambaforge/bin/python3 /opt/miniconda3/bin/python3 "
    "/opt/miniforge3/bin/python3 /opt/anaconda3/bin/python3 /usr/local/bin/python3.? /usr/local/bin/python3.?? "
    "/usr/bin/python3.? /usr/bin/python3.?? ~/.pyenv/versions/3*/bin/python3 ~/.local/share/uv/python/*/bin/python3"
)
_FIRST_STAGE = "import sys;sys.version_info<(3,8) and sys.exit(97);r=sys.stdin.buffer;exec(r.read(int(r.readline())))"


def script(python: str | None) -> str:
    """The sh script that finds Python and starts the first stage.

    It contains no single quote, backslash, `!` or newline, so that fish and tcsh pass it on unchanged.
    """
    if python and re.search(r"""['"\\!$`\n]""", python):
        raise FleetError("python", "the path in `python` holds a character that shells treat specially", "use a link")
    candidates = _PYTHONS if python is None else f'~/"{python[2:]}"' if python.startswith("~/") else f'"{python}"'
    # Status 97 means that this Python is too old, and 126 or 127 that it is missing or broken. In those cases nothing
    # has read stdin yet, so the next candidate can be tried.
    return (
        f'for p in {candidates}; do command -v "$p" >/dev/null || continue; "$p" -Xutf8 -ISc "{_FIRST_STAGE}"; '
        f"case $? in 97|126|127) ;; *) exit;; esac; done; echo {NO_PYTHON}"
    )


def command(python: str | None, first: str = "") -> str:
    """The script, wrapped so that any login shell can run it. `first` is more script, which goes before it."""
    return f"sh -c '{first}{script(python)}'"


@functools.cache
def _sources() -> dict[str, bytes]:
    modules = {
        "agent" if path.stem == "__init__" else f"agent.{path.stem}": path.read_bytes()
        for path in sorted(_AGENT.glob("*.py"))
        if path.stem != "messages"
    }
    spec = importlib.util.find_spec("pynvml")
    if spec and spec.origin:
        origin = Path(spec.origin)
        # The deprecated `pynvml` distribution can shadow NVIDIA's pynvml.py with a package of the same name.
        origin = origin.parent.with_suffix(".py") if origin.stem == "__init__" else origin
        if origin.is_file():
            modules["pynvml"] = origin.read_bytes()
    return modules


@functools.cache
def digest() -> str:
    """Identifies the payload in a host's cache. It hashes the inputs, so a cache hit needs no trimming."""
    trimmer = Path(__file__).with_name("trim.py").read_bytes()
    return hashlib.sha256(b"\0".join([trimmer, *_sources().values()])).hexdigest()[:24]


def loader(token: str, timeout_s: float) -> bytes:
    """The second stage. It runs the cached agent, or asks for the payload."""
    source = _sources()["agent.loader"] + f"\nboot({token!r}, {digest()!r}, {timeout_s!r})\n".encode()
    return b"%d\n%b" % (len(source), source)


@functools.cache
def payload() -> bytes:
    """The third stage: the agent's modules and the needed part of pynvml, compressed."""
    from fleetctl.transport.trim import attributes_used, trim

    modules = {name: source for name, source in _sources().items() if name != "agent.loader"}
    if "pynvml" in modules:
        used = attributes_used(modules["agent.nvml"], "pynvml")
        # pynvml creates its exception classes on import, one for each constant named NVML_ERROR_*.
        modules["pynvml"] = trim(modules["pynvml"], used, keep_prefix="NVML_ERROR_")
    # Every Python 3 can read version 2 of the marshal format.
    return b"#" + binascii.b2a_base64(zlib.compress(marshal.dumps(modules, 2)))
