"""Saving the state of a controller and a host as text, and putting it back somewhere else.

Whatever depends on the machine is saved as a placeholder, such as `@INVENTORY@`. SQLite files are saved as SQL.
"""

import contextlib
import re
import sqlite3
from pathlib import Path

from tests.compat.release import FIXTURES

STATE = FIXTURES / "state"
CONTROLLER_FILES = {
    "journal.sql": ".local/state/fleetctl/journal.sqlite",
    "jobs.sql": ".local/state/fleetctl/jobs.sqlite",
    "known_hosts": ".local/state/fleetctl/known_hosts",
    "secrets.json": ".config/fleetctl/secrets.json",
}
READINGS = ("events --lines 1000", "jobs", "cron show", "secret list", "ps nc-048", "logs whole.1")
"""Commands that show the stored state and change nothing."""


def host_folder(host):
    """Where release 0.1.0 keeps root's records, as the host sees it."""
    machine_id = Path("/etc/machine-id").read_text().strip() if Path("/etc/machine-id").exists() else ""
    return f"/root/.local/state/fleetctl/hosts/{machine_id[:32] or 'none'}-{host.name}"


def placeholders(ctl, host, dead_port):
    return {
        "@INVENTORY@": str(ctl.folder.resolve() / "inventory.yaml"),
        "@HOST_FOLDER@": host_folder(host),
        "@HOST_KEY@": host.public_key,
        "@HOST_ADDRESS@": f"[127.0.0.1]:{host.port}",
        "@DEAD_ADDRESS@": f"127.0.0.1:{dead_port}",
    }


def with_placeholders(text, values):
    for placeholder, value in values.items():
        text = text.replace(value, placeholder)
    # No machine has this boot id, so the saved pids can never be taken for living processes.
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return text.replace(boot_id, "00000000-0000-0000-0000-000000000000")


def filled(text, values):
    return re.sub("|".join(values), lambda match: values[match[0]], text)


def dump(path):
    def readable(blob):
        return "CAST('{}' AS BLOB)".format(bytes.fromhex(blob[1]).decode().replace("'", "''"))

    with contextlib.closing(sqlite3.connect(path)) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        statements = [*database.iterdump(), f"PRAGMA user_version = {version};\n"]
    return re.sub(r"X'([0-9A-F]+)'", readable, "\n".join(statements))


def write(path, text):
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(mode=0o600)
    if path.suffix == ".sqlite":
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.executescript(text)
    else:
        path.write_text(text)


def save(host, values):
    for name, place in CONTROLLER_FILES.items():
        path = Path.home() / place
        write(STATE / name, with_placeholders(dump(path) if path.suffix == ".sqlite" else path.read_text(), values))
    write(STATE / "gpus", (host.folder / "lab/gpus").read_text())
    folder = host.path(host_folder(host))
    for path in folder.rglob("*"):
        if path.is_file() and path.parent.name != "locks":
            write(STATE / "host" / path.relative_to(folder), with_placeholders(path.read_text(), values))


def restore(host, values):
    """The host is then as if it had rebooted since the release last saw it."""
    for name, place in CONTROLLER_FILES.items():
        write(Path.home() / place, filled((STATE / name).read_text(), values))
    (host.folder / "lab/gpus").write_text((STATE / "gpus").read_text())
    for path in (STATE / "host").rglob("*"):
        if path.is_file():
            write(host.path(host_folder(host)) / path.relative_to(STATE / "host"), filled(path.read_text(), values))


def read_back(ctl):
    """What the commands show of the restored state, without the values that differ from run to run."""

    def steady(value):
        if isinstance(value, dict):
            return {key: steady(child) for key, child in value.items() if key not in ("age_s", "port")}
        return [steady(child) for child in value] if isinstance(value, list) else value

    return {line: steady(ctl.json(*line.split())) for line in READINGS}
