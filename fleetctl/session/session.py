"""One pass over the fleet: the listed hosts, the selected ones, and what happened on each."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncIterator
from pathlib import Path

from fleetctl.agent.messages import CpuSample
from fleetctl.errors import FleetError
from fleetctl.inventory.backlog import Backlog
from fleetctl.inventory.job import Job
from fleetctl.inventory.program import Program
from fleetctl.model import Host, LocalFile, Snapshot, Verdict
from fleetctl.plan.pools import Goal
from fleetctl.plan.revisions import merged, workers_with_old_secrets
from fleetctl.plan.subjects import shared_part
from fleetctl.providers.registry import PROVIDERS
from fleetctl.remote import manifest
from fleetctl.remote.client import AgentClient
from fleetctl.remote.prepare import Preparer
from fleetctl.remote.snapshot import take as take_snapshot
from fleetctl.report import Problem
from fleetctl.secrets import Secrets, changes
from fleetctl.session.backlogs import read_backlog
from fleetctl.session.controller import Controller
from fleetctl.session.output_places import output_places
from fleetctl.session.pool_files import PoolFiles
from fleetctl.session.selection import Selection
from fleetctl.session.visit import Visit
from fleetctl.sources import Listing, list_hosts
from fleetctl.store.tree_locks import TreesInUse


class Session:
    def __init__(
        self, controller: Controller, listing: Listing, secrets: Secrets, selection: Selection, dry_run: bool
    ) -> None:
        self.controller = controller
        self.clock = controller.clock
        self.began_at = self.clock.time()
        self.inventory = controller.inventory
        self.pools = {pool.name: pool for pool in self.inventory.pools}
        self.listing = listing
        self.secrets = secrets
        self.selection = selection
        self.dry_run = dry_run
        self.window_s = controller.window_s
        self.cpu_sample: CpuSample = "none"
        self.problems = [*filter(None, [controller.bad_edit]), *listing.problems]
        """The problems that belong to no one host."""
        self.visits: list[Visit] = []
        self.notes: list[str] = []
        self.verdicts: dict[str, dict[str, Verdict]] = {}
        """By pool and revision, the latest verdict that any host has shown."""
        self.proven: set[tuple[str, str]] = set()
        """The pools and revisions that some host has shown as good."""
        self.secret_changes = changes.read(secrets.backends)
        """They are read before any secret is, so that a worker's stamp is never newer than its values."""
        self.backlogs: dict[str, float | None] = {}
        """After `read_backlogs`, the units left for each pool that has a `backlog`. None means unknown."""
        self.backlog_problems: dict[str, Problem] = {}
        """By pool, why its backlog is unknown."""
        self.trees_in_use = TreesInUse(dry_run)
        self._reading_backlogs = asyncio.Lock()
        self._accounts: dict[str, Host] = {}

    def select_hosts(self, workers: bool) -> None:
        self.visits = [Visit(host) for host in self.selection.choose(self.listing.hosts, self.pools, workers)]
        for visit in self.visits:
            if visit.host.name in self.listing.clashes and not visit.host.skipped:
                fix = "give each its own name or label; nothing is done on either until then"
                visit.fail(FleetError("duplicate_name", f"more than one host is called {visit.host.name}", fix))

    def leave_doubtful_hosts(self) -> None:
        """A source that has failed may be the one that gives a host the tag by which it is excluded."""
        tags = [selector for selector in self.selection.excluded if selector.startswith("tag:")]
        if tags and self.listing.problems and self.visits:
            message = f"nothing was done, because a source has failed, and so any host may have the excluded {tags[0]}"
            self.problems.append(Problem("no_match", message, fix="correct the source, or select hosts without it"))
            self.visits = []

    def own_secrets(self) -> dict[str, str]:
        """The secrets that this pass has read, with the providers' keys that are in the environment."""
        names = (PROVIDERS[source.type].KEY_NAME for source in self.inventory.sources if source.type in PROVIDERS)
        return self.secrets.known() | {name: os.environ[name] for name in names if os.environ.get(name)}

    def read_inventory_again(self) -> None:
        self.controller.reload()
        earlier, self.inventory = self.inventory, self.controller.inventory
        if self.inventory.secret_stores != earlier.secret_stores:
            self.secrets = Secrets(self.inventory.secret_stores, self.inventory.path.parent)
        self.pools = {pool.name: pool for pool in self.inventory.pools}

    async def list_again(self) -> None:
        self.listing = await list_hosts(self.inventory, self.secrets, self.controller.addresses)
        self.problems = list(self.listing.problems)

    async def read_backlogs(self) -> None:
        """Run every pool's `backlog` command, once in a pass. A selected pool's failure is a problem of the pass."""
        async with self._reading_backlogs:
            unread = {name: p.backlog for name, p in self.pools.items() if p.backlog and name not in self.backlogs}
            if unread:
                found = await asyncio.gather(*(self._read_backlog(*entry) for entry in unread.items()))
                self.backlogs.update(zip(unread, found, strict=True))
                selected = (name for name in unread if name in (self.selection.pools or [name]))
                self.problems += filter(None, map(self.backlog_problems.get, selected))

    async def _read_backlog(self, pool: str, backlog: Backlog) -> float | None:
        try:
            return await read_backlog(backlog, self.inventory.path.parent)
        except FleetError as error:
            message = f"the `backlog` command of the pool {pool} gave no answer: {error.message}"
            self.backlog_problems[pool] = Problem("backlog", message, fix=error.fix)
            return None

    def note_count(self, visit: Visit, snapshot: Snapshot) -> None:
        """Take in a count from a host. Two entries that reach one account would do everything twice, so one fails."""
        first = self._accounts.setdefault(snapshot.account, visit.host)
        if first is not visit.host:
            message = f"this is the same account on the same machine as {first.name}"
            raise FleetError("duplicate_host", message, "take one of the two out of the inventory")
        self.selection.note(snapshot)
        visit.counted(snapshot)
        visit.old_secrets = workers_with_old_secrets(snapshot, self.pools, self.secret_changes, self.clock.time())
        for pool, history in snapshot.pools.items():
            if history.verdicts and pool in self.pools:
                self.verdicts[pool] = merged(self.verdicts.get(pool, {}), history.verdicts)
            self.proven.update((pool, revision) for name in history.good for revision in (name, shared_part(name)))

    def forget_host(self, visit: Visit) -> None:
        """The host has left the listing, or will come back under another address."""
        self._accounts = {account: host for account, host in self._accounts.items() if host is not visit.host}

    def problems_of(self, visit: Visit) -> list[Problem]:
        """A host's problems, with those of its GPUs if the selection shows it."""
        shown = visit.snapshot and self.selection.shows(visit.host, visit.snapshot)
        return list(dict.fromkeys([*visit.problems, *visit.uncounted(), *(visit.gpu_problems() if shown else ())]))

    def private_files(self) -> set[Path]:
        """The inventory, and the secret files and SSH keys that it names."""
        stores = (store.argument for store in self.inventory.secret_stores if store.kind == "file")
        keys = {self.inventory.ssh.key, *(host.login.key for host in self.listing.hosts)}
        return {self.inventory.path, *map(Path, filter(None, (*stores, *keys)))}

    def _note_once(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def read_files(self, program: Program, quietly: bool = False) -> list[LocalFile]:
        """List and hash a program's `files`. The inventory, the secret files and the SSH keys are left out."""
        if isinstance(program, Job) and program.snapshot_of:
            return self._snapshot(program, Path(program.snapshot_of), quietly)
        if not program.files:
            return []
        try:
            return manifest.collect(program.files, self.inventory.path.parent, self.private_files(), self._note_once)
        except FleetError as error:
            raise FleetError(error.code, f"the files of {program.name}: {error.message}", error.fix) from None

    def _snapshot(self, job: Job, folder: Path, quietly: bool) -> list[LocalFile]:
        """What was collected earlier is left out. On a host it would pass for this job's own output."""
        outputs = output_places(job, str(folder), [host.name for host in self.listing.hosts])
        return take_snapshot(folder, self.private_files(), (lambda _: None) if quietly else self._note_once, outputs)

    @functools.cached_property
    def pool_files(self) -> PoolFiles:
        """The pools' files are read when they are first needed, and once in a pass."""
        return PoolFiles(self.inventory.pools, self.read_files)

    def goal(self, host: Host, rebalance: bool = False) -> Goal:
        return Goal(
            rebalance=rebalance,
            may_stop=not self.listing.problems,
            pools=self.selection.pools,
            models=self.selection.models,
            only=None if self.selection.whole(host) else self.selection.names,
            spared=self.selection.spares if self.selection.against_workers else None,
            revisions={
                name: shared + self.pools[name].on(host).revision_suffix
                for name, shared in self.pool_files.revisions.items()
            },
            blocked=self.pool_files.unreadable,
            backlogs=self.backlogs,
        )

    def preparer(self, visit: Visit, agent: AgentClient) -> Preparer:
        return Preparer(agent, visit.host, self.secrets, self.dry_run, visit.steps.append, visit.notes.append)


@contextlib.asynccontextmanager
async def open_session(
    controller: Controller, selection: Selection, dry_run: bool = False, workers: bool = True, only_reads: bool = False
) -> AsyncIterator[Session]:
    """List the hosts and select among them. `workers` says whether selectors may name workers as well as hosts."""
    inventory = controller.inventory
    with contextlib.closing(Secrets(inventory.secret_stores, inventory.path.parent)) as secrets:
        listing = await controller.list_hosts(secrets)
        controller.connections.begin_pass(listing.hosts, forget=not listing.problems)
        session = Session(controller, listing, secrets, selection, dry_run)
        session.select_hosts(workers)
        if not only_reads:
            session.leave_doubtful_hosts()
        with contextlib.closing(session.trees_in_use):
            yield session
