"""A running worker's log as one stream of bytes, with what is known about when each part of it was written.

A keeper's timeline is the best source. A worker that has none was adopted, or started by release 0.1.0. For it there
are the start of its run, the times of its files, and a timeline to which the agent adds a mark whenever it looks.
"""

from __future__ import annotations

import json
import os
import stat
import struct
import time

from . import procs, timeline
from .logfile import NOTE
from .records import remove

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .census import LocalOccupant
    from .records import Records
    from .timeline import Mark

_KEPT_S = 3600
"""How long the timeline of a worker that has ended is kept, at the least."""
_AT_FDCWD, _STATX_BTIME = -100, 0x800


class Point:
    """The log ended at `position` from `longest_s` ago until `shortest_s` ago."""

    def __init__(self, position: int, shortest_s: float, longest_s: float) -> None:
        self.position = position
        self.shortest_s = shortest_s
        self.longest_s = longest_s

    def age_nearest(self, wanted_s: float) -> float:
        return max(self.shortest_s, min(wanted_s, self.longest_s))


def _parse_header(data: bytes) -> Json:
    try:
        header = json.loads(data[: timeline.HEADER_BYTES])
    except ValueError:
        return {}
    return header if isinstance(header, dict) else {}


def read_timeline(path: str, owner: object) -> tuple[Json, list[Mark]]:
    """The header and the marks, oldest first. Both are empty if the file is missing, damaged or another run's."""
    data = procs.read(path)
    header = _parse_header(data)
    if len(data) != timeline.FILE_BYTES or header.get("owner") != owner:
        return {}, []
    marks = {*timeline.MARK.iter_unpack(data[timeline.HEADER_BYTES :]), tuple(header.get("first", [0] * 5))}
    now = time.monotonic()
    return header, sorted(mark for mark in marks if mark[2] and -1e10 < mark[1] <= mark[0] <= now)


def departures(records: Records, present: set[str], window_s: float, tidy: bool) -> list[tuple[Json, float]]:
    """For each worker that ended within the window, its timeline's header and how long ago that was last written.

    With `tidy`, the timelines of workers that ended long ago are deleted.
    """
    folder, found = os.path.dirname(records.timeline_path("")), []
    try:
        for name in os.listdir(folder):
            if name.rpartition(".")[0] not in present:
                age_s = time.time() - os.stat(f"{folder}/{name}").st_mtime
                if age_s < window_s:
                    found.append((_parse_header(procs.read(f"{folder}/{name}")), age_s))
                elif tidy and age_s > _KEPT_S:
                    remove(f"{folder}/{name}")
    except OSError:
        pass
    return found


def _created_at(path: str) -> float | None:
    """When the file was made. Python's `stat` does not tell on Linux, and not every file system knows."""
    try:
        import ctypes

        info = ctypes.create_string_buffer(256)
        failed = ctypes.CDLL(None).statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, info)
    except (ImportError, AttributeError, OSError):
        return None
    known, seconds, nanoseconds = struct.unpack_from("=I76xqI", info.raw)
    return None if failed or not known & _STATX_BTIME else float(seconds + nanoseconds / 1e9)


def _appends(pid: int) -> bool:
    """Whether the process's output goes to a file that was opened with `>>`, and so may hold earlier runs."""
    flags = procs.read(f"/proc/{pid}/fdinfo/1").partition(b"flags:")[2].split()
    return not flags or bool(int(flags[0], 8) & os.O_APPEND)


