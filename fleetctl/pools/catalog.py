"""The revisions and verdicts that a pass knows of, from the inventory, the controller's store and the hosts."""

import asyncio

from msgspec.structs import replace

from fleetctl.agent.messages import PoolNote
from fleetctl.errors import FleetError
from fleetctl.model import Snapshot, Verdict
from fleetctl.plan import revisions
from fleetctl.pools.revision import Revision
from fleetctl.session.session import Session
from fleetctl.store import trees
from fleetctl.store.pools import PoolStore, Remembered, StoredRevision

_KEPT_GOOD = 4
_OTHER_HOSTS_WAIT_S = 2.0
"""How long a host that knows nothing about a revision waits to hear from the others whether it is rejected."""


class Catalog:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._store = PoolStore(session.inventory.path)
        self._remembered = self._store.read()
        self._loaded: dict[tuple[str, str], Revision | None] = {}
        self._definitions: dict[tuple[str, str, bool], str] = {}
        self._trees: dict[str, str | None] = {}
        self._hearing: dict[str, asyncio.Task[None]] = {}
        found = session.pool_files
        self.current = {
            name: Revision(session.pools[name], found.files[name], found.revisions[name]) for name in found.files
        }
        """The inventory's revision of each pool whose files can be read."""
        self.withdrawn: dict[str, set[str]] = {}
        """By pool, the revisions that this pass is going back from, whether or not they are rejected."""
        for pool, remembered in self._remembered.items():
            session.verdicts[pool] = revisions.merged(remembered.verdicts, session.verdicts.get(pool, {}))

    # Verdicts.

    def verdicts(self, pool: str) -> dict[str, Verdict]:
        return self._session.verdicts.get(pool, {})

    def rejected(self, pool: str) -> set[str]:
        return revisions.rejected(self.verdicts(pool))

    def avoided(self, pool: str) -> set[str]:
        """The revisions that must not be gone back to."""
        return self.rejected(pool) | self.withdrawn.get(pool, set())

    def is_rejected(self, pool: str) -> bool:
        """Whether the inventory's revision is."""
        current = self.current.get(pool)
        return current is not None and revisions.rejects(self.verdicts(pool), current.name, current.pool)

    def goes_back(self, pool: str) -> bool:
        return pool in self.withdrawn or self.is_rejected(pool)

    def judge(self, pool: str, revision: str, rejected: bool) -> None:
        """Reject a revision, or lift its rejection. The hosts are told separately."""
        verdicts, current = self.verdicts(pool), self.current.get(pool)
        serial = max([int(self._session.clock.time()), *(verdict.serial + 1 for verdict in verdicts.values())])
        settings = revisions.settings_of(current.pool) if current and current.name == revision else ""
        self._session.verdicts[pool] = revisions.merged(verdicts, {revision: Verdict(rejected, serial, settings)})
        self._remember(pool)

    async def hear_from_others(self, pool: str) -> None:
        """Wait briefly until some host has shown what became of the inventory's revision, or all have answered."""
        session, revision = self._session, self.current[pool].name

        def is_known() -> bool:
            return revision in self.verdicts(pool) or (pool, revision) in session.proven

        async def listen() -> None:
            deadline = session.clock.monotonic() + _OTHER_HOSTS_WAIT_S
            while not is_known() and session.clock.monotonic() < deadline:
                if all(visit.state != "listed" for visit in session.visits):
                    return
                await asyncio.sleep(0.005)

        if not is_known():
            if pool not in self._hearing:
                self._hearing[pool] = asyncio.create_task(listen())
            await asyncio.shield(self._hearing[pool])

    # What hosts are told.

    def note(self, pool: str, revision: Revision | None = None, good: bool = False) -> PoolNote:
        """A note with the pool's verdicts, and with a revision's definition if one is given."""
        return {
            "pool": pool,
            "verdicts": {
                name: {"rejected": verdict.rejected, "serial": verdict.serial, "settings": verdict.settings}
                for name, verdict in self.verdicts(pool).items()
            },
            "revision": revision.name if revision else None,
            "definition": self._definition(revision) if revision else None,
            "good": good,
        }

    def _definition(self, revision: Revision) -> str:
        key = revision.pool.name, revision.name, revision.earlier
        if key not in self._definitions:
            self._definitions[key] = revision.definition()
        return self._definitions[key]

    def note_for_start(self, snapshot: Snapshot, revision: Revision, proves: bool) -> PoolNote | None:
        """What a host lacks when it starts this revision. With `proves`, a worker that settles makes it a good one."""
        pool = revision.pool.name
        history = revisions.history_of(snapshot, pool)
        if revision.name not in history.good or revision.name not in history.stored:
            return self.note(pool, revision, proves)
        return None if self.verdicts(pool).items() <= history.verdicts.items() else self.note(pool)

    # The controller's store.

    def good(self, pool: str) -> tuple[str, ...]:
        return self._remembered.get(pool, Remembered()).good

    def freeze(self, pool: str) -> None:
        """Store the files of the inventory's revision, and send those from now on, whatever is edited meanwhile."""
        revision = self.current[pool]
        if pool not in self._trees and not self._session.dry_run:
            try:
                self._trees[pool] = trees.freeze(revision.files) if revision.files else None
            except FleetError as error:
                # Hosts check each file's digest, so they still get this revision or nothing.
                self._session.notes.append(f"The controller has no copy of the pool {pool}: {error.message}.")
            else:
                self.current[pool] = replace(revision, files=trees.stored_copies(revision.files))

    def load(self, pool: str, name: str) -> Revision | None:
        """The controller's own copy of an earlier revision. A damaged one is noted, and a host's copy may serve."""
        if (pool, name) not in self._loaded:
            self._loaded[pool, name] = None
            try:
                if stored := self._store.read_revision(pool, name):
                    files = trees.load(stored.tree) if stored.tree else []
                    revision = Revision.from_settings(self._session.pools[pool], stored.settings, files)
                    self._loaded[pool, name] = revision if revision.name == name else None
            except FleetError as error:
                self._session.notes.append(f"Revision {name} of the pool {pool}: {error.message}.")
        return self._loaded[pool, name]

    def remember_good(self, pool: str) -> None:
        """Store the inventory's revision as the last good one."""
        self.freeze(pool)
        if pool in self._trees:
            self._remember(pool, self.current[pool])

    def remember_pass(self) -> None:
        """Store the verdicts that the hosts have shown, and the inventory's revisions that are newly good on one."""
        for pool, current in self.current.items():
            proven = (pool, current.name) in self._session.proven and not self.is_rejected(pool)
            if proven and current.name not in self.good(pool):
                self.remember_good(pool)
            if self.verdicts(pool) != self._remembered.get(pool, Remembered()).verdicts:
                self._remember(pool)

    def _remember(self, pool: str, good: Revision | None = None) -> None:
        newest = [good.name] if good else []

        def change(before: Remembered) -> Remembered:
            names = (*(name for name in before.good if name not in newest), *newest)
            return Remembered(names[-_KEPT_GOOD:], revisions.merged(before.verdicts, self.verdicts(pool)))

        if not self._session.dry_run:
            try:
                if good:
                    self._store.write_revision(pool, good.name, StoredRevision(good.settings, self._trees[pool]))
                self._remembered[pool] = self._store.update(pool, change)
            except FleetError as error:
                self._session.notes.append(f"Only the hosts remember the revisions of {pool}: {error.message}.")
