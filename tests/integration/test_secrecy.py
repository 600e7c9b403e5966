"""A secret arrives unchanged, and shows nowhere."""

import threading

from tests.driver import pool
from tests.lab import until

SECRET = """FAKE-SECRET 'single' "double" $(touch /tmp/ran) `id` \\ ${HOME} é!\nsecond-line-of-it;&|"""
PARTS = (b"FAKE-SECRET", b"second-line-of-it")
CHATTY = """
import json, os, sys, time
value = os.environ["DATABASE_URL"]
print(value); print(repr(value)); print(json.dumps(dict(os.environ))); print(value, file=sys.stderr)
for character in value:
    sys.stdout.write(character); time.sleep(0.002)
print("\\nall said")
time.sleep(1e6) if len(sys.argv) == 1 else sys.exit(f"cannot connect to {value}")
"""


def test_a_secret_arrives_unchanged_and_is_in_no_command_line_file_or_output(lab, ctl):
    host = lab.add(sshd="LogLevel DEBUG3")
    host.path("/srv/app/chatty.py").write_text(CHATTY)
    pools = {
        "ours": pool(command="python3 chatty.py", per_gpu=1, secrets=["DATABASE_URL"]),
        "own-log": pool(command="python3 chatty.py", per_gpu=1, secrets=["DATABASE_URL"], log="logs/{worker}.log"),
        "failing": pool(
            command="python3 chatty.py fail", per_gpu=1, secrets=["DATABASE_URL"], restart="never", settle=60
        ),
    }
    ctl.write(host, pools=pools)
    outputs = [ctl("secret", "set", "DATABASE_URL", "--store", "file", input=SECRET + "\n").output]
    command_lines, finished = set(), threading.Event()

    def watch():
        while not finished.is_set():
            command_lines.update(" ".join(process.argv) for process in host.processes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        outputs += [ctl("top-up", "--dry-run").output, ctl("top-up", status=1).output]
        until(lambda: ctl("logs", "nc-048").stdout.count("all said") == 3)
    finally:
        finished.set()
        watcher.join()
    assert "cannot connect to ***" in outputs[-1]
    assert [worker.env["DATABASE_URL"] for worker in host.workers("chatty.py")] == [SECRET] * 2
    assert not host.path("/tmp/ran").exists()
    for command in (["ps"], ["gpus"], ["doctor"], ["secret", "list"], ["logs", "nc-048", "-n", "99"], ["top-up"]):
        outputs += [ctl(*command, *extra, status=None).output for extra in ([], ["--json"])]
    files = [path.read_bytes() for path in host.folder.rglob("*") if path.is_file()]
    keepers = [str(process.env) for process in host.processes() if process.pid in host.keepers().values()]
    assert len(keepers) == 2 and "python3 chatty.py" in command_lines
    for text in [*files, *(text.encode() for text in [*outputs, *command_lines, *keepers])]:
        assert not any(part in text for part in PARTS)
    assert "***" in host.path("/srv/app/logs/nc-048b.log").read_text()


def test_secrets_are_read_once_and_only_when_something_is_to_start(lab, ctl):
    hosts = lab.add_many(["nc-001", "nc-002"])
    asked = ctl.folder / "asked"
    store = {"command": "echo {name} >>asked; echo FAKE-SECRET"}
    ctl.write(*hosts, secret_stores=[store], encode=pool(secrets=["TOKEN"]))
    ctl("ps")
    assert not asked.exists()
    for command in (["top-up"], ["top-up"], ["ps"], ["logs", "nc-001a"], ["stop", "--all"]):
        ctl(*command)
    assert asked.read_text() == "TOKEN\n"


def test_an_adopted_workers_command_line_and_secrets_are_not_shown_or_stored(lab, ctl):
    host = lab.add()
    command = "TOKEN=FAKE-SECRET-env python3 -u worker.py --worker-id nc-048 --password FAKE-SECRET-argv --say TOKEN"
    host.by_hand(command, log="/tmp/hand.log")
    ctl.write(host, encode=pool(secrets=["TOKEN"]))
    until(lambda: "TOKEN=***" in ctl("logs", "nc-048a", status=None).stdout)
    ctl.json("ps")
    ctl.json("stop", "nc-048a")
    ctl("logs", "nc-048a", status=1)
    assert not any(b"FAKE-SECRET" in path.read_bytes() for path in host.path("/root").rglob("*") if path.is_file())
