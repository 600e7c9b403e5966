"""Options that several commands share, and their completion."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from fleetctl.cli.invocation import Invocation

F = TypeVar("F", bound=Callable[..., Any])

_IF_INTERRUPTED: dict[str | None, str] = {
    **dict.fromkeys(
        ("top-up", "restart", "rollback", "rebalance", "run", "retry"),
        "What was started keeps running, and it is safe to run this again.",
    ),
    "release": "A call that had been sent may still end its rental. `fleetctl hosts` shows which are running.",
}


def _note_inventory(context: click.Context, _: click.Parameter, path: str | None) -> None:
    """`-i` is accepted before and after the command's name, and the last one wins."""
    if path:
        context.ensure_object(Invocation).inventory = path


def _note_json(context: click.Context, _: click.Parameter, as_json: bool) -> None:
    context.ensure_object(Invocation).as_json = as_json


def _note_window(context: click.Context, _: click.Parameter, window_s: float | None) -> None:
    if window_s is not None and window_s < 1:
        raise click.BadParameter("a rate needs at least 1s")
    context.ensure_object(Invocation).window_s = window_s


def _note_dry_run(context: click.Context, _: click.Parameter, dry_run: bool) -> bool:
    context.ensure_object(Invocation).if_interrupted = None if dry_run else _IF_INTERRUPTED.get(context.info_name)
    return dry_run


def _completer(kind: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    def complete(context: click.Context, _: click.Parameter, incomplete: str) -> list[str]:
        from fleetctl.cli.completion import known_names

        names = known_names(kind, context.ensure_object(Invocation).inventory)
        if kind in ("hosts", "selectors") and incomplete.startswith("!"):
            names = [f"!{name}" for name in names]
        return [name for name in names if name.startswith(incomplete)]

    return complete


class WithCommand(click.Command):
    """A click command that passes the arguments after `--` to its function as `command`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:split])
        ctx.params["command"] = tuple(args[split + 1 :])
        return rest


class Duration(click.ParamType):  # type: ignore[type-arg]  # Generic only in newer releases of click.
    name = "duration"

    def __init__(self, may_be_zero: bool = False) -> None:
        self._may_be_zero = may_be_zero

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        from fleetctl.inventory.values import parse_duration_s

        seconds = parse_duration_s(str(value))
        if seconds is None or not (seconds or self._may_be_zero):
            self.fail(f"{value!r} is not a duration, such as 30s or 5m", param, ctx)
        return seconds


inventory_option = click.option(
    "-i",
    "--inventory",
    type=click.Path(),
    metavar="FILE",
    expose_value=False,
    callback=_note_inventory,
    help="The inventory. Default: $FLEETCTL_INVENTORY, ./inventory.yaml, then the config folder.",
)
json_option = click.option(
    "--json", "as_json", is_flag=True, expose_value=False, callback=_note_json, help="Print one JSON document."
)
dry_run_option = click.option(
    "--dry-run", is_flag=True, callback=_note_dry_run, help="Show what would be done, and change nothing."
)
window_option = click.option(
    "--window",
    type=Duration(),
    expose_value=False,
    callback=_note_window,
    help="Measure rates over this long. Default: 10m.",
)
quiet_option = click.option("-q", "--quiet", is_flag=True, help="Print only changes and problems.")
hosts_argument = click.argument("selectors", nargs=-1, metavar="[HOST]...", shell_complete=_completer("hosts"))
complete_hosts, complete_secrets, complete_jobs = map(_completer, ("hosts", "secrets", "jobs"))


_selectors = click.argument("selectors", nargs=-1, metavar="[SELECTOR]...", shell_complete=_completer("selectors"))
_pool = click.option(
    "--pool", multiple=True, metavar="NAME", shell_complete=_completer("pools"), help="Only this pool."
)
_gpu = click.option(
    "--gpu", multiple=True, metavar="MODEL", shell_complete=_completer("models"), help="Only this GPU model."
)


def selecting(function: F) -> F:
    """Add the arguments that choose hosts and workers: selectors, --pool, --gpu and -i."""
    return _selectors(_pool(_gpu(inventory_option(function))))


def queueing(function: F) -> F:
    """Add the options that say when and where a job runs. `job_keys` reads them."""
    for option in (
        click.option(
            "--gpu", multiple=True, metavar="MODEL", shell_complete=_completer("models"), help="Only on this GPU model."
        ),
        click.option(
            "--hosts", multiple=True, metavar="SELECTOR", shell_complete=complete_hosts, help="Only on these hosts."
        ),
        click.option(
            "--after", multiple=True, metavar="JOB", shell_complete=complete_jobs, help="Start once that job is done."
        ),
        click.option(
            "--priority", type=click.IntRange(-(10**8), 10**8), metavar="N", help="Higher goes first. Default: 0."
        ),
    ):
        function = option(function)
    return function


def job_keys(given: Mapping[str, Any]) -> dict[str, object]:
    """The options that were given, as the job keys of the same names. A list of names may be written with commas."""
    keys: dict[str, object] = {name: value for name, value in given.items() if value not in (None, (), {})}
    for name in keys.keys() & {"hosts", "after", "gpu"}:
        keys[name] = [part.strip() for word in given[name] for part in word.split(",")]
    return keys


def changing(function: F) -> F:
    """Add the options of a command that changes the fleet: --dry-run, --quiet and --json."""
    return dry_run_option(quiet_option(json_option(function)))


SELECTORS = "A SELECTOR is the name of a host or a worker, a glob such as 'nc-04*', or tag:NAME."
