"""The command line's declarations and its tables."""

import re
import subprocess
import sys

import pytest
import yaml
from rich.cells import cell_len

import fleetctl
from fleetctl import Gpu, HostReport, Problem, Report, Step, Summary, Worker, inventory
from fleetctl.cli import fleetctl as commands
from fleetctl.cli.render import problems, steps
from fleetctl.cli.render.gpus import gpu_table
from fleetctl.cli.render.hosts import host_table
from fleetctl.cli.render.lines import SYMBOLS_TO_ASCII
from fleetctl.cli.render.tables import table
from fleetctl.cli.render.workers import ps
from fleetctl.commands.init import init
from tests.driver import ROOT


def test_every_public_name_can_be_imported():
    assert all(isinstance(getattr(fleetctl, name), type) for name in fleetctl.__all__)


def test_every_command_and_flag_is_in_the_docs():
    text = (ROOT / "docs/commands.md").read_text()
    documented = set(re.findall(r"--[a-z-]+", text))
    for name, command in commands.commands.items():
        assert f"`{name}" in text or command.hidden
        for leaf in getattr(command, "commands", {name: command}).values():
            flags = [flag for parameter in leaf.params for flag in parameter.opts if flag.startswith("--")]
            assert [flag for flag in flags if flag not in documented] == []


@pytest.mark.parametrize(
    "command",
    ["null", "~", "no", "0123", "- a", "*a", "{worker}", "a: b", "a #b", "'a' \"b\"", "a\n  b\n", "a\tb", "a\u2028b", "训练 🚀", "word " * 40],
)  # fmt: skip
def test_init_keeps_any_command_as_it_was_typed(tmp_path, command):
    starter = init(str(tmp_path / "inventory.yaml"), [], None, command, force=False, dry_run=False)
    assert inventory.load(starter.path).pools[0].command == command
    assert yaml.safe_load(starter.text)["pools"]["work"]["command"] == command


def big_report(size, model="RTX PRO 6000 Blackwell Server Edition"):
    hosts = []
    for number in range(size):
        name = f"nc-{number:03}"
        gpu = {
            "uuid": "u",
            "model": model,
            "total_mib": 97887,
            "used_mib": 11200,
            "util": 96,
            "others_mib": 0,
            "target": 4,
        }
        facts = {"pid": 1234567, "port": None, "adopted": False, "outdated": True, "restarts": 12, "exit_code": 1}
        workers = [
            Worker(name=name + letter, pool="encode", gpus=(0,), state=state, age_s=9, used_mib=None, **facts)
            for letter, state in zip("abcd", ["running"] * 3 + ["backoff"], strict=True)
        ]
        started = [
            Step(action="start", pool="encode", worker=w.name, gpus=(0,), reason="0 of 4 running", ok=True)
            for w in workers
        ]
        where = {"name": name, "address": "203.0.113.9", "port": 22, "user": "root", "tags": (), "usd_per_hour": 0.7}
        found = {"gpus": (Gpu(index=0, problem=None, **gpu),), "workers": tuple(workers), "steps": tuple(started)}
        hosts.append(
            HostReport(
                **where,
                **(
                    {"state": "up", **found} if number % 10 else {"state": "unreachable", "reason": "no answer in 15 s"}
                ),
            )
        )
    errors = [
        Problem("unreachable", "no answer in 15 s", host.name, "check it") for host in hosts if host.state != "up"
    ]
    total = Summary(
        pool="encode",
        model=model,
        hosts=size,
        gpus=size,
        running=size * 3,
        target=size * 4,
        started=4,
        usd_per_hour=1400.5,
    )
    return Report(ok=False, errors=tuple(errors), hosts=tuple(hosts), summary=(total,))


def text_of(lines):
    return ["".join(text for text, _ in line) for line in lines]


@pytest.mark.parametrize("size", [3, 200])
@pytest.mark.parametrize("model", ["L4", "RTX PRO 6000 Blackwell Max-Q Workstation Edition"])
def test_every_view_fits_in_80_columns(size, model):
    report = big_report(size, model)
    drawn = [
        ps(report, 80, None),
        gpu_table(report, 80),
        host_table(report, 80),
        steps.changes(report, 80, False),
    ]
    for lines in map(text_of, [*drawn, problems.grouped(report.errors, 80)]):
        assert max(map(len, lines)) <= 80, max(lines, key=len)
        assert all(line == line.rstrip() for line in lines)


def test_200_hosts_stay_readable():
    report = big_report(200, "RTX 4090")
    rows = text_of(ps(report, None, None))
    assert [row.split()[0] for row in rows if row.startswith("nc-")] == [host.name for host in report.hosts]
    assert len(rows) < 210
    changes = text_of(steps.changes(report, 80, False))
    assert changes[1].split()[:4] == ["RTX", "4090", "started", "720"] and changes[-1] == "Started 720 workers."
    assert len(changes) < 12
    assert "\n".join(text_of(problems.grouped(report.errors, 80))).count("no answer") == 1


def test_columns_line_up_beside_wide_and_combining_characters():
    rows = [["训练", "1"], ["cafe\u0301", "2"], ["plain", "3"]]
    assert text_of(table(["NAME", "N"], rows, None)) == ["NAME   N", "训练   1", "cafe\u0301   2", "plain  3"]


def test_wide_characters_are_cut_and_wrapped_to_the_terminal():
    lines = text_of(table(["MODEL|cut", "WHY"], [["模型" * 20, "显存不足 " * 12]], 40))
    assert max(map(cell_len, lines)) <= 40
    assert "模…" in lines[1] or "型…" in lines[1]
    assert "".join(lines).count("显存不足") == 12


def test_a_table_of_ascii_and_bars_does_not_import_rich():
    script = """if True:
        import sys
        from fleetctl.cli.render.lines import bar, sparkline
        from fleetctl.cli.render.tables import table
        assert table(["A|cut", "B", "C"], [["a" * 90, bar(0.45, 10, "green"), sparkline([1, None, 99])]], 40)
        assert "rich" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)
    assert {cell_len(chr(symbol)) for symbol in SYMBOLS_TO_ASCII} == {1}
