"""One pass over the fleet: list the hosts, visit them all at once, and let each fail by itself."""

import asyncio
import functools
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fleetctl import inventory as inventories
from fleetctl.errors import FleetError
from fleetctl.fleet import manifest
from fleetctl.fleet.adoption import describe
from fleetctl.fleet.selection import Selection
from fleetctl.inventory.program import Program
from fleetctl.inventory.schema import Inventory
from fleetctl.model import Host, Snapshot
from fleetctl.plan.pools import Goal
from fleetctl.report import Problem, Step
from fleetctl.secrets import Secrets
from fleetctl.sources import Addresses, Listing, list_hosts
from fleetctl.transport.channel import Channel
from fleetctl.transport.connections import Connections

OnProgress = Callable[[int, int], None]


class Engine:
    """What lasts from pass to pass."""

    def __init__(self, inventory: Inventory, on_progress: OnProgress | None) -> None:
        self.inventory = inventory
        self.on_progress = on_progress
        self.connections = Connections()
        self.listing_ttl_s = 0.0
        """A watch sets this, so as not to ask a provider at every refresh."""
        self.addresses: Addresses = {}
        self.bad_edit: Problem | None = None
        self._listing: tuple[float, Listing] | None = None

    def reload(self) -> None:
        """Read the inventory and ssh's config again. After a bad edit, the last good inventory stays in use."""
        self.connections.resolver.forget()
        try:
            self.inventory, self.bad_edit = inventories.load(self.inventory.path), None
        except FleetError as error:
            self.bad_edit = Problem(error.code, f"the last good inventory stays in use: {error.message}", fix=error.fix)

    async def _list(self, secrets: Secrets) -> Listing:
        if self._listing is None or time.monotonic() - self._listing[0] >= self.listing_ttl_s:
            listing = await list_hosts(self.inventory, secrets, self.addresses)
            self._listing = time.monotonic(), listing
        return self._listing[1]

    @asynccontextmanager
    async def begin(self, selection: Selection, dry_run: bool = False, workers: bool = True) -> AsyncIterator["Pass"]:
        """`workers` says whether selectors may name workers as well as hosts."""
        secrets = Secrets(self.inventory.secret_stores, self.inventory.path.parent)
        try:
            listing = await self._list(secrets)
            self.connections.begin_pass(listing.hosts, forget=not listing.problems)
            yield Pass(self, listing, secrets, selection, dry_run, workers)
        finally:
            secrets.close()


