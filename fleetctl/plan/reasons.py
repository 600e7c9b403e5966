"""Why the planner starts, stops or holds something, and what keeps work off a GPU.

Each reason is a frozen value that code can compare or test with `isinstance`. `str(reason)` gives the words that a
person reads, and nothing should be decided from those words.
"""

import enum

from msgspec import Struct

from fleetctl.report import Problem
from fleetctl.text import count, some


def gib(mib: int) -> str:
    return f"{mib / 1024:.3g} GiB" if mib >= 1024 else f"{mib} MiB"


class _Sentence(enum.Enum):
    """Reasons that carry no details. Each member's value is its wording."""

    def __str__(self) -> str:
        return str(self.value)


# Obstacles: what keeps a worker or a task off a GPU, or off a whole host.


class SimpleObstacle(_Sentence):
    HOST_DRAINED = "the host is drained"
    TUNING = "`tune` is trying counts on this host"
    RELEASING = "the host is being released"
    GPUS_UNREADABLE = "the GPUs cannot be read"
    DENIED = "this account has no permission to use the GPU"
    MIG = "the GPU is split by MIG"
    PROHIBITED = "the GPU's compute mode is Prohibited"
    EXCLUSIVE_AND_TAKEN = "the GPU is in exclusive mode, and taken"
    MEMORY_UNREADABLE_FOR_WORKER = "the GPU's memory cannot be read"
    MEMORY_UNREADABLE_FOR_TASK = "its memory cannot be read"


class DetailedObstacle(Struct, frozen=True):
    """The base of the obstacles that carry details."""


Obstacle = SimpleObstacle | DetailedObstacle


class DriverProblem(DetailedObstacle, frozen=True):
    problem: Problem

    def __str__(self) -> str:
        return self.problem.message


class Faulty(DetailedObstacle, frozen=True):
    fault: str | None
    """None for a GPU that reports no fault, but no name either."""

    def __str__(self) -> str:
        return f"the GPU is faulty: {self.fault or 'it has no name'}"


class AboveFreeBelow(DetailedObstacle, frozen=True):
    """Other people's processes use more of the GPU than the pool's `free_below` allows."""

    held_mib: int
    limit_mib: int

    def __str__(self) -> str:
        return f"others hold {gib(self.held_mib)} of the GPU, and free_below is {gib(self.limit_mib)}"


class NoRoomForWorker(DetailedObstacle, frozen=True):
    needed_mib: int
    spare_mib: int

    def __str__(self) -> str:
        return f"a worker needs {gib(self.needed_mib)}, and there is room for {gib(self.spare_mib)}"


class RunsThisJob(DetailedObstacle, frozen=True):
    """The GPU already runs as many of the job's tasks as `per_gpu` allows."""

    tasks: int

    def __str__(self) -> str:
        return f"it runs {count(self.tasks, 'task')} of this job"


class TakenBy(DetailedObstacle, frozen=True):
    """A task that needs a whole GPU cannot share it with these workers or tasks of other jobs."""

    names: tuple[str, ...]

    def __str__(self) -> str:
        return f"it is taken by {some(self.names, 3)}"


class UsedByOthers(DetailedObstacle, frozen=True):
    """Other people's processes use too much of the GPU for the job to count it as free."""

    held_mib: int
    limit_mib: int

    def __str__(self) -> str:
        return f"others hold {gib(self.held_mib)} of it, which is more than {gib(self.limit_mib)}"


class NoRoomForTask(DetailedObstacle, frozen=True):
    needed_mib: int
    spare_mib: int

    def __str__(self) -> str:
        return f"it has room for {gib(self.spare_mib)}, and a task needs {gib(self.needed_mib)}"


class OtherModel(DetailedObstacle, frozen=True):
    name: str | None

    def __str__(self) -> str:
        return f"it is another model, {self.name}"


class HeldFor(DetailedObstacle, frozen=True):
    job: str | None
    """None stands for a GPU that `cancel --requeue` has freed."""

    def __str__(self) -> str:
        return f"it is held for {self.job}, which comes first" if self.job else "it is left free for someone else"


class AtMaxGpus(DetailedObstacle, frozen=True):
    limit: int

    def __str__(self) -> str:
        return f"the queue's max_gpus, {self.limit}, leaves no room"


class AtPerHost(DetailedObstacle, frozen=True):
    limit: int

    def __str__(self) -> str:
        return f"it has no place free, with per_host at {self.limit}"


class TooFewGpus(DetailedObstacle, frozen=True):
    needed: int
    usable: int
    indices: tuple[int, ...] = ()
    """The GPUs that the job names, if it names any."""

    def __str__(self) -> str:
        needed = f"the GPUs {','.join(map(str, self.indices))}" if self.indices else count(self.needed, "GPU")
        return f"a task needs {needed}, and the host has {self.usable} to use"


# Notes: why a slot's target is not simply the number that its pool gives.


class SimpleNote(_Sentence):
    AUTO = "auto"
    TRIAL = "tune"
    NOT_FOR_THIS_HOST = "the pool is not for this host"
    NOT_ON_POOLS_GPUS = "not on one of the pool's GPUs"
    EXCLUSIVE = "the GPU is in exclusive mode, and admits one process"
    GROUPS_UNCERTAIN = "while a GPU is faulty, the groups of GPUs cannot be told"


class DetailedNote(Struct, frozen=True):
    """The base of the notes that carry details."""


