"""A shell's place in the queue: it waits for GPUs on any of its hosts, and then holds them."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable

from msgspec import Struct
from msgspec.structs import replace

from fleetctl.agent.messages import ReserveShell
from fleetctl.errors import FleetError
from fleetctl.inventory.job import Job
from fleetctl.jobs.host_loop import POLL_S
from fleetctl.jobs.notices import Notice, Waiting
from fleetctl.jobs.turns import Turns
from fleetctl.model import Host, Snapshot
from fleetctl.plan.placement import describe_obstacles, placements_if_empty
from fleetctl.remote.client import AgentClient, HostLock
from fleetctl.remote.launch_spec import assigned_gpus, device_variables
from fleetctl.session import fanout
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.text import some

_TICK_S = 0.25
_RETRY_S = 15.0
_STRAGGLER_S = 3.0
"""How long the reasons for waiting are kept back while some hosts have not answered."""
_MOST_REASONS = 12


class Seat(Struct, frozen=True):
    """The GPUs that a shell has got."""

    host: Host
    gpus: tuple[int, ...]
    variables: dict[str, str]
    launch: str
    holder_pid: int = 0
    """The process on the host that holds them."""


class ShellTurn:
    def __init__(self, session: Session, turns: Turns, job: Job) -> None:
        self._session, self._turns, self._job = session, turns, job
        self._launch, self._label = os.urandom(8).hex(), f"shell-{os.getpid()}"
        self._rank = -job.priority, session.clock.time()
        self._reasons: dict[str, list[str]] = {}
        self._unfit: set[str] = set()
        """The hosts on which waiting would be of no use."""
        self._taking: Seat | None = None
        self._seat: Seat | None = None
        self._changed = asyncio.Event()

    def reasons(self) -> list[str]:
        """Why each host has no GPUs for the shell."""
        lines = [
            f"{visit.host.name}: {reason}"
            for visit in sorted(self._session.visits, key=self._is_hopeless)
            for reason in ([visit.reason] if visit.reason else self._reasons.get(visit.host.name, ()))
        ]
        more = len(lines) - _MOST_REASONS
        return [*lines[:_MOST_REASONS], f"and {more} more"] if more > 1 else lines

    async def preview(self) -> Seat | None:
        """What the shell would get now. It takes nothing, and no place in the queue."""

        async def look(visit: Visit, agent: AgentClient) -> None:
            self._choose(visit, await agent.observe())

        await fanout.on_each_host(self._session, look)
        await self._count_other_hosts()
        self._give_up_if_hopeless()
        # Only now is it known which tasks count against `max_gpus`.
        seats = [self._choose(visit, visit.snapshot) for visit in self._session.visits if visit.snapshot]
        return next(filter(None, seats), None)

    @contextlib.asynccontextmanager
    async def seat(self, on_wait: Callable[[list[str]], None]) -> AsyncIterator[Seat]:
        """Wait for GPUs. They are held until the block ends, and then for as long as the shell lives."""
        self._show()
        loops = {visit.host.name: asyncio.create_task(self._serve(visit)) for visit in self._session.visits}
        counting = asyncio.create_task(self._keep_counting())
        tasks = [*loops.values(), counting, asyncio.create_task(self._keep_showing())]
        try:
            seat = await self._wait(on_wait)
            for task in (counting, *(loop for name, loop in loops.items() if name != seat.host.name)):
                task.cancel()
            self._session.controller.connections.begin_pass((), forget=True)
            yield seat
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _wait(self, on_wait: Callable[[list[str]], None]) -> Seat:
        clock, visits = self._session.clock, self._session.visits
        tell_at = clock.monotonic() + _STRAGGLER_S
        while self._seat is None:
            self._give_up_if_hopeless()
            answered = all(visit.reason or visit.host.name in self._reasons for visit in visits)
            if not self._taking and (answered or clock.monotonic() >= tell_at):
                on_wait(self.reasons())
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TICK_S):
                    await self._changed.wait()
        return self._seat

    def _is_hopeless(self, visit: Visit) -> bool:
        """A host that has answered once is waited for when it falls silent."""
        never_answered = visit.state == "unreachable" and not visit.was_up
        return visit.state in ("skipped", "error") or never_answered or visit.host.name in self._unfit

    def _give_up_if_hopeless(self) -> None:
        visits = self._session.visits
        if all(map(self._is_hopeless, visits)):
            if len(visits) == 1 and visits[0].problems and not self._unfit:
                problem = visits[0].problems[-1]
                raise FleetError(problem.code, f"{visits[0].host.name}: {problem.message}", problem.fix)
            fix = "ask for less, or name other hosts; `fleetctl gpus` shows what they have"
            raise FleetError("no_place", f"no host can give the shell its GPUs: {some(self.reasons(), 6)}", fix)

    # The queue.

    def _waiting_notice(self) -> Notice:
        visits = {visit.host.name: visit for visit in self._session.visits}
        unable = frozenset(name for name, visit in visits.items() if visit.reason or name in self._unfit)
        needs = replace(self._job.needs, hosts=tuple(visits))
        return Notice(
            (Waiting(owner=self._launch, label=self._label, rank=self._rank, needs=needs, tasks=1, unable=unable),)
        )

    def _notice(self) -> Notice:
        seat = self._taking
        return Notice(held=frozenset((seat.host.name, i) for i in seat.gpus)) if seat else self._waiting_notice()

    def _show(self) -> None:
        self._turns.notices.show(self._notice())

    async def _keep_showing(self) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            self._show()

    async def _count_other_hosts(self) -> None:
        own = {visit.host.name: visit for visit in self._session.visits}
        hosts = self._session.listing.hosts
        await self._turns.held_by_others.count_hosts([own.get(host.name) or Visit(host) for host in hosts])

    async def _keep_counting(self) -> None:
        """Tasks that count against `max_gpus` may have ended on hosts that the shell does not wait for."""
        while self._session.inventory.queue.max_gpus:
            await asyncio.sleep(POLL_S)
            await self._count_other_hosts()

    # One host.

    def _choose(self, visit: Visit, snapshot: Snapshot) -> Seat | None:
        host, ever = visit.host, placements_if_empty(self._job, visit.host, snapshot)
        if not ever.free:
            self._unfit.add(host.name)
            self._reasons[host.name] = describe_obstacles(ever.obstacles)
            return None
        self._unfit.discard(host.name)
        found = self._turns.assign(self._waiting_notice(), {self._launch}, {}, host, snapshot).get(self._launch)
        if not (found and found.chosen):
            reasons = describe_obstacles(found.found.obstacles) if found else []
            self._reasons[host.name] = reasons or ["earlier jobs come first"]
            return None
        gpus = found.chosen[0].gpus
        return Seat(host, gpus, device_variables(gpus, snapshot, pin=True), self._launch)

    async def _serve(self, visit: Visit) -> None:
        # A login that was refused is not tried again, because that gets an address banned.
        while visit.state not in ("skipped", "error"):
            visit.state = "listed" if visit.state != "up" else "up"
            await fanout.on_host(self._session, visit, self._try_host)
            self._changed.set()
            await asyncio.sleep(_RETRY_S if visit.state == "unreachable" else POLL_S)

    async def _try_host(self, visit: Visit, agent: AgentClient) -> None:
        if not self._choose(visit, await agent.observe()) or self._taking:
            return
        async with agent.lock() as lock:
            seat = None if self._taking else self._choose(visit, lock.snapshot)
            if not (seat and await self._take(seat, lock)):
                return
        # The host hangs the shell up when this agent ends, so its channel is kept until this is cancelled.
        await asyncio.Event().wait()

    async def _take(self, seat: Seat, lock: HostLock) -> bool:
        self._taking = seat
        try:
            self._show()
            if self._turns.may_add(set(self._notice().held), Notice(), {self._launch}):
                self._seat = replace(seat, holder_pid=await lock.reserve_shell(self._request(seat, lock.snapshot)))
                self._changed.set()
        finally:
            self._taking = self._seat
            self._show()
        return self._seat is not None

    def _request(self, seat: Seat, snapshot: Snapshot) -> ReserveShell:
        """Without `vram` it is promised all the memory, since a shell that is idle now may need it at any time."""
        gpus, totals = assigned_gpus(seat.gpus, snapshot), {gpu.index: gpu.total_mib for gpu in snapshot.gpus or ()}
        for gpu in () if self._job.vram_mib else gpus:
            gpu["vram_mib"] = totals[gpu["index"]] or 0
        return {"launch": self._launch, "title": self._label, "vram_mib": self._job.vram_mib, "gpus": gpus}
