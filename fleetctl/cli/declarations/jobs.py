"""The commands for finite work: run, jobs, retry and cancel."""

import click

from fleetctl.cli.declarations import options
from fleetctl.cli.declarations.options import Duration, WithCommand
from fleetctl.cli.invocation import Names, current

_detach = click.option("--detach", is_flag=True, help="Leave the job to the background scheduler once it has begun.")


@click.command(cls=WithCommand)
@click.argument("job", required=False, shell_complete=options.complete_jobs)
@click.argument("words", nargs=-1, metavar="[NAME=VALUE]...")
@_detach
@click.option("--fresh", is_flag=True, help="Forget what was done, and begin again.")
@options.queueing
@click.option("--collect", multiple=True, metavar="PATH", help="Fetch this path, in place of the job's own `collect`.")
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
    priority: int | None,
    after: Names,
    hosts: Names,
    gpu: Names,
    collect: Names,
    **gpu_options: str | int | None,
) -> int:
    """Run or resume a job, or run a command on free GPUs.

    \b
    fleetctl run JOB [NAME=VALUE]...        a job of the inventory, across the fleet
    fleetctl run [--gpu-count N] -- CMD     a command on this machine, in this terminal
    """
    keys = options.job_keys({"priority": priority, "after": after, "hosts": hosts, "gpu": gpu, "collect": collect})
    if command and not (job or keys or detach or fresh or current().as_json):
        from fleetctl.cli.actions.run_here import run_here

        return run_here(command, gpu_options, dry_run, quiet)
    if command or not job or any(value is not None for value in gpu_options.values()):
        raise click.UsageError(
            "Give a JOB, or -- and a command. `fleetctl run --help` says which options go with --."
            " To queue a command, use `submit`."
        )
    from fleetctl.cli.actions.jobs import run_job

    return run_job(job, words, keys, fresh, detach, dry_run, quiet)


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
@click.option("--requeue", is_flag=True, help="With a task: put it back into the queue, to give someone its GPUs.")
@click.option(
    "--leave-free",
    type=Duration(may_be_zero=True),
    help="With --requeue: leave its GPUs free for this long. Default: 30s.",
)
@options.inventory_option
@options.changing
def cancel(job: str, words: Names, requeue: bool, leave_free: float | None, dry_run: bool, quiet: bool) -> int:
    """Stop jobs, or single tasks such as JOB.3.

    Give one or more names, or a glob such as 'train-*'.
    `retry` runs what was cancelled again, and `run` resumes the job.
    """
    if leave_free and not requeue:
        raise click.UsageError("--leave-free goes with --requeue.")
    from fleetctl.cli.actions.jobs import cancel_job

    return cancel_job(job, words, requeue, leave_free, dry_run, quiet)


@click.command()
@click.argument("job", required=False, shell_complete=options.complete_jobs)
@click.argument("words", nargs=-1, metavar="[NAME=VALUE]...")
@click.option("--watch", is_flag=True, help="Refresh until Ctrl-C.")
@click.option("--forget", is_flag=True, help="Drop this ended job and its results. No file is deleted.")
@options.dry_run_option
@options.inventory_option
@options.json_option
def jobs(job: str | None, words: Names, watch: bool, forget: bool, dry_run: bool) -> int:
    """Show the queue, or one job's tasks and missing outputs."""
    if forget and (watch or not job):
        raise click.UsageError("--forget takes a JOB, and no --watch.")
    if dry_run and not forget:
        raise click.UsageError("--dry-run goes with --forget.")
    from fleetctl.cli.actions.jobs import forget_job, print_jobs, watch_jobs

    if forget and job:
        return forget_job(job, words, dry_run)
    return watch_jobs(job, words) if watch else print_jobs(job, words)
