"""`results`: a job's tasks, with their values and what they have found."""

from collections.abc import Mapping

from msgspec.structs import replace

from fleetctl.commands.jobs import list_jobs
from fleetctl.errors import UsageError
from fleetctl.jobs.result_table import ResultTable
from fleetctl.report import JobsReport
from fleetctl.session.controller import Controller


async def results(
    controller: Controller, name: str, params: Mapping[str, str], sort: str | None
) -> tuple[JobsReport, ResultTable]:
    """A job that has run with several parameters is several jobs in the report, and one table."""
    report = await list_jobs(controller, name, params)
    if not report.jobs:
        raise UsageError("no_match", f"the job {name} has not been run from here", f"run `fleetctl run {name}`")
    table = ResultTable(report.jobs)
    if sort is None:
        return report, table
    table.sort(sort)
    places = {task.name: place for place, (_, task) in enumerate(table.entries)}
    jobs = tuple(
        replace(job, tasks=tuple(sorted(job.tasks, key=lambda task: places.get(task.name, len(places)))))
        for job in report.jobs
    )
    missing = sort not in table.columns and sort.removeprefix("-") not in table.columns
    notes = (f"No task has a result yet, so the rows are not sorted by {sort}.",) if missing else ()
    return replace(report, jobs=jobs, notes=(*report.notes, *notes)), table
