"""The commands that reach into hosts: exec, ssh, push and pull."""

import click

from fleetctl.cli import options
from fleetctl.cli.options import Names


class WithCommand(click.Command):
    """What follows `--` is a command, and is given to the function as `command`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:split])
        ctx.params["command"] = tuple(args[split + 1 :])
        return rest


@click.command("exec", cls=WithCommand)
@click.argument("selectors", nargs=-1, metavar="[HOST]... -- CMD", shell_complete=options.complete_hosts)
@click.option("--pool", metavar="NAME", help="On this pool's hosts, in its folder and environment, without secrets.")
@click.option("--timeout", type=options.Duration(), default="10m", show_default=True, help="Kill it after this long.")
@options.dry_run_option
@options.inventory_option
@options.json_option
def exec_(selectors: Names, command: Names, pool: str | None, timeout: float, dry_run: bool, as_json: bool) -> int:
    """Run a command on every host, and fold equal outputs.

    One argument after -- is a shell line. Several are a program and its arguments, each passed as it is.
    """
    import shlex

    from fleetctl.cli.draw import reached
    from fleetctl.cli.running import finish, with_fleet
    from fleetctl.fleet.reaching import execute
    from fleetctl.fleet.selection import Selection

    if not command:
        raise click.UsageError("Give the command after --, as in: fleetctl exec -- df -h")
    script = command[0] if len(command) == 1 else shlex.join(command)
    report, outputs = with_fleet(
        lambda fleet: execute(fleet._engine, Selection(selectors, pool), script, timeout, dry_run), "Running"
    )
    return finish(report, lambda r, width: reached.outputs(outputs, r.dry_run, width), results=outputs)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("host", shell_complete=options.complete_hosts)
@click.argument("command", nargs=-1, metavar="[CMD]...")
@click.option("--dry-run", is_flag=True, help="Print the ssh command instead.")
@options.inventory_option
def ssh(host: str, command: Names, dry_run: bool) -> None:
    """Log in to a host, with its current address and pinned key."""
    import os
    import shlex
    import sys

    from fleetctl.cli.running import with_fleet
    from fleetctl.errors import FleetError
    from fleetctl.fleet.reaching import ssh_command

    words = command[1:] if command[:1] == ("--",) else command
    terminal = sys.stdin.isatty() and sys.stdout.isatty()
    argv = with_fleet(lambda fleet: ssh_command(fleet._engine, host, words, terminal), "Connecting")
    if dry_run:
        click.echo(shlex.join(argv))
        return
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        raise FleetError("command", f"cannot run {argv[0]}: {error.strerror}", f"install {argv[0]}") from None


@click.command()
@click.argument("local", type=click.Path())
@click.argument("remote")
@options.hosts_argument
@options.dry_run_option
@options.inventory_option
@options.json_option
def push(local: str, remote: str, selectors: Names, dry_run: bool, as_json: bool) -> int:
    """Copy a file or a folder to every host.

    LOCAL becomes REMOTE, or goes inside it if REMOTE ends with a slash. Only files that differ are sent. .git and
    what git ignores stay behind, and nothing on the hosts is deleted.
    """
    from fleetctl.cli.draw import reached
    from fleetctl.cli.running import finish, with_fleet
    from fleetctl.fleet import reaching
    from fleetctl.fleet.selection import Selection

    report, copied = with_fleet(
        lambda fleet: reaching.push(fleet._engine, Selection(selectors), local, remote, dry_run), "Sending"
    )
    return finish(report, lambda r, width: reached.copies(copied, "to", r.dry_run, width), results=copied)


@click.command()
@click.argument("remote")
@click.argument("local", type=click.Path(file_okay=False))
@options.hosts_argument
@options.dry_run_option
@options.inventory_option
@options.json_option
def pull(remote: str, local: str, selectors: Names, dry_run: bool, as_json: bool) -> int:
    """Copy files from every host, into LOCAL/HOST/.

    REMOTE is a file, a folder or a quoted glob. Files that are here already, by size and time, are left out.
    """
    from fleetctl.cli.draw import reached
    from fleetctl.cli.running import finish, with_fleet
    from fleetctl.fleet import reaching
    from fleetctl.fleet.selection import Selection

    report, copied = with_fleet(
        lambda fleet: reaching.pull(fleet._engine, Selection(selectors), remote, local, dry_run), "Fetching"
    )
    return finish(report, lambda r, width: reached.copies(copied, "from", r.dry_run, width), results=copied)
