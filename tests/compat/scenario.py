"""One day with a small fleet, which runs every command that prints JSON and leaves every kind of state behind.

The fixtures were generated from this scenario. After a change to it, generate them again.
"""

import json
import os
import signal

from tests.lab import RTX_4090, until

GPUS = [RTX_4090]
SECRETS = {"TOKEN": "not-a-real-token", "ODD": 'it\'s "naïve" $HOME'}
TASK = "echo {task} >>{job}.ran"
_POOL = {"workdir": "/srv/app", "settle": 0.2, "restart": "never"}
_JOB = {"workdir": "/srv/app", "vram": 100}
POOLS = {
    "encode": {
        **_POOL,
        "command": 'echo "$TOKEN $ODD" >{worker}.secrets; exec python3 worker.py --worker-id {worker} --port {port}',
        "restart": "on-failure",
        "activate": "export ACTIVATED=1",
        "env": {"MODE": "fast", "LABEL": "{host} é"},
        "secrets": list(SECRETS),
        "files": ["settings.txt"],
        "setup": "echo ran >>setup.ran",
        "per_gpu": 3,
    },
    "once": {**_POOL, "command": "until [ -e once.go ]; do sleep 0.05; done", "per_host": 1},
    "broken": {**_POOL, "command": "echo oops; exit 3", "per_host": 1, "settle": 30},
}
JOBS = {
    "whole": {
        **_JOB,
        "command": f"{TASK}; echo {{start}} {{end}} | tee part-{{task}}",
        "split": 5,
        "shards": 2,
        "expect": "part-{task}",
        "markers": ".whole",
    },
    "half": {
        **_JOB,
        "command": f"{TASK}; until [ {{seed}} -lt 2 -o -e half.go ]; do sleep 0.05; done",
        "each": {"seed": "0..3"},
    },
    "failing": {
        **_JOB,
        "command": f"{TASK}; echo checking {{n}}; [ {{n}} = 0 -o -e mended ] || exit 4",
        "each": {"n": "0..1"},
        "then": "echo then >>failing.ran",
    },
    "tagged": {**_JOB, "command": TASK, "params": {"tag": None, "size": "8"}, "expect": "never-{tag}"},
    "table": {**_JOB, "command": "echo {case_id} {note} >>table.ran", "each": "cases.csv"},
}
FILES = {"settings.txt": "batch=8\n", "cases.csv": 'Case ID,Note\n007,"a, b"\n12,café\n'}
NOTIFY = {"command": "test -e listening && cat >>told"}
"""It fails unless the file `listening` exists, so that notifications stay unsent."""

_CRONTAB = """#!/bin/sh
if [ "$1" = -l ]; then cat "$0.txt"; else cat >"$0.txt"; fi
"""


def use_crontab_file(folder):
    """A PATH whose `crontab` keeps its table in this folder, and not in the machine's spool."""
    folder.mkdir()
    (folder / "crontab").write_text(_CRONTAB)
    (folder / "crontab").chmod(0o755)
    (folder / "crontab.txt").touch()
    return f"{folder}:{os.environ['PATH']}"


def write_project(ctl, *hosts, **sections):
    for name, text in FILES.items():
        (ctl.folder / name).write_text(text)
        (ctl.folder / name).chmod(0o644)
    entries = [{**getattr(host, "entry", host), "tags": ["eu"], "usd_per_hour": 0.71} for host in hosts]
    ctl.write(*entries, **{"pools": POOLS, "jobs": JOBS, "notify": NOTIFY, "secret_stores": ["file"], **sections})


def store_secrets(ctl):
    for name, value in SECRETS.items():
        ctl("secret", "set", name, "--store", "file", input=value)


def unreachable_host(port):
    return {"name": "gone", "address": "127.0.0.1", "port": port}


def lines(host, name):
    """Of a file in the folder where the workers and tasks run."""
    path = host.path(f"/srv/app/{name}")
    return path.read_text().splitlines() if path.exists() else []


def start_half_a_job(ctl, host):
    """Return the controller of the job `half`, once two tasks are done, the third runs and the fourth waits."""
    controller = ctl.start("run", "half")

    def task_states():
        return [task["state"] for job in ctl.json("jobs")["jobs"] if job["name"] == "half" for task in job["tasks"]]

    until(lambda: len(lines(host, "half.ran")) == 3, 90)
    until(lambda: task_states() == ["done", "done", "running", "waiting"])
    return controller


def kill(controller):
    os.killpg(controller.pid, signal.SIGKILL)
    controller.wait()


def play(ctl, host, dead_port):
    """Return each command line that was run, with its exit status and its JSON document."""
    transcript = []

    def run(line):
        command, dashes, rest = line.partition(" -- ")
        done = ctl(*command.split(), "--json", *(["--", rest] if dashes else []), status=None)
        transcript.append((line, done.returncode, json.loads(done.stdout)))

    run("ps --inventory missing.yaml")
    write_project(ctl, host)
    store_secrets(ctl)
    for line in ("secret list", "hosts", "hosts nothing", "stop", "ps --no-such-flag", "doctor"):
        run(line)
    run("top-up --dry-run")
    run("top-up")
    host.path("/srv/app/once.go").touch()
    until(lambda: len(os.listdir(host.folder / "lab/claims")) == 3 and "finished" in ctl.states().values())
    for line in ("top-up --pool encode", "restart nc-048a", "stop nc-048b", "gpus", "logs nc-048c"):
        run(line)
    for line in ("exec -- echo hello", "exec -- exit 3", "push settings.txt /srv/copy", "pull /srv/copy pulled"):
        run(line)
    (ctl.folder / "listening").touch()
    for line in ("run whole --dry-run", "run whole", "run failing", "retry failing", "run tagged", "run tagged tag=a"):
        run(line)
    (ctl.folder / "listening").unlink()
    run("run table")
    kill(start_half_a_job(ctl, host))
    for line in ("cancel half --dry-run", "jobs", "undrain nc-048", "drain nc-048"):
        run(line)
    write_project(ctl, host, unreachable_host(dead_port))
    ctl("cron", "install")
    for line in ("rebalance", "ps", "cron show", "events"):
        run(line)
    return transcript


def document_facts(value, path=""):
    """Every key of a JSON document with its type, and the values of the keys that scripts branch on."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield from document_facts(child, f"{path}.{key}")
    elif isinstance(value, list):
        for child in value:
            yield from document_facts(child, f"{path}[]")
    if path:
        yield f"{path} exists"
    if path and value is not None:
        yield f"{path} is {type(value).__name__}"
    if path.endswith((".version", ".ok", ".dry_run", ".state", ".action", ".code", ".kind")):
        yield f"{path} = {json.dumps(value)}"


def transcript_facts(transcript):
    """The facts of all the documents that each command printed, with the exit status of each command line."""
    found = {}
    for line, status, document in transcript:
        found.setdefault(line.split()[0], set()).update([f"`{line}` exits {status}", *document_facts(document)])
    return {command: sorted(facts) for command, facts in found.items()}