Note = SimpleNote | DetailedNote | Obstacle


class MatchedKey(DetailedNote, frozen=True):
    """The key of `per_gpu` that gave the target."""

    key: str

    def __str__(self) -> str:
        return self.key


class NoKeyForModel(DetailedNote, frozen=True):
    model: str | None

    def __str__(self) -> str:
        return f"per_gpu has no key for {self.model}, and no default"


class IncompleteGroup(DetailedNote, frozen=True):
    gpu_count: int

    def __str__(self) -> str:
        return f"a worker needs {self.gpu_count} GPUs of one model"


class CappedByMaxPerHost(DetailedNote, frozen=True):
    limit: int

    def __str__(self) -> str:
        return f"max_per_host is {self.limit}"


# Reasons for a start, a stop or a hold.


class SimpleReason(_Sentence):
    ASKED_FOR = "asked for"
    RESTART = "restart"
    RESTART_ASKED_FOR = "restart: asked for"
    RESTART_OUTDATED = "restart: it is outdated"
    RESTART_PUT_BACK = "restart: back to the last good revision"
    OTHER_FILES = "it may have loaded the files of another rollout"
    HAS_LEFTOVERS = "it is dead, and its children must end before it is replaced"
    RELEASING = "the host is being released"
    CRASHED_IN_TRIAL = "it crashed while `tune` tried a count"
    TRIAL_IS_OVER = "`tune` started it, and its trial is over"
    STILL_STOPPING = "it is still stopping, and keeps its place"
    KEEPS_EXITING = "it keeps exiting"
    OUT_OF_RESTARTS = "it has failed, and is out of restarts"
    NO_BACKLOG = "the pool's backlog is 0"
    RESTING = "it has finished again, and is started for the backlog at most once a minute"
    BEYOND_TARGET = "it is beyond the target"
    NO_GPU = "the host has no NVIDIA GPU"
    NO_LISTED_GPU = "the host has none of the GPUs that its `gpus` lists"
    LISTING_MISSING = "nothing is stopped while a listing is missing"
    ADOPTED_SURPLUS = "adopted workers are stopped only by name"
    ADOPTED = "it is adopted: give its exact name, or add --adopted"
    RUNS_IN_TERMINAL = "it runs in a terminal"
    UNKNOWN_POOL = "the inventory does not say which pool it is of"
    STOPPED_BY_HAND = "it was stopped: give its exact name, or use top-up"


RUNS_IN_TERMINAL = SimpleReason.RUNS_IN_TERMINAL
UNKNOWN_POOL = SimpleReason.UNKNOWN_POOL
STOPPED_BY_HAND = SimpleReason.STOPPED_BY_HAND


class DetailedReason(Struct, frozen=True):
    """The base of the reasons that carry details."""


Reason = SimpleReason | DetailedReason | Note


class BelowTarget(DetailedReason, frozen=True):
    running: int
    wanted: int | None
    note: Note | None = None

    def __str__(self) -> str:
        return f"{self.running} of {self.wanted} running" + (f" ({self.note})" if self.note else "")


class AboveTarget(DetailedReason, frozen=True):
    present: int
    wanted: int | None
    note: Note | None = None

    def __str__(self) -> str:
        return f"{self.present} of {self.wanted} wanted" + (f" ({self.note})" if self.note else "")


class Held(DetailedReason, frozen=True):
    """A slot is off its target, and `cause` keeps the planner from correcting that."""

    status: BelowTarget | AboveTarget
    cause: Reason

    def __str__(self) -> str:
        return f"{self.status}; {self.cause}"


class Replaces(DetailedReason, frozen=True):
    """The new worker takes over from one that was in `state`."""

    status: BelowTarget
    state: str

    def __str__(self) -> str:
        return f"{self.status}; was {'in backoff' if self.state == 'backoff' else self.state}"


class Restarts(DetailedReason, frozen=True):
    """The new worker takes over from one that `restart` has stopped."""

    status: BelowTarget

    def __str__(self) -> str:
        return f"{self.status}; restart"


class PoolBlocked(DetailedReason, frozen=True):
    problem: Problem

    def __str__(self) -> str:
        # The report shows the problem in full, so the step leaves out its details in parentheses.
        return self.problem.message.partition(" (")[0]


class AtMaxPerHost(DetailedReason, frozen=True):
    limit: int

    def __str__(self) -> str:
        return f"the host has its max_per_host of {self.limit}"


class CannotStart(DetailedReason, frozen=True):
    workers: int
    obstacle: Obstacle

    def __str__(self) -> str:
        return f"{self.workers} cannot start: {self.obstacle}"


class LeftForRebalance(DetailedReason, frozen=True):
    wanted: int

    def __str__(self) -> str:
        return f"it is beyond the target of {self.wanted}; `rebalance` clears it away"


class EndedBeyondTarget(DetailedReason, frozen=True):
    state: str

    def __str__(self) -> str:
        return f"it is {self.state}, and beyond the target"


class NotReplaceable(DetailedReason, frozen=True):
    """`restart` leaves the worker alone, because its replacement could not start."""

    cause: Reason

    def __str__(self) -> str:
        return f"it could not be replaced: {self.cause}"


class IsTask(DetailedReason, frozen=True):
    job: str | None

    def __str__(self) -> str:
        return f"it is a task: `fleetctl cancel {self.job}` stops those"
