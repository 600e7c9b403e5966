"""Sending the logs of workers and tasks to the controller."""

from __future__ import annotations

import os

from .census import LocalOccupant
from .follower import Follower
from .logfile import NOTE
from .patterns import Pattern, PatternError
from .tail import last_lines, size_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .census import Census
    from .link import Link
    from .messages import LogLines, Logs, Problem

_LINES_PER_FRAME = 200


def send_logs(link: Link, census: Census, request: Logs) -> None:
    """Send the end of each log. With `follow`, go on until the next request arrives."""
    pattern = Pattern(link, "--grep", request["pattern"]) if request["pattern"] else None
    followers = {}
    occupants = {**{task.observed["name"]: task for task in census.tasks.values()}, **census.workers}
    for name in request["names"]:
        given = request["paths"].get(name)
        occupant = LocalOccupant({}, {"log": given}, set()) if given else occupants[name]
        path = occupant.record.get("log")
        # An adopted worker's log is not masked, and its secrets can be read only while its process lives.
        if not path or (occupant.record.get("unmasked") and not occupant.pids):
            _send(link, {"worker": name, "lines": None})
            continue
        if not (request["follow"] or pattern or occupant.pids or any(map(os.path.lexists, (path, path + ".1")))):
            _send_lines(link, name, [f"{NOTE}] this log is gone; `fleetctl clean` removes old ones"])
            continue
        end = size_of(path)
        # The follower opens the file first, because the log may be rotated while these lines are being sent.
        if request["follow"]:
            followers[name] = Follower(path, end, occupant.secrets)
        try:
            _send_lines(link, name, last_lines(path, end, request["lines"], pattern, occupant.secrets))
        except PatternError as error:
            _give_up(link, name, followers, error)
    while followers and not link.interrupted:
        busy = False
        for name, follower in list(followers.items()):
            lines = follower.poll()
            busy |= bool(lines)
            try:
                _send_lines(link, name, pattern.select(lines) if pattern else lines)
            except PatternError as error:
                _give_up(link, name, followers, error)
            while follower.gaps:
                _send(link, {"worker": name, "lines": [], "problem": _gap_problem(follower.gaps.pop(0))})
        link.pause(0.01 if busy else 0.1)
    for follower in followers.values():
        follower.close()


def _give_up(link: Link, name: str, followers: dict[str, Follower], error: PatternError) -> None:
    _send(link, {"worker": name, "lines": [], "problem": error.problem})
    if name in followers:
        followers.pop(name).close()


def _gap_problem(size: int | None) -> Problem:
    what = "some output may have been" if size is None else f"{size:,} bytes of output were"
    message = f"{what} dropped here, because the log was rotated faster than it was read"
    return {"code": "log_gap", "message": message, "fix": "narrow it with --grep, or set `log:`, which is not rotated"}


def _send_lines(link: Link, name: str, lines: list[str]) -> None:
    for start in range(0, len(lines), _LINES_PER_FRAME):
        _send(link, {"worker": name, "lines": lines[start : start + _LINES_PER_FRAME]})


def _send(link: Link, event: LogLines) -> None:
    link.send("event", event)
    link.pause(0)
