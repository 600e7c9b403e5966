"""What a command found and did. These are the public types, and their fields are the JSON's.

What was not read is None, never 0 or empty. Fields may be added, never renamed.
"""

from typing import Any

import msgspec
from msgspec import Struct


class Problem(Struct, frozen=True):
    """A failure, with its cure. The message leaves the host out, so that equal causes group together."""

    code: str
    message: str
    host: str | None = None
    fix: str | None = None
    worker: str | None = None
    log: tuple[str, ...] = ()


class GpuHolder(Struct, frozen=True):
    """The processes of one user and program on a GPU."""

    user: str | None
    program: str | None
    """The name of the process, such as `python3`. Its arguments are never read."""
    used_mib: int | None


class Gpu(Struct, frozen=True, kw_only=True):
    index: int
    uuid: str | None
    model: str | None
    total_mib: int | None
    used_mib: int | None
    util: int | None
    problem: str | None
    others_mib: int | None
    """Memory held by anything that is not a worker."""
    target: int | None
    """Workers wanted here, over all pools."""
    shared_memory: bool = False
    """Its memory is the CPU's."""
    running: int = 0
    """Workers and tasks that run here, whatever the selectors."""
    idle: bool | None = None
    """Nothing of ours runs on it, and nobody else seems to use it."""
    others: tuple[GpuHolder, ...] | None = None
    """Who holds it besides the workers and tasks, as `ps` and `gpus` find it."""
    power_w: float | None = None
    temp_c: int | None = None


class Worker(Struct, frozen=True, kw_only=True):
    name: str
    pool: str | None
    """None for an adopted process that fits two pools. For a task, its job."""
    gpus: tuple[int, ...]
    state: str
    pid: int | None
    port: int | None
    adopted: bool
    outdated: bool
    restarts: int
    exit_code: int | None
    age_s: float | None
    """How long it has been in this state."""
    used_mib: int | None
    per_hour: float | None = None
    """Units of the pool's `progress` counter."""
    revision: str | None = None
    """The revision of its pool or job that it was started from. An adopted worker has none."""


class Step(Struct, frozen=True, kw_only=True):
    action: str
    pool: str | None
    worker: str | None
    gpus: tuple[int, ...]
    reason: str
    ok: bool | None


class Rate(Struct, frozen=True, kw_only=True):
    """One pool's work on one host, in units of its `progress` counter."""

    pool: str
    per_hour: float | None
    per_usd: float | None


class Cpu(Struct, frozen=True, kw_only=True):
    """In a container, these are the cgroup's."""

    cores: float
    used: float | None


class Memory(Struct, frozen=True, kw_only=True):
    """In a container, these are the cgroup's. Inactive cache does not count as used."""

    total_mib: int
    used_mib: int


class Rental(Struct, frozen=True):
    """Which provider a machine is rented from, and the id that it has there."""

    provider: str
    id: str

    @property
    def instance(self) -> str:
        """Such as `vast-9000048`. Providers reuse addresses, so pinned host keys and stored jobs use this instead."""
        return f"{self.provider}-{self.id}"


class HostReport(Struct, frozen=True, kw_only=True):
    name: str
    address: str | None
    port: int | None
    user: str | None
    tags: tuple[str, ...]
    usd_per_hour: float | None
    state: str
    reason: str | None = None
    drained: bool | None = None
    gpus: tuple[Gpu, ...] | None = None
    workers: tuple[Worker, ...] | None = None
    tasks: tuple[Worker, ...] | None = None
    steps: tuple[Step, ...] = ()
    gpu_count: int | None = None
    """All its GPUs, where `gpus` may be narrowed to a model."""
    source: str | None = None
    listed_gpus: str | None = None
    """What the provider says the host has, such as `2 x RTX 4090`."""
    rental: Rental | None = None
    rates: tuple[Rate, ...] | None = None
    """One for each pool that has `progress` and a running worker here."""
    limit: str | None = None
    """What holds its work back: `gpu`, `cpu`, `memory`, `power` or `heat`."""
    behind: float | None = None
    """If it is far behind other hosts with the same GPU model, the share of their work that it lacks."""
    cpu: Cpu | None = None
    memory: Memory | None = None


class Summary(Struct, frozen=True, kw_only=True):
    """One pool on one GPU model. The model is None for a `per_host` pool, and `unknown` for unreadable GPUs."""

    pool: str
    model: str | None
    hosts: int
    gpus: int
    running: int
    target: int | None
    started: int
    usd_per_hour: float | None
    per_hour: float | None = None
    per_usd: float | None = None
    """Units of the pool's `progress` counter, in an hour and for a dollar."""
    backlog: float | None = None
    """The units that are left. Like the next two, it is the whole pool's, and the same in each of the pool's rows."""
    eta_s: float | None = None
    usd_to_finish: float | None = None


class _Document(Struct, frozen=True, kw_only=True):
    version: int = 1
    ok: bool
    dry_run: bool = False
    errors: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()
    """Things that are no failure, and may be a mistake."""

    def to_dict(self) -> dict[str, Any]:
        """The document that `--json` prints."""
        document: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return document


class Report(_Document, frozen=True, kw_only=True):
    hosts: tuple[HostReport, ...] = ()
    summary: tuple[Summary, ...] = ()


