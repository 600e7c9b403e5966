"""A task as the job store keeps it. The names of these structs' fields are part of the stored format."""

from typing import Any

from msgspec import Struct, field

from fleetctl.inventory.rows import Row
from fleetctl.report import Outputs, Problem

THEN = -1
"""The number of the task that runs after all the others."""


class Attempt(Struct, kw_only=True, omit_defaults=True):
    """A start whose end we have not seen."""

    key: str
    host: str
    instance: str | None = None
    gpus: tuple[int, ...] = ()
    revision: str | None = None
    task_count: int | None = None
    values: Row | None = None
    """Those that it began with, if its task has others now."""
    stale: bool = False
    """For `then`: a task has begun to wait since it started, so its success counts for nothing."""
    timeout_s: float | None = None
    timed_out: bool = False
    """The controller stopped it at its timeout, because its keeper was gone."""
    confirmed: bool = False
    """The host has said that it started."""
    silent_since: float | None = None
    given_up: bool = False
    """The task may run elsewhere. If this copy finishes first, it still wins."""
    handed_off: bool = False
    """It is in its host's share, and the host starts it when it has room."""
    share_gpus: int | None = None
    """That host's part of `max_gpus`."""
    stop_as: str | None = None
    """It is to be stopped, and its task then takes this state."""
    rank: int | None = None
    """It is this part of a task with `nodes`. Once it has been given up, its end counts for nothing."""
    abandoned: bool = False
    """It is to be stopped, because a part of its task has failed or is lost."""
    awaits_peers: bool = False
    """It has exited 0, and its outputs are checked once the other parts have ended."""


class Uncollected(Struct, kw_only=True, omit_defaults=True):
    """A task has ended, and the job's `collect` paths have not been fetched from its host since."""

    key: str
    """Random, so that a fetch is not taken to cover a later end of the same task."""
    instance: str | None = None
    rank: int = 0
    """For a task with `nodes`, the part whose host this is about."""
    trouble: Problem | None = None
    """Why the last try failed."""
    missing: tuple[str, ...] = ()
    """All is fetched but these paths of `collect`, which no host has had so far."""
    ended_as: str | None = None
    """`cancelled`, or `incomplete` if the outputs are not to be had. Only a `run` or a `retry` tries again."""


class LocalRun(Struct, kw_only=True, omit_defaults=True):
    """A start of `then` on the controller, whose end we have not seen."""

    key: str
    stop_as: str | None = None


class Findings(Struct, kw_only=True, omit_defaults=True):
    """What a part's end may add to its task's entry. The fields are those of `TaskEntry`."""

    reason: str | None = None
    log: tuple[str, ...] = ()
    outputs: Outputs | None = None
    columns: dict[str, list[str]] = {}
    result: dict[str, Any] | None = None
    result_notes: tuple[str, ...] = ()


class Part(Struct, kw_only=True, omit_defaults=True):
    """One host's part in the latest start of a task with `nodes`."""

    host: str
    instance: str | None = None
    gpus: tuple[int, ...] = ()
    log_path: str | None = None
    state: str = "running"
    """Or how it has ended: `done`, `failed`, `incomplete`, `stopped`, `lost` or `unstarted`."""
    cut_off: bool = False
    """The other parts were stopped because its host was silent."""
    stop_as: str | None = None
    """A person has had it stopped, and its task takes this state."""
    exit_code: int | None = None
    began_at: float | None = None
    ran_s: float | None = None
    findings: Findings = field(default_factory=Findings)
    """They are kept here only until all the parts have ended."""
    uncollected: Uncollected | None = None


class TaskEntry(Struct, kw_only=True, omit_defaults=True):
    number: int
    values: Row = {}
    state: str = "waiting"
    dropped: bool = False
    """Its row is no longer in the job. It keeps its number, in case the row comes back."""
    forced: bool = False
    """A person asked for it again, so it runs even if its outputs exist."""
    stale: bool = False
    """For `then`: a task has begun to wait since it started, so it must run again."""
    open: list[Attempt] = []
    attempts: int = 0
    failures: int = 0
    vanished: int = 0
    host: str | None = None
    gpus: tuple[int, ...] = ()
    exit_code: int | None = None
    reason: str | None = None
    revision: str | None = None
    """That of its last attempt, or of the one that succeeded."""
    notes: tuple[str, ...] = ()
    log_path: str | None = None
    log: tuple[str, ...] = ()
    outputs: Outputs | None = None
    leftovers: tuple[str, ...] = ()
    """The fingerprints of its outputs as its latest failed attempts left them, for those that wrote any."""
    columns: dict[str, list[str]] = {}
    """The distinct values in its `expect.rows` file, for {rows.COLUMN}."""
    result: dict[str, Any] | None = None
    result_notes: tuple[str, ...] = ()
    """Sentences on what is left out of its result."""
    uncollected: Uncollected | None = None
    collected_by: str | None = None
    """A digest of the `collect` that its outputs were fetched by."""
    collect_notes: tuple[str, ...] = ()
    local_run: LocalRun | None = None
    started_at: float | None = None
    duration_s: float | None = None
    parts: list[Part] = []
    """By rank. `host`, `gpus` and `log_path` are those of the part that failed or is lost, or else of rank 0."""
