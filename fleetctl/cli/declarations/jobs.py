"""The commands for finite work: run, jobs, retry and cancel."""

import click

from fleetctl.cli.declarations import options
from fleetctl.cli.declarations.options import WithCommand
from fleetctl.cli.invocation import Names, current

_detach = click.option("--detach", is_flag=True, help="Leave a controller in the background, which ends with the job.")


@click.command(cls=WithCommand)
@click.argument("job", required=False, shell_complete=options.complete_jobs)
@click.argument("words", nargs=-1, metavar="[NAME=VALUE]...")
@_detach
@click.option("--fresh", is_flag=True, help="Forget what was done, and begin again.")
@click.option("--gpu-count", type=click.IntRange(1, 256), metavar="N", help="With --: how many GPUs. Default: 1.")
@click.option("--gpus", metavar="2,3", help="With --: these GPUs.")
@click.option("--vram", metavar="SIZE", help="With --: the room needed on each. Default: a GPU that is nearly empty.")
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
    **gpu_options: str | int | None,
) -> int:
    """Run or resume a job, or run a command on free GPUs.

    \b
    fleetctl run JOB [NAME=VALUE]...        a job of the inventory, across the fleet
    fleetctl run [--gpu-count N] -- CMD     a command on this machine, in this terminal
    """
    if command and not (job or detach or fresh or current().as_json):
        from fleetctl.cli.actions.run_here import run_here

        return run_here(command, gpu_options, dry_run, quiet)
    if command or not job or any(value is not None for value in gpu_options.values()):
        raise click.UsageError(
            "Give a JOB, or -- and a command. The options for GPUs go with --, and the rest with a JOB."
        )
    from fleetctl.cli.actions.jobs import run_job

    return run_job(job, words, fresh, detach, dry_run, quiet)


@click.command()
@click.argument("job", shell_complete=options.complete_jobs)
@click.argument("words", nargs=-1, metavar="[NAME=VALUE]... [TASK]...")
@click.option("--lost", is_flag=True, help="Also the tasks of silent hosts, which may still be running there.")
@_detach
@options.inventory_option
@options.changing
def retry(job: str, words: Names, lost: bool, detach: bool, dry_run: bool, quiet: bool) -> int:
    """Run a job's failed tasks again, or the named ones.

    They run with the command, the rows and the files as they are now.
    """
    from fleetctl.cli.actions.jobs import retry_job

    return retry_job(job, words, lost, detach, dry_run, quiet)


@click.command()
@click.argument("job", shell_complete=options.complete_jobs)
@click.argument("words", nargs=-1, metavar="[NAME=VALUE]...")
@options.inventory_option
@options.changing
def cancel(job: str, words: Names, dry_run: bool, quiet: bool) -> int:
    """Stop a job's tasks and its controller. `run` resumes it."""
    from fleetctl.cli.actions.jobs import cancel_job

    return cancel_job(job, words, dry_run, quiet)


@click.command()
@click.argument("job", required=False, shell_complete=options.complete_jobs)
@click.argument("words", nargs=-1, metavar="[NAME=VALUE]...")
@options.inventory_option
@options.json_option
def jobs(job: str | None, words: Names) -> int:
    """Show jobs' progress, tasks and missing outputs."""
    from fleetctl.cli.actions.jobs import print_jobs

    return print_jobs(job, words)
