"""The requests that the controller sends to the agent, and the agent's replies.

These types let the type checker hold both ends to the same fields. The agent never imports them when it runs, and this
file is not sent to hosts. The controller does not trust a reply: it validates each one into a struct of its own.
"""

from __future__ import annotations

from typing import Any, Literal, NotRequired, TypedDict

Intent = Literal["stop", "retire", "vacate"]
CpuSample = Literal["none", "brief", "full"]
"""How long an agent's first count waits to measure the CPU. `brief` waits only where something of ours runs."""


class Empty(TypedDict):
    """A request that has no arguments."""


class Problem(TypedDict):
    code: str
    message: str
    fix: str


# Counting.


class PoolDescription(TypedDict):
    """How to recognise a pool's workers, including those that fleetctl did not start."""

    name: str
    workdir: str | None
    folder: str
    script: str | None
    module: str | None
    by_program: bool
    """Whether any process that runs the script or module is adopted."""
    pattern: str | None
    arguments: list[str]
    name_env: dict[str, str]
    gpu_count: int
    secrets: list[str]
    progress: str | None


class Tallies(TypedDict):
    """Where the last `rebalance` left off counting this host's work."""

    clock_s: float | None
    """The host's time then. All the work of a worker that was launched later is new."""
    workers: dict[str, dict[str, Any]]


class View(TypedDict):
    """The host as the controller's inventory has it."""

    host: str
    pools: list[PoolDescription]
    window_s: float
    """The time over which rates are measured."""
    may_mark: bool
    """Whether a count may note the sizes of logs on the host, for later rates. A dry run may not."""
    tallies: Tallies | None
    cpu_sample: CpuSample


class JobIdentity(TypedDict):
    owner: str
    claim: str


class Watch(TypedDict):
    """Wait up to `wait_s` for one of these tasks to end, before counting."""

    keys: list[str]
    wait_s: float
    lock_at_an_end: bool


class Observe(TypedDict):
    view: View
    lock: bool
    gpus: bool
    jobs: list[JobIdentity]
    watch: Watch | None


# Starting and stopping.


class Checks(TypedDict):
    """A script with checks that report its failing lines. It needs bash."""

    script: str
    lines: list[list[str]]
    """For each number that a check reports, where the line is and what it says."""
    notes: list[str]


class CommandSpec(TypedDict):
    """A shell script, and where it runs."""

    script: str
    checks: Checks | None
    """What to run in place of `script`, if the host has bash."""
    workdir: str | None
    container_env: bool
    env: dict[str, str | list[str]]
    """A list holds text and references in turn. A reference is `~` or the name of an inherited variable."""


class _Gpu(TypedDict):
    index: int
    uuid: str | None


class AssignedGpu(_Gpu, total=False):
    vram_mib: int


class LaunchSpec(CommandSpec):
    """Everything that a keeper needs to run a worker, a task or a setup."""

    name: str
    pool: str
    gpus: list[AssignedGpu]
    secrets: dict[str, str]
    needs_bash: bool
    log: str | None
    replaces: str | None
    place: int | None
    port: int | None
    last_port: int | None
    wants_port: bool
    vram_mib: int | None
    recipe: str | None
    revision: str | None
    ready: str | None
    restart: str
    max_restarts: int | None
    stagger_s: float
    settle_s: float
    stop_timeout_s: float
    stall_after_s: float | None
    timeout_s: float | None
    extra: dict[str, str]
    """Further keys for the record."""


class StopSpec(TypedDict):
    name: str
    intent: Intent
    stop_timeout_s: float


class Startup(TypedDict):
    """What a new worker must do to count as started."""

    name: str
    pool: str
    ready: str | None
    settle_s: float


class Verdict(TypedDict):
    rejected: bool
    serial: int
    settings: str


class PoolNote(TypedDict):
    """What the host should add to its history of a pool."""

    pool: str
    verdicts: dict[str, Verdict]
    revision: str | None
    definition: str | None
    good: bool
    while_installed: NotRequired[list[str | None]]
    """The revision becomes a good one only if the history names one of these as installed. Otherwise it is doubted."""
    started_earlier: NotRequired[bool]
    """The revision's worker may have loaded other files than the host has now."""


class Apply(TypedDict):
    stops: list[StopSpec]
    starts: list[LaunchSpec]
    resumed: list[Startup]
    """Workers that an earlier request started, whose reply was lost."""
    awaited: list[str]
    wait_s: float
    must_stay: bool
    """A new worker that exits with status 0 before it has settled has failed."""
    notes: list[PoolNote]
    """They are stored before anything starts, but `good` counts only once a worker of that pool has settled."""


class _Outcome(TypedDict):
    ok: bool


