"""`ssh.persist` and `disconnect`, on real OpenSSH hosts."""

import asyncio
import contextlib
import os
import pty
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from fleetctl import Fleet
from fleetctl.transport import kept_socket
from tests.driver import FLEETCTL, ROOT, codes, pool, states, up
from tests.lab import keygen, until

KEEP = {"persist": "10m"}
NOBODY = {"user": 65534, "group": 65534, "extra_groups": [], "cwd": "/"}


@pytest.fixture(autouse=True)
def no_process_is_left(home):
    yield
    asyncio.run(kept_socket.end_process())
    shutil.rmtree(kept_socket.socket_path().parent, ignore_errors=True)


@pytest.fixture(autouse=True)
def patient(ctl, tmp_path):
    """A command logs in by itself after waiting for a second, and a busy machine can stall for longer than that."""
    (folder := tmp_path / "patient").mkdir()
    (folder / "sitecustomize.py").write_text(
        "from fleetctl.transport import kept_agent, kept_client\n"
        "kept_agent._PATIENCE_S, kept_client._GREETING_S = (4.5, 4.5), 4.5\n"
    )
    ctl.env["PYTHONPATH"] = str(folder)


def logins(host):
    return host.sshd_log().count("Accepted publickey")


def warm(ctl, host):
    """Run `ps` until it is served by a kept connection, and return the pid of the agent that rests on it.

    On a busy machine, the first command may not wait for the process to start.
    """

    def needs_no_login():
        before = logins(host)
        ctl("ps")
        return logins(host) == before

    until(needs_no_login, 60)
    (agent,) = until(lambda: len(found := host.agents()) == 1 and found)
    return agent


def has_ended(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    return True


def memory_holds(pid, text):
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for start, end in re.findall(r"(?m)^(\w+)-(\w+) rw", Path(f"/proc/{pid}/maps").read_text()):
            if text.encode() in os.pread(memory.fileno(), int(end, 16) - int(start, 16), int(start, 16)):
                return True
    return False


def test_commands_share_one_login_and_leave_no_secret_behind(lab, ctl):
    host = lab.add()
    ctl.env["TOKEN"] = "FAKE-SECRET-passing-through"
    ctl.write(host, encode=pool(secrets=["TOKEN"]))
    ctl("ps")
    assert not kept_socket.socket_path().parent.exists()

    ctl.write(host, ssh=KEEP, encode=pool(secrets=["TOKEN"]))
    agent, before = warm(ctl, host), logins(host)
    assert set(states(ctl.json("top-up")).values()) == {"running"}
    assert [worker.env["TOKEN"] for worker in host.workers()] == [ctl.env["TOKEN"]] * 2
    assert not any("FLEETCTL_LOGIN" in worker.env for worker in host.workers())
    pid = kept_socket.process_id()
    assert memory_holds(pid, host.name) and not memory_holds(pid, "FAKE-SECRET")
    assert ctl.json("exec", "--", "echo $((6 * 7))")["results"][0]["lines"] == ["42"]
    done = ctl("ps", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "kept_client" in done.stderr and not re.search("asyncssh|cryptography", done.stderr)
    assert (host.agents(), logins(host)) == ([agent], before)

    assert f"Would end the process that keeps connections (pid {pid})" in ctl("disconnect", "--dry-run").stdout
    assert not has_ended(pid)
    assert ctl.json("disconnect")["notes"] == [f"Ended the process that keeps connections (pid {pid})."]
    assert until(lambda: has_ended(pid) and not host.agents()) and len(host.workers()) == 2
    assert ctl("disconnect").stdout == "No connections are being kept.\n"
    assert not kept_socket.socket_path().parent.exists()


def test_a_resting_agent_is_not_adopted_as_a_worker(lab, ctl):
    host = lab.add()
    ctl.write(host, ssh=KEEP)
    agent = warm(ctl, host)
    ctl.write(host, encode=pool(adopt="python3"))
    assert states(ctl.json("ps")) == {} and host.agents() == [agent]


def test_the_process_leaves_when_it_is_not_used(lab, ctl):
    host = lab.add()
    ctl.write(host, ssh={"persist": "2s"})
    command = ctl.start("exec", "--", "until [ -e /tmp/go ]; do sleep 0.05; done")
    pid = until(kept_socket.process_id)
    host.path("/tmp/go").touch()
    assert command.wait() == 0
    until(lambda: has_ended(pid) and not host.agents())
    assert not kept_socket.socket_path().parent.exists()


def test_another_user_can_neither_reach_the_process_nor_pose_as_it(lab, ctl):
    host, path = lab.add(), kept_socket.socket_path()
    ctl.write(host, ssh=KEEP)
    warm(ctl, host)
    client = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]); print(s.recv(99))"

    def knock(**identity):
        done = subprocess.run(["/usr/bin/python3", "-c", client, path], capture_output=True, text=True, **identity)
        return done.stdout + done.stderr

    assert knock() != "b''\n" and "PermissionError" in knock(**NOBODY)
    path.parent.chmod(0o755)
    path.chmod(0o777)
    assert knock(**NOBODY) == "b''\n"
    path.parent.chmod(0o700)
    ctl("disconnect")

    path.parent.mkdir()
    os.chown(path.parent, 65534, 65534)
    server = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.bind(sys.argv[1]); s.listen(); print()\n"
    server += "while True: print(s.accept()[0].recv(99))"
    with subprocess.Popen(["/usr/bin/python3", "-uc", server, path], stdout=subprocess.PIPE, **NOBODY) as impostor:
        try:
            impostor.stdout.readline()
            assert up(ctl.json("ps")) == ["up"]
            assert ctl.json("disconnect")["notes"] == [] and impostor.poll() is None
        finally:
            impostor.kill()
        assert not impostor.stdout.read()

    # The other user's folder now leads to a program of our own, which `disconnect` must not take for the process.
    path.unlink()
    path.symlink_to(ours := path.with_name("ours"))
    with subprocess.Popen(["/usr/bin/python3", "-uc", server, ours], stdout=subprocess.PIPE) as bystander:
        try:
            bystander.stdout.readline()
            assert ctl.json("disconnect")["notes"] == [] and bystander.poll() is None
        finally:
            bystander.kill()


