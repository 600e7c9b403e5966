"""`exec`, `ssh`, `push` and `pull`."""

import getopt
import os
import shlex
import sys

import click

from fleetctl.cli.context import with_controller
from fleetctl.cli.invocation import Names
from fleetctl.cli.output import print_report
from fleetctl.cli.render.remote import copies, outputs
from fleetctl.commands import copy
from fleetctl.commands.execute import execute
from fleetctl.commands.ssh import ssh_command
from fleetctl.errors import FleetError
from fleetctl.session.selection import Selection

_SSH_OPTIONS = "46AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:P:p:Q:R:S:W:w:"
"""The options of OpenSSH's client. A colon marks one that takes a value."""


def exec_on_hosts(selectors: Names, pool: str | None, command: Names, timeout_s: float, dry_run: bool) -> int:
    if not command:
        raise click.UsageError("Give the command after --, as in: fleetctl exec -- df -h")
    script = command[0] if len(command) == 1 else shlex.join(command)
    report, results = with_controller(
        lambda controller: execute(controller, Selection(selectors, pool), script, timeout_s, dry_run),
        "Running",
    )
    return print_report(report, lambda _, width: outputs(results, report.dry_run, width), results=results)


def ssh(host: str, words: Names, dry_run: bool) -> None:
    """Replace this process with ssh. `words` are what follows the host: ssh's options, and then a command."""
    try:
        pairs, command = getopt.getopt(list(words), _SSH_OPTIONS, ["dry-run"])
    except getopt.GetoptError as error:
        raise click.UsageError(f"After HOST come ssh's options and a command, but {error}.") from None
    dry_run |= ("--dry-run", "") in pairs
    options = [word for pair in pairs if pair[0] != "--dry-run" for word in pair if word]
    terminal = sys.stdin.isatty() and sys.stdout.isatty()
    argv = with_controller(lambda controller: ssh_command(controller, host, options, command, terminal), "Connecting")
    if dry_run:
        click.echo(shlex.join(argv))
        return
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        raise FleetError("command", f"cannot run {argv[0]}: {error.strerror}", f"install {argv[0]}") from None


def push_files(local: str, remote: str, selectors: Names, dry_run: bool) -> int:
    report, results = with_controller(
        lambda controller: copy.push(controller, Selection(selectors), local, remote, dry_run), "Sending"
    )
    return print_report(report, lambda _, width: copies(results, "to", report, width), results=results)


def pull_files(remote: str, local: str, selectors: Names, dry_run: bool) -> int:
    report, results = with_controller(
        lambda controller: copy.pull(controller, Selection(selectors), remote, local, dry_run), "Fetching"
    )
    return print_report(report, lambda _, width: copies(results, "from", report, width), results=results)
