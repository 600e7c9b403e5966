"""Following a job from the command line: in this terminal with a progress bar, or detached."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Sequence

import click

from fleetctl import files
from fleetctl.cli.draw import job_views
from fleetctl.cli.options import given
from fleetctl.cli.running import finish, with_fleet
from fleetctl.fleet import Fleet
from fleetctl.fleet.jobs.commands import Hooks
from fleetctl.fleet.jobs.runner import Status
from fleetctl.report import JobsReport
from fleetctl.text import encodable

_READY = "FLEETCTL_DETACHED"
"""In a background controller: the descriptor on which to say that the job has begun."""
_DETACHED_PATIENCE_S = 86400.0


def split_words(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    pairs = [word.split("=", 1) for word in words if "=" in word]
    if len(params := dict(pairs)) < len(pairs):
        raise click.UsageError("A parameter is given twice.")
    if any(encodable(word) != word for word in words):
        raise click.UsageError("A value is not valid UTF-8.")
    return params, [word for word in words if "=" not in word]


def only_params(words: Sequence[str]) -> dict[str, str]:
    params, rest = split_words(words)
    if rest:
        raise click.UsageError(f"Expected NAME=VALUE, and found {rest[0]!r}.")
    return params


def show(report: JobsReport, quiet: bool, with_tasks: bool = False) -> int:
    with_tasks = with_tasks or report.dry_run
    return finish(report, lambda _, width: [] if quiet else job_views.jobs(report, width, with_tasks))


class WaitTeller:
    """Says what is in the way, again only when more than its numbers has changed."""

    def __init__(self) -> None:
        self._said: list[str] = []

    def __call__(self, obstacles: list[str]) -> None:
        gist = [re.sub(r"[\d.]+ [MG]iB", "", line) for line in obstacles]
        if gist and gist != self._said:
            click.echo("\n  ".join(["Waiting for cards:", *obstacles]), err=True)
        self._said = gist


@contextlib.contextmanager
def _display(quiet: bool) -> Iterator[Callable[[Status], None] | None]:
    if quiet:
        yield None
        return
    if not sys.stderr.isatty():
        tell = WaitTeller()
        yield lambda status: tell([] if status.counts.get("running") else status.waiting_for)
        return
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    live = Live(console=Console(stderr=True), transient=True, auto_refresh=False)

    def draw(status: Status) -> None:
        live.start()  # Only now, after any prompt for a passphrase.
        live.update(Text("\n").join(Text.assemble(*line) for line in job_views.progress(status)), refresh=True)

    try:
        yield draw
    finally:
        live.stop()


def follow(work: Callable[[Fleet, Hooks], Awaitable[JobsReport]], detach: bool, quiet: bool) -> int:
    ready = os.environ.pop(_READY, None)
    if detach and ready is None:
        return _detach(quiet)
    with _display(quiet) as on_status:
        hooks = Hooks(on_status)
        if ready is not None:
            hooks.on_begun = lambda label: _say_begun(int(ready), label)
            hooks.patience_s = _DETACHED_PATIENCE_S
        report = with_fleet(lambda fleet: work(fleet, hooks))
    return show(report, quiet)


def _say_begun(descriptor: int, label: str) -> None:
    with contextlib.suppress(OSError), open(descriptor, "w") as pipe:
        pipe.write(label)


def _detach(quiet: bool) -> int:
    """Start this same command in the background, and wait until it has begun or has said why not."""
    folder = files.state_folder() / "controllers"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    reader, writer = os.pipe()
    with (
        tempfile.NamedTemporaryFile(dir=folder, delete=False) as log,
        tempfile.TemporaryFile(dir=folder) if given.get("as_json") else contextlib.nullcontext(log) as out,
    ):
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "fleetctl", *sys.argv[1:]],
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=log,
            env={**os.environ, _READY: str(writer)},
            pass_fds=[writer],
            start_new_session=True,
        )
        os.close(writer)
        with open(reader) as pipe:
            label = pipe.read()
        if not label:
            status = child.wait()
            for file, stream in {out: sys.stdout, log: sys.stderr}.items():
                file.seek(0)
                stream.write(file.read().decode(errors="replace"))
            os.unlink(log.name)
            return status
    os.replace(log.name, folder / f"{label}.log")
    if given.get("as_json"):
        return show(with_fleet(lambda fleet: fleet.jobs(label)), quiet)
    if not quiet:
        click.echo(f"{label} runs in the background, and you can log out.")
        click.echo(f"  fleetctl jobs {label}\n  fleetctl cancel {label}")
        click.echo(f"The controller's output goes to {folder}/{label}.log")
    return 0
