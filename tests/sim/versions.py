"""What tells one version of a pool or a job from another, and what each version does when it runs.

A release is a word such as `7-crash`: a number that no other release has, and a behaviour. It is the whole content of
a file, or the last word of a command.
"""

from typing import NamedTuple

GOOD = "good"
CRASHES = "crash"
QUITS = "quit"
"""It exits with status 0 at once, and has done nothing."""
CRASHES_LATE = "late"
"""It crashes soon after it has printed its `ready` line."""


class Version(NamedTuple):
    argument: str | None
    """The release that is named in the command."""
    variable: str | None
    """The value of VERSION in the environment."""
    files: tuple
    """The content of each file, with None for one that is missing."""

    @property
    def behaviour(self):
        if None in self.files:
            return CRASHES
        behaviours = (release.rpartition("-")[2] for release in (*self.files, self.argument) if release)
        return next((behaviour for behaviour in behaviours if behaviour != GOOD), GOOD)