class LogHistory:
    """Positions count from the start of the rotated file, if there is one. It must be closed."""

    def __init__(self, records: Records, worker: LocalOccupant) -> None:
        self._worker = worker
        self._files: list[tuple[int, os.stat_result, int]] = []
        """The descriptor, the facts and the first position of each file."""
        self._looks_path = records.timeline_path(worker.observed["name"], "looks")
        record = worker.record
        # The marks are read first, so that none is newer than the sizes of the files.
        header, marks = read_timeline(records.timeline_path(worker.observed["name"]), record["launch"])
        self.size = 0
        if record["log"]:
            for path in [record["log"]] if record.get("adopted") else [record["log"] + ".1", record["log"]]:
                self._open(path)
        self._now, self._wall_now = time.monotonic(), time.time()
        self.marked = bool(marks and worker.keeper)
        """Its keeper keeps a timeline."""
        self.dropping = bool(header.get("dropping"))
        self.run_start: Point | None = None
        """Where its present run began, if that is still in the log."""
        self.points: list[Point] = []
        self.start = 0
        """What lies before this position is the output of some earlier worker."""
        self.readable = bool(self._files)
        if self.readable:
            self.run_start = self._find_run_start()
            self.points = self._from_keeper(marks, header) if self.marked else self._without_keeper()

    def _open(self, path: str) -> None:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return
        info = os.fstat(descriptor)
        if not stat.S_ISREG(info.st_mode):
            os.close(descriptor)
            return
        self._files.append((descriptor, info, self.size))
        self.size += info.st_size

    def close(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)

    @property
    def descriptors(self) -> list[int]:
        return [descriptor for descriptor, _, _ in self._files]

    @property
    def latest_file(self) -> os.stat_result:
        return self._files[-1][1]

    def read(self, start: int, end: int) -> bytes:
        data = b""
        for descriptor, info, first in self._files:
            low, high = max(0, start - first), min(info.st_size, end - first)
            data += os.pread(descriptor, high - low, low) if low < high else b""
        return data

    def written_at(self, position: int) -> float:
        """The earliest time, by the host's wall clock, at which the log is known to have reached this position."""
        ages = [point.longest_s for point in self.points if position <= point.position < self.size]
        return self._wall_now - max(ages) if ages and self.marked else self.latest_file.st_mtime

    def position_of(self, inode: int, offset: int) -> int | None:
        found = (first + offset for _, info, first in self._files if info.st_ino == inode and offset <= info.st_size)
        return next(found, None)

    def place_of(self, position: int) -> tuple[int, int]:
        """The inode and the offset of a position. Unlike the position, they outlast a rotation."""
        _, info, first = next((file for file in self._files if position <= file[2] + file[1].st_size), self._files[-1])
        return info.st_ino, position - first

    def _points(self, marks: list[Mark]) -> list[Point]:
        serials = {inode: serial for _, _, serial, inode, _ in marks}
        points = []
        for at, wrote_at, serial, inode, offset in marks:
            position = self.position_of(inode, offset)
            if position is not None and serial == serials[inode] and serial >= marks[-1][2] - 1:
                points.append(Point(position, self._now - at, self._now - wrote_at))
        return points

    def _find_run_start(self) -> Point | None:
        record, pid = self._worker.record, self._worker.observed["pid"]
        age_s = self._worker.observed["age_s"] or 0
        if record.get("adopted"):
            created_at = _created_at(record["log"])
            if created_at is not None and created_at >= self._wall_now - age_s - 5:
                age_s = min(age_s, self._wall_now - created_at)
            elif _appends(pid):
                return None
            return Point(0, age_s, age_s)
        position = self.position_of(*record.get("run_log") or (0, 0))
        if position is None:
            return None
        # The keeper's own line shows that this is still the same file.
        line = self.read(position, position + 100).lstrip(b"\n").partition(b"\n")[0]
        age_s = self._wall_now - record["ran_at"]
        return Point(position, age_s, age_s) if line.startswith(NOTE.encode()) and b"started, pid" in line else None

    def _from_keeper(self, marks: list[Mark], header: Json) -> list[Point]:
        points = self._points(marks)
        if points and "first" in header and self._now - header["first"][0] == points[0].shortest_s:
            self.start = points[0].position
        # Any write that followed the last mark by a second would have made another.
        return [*points, Point(self.size, 0, max(0, self._now - marks[-1][0] - 1))]

    def _without_keeper(self) -> list[Point]:
        age_s = self._worker.observed["age_s"] or 0
        points = self._points(read_timeline(self._looks_path, self._looks_owner())[1])
        if self.run_start:
            self.start = self.run_start.position
            points.append(self.run_start)
        for _, info, first in self._files:
            quiet_s = self._wall_now - info.st_mtime
            if first + info.st_size == self.size:
                points.append(Point(self.size, 0, min(quiet_s, age_s)))
            elif quiet_s < age_s:
                points.append(Point(info.st_size, quiet_s, quiet_s))
        return points

    def _looks_owner(self) -> list[object]:
        rotated_at = self._files[0][1].st_mtime if len(self._files) > 1 else None
        return [procs.boot_id(), self._worker.record["roots"][:1], self.latest_file.st_ino, rotated_at]

    def note_look(self) -> None:
        """Mark the log's present size, for later counts of a worker whose keeper does not."""
        info, observed, owner = self.latest_file, self._worker.observed, self._looks_owner()
        marks = read_timeline(self._looks_path, owner)[1]
        previous_at = marks[-1][0] if marks and marks[-1][4] <= info.st_size else None
        quiet_s = max(0, min(self._wall_now - info.st_mtime, observed["age_s"] or 0))
        try:
            descriptor = timeline.open_timeline(self._looks_path)
            try:
                if previous_at is None:
                    timeline.begin(descriptor, timeline.header_for(owner, observed["gpus"]))
                mark = (self._now, self._now - quiet_s, 1, info.st_ino, info.st_size)
                timeline.add_mark(descriptor, mark, previous_at)
            finally:
                os.close(descriptor)
        except OSError:
            pass  # The rate is then taken from the start of the run.
