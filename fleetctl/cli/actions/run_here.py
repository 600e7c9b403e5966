"""`run -- CMD`: wait for free GPUs on this machine, then replace this process with the command.

Because of the exec, the terminal, Ctrl-C and the exit status need no forwarding.
"""

import asyncio
import os
import re
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import click

from fleetctl.cli.job_progress import WaitNotice
from fleetctl.commands.run_here import take_gpus
from fleetctl.inventory.job import Job
from fleetctl.inventory.values import parse_size_mib


def _size_mib(option: str, text: str | None) -> int | None:
    if text is None:
        return None
    if (mib := parse_size_mib(text)) is None:
        raise click.UsageError(f"{option} takes a size, such as 10GB or 2000MiB.")
    return mib


def _as_job(options: Mapping[str, Any]) -> Job:
    """Express the GPU options as a job, so that the command is placed by the same rules as a task."""
    vram_mib = _size_mib("--vram", options["vram"])
    free_below_mib = _size_mib("--free-below", options["free_below"])
    if options["gpus"] is not None and not re.fullmatch(r"[0-9]{1,3}(,[0-9]{1,3})*", options["gpus"]):
        raise click.UsageError("--gpus takes the GPUs' indices, such as 2,3.")
    gpus = options["gpus"] and tuple(dict.fromkeys(map(int, options["gpus"].split(","))))
    if gpus and options["gpu_count"] not in (None, len(gpus)):
        raise click.UsageError("--gpus and --gpu-count disagree.")
    return Job(
        name="run",
        command="",
        gpu_count=options["gpu_count"] or 1,
        gpus=gpus,
        vram_mib=vram_mib,
        free_below_mib=free_below_mib,
        when_busy=options["when_busy"] or "wait",
    )


def run_here(command: Sequence[str], gpu_options: Mapping[str, Any], dry_run: bool, quiet: bool) -> int:
    job = _as_job(gpu_options)
    if not shutil.which(command[0]):
        exists = "/" in command[0] and os.path.exists(command[0])
        click.echo(f"fleetctl: {command[0]}: {'cannot be run' if exists else 'command not found'}", err=True)
        return 126 if exists else 127
    variables = asyncio.run(take_gpus(job, dry_run, (lambda _: None) if quiet else WaitNotice()))
    if dry_run:
        step = f"use GPU {variables['CUDA_VISIBLE_DEVICES']}" if variables else "wait"
        click.echo(f"Dry run: would {step}.")
        return 0
    assert variables
    if not quiet and sys.stderr.isatty():
        click.secho(f"fleetctl: GPU {variables['CUDA_VISIBLE_DEVICES']}", dim=True, err=True)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores these, and the command would inherit that.
    try:
        os.execvpe(command[0], list(command), {**os.environ, **variables})
    except OSError as error:
        click.echo(f"fleetctl: {command[0]}: {error.strerror}", err=True)
    return 126
