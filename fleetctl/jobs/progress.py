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
    on_note: Callable[[str], None] | None = None
    """Called with each note that should not wait for the report."""
    detach: bool = False
    """Once a task has started, or the job has good reason to wait, it is left to the background scheduler."""
    lazy_tasks: bool = False
    """The report's `tasks` are made as they are read. They are then no tuple, so this is only for printing them."""
