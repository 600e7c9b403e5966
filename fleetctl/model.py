"""Frozen values that all layers share: how to reach a host, and what its agent observed there."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from fleetctl.report import Problem
from fleetctl.report import Rental as Rental

Amount = Annotated[int, Meta(ge=0, le=1 << 40)]
Short = Annotated[str, Meta(max_length=300)]
Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,199}$")]
Notes = Annotated[tuple[Short, ...], Meta(max_length=10)]
MAX_OCCUPANTS = 4000
"""The most workers, and the most tasks, that one host may report."""
Count = Annotated[float, Meta(ge=0, le=1e16)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]
Reading = Annotated[float, Meta(ge=0, le=1e7)]
DEFAULT_WINDOW_S = 600.0


class Login(Struct, frozen=True, kw_only=True):
    """How to log in to a host. A setting that is None comes from ssh's config, or else from the defaults."""

    user: str | None = None
    key: str | None = None
    config: str | None = None
    known_hosts: str | None = None
    host_keys: str | None = None
    jump: str | None = None
    via: str | None = None
    timeout: float | None = None
    python: str | None = None
    persist: float | None = None
    """For how many seconds an unused connection is kept for later commands. With 0 or None it is not."""

    def over(self, weaker: "Login") -> "Login":
        """These settings, with any that are None taken from `weaker`."""
        pairs = ((name, getattr(self, name), getattr(weaker, name)) for name in Login.__struct_fields__)
        return Login(**{name: theirs if mine is None else mine for name, mine, theirs in pairs})

    @property
    def timeout_s(self) -> float:
        return self.timeout or 15.0


class Store(Struct, frozen=True):
    """Where to look for secrets: keyring, env, file or command, with the path or the command."""

    kind: str
    argument: str | None = None


DEFAULT_STORES = (Store("keyring"), Store("file"), Store("env"))


class SecretChanges(Struct, frozen=True):
    """When this controller last changed each secret. Nothing in it depends on a secret's value."""

    controller: str = ""
    """A random id, by which a controller knows its own stamps."""
    changed_at: dict[str, float] = {}

    @property
    def stamp(self) -> str | None:
        return f"{self.controller} {max(self.changed_at.values())!r}" if self.changed_at else None


class Route(Struct, frozen=True):
    address: str
    port: int | None = None


class BilledDisk(Struct, frozen=True):
    """The disk of a stopped rental, which the provider keeps and charges for."""

    usd_per_hour: float | None


class Collect(Struct, frozen=True):
    """A path on a host, and the folder on the controller that it is fetched into."""

    remote: str
    folder: str


class IdlePolicy(Struct, frozen=True):
    """What happens to a rental that nothing has used for `after_s`."""

    after_s: float
    action: str
    """`notify`, `stop`, `destroy` or `command`."""
    command: str | None = None
    collect: tuple[Collect, ...] | None = None
    """None if the key is missing, and empty for `collect: none`."""
    keep: int = 0
    self_stop: bool = False


class Host(Struct, frozen=True, kw_only=True):
    name: str
    routes: tuple[Route, ...] = ()
    """The addresses at which the host can be reached, in the order in which to try them."""
    internal_address: str | None = None
    """Where the other hosts of a task with `nodes` reach it."""
    local: bool = False
    login: Login = Login()
    tags: tuple[str, ...] = ()
    gpus: tuple[int, ...] | None = None
    """The indices of the GPUs that fleetctl may use. None means all of them."""
    usd_per_hour: float | None = None
    rental: Rental | None = None
    """Set if a provider listed this host, or if its entry names the instance."""
    api_url: str | None = None
    """The `url` of the provider's source that listed it."""
    idle: IdlePolicy | None = None
    kept: bool = False
    """The `keep` of an idle policy protects it."""
    source: str = "inventory"
    listed_gpus: str | None = None
    skipped: str | None = None
    """Why a listed host cannot be used."""
    billed_disk: BilledDisk | None = None

    @property
    def instance(self) -> str | None:
        return self.rental.instance if self.rental else None


