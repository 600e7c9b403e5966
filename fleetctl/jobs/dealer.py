"""The course of a `handoff` over all hosts: count, deal, prepare, store, and send.

A share is in the job store before it is sent. So wherever this is killed, the next controller knows which hosts to ask.
"""

import asyncio
from collections.abc import Callable, Iterable

from fleetctl.errors import FleetError
from fleetctl.jobs import preview, shares
from fleetctl.jobs.active import ActiveJob, JobOnHost
from fleetctl.jobs.handing import Hand
from fleetctl.jobs.notices import Notices
from fleetctl.model import MAX_OCCUPANTS
from fleetctl.plan.assign import Card
from fleetctl.plan.deal import MAX_SHARE, Capacity, Pile, Seat, capacity_of, deal
from fleetctl.remote.client import AgentClient
from fleetctl.session import fanout
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.store.jobs import JobStore


def needs_the_controller(job: ActiveJob) -> bool:
    return bool(job.entry.after or job.definition.nodes)


class Dealer:
    def __init__(
        self, session: Session, store: JobStore, jobs: list[ActiveJob], has_request: Callable[[ActiveJob], bool]
    ) -> None:
        """The jobs are in the queue's order, and their locks are held. One with a request to answer is not dealt."""
        self._session = session
        self._store = store
        self._jobs = jobs
        self.has_request = has_request
        self.hands = [
            Hand(session, visit, users)
            for visit in session.visits
            if (users := [job.hosts[visit.host.name] for job in jobs if job.add_host(visit)])
        ]
        self.capacities: dict[ActiveJob, dict[str, Capacity]] = {}
        """For each job that was to be dealt, the hosts that could run it."""
        self.seats: dict[str, Seat] = {}

    async def run(self) -> None:
        session = self._session
        await self._on_hosts(self.hands, lambda hand: hand.preview if session.dry_run else hand.catch_up)
        for job in self._jobs:
            preview.silence_unread_hosts(session, job)
        self._save()
        if session.dry_run:
            self._deal(self._held_by_others())
            return
        await self._load()
        while not await self._deal_and_store():
            pass
        await self._on_hosts([hand for hand in self.hands if hand.specs], self._sending)
        for hand in self.hands:
            hand.take_attempts_back([] if hand.was_sent else hand.jobs)
        self._save()
        await self._on_hosts(self.hands, lambda hand: hand.let_go)

    async def _on_hosts(self, hands: Iterable[Hand], work: Callable[[Hand], fanout.Work]) -> None:
        await asyncio.gather(*(fanout.on_host(self._session, hand.visit, work(hand)) for hand in hands))

    async def _load(self) -> None:
        """A job whose secrets or frozen files are missing costs only itself."""
        for job in self._jobs:
            try:
                if job.board.counts["waiting"] and not (job.error or needs_the_controller(job)):
                    await job.load(self._session)
            except FleetError as error:
                job.error = error

    async def _deal_and_store(self) -> bool:
        """Says whether the deal stands. If a host cannot be made ready, or GPUs are taken meanwhile, it does not."""
        self._deal(held := self._held_by_others())
        if unready := [hand for hand in self.hands if not all(here.prepared for here in hand.dealt)]:
            await self._on_hosts(unready, lambda hand: hand.prepare)
            return False
        busy = [hand for hand in self.hands if hand.dealt]
        await self._on_hosts(busy, lambda hand: hand.open_attempts)
        self._save()
        # Of this process and a `run` that take the last GPUs at one moment, at least one sees the other.
        if all(hand.visit.state == "up" for hand in busy) and len(self._held_by_others()) <= len(held):
            return True
        for hand in busy:
            hand.take_attempts_back(hand.jobs)
        self._save()
        return False

    def _sending(self, hand: Hand) -> fanout.Work:
        async def send(_: Visit, agent: AgentClient) -> None:
            owners = [job.entry.owner for job in self._jobs]
            await hand.send(agent, owners, lambda here: self.has_request(here.job))

        return send

    def _save(self) -> None:
        for job in () if self._session.dry_run else self._jobs:
            in_shares = any(shares.is_in_a_share(attempt) for _, attempt in job.board.open.values())
            if (changes := job.board.take_changes()) or job.entry_changed or job.entry.handed_off != in_shares:
                job.entry.handed_off, job.entry.waiting_for, job.entry_changed = in_shares, [], False
                self._store.save(job.entry, changes)

    def _held_by_others(self) -> set[Card]:
        """The GPUs that count against `max_gpus`, and that no runner will count: those of other jobs and hosts."""
        inventory, owners = self._session.inventory, {job.entry.owner for job in self._jobs}
        if inventory.queue.max_gpus is None:
            return set()
        counted = {hand.visit.host.name: hand.visit.snapshot for hand in self.hands if hand.visit.snapshot}
        ended = {task.key for snapshot in counted.values() for task in snapshot.tasks if not task.holds_gpus}
        attempts = [a for owner, a in self._store.open_attempts() if owner not in owners and a.key not in ended]
        attempts += [a for job in self._jobs for _, a in job.board.open.values() if a.host not in counted]
        attempts = [attempt for attempt in attempts if not attempt.given_up]
        held = {(attempt.host, index) for attempt in attempts for index in attempt.gpus}
        of_shells = (notice.held for notice in Notices(inventory.path, self._session.clock).of_others())
        return held.union(shares.reserved_cards(attempts, inventory.queue.max_gpus), *of_shells)

    def _deal(self, held_by_others: set[Card]) -> None:
        max_gpus = self._session.inventory.queue.max_gpus
        jobs = [job for job in self._jobs if not (job.error or needs_the_controller(job) or self.has_request(job))]
        self.seats = {hand.visit.host.name: seat for hand in self.hands if (seat := self._seat(hand.visit))}
        self.capacities = {
            job: {name: found for name, here in job.hosts.items() if (found := self._capacity(here))} for job in jobs
        }
        piles = [Pile(job.board.counts["waiting"], self.capacities[job]) for job in jobs]
        dealt = deal(piles, self.seats, None if max_gpus is None else max_gpus - len(held_by_others))
        hands = {hand.visit.host.name: hand for hand in self.hands}
        for name, hand in hands.items():
            hand.dealt, hand.max_gpus = {}, dealt.parts.get(name)
        for job, names in zip(jobs, dealt.hosts, strict=True):
            waiting = (task for task in job.board.listed() if task.state == "waiting")
            for name, task in zip(names, waiting, strict=False):
                hands[name].dealt.setdefault(job.hosts[name], []).append(task)

    def _seat(self, visit: Visit) -> Seat | None:
        if not (snapshot := visit.snapshot):
            return None
        owners = {job.entry.owner for job in self._jobs}
        held = {index for task in snapshot.tasks if task.holds_gpus and task.owner in owners for index in task.gpus}
        room = min(MAX_SHARE, MAX_OCCUPANTS - MAX_SHARE - len(snapshot.tasks))
        return Seat(len(held), len(held) / max(1, len(snapshot.gpus or ())), room)

    def _capacity(self, here: JobOnHost) -> Capacity | None:
        snapshot = here.visit.snapshot
        if not (snapshot and here.job.board.counts["waiting"] and here.wanted()):
            return None
        if here.files_in_use or here.refusals or snapshot.release_hold:
            return None
        return capacity_of(here.job.definition, here.host, snapshot, self._session.inventory.vram_by_pool(here.host))
