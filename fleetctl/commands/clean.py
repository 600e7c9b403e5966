"""`clean`: removing fleetctl's own old logs, records and unused revisions, here and on the hosts."""

import msgspec
from msgspec.structs import replace

from fleetctl.agent.folder_sizes import ANY_REVISION
from fleetctl.agent.messages import Clean
from fleetctl.agent.sweep import Sweep
from fleetctl.cleaning import needs
from fleetctl.cleaning.state_folder import clean_state_folder
from fleetctl.errors import FleetError
from fleetctl.inventory.job import RUN, Job
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.remote.client import AgentClient
from fleetctl.remote.launch_spec import workdir_of
from fleetctl.remote.replies import Swept
from fleetctl.report import Cleaned, CleanReport, Problem
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import Session, open_session
from fleetctl.session.visit import Visit
from fleetctl.store.jobs import JobEntry


async def clean(controller: Controller, selection: Selection, older_than_s: float, dry_run: bool) -> CleanReport:
    """A selection that names hosts leaves the controller's own folder alone."""
    hosts: dict[Visit, Cleaned] = {}

    async def clean_host(visit: Visit, agent: AgentClient) -> None:
        async with agent.lock(not dry_run) as lock:
            swept = await lock.clean(Clean(older_than_s=older_than_s, dry_run=dry_run, owners=sorted(of_jobs.owners)))
        hosts[visit] = _cleaned(visit.host.name, swept)
        for problem in _problems(swept):
            visit.add_problem(problem)
        folders = sorted(set(filter(None, (workdir_of(job, visit.host) for job in jobs if job.runs_on(visit.host)))))
        hosts[visit] = replace(hosts[visit], job_folders=await agent.measure_folders(folders) if folders else {})

    try:
        of_jobs = needs.of_jobs(controller.inventory.path)
    except FleetError as error:
        raise FleetError(error.code, f"nothing was removed, because {error.message}", error.fix) from None
    async with open_session(controller, selection, dry_run, workers=False) as session:
        jobs, here = [job for entry in of_jobs.entries for job in _with_each_workdir(session, entry)], None
        await fanout.on_each_host(session, clean_host, changes=True)
        if not selection.included and all(problem.code != "no_match" for problem in session.problems):
            sweep = Sweep(session.clock.time() - older_than_s, dry_run)
            clean_state_folder(session, sweep)
            swept = msgspec.convert(sweep.result, Swept)
            here = _cleaned("controller", swept)
            session.problems += _problems(swept)
    problems = (*session.problems, *(problem for visit in session.visits for problem in visit.problems))
    return CleanReport(
        ok=not problems,
        dry_run=dry_run,
        errors=problems,
        notes=tuple(session.notes),
        freed_bytes=sum(place.freed_bytes or 0 for place in (here, *hosts.values()) if place),
        controller=here,
        hosts=tuple(hosts.get(visit) or Cleaned(name=visit.host.name) for visit in session.visits),
    )


def _with_each_workdir(session: Session, entry: JobEntry) -> list[Job]:
    """`{run}` stands for any run of the job, so that the folders from before a `--fresh` are counted too."""
    job = ResolvedJob.of_entry(session.inventory, entry).job
    constants = {**job.constants, RUN: entry.params.get(RUN, f"{entry.label}-{ANY_REVISION}"), **entry.params}
    workdirs = {revision.workdir for revision in entry.revisions.values()} or {job.workdir}
    return [replace(job, workdir=workdir, constants=constants) for workdir in workdirs]


def _cleaned(name: str, swept: Swept) -> Cleaned:
    return Cleaned(
        name=name,
        logs=swept.logs,
        records=swept.records,
        revisions=swept.revisions,
        freed_bytes=swept.freed_bytes,
        paths=swept.paths,
    )


def _problems(swept: Swept) -> list[Problem]:
    return [Problem("clean", failure, fix="check that path, and run `clean` again") for failure in swept.failures]
