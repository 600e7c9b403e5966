"""How the command line follows a job while it runs."""

from collections.abc import Callable

from msgspec import Struct


class Progress(Struct, frozen=True):
    label: str
    counts: dict[str, int]
    """The number of tasks in each state."""
    then: str | None
    """The state of the `then` task, if the job has one."""
    remaining_s: float | None
    waiting_for: list[str]


class Hooks(Struct):
    on_progress: Callable[[Progress], None] | None = None
    on_begun: Callable[[str], None] | None = None
    """Called with the job's name, once the job has been checked and stored."""
    patience_s: float | None = None
    """How long to wait for silent hosts once nothing else is left to do. None is twice their timeout."""
