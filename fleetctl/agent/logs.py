"""Sending the logs of workers and tasks to the controller."""

from __future__ import annotations

from .census import LocalOccupant
from .tail import Follower, last_lines, size_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .census import Census
    from .link import Link
    from .messages import LogLines, Logs

_LINES_PER_FRAME = 200


def send_logs(link: Link, census: Census, request: Logs) -> None:
    """Send the end of each log. With `follow`, go on until the next request arrives."""
    pattern, followers = request["pattern"], {}
    occupants = {**{task.observed["name"]: task for task in census.tasks.values()}, **census.workers}
    for name in request["names"]:
        given = request["paths"].get(name)
        occupant = LocalOccupant({}, {"log": given}, set()) if given else occupants[name]
        path = occupant.record.get("log")
        # An adopted worker's log is not masked, and its secrets can be read only while its process lives.
        if not path or (occupant.record.get("unmasked") and not occupant.pids):
            _send(link, {"worker": name, "lines": None})
            continue
        end = size_of(path)
        _send_lines(link, name, last_lines(path, end, request["lines"], pattern, occupant.secrets))
        if request["follow"]:
            followers[name] = Follower(path, end, pattern, occupant.secrets)
    while followers and not link.interrupted:
        fresh = {name: follower.poll() for name, follower in followers.items()}
        for name, lines in fresh.items():
            _send_lines(link, name, lines)
        link.pause(0.01 if any(fresh.values()) else 0.1)
    for follower in followers.values():
        follower.close()


def _send_lines(link: Link, name: str, lines: list[str]) -> None:
    for start in range(0, len(lines), _LINES_PER_FRAME):
        _send(link, {"worker": name, "lines": lines[start : start + _LINES_PER_FRAME]})


def _send(link: Link, event: LogLines) -> None:
    link.send("event", event)
    link.pause(0)
