"""Which hosts `tune` may use, and which GPUs are alike enough to share one count."""

import collections
import enum
import math
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from fleetctl.inventory.pool import Pool
from fleetctl.inventory.selectors import selects
from fleetctl.model import Host, ObservedGpu, ObservedWorker, Snapshot
from fleetctl.plan.pools import Goal, Tuning, is_outdated, on_model
from fleetctl.plan.room import Room
from fleetctl.plan.slots import Slot, slots_of
from fleetctl.plan.stops import plan_restart

MAX_TRIAL_HOSTS = 3
_OTHERS_MIB = 1024


class Unfit(enum.Enum):
    """Why a host gets no trial. Each value is its wording."""

    DRAINED = "it is drained"
    RELEASING = "it is being released"
    FAULTY = "a GPU is faulty, or cannot be read"
    LEASED = "another `tune` is using it"
    SHARED = "it runs other work than this pool's own workers"
    CRASHING = "a worker there is crashing, stopping or lost; see `fleetctl ps`"
    CROWDED = "it runs more workers than `vram` or `max_per_host` would let a trial start again"
    OUTDATED = "its workers are outdated; run `fleetctl restart --outdated` first"


class Member(Struct, frozen=True):
    """One host's GPUs of one model."""

    host: Host
    slots: list[Slot]
    gpu: ObservedGpu | None
    """One of them. It is None for a `per_host` pool."""
    override: int | None
    """Which of the pool's overrides gives this host its count, if one does."""
    cores_per_gpu: float | None
    usd_per_hour: float | None
    unfit: Unfit | None


class Group(Struct, frozen=True):
    pool: Pool
    model: str | None
    """None for a `per_host` pool."""
    members: list[Member]
    tried: list[Member]
    split: bool
    """Its count is for these hosts alone. Others with this model differ in cores or memory, or by an override."""

    @property
    def before(self) -> int:
        """The most common target."""
        targets = collections.Counter(slot.wanted or 0 for member in self.members for slot in member.slots)
        return targets.most_common(1)[0][0]


def is_at_work(worker: ObservedWorker) -> bool:
    """It runs, or it has ended well and `restart: always` is about to run it again."""
    return worker.running or (worker.state == "backoff" and not worker.failures and worker.exit_code == 0)


def has_faulty_gpu(pool: Pool, host: Host, snapshot: Snapshot) -> bool:
    faulty = (gpu.fault for gpu in snapshot.gpus or () if host.gpus is None or gpu.index in host.gpus)
    return pool.per_host is None and (snapshot.gpus is None or any(faulty))


def _could_be_restored(pool: Pool, host: Host, snapshot: Snapshot) -> bool:
    running = [worker for worker in snapshot.workers if worker.pool == pool.name and is_at_work(worker)]
    others = frozenset(worker.name for worker in snapshot.workers if worker not in running)
    tuning = Tuning("check", collections.Counter(worker.gpus if pool.per_gpu else () for worker in running), others)
    leased, names = replace(snapshot, tuning=tuning.token), {worker.name for worker in running}
    _, starts, _ = plan_restart([pool], host, leased, Goal(tuning=tuning, earlier=frozenset([pool.name])), names)
    return len(starts) == len(running)


def why_unfit(pool: Pool, host: Host, snapshot: Snapshot, goal: Goal) -> Unfit | None:
    gpus = [gpu for gpu in snapshot.gpus or () if host.gpus is None or gpu.index in host.gpus]
    room = Room(snapshot, {pool.name: pool.on(host).vram_mib})
    present = [worker for worker in snapshot.workers if worker.holds_gpus]
    ours = [worker for worker in snapshot.workers if worker.pool == pool.name]
    # Without `vram`, or the driver's word on each process, memory in use cannot be told from our workers' own.
    strangers = any(not gpu.shared and (room.others_mib(gpu.index) or 0) >= _OTHERS_MIB for gpu in gpus)
    checks = {
        Unfit.DRAINED: snapshot.drained,
        Unfit.RELEASING: snapshot.release_hold is not None,
        Unfit.FAULTY: has_faulty_gpu(pool, host, snapshot),
        Unfit.LEASED: snapshot.tuning is not None,
        Unfit.SHARED: (strangers and pool.per_host is None)
        or any(task.holds_gpus for task in snapshot.tasks)
        or any(worker.pool != pool.name or worker.adopted for worker in present),
        Unfit.CRASHING: not all(map(is_at_work, present)) or any(w.state == "lost" for w in ours),
        Unfit.OUTDATED: any(is_outdated(worker, goal) for worker in present),
        Unfit.CROWDED: not _could_be_restored(pool, host, snapshot),
    }
    return next((why for why, holds in checks.items() if holds), None)


