"""One host's loop: learn how its tasks ended, start those that the scheduler gives it, and wait for the next change.

A task starts exactly once because of three rules. Its start is in the job store before it is sent. It is sent under
the host lock. And it is taken not to have happened only when a count under that lock finds no record of it.
"""

import asyncio
import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Protocol

from fleetctl.agent.messages import JobIdentity, LaunchSpec, Watch
from fleetctl.jobs import results, shares
from fleetctl.jobs.active import ActiveJob, JobOnHost
from fleetctl.jobs.board import UNDER_WAY
from fleetctl.jobs.claims import claim, foreign_claim
from fleetctl.jobs.launching import Seat, begin_task
from fleetctl.jobs.meetings import Meeting
from fleetctl.jobs.preparing import prepare_host, release_files
from fleetctl.model import Snapshot
from fleetctl.plan.placement import Placement
from fleetctl.remote.client import AgentClient, HostLock
from fleetctl.session import fanout
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.transport.channel import Refused

POLL_S = 2.0
"""How often the GPUs are read while tasks wait for them."""
_IDLE_POLL_S = 30.0
_LONGEST_RETRY_S = 15.0
_RETRY_AFTER_A_REFUSAL_S = 300.0
_RENEW_CLAIMS_S = 3600.0
_REST_AFTER_A_REFUSED_PART_S = 30.0
Choices = dict[JobOnHost, list[Placement]]


class Dispatcher(Protocol):
    """What a host loop needs from the scheduler."""

    def jobs_on(self, visit: Visit) -> list[JobOnHost]:
        """The jobs that are being served on this host, in order."""

    def choose(self, jobs: Sequence[JobOnHost], snapshot: Snapshot) -> Choices:
        """Where tasks should start on this host now. It changes no board."""

    def save(self) -> bool:
        """Store the changes on the boards, and say whether that worked."""

    def save_starts(self, starts: Mapping[str, JobOnHost]) -> bool:
        """Store the attempts with these keys, which have just been opened, and say whether they may be sent."""

    def call_meeting(self, job: ActiveJob) -> None:
        """This host is ready for a part of the job's next task. If enough others are, have their loops meet."""

    def meeting_of(self, visit: Visit) -> Meeting | None:
        """The meeting that this host's loop has been called to."""

    def note_health(self, visit: Visit) -> None:
        """The host has been counted, or has failed."""


