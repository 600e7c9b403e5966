"""When a shell command has failed. Each case of the table is a pool, so that one `top-up` runs them all."""

import os
import re
import venv

from tests.driver import acted, codes, job_of, pool
from tests.lab import until
from tests.shell_commands import CASES, FILES, LEFT, PROGRAMS

NO_BASH = {"shell": "/bin/sh", "late": "mount --bind /dev/null /usr/bin/bash"}


def furnish(folder):
    for name, text in FILES.items():
        (folder / name).write_text(text)
    for name, text in PROGRAMS.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    venv.create(folder / "venv", symlinks=True)


def run_table(ctl, host, folder, workdir, cases, strict, path):
    """For each case: its status, its notes, and what it printed."""
    names = {name: f"{strict}{number}" for number, name in enumerate(cases)}
    shared = {"per_host": 1, "restart": "never", "settle": 0, "adopt": False, "workdir": workdir, "log": "{pool}.log"}
    shared |= {"env": {"PATH": f"{workdir}:{path}"}, "strict": strict}
    pools = {
        names[name]: {"command": case.command, "activate": case.activate, **shared} for name, case in cases.items()
    }
    ctl.write(host, pools=pools)
    ctl("top-up", status=None)

    def ended():
        report = ctl.json("ps", status=None)
        workers = {worker["pool"]: worker for worker in report["hosts"][0]["workers"] if worker["pool"] in pools}
        return all(worker["state"] in ("finished", "failed") for worker in workers.values()) and (report, workers)

    report, workers = until(ended, 60)
    results = {}
    for name, label in names.items():
        worker = workers[label]
        status = LEFT if (worker["state"], worker["exit_code"]) == ("failed", 0) else worker["exit_code"]
        assert (worker["state"] == "finished") == (status == 0)
        notes = [note for note in report["notes"] if f"pool {label}," in note]
        results[name] = status, notes, re.sub(r"(?m)^\[fleetctl.*\n", "", (folder / f"{label}.log").read_text())
    return results


def test_the_table_in_bash(ctl, tmp_path):
    folder = tmp_path / "app"
    folder.mkdir()
    furnish(folder)
    path = os.environ["PATH"]
    own, unset, strict = (run_table(ctl, "local", folder, str(folder), CASES, s, path) for s in (False, None, True))
    wrong = []
    for name, case in CASES.items():
        status = case.own if case.unset is None else case.unset
        statuses = [case.own, status, status if case.strict is None else case.strict]
        notes, printed = unset[name][1], own[name][2]
        # Bash quotes its own command line in a syntax error, and may or may not see a leftover job being ended.
        unsteady = name == "a syntax error" or status == LEFT
        rules = {
            "statuses": [own[name][0], unset[name][0], strict[name][0]] == statuses,
            "note": any(case.note in note for note in notes) if case.note else not notes,
            "no note when off": not own[name][1],
            "strict's note": bool(strict[name][1]) == bool(notes),
            # The checks must not change what a command prints, except by stopping it.
            "output": unset[name][2] == printed or unsteady,
            "strict's output": strict[name][2] == printed or unsteady or case.strict is not None,
            "strict stops": case.strict is None or "b\n" not in strict[name][2],
        }
        wrong += [(name, rule, own[name], unset[name], strict[name]) for rule, kept in rules.items() if not kept]
    assert not wrong, "\n".join(map(str, wrong))


def test_without_bash_the_shells_own_rule_applies_and_strict_is_refused(lab, ctl):
    host = lab.add(**NO_BASH)
    furnish(host.folder / "srv/app")
    cases = {name: case for name, case in CASES.items() if case.posix}
    for strict in (False, None):
        results = run_table(ctl, host, host.folder / "srv/app", "/srv/app", cases, strict, "/usr/bin:/bin")
        assert {name: result[0] for name, result in results.items()} == {name: c.own for name, c in cases.items()}
        noted = {name for name, result in results.items() if any("has no bash" in note for note in result[1])}
        assert noted == set() if strict is False else noted >= {name for name, case in cases.items() if case.note}
    ctl.write(host, encode=pool(strict=True, activate="true\ntrue"), jobs={"j": {"command": "true", "strict": True}})
    for command in (["top-up"], ["doctor"], ["run", "j"]):
        assert "`strict: true`, which needs bash" in ctl(*command, status=1).output
    assert host.workers() == []
    assert "ran" in ctl("exec", "--pool", "encode", "--", "echo ran").stdout


