"""The examples of jobs, each with only its hosts changed."""

import json
import os
import signal
import subprocess

import pytest
import yaml

from tests.driver import ROOT, job_of, task_states
from tests.lab import RTX_4090, until

SMALL = ("NVIDIA GeForce RTX 3070", 8192)
GATED = """
import os, sys, time
name = sys.argv[2]
print(*sys.argv[1:], os.environ["CUDA_VISIBLE_DEVICES"], file=open("began", "a"))
while not os.path.exists(name + ".go"):
    time.sleep(0.02)
"""


def example(name, **changes):
    ((job, keys),) = yaml.safe_load((ROOT / f"examples/{name}.yaml").read_text())["jobs"].items()
    return {job: keys | changes}


def project(host, **files):
    folder = host.path("/root/project")
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def test_a_seed_sweep_refills_each_slot_as_it_frees(lab, ctl):
    host = lab.add(gpus=[RTX_4090, SMALL, SMALL, (*RTX_4090, 24000)])
    folder = project(host, **{"train.py": GATED})
    ctl.write(host, jobs=example("seed-sweep"))
    planned = ctl.json("run", "sweep", "--dry-run")
    assert [task["gpus"] for task in job_of(planned)["tasks"]] == [[0], [1, 2], [], [], [], []]
    shown = ctl("run", "sweep", "--dry-run").stdout
    assert "spreads its memory" in shown and "GPU 3: it has room for 564 MiB" in shown
    assert ctl.json("jobs")["jobs"] == [] and not (folder / "began").exists()

    run = ctl.start("run", "sweep")
    until(lambda: len(lines(folder / "began")) == 2)
    assert [(t["name"], t["gpus"]) for t in ctl.json("ps")["hosts"][0]["tasks"]] == [
        ("sweep.0", [0]),
        ("sweep.1", [1, 2]),
    ]
    # run_1 goes on all the while, so these are no waves.
    for number in range(2, 7):
        (folder / f"run_{number}.go").touch()
        until(lambda number=number: len(lines(folder / "began")) == min(6, number + 1))
    (folder / "run_1.go").touch()
    assert run.wait() == 0
    assert sorted(lines(folder / "began")) == [
        "--name run_1 --seed 0 --device 0 0",
        *(f"--name run_{number} --seed {number - 1} --device 0,1 1,2" for number in range(2, 7)),
    ]


def test_a_task_that_no_card_could_ever_hold_is_said_at_once(lab, ctl):
    ctl.write(lab.add(gpus=[SMALL, SMALL]), jobs=example("seed-sweep", vram="20 GiB"))
    for flags in ([], ["--dry-run"]):
        said = ctl("run", "sweep", *flags, status=1).stderr
        assert "no GPU could ever hold a task" in said and "a task needs 20 GiB" in said


def test_shards_over_six_hosts_that_share_a_home(lab, ctl):
    first = lab.add("node1", gpus=[RTX_4090] * 8)
    shared = f"mount --bind {first.folder}/root /run/host/root"
    hosts = [first, *lab.add_many([f"node{n}" for n in range(2, 7)], gpus=[RTX_4090] * 8, early=shared)]
    # No shard ends before all 48 have begun, so they are all running at once.
    prep = 'echo "$2 to $4"; mkdir -p out; echo $2 $4 $(hostname) $CUDA_VISIBLE_DEVICES >$6\n'
    folder = project(first, **{"prep.py": prep + "until [ -e go ]; do sleep 0.5; done"})
    jobs = example("shards")
    jobs["preprocess"]["command"] = jobs["preprocess"]["command"].replace("python3", "sh")
    ctl.write(*hosts, jobs=jobs)
    run = ctl.start("run", "preprocess", "--json")
    until(lambda: len(list(folder.glob("out/*"))) == 48, 120)
    (folder / "go").touch()
    assert run.wait() == 0
    shards = [(folder / f"out/{number}").read_text().split() for number in range(48)]
    starts, ends = ([int(shard[place]) for shard in shards] for place in (0, 1))
    assert (starts, ends[-1]) == ([0, *ends[:-1]], 92233)
    assert [end - start for start, end in zip(starts, ends, strict=True)] == [1922] * 25 + [1921] * 23
    assert len({tuple(shard[2:]) for shard in shards}) == 48
    assert len(list(folder.glob("logs/shard-*.log"))) == 48
    assert "90312 to 92233" in ctl("logs", "preprocess.47").stdout
    assert job_of(json.loads(run.output()))["outputs"] == {"expected": 48, "found": 48, "missing": []}
    assert not [path for host in hosts for path in host.state("tasks/*") + host.state("jobs/*")]


