"""The code that runs on a host. It is sent over the connection, and nothing is installed.

It must run on Python 3.8 with the standard library and pynvml alone, and it imports nothing from the rest of
fleetctl. Every import costs time on every host and memory in every keeper, so `typing` is for the checker only.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict

    from .messages import Problem

    Json = Dict[str, Any]


class RequestError(Exception):
    """A request cannot be carried out. The user sees it as a problem of this host."""

    def __init__(self, code: str, message: str, fix: str) -> None:
        super().__init__(message)
        self.problem: Problem = {"code": code, "message": message, "fix": fix}
