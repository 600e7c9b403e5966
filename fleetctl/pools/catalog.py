"""The revisions and verdicts that a pass knows of, from the inventory, the controller's store and the hosts."""

import asyncio
import math
from collections.abc import Collection

from msgspec.structs import replace

from fleetctl.agent.messages import PoolNote
from fleetctl.errors import FleetError
from fleetctl.model import Host, Snapshot, Verdict
from fleetctl.plan import revisions, subjects
from fleetctl.pools.revision import Revision
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.store import trees
from fleetctl.store.pools import PoolStore, Remembered, StoredRevision

_KEPT_GOOD = 4
_OTHER_HOSTS_WAIT_S = 2.0
"""How long a pass waits, for all pools together, to hear from other hosts whether a new revision is rejected."""


class Catalog:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._store = PoolStore(session.inventory.path)
        self._remembered = self._store.read()
        self._loaded: dict[tuple[str, str], Revision | None] = {}
        self._definitions: dict[tuple[str, str, bool], str] = {}
        self._trees: dict[str, str | None] = {}
        self._hearing: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._on_hosts: dict[tuple[str, str], tuple[Revision, Revision]] = {}
        self._hearing_ends = math.inf
        found = session.pool_files
        self.current = {
            name: Revision(session.pools[name], found.files[name], found.revisions[name]) for name in found.files
        }
        """The inventory's revision of each pool whose files can be read, before any overrides."""
        self.withdrawn: dict[str, set[str]] = {}
        """By pool, the subjects that this pass is going back from, whether or not they are rejected."""
        self.excused: dict[str, set[str]] = {}
        """By pool, the rejected subjects that this pass starts all the same. For other passes they stay rejected."""
        self.retried: dict[str, set[str]] = {}
        """By pool, the subjects that were rejected until a person had this pass try them again."""
        for pool, remembered in self._remembered.items():
            session.verdicts[pool] = revisions.merged(remembered.verdicts, session.verdicts.get(pool, {}))

    def current_on(self, pool: str, host: Host) -> Revision | None:
        """The inventory's revision for a host. It is the same object until the pool's files are frozen."""
        shared, key = self.current.get(pool), (pool, host.name)
        if shared is None or not shared.pool.overrides:
            return shared
        if key not in self._on_hosts or self._on_hosts[key][0] is not shared:
            self._on_hosts[key] = shared, shared.on(host)
        return self._on_hosts[key][1]

    # Verdicts.

    def verdicts(self, pool: str) -> dict[str, Verdict]:
        return self._session.verdicts.get(pool, {})

    def rejected(self, pool: str) -> set[str]:
        return revisions.rejected(self.verdicts(pool)).difference(self.excused.get(pool, ()))

    def bound(self, pool: str, visit: Visit, chosen: Collection[str]) -> set[str]:
        """The revisions that verdicts on these subjects would keep from a host."""
        if not chosen:
            return set()
        current = self.current_on(pool, visit.host)
        known = {*revisions.known_revisions(visit.snapshot, pool), *self.good_on(pool, visit.host)}
        found = subjects.bound(chosen, known | {current.name} if current else known, visit.snapshot, pool)
        return found.union(filter(subjects.is_shared, chosen))

    def avoided(self, pool: str, visit: Visit) -> set[str]:
        """The revisions that a host must not go back to."""
        return self.bound(pool, visit, self.rejected(pool) | self.withdrawn.get(pool, set()))

    def subjects_on(self, pool: str, visit: Visit) -> list[str]:
        """The subjects of the verdicts that decide whether a host may start the inventory's revision."""
        current = self.current_on(pool, visit.host)
        return subjects.subjects(current.name, visit.snapshot, pool) if current else []

    def rejects(self, pool: str, subject: str) -> bool:
        """Whether a rejection of the subject stands against the inventory as it is now."""
        excused = subject in self.excused.get(pool, ())
        return not excused and revisions.rejects(self.verdicts(pool), subject, self._session.pools[pool])

    def is_rejected(self, pool: str, visit: Visit) -> bool:
        """Whether the inventory's revision is, for this host."""
        return bool(self.verdicts(pool)) and any(self.rejects(pool, s) for s in self.subjects_on(pool, visit))

    def goes_back(self, pool: str, visit: Visit) -> bool:
        withdrawn = self.withdrawn.get(pool, ())
        if any(map(subjects.is_shared, withdrawn)) or self.is_rejected(pool, visit):
            return True
        # Going back from a change of variables concerns only the hosts that run it, or would start it.
        workers = visit.snapshot.workers if visit.snapshot and withdrawn else ()
        in_use = subjects.bound(withdrawn, (w.revision or "" for w in workers if w.pool == pool), visit.snapshot, pool)
        return bool(withdrawn) and bool(in_use or set(self.subjects_on(pool, visit)).intersection(withdrawn))

    def judge(self, pool: str, subject: str, rejected: bool, overridden: bool = False) -> None:
        """Reject a subject, or lift its rejection. The hosts are told separately.

        With `overridden`, the variables that overrides gave the failed host may be to blame instead.
        """
        verdicts, current = self.verdicts(pool), self.current.get(pool)
        serial = max([int(self._session.clock.time()), *(verdict.serial + 1 for verdict in verdicts.values())])
        settings = ""
        if current and current.name == subjects.shared_part(subject):
            settings = revisions.settings_of(current.pool, overridden and subjects.is_shared(subject))
        self._session.verdicts[pool] = revisions.merged(verdicts, {subject: Verdict(rejected, serial, settings)})
        self._remember(pool)

    async def hear_from_others(self, pool: str, visit: Visit) -> None:
        """Wait briefly until some host has shown what became of the inventory's revision, or all have answered."""
        session, current = self._session, self.current_on(pool, visit.host)
        assert current
        key, asked = (pool, current.name), self.subjects_on(pool, visit)

        def is_known() -> bool:
            return key in session.proven or any(subject in self.verdicts(pool) for subject in asked)

        async def listen() -> None:
            self._hearing_ends = min(self._hearing_ends, session.clock.monotonic() + _OTHER_HOSTS_WAIT_S)
            while not is_known() and session.clock.monotonic() < self._hearing_ends:
                if all(visit.state != "listed" for visit in session.visits):
                    return
                await asyncio.sleep(0.005)

        if not is_known():
            if key not in self._hearing:
                self._hearing[key] = asyncio.create_task(listen())
            await asyncio.shield(self._hearing[key])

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

    def good_on(self, pool: str, host: Host) -> list[str]:
        """The controller keeps only the shared part of a revision, so a host gets it with today's overrides."""
        if not any(override.env for override in self._session.pools[pool].overrides):
            return list(self.good(pool))
        loaded = (self.load(pool, name) for name in self.good(pool))
        return [revision.on(host).name for revision in loaded if revision]

    def freeze(self, pool: str) -> None:
        """Store the files of the inventory's revision, and send those from now on, whatever is edited meanwhile."""
        revision = self.current[pool]
        if pool not in self._trees and not self._session.dry_run:
            try:
                self._session.trees_in_use.add(trees.name_of(revision.files) if revision.files else None)
                self._trees[pool] = trees.freeze(revision.files) if revision.files else None
            except FleetError as error:
                # Hosts check each file's digest, so they still get this revision or nothing.
                self._session.notes.append(f"The controller has no copy of the pool {pool}: {error.message}.")
            else:
                self.current[pool] = replace(revision, files=trees.stored_copies(revision.files))

    def load(self, pool: str, name: str) -> Revision | None:
        """The controller's copy of an earlier shared revision. A damaged one is noted, and a host's copy may serve."""
        if (pool, name) not in self._loaded:
            self._loaded[pool, name] = None
            try:
                if stored := self._store.read_revision(pool, name):
                    self._session.trees_in_use.add(stored.tree)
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
            proven = (pool, current.name) in self._session.proven and not self.rejects(pool, current.name)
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
                stored = {good.name: StoredRevision(good.settings, self._trees[pool])} if good else {}
                self._remembered[pool] = self._store.update(pool, change, stored)
            except FleetError as error:
                self._session.notes.append(f"Only the hosts remember the revisions of {pool}: {error.message}.")
