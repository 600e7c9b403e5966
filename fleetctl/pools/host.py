"""One host's pools during a pass: which revision each one starts there, and getting the host ready for it."""

import collections
import contextlib
import os
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from fleetctl.agent import messages
from fleetctl.errors import FleetError
from fleetctl.inventory.pool import Pool
from fleetctl.model import LocalFile, Snapshot
from fleetctl.plan.pools import Goal, Move
from fleetctl.plan.revisions import history_of
from fleetctl.pools.catalog import Catalog
from fleetctl.pools.earlier import files_of_other_pools, find_earlier, secure_running
from fleetctl.pools.revision import Revision
from fleetctl.remote import copy
from fleetctl.remote.client import AgentClient
from fleetctl.remote.launch_spec import setup_revision, workdir_of
from fleetctl.remote.replies import Outcome
from fleetctl.report import Problem, Step
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.text import count, encodable, some
from fleetctl.transport.channel import Refused

_MAX_OVERWRITES = 2
"""How often a pass puts its files in place again, before it gives way to the pass that keeps overwriting them."""


class _NotKept(Refused):
    def __init__(self, revision: str, message: str, fix: str) -> None:
        super().__init__("no_good_revision", message, fix)
        self.revision = revision


class Unconfirmed(Struct, frozen=True):
    """A request whose reply was lost: its moves, the count that they were planned on, and their steps in the report."""

    moves: Sequence[Move]
    snapshot: Snapshot
    steps: list[Step]