def members_of(pool: Pool, host: Host, snapshot: Snapshot, goal: Goal) -> dict[str | None, Member]:
    """By model. GPUs whose target is 0 are left out, since the user wants no workers there."""
    by_model = collections.defaultdict[str | None, list[Slot]](list)
    here = pool.on(host)
    for slot in slots_of(here, host, snapshot, Room(snapshot, {pool.name: here.vram_mib})):
        if slot.wanted and on_model(slot.gpus, snapshot, goal.models):
            by_model[slot.model].append(slot)
    gpu_count, unfit, members = len(snapshot.gpus or ()), why_unfit(pool, host, snapshot, goal), {}
    for model, slots in by_model.items():
        share = sum(len(slot.gpus) for slot in slots) / gpu_count if model else 1
        cores = snapshot.cores and snapshot.cores / (gpu_count if model else 1)
        gpu = next((gpu for gpu in snapshot.gpus or () if gpu.index in slots[0].gpus), None)
        price = host.usd_per_hour and host.usd_per_hour * share
        members[model] = Member(host, slots, gpu, _deciding_override(pool, host, gpu), cores, price, unfit)
    return members


def _key(pool: Pool, gpu: ObservedGpu) -> str:
    return pool.key_for(gpu.name or "", gpu.total_mib) or ""


def written_count(pool: Pool, member: Member) -> int | str | None:
    """The count that the inventory gives a member, before any limit of its host."""
    here = pool.on(member.host)
    return (here.per_gpu or {}).get(_key(here, member.gpu)) if member.gpu else here.per_host


def _deciding_override(pool: Pool, host: Host, gpu: ObservedGpu | None) -> int | None:
    key = gpu and _key(pool.on(host), gpu)
    deciding = (
        position
        for position, override in enumerate(pool.overrides)
        if selects(override.hosts, host) and (override.per_host is not None or key in override.targets)
    )
    return max(deciding, default=None)


def group(pool: Pool, members_by_model: Mapping[str | None, Sequence[Member]]) -> list[Group]:
    """Groups that share a host must take turns on it, so each prefers hosts that no other group has."""
    groups, uses = [], collections.Counter[str]()
    for model, members in sorted(members_by_model.items(), key=lambda item: (len(item[1]), item[0] or "")):
        alike = collections.defaultdict[tuple[int | None, int], list[Member]](list)
        for member in members:
            # Error correction takes a few percent of a GPU's memory, so sizes are compared coarsely.
            size = round(2 * math.log2(member.gpu.total_mib or 1)) if member.gpu else 0
            alike[member.override, size].append(member)
        clusters = [cluster for found in alike.values() for cluster in _by_cores(found)]
        plain = sum(cluster[0].override is None for cluster in clusters)
        for cluster in clusters:
            fit = sorted((m for m in cluster if not m.unfit), key=lambda m: (uses[m.host.name], m.host.name))
            tried = [member for member in fit if not uses[member.host.name]][:MAX_TRIAL_HOSTS] or fit[:1]
            uses.update(member.host.name for member in tried)
            split = plain > 1 or cluster[0].override is not None
            groups.append(Group(pool, model, sorted(cluster, key=lambda m: m.host.name), tried, split))
    return sorted(groups, key=lambda found: found.model or "")


def _by_cores(members: Sequence[Member]) -> list[list[Member]]:
    clusters: list[list[Member]] = []
    fewest = 0.0
    for member in sorted(members, key=lambda member: (member.cores_per_gpu is None, member.cores_per_gpu or 0)):
        cores = member.cores_per_gpu
        if not clusters or (cores and cores >= 2 * fewest):
            clusters.append([])
            fewest = cores or 0
        clusters[-1].append(member)
    return clusters
