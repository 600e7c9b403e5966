"""`handoff`: dealing the queue's waiting tasks out to the hosts, which then need no controller."""

import collections

from fleetctl.errors import FleetError
from fleetctl.inventory.schema import Inventory
from fleetctl.jobs import queueing, reporting, shares
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.beacon import Beacon
from fleetctl.jobs.board import UNDER_WAY, Board
from fleetctl.jobs.control import JobControl
from fleetctl.jobs.dealer import Dealer, needs_the_controller
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.plan.deal import MAX_SHARE
from fleetctl.plan.placement import Placement
from fleetctl.report import JobReport, JobsReport, Problem
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import Session, open_session
from fleetctl.store.jobs import JobEntry, JobStore
from fleetctl.text import count, some

_LOCK_WAIT_S = 1.0


async def handoff(controller: Controller, dry_run: bool) -> JobsReport:
    inventory, clock = controller.inventory, controller.clock
    async with JobControl(controller, dry_run) as control:
        store, locked, problems = control.store, set[str](), list[Problem]()
        if not dry_run:
            await control.enter_async_context(queueing.without_scheduler(controller))
        queued, deadline = store.queued(), clock.monotonic() + _LOCK_WAIT_S
        for entry in store.jobs():
            if entry.owner in queued and await control.lock(entry.label, lambda: clock.monotonic() >= deadline):
                locked.add(entry.owner)
            elif entry.owner in queued or queueing.has_controller(inventory.path, entry.label):
                message = f"{entry.label} is not handed off, since another fleetctl command is running it"
                fix = f"end that command, which leaves the tasks running; then `fleetctl run {entry.label} --detach`"
                problems.append(Problem("job_running", message, fix=f"{fix}, and `fleetctl handoff` again"))
        # The entries are read again, since their last controllers wrote until they let go of the locks.
        entries = sorted((entry for entry in store.jobs() if entry.owner in locked), key=lambda entry: entry.rank)
        jobs = [_stored_job(inventory, store, entry) for entry in entries]
        if not jobs:
            return JobsReport(ok=not problems, dry_run=dry_run, errors=tuple(problems), notes=("No job is queued.",))

        def has_request(job: ActiveJob) -> bool:
            return bool(store.requests(job.entry)) or Beacon(inventory.path, job.label).cancel_is_asked()

        async with open_session(controller, Selection(), dry_run) as session:
            dealer = Dealer(session, store, jobs, has_request)
            await dealer.run()
            return _report(session, dealer, jobs, problems)


def _stored_job(inventory: Inventory, store: JobStore, entry: JobEntry) -> ActiveJob:
    """A job that the inventory no longer allows is not dealt, but its shares are still taken back."""
    job = ActiveJob(ResolvedJob.of_entry(inventory, entry), entry, Board(store.tasks(entry)))
    job.fresh = entry.fresh
    try:
        job.set_definition(ResolvedJob.present(inventory, entry))
    except FleetError as error:
        job.error = error
    return job


def _report(session: Session, dealer: Dealer, jobs: list[ActiveJob], problems: list[Problem]) -> JobsReport:
    reports, notes, errors = list[JobReport](), list[str](), list[Problem]()
    for job in jobs:
        planned = _planned(dealer, job) if session.dry_run else {}
        hosts = [host for host, _ in planned.values()]
        hosts += [a.host for _, a in job.board.open.values() if shares.is_in_a_share(a) and a.silent_since is None]
        if left := job.board.counts["waiting"] - len(planned):
            problems += filter(None, [_why_left(dealer, job, left)])
        result = reporting.result(session, job, planned={number: [place] for number, place in planned.items()})
        reports += result.jobs
        errors += result.errors
        notes += [*_dealt(session, dealer, job, hosts), *_for_the_controller(job), *result.notes]
    if parts := [f"{hand.visit.host.name} {hand.max_gpus}" for hand in dealer.hands if hand.max_gpus]:
        notes.append(f"`max_gpus` is divided among the hosts: {some(parts, 20)}.")
    found = tuple(dict.fromkeys([*errors, *problems]))
    return JobsReport(
        ok=not found, dry_run=session.dry_run, errors=found, jobs=tuple(reports), notes=tuple(dict.fromkeys(notes))
    )


def _planned(dealer: Dealer, job: ActiveJob) -> dict[int, tuple[str, Placement]]:
    dealt = ((here, tasks) for hand in dealer.hands for here, tasks in hand.dealt.items() if here.job is job)
    return {task.number: (here.host.name, Placement((), 0)) for here, tasks in dealt for task in tasks}


def _dealt(session: Session, dealer: Dealer, job: ActiveJob, hosts: list[str]) -> list[str]:
    if not hosts:
        return []
    parts = [f"{count(number, 'task')} to {host}" for host, number in sorted(collections.Counter(hosts).items())]
    notes = [f"{job.label}: {'would hand' if session.dry_run else 'handed'} off {some(parts, 20)}."]
    if in_use := [
        name for name, capacity in dealer.capacities.get(job, {}).items() if capacity.in_use and name in hosts
    ]:
        notes.append(f"{job.label}: the GPUs of {some(in_use)} are taken by workers or others, and its tasks wait.")
    return notes


def _for_the_controller(job: ActiveJob) -> list[str]:
    definition = job.definition
    label, when = job.label, "at the next `fleetctl wait`"
    if job.board.state() not in UNDER_WAY:
        return []
    if job.entry.after:
        return [f"{label} is not handed off, since it comes after {some(job.entry.after)}. It starts {when}."]
    steps = {
        "its tasks that span hosts start": definition.nodes and job.board.counts["waiting"],
        "its failed tasks are tried again": definition.retries,
        "its outputs are collected": definition.collect,
        "its `then` runs": definition.then,
        "its marker is written": definition.markers,
    }
    waiting = [step for step, applies in steps.items() if applies]
    return [f"{label}: {' and '.join(waiting)} {when}."] if waiting else []


def _why_left(dealer: Dealer, job: ActiveJob, left: int) -> Problem | None:
    def problem(cause: str, fix: str | None, log: tuple[str, ...] = ()) -> Problem:
        return Problem(
            "not_dealt", f"{count(left, 'task')} of {job.label} could not be handed off: {cause}", fix=fix, log=log
        )

    capacities, wait = dealer.capacities.get(job), f"`fleetctl wait {job.label}`"
    if job.error:
        return problem(job.error.message, job.error.fix)
    if needs_the_controller(job):
        return None
    if capacities is None or dealer.has_request(job):
        return problem("a `cancel` or a `retry` of it has not been carried out yet", f"{wait} does that")
    if turns := [f"{name}: {here.files_in_use}" for name, here in job.hosts.items() if here.files_in_use]:
        return problem("another job needs its folder", "give it `workdir: runs/{run}`, or run " + wait, tuple(turns))
    if any(here.blocked or here.visit.problems for here in job.hosts.values()):
        return problem("a host has failed, or was not ready", "mend it, and run `fleetctl handoff` again")
    if not capacities:
        nowhere = reporting.nowhere_to_run(job)
        return problem(nowhere.message, nowhere.fix, nowhere.log)
    parts = {hand.visit.host.name: hand.max_gpus for hand in dealer.hands}
    if not any(capacity.within(parts[name]) for name, capacity in capacities.items()):
        return problem("no host's part of `max_gpus` is large enough for one", f"raise `max_gpus`, or run {wait}")
    return problem(f"a host takes at most {MAX_SHARE:,} tasks", f"run `fleetctl handoff` again later, or {wait}")
