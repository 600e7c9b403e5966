"""What the `cron` commands do."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

import click
import msgspec

from fleetctl import inventory, journal
from fleetctl.cli.draw import problems
from fleetctl.cli.draw.screen import Screen
from fleetctl.cli.options import given
from fleetctl.cli.running import print_listing
from fleetctl.errors import FleetError, UsageError
from fleetctl.inventory.schema import CommandSource, Inventory
from fleetctl.report import Problem, Report
from fleetctl.text import duration, excerpt, plain
from fleetctl.timers import scheduler_for

# They say where things are. None is a secret, and a crontab is no place for one.
_CARRIED = (
    "HOME",
    "XDG_CONFIG_HOME",
    "XDG_STATE_HOME",
    "XDG_CACHE_HOME",
    "XDG_DATA_HOME",
    "PYTHONPATH",
    "PYTHON_KEYRING_BACKEND",
    "VAST_URL",
    "RUNPOD_REST_V2_API_URL",
    "SSL_CERT_FILE",
)
_KEY_FIX = "set `key:` under `ssh` to a key without a passphrase: a timer has no SSH agent of yours"
_FIXES = {
    "secret_missing": "a timer has none of your variables, and may find the keyring locked: "
    "run `fleetctl secret set NAME --store file`",
    "ssh_key": _KEY_FIX,
    "auth": _KEY_FIX,
}
_BLOCKING = ("secret_missing", "ssh_key", "ssh_config", "source", "inventory", "files", "no_match", "newer_format")


def _environment(spec: Inventory, bare: Mapping[str, str]) -> dict[str, str]:
    env = {name: os.environ[name] for name in _CARRIED if os.environ.get(name, bare.get(name)) != bare.get(name)}
    # systemd's session bus keeps its address from one login to the next. Any other would be stale by tomorrow.
    bus = os.environ.get("DBUS_SESSION_BUS_ADDRESS", "")
    if bus == f"unix:path=/run/user/{os.getuid()}/bus":
        env["DBUS_SESSION_BUS_ADDRESS"] = bus
    commands = [source.command for source in spec.sources if isinstance(source, CommandSource)]
    commands += [store.argument or "" for store in spec.secret_stores if store.kind == "command"]
    commands += [spec.notify.command or ""] if spec.notify else []
    names = [name for command in commands for name in re.findall(r"(?:^|[|;&(\n])\s*([\w.-]+)(?=\s|$)", command)]
    missing = (shutil.which(name) for name in [*names, "ssh"] if not shutil.which(name, path=bare["PATH"]))
    folders = dict.fromkeys(os.path.dirname(os.path.abspath(path)) for path in missing if path)
    return env | ({"PATH": ":".join([bare["PATH"], *folders])} if folders else {})


def _doctor(fleetctl: Sequence[str], selectors: Sequence[str], env: Mapping[str, str]) -> Report:
    argv = [*fleetctl, "doctor", "--json", "--", *selectors]
    # Its own session has no terminal to prompt on.
    done = subprocess.run(argv, env=env, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True)
    try:
        return msgspec.json.decode(done.stdout, type=Report)
    except msgspec.MsgspecError:
        said = excerpt(done.stderr.strip().rpartition(b"\n")[2])
        raise FleetError(
            "cron", f"fleetctl does not start in a bare environment: {said}", "install it in a venv"
        ) from None


def _obstacles(fleetctl: Sequence[str], selectors: Sequence[str], env: Mapping[str, str]) -> list[Problem]:
    """What would fail on every tick. A host that is down today is no reason not to watch over the rest."""
    report = _doctor(fleetctl, selectors, env)
    found = [error for error in report.errors if error.code in _BLOCKING]
    refused = [error for error in report.errors if error.code == "auth"]
    tried = [host for host in report.hosts if host.state != "skipped"]
    if tried and not any(host.state == "up" for host in tried):
        return found or [error for error in report.errors if error.host]
    if refused:
        here = _doctor(fleetctl, [error.host or "" for error in refused], os.environ)
        found += [error for error in refused if any(h.name == error.host and h.state == "up" for h in here.hosts)]
    return found


def _for_a_timer(problem: Problem) -> Problem:
    missing = re.search(r"the secret (\w+) was not found", problem.message)
    fix = _FIXES["secret_missing"].replace("NAME", missing[1]) if missing else _FIXES.get(problem.code, problem.fix)
    return msgspec.structs.replace(problem, fix=fix)


def install(selectors: Sequence[str], narrowing: Sequence[str], every_s: float, dry_run: bool) -> int:
    spec = inventory.load(given.get("inventory"))
    if not spec.pools:
        raise UsageError("inventory", "the inventory has no pools", "add one under `pools:`")
    scheduler = scheduler_for(spec.path)
    bare = scheduler.bare_environment()
    env = _environment(spec, bare)
    # -P keeps a folder called fleetctl in the home from shadowing the package.
    fleetctl = [sys.executable, "-P", "-m", "fleetctl", "-i", str(spec.path)]
    entry = scheduler.entry([*fleetctl, "rebalance", "--quiet", *narrowing, *selectors], env, every_s)
    scheduler.installed()
    if obstacles := _obstacles(fleetctl, selectors, bare | env):
        errors = Screen(stderr=True)
        errors.show([[(f"Nothing was installed. In {scheduler.name}'s bare environment:", "bold")]])
        errors.show(problems.grouped(map(_for_a_timer, obstacles), errors.width))
        return 1
    if not dry_run:
        scheduler.replace(entry)
    click.echo(f"The SSH key, the sources and the secrets work in {scheduler.name}'s bare environment.")
    click.echo(f"{'Would install' if dry_run else 'Installed'}:\n{entry}")
    if spec.notify is None:
        click.echo("To hear of problems, add `notify:` to the inventory. `fleetctl cron show` tells of the last pass.")
    return 0


def show(as_json: bool) -> None:
    path = inventory.find(given.get("inventory"))
    entry = scheduler_for(path).installed()
    with journal.opened(path) as book:
        last = book.last_pass()
    if as_json:
        described = last and dict(zip(("at", "ok", "message"), last, strict=True))
        print_listing(entry=entry, last_pass=described)
        return
    click.echo(entry or "Nothing is scheduled for this inventory. `fleetctl cron install` does that.")
    if last is None:
        click.echo("No pass has run yet.")
        return
    at, ok, message = last
    when = f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(at))}, {duration(max(0, time.time() - at))} ago"
    click.echo(f"The last pass was at {when}. It {'ended well' if ok else 'fell short'}: {plain(message)}")


def remove(dry_run: bool) -> None:
    scheduler = scheduler_for(inventory.find(given.get("inventory")))
    entry = scheduler.installed()
    if entry and not dry_run:
        scheduler.replace(None)
    click.echo(
        f"{'Would remove' if dry_run else 'Removed'}:\n{entry}" if entry else "Nothing is scheduled for this inventory."
    )