class LocalFile(Struct, frozen=True):
    """A file of the controller's that a host should have."""

    name: str
    """Its path on the host, under the destination folder."""
    path: str
    size: int
    mode: int
    digest: str

    @property
    def executable(self) -> bool:
        return bool(self.mode & 0o100)


class ObservedHolder(Struct, frozen=True):
    """The processes of one user and program on a GPU."""

    user: Short | None
    program: Short | None
    used_mib: Amount | None


class ObservedGpu(Struct, frozen=True, kw_only=True):
    """One GPU as the driver reports it. A reading that the driver does not give is None."""

    index: Amount
    uuid: Annotated[str, Meta(pattern=r"^[\w/-]{1,100}$")] | None = None
    name: Short | None = None
    total_mib: Amount | None = None
    used_mib: Amount | None = None
    free_mib: Amount | None = None
    util: Amount | None = None
    power_w: Reading | None = None
    power_limit_w: Reading | None = None
    default_power_limit_w: Reading | None = None
    temp_c: Amount | None = None
    clock_reasons: Amount | None = None
    """The driver's bits that say why its clock is lowered."""
    mode: str = "default"
    """The compute mode: default, exclusive, prohibited or mig."""
    processes: Amount | None = None
    fault: Short | None = None
    shared: bool = False
    """It is an integrated GPU, which shares the CPU's memory."""
    garbled: bool = False
    """The driver lists processes on it, but the list cannot be trusted."""
    denied: bool = False
    """This account may not use it, as when a cgroup keeps it for someone else. That is no fault."""
    others: Annotated[tuple[ObservedHolder, ...], Meta(max_length=100)] | None = None
    """Who holds it besides our workers and tasks. A count under the host lock, or for a job, leaves this out."""

    @property
    def out_of_reach(self) -> bool:
        return bool(self.fault) or self.denied


class Occupant(Struct, frozen=True, kw_only=True):
    """What workers and tasks have in common: a named process that may hold GPUs, as its host reports it."""

    name: Name
    pool: Name | None
    """For a task, the name of its job."""
    state: Short
    gpus: Annotated[tuple[Amount, ...], Meta(max_length=256)] = ()
    pid: Amount | None = None
    port: Amount | None = None
    age_s: Seconds | None = None
    restarts: Amount = 0
    exit_code: int | None = None
    vram_mib: Amount | None = None
    """The memory that it was promised on each of its GPUs."""
    used_mib: Amount | None = None
    """The memory that it uses on each of its GPUs, where the driver can tell."""
    revision: str | None = None
    stranded: bool = False
    """Its GPU is no longer in the host, and `gpus` holds the index that the GPU used to have."""
    leftovers: bool = False
    """It has ended, but processes that it started are still alive."""
    notes: Notes = ()
    """Sentences about its latest run, such as which line of its command failed."""
    seen_on: Annotated[tuple[Amount, ...], Meta(max_length=256)] = ()
    """The GPUs on which the driver lists it, if any of them is not among the `gpus` that it was given."""

    @property
    def actual_gpus(self) -> tuple[int, ...]:
        """The GPUs that it was given, unless it has taken others in their place."""
        moved = self.seen_on and self.holds_gpus and not set(self.gpus) <= set(self.seen_on)
        return self.seen_on if moved else self.gpus

    @property
    def holds_gpus(self) -> bool:
        return self.present or self.leftovers

    @property
    def running(self) -> bool:
        return self.state in ("starting", "running")

    @property
    def present(self) -> bool:
        """Whether it has processes now, or a keeper that will start them again."""
        return self.state in ("starting", "running", "stopping", "backoff")


class Adoption(Struct, frozen=True, kw_only=True):
    """What is uncertain about a worker that fleetctl found running and did not start."""

    fits: tuple[str, ...] = ()
    """The pools that it could belong to, when its arguments match more than one."""
    guessed: bool = False
    """Nothing shows which GPU it uses, so its `gpus` is a guess."""


