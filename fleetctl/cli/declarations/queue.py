"""The commands of the queue: submit and wait."""

import os
import re
from pathlib import Path
from typing import Any

import click

from fleetctl.cli.declarations import options
from fleetctl.cli.declarations.options import Duration, WithCommand
from fleetctl.cli.invocation import Names

_AFTER_DASHES = "Write the command after --, as in: fleetctl submit -- python3 train.py"


def _pairs(option: str, words: Names, form: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not (name and equals):
            raise click.BadParameter(f"write it as {form}", param_hint=option)
        if name in pairs:
            raise click.BadParameter(f"{name} is given twice", param_hint=option)
        pairs[name] = value
    return pairs


def _each(words: Names) -> dict[str, list[str]]:
    """A list may be in brackets, as in the inventory."""
    each = {}
    for name, text in _pairs("--each", words, "KEY=VALUES, such as seed=0..2 or lr=1e-3,1e-4").items():
        listed = text[1:-1] if re.fullmatch(r"\[[^][]*,[^][]*\]|\{[^{}]*,[^{}]*\}", text) else text
        each[name] = [value.strip() for value in listed.split(",")]
        if not all(each[name]) or re.fullmatch(r"[-+.0-9e]+( +[-+.0-9e]+)+", text):
            raise click.BadParameter(f"write the values with commas and no spaces: {name}=1,2,3", param_hint="--each")
    return each


def _from_here(paths: Names) -> Names:
    """A path in the current folder means the same place in the job's."""
    return tuple(os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path for path in paths)


class _Submit(WithCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if error.option_name == "--gpus":
                raise click.UsageError("Write --gpu-count N for a number of GPUs, or --gpu MODEL.", ctx) from None
            if "--" in args:
                raise
            raise click.UsageError(f"submit has no option {error.option_name}. {_AFTER_DASHES}", ctx) from None


@click.command(cls=_Submit, options_metavar="[OPTIONS] -- COMMAND")
@click.argument("misplaced", nargs=-1, metavar="")
@click.option("--name", metavar="NAME", help="Default: the script's name and a number.")
@click.option("--each", multiple=True, metavar="KEY=VALUES", help="A task for each of a,b,c or 0..5, as {KEY}.")
@options.queueing
@click.option(
    "--gpu-count", type=click.IntRange(0, 256), metavar="N", help="GPUs for a task. Default: 1. 0 is CPU work."
)
@click.option("--vram", metavar="SIZE", help="The room needed on each. Default: a GPU that is nearly empty.")
@click.option("--nodes", type=click.IntRange(1, 1000), metavar="N", help="Run each task on N hosts at once.")
@click.option("--per-host", type=click.IntRange(1, 10_000), metavar="N", help="At most N tasks on a host.")
@click.option("--retries", type=click.IntRange(0, 1000), metavar="N", help="Further tries of a task that fails.")
@click.option("--env", multiple=True, metavar="NAME=VALUE", help="A variable for the tasks. Not for secrets.")
@click.option("--metric", multiple=True, metavar="NAME=PATTERN", help="Add the log's last match to the result.")
@click.option("--workdir", metavar="DIR", help="Run in a folder that is already on the hosts, and send nothing.")
@click.option("--collect", multiple=True, metavar="PATH", help="Fetch this path into the same place here as tasks end.")
@click.option("--wait", "then_wait", is_flag=True, help="Stay until the job has ended, and exit as `wait` does.")
@options.inventory_option
@options.changing
def submit(
    misplaced: Names,
    command: Names,
    name: str | None,
    each: Names,
    env: Names,
    metric: Names,
    then_wait: bool,
    dry_run: bool,
    quiet: bool,
    **given: Any,
) -> int:
    """Queue a command, with a frozen copy of the current folder.

    Its tasks start as GPUs come free. `jobs` shows the queue, and `results` shows what each task found.
    """
    if not command:
        raise click.UsageError(_AFTER_DASHES)
    if misplaced:
        raise click.UsageError(f"{misplaced[0]!r} belongs to no option. Write a sweep as one word: --each lr=1,2,3")
    given["collect"] = _from_here(given["collect"])
    given |= {"each": _each(each), "env": _pairs("--env", env, "NAME=VALUE")}
    given |= {"metrics": _pairs("--metric", metric, r"'loss=val_loss=(\S+)'")}
    from fleetctl.cli.actions.queue import submit_job

    return submit_job(command, name, options.job_keys(given), then_wait, dry_run, quiet)


@click.command()
@click.argument("jobs", nargs=-1, metavar="[JOB]...", shell_complete=options.complete_jobs)
@click.option("--timeout", "timeout_s", type=Duration(), help="Give up after this long. The jobs go on.")
@options.inventory_option
@options.quiet_option
@options.json_option
def wait(jobs: Names, timeout_s: float | None, quiet: bool) -> int:
    """Wait until jobs have ended. Exits with 1 if one is not done.

    With no JOB, it covers all that are waiting or running, or have ended since the last `wait`. It starts the
    scheduler again if that has died, and takes back what was handed off and has not begun.
    """
    from fleetctl.cli.actions.queue import wait_for_jobs

    return wait_for_jobs(jobs, timeout_s, quiet)


@click.command(hidden=True)
@click.argument("lock", type=int)
@click.argument("fifo", type=int)
@options.inventory_option
def scheduler(lock: int, fifo: int) -> int:
    """Serve the queue. Other commands start this, with the descriptors of its lock and its FIFO."""
    from fleetctl.cli.actions.queue import serve

    return serve(lock, fifo)