class TaskPart(Struct, frozen=True, kw_only=True):
    """One host's part in the latest start of a task with `nodes`."""

    rank: int
    host: str
    gpus: tuple[int, ...]
    state: str
    exit_code: int | None = None


class Task(Struct, frozen=True, kw_only=True):
    name: str
    params: dict[str, str]
    """A list of arguments is one text here, quoted as for a shell."""
    state: str
    host: str | None
    gpus: tuple[int, ...]
    attempts: int
    exit_code: int | None
    reason: str | None
    revision: str | None = None
    """What it ran, or will run. None if its outputs existed already, or if release 0.1.0 ran it."""
    result: dict[str, Any] | None = None
    """The JSON object that it wrote to $FLEETCTL_RESULT, and the last match of each of the job's `metrics`."""
    started_at: float | None = None
    duration_s: float | None = None
    parts: tuple[TaskPart, ...] = ()


class Outputs(Struct, frozen=True):
    expected: int
    found: int
    missing: tuple[str, ...]


class JobReport(Struct, frozen=True, kw_only=True):
    name: str
    """The inventory's name for the job, with the parameters that are not the default."""
    job: str
    params: dict[str, str]
    state: str
    controlled: bool
    """A controller on this machine is running it."""
    waiting_for: tuple[str, ...]
    outputs: Outputs | None
    tasks: tuple[Task, ...]
    priority: int = 0
    place: int | None = None
    """While it has waiting tasks, its place in the queue, from 1."""
    queued: bool = False
    """It is left to the background scheduler, whether or not that is running."""


class JobsReport(_Document, frozen=True, kw_only=True):
    jobs: tuple[JobReport, ...] = ()


class Trial(Struct, frozen=True, kw_only=True):
    per_gpu: int
    per_hour: float
    """The total on one GPU. It is 0 for a count that failed."""
    failed: bool


class TuneGroup(Struct, frozen=True, kw_only=True):
    """One pool on hosts that are alike. The model is None for a `per_host` pool."""

    pool: str
    model: str | None
    hosts: tuple[str, ...]
    tried_on: tuple[str, ...]
    before: int
    best: int | None = None
    gain: float | None = None
    """0.39 is 39 % more work than at `before`."""
    usd_saved_per_hour: float | None = None
    """On all the group's hosts, for the same work. It is None unless the gain is larger than its noise."""
    reason: str
    doubt: str | None = None
    """Why `best` may be no better than `before`. Such a count is not written into the inventory."""
    trials: tuple[Trial, ...] = ()


class TuneReport(_Document, frozen=True, kw_only=True):
    groups: tuple[TuneGroup, ...] = ()
    applied: bool = False
    """New counts were written into the inventory."""


class PoolWork(Struct, frozen=True, kw_only=True):
    """What a pool did in a period, in units of its `progress` counter."""

    pool: str
    units: float | None
    per_usd: float | None
    """Over the hosts and the time for which both the work and the price are known."""
    crashes: int


class ModelSpend(Struct, frozen=True, kw_only=True):
    model: str
    usd: float | None
    idle_usd: float | None
    pools: tuple[PoolWork, ...]


class HostSpend(Struct, frozen=True, kw_only=True):
    name: str
    usd: float | None
    idle_usd: float | None
    observed_s: float
    pools: tuple[PoolWork, ...]


class Crash(Struct, frozen=True, kw_only=True):
    """A pool's crashes with one cause on one host. The worker and the line of its log are those of the latest."""

    host: str
    pool: str
    cause: str
    count: int
    last_at: float
    worker: str
    last_line: str | None


class Happening(Struct, frozen=True, kw_only=True):
    """An event of the journal."""

    at: float
    kind: str
    host: str | None
    message: str


class Period(Struct, frozen=True, kw_only=True):
    """Money is an estimate from listed prices. Neither it nor work includes the gaps. Times are Unix times."""

    since: float
    until: float
    observed_s: float
    gaps: tuple[tuple[float, float], ...]
    usd: float | None
    idle_usd: float | None
    """Both are None if any host had no price."""
    priced_usd: float | None
    priced_idle_usd: float | None
    """The same for only the hosts that had one."""
    pools: tuple[PoolWork, ...]
    models: tuple[ModelSpend, ...]
    hosts: tuple[HostSpend, ...]
    crashes: tuple[Crash, ...]
    changes: tuple[Happening, ...]
    """Rentals that joined, left or were released."""
    jobs: tuple[Happening, ...]


class PeriodReport(_Document, frozen=True, kw_only=True):
    report: Period


class Cleaned(Struct, frozen=True, kw_only=True):
    """What `clean` removed on a host or on the controller. For a host that was not read, the figures are None."""

    name: str
    logs: int | None = None
    records: int | None = None
    revisions: int | None = None
    """Each of these three counts files."""
    freed_bytes: int | None = None
    paths: tuple[str, ...] | None = None
    """The first 1,000 of the files."""
    job_folders: dict[str, int | None] | None = None
    """By path, the bytes that each job's folder takes on a host. They are never removed."""


class CleanReport(_Document, frozen=True, kw_only=True):
    freed_bytes: int = 0
    controller: Cleaned | None = None
    """None if selectors named the hosts to clean."""
    hosts: tuple[Cleaned, ...] = ()


class LogLine(Struct, frozen=True):
    host: str
    worker: str
    text: str
