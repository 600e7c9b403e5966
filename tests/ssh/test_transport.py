"""Logins, keys, host keys, jump hosts and the agent's start, against real sshd."""

import contextlib
import os
import subprocess

import pytest

from tests.driver import codes, pool, require_programs
from tests.lab import RTX_4090, keygen, until
from tests.lab.provider import KEY, vast_row


def up(report):
    return [host["state"] for host in report["hosts"]]


@pytest.fixture
def ssh_agent(ctl, tmp_path_factory):
    socket = tmp_path_factory.mktemp("a") / "s"
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        until(socket.exists)
        ctl.env["SSH_AUTH_SOCK"] = str(socket)
        yield lambda key: subprocess.run(["ssh-add", "-q", key], env={**os.environ, **ctl.env}, check=True)
        agent.kill()


def test_an_alias_from_ssh_config_with_comments_that_asyncssh_rejects(lab, ctl):
    host = lab.add()
    config = ctl.folder / "config"
    config.write_text(
        f"Host box # Pat's machine\n  HostName 127.0.0.1\n  Port {host.port} # lab\n  User dev\n"
        f"  IdentityFile /no/such/key\n  IdentityFile {lab.key}\n  RequestTTY force\n  RemoteCommand tmux\n"
    )
    ctl.write("box", ssh={"user": None, "key": None, "config": "config"}, encode=pool(per_gpu=1))
    shown = ctl.json("top-up")["hosts"][0]
    assert (shown["address"], shown["port"], shown["user"]) == ("127.0.0.1", host.port, "dev")
    assert until(lambda: host.worker("box-a")).env["HOME"] == "/home/dev"


def test_the_default_key_is_found(lab, ctl, home):
    host = lab.add()
    (home / ".ssh").mkdir()
    (home / ".ssh/id_ed25519").write_bytes(lab.key.read_bytes())
    ctl.write(f"ssh -p {host.port} root@127.0.0.1 -L 8080:localhost:8080", ssh={"key": None})
    assert up(ctl.json("ps")) == ["up"]


def test_a_named_key_is_used_through_a_crowded_agent_when_it_is_encrypted(lab, ctl, ssh_agent):
    host = lab.add()
    for number in range(7):
        ssh_agent(keygen(ctl.folder / f"other{number}"))
    ssh_agent(lab.key)
    subprocess.run(["ssh-keygen", "-q", "-p", "-a", "1", "-P", "", "-N", "passphrase", "-f", lab.key], check=True)
    ctl.write(host)
    assert up(ctl.json("ps")) == ["up"]
    del ctl.env["SSH_AUTH_SOCK"]
    assert "ssh-add" in ctl("ps", status=1).stderr


def test_the_agents_keys_are_tried_when_none_is_named(lab, ctl, ssh_agent):
    host = lab.add()
    ssh_agent(lab.key)
    (ctl.folder / "config").write_text("IdentityFile /no/such/key\n")
    ctl.write(host, ssh={"key": None, "config": "config"})
    assert up(ctl.json("ps")) == ["up"]


def test_a_refused_login_is_not_retried(lab, ctl):
    host = lab.add(sshd="LogLevel VERBOSE")
    ctl.write(host, ssh={"key": str(keygen(ctl.folder / "wrong"))})
    assert codes(ctl.json("ps", status=1)) == [("nc-048", "auth")]
    assert host.sshd_log().count("Connection from") == 1


def test_strict_host_keys_come_from_known_hosts_alone(lab, ctl):
    known, unknown, changed = lab.add_many(["nc-001", "nc-002", "nc-003"])
    lines = [f"[127.0.0.1]:{host.port} {known.public_key}\n" for host in (known, changed)]
    (ctl.folder / "known").write_text("".join(lines))
    subprocess.run(["ssh-keygen", "-q", "-H", "-f", ctl.folder / "known"], check=True, capture_output=True)
    with (ctl.folder / "known").open("a") as file:
        file.write("a-broken-line\n")
    ctl.write(*lab.hosts, ssh={"known_hosts": "known", "host_keys": "strict"})
    report = ctl.json("ps", status=1)
    assert codes(report) == [("nc-002", "host_key_unknown"), ("nc-003", "host_key_changed")]
    assert "ssh-keygen -f" in report["errors"][1]["fix"]
    assert "Accepted" not in unknown.sshd_log() + changed.sshd_log()


