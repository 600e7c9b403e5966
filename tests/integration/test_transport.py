"""Logins, keys, host keys, jump hosts and the agent's start, against real sshd and through both transports."""

import os
import re
import shutil
import subprocess

import pytest

from tests.driver import SHORT_TIMEOUT_S, codes, pool, require_programs, up
from tests.lab import keygen, until
from tests.lab.provider import KEY, vast_row


@pytest.fixture(autouse=True, params=["asyncssh", "openssh"])
def via(request, ctl, home):
    ctl.via = request.param
    # The ssh program finds its home in the password file. This config keeps it away from the machine's own keys.
    (home / ".ssh").mkdir()
    (home / ".ssh/config").write_text(f"IdentityFile {home}/.ssh/id_ed25519\n")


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
    if ctl.via == "asyncssh":
        (home / ".ssh/config").unlink()
    shutil.copy(lab.key, home / ".ssh")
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


@pytest.mark.parametrize("kind", ["ed25519", "rsa", "ecdsa"])
def test_our_own_login_is_one_request(lab, ctl, kind):
    keygen(lab.key, "-t", kind)
    host = lab.add(sshd="LogLevel DEBUG1")
    ctl.write(host)
    assert up(ctl.json("ps")) == ["up"]
    methods = re.findall(r"userauth-request for user root .* method (\w+)", host.sshd_log())
    assert methods == (["publickey"] if ctl.via == "asyncssh" else ["none", "publickey", "publickey"])


def test_a_server_that_wants_no_key_lets_us_in(lab, ctl):
    host = lab.add(sshd="Match User dev\nPubkeyAuthentication no\nPasswordAuthentication yes\nPermitEmptyPasswords yes")
    passwd = host.folder / "passwd"
    passwd.write_text(passwd.read_text().replace("dev:*:", "dev::"))
    ctl.write(host, ssh={"user": "dev"})
    assert up(ctl.json("ps")) == ["up"]
    assert "Accepted none for dev" in host.sshd_log()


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
    hosts = lab.add_many([f"nc-{number:03}" for number in range(3)])
    ctl.write(*hosts, ssh={"jump": f"dev@127.0.0.1:{gate.port}"}, encode=pool(per_gpu=1))
    assert up(ctl.json("top-up")) == ["up"] * 3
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
    ctl.write(host.entry | {"port": line.ports[0], "timeout": SHORT_TIMEOUT_S}, encode=pool(settle="10m"))
    run = ctl.start("top-up")
    until(lambda: len(host.workers()) == 2)
    line.silent = True
    assert run.wait() == 1
    assert "fell silent" in run.output()


def test_ssh_logs_in_by_the_fleets_name_with_the_pinned_key(lab, ctl, provider, dead_port):
    gate, host = lab.add_many(["gate", "nc-048"])
    blocked = {"ports": {"22/tcp": [{"HostPort": str(dead_port)}]}, "ssh_host": "127.0.0.1", "ssh_port": host.port}
    provider.serve_vast([vast_row(host, **blocked)])
    ctl.env["VAST_API_KEY"] = KEY
    source = {"type": "vast", "url": provider.url, "name_from": r"nc-\d+", "jump": f"dev@127.0.0.1:{gate.port}"}
    ctl.write(sources=[source])
    assert ctl("ssh", "nc-048", "--", "hostname; exit 7", status=7).stdout == "nc-048\n"
    provider.serve_vast([vast_row(host)])
    host.reboot(new_key=True)
    assert "HAS CHANGED" in ctl("ssh", "nc-048", "true", status=255).stderr
    assert "Accepted" not in host.sshd_log()


def test_a_key_pinned_by_one_transport_binds_the_other(lab, ctl):
    host = lab.add()
    ctl.write(host)
    ctl("ps")
    host.reboot(new_key=True)
    ctl.write(host, ssh={"via": "openssh" if ctl.via == "asyncssh" else "asyncssh"})
    assert "--forget-key nc-048" in ctl("ps", status=1).stderr


def test_logins_that_a_crowded_sshd_drops_are_tried_again(lab, ctl):
    host = lab.add(sshd="MaxStartups 1")
    ctl.write(*(host.entry | {"name": user, "user": user} for user in ("root", "dev", "other")))
    assert up(ctl.json("ps")) == ["up"] * 3


def test_sixty_hosts_behind_one_jump_host_with_few_descriptors(lab, ctl):
    gate = lab.add("gate", sshd="MaxStartups 3")
    ctl.write(
        *lab.add_many([f"nc-{n:03}" for n in range(60)]), ssh={"jump": f"dev@127.0.0.1:{gate.port}", "timeout": 60}
    )
    assert up(ctl.json("ps", limits="-n 128")) == ["up"] * 60
    assert gate.sshd_log().count("Accepted") == 1


def test_the_ssh_agent_is_never_forwarded(lab, ctl, ssh_agent):
    (ctl.folder / "config").write_text("ForwardAgent yes\n")
    host = lab.add()
    ctl.write(host, ssh={"config": "config"})
    watching = ctl.start("ps", "--watch")
    until(lambda: "RTX 4090" in watching.output())
    assert not [process for process in host.processes() if "SSH_AUTH_SOCK" in process.env]


def test_a_proxy_that_insists_on_a_terminal_is_explained(lab, ctl):
    ctl.write(lab.add(sshd="ForceCommand echo Error: Your SSH client does not support PTY"))
    assert "expose the pod's TCP port 22" in ctl("ps", status=1).stderr
