"""Write the fixtures in `v0_1_0/` by running release 0.1.0. Like the OpenSSH lab, it needs root.

Run it as `python -m tests.compat.generate`, and only after a change to the scenario or to what is described.
"""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path

from tests import lab as labs
from tests.compat import interface, scenario, stored
from tests.compat.release import FIXTURES, extract, release_driver


@contextlib.contextmanager
def fresh_fleet(folder, release, tools):
    """The release as a controller with an empty home, and a new host."""
    for name in ("home", "work"):
        (folder / name).mkdir(parents=True)
    os.environ.update(HOME=str(folder / "home"), PATH=scenario.use_crontab_file(folder / "cron"))
    with (
        contextlib.closing(labs.Lab(folder / "lab", tools)) as lab,
        contextlib.closing(release_driver(release, folder / "work", lab.key)) as ctl,
    ):
        yield ctl, lab.add(gpus=scenario.GPUS)


def save_json(name, document, values=None):
    text = json.dumps(document, indent=1, ensure_ascii=False) + "\n"
    (FIXTURES / name).write_text(stored.with_placeholders(text, values) if values else text)


def without_repeats(facts):
    """That a key exists need not be said of one whose type is known."""
    implied = {fact.partition(" is ")[0] + " exists" for fact in facts if " is " in fact}
    return [fact for fact in facts if fact not in implied]


def generate(scratch, dead_port):
    release, tools = extract(scratch / "release"), labs.build_tools(scratch / "tools")
    for name in [name for name in os.environ if name.startswith(("XDG_", "FLEETCTL_", "SSH_", "DBUS_"))]:
        del os.environ[name]
    os.environ["PYTHON_KEYRING_BACKEND"] = "keyring.backends.fail.Keyring"
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    with fresh_fleet(scratch / "first", release, tools) as (ctl, host):
        save_json("interface.json", interface.describe(os.environ | ctl.env))
        documents = scenario.transcript_facts(scenario.play(ctl, host, dead_port))
        save_json("documents.json", {command: without_repeats(facts) for command, facts in documents.items()})
        stored.save(host, stored.placeholders(ctl, host, dead_port))
    with fresh_fleet(scratch / "second", release, tools) as (ctl, host):
        values = stored.placeholders(ctl, host, dead_port)
        scenario.write_project(ctl, host, scenario.unreachable_host(dead_port))
        stored.restore(host, values)
        save_json("readings.json", stored.read_back(ctl), values)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, labs.reserve_port() as held:
        generate(Path(scratch), held.getsockname()[1])
