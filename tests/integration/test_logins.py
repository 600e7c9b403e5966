"""Hardware keys, and servers that want no key."""

import asyncio
import os

import asyncssh
import pytest
from asyncssh.sk_eddsa import _SKEd25519Key

from fleetctl import Fleet
from fleetctl.transport import identities
from tests.driver import codes, up

LINK = "https://login.example.com/a/l1b2c3"


def hardware_key(path):
    """The file of a key whose device is not plugged in."""
    public = asyncssh.generate_private_key("ssh-ed25519").public_data[-32:]
    _SKEd25519Key.make_private((public, "ssh:", 1, os.urandom(32), b"")).write_private_key(path)
    return path


def use_keys(ctl, host, *paths, **ssh):
    (ctl.folder / "config").write_text("".join(f"IdentityFile {path}\n" for path in paths))
    ctl.write(host, ssh={"key": None, "config": "config", **ssh})


async def test_a_hardware_key_that_cannot_sign_does_not_keep_the_next_from_being_tried(lab, ctl, monkeypatch):
    host, key = lab.add(), hardware_key(ctl.folder / "id_ed25519_sk")
    use_keys(ctl, host, key, lab.key)
    assert up(ctl.json("ps")) == ["up"]
    # Where fido2 is installed the key is offered, and fails only when it is to sign.
    monkeypatch.setattr(identities.asyncssh.sk, "sk_available", True)
    with (host.folder / "authorized_keys").open("ab") as file:
        file.write(asyncssh.read_private_key(key).export_public_key())
    async with Fleet() as fleet:
        assert (await fleet.ps()).ok
    use_keys(ctl, host, key)
    assert "is a hardware key, and no SSH agent holds it" in ctl("ps", status=1).stderr


def test_a_controller_with_no_key_gets_in_where_none_is_needed(lab, ctl):
    host = lab.add(sshd="Match User dev\nPubkeyAuthentication no\nPasswordAuthentication yes\nPermitEmptyPasswords yes")
    passwd = host.folder / "passwd"
    passwd.write_text(passwd.read_text().replace("dev:*:", "dev::"))
    use_keys(ctl, host, "/no/such/key", "/nor/this", user="dev")
    assert up(ctl.json("ps")) == ["up"]
    use_keys(ctl, host, "/no/such/key", "/nor/this", user="root")
    assert codes(ctl.json("ps", status=1)) == [("nc-048", "ssh_key")]


@pytest.mark.parametrize("waits", [True, False], ids=["it waits for a visit", "it refuses"])
async def test_a_servers_banner_is_shown_when_the_login_does_not_finish(ctl, waits):
    class Server(asyncssh.SSHServer):
        def connection_made(self, connection):
            self.connection = connection

        async def begin_auth(self, user):
            self.connection.send_auth_banner(f"{'A legal notice. ' * 99}\n# To authenticate,\x1b[2J visit: {LINK}\n")
            if waits:
                await self.connection.wait_closed()
            return True

    host_keys = [asyncssh.generate_private_key("ssh-ed25519")]
    options = {"server_factory": Server, "server_host_keys": host_keys, "config": None, "gss_host": None}
    async with asyncssh.listen("127.0.0.1", 0, **options) as server:
        use_keys(ctl, {"name": "a", "address": "127.0.0.1", "port": server.get_port()}, "/no/such/key", timeout=3)
        (error,) = (await asyncio.to_thread(ctl.json, "ps", status=1))["errors"]
    assert error["message"].endswith(f"# To authenticate, visit: {LINK}")
    assert error["code"] == ("unreachable" if waits else "ssh_key")