def test_the_key_of_port_22_does_not_stand_for_another_port(lab, ctl, home):
    host, other = lab.add_many(["nc-001", "nc-002"])
    (ctl.folder / "known").write_text(f"127.0.0.1 {other.public_key}\n")
    ctl.write(host, ssh={"known_hosts": "known"})
    assert up(ctl.json("ps")) == ["up"]
    pins = home / ".local/state/fleetctl/known_hosts"
    assert pins.read_text().splitlines() == [
        "# fleetctl pinned host keys, format 1",
        f"[127.0.0.1]:{host.port} {host.public_key}",
    ]
    pins.write_text(pins.read_text().replace("format 1", "format 2"))
    assert codes(ctl.json("ps", status=1)) == [("nc-001", "newer_format")]


def test_a_key_of_another_kind_is_a_changed_key(lab, ctl):
    host = lab.add()
    ctl.write(host)
    ctl("ps")
    host.halt()
    keygen(host.folder / "host_key", "-t", "ecdsa")
    host.boot()
    assert codes(ctl.json("ps", status=1)) == [("nc-048", "host_key_changed")]


def test_rentals_are_pinned_by_instance_and_reached_by_proxy_if_need_be(lab, ctl, provider, dead_port):
    host = lab.add()
    ctl.env["VAST_API_KEY"] = KEY
    ctl.write(sources=[{"type": "vast", "url": provider.url}])
    provider.serve_vast([vast_row(host)])
    ctl("ps")
    blocked = {"ports": {"22/tcp": [{"HostPort": str(dead_port)}]}, "ssh_host": "localhost", "ssh_port": host.port}
    provider.serve_vast([vast_row(host, **blocked)])
    shown = ctl.json("ps")["hosts"][0]
    assert (shown["state"], shown["address"], shown["port"]) == ("up", "localhost", host.port)
    host.reboot(new_key=True)
    assert codes(ctl.json("ps", status=1)) == [("neucodec-nc-048", "host_key_changed")]
    provider.serve_vast([vast_row(host, id=777)])
    assert up(ctl.json("ps")) == ["up"]


def test_hosts_behind_a_jump_host_share_one_login_there(lab, ctl):
    gate = lab.add("gate", sshd="MaxStartups 2\nMaxSessions 1")
    hosts = lab.add_many([f"nc-{number:03}" for number in range(12)])
    ctl.write(*hosts, ssh={"jump": f"dev@127.0.0.1:{gate.port}"}, encode=pool(per_gpu=1))
    assert up(ctl.json("top-up")) == ["up"] * 12
    assert gate.sshd_log().count("Accepted publickey for dev") == 1
    gate.halt()
    said = ctl("ps", status=1).stderr
    assert said.count(f"the jump host dev@127.0.0.1:{gate.port}: connection refused") == 1


def test_a_proxy_command_is_run_by_a_shell(lab, ctl):
    gate, host = lab.add_many(["gate", "nc-048"])
    proxy = f"ssh -F /dev/null -i {lab.key} -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -p {gate.port}"
    (ctl.folder / "config").write_text(f"ProxyCommand={proxy} -W %h:%p root@127.0.0.1 -v\n")
    ctl.write(host, ssh={"config": "config"})
    assert up(ctl.json("ps")) == ["up"]
    assert "Accepted" in gate.sshd_log()


def test_a_pass_is_one_connection_and_one_channel(lab, ctl):
    host = lab.add(sshd="LogLevel VERBOSE")
    ctl.write(host, encode=pool())
    ctl("top-up")
    assert (host.sshd_log().count("Accepted publickey"), host.sshd_log().count("Starting session")) == (1, 1)


@pytest.mark.parametrize("shell", ["/bin/bash", "/bin/dash", "/usr/bin/fish", "/usr/bin/tcsh"])
def test_any_login_shell_and_its_noise(lab, ctl, shell):
    require_programs(shell)
    host = lab.add(shell=shell)
    noise = "printf '== CUDA ==\\nQuota: 91%% used \\377'; sh -c 'echo setlocale: oh dear >&2'\n"
    host.path("/root/.config/fish").mkdir(parents=True)
    for rc in (".bashrc", ".tcshrc", ".config/fish/config.fish"):
        host.path(f"/root/{rc}").write_text(noise)
    ctl.write(host, encode=pool())
    ctl("top-up")
    until(lambda: host.layout() == {"0": ["nc-048a", "nc-048b"]})