class Visit:
    """What became of one host in a pass."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.state = "skipped" if host.skipped else "listed"
        self.reason = host.skipped
        self.snapshot: Snapshot | None = None
        self.steps: list[Step] = []
        self.problems: list[Problem] = []
        self.prepared: dict[str, Problem | None] = {}
        self.whereabouts: tuple[str | None, int | None, str | None] = (None, None, None)

    def complain(self, problem: Problem) -> None:
        problem = replace(problem, host=self.host.name)
        if problem not in self.problems:
            self.problems.append(problem)

    def fail(self, error: FleetError) -> None:
        """What we last saw may be out of date by now, so it is not reported."""
        self.state = error.code if error.code in ("unreachable", "busy") else "error"
        self.reason, self.snapshot = error.message, None
        self.complain(error.problem())


def _bug(error: Exception) -> FleetError:
    """Even a bug costs only the host that met it. The text of an exception could quote a secret, so it is left out."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = f"fleetctl failed with {type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
    return FleetError("internal", message, "report this as a bug in fleetctl")


Work = Callable[[Visit, Channel], Awaitable[None]]


class Pass:
    def __init__(
        self, engine: Engine, listing: Listing, secrets: Secrets, selection: Selection, dry_run: bool, workers: bool
    ) -> None:
        self.engine = engine
        self.inventory = engine.inventory
        self.listing = listing
        self.listed_at = time.monotonic()
        self.secrets = secrets
        self.selection = selection
        self.dry_run = dry_run
        self.problems = [*filter(None, [engine.bad_edit]), *listing.problems]
        self.pools = {pool.name: pool for pool in self.inventory.pools}
        self.manifests: dict[str, list[manifest.Item]] = {}
        self.revisions: dict[str, str] = {}
        self.blocked: dict[str, Problem] = {}
        for pool in self.inventory.pools:
            self.read_files(pool)
        self.visits = [Visit(host) for host in selection.choose(listing.hosts, self.pools, workers)]
        self._accounts: dict[str, Host] = {}
        for visit in self.visits:
            if visit.host.name in listing.clashes and not visit.host.skipped:
                fix = "give each its own name or label; nothing is done on either until then"
                visit.fail(FleetError("duplicate_name", f"more than one host is called {visit.host.name}", fix))

    @functools.cached_property
    def _private(self) -> set[Path]:
        """An edit of the inventory is no new version of the code, and secrets and SSH keys are not for the hosts."""
        stores = (store.argument for store in self.inventory.secret_stores if store.kind == "file")
        keys = {self.inventory.ssh.key, *(host.login.key for host in self.listing.hosts)}
        return {self.inventory.path, *map(Path, filter(None, (*stores, *keys)))}

    def read_files(self, program: Program) -> None:
        """While a pool's files cannot be read, nothing of it starts, and none of its workers counts as outdated."""
        try:
            items = manifest.collect(program.files, self.inventory.path.parent, self._private) if program.files else []
        except FleetError as error:
            self.blocked[program.name] = Problem(
                error.code, f"the files of {program.name}: {error.message}", fix=error.fix
            )
            return
        self.blocked.pop(program.name, None)
        self.manifests[program.name] = items
        self.revisions[program.name] = program.revision([(item.name, item.digest, item.executable) for item in items])

    def goal(self, host: Host, rebalance: bool = False) -> Goal:
        return Goal(
            rebalance=rebalance,
            may_stop=not self.listing.problems,
            pools=self.selection.pools,
            models=self.selection.models,
            only=None if self.selection.whole(host) else self.selection.names,
            revisions=self.revisions,
            blocked=self.blocked,
        )

    def view(self, host: Host) -> dict[str, Any]:
        return {"host": host.name, "pools": [describe(pool, host) for pool in self.inventory.pools_on(host)]}

    async def relist(self) -> None:
        self.listing = await list_hosts(self.inventory, self.secrets, self.engine.addresses)
        self.listed_at = time.monotonic()
        self.problems = list(self.listing.problems)

    def leave(self, visit: Visit) -> None:
        """A host has left the listing, or will come back under another address."""
        self._accounts = {account: host for account, host in self._accounts.items() if host is not visit.host}

    async def observe(
        self, visit: Visit, agent: Channel, lock: bool = False, gpus: bool = True, **more: Any
    ) -> Snapshot:
        """Count. With `lock`, the host is ours until the next `apply` or `unlock`."""
        takes_s = more.get("watch", {}).get("wait_s", 0)
        snapshot = await agent.call(
            "observe", Snapshot, takes_s, view=self.view(visit.host), lock=lock, gpus=gpus, **more
        )
        first = self._accounts.setdefault(snapshot.account, visit.host)
        if first is not visit.host:
            message = f"this is the same account on the same machine as {first.name}"
            raise FleetError("duplicate_host", message, "take one of the two out of the inventory")
        self.selection.note(snapshot)
        visit.state, visit.reason, visit.snapshot = "up", None, snapshot
        return snapshot

    async def look(self, visit: Visit, agent: Channel) -> None:
        await self.observe(visit, agent)

    async def on(self, visit: Visit, work: Work) -> None:
        """Do some work on a host, unless it has failed already."""
        connections = self.engine.connections
        if visit.state not in ("listed", "up"):
            return
        try:
            async with connections.visit(visit.host) as agent:
                try:
                    await work(visit, agent)
                finally:
                    visit.whereabouts = await connections.whereabouts(visit.host, agent)
        except FleetError as error:
            visit.fail(error)
            self.engine.addresses.pop(visit.host.instance or "", None)
        except BrokenPipeError:
            raise  # Our own output has been closed.
        except Exception as error:
            visit.fail(_bug(error))

    async def each(self, work: Work | None, changes: bool = False) -> None:
        """Do some work on every chosen host. With `changes`, none of it begins while a selector may yet be wrong."""
        reachable = [visit for visit in self.visits if visit.state == "listed"] if work else []
        checked = asyncio.Event()
        unchecked, done = len(reachable), 0
        careful = changes and len(self.selection.selectors) > 1 and bool(self.selection.unmatched)

        async def one(visit: Visit) -> None:
            nonlocal unchecked, done
            if careful:
                await self.on(visit, self.look)
                unchecked -= 1
                if not unchecked or not self.selection.unmatched:
                    checked.set()
                await checked.wait()
            if work and not (careful and self.selection.unmatched):
                await self.on(visit, work)
            done += 1
            self.progress(done, len(reachable))

        self.progress(0, len(reachable))
        async with asyncio.TaskGroup() as group:
            for visit in reachable:
                group.create_task(one(visit))
        for visit in self.visits:
            if visit.whereabouts[0] is None:
                visit.whereabouts = await self.engine.connections.whereabouts(visit.host)
        self.check_selectors()

    def progress(self, done: int, total: int) -> None:
        if self.engine.on_progress:
            self.engine.on_progress(done, total)

    def check_selectors(self) -> None:
        """A selector that matches nothing is the user's mistake, unless what it means may be out of our sight."""
        if error := self.selection.mismatch():
            unread = [visit for visit in self.visits if visit.state in ("unreachable", "error", "busy")]
            if not unread and not self.listing.problems:
                raise error
            message = f"among the hosts that could be read, {error.message}"
            problem = Problem(error.code, message, fix="it may be on one that could not; nothing was done to it")
            if problem not in self.problems:
                self.problems.append(problem)
