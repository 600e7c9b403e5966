"""Install, show and remove the timer that runs `rebalance --quiet` for an inventory."""

import contextlib
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fleetctl.commands.secrets import ListedSecret
from fleetctl.errors import FleetError, UsageError
from fleetctl.inventory.schema import CommandSource, Inventory
from fleetctl.report import Problem, Report
from fleetctl.store import history
from fleetctl.text import excerpt
from fleetctl.timers import scheduler_for
from fleetctl.timers.crontab import run_detached

T = TypeVar("T")
_Run = Callable[[Sequence[str]], tuple[bytes, bytes]]
"""Runs fleetctl with these arguments, and returns its stdout and stderr."""

# These variables are copied into the timer's entry. They hold only locations: a crontab must never hold a secret.
_COPIED_VARIABLES = (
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
_SECRET_FIX = (
    "a timer has none of your variables, and may find the keyring locked: run `fleetctl secret set {name} --store file`"
)
_BLOCKING_CODES = (
    "secret_missing",
    "ssh_key",
    "ssh_config",
    "source",
    "inventory",
    "files",
    "no_match",
    "newer_format",
)


class Installation(Struct, frozen=True):
    timer: str
    """The name of the system's scheduler, such as "cron"."""
    entry: str
    problems: tuple[Problem, ...]
    """What would make every pass fail. If there are any, nothing was installed."""
    warning: str | None
    """Why the entry would not run for now."""


class LastPass(Struct, frozen=True):
    at: float
    ok: bool
    message: str


class Schedule(Struct, frozen=True):
    entry: str | None
    last_pass: LastPass | None
    warning: str | None


class _SecretList(Struct, frozen=True):
    secrets: tuple[ListedSecret, ...] = ()


def install(
    inventory: Inventory,
    selectors: Sequence[str],
    pools: Sequence[str],
    gpus: Sequence[str],
    every_s: float,
    dry_run: bool,
) -> Installation:
    """Check that a pass would work in the timer's environment, and install the timer if so."""
    if not inventory.pools:
        raise UsageError("inventory", "the inventory has no pools", "add one under `pools:`")
    scheduler = scheduler_for(inventory.path)
    extra = _extra_environment(inventory, scheduler.bare_environment())
    # -P keeps a folder called fleetctl in the home folder from shadowing the package.
    fleetctl = [sys.executable, "-P", "-m", "fleetctl", "-i", str(inventory.path)]
    filters = [f"--pool={name}" for name in pools] + [f"--gpu={model}" for model in gpus]
    entry = scheduler.entry([*fleetctl, "rebalance", "--quiet", *filters, *selectors], extra, every_s)
    scheduler.installed()  # If the schedule cannot be read, fail now and not after the slow check of the hosts.

    def as_timer(arguments: Sequence[str]) -> tuple[bytes, bytes]:
        return scheduler.try_out([*fleetctl, *arguments], extra)

    def as_user(arguments: Sequence[str]) -> tuple[bytes, bytes]:
        return run_detached([*fleetctl, *arguments], os.environ)

    problems = _blocking_problems(selectors, as_timer, as_user)
    if not problems and not dry_run:
        scheduler.replace(entry)
    return Installation(scheduler.name, entry, _with_timer_fixes(problems, inventory, as_timer), scheduler.warning())


def show(inventory_path: Path) -> Schedule:
    scheduler = scheduler_for(inventory_path)
    entry = scheduler.installed()
    with history.opened(inventory_path) as records:
        last = records.last_pass()
    return Schedule(entry, LastPass(*last) if last else None, scheduler.warning() if entry else None)


def remove(inventory_path: Path, dry_run: bool) -> str | None:
    """Remove the timer, and return its entry. Return None if there was none."""
    scheduler = scheduler_for(inventory_path)
    entry = scheduler.installed()
    if entry and not dry_run:
        scheduler.replace(None)
    return entry


def record_failed_pass(inventory_path: Path, error: FleetError) -> None:
    """Record a pass that failed outright, so that `cron show` reports it even if nobody reads cron's mail."""
    with contextlib.suppress(FleetError), history.opened(inventory_path, history.PASS_WAIT_S) as records:
        records.note_pass(time.time(), False, error.message)


def _extra_environment(inventory: Inventory, bare: Mapping[str, str]) -> dict[str, str]:
    """The variables that the entry must set, on top of the `bare` environment that the scheduler gives."""
    env = {
        name: os.environ[name] for name in _COPIED_VARIABLES if os.environ.get(name, bare.get(name)) != bare.get(name)
    }
    # The keyring needs D-Bus. Only systemd's session bus keeps its address from one login to the next.
    bus = os.environ.get("DBUS_SESSION_BUS_ADDRESS", "")
    if bus == f"unix:path=/run/user/{os.getuid()}/bus":
        env["DBUS_SESSION_BUS_ADDRESS"] = bus
    # Extend PATH with the folders of ssh and of the programs that the inventory's commands start.
    commands = [source.command for source in inventory.sources if isinstance(source, CommandSource)]
    commands += [store.argument or "" for store in inventory.secret_stores if store.kind == "command"]
    commands += [inventory.notify.command or ""] if inventory.notify else []
    names = [name for command in commands for name in re.findall(r"(?:^|[|;&(\n])\s*([\w.-]+)(?=\s|$)", command)]
    missing = (shutil.which(name) for name in [*names, "ssh"] if not shutil.which(name, path=bare["PATH"]))
    folders = dict.fromkeys(os.path.dirname(os.path.abspath(path)) for path in missing if path)
    return env | ({"PATH": ":".join([bare["PATH"], *folders])} if folders else {})


def _run_json(run: _Run, arguments: Sequence[str], document: type[T]) -> T:
    """Run a fleetctl command, and decode the JSON that it prints."""
    stdout, stderr = run(arguments)
    try:
        return msgspec.json.decode(stdout, type=document)
    except msgspec.MsgspecError:
        last_line = excerpt(stderr.strip().rpartition(b"\n")[2])
        fix = "install it in a venv" + ", outside Documents, Desktop and Downloads" * (sys.platform == "darwin")
        raise FleetError("cron", f"fleetctl does not start in a bare environment: {last_line}", fix) from None


def _run_doctor(run: _Run, selectors: Sequence[str]) -> Report:
    return _run_json(run, ["doctor", "--json", "--", *selectors], Report)


def _blocking_problems(selectors: Sequence[str], as_timer: _Run, as_user: _Run) -> list[Problem]:
    """Run `doctor` as the timer, and return what would fail every pass. Hosts that are down count only if all are."""
    report = _run_doctor(as_timer, selectors)
    found = [error for error in report.errors if error.code in _BLOCKING_CODES]
    refused = [error for error in report.errors if error.code == "auth"]
    tried = [host for host in report.hosts if host.state != "skipped"]
    if tried and not any(host.state == "up" for host in tried):
        return found or [error for error in report.errors if error.host]
    if refused:
        # A refused login is the timer's fault only if the same login works in the user's own environment.
        here = _run_doctor(as_user, [error.host or "" for error in refused])
        found += [error for error in refused if any(h.name == error.host and h.state == "up" for h in here.hosts)]
    return found


def _with_timer_fixes(problems: Sequence[Problem], inventory: Inventory, as_timer: _Run) -> tuple[Problem, ...]:
    """Replace the fixes that suit an interactive shell with ones that work for a timer."""
    missing: list[str] = []
    if any(problem.code == "secret_missing" for problem in problems):
        # A Problem does not name its secret, but `doctor` reports the missing ones in the inventory's order.
        listed = _run_json(as_timer, ["secret", "list", "--json"], _SecretList).secrets
        found = {secret.name for secret in listed if secret.store}
        missing = [name for name in inventory.secret_names() if name not in found]
    names = iter(missing)

    def fix_for(problem: Problem) -> str | None:
        if problem.code == "secret_missing":
            return _SECRET_FIX.format(name=next(names, "NAME"))
        return _KEY_FIX if problem.code in ("ssh_key", "auth") else problem.fix

    return tuple(replace(problem, fix=fix_for(problem)) for problem in problems)
