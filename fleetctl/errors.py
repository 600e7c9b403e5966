"""Failures that a person can fix. The CLI prints them without a traceback."""

from fleetctl.report import Problem
from fleetctl.text import encodable


class FleetError(Exception):
    """Something could not be done: `message` says why, and `fix` what to do about it."""

    def __init__(self, code: str, message: str, fix: str | None = None) -> None:
        # They may quote an argument or a path, and they go into JSON.
        message, fix = encodable(message), fix and encodable(fix)
        super().__init__(f"{message}\n  fix: {fix}" if fix else message)
        self.code = code
        self.message = message
        self.fix = fix

    def problem(self, host: str | None = None) -> Problem:
        return Problem(self.code, self.message, host, self.fix)


class UsageError(FleetError):
    """The inventory or the arguments are wrong, and nothing was done."""