class Tally(Struct, frozen=True, kw_only=True):
    """A worker's work in all, up to a place in its log. The journal stores it, and the host carries it forward."""

    total: Annotated[float, Meta(ge=0, le=1e30)]
    counted: bool
    """The work since the last tally is known, and is in the total."""
    inode: int
    offset: int
    check: int
    run: Short
    count: Count | None
    """The counter's latest value, which serves within one run if the place can no longer be found."""


class CrashCount(Struct, frozen=True):
    """How often a worker has crashed with one cause. The time, by the host's clock, and the line are the latest's."""

    count: Amount
    at: Seconds | None
    line: Short | None


class ObservedWorker(Occupant, frozen=True, kw_only=True):
    """A worker of a pool."""

    ordinal: Amount | None = None
    """Its number among the pool's workers on this host, which decides its port. Host records call it `place`."""
    launched_at: Seconds | None = None
    """Read from the host's clock, so it can only be compared with other workers of that host."""
    failures: Amount = 0
    """How many times in a row it has failed."""
    crashes: Annotated[dict[Short, CrashCount], Meta(max_length=10)] = {}
    """By cause, since it was launched."""
    tally: Tally | None = None
    """Only `rebalance` asks for it."""
    count: Count | None = None
    """The latest value of its `progress` counter in this run."""
    counted_at: Seconds | None = None
    """When `count` was written, by the host's clock. Other output that followed it closely can make this later."""
    rss_mib: Amount | None = None
    """The host memory that its processes use. It is read along with `count`."""
    per_hour: Annotated[float, Meta(ge=0, le=1e30)] | None = None
    """How fast the counter rose over the last `rate_span_s`."""
    rate_span_s: Seconds | None = None
    no_rate: Literal["unmatched", "no_log", "shared_log", "disk_full", "unsampled"] | None = None
    """Why it has no rate, unless it is only too early to tell."""
    progress_problem: Problem | None = None
    """Why its `progress` counter could not be read."""
    recipe: str | None = None
    """A digest of the pool's command, by which a renamed pool is recognised."""
    secret_stamp: Short | None = None
    """The latest change of a secret that its controller had made when it read the worker's secrets."""
    adoption: Adoption | None = None

    @property
    def adopted(self) -> bool:
        return self.adoption is not None


class ObservedTask(Occupant, frozen=True, kw_only=True):
    """One attempt at a task of a job, or a command that `run -- CMD` runs in a terminal."""

    key: Annotated[str, Meta(pattern=r"^[\w@]{1,64}$")]
    """The name of its record on the host. No two attempts have the same key."""
    owner: str | None = None
    """The controller that started it. A command in a terminal has none."""
    claim: str | None = None
    """The name under which its job is claimed on the host."""
    keeper_is_gone: bool = False
    shares_mib: tuple[Amount, ...] = ()
    """When its `vram` is spread over a group of GPUs, the amount on each."""
    began: bool = True
    """Its command was run. A launch can be interrupted before that."""
    began_at: Seconds | None = None
    """When its command was run, by the host's clock."""
    has_result: bool = False
    """It has ended, and had written to $FLEETCTL_RESULT."""
    ran_s: Seconds | None = None
    cut_short: str | None = None
    """`timed_out` or `stalled`, if its keeper stopped it for that reason."""
    failure: Short | None = None
    """Why it failed, where its exit status does not tell. It reads like "it exited with status 1"."""
    log_path: str | None = None
    log: tuple[str, ...] = ()
    """The last lines of its log, once it has ended."""

    @property
    def shares_nothing(self) -> bool:
        """It is a shell that holds whole GPUs."""
        return self.key.startswith("shell@") and not self.vram_mib


class Verdict(Struct, frozen=True):
    """A rejection of a pool's revision, or the lifting of one."""

    rejected: bool
    serial: Annotated[int, Meta(ge=0)]
    """Of two verdicts on one revision, the one with the higher serial counts."""
    settings: Short = ""
    """A digest of the revision's `setup` and `ready`, which its name does not cover. If empty, any are meant."""


