"""`cron install`, `cron show` and `cron remove`."""

import time

import click

from fleetctl.cli.context import inventory_path, load_inventory
from fleetctl.cli.invocation import Names, current
from fleetctl.cli.output import print_listing
from fleetctl.cli.render import problems
from fleetctl.cli.render.screen import Screen
from fleetctl.commands import cron
from fleetctl.text import duration, plain


def install_schedule(selectors: Names, pool: Names, gpu: Names, every_s: float, dry_run: bool) -> int:
    inventory = load_inventory()
    result = cron.install(inventory, selectors, pool, gpu, every_s, dry_run)
    if result.problems:
        stderr = Screen(stderr=True)
        stderr.show([[(f"Nothing was installed. In {result.timer}'s bare environment:", "bold")]])
        stderr.show(problems.grouped(result.problems, stderr.width))
        return 1
    click.echo(f"The SSH key, the sources and the secrets work in {result.timer}'s bare environment.")
    click.echo(f"{'Would install' if dry_run else 'Installed'}:\n{result.entry}")
    if not (inventory.notify and (inventory.notify.webhook or inventory.notify.command)):
        click.echo("To hear of problems, add `notify:` to the inventory. `fleetctl cron show` tells of the last pass.")
    _warn(result.warning)
    return 0


def _warn(warning: str | None) -> None:
    if warning:
        Screen(stderr=True).show([[(warning, "yellow")]])


def show_schedule() -> None:
    schedule = cron.show(inventory_path())
    last = schedule.last_pass
    if current().as_json:
        print_listing(entry=schedule.entry, last_pass=last, notes=[schedule.warning] if schedule.warning else [])
        return
    _warn(schedule.warning)
    click.echo(schedule.entry or "Nothing is scheduled for this inventory. `fleetctl cron install` does that.")
    if last is None:
        click.echo("No pass has run yet.")
        return
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(last.at))
    age = duration(max(0, time.time() - last.at))
    outcome = "ended well" if last.ok else "fell short"
    click.echo(f"The last pass was at {when}, {age} ago. It {outcome}: {plain(last.message)}")


def remove_schedule(dry_run: bool) -> None:
    if entry := cron.remove(inventory_path(), dry_run):
        click.echo(f"{'Would remove' if dry_run else 'Removed'}:\n{entry}")
    else:
        click.echo("Nothing is scheduled for this inventory.")
