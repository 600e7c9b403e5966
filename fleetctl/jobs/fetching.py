"""Fetching one of a job's `collect` paths from one host. Each copy is compared with the host's file, and flushed."""

import asyncio
import collections
import contextlib
import functools
import glob
import itertools
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from fleetctl import files
from fleetctl.agent.collecting import stamp_of
from fleetctl.agent.transfer import file_digest
from fleetctl.errors import FleetError
from fleetctl.inventory.expansion import fill_path
from fleetctl.inventory.program import digest
from fleetctl.inventory.template import fill, placeholders
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.merging import Merge, flush
from fleetctl.model import Host
from fleetctl.remote import copy
from fleetctl.remote.client import AgentClient
from fleetctl.remote.launch_spec import workdir_of
from fleetctl.remote.pull_folder import path_inside
from fleetctl.remote.replies import FoundOutput, FoundOutputs
from fleetctl.store import collected, trees
from fleetctl.store.tasks import THEN, TaskEntry
from fleetctl.text import some
from fleetctl.transport.channel import Refused
from fleetctl.transport.frames import garbled

_TRIES = 3
"""A running task may delete or rewrite a file between the listing and the copy."""


class OutputPath(Struct, frozen=True):
    """A rule of `collect`, with a task's values filled in."""

    rule: str
    """Its `from`, as it is written."""
    workdir: str | None
    path: str
    """The part of `from` before the first folder or name with a wildcard."""
    glob: str | None
    to: Path | None

    def __str__(self) -> str:
        return os.path.normpath(os.path.join(self.path, self.glob or ""))

    async def find(self, agent: AgentClient) -> FoundOutputs | None:
        return await agent.find_outputs(self.workdir, self.path, self.glob)


class Fetched(Struct, frozen=True):
    listed: list[FoundOutput]
    folder: Path
    unfinished: list[str]
    """The names of the files that were left out, because they are being written."""


def output_paths(job: ActiveJob, task: TaskEntry, host: Host) -> list[OutputPath]:
    resolved = job.resolved_at(task.revision)
    values, paths = resolved.values(task, job.board.counts.total(), host.name), []
    for rule in resolved.job.collect:
        known = {*values, *resolved.job.written_columns} if task.number == THEN else values
        if any(name not in values for text in rule.templates for name in placeholders(text, known)):
            continue  # `then` has no row.
        parts = rule.remote.split("/")
        fixed = list(itertools.takewhile(lambda part: not re.search(r"[*?[]", part), parts))
        path = fill_path("/".join([*fixed, ""]), values) if fixed else "."
        # A `~` in a value is text, as it is in the command.
        path = f"./{path}" if path.startswith("~") and rule.remote.startswith("{") else path
        pattern = fill("/".join(parts[len(fixed) :]), values, glob.escape) or None
        to = Path(files.under(resolved.folder, fill_path(rule.folder, values))) if rule.folder else None
        paths.append(OutputPath(rule.remote, workdir_of(resolved.job, host), path, pattern, to))
    return paths


