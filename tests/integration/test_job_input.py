"""What people write in an inventory, as it arrives on a real host."""

import asyncio
from pathlib import Path

import pytest

from fleetctl import Fleet, UsageError
from tests.driver import job_of, pool, task_states


def test_variables_lists_and_paths_arrive_as_they_were_meant(lab, ctl):
    host = lab.add("nc-001")
    job = {
        "command": 'printf "%s|" "$HF_HOME" "${PATH%%:*}" "$LIBS" "$PRICE" {flags} >out-{seed:02d}; command -v ls',
        "each": {"seed": "{first}..10..5", "flags": [["--amp", "a b"]]},
        "params": {"first": 5},
        "env": {"HF_HOME": "~/cache", "PATH": "/opt/bin:$PATH", "LIBS": "$HOME/lib:$LIBS", "PRICE": "$5"},
        "expect": "$HOME/out-{seed:02d}",
        "log": "$HOME/log-{seed}",
        "markers": "${HOME}/m",
    }
    ctl.write(host, jobs={"j": job})
    report = ctl.json("run", "j")
    assert [task["params"] for task in job_of(report)["tasks"]] == [
        {"seed": seed, "flags": "--amp 'a b'"} for seed in ("5", "10")
    ]
    assert host.path("/root/out-05").read_text() == "/root/cache|/opt/bin|/root/lib|$5|--amp|a b|"
    assert "/bin/ls" in host.path("/root/log-10").read_text() and host.path("/root/m.complete").exists()
    assert job_of(ctl.json("run", "j"))["tasks"] == job_of(report)["tasks"]


def test_expect_matches_globs_and_takes_values_literally(lab, ctl):
    host = lab.add("nc-001")
    made = {
        "full": "echo x >full/a.pt",
        "none": "echo x >none/a.txt",
        "half": "echo x >half/a.pt; touch half/b.pt",
        "f*": "true",
        "b[1]": "echo x >'b[1]/a.pt'",
        "literal": "echo x >'literal/*.pt'",
    }
    rows = [{"folder": folder, "make": make} for folder, make in made.items()]
    job = {"command": "mkdir {folder}; eval {make}", "each": rows, "expect": "~/{folder}/*.pt"}
    ctl.write(host, jobs={"j": job})
    report = ctl.json("run", "j", status=1)
    assert task_states(report) == ["done", "incomplete", "incomplete", "incomplete", "done", "done"]


def test_a_tilde_in_a_value_is_found_where_the_program_took_it_to_be(lab, ctl):
    host = lab.add()
    rows = [{"out": "~/text", "how": "env"}, {"out": "~/home", "how": "eval"}, {"out": "~/none", "how": "true"}]
    command = "{how} mkdir -p {out}; {how} cp /etc/passwd {out}/r.txt"
    ctl.write(host, jobs={"j": {"command": command, "workdir": "/srv/app", "each": rows, "expect": "{out}/r.*"}})
    report = ctl.json("run", "j", status=1)
    assert task_states(report) == ["done", "done", "incomplete"]
    assert host.path("/srv/app/~/text/r.txt").exists() and (host.folder / "root/home/r.txt").exists()
    assert "write ~/{out} in the command and in `expect`" in report["notes"][0]


def test_the_log_of_a_task_whose_listing_failed_blames_the_listing(lab, ctl):
    host = lab.add()
    ctl.write(host, jobs={"j": {"command": "true"}})
    ctl("run", "j")
    ctl.write(jobs={"j": {"command": "true"}}, sources=[{"type": "command", "command": "false"}])
    assert "because a listing failed" in " ".join(ctl("logs", "j.0", status=1).stderr.split())


def test_a_program_passes_numbers_and_a_hosts_name_is_no_gpu_model(lab, ctl):
    host = lab.add("nc-001")
    job = {"command": "true", "params": dict.fromkeys(["n", "fast", "path"]), "each": {"i": "1..{n}"}}
    ctl.write(host, jobs={"j": job}, encode=pool(per_gpu={"nc-001": 3, "RTX 4099": 2, "4090": 1, "default": 1}))

    async def use():
        async with Fleet() as fleet:
            with pytest.raises(UsageError, match="the parameter n is NoneType"):
                await fleet.run("j", params={"n": None})
            return await fleet.run("j", params={"n": 3, "fast": True, "path": Path("a")}, dry_run=True)

    (report,) = asyncio.run(use()).to_dict()["jobs"]
    assert report["params"] == {"n": "3", "fast": "true", "path": "a"} and len(report["tasks"]) == 3
    (note,) = ctl.json("top-up", "--dry-run")["notes"]
    assert "the key nc-001 of `per_gpu` is ignored" in note
    assert ctl.json("doctor", status=None)["notes"][-2:] == [
        note,
        "In encode, the key RTX 4099 of `per_gpu` matches no GPU of the fleet.",
    ]