def test_commands_work_when_the_process_is_killed_stopped_or_of_another_version(lab, ctl, tmp_path):
    host = lab.add()
    ctl.write(host, ssh=KEEP)

    def runs_once():
        assert ctl.json("exec", "--", "echo ran >>/tmp/runs")["ok"]

    warm(ctl, host)
    os.kill(killed := kept_socket.process_id(), signal.SIGKILL)
    runs_once()

    warm(ctl, host)
    os.kill(stopped := kept_socket.process_id(), signal.SIGSTOP)
    runs_once()
    os.kill(stopped, signal.SIGCONT)
    warm(ctl, host)
    os.kill(stopped, signal.SIGSTOP)
    ctl("disconnect")
    assert stopped != killed and until(lambda: has_ended(stopped))

    shutil.copytree(ROOT / "fleetctl", tmp_path / "other/fleetctl")
    (tmp_path / "other/fleetctl/version.py").write_text('__version__ = "99.0"\n')
    ctl("ps", env={"PYTHONPATH": str(tmp_path / "other")})
    other, before = until(kept_socket.process_id), logins(host)
    runs_once()
    assert logins(host) == before + 1 and until(lambda: has_ended(other))
    assert host.path("/tmp/runs").read_text() == "ran\n" * 3


def test_a_changed_login_ends_the_connection(lab, ctl, tmp_path, dead_port):
    host, other = lab.add_many(["nc-048", "nc-049"])
    config, key = tmp_path / "config", tmp_path / "key"
    shutil.copy(lab.key, key)

    def configure(port=host.port, user="root"):
        config.write_text(f"Host box\n HostName 127.0.0.1\n Port {port}\n User {user}\n IdentityFile {key}\n")

    def whoami():
        return ctl.json("exec", "box", "--", "echo $USER@$(hostname)")["results"][0]["lines"]

    settings = {**KEEP, "config": str(config), "user": None, "key": None}
    configure()
    ctl.write("box", ssh=settings)
    first = warm(ctl, host)
    configure(user="dev")
    assert whoami() == ["dev@nc-048"] and until(lambda: first not in host.agents())
    configure(port=other.port)
    assert whoami() == ["root@nc-049"] and until(lambda: not host.agents())

    ctl("hosts", "--forget-key", "box")
    until(lambda: not other.agents())
    warm(ctl, other)
    pins = tmp_path / "home/.local/state/fleetctl/known_hosts"
    assert other.public_key in pins.read_text()
    (tmp_path / "home/.ssh").mkdir()
    (tmp_path / "home/.ssh/known_hosts").write_text(f"[127.0.0.1]:{other.port} {host.public_key}\n")
    assert codes(ctl.json("ps", status=1)) == [("box", "host_key_changed")]
    (tmp_path / "home/.ssh/known_hosts").unlink()

    warm(ctl, other)
    shutil.copy(keygen(tmp_path / "stranger"), key)
    assert codes(ctl.json("ps", status=1)) == [("box", "auth")] and until(lambda: not other.agents())

    shutil.copy(lab.key, key)
    warm(ctl, other)
    ctl.write(f"127.0.0.1:{dead_port}", ssh=settings | {"key": str(key)})
    assert up(ctl.json("ps", status=1)) == ["unreachable"] and until(lambda: not other.agents())


