"""The command line: it parses, calls Fleet, and draws.

`--help` loads every module that defines a command, so those import nothing but click at the top.
"""

import gc
import io
import sys
from collections.abc import Sequence

import click

from fleetctl import __version__
from fleetctl.cli import jobs, looking, reach, secret, setup, unattended, workers
from fleetctl.cli.options import given, inventory_option

_SECTIONS: dict[str, Sequence[click.Command]] = {
    "Begin": (setup.demo, setup.init, secret.secret, setup.doctor, setup.completion, setup.schema),
    "Look": (looking.ps, looking.gpus, looking.hosts, looking.logs, unattended.events),
    "Run workers": (workers.top_up, workers.stop, workers.restart, workers.drain, workers.undrain),
    "Run jobs": (jobs.run, jobs.jobs, jobs.retry, jobs.cancel),
    "Leave it running": (unattended.rebalance, unattended.cron),
    "Reach in": (reach.exec_, reach.ssh, reach.push, reach.pull),
}


class _Fleetctl(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        widest = max(map(len, self.commands))
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{c.name:{widest}}", c.get_short_help_str(62)) for c in commands])


@click.group(
    "fleetctl",
    cls=_Fleetctl,
    commands=[command for commands in _SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="fleetctl")
@inventory_option
def fleetctl() -> None:
    """Keep GPU machines busy over SSH, with nothing to install on them."""


def _tell_scripts(code: str, message: str) -> None:
    arguments = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv
    if "--json" in arguments and not given.get("streaming"):
        from fleetctl.cli.running import print_failure
        from fleetctl.report import Problem

        print_failure(Problem(code, message))


def main() -> None:
    # Most of a short run is imports, whose objects all live to the end, so collecting often finds nothing.
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        status = fleetctl.main(prog_name="fleetctl", standalone_mode=False, windows_expand_args=False)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        status = error.exit_code
        _tell_scripts("usage", error.format_message())
    except (KeyboardInterrupt, click.Abort):
        status = 130
        if given.get("changing"):
            click.echo("\nInterrupted. What was started keeps running, and it is safe to run this again.", err=True)
        _tell_scripts("interrupted", "interrupted; what was started keeps running")
    except BrokenPipeError:
        from fleetctl.cli.running import discard_output

        discard_output()
        status = 1
    except Exception as error:
        from fleetctl.cli.running import explain

        status = explain(error)
    gc.freeze()
    sys.exit(status or 0)