def test_a_login_that_never_runs_our_command_is_quoted(lab, ctl):
    host = lab.add()
    host.path("/root/.bashrc").write_text("echo 'open terminal failed: not a terminal' >&2; exit\n")
    ctl.write(host)
    said = ctl("ps", status=1).stderr
    assert "open terminal failed" in said and ".no_auto_tmux" in said


def test_a_connection_that_falls_silent_is_given_up(lab, ctl, relay):
    host = lab.add()
    line = relay(host)
    ctl.write(host.entry | {"port": line.ports[0], "timeout": 4}, encode=pool(settle="10m"))
    run = ctl.start("top-up")
    until(lambda: len(host.workers()) == 2)
    line.silent = True
    assert run.wait() == 1
    assert "fell silent" in run.output()


@pytest.mark.parametrize("nvml", [True, False], ids=["nvml", "nvidia-smi"])
def test_the_agent_runs_under_python_38(lab, ctl, python38, nvml):
    host = lab.add(nvml=nvml, gpus=[RTX_4090] * 2, early=f"mount --bind {python38} /mnt")
    if nvml:
        host.run("mount -t tmpfs tmpfs /usr/local/bin")  # No nvidia-smi to fall back on.
    host.by_hand("python3 worker.py --worker-id nc-048")
    until(host.workers)
    ctl.env["TOKEN"] = "FAKE-SECRET"
    ctl.write(host, ssh={"python": "/mnt/bin/python3.8"}, encode=pool("--say TOKEN --port {port}", secrets=["TOKEN"]))
    assert next(c for c in ctl.json("doctor")["checks"] if c["name"] == "python")["detail"].startswith("3.8.")
    assert ctl.json("top-up")["summary"][0]["running"] == 4
    assert host.path(f"/proc/{host.keepers()['nc-048b']}/exe").readlink().name == "python3.8"
    until(lambda: "TOKEN=***" in ctl("logs", "nc-048b").stdout)
    old = host.worker("nc-048b").pid
    host.kill(old)
    until(lambda: (worker := host.worker("nc-048b")) and worker.pid != old)
    ctl("stop", "--all", "--adopted")
    assert host.running() == []


def test_python_is_found_under_conda_and_its_absence_is_explained(lab, ctl, python38):
    hide = "for p in /usr/bin/python3*; do mount --bind /dev/null $p; done; mount -t tmpfs tmpfs /opt"
    conda = lab.add("nc-001", early=f"mount --bind {python38} /mnt; {hide}; ln -s /mnt /opt/conda")
    ctl.write(conda, lab.add("nc-002", early=hide))
    report = ctl.json("ps", status=1)
    assert codes(report) == [("nc-002", "python")]
    assert report["hosts"][0]["gpus"][0]["model"] == "RTX 4090"


def test_the_cache_is_used_only_if_it_is_whole_and_the_users_own(lab, ctl):
    host = lab.add()
    ctl.write(host)
    ctl("ps")
    (cached,) = host.path("/root/.cache/fleetctl/agent").iterdir()
    good, inode = cached.read_bytes(), cached.stat().st_ino
    ctl("ps")
    assert cached.stat().st_ino == inode
    for spoil in (
        lambda: cached.write_bytes(good[:999]),
        lambda: cached.chmod(0o666),
        lambda: os.chown(cached, 4243, 0),
    ):
        spoil()
        with contextlib.closing(cached.open()) as spoiled:
            assert up(ctl.json("ps")) == ["up"]
            assert os.fstat(spoiled.fileno()).st_nlink == 0


def test_looking_needs_no_write_on_the_host(lab, ctl):
    host = lab.add(late="mount -t tmpfs -o ro tmpfs /root; mount -t tmpfs -o ro tmpfs /tmp")
    host.by_hand("python3 worker.py --worker-id nc-048")
    until(host.workers)
    ctl.write(host, encode=pool())
    assert ctl.states() == {"nc-048a": "running"}
    assert codes(ctl.json("top-up", status=1)) == [("nc-048", "not_writable")]
    ctl("stop", "nc-048a")
    assert host.workers() == []


def test_hosts_that_share_a_home_keep_their_own_records(lab, ctl):
    first = lab.add("lab1")
    second = lab.add("lab2", early=f"mount --bind {first.folder}/root /run/host/root")
    ctl.write(first, second, encode=pool())
    ctl("top-up")
    assert list(ctl.states()) == ["lab1a", "lab1b", "lab2a", "lab2b"]
    assert len(list(first.path("/root/.local/state/fleetctl/hosts").iterdir())) == 2
