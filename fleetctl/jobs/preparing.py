"""Making a host ready for a job's revision, before a task starts there."""

import asyncio
import contextlib
import os
from collections.abc import Sequence

from msgspec.structs import replace

from fleetctl.agent.messages import LeaseFiles
from fleetctl.errors import FleetError
from fleetctl.inventory.job import RUN, Job
from fleetctl.inventory.program import digest
from fleetctl.inventory.template import placeholders
from fleetctl.jobs.active import JobOnHost, Setup
from fleetctl.jobs.outputs import BadRows
from fleetctl.jobs.results import output_checker
from fleetctl.jobs.revisions import changed_files
from fleetctl.model import LocalFile
from fleetctl.remote.client import AgentClient
from fleetctl.remote.copy import facts_of
from fleetctl.remote.launch_spec import setup_revision, workdir_of
from fleetctl.remote.replies import Leased
from fleetctl.report import Problem
from fleetctl.session.session import Session
from fleetctl.text import encodable, some
from fleetctl.transport.channel import Refused

_OFFER_STANDS_S = 5.0
_SETUP_POLL_S = 1.0


async def prepare_host(session: Session, here: JobOnHost, agent: AgentClient) -> None:
    """Afterwards the host is `prepared` for the revision, or has `refused`, or waits for its turn with the files.

    Or its `setup` is still running. Then call this again; the host serves other jobs in between.
    """
    job, revision, setup_round = here.job, here.job.entry.revision, here.job.entry.setup_round
    # Tasks wait for this host's GPUs through a quick copy. During a long setup they go to other hosts.
    withdrawal = asyncio.get_running_loop().call_later(_OFFER_STANDS_S, here.offers.clear)
    here.prepared = None
    try:
        problem = await _prepare(session, here, agent, job.definition, job.files)
    except Refused as error:
        if error.code == "busy":
            raise
        problem = error.problem()
    finally:
        withdrawal.cancel()
    if job.entry.setup_round != setup_round:
        here.setup = None  # A `retry` came meanwhile, so the next call must begin with its files.
        return
    if problem and problem.code == "setup_running":
        if here.setup:
            here.setup.is_slow = session.clock.monotonic() - here.setup.began_at >= _OFFER_STANDS_S
        return
    here.setup = None
    here.blocked = None
    if problem:
        here.refused(problem, session.clock.monotonic())
        release_files(here, agent)
    elif not here.files_in_use:
        here.prepared = revision


async def prepare_host_fully(session: Session, here: JobOnHost, agent: AgentClient) -> None:
    """The same, but it waits for the setup to end."""
    await prepare_host(session, here, agent)
    while here.setup:
        await prepare_host(session, here, agent)


def release_files(here: JobOnHost, agent: AgentClient) -> None:
    if here.leased:
        agent.release_files(here.job.entry.owner)
        here.leased, here.prepared = False, None
    here.setup = None


async def _prepare(
    session: Session, here: JobOnHost, agent: AgentClient, job: Job, files: Sequence[LocalFile]
) -> Problem | None:
    preparer, file_set = session.preparer(here.visit, agent), here.file_set
    here.files_in_use = None
    if file_set and not here.setup:
        stale = await _lease(session, here, agent, job, files, file_set)
        if here.files_in_use:
            return None
        if isinstance(stale, Problem):
            return stale
        await preparer.send(job, stale)
        here.installed = file_set
    elif job.snapshot_of:
        agent.make_folder(workdir_of(job, here.host))
    if job.setup:
        here.setup = here.setup or Setup(session.clock.monotonic())
        labels = {
            "try": f"{here.job.entry.owner}-{here.job.entry.setup_round}",
            **({"file_set": file_set} if file_set else {}),
        }
        if problem := await preparer.set_up(job, files, _SETUP_POLL_S, labels, here.job.secrets):
            return replace(problem, fix=f"correct `setup` or the host, and run `fleetctl retry {here.job.label}`")
    if not (file_set and job.snapshot_of) and not await agent.is_folder(workdir_of(job, here.host)):
        return Problem("no_workdir", f"the folder {job.workdir} does not exist", fix="create it, or correct `workdir`")
    return await _check_rows(here, agent, job)


