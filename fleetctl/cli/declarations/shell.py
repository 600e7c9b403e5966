"""The command that opens a shell on reserved GPUs."""

import re

import click

from fleetctl.cli.declarations import options
from fleetctl.cli.invocation import Names


def _ports(_: click.Context, __: click.Parameter, texts: Names) -> list[tuple[int, int]]:
    pairs = []
    for text in texts:
        ports = list(map(int, text.split(":"))) if re.fullmatch(r"[0-9]{1,5}(:[0-9]{1,5})?", text) else [0]
        if not all(0 < port < 65536 for port in ports):
            raise click.BadParameter(f"{text!r} is not a port, such as 8888, or LOCAL:REMOTE, such as 9000:8888")
        pairs.append((ports[0], ports[-1]))
    return pairs


@click.command()
@options.hosts_argument
@click.option("--gpu-count", type=click.IntRange(1, 256), default=1, metavar="N", help="How many GPUs. Default: 1.")
@click.option("--vram", metavar="SIZE", help="The room needed on each. Default: whole GPUs.")
@click.option(
    "--gpu", multiple=True, metavar="MODEL", shell_complete=options._completer("models"), help="Only this model."
)
@click.option("--priority", type=click.IntRange(1 - 10**9, 10**9 - 1), metavar="N", help="Higher goes first.")
@click.option(
    "--forward",
    multiple=True,
    metavar="[LOCAL:]PORT",
    callback=_ports,
    help="Forward a port from 127.0.0.1 here to the host.",
)
@options.inventory_option
@options.dry_run_option
@click.option("-q", "--quiet", is_flag=True, help="Print only problems.")
def shell(
    selectors: Names,
    gpu_count: int,
    vram: str | None,
    gpu: Names,
    priority: int | None,
    forward: list[tuple[int, int]],
    dry_run: bool,
    quiet: bool,
) -> int:
    """Wait for GPUs, and open a login shell that holds them.

    It opens on the first HOST to have them. With no HOST, that is any of `queue.defaults.hosts`, or else any host.
    It takes its turn in the queue, and exits with the shell's status.
    """
    from fleetctl.cli.actions import shell as action

    return action.shell(selectors, gpu_count, vram, gpu, priority, forward, dry_run, quiet)


COMMANDS: list[click.Command] = [shell]
