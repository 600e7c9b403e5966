"""A method for each request to a host's agent. No other code names a request.

The requests that need the host lock are methods of `HostLock`, which exists only inside `async with agent.lock()`.
"""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from typing import Annotated, Any

from msgspec import Meta

from fleetctl.agent import messages
from fleetctl.model import Route, Snapshot, Usage
from fleetctl.remote import replies
from fleetctl.report import Problem
from fleetctl.transport.channel import Channel

_SLOWEST_BYTES_PER_S = 10_000
_HASHED_BYTES_PER_S = 5_000_000
_NO_REPLY = type(None)


def _hashing_s(files: list[messages.FileFacts]) -> float:
    return sum(file["size"] for file in files) / _HASHED_BYTES_PER_S + len(files) / 100


def _keeping_s(files: list[messages.FileFacts]) -> float:
    """The time allowed for hashing and copying the files that these replace, whose sizes only the host knows."""
    return 300 + 4 * sum(file["size"] for file in files) / _HASHED_BYTES_PER_S + len(files) / 25


class HostLock:
    """A count of the host, and the right to act on it. Each action releases the lock, so there is at most one."""

    def __init__(
        self, channel: Channel, view: messages.View, snapshot: Snapshot, on_snapshot: Callable[[Snapshot], None]
    ) -> None:
        self._view = view
        self.snapshot = snapshot
        self.held = snapshot.locked
        self._channel = channel
        self._on_snapshot = on_snapshot

    async def apply(self, request: messages.Apply) -> dict[str, replies.Outcome]:
        """Stop and start workers, and wait to see how that went. The host is counted again afterwards."""
        self.held = False
        applied = await self._channel.call("apply", replies.Applied, 3 * request["wait_s"], **request)
        self._on_snapshot(applied.snapshot)
        return applied.results

    async def start_tasks(self, specs: list[messages.LaunchSpec]) -> dict[str, Problem | None]:
        """By each task's key, why it did not start, or None if it did."""
        self.held = False
        request = messages.StartTasks(specs=specs)
        return await self._channel.call("start_tasks", dict[str, Problem | None], len(specs), **request)

    async def hand_off(
        self,
        jobs: list[messages.ShareJob],
        blank: str,
        vram_by_pool: dict[str, int | None],
        max_gpus: int | None,
        owners: list[str],
        spared: list[tuple[int, float]],
    ) -> Problem | None:
        """Leave a runner that starts these tasks. If a problem is returned, none of them will start."""
        self.held = False
        request = messages.HandOff(
            view=self._view,
            jobs=jobs,
            blank=blank,
            vram_by_pool=vram_by_pool,
            max_gpus=max_gpus,
            owners=owners,
            spared=spared,
        )
        kind: Any = Problem | None
        problem: Problem | None = await self._channel.call("hand_off", kind, 120, **request)
        return problem

    async def reserve(self, request: messages.Reserve) -> str:
        """Record GPUs as taken by a process on the host. Returns the launch id that marks that process."""
        self.held = False
        return await self._channel.call("reserve", str, **request)

    async def reserve_shell(self, request: messages.ReserveShell) -> int:
        """Hold GPUs for a shell that ends with this connection. Returns the pid of the process that holds them."""
        self.held = False
        return await self._channel.call("reserve_shell", int, **request)

    async def set_tuning(self, token: str, held: bool) -> None:
        """Take or give up `tune`'s lease on the host. It also ends with the connection."""
        self.held = False
        await self._channel.do("set_tuning", **messages.SetTuning(token=token, held=held))

    async def set_release_hold(self, token: str, lasts_s: float) -> None:
        """Keep anything from starting for this long, or give that hold up with 0. It outlives the connection."""
        self.held = False
        await self._channel.do("set_release_hold", **messages.SetReleaseHold(token=token, lasts_s=lasts_s))

    async def usage(self, count: bool, busy: bool = False) -> Usage:
        """Look at whether the host is in use. This is no action, so the lock stays held.

        With `count`, which needs the lock, the host stores the look. `busy` is a use that only the controller knows of.
        """
        return await self._channel.call("usage", Usage, **messages.Look(view=self._view, count=count, busy=busy))

    async def clean(self, request: messages.Clean) -> replies.Swept:
        """Remove old logs and unused records. A dry run needs only the count, and not the lock."""
        self.held = False
        return await self._channel.call("clean", replies.Swept, 600, **request)

    async def set_drained(self, drained: bool) -> None:
        self.held = False
        await self._channel.do("drain", **messages.Drain(drained=drained))