def test_with_more_shards_than_cards_fast_cards_take_more(lab, ctl):
    fast, slow = lab.add_many(["fast", "slow"])
    fast.path("/root/go").touch()
    ctl.write(
        fast, slow, jobs={"j": {"command": "echo {task} >>done; until [ -e go ]; do sleep 0.02; done", "shards": 9}}
    )
    run = ctl.start("run", "j")
    until(lambda: len(lines(fast.path("/root/done")) + lines(slow.path("/root/done"))) == 9)
    assert len(lines(slow.path("/root/done"))) <= 1
    slow.path("/root/go").touch()
    assert run.wait() == 0


def test_the_least_used_cards_of_the_whole_fleet(lab, ctl):
    busy, idle = lab.add_many(["gpu1", "gpu2"], gpus=[(*RTX_4090, 5000, 50)] * 3)
    idle.set_card(0, used=12000, util=0)
    idle.set_card(2, used=3000, util=10)
    for host in (busy, idle):
        project(host)
    ctl.write(busy, idle, jobs=example("least-used", command="true {port}"))
    (task,) = job_of(ctl.json("run", "train"))["tasks"]
    assert (task["host"], task["gpus"]) == ("gpu2", [0, 2])


@pytest.fixture
def inside(lab):
    """Starts `fleetctl run` on a host with four cards, with no inventory."""
    host = lab.add(gpus=[(*RTX_4090, 12000, 0), (*RTX_4090, 0, 60), RTX_4090, (*RTX_4090, 2400, 5)], with_fleetctl=True)
    started = []

    def start(*arguments, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen(host.fleetctl("run", *arguments, **options), text=True, **pipes))
        return started[-1]

    start.host = host
    yield start
    host.halt()
    for process in started:
        process.communicate()


def test_a_command_gets_the_least_used_cards_and_two_do_not_pick_the_same(inside):
    show = [
        "--gpu-count",
        "2",
        "--when-busy",
        "share",
        "--",
        "sh",
        "-c",
        "echo $CUDA_VISIBLE_DEVICES $PWD; read x; exit $x",
    ]
    both = [inside(*show), inside(*show)]
    assert sorted(process.stdout.readline() for process in both) == ["0,1 /tmp\n", "2,3 /tmp\n"]
    for process in both:
        assert process.communicate("7\n") == ("", "") and process.returncode == 7
    assert inside(*show).stdout.readline() == "2,3 /tmp\n"


def test_a_command_waits_for_named_cards_and_never_guesses(inside):
    waiting = inside("--gpus", "2,3", "--", "printenv", "CUDA_VISIBLE_DEVICES")
    assert waiting.stderr.readline() + waiting.stderr.readline() == (
        "Waiting for GPUs:\n  GPU 3: others hold 2.34 GiB of it, which is more than 1.95 GiB\n"
    )
    inside.host.set_card(3, used=2000)
    assert waiting.communicate()[0] == "2,3\n"
    assert "could never run it" in inside("--gpu-count", "5", "--", "true").communicate()[1]
    assert inside("--", "printenv", "CUDA_VISIBLE_DEVICES", env=["CUDA_VISIBLE_DEVICES=0,3"]).communicate()[0] == "3\n"
    assert inside("--", "no-such-program").wait() == 127
    inside.host.set_card(0, health="mismatch")
    blind = inside("--when-busy", "share", "--", "echo", "ran")
    assert (blind.wait(), blind.stdout.read()) == (1, "")
    assert "the GPUs cannot be read" in blind.stderr.read()


