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
from fleetctl.cli.declarations.examples import EXAMPLES
from fleetctl.cli.declarations.options import inventory_option
from fleetctl.cli.invocation import Invocation

_SECTIONS: dict[str, Sequence[click.Command]] = {
    "Get started": (setup.demo, setup.init, setup.doctor, secrets.secret, setup.completion, setup.schema),
    "See what is running": (status.ps, status.gpus, status.hosts, status.logs, automation.events),
    "Keep workers running on every GPU": (
        workers.top_up,
        workers.stop,
        workers.restart,
        workers.rollback,
        workers.drain,
        workers.undrain,
    ),
    "Run experiments and other jobs that end": (
        queue.submit,
        jobs.jobs,
        queue.wait,
        *results.COMMANDS,
        jobs.retry,
        jobs.cancel,
        *handoff.COMMANDS,
        jobs.run,
        *shell.COMMANDS,
    ),
    "Get more work for your money": (tune.tune, automation.report, rentals.release),
    "Leave the fleet unattended": (automation.rebalance, automation.cron, metrics.metrics, clean.clean),
    "Work on the hosts directly": (remote.exec_, remote.ssh, remote.push, remote.pull, disconnect.disconnect),
}

# What other tools call our commands. Going by spelling alone, click would answer `status` with `restart`.
_OTHER_NAMES = {
    **dict.fromkeys(("status", "stat", "state", "info", "show"), "`ps` shows the workers, and `jobs` shows the queue."),
    **dict.fromkeys(("list", "ls"), "`hosts`, `gpus`, `ps` and `jobs` list the hosts, GPUs, workers and jobs."),
    **dict.fromkeys(("start", "up"), "`top-up` starts workers, and `submit` queues a job."),
    "kill": "`stop` stops workers, and `cancel` stops jobs.",
    "queue": "`jobs` shows the queue, and `submit` adds to it.",
    "collect": "`submit` and `run JOB` fetch a job's outputs with `--collect PATH`. `pull` copies any files.",
    "help": "`fleetctl --help` lists the commands, and `fleetctl COMMAND --help` explains one.",
}


class _SectionedGroup(click.Group):
    """Lists the commands in `--help` by section instead of alphabetically, each with an example."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        widest = max(map(len, self.commands))
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                for command in commands:
                    formatter.write_dl([(f"{command.name:{widest}}", command.get_short_help_str(62))])
                    example = click.style(f"$ {EXAMPLES[str(command.name)][0]}", dim=True)
                    formatter.write(f"{'':{formatter.current_indent + widest + 4}}{example}\n")

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] in _OTHER_NAMES and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. {_OTHER_NAMES[args[0]]}")
        return super().resolve_command(ctx, args)


def _add_examples(group: click.Group, prefix: str = "") -> None:
    """End the help of each command in the group with its examples."""
    for name, command in group.commands.items():
        if not command.hidden:
            # click does not rewrap a paragraph that begins with \b.
            examples = "\n  ".join(("\b\nExamples:", *EXAMPLES[prefix + name]))
            command.epilog = f"{command.epilog}\n\n{examples}" if command.epilog else examples
        if isinstance(command, click.Group):
            _add_examples(command, f"{prefix}{name} ")


@click.group(
    "fleetctl",
    cls=_SectionedGroup,
    commands=[*(command for commands in _SECTIONS.values() for command in commands), queue.scheduler],
    epilog="`fleetctl COMMAND --help` shows a command's options, and more examples.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="fleetctl")
@inventory_option
def fleetctl() -> None:
    """Keep GPU machines busy over SSH, with nothing to install on them."""


_add_examples(fleetctl)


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
