"""The demo's tour: a fixed series of real fleetctl commands. It fails if any of them does."""

import asyncio
import os
import shlex
import signal
import sys
import textwrap

import click

from fleetctl.demo.simulated_fleet import SHOWN_INVENTORY, DemoFleet
from fleetctl.errors import FleetError

_INTRO = (
    "A simulated fleet: four SSH servers on loopback, each with a worker that was started by hand. The GPUs, their "
    "speeds and the Vast.ai listing are simulated. The agent, the keepers and the worker processes are real."
)
_OUTRO = (
    "That was the tour, and the fleet is being removed. Try commands yourself with `fleetctl demo --shell`, "
    "or begin on your own machines with `fleetctl init`."
)
_SHELL_HINT = (
    "Try `fleetctl top-up`, `fleetctl ps --watch` and `fleetctl logs nc-048b -f`, or edit inventory.yaml. "
    "For the queue, try `cd project`, `fleetctl submit --vram 2GiB -- python3 train.py` and `fleetctl jobs`. "
    "`exit` removes the fleet."
)
_STORE_SECRET = "secret set DATABASE_URL --store file"
_SECRET = b"postgres://demo:not-a-real-password@db.example/shards"
_SUBMIT = (
    r"submit --name lr --each lr=0.01,0.1,0.5 --metric 'loss=val_loss=(\S+)' --vram 2GiB -- python3 train.py --lr {lr}"
)
_STEPS = (
    ("Store the secret. It would go to your keyring; the demo keeps to a temporary file.", _STORE_SECRET),
    ("See what would start, and why. The workers that were there already are counted.", "top-up --dry-run"),
    ("Fill every GPU to the target for its model.", "top-up"),
    ("See who runs where.", "ps"),
    ("This worker prints its secret. The log does not keep it.", "logs nc-048b --grep 'starting|DATABASE'"),
    ("Stop one worker.", "stop nc-048b"),
    ("The next top-up brings it back under its name, and starts nothing else.", "top-up"),
    ("Finite work fits in beside them: eight seeds, each on a GPU with 9000 MiB to spare.", "run sweep"),
    ("Each GPU took the next seed as soon as it was free.", "jobs sweep"),
    ("An experiment needs no entry in the inventory. Queue one with a frozen copy of this folder.", _SUBMIT),
    ("A scheduler in the background runs the queue. Wait for the job to end.", "wait lr"),
    ("Compare the tasks, by the number that each one printed.", "results lr --sort loss"),
    ("Replace the workers that were started by hand, so that fleetctl may stop them.", "restart --adopted 'nc-0??a'"),
    ("Those counts per GPU were guesses. Find the best by trial.", "tune --window 1s --max 7 --apply -y"),
)


def _say(text: str) -> None:
    click.secho("\n" + textwrap.fill(text, 78, initial_indent="# ", subsequent_indent="# "), fg="cyan")


async def _run_command(fleet: DemoFleet, command: str, quiet: bool = False) -> None:
    if not quiet:
        click.secho(f"$ fleetctl {command}", bold=True)
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "fleetctl", *shlex.split(command)),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.DEVNULL if quiet else None,
        cwd=fleet.project,
        env=fleet.env,
    )
    await process.communicate(_SECRET if command == _STORE_SECRET else b"")
    if process.returncode:
        message = f"the demo's `fleetctl {command}` exited with status {process.returncode}"
        raise FleetError("demo", message, "see its output above")


async def show(fleet: DemoFleet) -> int:
    _say(_INTRO)
    click.secho("$ cat inventory.yaml", bold=True)
    click.echo(SHOWN_INVENTORY, nl=False)
    for text, command in _STEPS:
        _say(text)
        await _run_command(fleet, command)
    _say(_OUTRO)
    return 0


async def open_shell(fleet: DemoFleet) -> int:
    await _run_command(fleet, _STORE_SECRET, quiet=True)
    _say(_INTRO)
    _say(_SHELL_HINT)
    # Ctrl-C should reach only the command in the shell. No rc file is read, since one could reset the environment.
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, lambda: None)
    argv = ["/bin/bash", "--norc", "--noprofile"] if os.path.exists("/bin/bash") else ["/bin/sh"]
    env = {**fleet.env, "PS1": "demo$ ", "HISTFILE": os.devnull}
    process = await asyncio.create_subprocess_exec(*argv, cwd=fleet.folder, env=env)
    return await process.wait()
