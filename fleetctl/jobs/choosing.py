"""What the scheduler's jobs ask for, and what each of them gets on a host when its turn has come."""

from collections.abc import Container, Mapping, Sequence

from fleetctl.jobs import shares
from fleetctl.jobs.active import ActiveJob, JobOnHost
from fleetctl.jobs.host_loop import Choices
from fleetctl.jobs.notices import Notice, Waiting
from fleetctl.jobs.turns import Offers, Turns
from fleetctl.model import Snapshot
from fleetctl.plan.assign import Card
from fleetctl.session.session import Session
from fleetctl.store.jobs import JobStore


class Chooser:
    def __init__(self, session: Session, store: JobStore, jobs: Sequence[ActiveJob]) -> None:
        """`jobs` is the scheduler's own list, which changes as jobs come and go."""
        self._session = session
        self._jobs = jobs
        self.turns = Turns(session, store)

    def choose(self, jobs: Sequence[JobOnHost], snapshot: Snapshot) -> Choices:
        now = self._session.clock.monotonic()
        wanting = [here for here in jobs if here.wanted() and here.rests_until <= now]
        if not wanting:
            return {}
        offers = {here.job.entry.owner: _offers(here.job) for here in wanting}
        assignments = self.turns.assign(self._notice(self._held()), self._owners(), offers, jobs[0].host, snapshot)
        choices = {}
        for here in wanting:
            if assignment := assignments.get(here.job.entry.owner):
                here.offer(assignment.found)
                choices[here] = assignment.chosen
        return {here: chosen for here, chosen in choices.items() if chosen}

    def is_within_max_gpus(self, starts: Mapping[str, JobOnHost]) -> bool:
        """Ask this once the attempts with these keys have been stored."""
        attempts = (here.job.board.open[key][1] for key, here in starts.items())
        cards = {(attempt.host, index) for attempt in attempts for index in attempt.gpus}
        return self.turns.may_add(cards, Notice(held=self._held(without=starts)), self._owners())

    def show(self, can_start: bool) -> None:
        """Tell the other processes what we wait for. They find our tasks in the job store."""
        self.turns.notices.show(self._notice() if can_start else Notice(spared=self._spared()))

    def _owners(self) -> set[str]:
        return {job.entry.owner for job in self._jobs}

    def _notice(self, held: frozenset[Card] = frozenset()) -> Notice:
        now = self._session.clock.monotonic()
        return Notice(tuple(filter(None, (_waiting(job, self.turns, now) for job in self._jobs))), held, self._spared())

    def _spared(self) -> frozenset[Card]:
        now = self._session.clock.time()
        return frozenset((host, index) for job in self._jobs for host, index, end in job.entry.spared if end > now)

    def _held(self, without: Container[str] = ()) -> frozenset[Card]:
        max_gpus = self._session.inventory.queue.max_gpus
        boards = (job.board for job in self._jobs if max_gpus)
        attempts = [
            a for board in boards for key, (_, a) in board.open.items() if key not in without and not a.given_up
        ]
        cards = frozenset((attempt.host, index) for attempt in attempts for index in attempt.gpus)
        return cards | shares.reserved_cards(attempts, max_gpus or 0)


def _offers(job: ActiveJob) -> Offers:
    rivals = () if job.board.then_is_due else job.hosts.values()
    return {here.host.name: here.offers for here in rivals if here.offers and not here.is_held_up}


def _waiting(job: ActiveJob, turns: Turns, now: float) -> Waiting | None:
    if job.error or not (job.board.counts["waiting"] or job.board.then_is_due):
        return None
    wanted, unable, in_the_way = None, set(), set()
    for name, here in job.hosts.items():
        is_down = here.visit.tried and here.visit.snapshot is None and here.visit.state != "busy"
        if is_down or here.rests_until > now or not (wanted_here := here.wanted()):
            unable.add(name)
            continue
        wanted = wanted_here
        if here.files_in_use:
            unable.add(name)
            in_the_way.add((name, here.files_used_by or ""))
    if wanted is None:
        return None
    entry, (definition, tasks) = job.entry, wanted
    return Waiting(
        owner=entry.owner,
        label=job.label,
        rank=entry.rank,
        needs=definition.needs,
        tasks=tasks,
        unable=frozenset(unable),
        files_used_by=frozenset(in_the_way),
        prospects=tuple(turns.best_prospects(entry.owner, unable, job.nodes)) if job.nodes else (),
    )