class HostPools:
    def __init__(self, session: Session, catalog: Catalog, visit: Visit) -> None:
        self.session = session
        self.catalog = catalog
        self.visit = visit
        self.sent: dict[str, set[str]] = {}
        """By pool, the names of the files that this pass has sent for the inventory's revision."""
        self.wrote_files = False
        self.started: dict[str, tuple[str, Outcome]] = {}
        """By the name of the worker that it replaces, or else by its own, each new worker's name and outcome."""
        self.unchecked: dict[str, tuple[Revision, list[Move]]] = {}
        """By pool, the starts whose workers have run, until it is known that no other pass overwrote their files."""
        self.planned: dict[str, Revision] = {}
        """The revisions that the latest plan was made with."""
        self.unconfirmed: Unconfirmed | None = None
        self._earlier: dict[str, Revision | Problem] = {}
        self._prepared: dict[str, tuple[str, Problem | None]] = {}
        """By pool, the revision that the host was last made ready for, and the problem that this met."""
        self._installed: dict[str, set[str | None]] = {}
        """By pool, the revisions that the host may name as installed while it holds the files that were prepared."""
        self._overwritten = collections.Counter[str]()
        self._secured = False

    def goes_back(self, pool: str) -> bool:
        # A host that has gone back from its variables must not be sent forward again by the same pass.
        return (pool in self.catalog.withdrawn and pool in self._earlier) or self.catalog.goes_back(pool, self.visit)

    def avoided(self, pool: str) -> set[str]:
        return self.catalog.avoided(pool, self.visit)

    def revision(self, pool: str) -> Revision | None:
        """The revision that a new worker would run, if there is one."""
        chosen = self._earlier.get(pool) if self.goes_back(pool) else self.catalog.current_on(pool, self.visit.host)
        return chosen if isinstance(chosen, Revision) else None

    async def choose_revisions(self, agent: AgentClient) -> None:
        """Find an earlier revision for each pool that must go back. Unless there is one, this asks the host nothing."""
        while pools := self.unchosen():
            self._earlier[pools[0]] = await find_earlier(self.session, self.catalog, self.visit, agent, pools[0])

    def unchosen(self) -> list[str]:
        """The pools that must go back, and for which no usable revision has been looked up yet."""

        def is_open(pool: str) -> bool:
            known = self._earlier.get(pool)
            return known is None or (isinstance(known, Revision) and known.name in self.avoided(pool))

        pools = (pool.name for pool in self.session.inventory.pools_on(self.visit.host))
        return [pool for pool in pools if self.goes_back(pool) and is_open(pool)]

    def why_no_earlier(self, pool: str) -> Problem | None:
        found = self._earlier.get(pool)
        return found if isinstance(found, Problem) else None

    async def learns_of_rejection(self, pools: list[Pool]) -> bool:
        """Whether the other hosts show that a revision which is about to start here is rejected."""
        names = [pool.name for pool in pools if not self.goes_back(pool.name)]
        for name in names:
            await self.catalog.hear_from_others(name, self.visit)
        return any(map(self.goes_back, names))

    def lift_corrected(self) -> set[str]:
        """Lift the rejection of a revision that has now started well with another `setup` or `ready`.

        Otherwise no rollout could go back to it. Returns the pools that this concerns.
        """
        catalog, visit, pools = self.catalog, self.visit, set()
        settled = {name for name, outcome in self.started.values() if outcome == Outcome(True)}
        for worker in (w for w in visit.snapshot.workers if w.name in settled) if visit.snapshot else ():
            pool = worker.pool or ""
            current = catalog.current_on(pool, visit.host)
            if current and current.name == worker.revision and not catalog.is_rejected(pool, visit):
                for subject in sorted(catalog.rejected(pool).intersection(catalog.subjects_on(pool, visit))):
                    catalog.judge(pool, subject, rejected=False)
                    pools.add(pool)
        return pools

    def forget_choices(self) -> None:
        self._earlier.clear()
        self._prepared.clear()

    def pools(self) -> list[Pool]:
        """The inventory's pools, each as it would be started here."""
        return [
            found.pool if (found := self.revision(p.name)) else p.on(self.visit.host)
            for p in self.session.inventory.pools
        ]

    def refine(self, goal: Goal) -> Goal:
        """Add what the last count and the chosen revisions say to a goal."""
        chosen = self.planned = {name: found for name in self.session.pools if (found := self.revision(name))}
        earlier = {name: found for name, found in self._earlier.items() if self.goes_back(name)}
        # An earlier revision does not need the inventory's files.
        unreadable = self.session.pool_files.unreadable
        blocked = {name: p for name, p in goal.blocked.items() if name not in earlier or p != unreadable.get(name)}
        blocked |= {name: found for name, found in earlier.items() if isinstance(found, Problem)}
        for name, (revision, problem) in self._prepared.items():
            if problem and name in chosen and chosen[name].name == revision:
                blocked[name] = problem
        return replace(
            goal,
            revisions={name: found.name for name, found in chosen.items()},
            earlier=frozenset(earlier),
            blocked=blocked,
            old_secrets=self.visit.old_secrets,
        )

    def is_as_planned(self) -> bool:
        """False if another host has shown a verdict since the latest plan, and that changes what would start."""
        return not self.unchosen() and all(self.revision(pool) is self.planned.get(pool) for pool in self.session.pools)

    def is_prepared(self, pool: str) -> bool:
        revision = self.revision(pool)
        if revision is None or not (revision.pool.needs_preparing or revision.earlier):
            return True
        return pool in self._prepared and self._prepared[pool][0] == revision.name

    def notice_overwrites(self, snapshot: Snapshot) -> None:
        """Prepare a pool again if another pass has put other files in place since.

        Otherwise its workers would run those under this revision's name, and so vouch for code that they never ran.
        """
        for pool, (revision, problem) in list(self._prepared.items()):
            if problem or pool not in self._installed or history_of(snapshot, pool).installed in self._installed[pool]:
                continue
            self._overwritten[pool] += 1
            if self._overwritten[pool] <= _MAX_OVERWRITES:
                del self._prepared[pool]
            else:
                message = f"another fleetctl keeps putting other files of the pool {pool} on this host"
                self._prepared[pool] = revision, Problem("files", message, fix="give both the same files")

    def unless_overwritten(self, note: messages.PoolNote) -> messages.PoolNote:
        """Let a note make its revision a good one only if the host still has the files that were prepared."""
        installed = self._installed.get(note["pool"])
        return {**note, "while_installed": sorted(installed, key=str)} if installed and note["good"] else note

    async def has_other_files(self, agent: AgentClient, revision: Revision, thorough: bool) -> bool:
        """Whether another pass has put its files over this revision's. Usually the last count shows that none has.

        With `thorough`, the files are also compared if another revision's were announced before this pass prepared
        the host, since those may have arrived later.
        """
        pool, snapshot = revision.pool.name, self.visit.snapshot
        if not (revision.files and snapshot):
            return False
        expected = self._installed.get(pool, {None})
        if thorough:
            expected = expected & {None}
        if history_of(snapshot, pool).installed in {revision.name, *expected}:
            return False
        request = self._describe(revision.pool, revision.name, revision.files)
        return bool(await agent.stage(request | {"dry_run": True, "only_overwritten": True}))

    async def secure(self, agent: AgentClient, promote: bool) -> None:
        if not self._secured and not self.session.dry_run:
            await secure_running(self.catalog, self.visit, agent, promote)
            self._secured = True

    async def prepare(self, agent: AgentClient, pool: str, wait_s: float) -> Problem | None:
        """Copy a revision's files and run its setup, once in a pass. Returns what went wrong, if anything did."""
        revision = self.revision(pool)
        if revision and not self.is_prepared(pool):
            self._installed.pop(pool, None)
            if revision.files and self.visit.snapshot and not self.session.dry_run:
                self._installed[pool] = {revision.name}
                # After an overwrite, files that still match prove nothing: the other pass's may be on their way.
                if not self._overwritten[pool]:
                    self._installed[pool].add(history_of(self.visit.snapshot, pool).installed)
            try:
                if revision.earlier:
                    await self._restore(agent, pool)
                    revision = self.revision(pool) or revision
                elif revision.files:
                    await self._copy(agent, revision)
                preparer = self.session.preparer(self.visit, agent)
                problem = await preparer.set_up(revision.pool, revision.files, wait_s) if revision.pool.setup else None
            except Refused as error:
                problem = error.problem()
            self._prepared[pool] = revision.name, problem
        return self.preparing_problem(pool)

    def preparing_problem(self, pool: str) -> Problem | None:
        return self._prepared.get(pool, (None, None))[1]

    def _describe(self, pool: Pool, revision: str | None, files: list[LocalFile]) -> messages.PoolFiles:
        inventory = self.session.inventory.path
        sources = self.session.pool_files.files.get(pool.name, ())
        folder = str(inventory.parent)
        return {
            "pool": pool.name,
            "revision": revision,
            "folder": workdir_of(pool, self.visit.host),
            "files": [{"name": f.name, "size": f.size, "executable": f.executable, "digest": f.digest} for f in files],
            "project": {
                "inventory": inventory.name,
                "inode": os.stat(folder).st_ino,
                "outside": [file.name for file in sources if file.path != f"{folder}/{file.name}"],
            },
            "setup_revision": setup_revision(pool, self.visit.host, files),
            "dry_run": self.session.dry_run,
        }

    async def _copy(self, agent: AgentClient, revision: Revision) -> None:
        request = self._describe(revision.pool, revision.name, revision.files)
        await self.secure(agent, promote=False)
        positions = await agent.stage(request)
        if stale := [file for index, file in enumerate(revision.files) if index in positions]:
            self.wrote_files = True
            if not self.session.dry_run:
                self._installed[revision.pool.name] = {revision.name}
            self.sent.setdefault(revision.pool.name, set()).update(file.name for file in stale)
            await self.session.preparer(self.visit, agent).send(revision.pool, stale)

    async def put_files_back(self, agent: AgentClient, pool: str) -> None:
        """Put back what can be put back. If that is not everything, the next start of the pool says so."""
        workers = self.visit.snapshot.workers if self.visit.snapshot else ()
        avoided = self.avoided(pool)
        in_need = any(w.pool == pool and w.revision not in avoided for w in workers)
        if not (self.revision(pool) or self.catalog.is_rejected(pool, self.visit)) and any(
            w.pool == pool and w.revision in avoided and w.running and not w.failures for w in workers
        ):
            return  # Nothing can replace those workers, and they need their files.
        if (in_need or self.revision(pool)) and not (self.revision(pool) and self.is_prepared(pool)):
            with contextlib.suppress(Refused):
                await self._restore(agent, pool)

    async def _restore(self, agent: AgentClient, pool: str) -> None:
        """If nobody has kept the chosen revision's files, another good revision takes its place."""
        lost: list[str] = []
        while True:
            try:
                return await self._restore_chosen(agent, pool)
            except _NotKept as error:
                lost.append(error.revision)
                other = await find_earlier(self.session, self.catalog, self.visit, agent, pool, lost)
                if not isinstance(other, Revision):
                    raise
                self._earlier[pool] = other
                self._installed.get(pool, set()).add(other.name)

    async def _restore_chosen(self, agent: AgentClient, pool: str) -> None:
        """Put back the files of the chosen earlier revision. If there is none, only undo the avoided revisions' files.

        Raises Refused if some file cannot be put back.
        """
        revision, dry_run = self.revision(pool), self.session.dry_run
        files = revision.files if revision else []
        request = self._describe(
            revision.pool if revision else self.session.pools[pool], revision.name if revision else None, files
        )
        undone, modes = sorted(self.avoided(pool)), [file.mode for file in files]
        others = files_of_other_pools(self.catalog, self.visit, pool)
        result = await agent.restore({**request, "modes": modes, "undone": undone, "others": others})
        # The inventory's revision may have the same content.
        current = self.catalog.current.get(pool)
        at_hand = {file.digest: file.path for file in current.files} if current else {}
        missing = [file for index, file in enumerate(files) if index in result.missing]
        missing = [replace(file, path=file.path or at_hand.get(file.digest, "")) for file in missing]
        sendable = [file for file in missing if file.path]
        if not dry_run:
            await copy.send(agent, request["folder"], sendable)
        if names := [*result.restored, *(file.name for file in sendable)]:
            self.wrote_files = True
            reason = f"{count(len(names), 'file')}: {some([encodable(name) for name in names], 3)}"
            ok = None if dry_run else True
            self.visit.steps.append(Step(action="restore", pool=pool, worker=None, gpus=(), reason=reason, ok=ok))
        fix = "correct the files here, then run `fleetctl restart --outdated`"
        if edited := [file.name for index, file in enumerate(files) if index in result.edited]:
            why = f"fleetctl did not write what {some(edited, 3)} holds on the host, so it leaves that alone"
            raise Refused("no_good_revision", f"the files of the pool {pool} cannot be put back: {why}", fix)
        if revision and (lost := [file.name for file in missing if not file.path]):
            why = f"neither the host nor this controller has kept {some(lost, 3)}"
            raise _NotKept(revision.name, f"the files of the pool {pool} cannot be put back: {why}", fix)

    async def missing_secrets(self, pools: list[Pool]) -> dict[str, Problem]:
        """The pools that lack a secret, each with the problem."""
        blocked = {}
        for pool in pools:
            try:
                await self.session.secrets.get(pool.secrets)
            except FleetError as error:
                blocked[pool.name] = error.problem()
        return blocked