class PoolHistory(Struct, frozen=True, kw_only=True):
    """What a host remembers about a pool's revisions. The lists have the newest last."""

    good: Annotated[tuple[Name, ...], Meta(max_length=100)] = ()
    stored: Annotated[tuple[Name, ...], Meta(max_length=100)] = ()
    """The revisions whose definitions the host has."""
    verdicts: Annotated[dict[Name, Verdict], Meta(max_length=100)] = {}
    installed: Name | None = None
    """The revision that last wrote files there."""
    doubted: Annotated[tuple[Name, ...], Meta(max_length=100)] = ()
    """The revisions whose files were overwritten while their first workers were starting."""

    def doubts(self, revision: str | None) -> bool:
        return revision in self.doubted and revision not in self.good


class Usage(Struct, frozen=True, kw_only=True):
    """What one look at a host found it to be in use for, and for how long it has been unused."""

    uses: Annotated[tuple[Short, ...], Meta(max_length=100)]
    """A phrase for each use that the host itself can see, and for anything that it could not read."""
    idle_s: Seconds | None
    """For how long looks at most 10 minutes apart have found it unused. None if it is in use."""
    gap_s: Seconds | None
    """The time since the previous counted look. None if there has been none since the host started."""
    has_run: bool
    """A worker, task or setup of ours has run here at some time."""
    instance: Short | None
    """The provider's id as the host itself gives it, in the form of `Rental.instance`."""
    started: Short
    """A mark that changes when the machine or the container is started again."""


class SelfStop(Struct, frozen=True):
    """A live watcher that stops its own rental once that has been idle for `after_s`."""

    owner: Short
    """Identifies the inventory that set it."""
    after_s: Seconds


class ObservedShare(Struct, frozen=True):
    """Tasks of one job that were handed off to the host, and have not all started."""

    owner: Short
    claim: Short
    alive: bool
    """Its runner is at work. Otherwise the tasks wait for the controller."""
    trouble: Short | None = None
    """Why its next task could not start."""


class Snapshot(Struct, frozen=True, kw_only=True):
    """Everything that the agent observed on one host at one moment."""

    account: str = ""
    """Identifies the machine and the user, so that two hosts that are really the same one can be detected."""
    gpus: Annotated[tuple[ObservedGpu, ...], Meta(max_length=256)] | None
    gpus_problem: Problem | None = None
    workers: Annotated[tuple[ObservedWorker, ...], Meta(max_length=MAX_OCCUPANTS)] = ()
    tasks: Annotated[tuple[ObservedTask, ...], Meta(max_length=MAX_OCCUPANTS)] = ()
    claims: dict[str, str] = {}
    """For each claim that the request named and the host has, the owner."""
    leases: tuple[str, ...] = ()
    """Under the lock: the owners of the jobs whose files this agent has leased, and finds undisturbed."""
    shares: Annotated[tuple[ObservedShare, ...], Meta(max_length=MAX_OCCUPANTS)] = ()
    """Only a count for jobs has them."""
    pools: dict[str, PoolHistory] = {}
    clock_s: Seconds = 0
    """The time of the count, by the host's clock."""
    cores: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    """The least of the cgroups' quotas and the affinity. Like the memory, it is not read under the lock."""
    used_cores: Reading | None = None
    total_memory_mib: Amount | None = None
    """The cgroup's limit, or else the machine's memory."""
    used_memory_mib: Amount | None = None
    """Inactive cache does not count as used."""
    free_memory_mib: Amount | None = None
    """The room that is left under the cgroups' limits, and at most what the machine has available."""
    locked: bool = False
    drained: bool = False
    notes: Notes = ()
    """Sentences about processes that may be workers, and are not counted."""
    tuning: Short | None = None
    """The token of the `tune` that holds a lease on the host."""
    release_hold: Short | None = None
    """The token of the release that keeps anything from starting on the host."""
    self_stop: SelfStop | None = None
    uncounted: dict[str, Problem] = {}
    """The pools whose `adopt` pattern gave no answer, and why. They may have more workers than are listed."""
    no_workdir: tuple[str, ...] = ()
    """The pools whose working directory does not exist on the host."""