class AgentClient:
    def __init__(
        self, channel: Channel, view: messages.View, on_snapshot: Callable[[Snapshot], None] = lambda _: None
    ) -> None:
        """`on_snapshot` is called with every count that the host sends."""
        self._channel = channel
        self._view = view
        self._on_snapshot = on_snapshot
        self._last_lock: HostLock | None = None

    @property
    def holds_lock(self) -> bool:
        return self._last_lock is not None and self._last_lock.held

    @property
    def route(self) -> Route | None:
        """Which of the host's addresses has answered."""
        return self._channel.route

    # Counting.

    async def observe(self, *, gpus: bool = True, jobs: Sequence[messages.JobIdentity] = ()) -> Snapshot:
        """Count the host's workers and tasks, without the lock. For `jobs`, it also tells how their tasks ended."""
        snapshot = await self._observe(False, gpus, jobs, None)
        self._on_snapshot(snapshot)
        return snapshot

    @contextlib.asynccontextmanager
    async def lock(
        self, take: bool = True, *, jobs: Sequence[messages.JobIdentity] = (), watch: messages.Watch | None = None
    ) -> AsyncIterator[HostLock]:
        """Take the host lock and count, in one round trip. The lock is released at the end of the block at the latest.

        With `take` false, as in a dry run, the host is only counted. A `watch` may still take the lock if a task ends.
        """
        lock = HostLock(self._channel, self._view, await self._observe(take, True, jobs, watch), self._on_snapshot)
        self._last_lock = lock
        try:
            self._on_snapshot(lock.snapshot)
            yield lock
            if lock.held and not jobs:
                lock.held = not await self.read_progress()
        finally:
            if lock.held:
                lock.held = False
                self._channel.tell("unlock")

    async def _observe(
        self, lock: bool, gpus: bool, jobs: Sequence[messages.JobIdentity], watch: messages.Watch | None
    ) -> Snapshot:
        request = messages.Observe(view=self._view, lock=lock, gpus=gpus, jobs=list(jobs), watch=watch)
        return await self._channel.call("observe", Snapshot, watch["wait_s"] if watch else 0, **request)

    async def read_progress(self) -> bool:
        """Release the lock and add the `progress` counters to the last count. Returns whether any pool has one."""
        wanted = any(pool["progress"] for pool in self._view["pools"])
        if wanted:
            self._on_snapshot(await self._channel.call("progress", Snapshot))
        return wanted

    def end_watch(self) -> None:
        """Have a `watch` that is under way answer now."""
        self._channel.tell("nothing")

    async def ping(self) -> None:
        """A request that only reads. As the first of a visit, it reopens a connection that has died while idle."""
        await self._channel.do("nothing")

    # Ending the bill.

    async def set_self_stop(self, owner: str, after_s: float | None, instance: str, url: str) -> None:
        """Leave or update the watcher that stops the rental `instance` through the API at `url`. None removes it.

        Another owner's watcher stays as it is: removing it does nothing, and updating it is refused.
        """
        request = messages.SetSelfStop(view=self._view, owner=owner, after_s=after_s, instance=instance, url=url)
        await self._channel.do("set_self_stop", **request)

    # Revisions of pools.

    async def note_pools(self, notes: list[messages.PoolNote]) -> None:
        await self._channel.do("note_pools", **messages.NotePools(notes=notes))

    async def read_definition(self, pool: str, revision: str) -> bytes | None:
        request = messages.ReadDefinition(pool=pool, revision=revision)
        return (await self._channel.call("read_definition", replies.FileContent, 60, **request)).data

    async def stage(self, request: messages.PoolFiles) -> set[int]:
        """Like `compare`, but the host also keeps the files that differ, so that they can be put back."""
        return set(await self._channel.call("stage", list[int], _keeping_s(request["files"]), **request))

    async def restore(self, request: messages.Restore) -> replies.Restored:
        return await self._channel.call("restore", replies.Restored, _keeping_s(request["files"]), **request)

    async def describe_files(self, folder: str | None, names: list[str]) -> list[replies.FoundVersion | None]:
        request = messages.DescribeFiles(folder=folder, names=names)
        return await self._channel.call("describe_files", list[replies.FoundVersion | None], 600, **request)

    # Setups.

    async def is_set_up(self, spec: messages.LaunchSpec, files: list[messages.FileFacts]) -> bool:
        return await self._channel.call(
            "is_set_up", bool, _hashing_s(files), **messages.SetUp(spec=spec, files=files, wait_s=0)
        )

    async def set_up(
        self, spec: messages.LaunchSpec, files: list[messages.FileFacts], wait_s: float
    ) -> replies.SetupResult:
        request = messages.SetUp(spec=spec, files=files, wait_s=wait_s)
        return await self._channel.call("set_up", replies.SetupResult, wait_s, **request)

    # Jobs.

    async def free_port(self) -> int:
        """A port that is free, and that no task of the last count has been given. The host lock stays as it is."""
        kind: Any = Annotated[int, Meta(ge=1, le=65535)]
        port: int = await self._channel.call("free_port", kind)
        return port

    def stop_tasks(self, intents: dict[str, messages.Intent]) -> None:
        """Signal tasks of the last count. The next count shows whether they have ended."""
        self._channel.tell("stop_tasks", **messages.StopTasks(intents=intents))

    async def withdraw(self, owners: list[str], claim: str | None) -> list[str]:
        """Have the host start no more of these jobs' tasks by itself. Returns the keys that their shares had."""
        return await self._channel.call("withdraw", list[str], **messages.Withdraw(owners=owners, claim=claim))

    def forget_tasks(self, keys: list[str]) -> None:
        self._channel.tell("forget_tasks", **messages.ForgetTasks(keys=keys))

    async def set_claim(self, name: str, owner: str | None) -> None:
        await self._channel.do("claim", **messages.Claim(name=name, owner=owner))

    async def renew_claim(self, job: messages.JobIdentity, under_way: bool) -> None:
        """A claim keeps its host in use for a day after this, or not at all once its job has ended."""
        request = messages.RenewClaim(name=job["claim"], owner=job["owner"], under_way=under_way)
        await self._channel.do("renew_claim", **request)

    async def set_marker(self, workdir: str | None, stem: str, ending: str | None, text: str = "") -> None:
        """Leave the marker file `STEM.ENDING`. With no ending, remove both markers."""
        await self._channel.do("mark", **messages.Mark(workdir=workdir, stem=stem, ending=ending, text=text))

    async def find_missing(self, workdir: str | None, paths: list[str], globs: dict[str, str]) -> set[str]:
        """The paths that do not exist, or are empty."""
        request = messages.FindMissing(workdir=workdir, paths=paths, globs=globs)
        indices = set(await self._channel.call("missing", list[int], 300, **request))
        return {path for index, path in enumerate(paths) if index in indices}

    async def date_outputs(self, workdir: str | None, paths: list[str], globs: dict[str, str]) -> dict[str, int]:
        """When each path that exists and is not empty last changed, in nanoseconds by the host's clock."""
        request = messages.FindMissing(workdir=workdir, paths=paths, globs=globs)
        dates = await self._channel.call("date_outputs", list[int | None], 300, **request)
        return {path: date for path, date in zip(paths, dates, strict=False) if date is not None}

    async def read_results(self, keys: list[str], metrics: dict[str, str]) -> list[replies.TaskResult]:
        """What each of these ended tasks wrote to $FLEETCTL_RESULT, and the last match of each pattern in its log."""
        kind: Any = Annotated[list[replies.TaskResult], Meta(min_length=len(keys), max_length=len(keys))]
        request = messages.ReadResults(keys=keys, metrics=metrics)
        found: list[replies.TaskResult] = await self._channel.call("read_results", kind, 600, **request)
        return found

    async def read_rows(self, workdir: str | None, path: str) -> bytes | None:
        request = messages.ReadRows(workdir=workdir, path=path)
        return (await self._channel.call("read_rows", replies.FileContent, 60, **request)).data

    # Files.

    async def is_folder(self, path: str | None) -> bool:
        return await self._channel.call("is_folder", bool, **messages.Folder(path=path))

    async def measure_folders(self, patterns: list[str]) -> dict[str, int | None]:
        """The bytes on disk of each folder that exists, or None if that is unknown."""
        kind: Any = replies.FolderSizes
        request = messages.MeasureFolders(patterns=patterns)
        return dict(await self._channel.call("measure_folders", kind, 120, **request))

    def make_folder(self, path: str | None) -> None:
        self._channel.tell("make_folder", **messages.Folder(path=path))

    async def compare(self, folder: str | None, files: list[messages.FileFacts]) -> set[int]:
        """The positions of the files that the host lacks, or has with other content."""
        request = messages.Compare(folder=folder, files=files)
        return set(await self._channel.call("compare", list[int], _hashing_s(files), **request))

    async def lease_files(self, request: messages.LeaseFiles) -> replies.Leased:
        """Keep other jobs from changing these files, and compare them. The lease ends with the connection."""
        return await self._channel.call("lease_files", replies.Leased, _hashing_s(request["files"]), **request)

    def release_files(self, owner: str) -> None:
        self._channel.tell("release_files", **messages.ReleaseFiles(owner=owner))

    async def put(
        self, folder: str | None, chunks: list[messages.Chunk], largest_bytes: int, more: bool = False
    ) -> None:
        """`largest_bytes` is the size of the largest file that these chunks may complete. The host hashes it."""
        takes_s = sum(len(chunk["data"]) for chunk in chunks) / _SLOWEST_BYTES_PER_S
        takes_s += len(chunks) / 50 + largest_bytes / _HASHED_BYTES_PER_S
        await self._channel.call("put", _NO_REPLY, takes_s, **messages.Put(folder=folder, chunks=chunks, more=more))

    async def find(self, pattern: str, limit: int, whole: bool = False) -> list[replies.FoundFile]:
        """With `whole`, a glob also matches dot files and follows `**`, and no unreadable folder is passed over."""
        kind: Any = Annotated[list[replies.FoundFile], Meta(max_length=limit)]
        request = messages.Find(pattern=pattern, whole=whole)
        found: list[replies.FoundFile] = await self._channel.call("find", kind, 600, **request)
        return found

    async def digests(self, indices: list[int], size: int) -> list[str]:
        """The hashes of files from the last `find`, which have `size` bytes in all."""
        kind: Any = Annotated[list[str], Meta(min_length=len(indices), max_length=len(indices))]
        takes_s = size / _HASHED_BYTES_PER_S + len(indices) / 100
        found: list[str] = await self._channel.call("digests", kind, takes_s, **messages.Get(indices=indices))
        return found

    async def find_outputs(self, workdir: str | None, path: str, glob: str | None) -> replies.FoundOutputs | None:
        """The files of a job's `collect` path, or None if there is no such path. It counts as a `find`."""
        kind: Any = replies.FoundOutputs | None
        request = messages.FindOutputs(workdir=workdir, path=path, glob=glob)
        found: replies.FoundOutputs | None = await self._channel.call("find_outputs", kind, 600, **request)
        return found

    async def digest_outputs(self, outputs: dict[int, replies.FoundOutput]) -> dict[int, str]:
        """The hashes of those files from the last `find_outputs` that have not changed since."""
        kind: Any = Annotated[list[str | None], Meta(min_length=len(outputs), max_length=len(outputs))]
        takes_s = sum(output.file.size for output in outputs.values()) / _HASHED_BYTES_PER_S + len(outputs) / 100
        request = messages.DigestOutputs(files=[(index, output.stamp) for index, output in outputs.items()])
        found: list[str | None] = await self._channel.call("digest_outputs", kind, takes_s, **request)
        return {index: digest for index, digest in zip(outputs, found, strict=True) if digest}

    async def seal(self, pattern: str) -> str:
        """A hash that changes when any file that a whole `find` would list is added, removed or written."""
        return await self._channel.call("seal", str, 600, **messages.Seal(pattern=pattern))

    def get(self, indices: list[int]) -> AsyncGenerator[replies.FileChunk]:
        """The content of files from the last `find`."""
        return self._channel.events("get", replies.FileChunk, **messages.Get(indices=indices))

    # Logs, commands and checks.

    def logs(self, request: messages.Logs) -> AsyncGenerator[replies.LogLines]:
        """The logs of workers and tasks from the last count."""
        return self._channel.events("logs", replies.LogLines, None if request["follow"] else 60, **request)

    async def run(self, command: messages.CommandSpec, timeout_s: float) -> replies.CommandResult:
        request = messages.Run(command=command, timeout_s=timeout_s)
        return await self._channel.call("run", replies.CommandResult, timeout_s, **request)

    async def checkup(self) -> replies.HostFacts:
        return await self._channel.call("checkup", replies.HostFacts)
