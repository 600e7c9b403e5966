"""Our reading of ssh's config against that of the real `ssh -G`, and what else a login reads on the controller."""

import pwd
from pathlib import Path

import pytest
from msgspec.structs import replace

from fleetctl import FleetError
from fleetctl.model import Login, Route
from fleetctl.timers.crontab import Crontab
from fleetctl.transport.pins import Pins
from fleetctl.transport.ssh_config import Resolver, ask_ssh, to_endpoint
from tests.driver import require_programs

COMMON = "\nHost *\n  IdentityFile /keys/last\n  UserKnownHostsFile /known/%h /known/all\n"
CONFIGS = {
    "first value wins": "Host a\n Port 1\n User x\nHost a b\n Port 2\n HostName %h.Example.com\nHost *\n User y\n",
    "comments": "Host b # replaces a, Pat's\n Port 2222 # lab\n#Port 1\n",
    "equals and quotes": 'Host=a\n Port = 23\n IdentityFile="/keys/my key"\n ProxyCommand=nc %h %p # kept\n',
    "negation and globs": "Host ? !b\n User short\nHost gpu[1]\n Port 9\nHost GPU*\n Port 8\nHost gpu*\n HostKeyAlias farm\n",
    "proxy order": "Host a\n ProxyCommand nc %h %p\nHost b\n ProxyJump none\nHost *\n ProxyJump me@gate:23\n ProxyCommand x\n",
    "includes are sorted and do not leak": "Include {folder}/d/*\nUser outer\nHost b\n Include {folder}/inner\n",
    "match": 'Match originalhost a\n Port 7\nMatch host gpu* user nobody\n Port 8\nMatch exec "test %n = b"\n Port 9\n',
    "flags": "IdentitiesOnly yes\nStrictHostKeyChecking yes\nIdentityAgent /agent/%r\nCertificateFile /certs/c\n",
    "windows line ends": "Host a\r\n\tPort 23\r\n\tUser x\r\n",
}


@pytest.mark.parametrize("text", CONFIGS.values(), ids=CONFIGS)
async def test_we_read_it_as_ssh_does(text):
    require_programs("ssh")
    Path("d").mkdir()
    Path("d/2").write_text("Host a\n Port 2\nHost gpu1\n")
    Path("d/1").write_text("Host a\n Port 1\n")
    Path("inner").write_text("Port 5\nHost a\n HostName never\n")
    Path("config").write_text(text.replace("{folder}", str(Path.cwd())) + COMMON)
    resolver, plain = Resolver(), Login(config=str(Path("config").absolute()))
    for route, login in [
        *((Route(name), plain) for name in ("a", "b", "gpu1")),
        (Route("a", 99), replace(plain, user="me")),
    ]:
        assert await resolver.resolve(route, login) == to_endpoint(route, login, await ask_ssh(route, login))


async def test_an_account_with_no_name_is_told_how_to_get_one(monkeypatch):
    for name in ("LOGNAME", "USER", "LNAME", "USERNAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    with pytest.raises(FleetError, match="LOGNAME"):
        await Resolver().resolve(Route("a"), Login(config="/dev/null"))
    with pytest.raises(FleetError, match="LOGNAME"):
        Crontab("mark").bare_environment()


def test_a_key_is_pinned_after_an_edit_that_left_no_final_newline():
    pins = Pins()
    pins.add("a", "ssh-ed25519 AAAA")
    pins.path.write_text(pins.path.read_text().rstrip())
    pins.add("b", "ssh-ed25519 BBBB")
    assert (Pins().keys("a"), Pins().keys("b")) == (["ssh-ed25519 AAAA"], ["ssh-ed25519 BBBB"])
