"""Asking a provider to end a rental, and waiting until its listing shows that it has."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator, Callable

from msgspec.structs import replace

from fleetctl import shell
from fleetctl.errors import FleetError
from fleetctl.inventory.template import fill_command
from fleetctl.model import Host
from fleetctl.plan.release import shows_released
from fleetctl.providers import client
from fleetctl.providers.account import Account
from fleetctl.providers.instance import Answer
from fleetctl.releasing.listings import Listings
from fleetctl.remote.client import AgentClient
from fleetctl.session import fanout
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.store.releases import Pending, PendingReleases
from fleetctl.text import excerpt

COMMAND_TIMEOUT_S = 300.0
CONFIRM_PAUSES = (0, 1, 2, 3, 5, 8, 10, 15, 15)
"""Between listings, in request intervals. They add up to about a minute."""


class Caller:
    def __init__(self, session: Session, listings: Listings) -> None:
        self.pending = PendingReleases(session.inventory.path)
        self._session = session
        self._listings = listings
        self._turns = collections.defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._next_call_at: dict[str, float] = {}

    @contextlib.asynccontextmanager
    async def turn(self, account: Account, action: str) -> AsyncIterator[None]:
        """An account takes one call at a time. The host's last check belongs inside, so that no wait follows it."""
        clock, name = self._session.clock, account.fingerprint
        async with self._turns[name]:
            await asyncio.sleep(max(0, self._next_call_at.get(name, 0) - clock.monotonic()))
            try:
                yield
            finally:
                self._next_call_at[name] = clock.monotonic() + (0 if action == "command" else account.pause_s(action))

    async def call(self, account: Account, host: Host, pending: Pending, in_time: Callable[[], bool]) -> Answer:
        if pending.action == "command":
            answer = (
                await self._run_command(account, host)
                if in_time()
                else Answer("refused", "the host was checked too long ago")
            )
        else:
            answer = await account.release(pending.rental.id, pending.action, in_time)
        if answer.outcome == "accepted":
            with contextlib.suppress(FleetError):
                self.pending.put(replace(pending, accepted=True))
        return answer

    async def _run_command(self, account: Account, host: Host) -> Answer:
        """A command that fails may have got half way, so its outcome is unclear."""
        assert host.idle and host.idle.command and host.rental
        facts = {"host": host.name, "provider": host.rental.provider, "id": host.rental.id}
        command, folder = fill_command(host.idle.command, facts), self._session.inventory.path.parent
        try:
            outcome = await shell.run("sh", "-c", command, timeout_s=COMMAND_TIMEOUT_S, cwd=folder)
        except FleetError as error:
            return Answer("unclear", f"the policy's command failed: {error.message}")
        if outcome.status:
            said = excerpt(account.redact(outcome.stderr.decode(errors="replace").strip().rpartition("\n")[2]))
            return Answer(
                "unclear", f"the policy's command exited with status {outcome.status}" + (said and f": {said}")
            )
        return Answer("accepted", "")

    async def confirm(self, account: Account, pending: Pending, host: Host | None, patient: bool) -> str | None:
        """What the listing shows has become of the rental, or None if it does not show it released.

        Unless it is `patient`, it lists again only to be sure of an absence. `host` is None if no listing has
        given its address.
        """
        misses, accepted = 0, pending.accepted and pending.action != "command"
        for pause in CONFIRM_PAUSES:
            await asyncio.sleep((pause + 1) * client.REQUEST_INTERVAL_S)
            try:
                instance = await self._listings.instance(account, pending.rental)
            except FleetError:
                return None
            misses = 0 if instance or account.fingerprint != pending.account else misses + 1
            state = instance.state if instance else None
            if shows_released(pending.action, state, accepted, misses):
                # A listing may wrongly lack a rental.
                if not (state is None and host and await self._answers(host)):
                    return "stopped" if state in ("stopped", "exited") else "destroyed"
                if not patient:
                    break
            if not (patient or misses):
                break
        return None

    async def _answers(self, host: Host) -> bool:
        answered = False

        async def ping(_: Visit, agent: AgentClient) -> None:
            nonlocal answered
            await agent.ping()
            answered = True

        await fanout.on_host(self._session, Visit(host), ping)
        return answered
