"""The command line.

`declarations` defines each command's arguments and help. Its function calls one in `actions`, which runs a use case
from `fleetctl.commands` and prints the result. `render` turns results into tables and lines of text.
"""

import gc
import io
import sys
from collections.abc import Sequence

import click

from fleetctl import __version__
from fleetctl.cli.declarations import (
    automation,
    clean,
    disconnect,
    handoff,
    jobs,
    metrics,
    queue,
    remote,
    rentals,
    results,
    secrets,
    setup,
    shell,
    status,
    tune,
    workers,
)
from fleetctl.cli.declarations.options import inventory_option
from fleetctl.cli.invocation import Invocation

_SECTIONS: dict[str, Sequence[click.Command]] = {
    "Begin": (setup.demo, setup.init, secrets.secret, setup.doctor, setup.completion, setup.schema),
    "Look": (status.ps, status.gpus, status.hosts, status.logs, automation.events, automation.report),
    "Run workers": (workers.top_up, workers.stop, workers.restart, workers.rollback, workers.drain, workers.undrain),
    "Get more work per dollar": (tune.tune, rentals.release),
    "Run jobs": (
        queue.submit,
        queue.wait,
        jobs.run,
        jobs.jobs,
        jobs.retry,
        jobs.cancel,
        *results.COMMANDS,
        *handoff.COMMANDS,
        *shell.COMMANDS,
    ),
    "Leave it running": (automation.rebalance, automation.cron, metrics.metrics, clean.clean),
    "Reach in": (remote.exec_, remote.ssh, remote.push, remote.pull, disconnect.disconnect),
}


class _SectionedGroup(click.Group):
    """Lists the commands in `--help` by section instead of alphabetically."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        widest = max(map(len, self.commands))
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{c.name:{widest}}", c.get_short_help_str(62)) for c in commands])


@click.group(
    "fleetctl",
    cls=_SectionedGroup,
    commands=[*(command for commands in _SECTIONS.values() for command in commands), queue.scheduler],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="fleetctl")
@inventory_option
def fleetctl() -> None:
    """Keep GPU machines busy over SSH, with nothing to install on them."""


def _print_json_failure(invocation: Invocation, code: str, message: str) -> None:
    """Print the failure as JSON if --json was given. This reads argv, because click may not have parsed that far."""
    arguments = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv
    if "--json" in arguments and not invocation.streaming:
        from fleetctl.cli.output import print_failure
        from fleetctl.report import Problem

        print_failure(Problem(code, message))


def main() -> None:
    # A short run mostly imports modules, whose objects live until exit, so frequent garbage collection only costs time.
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    invocation = Invocation()
    try:
        exit_status = fleetctl.main(
            prog_name="fleetctl", obj=invocation, standalone_mode=False, windows_expand_args=False
        )
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        exit_status = error.exit_code
        _print_json_failure(invocation, "usage", error.format_message())
    except (KeyboardInterrupt, click.Abort):
        exit_status = 130
        if invocation.if_interrupted:
            click.echo(f"\nInterrupted. {invocation.if_interrupted}", err=True)
        _print_json_failure(invocation, "interrupted", "interrupted; what was started keeps running")
    except BrokenPipeError:
        from fleetctl.cli.output import discard_output

        discard_output()
        exit_status = 1
    except Exception as error:
        from fleetctl.cli.output import print_error

        exit_status = print_error(error, invocation.as_json)
    gc.freeze()
    sys.exit(exit_status or 0)