def test_a_command_has_the_terminal_and_gets_ctrl_c(inside):
    script = "trap 'echo caught; exit 5' INT; test -t 0 -a -t 1 && echo on-a-terminal; while :; do sleep 0.1; done"
    ours, theirs = os.openpty()
    command = inside.host.fleetctl("run", "--", "sh", "-c", script, through=["setsid", "--ctty", "--wait"])
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, preexec_fn=restore) as process:
        with open(ours, "r+b", buffering=0) as terminal:
            assert b"GPU 2" in terminal.readline() and b"on-a-terminal" in terminal.readline()
            terminal.write(b"\x03")
            assert b"caught" in terminal.readline()
            assert process.wait() == 5
        os.close(theirs)


GENERATE = """#!/bin/sh
echo $CUDA_VISIBLE_DEVICES >>ran
for case in $(cat cases); do mkdir -p "o t/strict/$case/m"; echo x >"o t/strict/$case/m/continuation.mp4"; done
"""
SCORE = """#!/bin/sh
ls -a | grep complete >>scored
printf '%s\\n' "$CUDA_VISIBLE_DEVICES" "$@" >>scored
"""


def test_a_guarded_launch(lab, ctl):
    host = lab.add(gpus=[RTX_4090] * 5)
    host.set_card(1, used=2001)
    host.set_card(3, used=20000)
    profiles = ["-p one", "it's $(x)", "-p one"]
    rows = [
        {"output_root": "o t", "case_id": n, "method": "m", "profile_name": name} for n, name in enumerate(profiles)
    ]
    requests = "".join(json.dumps(row) + "\n" for row in rows)
    folder = project(host, cases="0 2", **{"requests.jsonl": requests, "run_worker.sh": GENERATE, "run_eval.sh": SCORE})
    (folder / ".a.complete").touch()
    ctl.write(host, jobs=example("guarded-launch"), notify={"command": "cat >>told"})
    assert "needs a value for tag" in ctl("run", "generate", status=2).stderr

    def settled(name):
        return until(lambda: not (job := job_of(ctl.json("jobs", name)))["controlled"] and job, 60)

    assert "in the background" in ctl("run", "generate", "tag=a", "--detach").stdout
    assert "has a controller on this machine already" in ctl("run", "generate", "tag=a", "--detach", status=1).stderr
    until(lambda: "GPU 3: others hold 19.5 GiB" in ctl("jobs").stdout)
    assert not (folder / "ran").exists() and not (folder / ".a.complete").exists()
    host.set_card(1, used=2000)
    job = settled("generate-tag-a")
    assert (job["state"], lines(folder / "ran")) == ("incomplete", ["0,1,2,4"])
    assert job["outputs"] == {"expected": 3, "found": 2, "missing": ["o t/strict/1/m/continuation.mp4"]}
    assert [path.name for path in folder.glob(".a.*")] == [".a.incomplete"] and not (folder / "scored").exists()
    assert "o t/strict/1/m/continuation.mp4" in ctl("run", "generate", "tag=a", status=1).stdout

    (folder / "cases").write_text("0 1 2")
    assert task_states(ctl.json("retry", "generate")) == ["done", "done"]
    assert lines(folder / "scored") == ["0", "-p one", "it's $(x)"]
    assert [path.name for path in folder.glob(".a.*")] == [".a.complete"]
    ctl("run", "generate", "tag=a")
    assert (len(lines(folder / "ran")), len(lines(folder / "scored"))) == (2, 3)
    assert [line for line in lines(ctl.folder / "told") if "job" in line] == [
        "the job generate-tag-a has ended, incomplete: 0 of 1 task done",
        "the job generate-tag-a has ended, done: 1 of 1 task done",
    ]

    (folder / "bad.jsonl").write_text(requests + '{"case_id": 3,\n')
    assert "bad.jsonl:4" in ctl("run", "generate", "tag=b", "requests=bad.jsonl", status=1).stderr
    ctl("run", "generate", "tag=c", "--detach")
    assert settled("generate-tag-c")["state"] == "done"
    assert (len(lines(folder / "ran")), (folder / ".c.complete").exists()) == (3, True)
