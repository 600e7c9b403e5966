"""The commands for finite work: run, jobs, retry and cancel."""

import click

from fleetctl.cli import options
from fleetctl.cli.options import Names
from fleetctl.cli.reach import WithCommand

_detach = click.option("--detach", is_flag=True, help="Leave a controller in the background, which ends with the job.")


@click.command(cls=WithCommand)
@click.argument("job", required=False, shell_complete=options.complete_jobs)
@click.argument("words", nargs=-1, metavar="[NAME=VALUE]...")
@_detach
@click.option("--fresh", is_flag=True, help="Forget what was done, and begin again.")
@click.option("--gpu-count", type=click.IntRange(1, 256), metavar="N", help="With --: how many cards. Default: 1.")
@click.option("--gpus", metavar="2,3", help="With --: these cards.")
@click.option("--vram", metavar="SIZE", help="With --: the room needed on each. Default: a card that is nearly empty.")
@click.option("--free-below", metavar="SIZE", help="With --: what counts as nearly empty. Default: 2000 MiB.")
@click.option("--when-busy", type=click.Choice(["wait", "share"]), help="With --: wait, or take the least used now.")
@options.inventory_option
@options.changing
def run(
    job: str | None,
    words: Names,
    command: Names,
    detach: bool,
    fresh: bool,
    dry_run: bool,
    quiet: bool,
    as_json: bool,
    **cards: str | None,
) -> int:
    """Run or resume a job, or run a command on free cards.

    \b
    fleetctl run JOB [NAME=VALUE]...        a job of the inventory, across the fleet
    fleetctl run [--gpu-count N] -- CMD     a command on this machine, in this terminal
    """
    from fleetctl.cli import job_running, run_here

    if command and not (job or detach or fresh or as_json):
        return run_here.run(command, cards, dry_run, quiet)
    if command or not job or any(value is not None for value in cards.values()):
        raise click.UsageError(
            "Give a JOB, or -- and a command. The options for cards go with --, and the rest with a JOB."
        )
    from fleetctl.fleet.jobs.commands import run_job

    params, rest = job_running.split_words(words)
    if rest:
        raise click.UsageError(f"Expected NAME=VALUE, and found {rest[0]!r}. A command goes after --.")
    return job_running.follow(
        lambda fleet, hooks: run_job(fleet._engine, job, params, fresh, dry_run, hooks), detach and not dry_run, quiet
    )


@click.command()
@click.argument("job", shell_complete=options.complete_jobs)
@click.argument("words", nargs=-1, metavar="[NAME=VALUE]... [TASK]...")
@click.option("--lost", is_flag=True, help="Also the tasks of silent hosts, which may still be running there.")
@_detach
@options.inventory_option
@options.changing
def retry(job: str, words: Names, lost: bool, detach: bool, dry_run: bool, quiet: bool, as_json: bool) -> int:
    """Run a job's failed tasks again, or the named ones.

    They run with the command as the inventory now has it.
    """
    from fleetctl.cli import job_running
    from fleetctl.fleet.jobs import commands

    params, names = job_running.split_words(words)
    return job_running.follow(
        lambda fleet, hooks: commands.retry(fleet._engine, job, params, names, lost, dry_run, hooks),
        detach and not dry_run,
        quiet,
    )


@click.command()
@click.argument("job", shell_complete=options.complete_jobs)
@click.argument("words", nargs=-1, metavar="[NAME=VALUE]...")
@options.inventory_option
@options.changing
def cancel(job: str, words: Names, dry_run: bool, quiet: bool, as_json: bool) -> int:
    """Stop a job's tasks and its controller. `run` resumes it."""
    from fleetctl.cli import job_running
    from fleetctl.cli.running import with_fleet

    params = job_running.only_params(words)
    report = with_fleet(lambda fleet: fleet.cancel(job, params, dry_run=dry_run), "Cancelling")
    return job_running.show(report, quiet)


@click.command()
@click.argument("job", required=False, shell_complete=options.complete_jobs)
@click.argument("words", nargs=-1, metavar="[NAME=VALUE]...")
@options.inventory_option
@options.json_option
def jobs(job: str | None, words: Names, as_json: bool) -> int:
    """Show jobs' progress, tasks and missing outputs."""
    from fleetctl.cli import job_running
    from fleetctl.cli.running import with_fleet

    params = job_running.only_params(words)
    report = with_fleet(lambda fleet: fleet.jobs(job, params))
    return job_running.show(report, quiet=False, with_tasks=job is not None)
