"""Making a host ready for a job, before the first task starts there."""

import asyncio

from fleetctl.jobs.active import JobOnHost
from fleetctl.jobs.outputs import BadRows, distinct
from fleetctl.jobs.results import output_checker
from fleetctl.remote.client import AgentClient
from fleetctl.remote.prepare import WHOLE_SETUP_S
from fleetctl.report import Problem
from fleetctl.session.session import Session

_OFFER_STANDS_S = 5.0


async def prepare_host(session: Session, here: JobOnHost, agent: AgentClient) -> Problem | None:
    """Copy the files, run the setup and read the rows. Returns what keeps the job from running here."""
    job, first = here.job.definition, here.job.board.first()
    if job.needs_preparing:
        # Tasks wait for this host's GPUs through a quick copy. During a long setup they go to other hosts.
        withdrawal = asyncio.get_running_loop().call_later(_OFFER_STANDS_S, here.offers.clear)
        try:
            if problem := await session.preparer(here.visit, agent).prepare(job, here.job.files, WHOLE_SETUP_S):
                return problem
        finally:
            withdrawal.cancel()
    if not await agent.is_folder(here.workdir):
        return Problem("no_workdir", f"the folder {job.workdir} does not exist", fix="create it, or correct `workdir`")
    if first and job.expect and job.expect.rows:
        try:
            # A malformed row is better found now than after hours of work. The task may yet write the file.
            rows = await output_checker(here, agent).rows(first, required=bool(job.listed_columns(then=False)))
        except BadRows as error:
            return error.problem()
        here.columns = distinct(rows or [], job.listed_columns())
    return None