class Fetcher:
    """It fetches for one job, from any number of hosts at once."""

    def __init__(self, job: ActiveJob, for_release: bool = False) -> None:
        """A release compares every file's hash, even if the file has been fetched before."""
        self._job = job
        self._for_release = for_release
        self._turns = collections.defaultdict[str, asyncio.Lock](asyncio.Lock)
        """Hosts that share a folder take turns, so that an older state of a file never replaces a newer one."""
        self._shipped: dict[str, set[tuple[str, str]]] = {}

    @functools.cached_property
    def record(self) -> collected.Collected:
        return collected.read(self._job.entry.owner)

    def save(self) -> None:
        collected.write(self._job.entry.owner, self.record)

    def folder_of(self, path: OutputPath, found: FoundOutputs) -> Path:
        same_place = self._job.resolved.folder / path.path
        return path.to or (same_place if found.is_folder else same_place.parent)

    async def fetch(self, agent: AgentClient, path: OutputPath, note: Callable[[str], None]) -> Fetched | None:
        """Returns None if the host has no such path. `note` is told of files that are kept under another name."""
        for _ in range(_TRIES - 1):
            with contextlib.suppress(Refused):
                fetched = await self._fetch(agent, path, note)
                if not fetched or len(fetched.unfinished) <= sum(output.is_open for output in fetched.listed):
                    return fetched
        return await self._fetch(agent, path, note)

    async def _fetch(self, agent: AgentClient, path: OutputPath, note: Callable[[str], None]) -> Fetched | None:
        if (found := await path.find(agent)) is None:
            return None
        self.record.found.add(path.rule)
        folder, merge = self.folder_of(path, found), Merge(self.record, found.origin)
        try:
            async with self._turns[found.origin]:
                unfinished = await self._merge(agent, found, folder, merge)
                await asyncio.to_thread(flush, merge.touched)
        except OSError as error:
            raise files.cannot_write(Path(error.filename2 or error.filename or folder), error) from None
        finally:
            if kept := [os.path.relpath(one, self._job.resolved.folder) for one in merge.kept]:
                note(f"Different files had the same name, so the older of each pair is kept as {some(kept, 3)}.")
                if self._job.board.counts.total() > 1:
                    note(
                        "Tasks on one host that write to one path overwrite each other. If these do, put {task} in it."
                    )
        return Fetched(found.files, folder, unfinished)

    async def _merge(self, agent: AgentClient, found: FoundOutputs, folder: Path, merge: Merge) -> list[str]:
        """Returns the names of the files that are being written."""
        new, places = dict[int, FoundOutput](), dict[int, Path]()
        for index, output in enumerate(found.files):
            if not index % 200:
                await asyncio.sleep(0)
            if output.file.kind != "file" or _is_a_copy(output, folder):
                continue
            if self._for_release or not merge.knows(folder / output.file.name, output):
                new[index], places[index] = output, path_inside(folder, output.file.name)
        closed = {index: output for index, output in new.items() if not output.is_open}
        digests, wanted = await agent.digest_outputs(closed) if closed else {}, dict[int, FoundOutput]()
        shipped = self._shipped_files()
        for index, hashed in digests.items():
            # A file that the job itself sent is no output. The one here may have been edited since.
            is_input = (os.path.normpath(f"{found.place}/{new[index].file.name}"), hashed) in shipped
            if not (is_input and places[index].exists()) and not await merge.has(places[index], new[index], hashed):
                wanted[index] = new[index]
        changed = await self._download(agent, found.origin, wanted, places, digests, folder, merge) if wanted else []
        return [new[index].file.name for index in (*(new.keys() - digests.keys()), *changed)]

    async def _download(
        self,
        agent: AgentClient,
        origin: str,
        wanted: dict[int, FoundOutput],
        places: dict[int, Path],
        digests: dict[int, str],
        folder: Path,
        merge: Merge,
    ) -> list[int]:
        """Returns the positions of the files that changed on the way."""
        folder.mkdir(parents=True, exist_ok=True)
        # The name is the same at the next try, which so removes a draft that a killed controller left.
        draft, changed = folder / f".fleetctl-{digest(self._job.entry.owner, origin, self._for_release)}", []
        draft.unlink(missing_ok=True)
        if sum(output.file.size for output in wanted.values()) > shutil.disk_usage(folder).free:
            raise FleetError("disk_full", f"they would not fit in {folder}", "free some space there")
        try:
            async with contextlib.aclosing(agent.get(list(wanted))) as chunks:
                for index, output in wanted.items():
                    await copy.receive(chunks, index, output.file, draft)
                    if await asyncio.to_thread(file_digest, str(draft)) != digests[index]:
                        changed.append(index)
                    elif not await merge.has(places[index], output, digests[index]):
                        merge.put(draft, places[index], output, digests[index])
                    draft.unlink(missing_ok=True)
                if await anext(chunks, None):
                    raise garbled("is not the files that it announced")
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
        return changed

    def _shipped_files(self) -> set[tuple[str, str]]:
        """The name and the hash of each file of the job's revisions."""
        for tree in {revision.tree for revision in self._job.entry.revisions.values()} - self._shipped.keys():
            with contextlib.suppress(FleetError):
                self._shipped[tree or ""] = {(file.name, file.digest) for file in trees.load(tree)} if tree else set()
        return set().union(*self._shipped.values())


def _is_a_copy(output: FoundOutput, folder: Path) -> bool:
    """On `local`, or with a shared home, `to` may lie inside `from`. Its files are not copied into it once more."""
    path = Path(output.file.real_path or output.file.path)
    with contextlib.suppress(OSError):
        return output.stamp == stamp_of(path.stat()) and path.is_relative_to(folder.resolve())
    return False
