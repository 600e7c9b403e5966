"""Secret stores. The keyring is a real gnome-keyring, on a D-Bus of the test's own."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fleetctl import FleetError, files
from fleetctl.model import Store
from fleetctl.remote import manifest
from fleetctl.secrets import Secrets
from tests.driver import require_programs

VALUE = "FAKE-SECRET 'a' \"b\" $(c)\nd"
NEEDS = {"hosts": ["a"], "pools": {"p": {"command": "x", "per_gpu": 1, "secrets": ["TOKEN"]}}}
READ = (
    "import asyncio, pathlib; from fleetctl.secrets import Secrets, stores; from fleetctl.model import DEFAULT_STORES\n"
    "stores.KEYRING_TIMEOUT_S = {}\n"
    "try: print(asyncio.run(Secrets(DEFAULT_STORES, pathlib.Path()).get(['TOKEN']))['TOKEN'], end='')\n"
    "except Exception as error: print(error)"
)


def python(ctl, code):
    env = {**os.environ, **ctl.env}
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, check=True).stdout


@pytest.fixture
def keyring(ctl, monkeypatch, tmp_path_factory):
    """Yields the daemon's process."""
    require_programs("dbus-run-session", "gnome-keyring-daemon")
    monkeypatch.delenv("PYTHON_KEYRING_BACKEND")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path_factory.mktemp("run")))
    script = """printf test-password | gnome-keyring-daemon --foreground --unlock --components=secrets >/dev/null &
        until dbus-send --session --print-reply --dest=org.freedesktop.DBus / org.freedesktop.DBus.NameHasOwner \\
            string:org.freedesktop.secrets | grep -q true; do sleep 0.05; done
        echo $! $DBUS_SESSION_BUS_ADDRESS; read -r _; kill -KILL $!"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["dbus-run-session", "--", "sh", "-c", script], text=True, **pipes) as session:
        pid, ctl.env["DBUS_SESSION_BUS_ADDRESS"] = session.stdout.readline().split()
        yield int(pid)


def where(ctl):
    return {secret["name"]: secret["store"] for secret in ctl.json("secret", "list")["secrets"]}


def test_an_unlocked_keyring(ctl, keyring, home):
    ctl("secret", "set", "TOKEN", input=VALUE + "\n")
    assert python(ctl, "import keyring; print(keyring.get_password('fleetctl', 'TOKEN'), end='')") == VALUE
    assert python(ctl, READ.format(30)) == VALUE
    assert where(ctl) == {"TOKEN": "keyring"}
    assert not any(b"FAKE-SECRET" in path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert "asked first" in ctl("secret", "set", "TOKEN", "--store", "file", input="other").stderr
    ctl("secret", "rm", "TOKEN")
    assert where(ctl) == {}
    ctl("secret", "rm", "TOKEN", status=1)


def test_a_locked_keyring_is_passed_over(ctl, keyring):
    ctl("secret", "set", "TOKEN", input=VALUE)
    python(ctl, "import secretstorage as s; s.get_default_collection(s.dbus_init()).lock()")
    assert "keyring: locked; file: not set; env: not set" in python(ctl, READ.format(30))
    assert "--store file" in ctl("secret", "set", "OTHER", input="x", status=1).stderr
    ctl.env["TOKEN"] = "from-env"
    assert python(ctl, READ.format(30)) == "from-env"


def test_a_keyring_that_never_answers_is_given_up_and_does_not_block_the_exit(ctl, keyring):
    os.kill(keyring, signal.SIGSTOP)
    assert "keyring: locked, or no answer in 1 s" in python(ctl, READ.format(1))


@pytest.mark.parametrize("backend", [None, "keyring.backends.null.Keyring"], ids=["no bus", "null backend"])
def test_without_a_keyring_nothing_is_stored_until_the_file_is_asked_for(ctl, home, monkeypatch, backend):
    monkeypatch.setenv("PYTHON_KEYRING_BACKEND", backend or "")
    monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", f"unix:path={home}/no-bus")
    if backend is None:
        require_programs("dbus-run-session")  # Elsewhere, as on macOS, the keyring is the user's own.
    assert "--store file" in ctl("secret", "set", "TOKEN", input=VALUE, status=1).stderr
    assert list(home.rglob("*.json")) == []
    ctl("secret", "set", "TOKEN", "--store", "file", input=VALUE)
    (path,) = home.rglob("secrets.json")
    assert path.stat().st_mode & 0o777 == 0o600
    assert json.loads(path.read_text()) == {"version": 1, "secrets": {"TOKEN": VALUE}}
    assert python(ctl, READ.format(30)) == VALUE


@pytest.mark.parametrize("arguments", [["TOKEN", "FAKE-SECRET"], ["TOKEN=FAKE-SECRET"], ["FAKE-SECRET"], ["EMPTY"]])
def test_a_value_is_never_an_argument_and_never_empty(ctl, home, arguments):
    ctl("secret", "set", *arguments, "--store", "file", status=2)
    assert list(home.rglob("*.json")) == []


def test_import_takes_a_whole_env_file_or_none_of_it(ctl):
    Path("a.env").write_text("A=1\n\nFAKE-SECRET oops\n")
    assert "a.env:3" in ctl("secret", "import", "a.env", "--store", "file", status=2).stderr
    Path("a.env").write_text('# note\nexport TOKEN="FAKE-SECRET${HOME}\\nb" # c\nEMPTY=\n')
    ctl("secret", "import", "a.env", "--store", "file", "--dry-run")
    assert where(ctl) == {}
    assert "EMPTY" in ctl("secret", "import", "a.env", "--store", "file").stderr
    assert python(ctl, READ.format(30)) == "FAKE-SECRET${HOME}\nb"


def test_list_shows_what_pools_need_and_lack(ctl):
    Path("inventory.yaml").write_text(json.dumps(NEEDS))
    assert ctl.json("secret", "list")["secrets"] == [{"name": "TOKEN", "store": None, "pools": ["p"], "note": None}]


def test_list_gives_a_command_store_only_names_of_variables(ctl):
    Path("my.env").write_text("A=1\nb>made=2\n")
    ctl.write("a", secret_stores=[{"command": "echo {name}"}, {"file": "my.env"}])
    assert list(where(ctl)) == ["A"] and not Path("made").exists()


@pytest.mark.parametrize("entry", [".", "*", "**/*"])
def test_secret_files_are_shipped_only_by_name(entry):
    project = files.config_folder()
    (project / "__pycache__").mkdir(parents=True)
    for name in ("inventory.yaml", "secrets.json", "prod.env", "worker.py", "__pycache__/worker.pyc"):
        (project / name).touch()
    (project / "link.env").symlink_to("prod.env")
    private = {project / "inventory.yaml", project / "../fleetctl/prod.env"}
    assert [item.name for item in manifest.collect([entry], project, private)] == ["worker.py"]
    assert [item.name for item in manifest.collect([entry, "prod.env"], project, private)] == ["prod.env", "worker.py"]


@pytest.mark.parametrize(
    ("text", "mode", "words"),
    [
        ('{"version": 2, "secrets": {"TOKEN": "x"}}', 0o600, "format 2"),
        ('{"version": 1, "secrets": {"TOKEN": "x"}}', 0o644, "chmod 600"),
        ('{"version": 1, "secrets": {"TOKEN": "FAKE-SECRET', 0o600, "damaged"),
        pytest.param('{"version": ' + "[" * 200_000, 0o600, "damaged", id="nested"),
    ],
)
async def test_a_secrets_file_that_cannot_be_trusted_is_neither_read_nor_overwritten(text, mode, words):
    path = Path("secrets.json").absolute()
    path.write_text(text)
    path.chmod(mode)
    secrets = Secrets([Store("file", str(path))], Path())
    for action in (secrets.get(["TOKEN"]), secrets.backends[0].put("OTHER", "y")):
        with pytest.raises(FleetError, match=words) as raised:
            await action
        assert "FAKE-SECRET" not in str(raised.value)
    assert path.read_text() == text


async def test_stores_are_asked_in_order_and_each_answer_is_reported(monkeypatch):
    Path("my.env").write_text("B=from-file\n")
    command = "echo FAKE-SECRET >&2; [ {name} = A ] && echo from-command"
    secrets = Secrets([Store("command", command), Store("file", "my.env"), Store("env")], Path())
    monkeypatch.setenv("B", "from-env")
    assert await secrets.get(["A", "B"]) == {"A": "from-command", "B": "from-file"}
    with pytest.raises(FleetError, match=r"exited with status 1; file my\.env: not set; env: not set"):
        await secrets.get(["C"])


async def test_systemd_credentials_through_a_command(monkeypatch, tmp_path):
    (tmp_path / "TOKEN").write_text(VALUE)
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    secrets = Secrets([Store("command", 'cat "$CREDENTIALS_DIRECTORY"/{name}')], Path())
    assert await secrets.get(["TOKEN"]) == {"TOKEN": VALUE}


PLAIN_KEYRING = """
import json, pathlib, keyring.backend
class PlaintextKeyring(keyring.backend.KeyringBackend):
    priority, file_path = 0.5, "keyring_pass.cfg"
    def entries(self):
        return json.loads(pathlib.Path(self.file_path).read_text())
    def get_password(self, service, name):
        return self.entries().get(service + name)
    def set_password(self, service, name, value):
        pathlib.Path(self.file_path).write_text(json.dumps(self.entries() | {service + name: value}))
"""


def test_a_keyring_that_is_a_plain_file_works_and_is_called_that(ctl):
    """It stands in for keyrings.alt. Installing that package would change which keyring the other tests get."""
    (ctl.folder / "plain.py").write_text(PLAIN_KEYRING)
    (ctl.folder / "keyring_pass.cfg").write_text("{}")
    ctl.env |= {"PYTHONPATH": str(ctl.folder), "PYTHON_KEYRING_BACKEND": "plain.PlaintextKeyring"}
    words = "really the unencrypted file keyring_pass.cfg"
    for options in (["--dry-run"], []):
        assert words in ctl("secret", "set", "TOKEN", *options, input=VALUE).stdout
    (listed,) = ctl.json("secret", "list")["secrets"]
    assert (listed["store"], listed["note"]) == ("keyring", words)
    assert words in ctl("secret", "list").stdout
