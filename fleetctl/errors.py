"""Failures that a person can fix. The CLI prints them without a traceback."""

from fleetctl.report import Problem


class FleetError(Exception):
    """Something could not be done: `message` says why, and `fix` what to do about it."""

    def __init__(self, code: str, message: str, fix: str | None = None) -> None:
        super().__init__(f"{message}\n  fix: {fix}" if fix else message)
        self.code = code
        self.message = message
        self.fix = fix

    def problem(self, host: str | None = None) -> Problem:
        return Problem(self.code, self.message, host, self.fix)


class UsageError(FleetError):
    """The inventory or the arguments are wrong, and nothing was done."""