class Outcome(_Outcome, total=False):
    """How one start or stop went."""

    exit_code: int | None
    not_ready: bool
    interrupted: bool
    log: list[str]
    problem: Problem | None


class Applied(TypedDict):
    results: dict[str, Outcome]
    snapshot: dict[str, Any]


class SetTuning(TypedDict):
    token: str
    held: bool


class SetReleaseHold(TypedDict):
    token: str
    lasts_s: float


class SetSelfStop(TypedDict):
    view: View
    owner: str
    after_s: float | None
    instance: str
    url: str


class Look(TypedDict):
    view: View
    count: bool
    busy: bool


class Usage(TypedDict):
    uses: list[str]
    idle_s: float | None
    gap_s: float | None
    has_run: bool
    instance: str | None
    started: str


class Drain(TypedDict):
    drained: bool


class SetUp(TypedDict):
    files: list[FileFacts]
    """Those that were shipped for it."""
    spec: LaunchSpec
    wait_s: float


class _SetupResult(TypedDict):
    state: Literal["finished", "failed", "running"]


class SetupResult(_SetupResult, total=False):
    exit_code: int | None
    timed_out: bool
    notes: list[str]
    failure: str | None
    log: list[str]


# Jobs.


class StartTasks(TypedDict):
    specs: list[LaunchSpec]


class ShareNeeds(TypedDict):
    """What a task needs of the host that it was handed off to."""

    allowed_gpus: list[int]
    fixed_gpus: list[int]
    gpu_count: int
    vram_mib: int | None
    free_below_mib: int | None
    per_gpu: int | None
    per_host: int | None
    group_gpus: bool
    shares_busy_gpus: bool


class ShareJob(TypedDict):
    owner: str
    label: str
    claim: str
    file_set: str | None
    own_files: list[list[int]]
    """The inode, size and mtime of each of the job's files on the controller."""
    needs: ShareNeeds
    pin: bool
    specs: list[LaunchSpec]


class HandOff(TypedDict):
    view: View
    jobs: list[ShareJob]
    """Earlier ones choose their GPUs first."""
    blank: str
    """In a spec, this and `gpus`, `devices`, `gpu_count` or `visible` stand for what the task's GPUs decide."""
    vram_by_pool: dict[str, int | None]
    max_gpus: int | None
    """The host's part of the queue's."""
    owners: list[str]
    """The jobs whose tasks count against that part."""
    spared: list[tuple[int, float]]
    """The GPUs that are left free for someone else, each with for how many seconds."""


class Withdraw(TypedDict):
    owners: list[str]
    claim: str | None
    """Also withdraw any other controller's share of the job with this claim."""


class StopTasks(TypedDict):
    intents: dict[str, Intent]


class ForgetTasks(TypedDict):
    keys: list[str]


class ReadResults(TypedDict):
    keys: list[str]
    metrics: dict[str, str]


class TaskResult(TypedDict):
    data: str | None
    """The JSON object that the task wrote, in base64."""
    metrics: dict[str, str]
    notes: list[str]


class ReserveShell(TypedDict):
    launch: str
    title: str
    vram_mib: int | None
    gpus: list[AssignedGpu]


class Reserve(TypedDict):
    """GPUs for a process that has no keeper."""

    pid: int
    title: str
    pool: str
    vram_mib: int | None
    gpus: list[AssignedGpu]


class Claim(TypedDict):
    name: str
    owner: str | None


class RenewClaim(TypedDict):
    name: str
    owner: str
    under_way: bool


class Mark(TypedDict):
    workdir: str | None
    stem: str
    ending: str | None
    text: str


class FindMissing(TypedDict):
    workdir: str | None
    paths: list[str]
    globs: dict[str, str]
    """For each of the paths that has wildcards, the same path with its placeholders' values escaped."""


class ReadRows(TypedDict):
    workdir: str | None
    path: str


class FileContent(TypedDict):
    data: str | None
    """In base64. None if there is no such file."""


# Files.


class Folder(TypedDict):
    path: str | None


class FileFacts(TypedDict):
    name: str
    size: int
    executable: bool
    digest: str


class Compare(TypedDict):
    folder: str | None
    files: list[FileFacts]


class LeaseFiles(TypedDict):
    owner: str
    job: str
    file_set: str
    """A name for these files in this folder."""
    folder: str | None
    files: list[FileFacts]
    inventory_name: str
    setup_name: str
    setup_revision: str | None
    replaces: list[str]
    """Earlier file sets in a folder of the job's own. Their files that this one lacks are removed, unless changed."""


class FileConflict(TypedDict):
    """Another job is using other content at this path."""

    job: str
    path: str


