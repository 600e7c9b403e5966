"""The command that tabulates a job's results."""

import click

from fleetctl.cli.declarations import options


@click.command()
@click.argument("job", shell_complete=options.complete_jobs)
@click.option("--sort", metavar="KEY", help="Sort by this column, lowest first. -KEY puts the highest first.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for a spreadsheet.")
@options.inventory_option
@options.json_option
def results(job: str, sort: str | None, as_csv: bool) -> int:
    """Show a row for each task, with its values and its result.

    A result is the JSON object that a task writes to the file $FLEETCTL_RESULT, and the job's `metrics`.
    """
    from fleetctl.cli.actions.results import print_results

    return print_results(job, sort, as_csv)


COMMANDS: list[click.Command] = [results]
