"""The requests that need no count of the host: files, setups, commands and checks.

Each method `do_NAME` answers the request NAME. It imports what it needs, so that a plain count pays for none of it.
"""

from __future__ import annotations

import os

from . import activity
from .environment import host_path
from .records import Records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import messages
    from .leases import Leases
    from .link import Link
    from .locks import Locks
    from .transfer import Receiver


class Requests:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.records = Records()
        self.activity = activity.Activity()
        self.receiver: Receiver | None = None
        self._locks: Locks | None = None
        self._leases: Leases | None = None
        self._found: list[tuple[str, int]] = []
        """The path and size of each file in the reply to the last `find`."""
        self._setups_left_running: dict[str, str] = {}

    @property
    def locks(self) -> Locks:
        from .locks import Locks

        self._locks = self._locks or Locks(self.records.folder)
        return self._locks

    @property
    def leases(self) -> Leases:
        from .leases import Leases

        self._leases = self._leases or Leases(self.link)
        return self._leases

    def do_nothing(self, _: messages.Empty) -> None:
        """Its arrival ends a watch, and its answer shows that the connection works."""

    def do_checkup(self, _: messages.Empty) -> messages.HostFacts:
        from .checkup import examine

        return examine(self.records.folder)

    def do_run(self, request: messages.Run) -> messages.CommandResult:
        from .command import run

        self.activity.begin(activity.EXEC)
        return run(self.link, request["command"], request["timeout_s"])

    # Files.

    def do_is_folder(self, request: messages.Folder) -> bool:
        return os.path.isdir(host_path(request["path"]))

    def do_measure_folders(self, request: messages.MeasureFolders) -> dict[str, int | None]:
        from .folder_sizes import measure

        return measure(self.link, request["patterns"])

    def do_make_folder(self, request: messages.Folder) -> None:
        from .setups import make_folder

        make_folder(request["path"])

    def do_compare(self, request: messages.Compare) -> list[int]:
        from .transfer import differs

        base = host_path(request["folder"])
        return [i for i, file in enumerate(request["files"]) if differs(self.link, f"{base}/{file['name']}", file)]

    def do_put(self, request: messages.Put) -> None:
        from .transfer import Receiver

        self.activity.begin(activity.PUSH)
        self.receiver = self.receiver or Receiver(self.link, self.leases.note_write)
        for chunk in request["chunks"]:
            self.receiver.put(f"{host_path(request['folder'])}/{chunk['name']}", chunk)
            self.link.pause(0)
        self.activity.continues = request["more"]

    def do_find(self, request: messages.Find) -> list[messages.FoundFile]:
        from .transfer import list_files

        self.activity.begin_reading(copies=False)
        found = list_files(self.link, request["pattern"], request["whole"])
        self._found = [(path, file["size"]) for path, file in found]
        return [file for _, file in found]

    def do_find_outputs(self, request: messages.FindOutputs) -> messages.FoundOutputs | None:
        from .collecting import find

        self.activity.begin_reading(copies=False)
        paths, found = find(self.link, request)
        self._found = [(path, output["file"]["size"]) for path, output in zip(paths, found["files"] if found else [])]
        return found

    def do_digest_outputs(self, request: messages.DigestOutputs) -> list[str | None]:
        from .collecting import digest_if_unchanged

        return [digest_if_unchanged(self.link, self._found[index][0], stamp) for index, stamp in request["files"]]

    def do_get(self, request: messages.Get) -> None:
        from .transfer import read_chunks

        self.activity.begin_reading(copies=True)
        for index in request["indices"]:
            for data in filter(None, read_chunks(*self._found[index])):
                self._send_chunk({"index": index, "data": data})
            self._send_chunk({"index": index, "data": None})

    def do_digests(self, request: messages.Get) -> list[str]:
        from .transfer import file_digest

        digests = []
        for index in request["indices"]:
            self.link.pause(0)
            digests.append(file_digest(self._found[index][0], lambda: self.link.pause(0)))
        return digests

    def do_seal(self, request: messages.Seal) -> str:
        from .transfer import seal

        return seal(self.link, request["pattern"])

    def _send_chunk(self, chunk: messages.FileChunk) -> None:
        self.link.send("event", chunk)
        self.link.pause(0)

    # Revisions of pools.

    def do_note_pools(self, request: messages.NotePools) -> None:
        from .pool_history import take_notes

        take_notes(self.link, self.locks, request["notes"])

    def do_read_definition(self, request: messages.ReadDefinition) -> messages.FileContent:
        from .pool_history import read_definition

        return {"data": read_definition(request["pool"], request["revision"])}

    def do_stage(self, request: messages.PoolFiles) -> list[int]:
        from .pool_files import Workdir

        if not request["dry_run"]:
            self.activity.begin(activity.PUSH)
        return Workdir(self.link, self.locks, request, self.leases.note_write).stage()

    def do_restore(self, request: messages.Restore) -> messages.Restored:
        from .pool_files import Workdir

        if not request["dry_run"]:
            self.activity.begin(activity.PUSH)
        return Workdir(self.link, self.locks, request, self.leases.note_write).restore(request)

    def do_describe_files(self, request: messages.DescribeFiles) -> list[messages.FoundVersion | None]:
        from .pool_files import found_at

        return [found_at(self.link, f"{host_path(request['folder'])}/{name}") for name in request["names"]]

    # Setups.

    def do_is_set_up(self, request: messages.SetUp) -> bool:
        from .setups import is_done, remember_edits

        remember_edits(self.link, request["spec"], request["files"])
        return is_done(self.link, request["spec"])

    def do_set_up(self, request: messages.SetUp) -> messages.SetupResult:
        from .setups import ensure, make_folder, remember_edits

        self.activity.begin(activity.SETUP)
        make_folder(request["spec"]["workdir"])
        result = ensure(self.link, self.locks, request["spec"], request["wait_s"], self._setups_left_running)
        remember_edits(self.link, request["spec"], request["files"])
        return result

    # Jobs.

    def do_forget_tasks(self, request: messages.ForgetTasks) -> None:
        from .tasks import forget

        forget(self.locks, request["keys"])

    def do_read_results(self, request: messages.ReadResults) -> list[messages.TaskResult]:
        from .task_results import read

        return read(self.link, request)

    def do_release_files(self, request: messages.ReleaseFiles) -> None:
        self.leases.release(request["owner"])

    def do_claim(self, request: messages.Claim) -> None:
        from .claims import set_claim

        set_claim(request["name"], request["owner"])

    def do_renew_claim(self, request: messages.RenewClaim) -> None:
        from .claims import renew

        renew(request["name"], request["owner"], request["under_way"])

    def do_missing(self, request: messages.FindMissing) -> list[int]:
        from .outputs import missing

        return missing(self.link, request)

    def do_date_outputs(self, request: messages.FindMissing) -> list[int | None]:
        from .outputs import dates

        return dates(self.link, request)

    def do_read_rows(self, request: messages.ReadRows) -> messages.FileContent:
        from .tasks import read_rows

        return {"data": read_rows(request["workdir"], request["path"])}

    def do_mark(self, request: messages.Mark) -> None:
        from .tasks import mark

        mark(request["workdir"], request["stem"], request["ending"], request["text"])
