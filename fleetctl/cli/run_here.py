"""`run -- CMD`. This process becomes the command, so the terminal, Ctrl-C and the exit status are simply its own."""

import asyncio
import contextlib
import os
import re
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import click

from fleetctl.cli.job_running import WaitTeller
from fleetctl.fleet.jobs.here import take_cards
from fleetctl.inventory.job import Job
from fleetctl.inventory.values import parse_size_mib


def _size_mib(option: str, text: str | None) -> int | None:
    if text is None:
        return None
    if (mib := parse_size_mib(text)) is None:
        raise click.UsageError(f"{option} takes a size, such as 10GB or 2000MiB.")
    return mib


def _job(cards: Mapping[str, Any]) -> Job:
    vram_mib = _size_mib("--vram", cards["vram"])
    free_below_mib = _size_mib("--free-below", cards["free_below"])
    if cards["gpus"] is not None and not re.fullmatch(r"[0-9]{1,3}(,[0-9]{1,3})*", cards["gpus"]):
        raise click.UsageError("--gpus takes the cards' indices, such as 2,3.")
    gpus = cards["gpus"] and tuple(dict.fromkeys(map(int, cards["gpus"].split(","))))
    if gpus and cards["gpu_count"] not in (None, len(gpus)):
        raise click.UsageError("--gpus and --gpu-count disagree.")
    return Job(
        name="run",
        command="",
        gpu_count=cards["gpu_count"] or 1,
        gpus=gpus,
        vram_mib=vram_mib,
        free_below_mib=free_below_mib,
        when_busy=cards["when_busy"] or "wait",
    )


def run(command: Sequence[str], cards: Mapping[str, Any], dry_run: bool, quiet: bool) -> int:
    job = _job(cards)
    if not shutil.which(command[0]):
        there = "/" in command[0] and os.path.exists(command[0])
        click.echo(f"fleetctl: {command[0]}: {'cannot be run' if there else 'command not found'}", err=True)
        return 126 if there else 127
    variables = asyncio.run(take_cards(job, dry_run, (lambda _: None) if quiet else WaitTeller()))
    if dry_run:
        step = f"use GPU {variables['CUDA_VISIBLE_DEVICES']}" if variables else "wait"
        click.echo(f"Dry run: would {step}.")
        return 0
    assert variables
    if not quiet and sys.stderr.isatty():
        click.secho(f"fleetctl: GPU {variables['CUDA_VISIBLE_DEVICES']}", dim=True, err=True)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()  # The agent, which would be a zombie child of the command.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores them, and the command would inherit that.
    try:
        os.execvpe(command[0], list(command), {**os.environ, **variables})
    except OSError as error:
        click.echo(f"fleetctl: {command[0]}: {error.strerror}", err=True)
    return 126