class HostLoop:
    def __init__(self, session: Session, visit: Visit, dispatcher: Dispatcher) -> None:
        self.visit = visit
        self._session = session
        self._dispatcher = dispatcher
        self._woken = asyncio.Event()
        self._watching: AgentClient | None = None
        self._next_timeout_s = math.inf
        self._departed: list[JobOnHost] = []
        self.is_polling = False
        """Tasks wait for this host, so it is counted again within POLL_S."""

    def let_go(self, here: JobOnHost) -> None:
        """The job is no longer served. Its lease belongs to this loop's connection, so it is released from here."""
        if here.leased:
            self._departed.append(here)
            self.wake()

    def wake(self) -> None:
        """Have the loop count its host now, because there is new work or something to stop."""
        if self._watching and not self._woken.is_set():
            self._watching.end_watch()
        self._woken.set()

    async def run(self) -> None:
        """Serve the host until this is cancelled. A host that fails is tried again."""
        visit, delay_s = self.visit, 0.5
        while True:
            if visit.state in ("up", "listed"):
                delay_s = 0.5 if visit.state == "up" else delay_s
                await self._wait_for_work()
                await fanout.on_host(self._session, visit, self._step)
                continue
            self.is_polling = False
            if meeting := self._dispatcher.meeting_of(visit):
                meeting.end()
            for here in self._jobs():
                here.offers, here.claimed, here.setup = [], False, None
                if visit.state != "busy":
                    here.job.board.silence(visit.host.name, self._session.clock.time())
            self._dispatcher.save()
            self._dispatcher.note_health(visit)
            # A login that was refused is not tried again soon, because that gets an address banned.
            delay_s = min(2 * delay_s, _LONGEST_RETRY_S) if visit.state != "error" else _RETRY_AFTER_A_REFUSAL_S
            await asyncio.sleep(delay_s)
            visit.state = "listed"

    def _jobs(self) -> list[JobOnHost]:
        return self._dispatcher.jobs_on(self.visit)

    async def _wait_for_work(self) -> None:
        self.is_polling = False
        if not any(not h.claimed or h.leased or h.attempts() or h.live_tasks() or h.wanted() for h in self._jobs()):
            for here in self._jobs():
                here.offer(None)
                here.files_in_use = None
            self._dispatcher.save()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RENEW_CLAIMS_S):
                    await self._woken.wait()

    async def _step(self, visit: Visit, agent: AgentClient) -> None:
        if unclaimed := [here for here in self._jobs() if not here.claimed]:
            await shares.take_back(unclaimed, agent)
            snapshot = await claim(unclaimed, agent)
            for here in unclaimed:
                try:
                    await self._catch_up(here, agent, snapshot)
                except Refused as error:  # Such as a marker that cannot be removed. It costs the other jobs nothing.
                    here.blocked, here.searched = error.problem(), True
            for here in unclaimed:
                await self._await_other_hosts(here)
        jobs = [here for here in self._jobs() if here.claimed]
        refusals = {here: here.refusals for here in jobs}
        if meeting := self._dispatcher.meeting_of(visit):
            await self._attend(meeting, jobs, agent)
        snapshot, unprepared = await self._count_and_start(jobs, agent)
        await self._renew_claims(jobs, agent)
        self._release_departed(agent)
        held_up = (here for here in jobs if (here.setup or here.files_in_use) and here.wanted())
        unprepared += [here for here in held_up if here not in unprepared]
        for here in unprepared:
            if here in self._jobs():
                await prepare_host(self._session, here, agent)
                if here not in self._jobs():
                    release_files(here, agent)
                if not here.files_in_use:
                    self._woken.set()
        for here in jobs:
            if here in self._jobs():
                await results.settle_ended(here, agent, snapshot)
            if here not in unprepared and not (here.attempts() or self._woken.is_set() or here.waits_for_peers()):
                release_files(here, agent)
        spent = [key for here in jobs for key in self._spent_records(here, snapshot)]
        # Only once the results are stored may the host delete their records.
        if self._dispatcher.save() and spent:
            agent.forget_tasks(spent)
        self._dispatcher.note_health(visit)
        for here in jobs:
            if here.refusals > refusals[here]:
                here.offers = []  # The tasks go to other hosts.
            elif here not in unprepared and not (here.rests_until and here.job.nodes):
                here.disk_trouble = None
        if any(here.disk_trouble and here.rests_until <= self._session.clock.monotonic() for here in jobs):
            await asyncio.sleep(POLL_S)

    def _release_departed(self, agent: AgentClient) -> None:
        """A job that has come back may hold the same lease again."""
        leased = {here.job.entry.owner for here in self._jobs() if here.leased}
        for here in self._departed:
            if here.job.entry.owner not in leased:
                release_files(here, agent)
        self._departed.clear()

    def _spent_records(self, here: JobOnHost, snapshot: Snapshot) -> list[str]:
        """A job may have left during this step. What has changed on its board since then will not be saved."""
        board = here.job.board
        if here.job.error or (board.has_changes and here not in self._jobs()):
            return []
        return [key for key in results.spent_records(here, snapshot) if key not in board.open]

    async def _catch_up(self, here: JobOnHost, agent: AgentClient, snapshot: Snapshot) -> None:
        job = here.job
        if here not in self._jobs():
            return
        self.visit.problems.clear()
        # A `retry` waits for this, so that it also covers the tasks that failed while no controller ran.
        results.confirm_attempts(here, snapshot)
        await results.settle_ended(here, agent, snapshot)
        if job.definition.markers and job.board.state() in UNDER_WAY:
            await agent.set_marker(here.workdir, job.marker(), None)
        await results.search_for_outputs(here, agent)
        self._dispatcher.save()
        here.searched = True

    async def _await_other_hosts(self, here: JobOnHost) -> None:
        """With `skip_existing`, a task's outputs may be on a host that has not been searched yet."""
        job = here.job
        while job.definition.skip_existing and here in self._jobs():
            if all(other.searched or other.visit.state != "up" for other in job.hosts.values()):
                break
            await asyncio.sleep(0.02)
        here.claimed, here.claim_renewed_at = True, self._session.clock.monotonic()
        self._woken.set()

    async def _renew_claims(self, jobs: list[JobOnHost], agent: AgentClient) -> None:
        now = self._session.clock.monotonic()
        for here in jobs:
            is_due = here.needs_a_claim and now - here.claim_renewed_at >= _RENEW_CLAIMS_S
            if is_due and here.job.board.state() in UNDER_WAY:
                await agent.renew_claim(here.identity, under_way=True)
                here.claim_renewed_at = now

    async def _count_and_start(self, jobs: list[JobOnHost], agent: AgentClient) -> tuple[Snapshot, list[JobOnHost]]:
        """Wait for a change, and fill the free GPUs. Returns the count, and the jobs that the host is not ready for."""
        identities: list[JobIdentity] = [here.identity for here in jobs]
        attempts = [attempt for here in jobs for attempt in here.attempts()]
        # A start that the host has not confirmed is looked for under the lock.
        unconfirmed = any(not attempt.confirmed for attempt in attempts)
        urgent, wanted = self._woken.is_set() or unconfirmed, any(here.wanted() for here in jobs)
        self._woken.clear()
        self.is_polling = wanted
        keys = {attempt.key for attempt in attempts if not attempt.awaits_peers}
        keys.update(task.key for here in jobs for task in here.live_tasks())
        wait_s = 0 if urgent else min(POLL_S if wanted else _IDLE_POLL_S, self._next_timeout_s)
        watch = Watch(keys=list(keys), wait_s=wait_s, lock_at_an_end=wanted)
        self._watching = agent
        try:
            async with agent.lock(unconfirmed or (urgent and wanted), jobs=identities, watch=watch) as lock:
                self._watching = None
                jobs = self._take_in(jobs, agent, lock.snapshot)
                if lock.held:
                    return lock.snapshot, await self._start(jobs, agent, lock)
        finally:
            self._watching = None
        if not self._dispatcher.choose(jobs, lock.snapshot):
            return lock.snapshot, []
        async with agent.lock(jobs=identities) as lock:
            return lock.snapshot, await self._start(self._take_in(jobs, agent, lock.snapshot), agent, lock)

    def _take_in(self, jobs: list[JobOnHost], agent: AgentClient, snapshot: Snapshot) -> list[JobOnHost]:
        """Note which attempts are there, and stop the tasks that should not be. Returns the jobs that go on."""
        for here in jobs:
            here.job.error = here.job.error or foreign_claim(here, snapshot)
        jobs = [here for here in jobs if here in self._jobs()]
        self._next_timeout_s = min((results.enforce_timeouts(here, snapshot) for here in jobs), default=math.inf)
        for here in jobs:
            results.confirm_attempts(here, snapshot)
            results.drop_missing_attempts(here, snapshot)
            if intents := results.tasks_to_stop(here, snapshot):
                agent.stop_tasks(intents)
        return jobs

    async def _start(self, jobs: list[JobOnHost], agent: AgentClient, lock: HostLock) -> list[JobOnHost]:
        for here in jobs:
            # Checking outputs takes a request, and the free GPUs need not wait for that.
            if not here.job.definition.expect:
                await results.settle_ended(here, agent, lock.snapshot)
        choices = self._dispatcher.choose(jobs, lock.snapshot)
        unprepared = [here for here in choices if not here.is_prepared(lock.snapshot)]
        started: list[tuple[JobOnHost, LaunchSpec]] = []
        for here, placements in choices.items():
            if here.job.nodes:
                if here not in unprepared:
                    self._dispatcher.call_meeting(here.job)
                continue
            for placement in placements:
                # Reading a task's rows takes a request, and meanwhile the job may change or run out of tasks.
                if here.is_prepared(lock.snapshot) and here.wanted() and here in self._jobs():
                    here.offers = here.offers[1:]
                    if spec := await begin_task(here, agent, placement, lock.snapshot):
                        started.append((here, spec))
                    else:
                        self._woken.set()
        if started and not self._dispatcher.save_starts({spec["name"]: here for here, spec in started}):
            for here, spec in started:
                here.job.board.vanished(spec["name"], started=False)
        elif started:
            problems = await lock.start_tasks([spec for _, spec in started])
            for here, key in ((here, spec["name"]) for here, spec in started if spec["name"] in problems):
                if problem := problems[key]:
                    here.refused(problem, self._session.clock.monotonic())
                    here.job.board.vanished(key, started=False)
                else:
                    here.job.board.open[key][1].confirmed = True
        return unprepared

    async def _attend(self, meeting: Meeting, jobs: list[JobOnHost], agent: AgentClient) -> None:
        """Start this host's part of a task with `nodes`, if all the other hosts can start theirs."""
        try:
            here = next((here for here in jobs if here in meeting.members), None)
            if not (here and await meeting.await_turn(here)):
                return
            async with agent.lock(jobs=[other.identity for other in jobs]) as lock:
                self._dispatcher.choose(self._take_in(jobs, agent, lock.snapshot), lock.snapshot)
                if not here.is_prepared(lock.snapshot):
                    here.prepared = None
                elif here.placements.free and here in self._jobs():
                    seat = Seat(here, here.placements.free[0], lock.snapshot)
                    if spec := await meeting.take_seat(seat, agent, self._dispatcher.save_starts):
                        await self._send_part(here, spec, lock)
        finally:
            meeting.end()
            self._woken.set()

    async def _send_part(self, here: JobOnHost, spec: LaunchSpec, lock: HostLock) -> None:
        board, key, clock = here.job.board, spec["name"], self._session.clock
        here.offers, here.is_chosen = [], False
        problems = await lock.start_tasks([spec])
        if problem := problems.get(key):
            here.refused(problem, clock.monotonic())
            here.rests_until = clock.monotonic() + _REST_AFTER_A_REFUSED_PART_S if here.disk_trouble else 0
            board.vanished(key, started=False)
            self._dispatcher.save()
        elif key in problems:
            board.open[key][1].confirmed, here.rests_until = True, 0
