"""The commands that work directly on hosts: exec, ssh, push and pull."""

import click

from fleetctl.cli.declarations import options
from fleetctl.cli.declarations.options import WithCommand
from fleetctl.cli.invocation import Names


@click.command("exec", cls=WithCommand)
@click.argument("selectors", nargs=-1, metavar="[HOST]... -- CMD", shell_complete=options.complete_hosts)
@click.option("--pool", metavar="NAME", help="On this pool's hosts, in its folder and environment, without secrets.")
@click.option("--timeout", type=options.Duration(), default="10m", show_default=True, help="Kill it after this long.")
@options.dry_run_option
@options.inventory_option
@options.json_option
def exec_(selectors: Names, command: Names, pool: str | None, timeout: float, dry_run: bool) -> int:
    """Run a command on every host, and group equal outputs.

    One argument after -- is a shell line. Several are a program and its arguments, each passed as it is.
    """
    from fleetctl.cli.actions import remote

    return remote.exec_on_hosts(selectors, pool, command, timeout, dry_run)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("host", shell_complete=options.complete_hosts)
@click.argument("command", nargs=-1, metavar="[SSH-OPTION]... [CMD]...")
@click.option("--dry-run", is_flag=True, help="Print the ssh command instead.")
@options.inventory_option
def ssh(host: str, command: Names, dry_run: bool) -> None:
    """Log in to a host, with its current address and pinned key.

    Options after HOST go to ssh.
    """
    from fleetctl.cli.actions import remote

    remote.ssh(host, command, dry_run)


@click.command()
@click.argument("local", type=click.Path())
@click.argument("remote")
@options.hosts_argument
@options.dry_run_option
@options.inventory_option
@options.json_option
def push(local: str, remote: str, selectors: Names, dry_run: bool) -> int:
    """Copy a file or a folder to every host.

    LOCAL becomes REMOTE, or goes inside it if REMOTE ends with a slash. Only files that differ are sent, and
    nothing on the hosts is deleted. A folder goes without .git, what git ignores in it, .env, the inventory, and its
    secret files and SSH keys. To send one of those, name it.
    """
    from fleetctl.cli.actions.remote import push_files

    return push_files(local, remote, selectors, dry_run)


@click.command()
@click.argument("remote")
@click.argument("local", type=click.Path(file_okay=False))
@options.hosts_argument
@options.dry_run_option
@options.inventory_option
@options.json_option
def pull(remote: str, local: str, selectors: Names, dry_run: bool) -> int:
    """Copy files from every host, into LOCAL/HOST/.

    REMOTE is a file, a folder or a quoted glob. Files that are here already, by size and time, are left out. A
    file is never overwritten with a different one: both are kept, and a note says where.
    """
    from fleetctl.cli.actions.remote import pull_files

    return pull_files(remote, local, selectors, dry_run)
