"""`shell`."""

import sys
from collections.abc import Sequence

import click

from fleetctl.cli.context import with_controller
from fleetctl.cli.invocation import Names
from fleetctl.cli.job_progress import WaitNotice
from fleetctl.commands.shell import open_shell, preview_shell
from fleetctl.inventory.job import Job
from fleetctl.inventory.values import parse_size_mib
from fleetctl.jobs.shell_turn import Seat
from fleetctl.transport.forwards import LOOPBACK, Forward


def _where(seat: Seat) -> str:
    return f"GPU {','.join(map(str, seat.gpus))} of {seat.host.name}"


def shell(
    selectors: Names,
    gpu_count: int,
    vram: str | None,
    models: Names,
    priority: int | None,
    pairs: Sequence[tuple[int, int]],
    dry_run: bool,
    quiet: bool,
) -> int:
    vram_mib = None if vram is None else parse_size_mib(vram)
    if vram is not None and not vram_mib:
        raise click.UsageError("--vram takes a size, such as 10GB or 2000MiB.")
    ports = [Forward(*pair) for pair in dict.fromkeys(pairs)]
    if len({port.local for port in ports}) < len(ports):
        raise click.UsageError("--forward is given one local port twice.")
    job = Job(name="shell", command="", gpu_count=gpu_count, vram_mib=vram_mib, models=models)
    if dry_run:
        found = with_controller(lambda c: preview_shell(c, selectors, job, priority, ports), "Looking")
        lines = [f"open a shell on {_where(found)}."] if isinstance(found, Seat) else ["wait for GPUs:", *found]
        click.echo("Dry run: would " + "\n  ".join(lines))
        return 0

    def on_seat(seat: Seat) -> None:
        if not quiet:
            click.secho(f"fleetctl: this shell holds {_where(seat)} until it ends.", dim=True, err=True)
            for port in ports:
                click.secho(
                    f"fleetctl: {LOOPBACK}:{port.local} is forwarded to port {port.remote} there.", dim=True, err=True
                )

    on_wait = (lambda _: None) if quiet else WaitNotice()
    terminal = sys.stdin is not None and sys.stdin.isatty()
    return with_controller(lambda c: open_shell(c, selectors, job, priority, ports, terminal, on_wait, on_seat))
