"""The tour: real commands, typed for you. It fails if one of them does."""

import asyncio
import os
import shlex
import signal
import sys
import textwrap

import click

from fleetctl.demo.world import STORY, World
from fleetctl.errors import FleetError

_INTRO = (
    "A simulated fleet: four SSH servers on loopback, each with a worker that was started by hand. The GPUs and the "
    "Vast.ai listing are simulated. The agent, the keepers and the worker processes are real."
)
_OUTRO = (
    "That was the tour, and the fleet is being removed. Try commands yourself with `fleetctl demo --shell`, "
    "or begin on your own machines with `fleetctl init`."
)
_SHELL_HINT = (
    "Try `fleetctl top-up`, `fleetctl ps --watch` and `fleetctl logs nc-048b -f`, or edit inventory.yaml. "
    "`exit` removes the fleet."
)
_STORE = "secret set DATABASE_URL --store file"
_SECRET = b"postgres://demo:not-a-real-password@db.example/shards"
_STOPS = (
    ("Store the secret. It would go to your keyring; the demo keeps to a temporary file.", _STORE),
    ("See what would start, and why. The workers that were there already are counted.", "top-up --dry-run"),
    ("Fill every GPU to the target for its model.", "top-up"),
    ("See who runs where.", "ps"),
    ("This worker prints its secret. The log does not keep it.", "logs nc-048b --grep 'starting|DATABASE'"),
    ("Stop one worker.", "stop nc-048b"),
    ("The next top-up brings it back under its name, and starts nothing else.", "top-up"),
    ("Finite work fits in beside them: eight seeds, each on a card with 9000 MiB to spare.", "run sweep"),
    ("Each card took the next seed as soon as it was free.", "jobs sweep"),
)


def _say(text: str) -> None:
    click.secho("\n" + textwrap.fill(text, 78, initial_indent="# ", subsequent_indent="# "), fg="cyan")


async def _type(world: World, command: str, quiet: bool = False) -> None:
    if not quiet:
        click.secho(f"$ fleetctl {command}", bold=True)
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "fleetctl", *shlex.split(command)),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.DEVNULL if quiet else None,
        env=world.env,
    )
    await process.communicate(_SECRET if command == _STORE else b"")
    if process.returncode:
        message = f"the demo's `fleetctl {command}` exited with status {process.returncode}"
        raise FleetError("demo", message, "see its output above")


async def show(world: World) -> int:
    _say(_INTRO)
    click.secho("$ cat inventory.yaml", bold=True)
    click.echo(STORY, nl=False)
    for text, command in _STOPS:
        _say(text)
        await _type(world, command)
    _say(_OUTRO)
    return 0


async def open_shell(world: World) -> int:
    await _type(world, _STORE, quiet=True)
    _say(_INTRO)
    _say(_SHELL_HINT)
    # Ctrl-C is for the command in the shell. No rc file is read, since one could undo the PATH and the variables.
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, lambda: None)
    argv = ["/bin/bash", "--norc", "--noprofile"] if os.path.exists("/bin/bash") else ["/bin/sh"]
    env = {**world.env, "PS1": "demo$ ", "HISTFILE": os.devnull}
    process = await asyncio.create_subprocess_exec(*argv, cwd=world.folder, env=env)
    return await process.wait()
