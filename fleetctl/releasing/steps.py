"""The steps that release one rental, for the `release` command and the idle policy alike.

They are: take the hold, check the host, fetch its outputs, check the listing and the host again, call the provider,
and confirm. Any doubt ends them with an error, and the rental stays.
"""

import contextlib
import functools
import os
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from fleetctl.errors import FleetError
from fleetctl.inventory.rentals import TERMS
from fleetctl.model import Route
from fleetctl.plan import release
from fleetctl.plan.pools import Move
from fleetctl.plan.reasons import SimpleReason
from fleetctl.plan.release import Look
from fleetctl.pools.apply import apply_stops, report_moves
from fleetctl.pools.catalog import Catalog
from fleetctl.providers.account import Account
from fleetctl.providers.instance import Answer
from fleetctl.releasing import collect, hold, job_outputs
from fleetctl.releasing.calling import Caller
from fleetctl.releasing.listings import Fresh, Listings
from fleetctl.releasing.looking import Looker
from fleetctl.remote.client import AgentClient
from fleetctl.report import Problem, Step
from fleetctl.session import fanout
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.store.releases import Pending
from fleetctl.text import count

_LISTING_FRESH_S = 120.0
_CHECK_FRESH_S = 60.0


class Order(Struct, frozen=True):
    action: str
    """`stop`, `destroy`, or `command` for that of the host's policy."""
    reason: str
    force: bool = False
    by_policy: bool = False


class Stays(FleetError):
    """The rental is not released, and the host is as well as it was."""


class Releaser:
    """What the releases of one pass share."""

    def __init__(self, session: Session, catalog: Catalog) -> None:
        self.session = session
        self.looker = Looker(session, catalog)
        self.listings = Listings(session)
        self.caller = Caller(session, self.listings)
        self._inventory_at_first = self._read_inventory()

    def _read_inventory(self) -> bytes | None:
        path = self.session.inventory.path
        try:
            return path.read_bytes() if path.is_file() else None
        except OSError:
            return None

    def inventory_was_edited(self) -> bool:
        return self._read_inventory() != self._inventory_at_first

    async def release(self, visit: Visit, order: Order) -> None:
        await _Release(self, visit, order).run()


def add_step(visit: Visit, reason: str, ok: bool | None, action: str = "release") -> None:
    visit.steps.append(Step(action=action, pool=None, worker=None, gpus=(), reason=reason, ok=ok))


def mark_released(visit: Visit, outcome: str, reason: str) -> None:
    """What was wrong with the host no longer matters."""
    visit.state, visit.reason, visit.snapshot = "skipped", f"it was {outcome}", None
    visit.problems, visit.shortfalls = [], []
    add_step(visit, f"{outcome}: {reason}", True)