async def _lease(
    session: Session, here: JobOnHost, agent: AgentClient, job: Job, files: Sequence[LocalFile], file_set: str
) -> list[LocalFile] | Problem:
    """Take the lease on the job's files, and return those to send."""
    first_time, here.installed, label = here.installed != file_set, None, here.job.label
    request = LeaseFiles(
        owner=here.job.entry.owner,
        job=label,
        file_set=file_set,
        folder=workdir_of(job, here.host),
        files=facts_of(files),
        inventory_name=session.inventory.path.name,
        setup_name=job.name,
        setup_revision=setup_revision(job, here.host, files),
        replaces=_replaced_file_sets(here, job),
    )
    reply = await agent.lease_files(request)
    here.leased = reply.conflict is None
    if reply.conflict:
        user = "its own earlier revision" if reply.conflict.job == label else f"the job {reply.conflict.job}"
        here.files_in_use = f"it waits its turn, since {user} needs other content in {reply.conflict.path}"
        here.files_used_by = reply.conflict.job
        here.installed = None if first_time else file_set
        return []
    displaced, changed = ([f for i, f in enumerate(files) if i in found] for found in (reply.displaced, reply.changed))
    if (displaced or changed) and _is_in_place(session, job, reply) and (edits := changed_files(session, job, files)):
        message = f"the job runs in your own project folder, which has changed since it was frozen: {edits}"
        fix = (
            f"go on with the files as they are now, with `fleetctl retry {label}`; `workdir: runs/{{run}}` avoids this"
        )
        return Problem("working_copy", message, fix=fix)
    replaced = reply.kept if first_time else reply.kept & reply.displaced
    if kept := [encodable(file.name) for index, file in enumerate(files) if index in replaced]:
        how = "What was there is kept beside it as NAME.kept-TIME"
        here.job.note(f"{label} put back a file that had been changed on {here.host.name}. {how}: {some(kept)}.")
    if first_time:
        return displaced + changed
    if changed:
        names = some([encodable(file.name) for file in changed])
        note = f"Changed on {here.host.name} while {label} ran, and not put back, in case it is output: {names}."
        here.job.entry.altered_files[here.host.name], here.job.entry_changed = note, True
        here.job.note(note)
    return displaced


def _replaced_file_sets(here: JobOnHost, job: Job) -> list[str]:
    """A submitted job's folder follows the user's at a `retry`. A folder that others may use loses nothing."""
    entry = here.job.entry
    if not (entry.submission and job.snapshot_of and job.workdir):
        return []
    if job.workdir != entry.submission.workdir and RUN not in placeholders(job.workdir, {RUN}):
        return []
    file_sets = {digest(revision.tree, here.workdir) for revision in entry.revisions.values() if revision.tree}
    return sorted(name for name in file_sets if name != here.file_set)


def _is_in_place(session: Session, job: Job, reply: Leased) -> bool:
    """On `local`, or with a shared home, the host's files may be the user's own, whose edits are never overwritten."""
    with contextlib.suppress(OSError):
        if session.inventory.path.parent.stat().st_ino == reply.project_inode:
            return True
    return bool(reply.stamps) and not reply.stamps.isdisjoint(own_stamps(session, job))


def own_stamps(session: Session, job: Job) -> list[tuple[int, int, int]]:
    """The inode, size and mtime of each of the job's `files` that is still there on the controller."""
    try:
        found = [os.stat(file.path) for file in session.read_files(job, quietly=True)]
    except (OSError, FleetError):
        entries = job.files if len(job.files) > 1 else ()
        return [stamp for entry in entries for stamp in own_stamps(session, replace(job, files=(entry,)))]
    return [(info.st_ino, info.st_size, info.st_mtime_ns) for info in found]


async def _check_rows(here: JobOnHost, agent: AgentClient, job: Job) -> Problem | None:
    """A malformed row is better found now than after hours of work. The task may yet write the file."""
    here.columns.clear()
    first = here.job.board.first()
    if first and job.expect and job.expect.rows and here.job.resolved.is_shared(job.expect.rows):
        try:
            await output_checker(here, agent).rows(first, required=bool(job.listed_columns(then=False)))
        except BadRows as error:
            return error.problem()
    return None