class FileDifferences(TypedDict):
    displaced: list[int]
    """The positions of the files that are missing, or that fleetctl has overwritten."""
    changed: list[int]
    """The positions of the files that something else has changed."""
    kept: list[int]
    """The positions of the files that may hold a task's output. They are renamed before they are replaced."""
    stamps: list[tuple[int, int, int]]
    """The inode, size and mtime of each file that is there with other content."""
    project_inode: int | None
    """The folder's inode, if it holds a file with the inventory's name."""


class Conflict(TypedDict):
    conflict: FileConflict


class ReleaseFiles(TypedDict):
    owner: str


class Chunk(TypedDict):
    name: str
    mode: int
    data: str
    first: bool
    digest: str | None
    """Set on a file's last chunk."""


class Put(TypedDict):
    folder: str | None
    chunks: list[Chunk]
    more: bool
    """Another `put` follows, as part of the same copy."""


class Find(TypedDict):
    pattern: str
    whole: bool


class Seal(TypedDict):
    pattern: str


class FoundFile(TypedDict):
    name: str
    size: int
    mtime_s: int
    mode: int
    kind: str
    """`file`, or what it is instead and so cannot be fetched: `folder_link`, `broken_link` or `special`."""
    path: str
    real_path: str | None
    """Its path with the links in its parent folders resolved, if that differs."""


class FindOutputs(TypedDict):
    workdir: str | None
    path: str
    glob: str | None
    """Only what this matches, in the folder `path`."""


class FoundOutput(TypedDict):
    file: FoundFile
    stamp: str
    """Its inode, size and times. It changes whenever the file is written."""
    mtime_ns: int
    is_open: bool
    """A process has it open for writing."""


class FoundOutputs(TypedDict):
    files: list[FoundOutput]
    is_folder: bool
    place: str
    """The folder that the files' names start from, relative to the workdir."""
    origin: str
    """It identifies that folder among those of all hosts."""


class DigestOutputs(TypedDict):
    files: list[tuple[int, str]]
    """Each one's position in the reply to the last `find_outputs`, and its stamp there."""


class Get(TypedDict):
    indices: list[int]
    """Positions in the reply to the last `find`."""


class FileChunk(TypedDict):
    index: int
    data: str | None
    """None ends the file."""


# Revisions of pools.


class NotePools(TypedDict):
    notes: list[PoolNote]


class ReadDefinition(TypedDict):
    pool: str
    revision: str


class Project(TypedDict):
    """How to recognise the folder of the controller's inventory, if the host has it too."""

    inventory: str
    inode: int
    outside: list[str]
    """The names of the files that come from other folders."""


class PoolFiles(TypedDict):
    pool: str
    revision: str | None
    folder: str | None
    files: list[FileFacts]
    project: Project
    setup_revision: str | None
    dry_run: bool
    only_overwritten: NotRequired[bool]
    """In a dry run, leave out the files that something other than fleetctl has edited, such as a worker."""


class Restore(PoolFiles):
    modes: list[int]
    undone: list[str]
    """Revisions whose files must go, even if they were good once."""
    others: list[DescribeFiles]
    """The files of the other pools' good revisions, which are not removed."""


class Restored(TypedDict):
    restored: list[str]
    missing: list[int]
    """The positions of the files whose content the host has not kept."""
    edited: list[int]
    """The positions of the files that were left alone, because fleetctl did not write what they hold."""


class DescribeFiles(TypedDict):
    folder: str | None
    names: list[str]


class FoundVersion(TypedDict):
    digest: str
    size: int
    mode: int


# Logs, commands and checks.


class Logs(TypedDict):
    names: list[str]
    paths: dict[str, str]
    """The paths of tasks' logs, from the job store."""
    lines: int
    pattern: str | None
    follow: bool


class _LogLines(TypedDict):
    worker: str
    lines: list[str] | None
    """None if the log cannot be read."""


class LogLines(_LogLines, total=False):
    problem: Problem
    """Why lines are missing at this point."""


class Run(TypedDict):
    command: CommandSpec
    timeout_s: float


class CommandResult(TypedDict):
    exit_code: int | None
    lines: list[str]
    dropped_bytes: int


class HostFacts(TypedDict):
    python: str
    folder: str
    write_error: str | None
    free_mib: int
    killed_at_logout: bool
    loses_shared_memory: bool


class Clean(TypedDict):
    older_than_s: float
    dry_run: bool
    owners: list[str]
    """The owners of the controller's jobs that are under way. Their tasks' logs stay."""


class Swept(TypedDict):
    logs: int
    records: int
    revisions: int
    freed_bytes: int
    paths: list[str]
    failures: list[str]


class MeasureFolders(TypedDict):
    patterns: list[str]