class _Release:
    def __init__(self, shared: Releaser, visit: Visit, order: Order) -> None:
        assert visit.host.rental
        self._shared = shared
        self._session = shared.session
        self._visit = visit
        self._host = visit.host
        self._rental = visit.host.rental
        self._order = order
        self._paths = (self._host.idle and self._host.idle.collect) or ()
        self._token = os.urandom(8).hex()
        self._earlier: Pending | None = None
        """An earlier call that is not settled. It may yet take effect, so its hold is never shortened."""
        self._reached = False
        self._refused = False
        self._called: tuple[Account, Pending, Answer] | None = None
        self._may_have_called = False

    async def run(self) -> None:
        visit = self._visit
        try:
            earlier = self._shared.caller.pending.get(self._rental)
            if earlier and not hold.has_outlived(earlier.at, self._session.clock.time()):
                self._earlier, self._token = earlier, earlier.token
            if visit.state in ("listed", "up"):
                await fanout.on_host(self._session, visit, self._on_host)
            if not self._reached:
                await self._without_host()
        except FleetError as error:
            self._stays(error)
        finally:
            if self._reached and not (self._may_have_called or self._earlier or self._session.dry_run):
                await hold.change(self._session, self._host, self._token, 0)
        if self._called:
            await self._confirm(*self._called)
        elif visit.state in ("unreachable", "error", "busy") and not self._refused and not self._session.dry_run:
            add_step(visit, visit.reason or "it cannot be read", False)

    def _stays(self, error: FleetError) -> None:
        """A policy tries again in every pass, so its refusals are holds, and not events. Its problems are told once."""
        self._refused, is_normal = True, self._order.by_policy and error.code in ("in_use", "releasing")
        if self._order.by_policy:
            add_step(self._visit, f"not released: {error.message}", is_normal, "hold")
        else:
            add_step(self._visit, error.message, False)
        if not is_normal:
            self._visit.add_problem(Problem(error.code, f"the rental stays: {error.message}", fix=error.fix))

    async def _on_host(self, visit: Visit, agent: AgentClient) -> None:
        try:
            await self._with_host(agent)
        except FleetError as error:
            if error.code == "unreachable" or not self._reached:
                raise
            self._stays(error)

    async def _with_host(self, agent: AgentClient) -> None:
        session, lasts_s = self._session, hold.HOLD_AFTER_CALL_S if self._earlier else hold.HOLD_S
        async with agent.lock(not session.dry_run) as lock:
            self._reached = True
            if lock.snapshot.release_hold not in (None, self._token):
                fix = "wait for it; if it was killed, its hold lapses within an hour"
                raise Stays("releasing", "another command is releasing it", fix)
            first = await self._shared.looker.look(self._visit, agent, lock, count=False)
            self._check_unused(first)
            if self._order.by_policy and release.policy_verdict(self._host, first, None).action != "release":
                raise Stays("in_use", "it has been used since the last look")
            owed = job_outputs.owed_by(session, self._host)
            if self._paths or owed:
                collect.check_elsewhere(self._host, first.usage.started)
            if not session.dry_run:
                await lock.set_release_hold(self._token, lasts_s)
        if session.dry_run:
            await self._preview(agent, first, owed)
            return
        async with contextlib.AsyncExitStack() as turn:
            # The wait for a turn can be long. The renewals end before the last check, which lengthens the hold.
            async with hold.renewed(session, self._host, self._token, lasts_s):
                # Nothing is stopped or fetched for a machine that turns out to be another one.
                if self._order.force or self._paths or owed:
                    await self._check_listing(agent, first)
                if self._order.force:
                    await self._stop_workers(agent)
                collected = [await self._collect(agent, index) for index in range(len(self._paths))]
                for outputs in owed:
                    add_step(self._visit, await outputs.fetch(agent, self._visit.notes.append), True, "collect")
                is_fresh, account = self._deadline(_LISTING_FRESH_S), await self._check_listing(agent, first)
                await turn.enter_async_context(self._shared.caller.turn(account, self._order.action))
                if not self._order.force:
                    await self._shared.looker.refresh_backlogs(self._host)
                if not is_fresh():
                    account = await self._check_listing(agent, first)
            in_time = await self._last_check(agent, first)
            # This comes last, or a program could write its final file and end between the two checks.
            await collect.check_unchanged(agent, collected)
            for outputs in owed:
                await outputs.check_unchanged(agent)
                outputs.record_rescue()
            if self._order.by_policy and self._shared.inventory_was_edited():
                raise Stays("in_use", "the inventory has been edited since this pass began")
            await self._call(account, in_time)

    def _deadline(self, seconds: float) -> Callable[[], bool]:
        """Both clocks are asked, because the monotonic one stands still while a laptop sleeps."""
        clock = self._session.clock
        wall, steady = clock.time(), clock.monotonic()
        return lambda: abs(clock.time() - wall) < seconds and clock.monotonic() - steady < seconds

    def _check_unused(self, look: Look) -> None:
        why = None if self._order.force else release.why_in_use(look)
        if self._order.by_policy:
            why = why or release.why_policy_spares(self._host, look)
        if why:
            raise Stays("in_use", why, "wait until it is idle, or add --force")

    async def _last_check(self, agent: AgentClient, first: Look) -> Callable[[], bool]:
        """Check the hold and the host again, and lengthen the hold. Returns whether the check is still recent."""
        in_time = self._deadline(_CHECK_FRESH_S)
        self._shared.looker.forget_jobs()
        async with agent.lock() as lock:
            look = await self._shared.looker.look(self._visit, agent, lock, count=False)
            if lock.snapshot.release_hold != self._token or look.usage.started != first.usage.started:
                raise Stays("hold_lapsed", "the hold on it has lapsed, or it has restarted", "try again")
            self._check_unused(look)
            await lock.set_release_hold(self._token, hold.HOLD_AFTER_CALL_S)
        return in_time

    async def _fresh(self) -> Fresh:
        fresh, rental = await self._shared.listings.fresh(self._host), self._rental
        if fresh.instance is None or fresh.host is None:
            fix = "check that the API key is that of the account which rents it"
            raise Stays("not_listed", f"{TERMS[rental.provider].title} does not list {rental.instance} now", fix)
        if self._order.by_policy and (fresh.host.kept or fresh.host.idle != self._host.idle):
            raise Stays("in_use", "`keep` or another policy now protects it")
        return fresh

    async def _check_listing(self, agent: AgentClient, look: Look) -> Account:
        fresh = await self._fresh()
        assert fresh.instance
        address, port, _ = await self._session.controller.connections.whereabouts(self._host, agent.route)
        used = [Route(address, port)] if address else []
        if why := release.why_not_same(self._rental, fresh.instance.routes, used, look.usage.instance):
            raise Stays("wrong_instance", why, "compare `fleetctl hosts` with the provider's site")
        return fresh.account

    def _stops(self) -> list[Move]:
        """They keep their records, so that the next `rebalance` replaces them if the rental stays after all."""
        workers = self._visit.snapshot.workers if self._visit.snapshot else ()
        holds = (Move.hold(worker, SimpleReason.RELEASING) for worker in workers if worker.holds_gpus)
        return [replace(move, action="stop", intent="vacate") for move in holds]

    async def _stop_workers(self, agent: AgentClient) -> None:
        async with agent.lock() as lock:
            await apply_stops(self._session, self._visit, lock, self._stops())

    async def _collect(self, agent: AgentClient, index: int) -> collect.Collected:
        done = await collect.fetch(agent, self._host, self._paths[index], self._visit.notes.append)
        add_step(
            self._visit, f"{count(done.files, 'file')} of {done.remote}, checked in {done.folder}", True, "collect"
        )
        return done

    async def _preview(self, agent: AgentClient, look: Look, owed: list[job_outputs.OwedOutputs]) -> None:
        await self._check_listing(agent, look)
        report_moves(self._session, self._visit, self._stops() if self._order.force else [])
        for path in self._paths:
            await collect.check_fetchable(agent, path)
            add_step(self._visit, f"{path.remote} into {collect.folder_of(self._host, path)}", None, "collect")
        for outputs in owed:
            add_step(self._visit, outputs.describe(), None, "collect")
        add_step(self._visit, f"{self._order.action}: {self._order.reason}", None)

    async def _without_host(self) -> None:
        """The rental is not running, or cannot be read. Only a person's --force releases it."""
        visit, order, fresh = self._visit, self._order, await self._fresh()
        assert fresh.instance
        if release.shows_released(order.action, fresh.instance.state, False, 0):
            if self._earlier and not self._session.dry_run and self._shared.caller.pending.remove(self._rental):
                mark_released(visit, "destroyed" if fresh.instance.state == "gone" else "stopped", "asked for earlier")
                return
            visit.state, visit.reason, visit.problems = "skipped", fresh.instance.unusable, []
            add_step(visit, f"it is released already: {fresh.instance.unusable}", True, "hold")
            return
        why = f"it cannot be read ({visit.reason})"
        if self._paths:
            raise Stays(
                "collect",
                f"its outputs cannot be fetched, since {why}",
                "start it, or take `collect` out if you have them already",
            )
        for outputs in job_outputs.owed_by(self._session, self._host):
            if outputs.would_be_lost:
                fix = f"start it; or cancel the job, and drop it with `fleetctl jobs --forget {outputs.job.label}`"
                raise Stays("collect", f"{outputs.describe()} cannot be fetched, since {why}", fix)
        if not order.force:
            raise Stays("unreadable", why, "add --force if you are sure that nothing on it is needed")
        # No machine has vouched for a written id, so the listing must, unless the instance has no address at all.
        if self._host.source == "inventory" and fresh.instance.state not in ("stopped", "exited"):
            used = [Route(visit.endpoint[0], visit.endpoint[1])] if visit.endpoint[0] else []
            if differs := release.why_not_same(self._rental, fresh.instance.routes, used, None):
                raise Stays("wrong_instance", differs, "correct the host's `rental`")
        if self._session.dry_run:
            add_step(visit, f"{order.action}: {order.reason}", None)
            return
        async with self._shared.caller.turn(fresh.account, order.action):
            await self._call(fresh.account, lambda: True)

    async def _call(self, account: Account, in_time: Callable[[], bool]) -> None:
        caller, now = self._shared.caller, self._session.clock.time()
        describe = functools.partial(Pending, host=self._host.name, rental=self._rental, token=self._token, at=now)
        pending = describe(action=self._order.action, account=account.fingerprint, url=account.base_url)
        caller.pending.put(pending)
        self._may_have_called = True
        answer = await caller.call(account, self._host, pending, in_time)
        self._may_have_called = answer.outcome != "refused"
        if answer.outcome == "refused":
            if self._earlier:
                caller.pending.put(self._earlier)
            else:
                caller.pending.remove(self._rental)
            raise Stays("release_refused", answer.detail, answer.fix or "try again, or use the provider's site")
        self._called = account, replace(pending, accepted=answer.outcome == "accepted"), answer

    async def _confirm(self, account: Account, pending: Pending, answer: Answer) -> None:
        visit, caller = self._visit, self._shared.caller
        if outcome := await caller.confirm(account, pending, self._host, patient=True):
            caller.pending.remove(self._rental)
            mark_released(visit, outcome, self._order.reason)
            return
        why = answer.detail or "the request was accepted"
        add_step(visit, f"not confirmed: {why}", None)
        fix = "the next `rebalance` looks again; until then, or for an hour, nothing starts there"
        visit.add_problem(Problem("release_unconfirmed", f"the listing does not show it released yet: {why}", fix=fix))
