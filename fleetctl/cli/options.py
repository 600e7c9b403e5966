"""Options that several commands share, and their completion."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
Names = tuple[str, ...]

given: dict[str, Any] = {}
"""Options that matter outside the command's own function: the inventory, and how to tell of a failure."""


def _remember(_: click.Context, parameter: click.Parameter, value: Any) -> Any:
    if value and parameter.name:
        given[parameter.name] = value
    return value


def _note_changing(context: click.Context, _: click.Parameter, dry_run: bool) -> bool:
    given["changing"] = not dry_run and context.info_name in ("top-up", "restart", "rebalance", "run", "retry")
    return dry_run


def _completer(kind: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    def complete(_: click.Context, __: click.Parameter, incomplete: str) -> list[str]:
        from fleetctl.cli.names import recall

        return [name for name in recall(kind, given.get("inventory")) if name.startswith(incomplete)]

    return complete


class Duration(click.ParamType):  # type: ignore[type-arg]  # Generic only in newer releases of click.
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        from fleetctl.inventory.values import parse_duration_s

        return parse_duration_s(str(value)) or self.fail(f"{value!r} is not a duration, such as 30s or 5m", param, ctx)


inventory_option = click.option(
    "-i",
    "--inventory",
    type=click.Path(),
    metavar="FILE",
    expose_value=False,
    callback=_remember,
    help="The inventory. Default: $FLEETCTL_INVENTORY, ./inventory.yaml, then the config folder.",
)
json_option = click.option("--json", "as_json", is_flag=True, callback=_remember, help="Print one JSON document.")
dry_run_option = click.option(
    "--dry-run", is_flag=True, callback=_note_changing, help="Show what would be done, and change nothing."
)
quiet_option = click.option("-q", "--quiet", is_flag=True, help="Print only changes and problems.")
hosts_argument = click.argument("selectors", nargs=-1, metavar="[HOST]...", shell_complete=_completer("hosts"))
complete_hosts, complete_secrets, complete_jobs = map(_completer, ("hosts", "secrets", "jobs"))


_selectors = click.argument("selectors", nargs=-1, metavar="[SELECTOR]...", shell_complete=_completer("selectors"))
_pool = click.option(
    "--pool", multiple=True, metavar="NAME", shell_complete=_completer("pools"), help="Only this pool."
)
_gpu = click.option("--gpu", multiple=True, metavar="MODEL", shell_complete=_completer("models"), help="Only this GPU.")


def selecting(function: F) -> F:
    return _selectors(_pool(_gpu(inventory_option(function))))


def changing(function: F) -> F:
    return dry_run_option(quiet_option(json_option(function)))


SELECTORS = "A SELECTOR is the name of a host or a worker, a glob such as 'nc-04*', or tag:NAME."