def test_a_killed_command_frees_the_lock_and_commands_at_once_have_their_own_agents(lab, ctl):
    host = lab.add()
    ctl.write(host, ssh={**KEEP, "timeout": "5m"}, encode=pool())
    agent = warm(ctl, host)
    ctl("drain", host.name)
    ctl("undrain", host.name)
    (lock,) = host.state("locks/host")

    def is_free():
        return subprocess.run(["flock", "-n", lock, "true"]).returncode == 0

    host.set_card(0, health="hang")  # The count under the lock now waits for the driver.
    command = ctl.start("top-up")
    until(lambda: not is_free())
    assert host.agents() == [agent]
    assert ctl.json("exec", "--", "true")["ok"] and not is_free()
    command.kill()
    until(lambda: is_free() and agent not in host.agents())


def test_a_kept_agent_follows_the_host(lab, ctl):
    host = lab.add()
    host.run("echo '. ~/settings' >~/.bashrc; echo 'export COLOUR=red' >~/settings")
    ctl.write(host, ssh=KEEP)

    def colour():
        return ctl.json("exec", "--", "echo $COLOUR | tee -a /tmp/runs")["results"][0]["lines"]

    agent = warm(ctl, host)
    assert colour() == ["red"] and host.agents() == [agent]
    host.run("echo 'export COLOUR=blue' >~/settings")
    assert colour() == ["blue"]
    host.set_card(0, name="NVIDIA L40S")
    assert ctl.json("gpus")["hosts"][0]["gpus"][0]["model"] == "L40S"

    # A connection that has died in silence: its sshd no longer answers, and a new login works.
    for check in (lambda: up(ctl.json("ps")) == ["up"], lambda: colour() == ["blue"]):
        warm(ctl, host)
        carriers = [process.pid for process in host.processes() if "@notty" in process.argv[0]]
        host.kill(*carriers, signal_name="STOP")
        assert check()
        host.kill(*carriers, signal_name="CONT")
    warm(ctl, host)
    assert host.path("/tmp/runs").read_text().split() == ["red", "blue", "blue"]

    host.run("touch ~/.bashrc")
    before = logins(host)
    assert up(ctl.json("ps")) == ["up"] and logins(host) == before + 1
    host.reboot(new_key=True)
    assert codes(ctl.json("ps", status=1)) == [(host.name, "host_key_changed")]


def test_a_login_through_an_ssh_agent_serves_only_those_who_have_that_key(lab, ctl):
    host, socket = lab.add(), f"/tmp/fleetctl-test-agent-{os.getpid()}"
    ctl.write(host, ssh={**KEEP, "key": None})
    ctl.env["SSH_AUTH_SOCK"] = socket
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as ssh_agent:
        try:
            until(Path(socket).exists)
            subprocess.run(["ssh-add", "-q", lab.key], env=os.environ | ctl.env, check=True)
            agent = warm(ctl, host)
            assert codes(ctl.json("ps", status=1, env={"SSH_AUTH_SOCK": ""})) == [(host.name, "ssh_key")]
            assert warm(ctl, host) == agent
            subprocess.run(["ssh-add", "-qD"], env=os.environ | ctl.env, check=True)
            assert codes(ctl.json("ps", status=1)) == [(host.name, "ssh_key")]
        finally:
            ssh_agent.terminate()
    assert "Ended the process" in asyncio.run(Fleet().disconnect()).notes[0]


def test_jump_hosts_are_kept_and_a_passphrase_is_still_asked_for(lab, ctl, tmp_path):
    gate, host = lab.add_many(["gate", "nc-048"])
    ctl.write(host, ssh={**KEEP, "jump": f"root@127.0.0.1:{gate.port}"})
    agent, before = warm(ctl, host), logins(gate)
    assert up(ctl.json("ps")) == ["up"] and (host.agents(), logins(gate)) == ([agent], before)

    shutil.copy(lab.key, locked := tmp_path / "locked")
    subprocess.run(["ssh-keygen", "-qp", "-a", "1", "-N", "open sesame", "-f", locked], check=True, capture_output=True)
    ctl.write(host, ssh={**KEEP, "key": str(locked)})
    assert codes(ctl.json("ps", status=1)) == [(host.name, "ssh_key")]
    until(lambda: not any("root" in process.argv[0] for process in gate.processes()))
    ours, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen(["setsid", "-cw", FLEETCTL, "ps"], **streams) as command, open(ours, "r+b", 0) as keyboard:
        os.close(terminal)
        said = b""
        while b"Passphrase for" not in said:
            said += keyboard.read(4096)
        keyboard.write(b"open sesame\n")
        with contextlib.suppress(OSError):
            while keyboard.read(4096):
                pass
        assert command.wait() == 0
