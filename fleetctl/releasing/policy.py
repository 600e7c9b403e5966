"""The part of `rebalance` that carries out idle policies, and settles earlier calls to release."""

import asyncio

from fleetctl.errors import FleetError
from fleetctl.model import Host
from fleetctl.plan import release
from fleetctl.plan.release import Look
from fleetctl.pools.catalog import Catalog
from fleetctl.releasing import self_stop
from fleetctl.releasing.hold import has_outlived
from fleetctl.releasing.steps import Order, Releaser, add_step, mark_released
from fleetctl.remote.client import AgentClient
from fleetctl.report import Problem
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.store.releases import Pending
from fleetctl.telemetry.idle import host_is_idle
from fleetctl.text import duration, some

_LONGEST_GAP_S = 600


class IdlePolicies:
    def __init__(self, session: Session, catalog: Catalog) -> None:
        self._session = session
        self._releaser = Releaser(session, catalog)
        self._looks: dict[Visit, Look] = {}

    async def look(self, visit: Visit, agent: AgentClient) -> None:
        """This follows the host's own part of the pass, so that it sees what that has started."""
        if not self._session.selection.whole(visit.host):
            return
        if not self._doubt():
            await self_stop.maintain(self._session, visit, agent)
        if visit.host.idle:
            count = not self._session.dry_run
            async with agent.lock(count) as lock:
                self._looks[visit] = await self._releaser.looker.look(visit, agent, lock, count)

    async def act(self) -> None:
        session = self._session
        if not session.dry_run:
            await self._settle_earlier_calls()
        await asyncio.gather(*(self._act_on(visit, look) for visit, look in self._looks.items() if visit.snapshot))
        gaps = {v.host.name: look.usage.gap_s or 0 for v, look in self._looks.items() if not look.uses}
        if late := [name for name, gap_s in gaps.items() if gap_s > _LONGEST_GAP_S]:
            session.notes.append(
                f"The last look at {some(late, 3)} was {duration(max(gaps.values()))} ago. An idle policy counts only "
                f"looks at most {duration(_LONGEST_GAP_S)} apart, so run `rebalance` more often."
            )

    def _doubt(self) -> str | None:
        if self._session.listing.problems:
            return "a listing has failed"
        return "the inventory cannot be read" if self._session.controller.bad_edit else None

    async def _act_on(self, visit: Visit, look: Look) -> None:
        host = visit.host
        assert host.idle
        verdict = release.policy_verdict(host, look, self._doubt())
        if verdict.action == "release":
            await self._releaser.release(visit, Order(host.idle.action, verdict.reason, by_policy=True))
        elif not look.uses or not any(one.present for one in (*look.snapshot.workers, *look.snapshot.tasks)):
            add_step(visit, verdict.reason, None if self._session.dry_run else True, "hold")
        goes_on = release.why_bill_goes_on(host, look, host_is_idle(look.snapshot))
        if notice := {"notify": verdict.reason, "wait": goes_on}.get(verdict.action):
            cost = f"; it costs ${host.usd_per_hour:.2f} an hour" if host.usd_per_hour else ""
            visit.idle_notice = f"{host.name}: {notice}{cost}"

    async def _settle_earlier_calls(self) -> None:
        try:
            await asyncio.gather(*map(self._settle, self._releaser.caller.pending.all()))
        except FleetError as error:
            self._session.problems.append(error.problem())

    async def _settle(self, pending: Pending) -> None:
        session, caller = self._session, self._releaser.caller
        account = await self._releaser.listings.account(pending.rental.provider, pending.url)
        visit = next((visit for visit in session.visits if visit.host.rental == pending.rental), None)
        outcome = await caller.confirm(account, pending, visit.host if visit else None, patient=False)
        expired = has_outlived(pending.at, session.clock.time())
        if not (outcome or expired) or not caller.pending.remove(pending.rental):
            return
        if visit is None:
            session.visits.append(visit := Visit(Host(name=pending.host, rental=pending.rental, skipped="not listed")))
        if outcome:
            mark_released(visit, outcome, "asked for earlier")
        else:
            message = "it was to be released an hour ago, and no listing has shown that; it may still be billed"
            add_step(visit, message, False)
            visit.add_problem(Problem("release_unconfirmed", message, fix="look at it on the provider's site"))