def test_a_checked_worker_keeps_its_pid_and_its_notes_hold_no_secret(lab, ctl):
    host = lab.add()
    command = 'ls "/$TOKEN" FAKE-SECRET-1 2>/dev/null\npython3 worker.py --worker-id {worker}'
    ctl.env["TOKEN"] = "FAKE-SECRET-1"
    ctl.write(host, encode=pool(command=command, secrets=["TOKEN"]))
    ctl("top-up")
    until(lambda: len(host.workers()) == 2)
    report = ctl.json("ps")
    note = 'line 1 of `command` (ls "/$TOKEN" *** 2>/dev/null) exited with status 2'
    assert report["notes"] == [f"nc-048a, nc-048b: In the pool encode, {note}."]
    assert note in ctl("logs", "nc-048a").stdout
    assert {worker["pid"] for worker in report["hosts"][0]["workers"]} == {worker.pid for worker in host.workers()}
    assert not any("FAKE-SECRET" in path.read_text() for path in host.state("workers/*"))
    ctl.write(host, encode=pool(command=command, secrets=["TOKEN"], strict=False))
    assert acted(ctl.json("restart", "--outdated"), "start") == ["nc-048a", "nc-048b"]
    assert ctl.json("ps")["notes"] == []


def test_a_setup_stops_at_every_kind_of_failing_line(lab, ctl):
    host = lab.add()
    setups = {
        "and": ("false && make\ntouch {pool}", None, "exited with status 1"),
        "piped": ("ls /missing | cat\ntouch {pool}", None, "exited with status 2"),
        "left": ("sleep 600 &", None, "keep the command in the foreground"),
        "off": ("false && make\nfalse | cat\ntouch {pool}", False, None),
        "allowed": ("set +e\nfalse && make\nset -e\n[ -f no ] && make\nyes | head -1\ntouch {pool}", True, None),
    }
    keys = {"per_host": 1, "activate": "ls {pool}\ntrue"}
    ctl.write(host, pools={name: pool(setup=row[0], strict=row[1], **keys) for name, row in setups.items()})
    report = ctl.json("top-up", status=1)
    assert codes(report) == [("nc-048", "setup_failed")] * 3
    for name, (_, _, failure) in setups.items():
        assert host.path(f"/srv/app/{name}").exists() == (failure is None)
        assert not failure or any(re.search(f"of {name} .*{failure}", error["message"]) for error in report["errors"])
    assert "nc-048: In the setup of and, line 1 of `setup` (false) exited with status 1." in report["notes"]


def test_tasks_and_then_fail_with_their_pipelines_and_keep_values_as_text(lab, ctl):
    host = lab.add()
    values = ["0", "3", "'; touch hacked; '", "$(touch hacked)\nfi", "&"]
    command = "printf %s {v} >{task}.out\nif [ {v} = '&' ]; then\n sleep 600 &\nelse (exit {task}) | cat; fi"
    rows = {"command": command, "each": {"v": values}, "per_gpu": 5, "retries": 0}
    ctl.write(host, jobs={"rows": rows, "last": {"command": "true", "then": "false | cat", "retries": 0}})
    tasks = job_of(ctl.json("run", "rows", status=1))["tasks"]
    assert [(task["state"], task["exit_code"]) for task in tasks] == [
        ("done", 0),
        *(("failed", n) for n in (1, 2, 3, 0)),
    ]
    assert [host.path(f"/root/{task}.out").read_text() for task in range(5)] == values
    assert not host.path("/root/hacked").exists()
    assert "keep the command in the foreground" in ctl("logs", "rows.4").stdout
    assert [task["state"] for task in job_of(ctl.json("run", "last", status=1))["tasks"]] == ["done", "failed"]
