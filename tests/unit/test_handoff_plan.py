"""Dealing tasks out to hosts, and the runner's own placement, which must agree with the controller's."""

import collections
import random

import msgspec
import pytest

from fleetctl.agent.runner import placed
from fleetctl.agent.share_placement import Turn
from fleetctl.inventory.job import Job
from fleetctl.jobs.handing import needs_on
from fleetctl.model import Host, ObservedGpu, ObservedTask, ObservedWorker, Snapshot
from fleetctl.plan.assign import Demand, Limits, assign
from fleetctl.plan.deal import Capacity, Pile, Seat, capacity_of, deal
from fleetctl.remote.launch_spec import program_spec


def mostly(chance, usual, *rare):
    return usual if chance.random() < 0.85 else chance.choice(rare)


def any_gpu(chance, index):
    used = chance.choice([0, 0, 0, 500, 2000, 2001, 9000, 20000, 23500])
    memory = mostly(chance, {"total_mib": 24000, "used_mib": used, "free_mib": 24000 - used}, {}, {"used_mib": used})
    odd = [{"fault": "lost"}, {"denied": True}, {"shared": True}, {"mode": "mig"}, *[{"mode": "exclusive"}] * 3]
    fields = {"name": mostly(chance, "RTX 4090", "L40S"), "util": chance.choice([None, 0, 40]), "uuid": f"GPU-{index}"}
    return ObservedGpu(index=index, processes=int(used > 0), **fields, **memory, **mostly(chance, {}, *odd))


def any_occupant(chance, number, gpu_count):
    gpus = tuple(sorted(chance.sample(range(gpu_count), min(gpu_count, mostly(chance, 1, 0, 2)))))
    fields = {
        "name": f"o{number}",
        "gpus": gpus,
        "state": mostly(chance, "running", "starting", "finished", "stopping", "backoff"),
        "pid": mostly(chance, 7, None),
        "age_s": chance.choice([1, 1000]),
        "vram_mib": chance.choice([None, 4000, 11000]),
        "used_mib": chance.choice([None, 0, 500, 9000]),
        **mostly(chance, {}, {"leftovers": True}, {"stranded": True}, {"seen_on": (chance.randrange(gpu_count),)}),
    }
    if chance.random() < 0.2:
        return ObservedWorker(pool=chance.choice(["pool", "a", None]), **fields)
    owner, shares_mib = mostly(chance, "ours", "theirs", None), mostly(chance, (), (3000,) * len(gpus))
    return ObservedTask(pool=chance.choice("abcd"), key=f"k{number}", owner=owner, shares_mib=shares_mib, **fields)


def any_job(chance, name):
    vram_mib = chance.choice([None, None, 4000, 11000])
    group = {"group_gpus": True, "vram_mib": chance.choice([11000, 30000])}
    sizes = [{}, {}, {"gpu_count": 2}, {"gpu_count": 3}, {"gpus": (1, 0)}, group, {"gpu_count": 0, "vram_mib": None}]
    keys = {
        "vram_mib": vram_mib,
        "per_gpu": chance.choice([1, 2, None if vram_mib else 1]),
        "per_host": mostly(chance, None, 1, 3),
        "when_busy": mostly(chance, "wait", "share"),
        "free_below_mib": mostly(chance, None, 100, 10000),
        "models": mostly(chance, (), ("4090",)),
    }
    return Job(name=name, command="x", **keys | chance.choice(sizes))


def any_host(chance):
    gpu_count = chance.randint(1, 6)
    occupants = [any_occupant(chance, number, gpu_count) for number in range(chance.randint(0, 4))]
    snapshot = Snapshot(
        gpus=tuple(any_gpu(chance, index) for index in range(gpu_count)),
        workers=tuple(o for o in occupants if isinstance(o, ObservedWorker)),
        tasks=tuple(o for o in occupants if isinstance(o, ObservedTask)),
        **mostly(chance, {}, {}, {}, {"drained": True}, {"release_hold": "x"}, {"tuning": "x"}),
    )
    return Host(name="h", gpus=mostly(chance, None, (0, 1, 2))), snapshot


def test_the_runner_chooses_what_the_scheduler_would():
    starts = 0
    for seed in range(2500):
        chance = random.Random(seed)
        (host, snapshot), vram_by_pool = any_host(chance), {"pool": 6000}
        demands = [Demand(name, any_job(chance, name), chance.randint(1, 4)) for name in "abc"]
        max_gpus, spared = chance.choice([None, None, 1, 2, 4]), mostly(chance, [], [0])
        held = frozenset(("h", i) for t in snapshot.tasks if t.holds_gpus and t.owner == "ours" for i in t.gpus)
        limits = Limits(max_gpus, held, frozenset(("h", index) for index in spared))
        expected = [
            [(list(p.gpus), list(p.shares_mib)) for p in assignment.chosen]
            for assignment in assign(demands, host, snapshot, vram_by_pool, limits)
        ]
        turn = Turn(msgspec.json.decode(msgspec.json.encode(snapshot)), vram_by_pool, max_gpus, ["ours"], spared)
        assert turn.choose([(d.label, needs_on(d.job, host, snapshot), d.waiting) for d in demands]) == expected, seed
        starts += sum(map(len, expected))
    assert starts > 2500


@pytest.mark.parametrize("pin", [True, False])
@pytest.mark.parametrize("fault", [None, "lost"])
def test_the_runner_fills_in_the_gpus_as_the_controller_would(pin, fault):
    job = Job(name="j", command="x --on '{gpus}' {devices} -n{gpu_count}", env={"G": "~/{gpus}"}, log="{gpus}", pin=pin)
    gpus = tuple(ObservedGpu(index=i, uuid=f"GPU-{i}", fault=None if i else fault) for i in range(3))
    host, snapshot, blanks = Host(name="h"), Snapshot(gpus=gpus), {n: f"B{n}" for n in ("gpus", "devices", "gpu_count")}
    spec = program_spec(job, "j.0", host, snapshot, (), blanks)
    spec["env"] |= {"CUDA_VISIBLE_DEVICES": "Bvisible"} if pin else {}
    expected = program_spec(job, "j.0", host, snapshot, (1, 2), {})
    assert placed(spec, "B", pin, ([1, 2], []), msgspec.to_builtins(gpus)) == expected


def cards(gpus, each=1, in_use=False):
    return Capacity(gpus // each, gpus - gpus % each, each, in_use)


IDLE = {"a": Seat(), "b": Seat()}
CASES = {
    "by capacity, and in turn": ([Pile(6, {"a": cards(2), "b": cards(1)})], IDLE, None, ["aabaab"]),
    "a later job goes where less waits": ([Pile(2, {"a": cards(1)}), Pile(3, {"a": cards(1), "b": cards(1)})], IDLE, None, ["aa", "bba"]),
    "running tasks count": ([Pile(1, {"a": cards(1), "b": cards(1)})], {"a": Seat(1, 1.0), "b": Seat()}, None, ["b"]),
    "a host that others fill is the last resort": ([Pile(2, {"a": cards(8, in_use=True), "b": cards(1)}), Pile(1, {"a": cards(8, in_use=True)})], IDLE, None, ["bb", "a"]),
    "a share has a limit": ([Pile(2, {"a": cards(1)}), Pile(2, {"a": cards(1)})], {"a": Seat(room=3)}, None, ["aa", "a"]),
    "small tasks leave a host to a large one": ([Pile(6, {"a": cards(4), "b": cards(4)}), Pile(1, {"a": cards(4, 4), "b": cards(4, 4)})], IDLE, 6, ["aabaab", "a"]),
    "held GPUs stay where they are": ([Pile(1, {"a": cards(4, 4), "b": cards(4, 4)})], {"a": Seat(2), "b": Seat(2)}, 4, [""]),
    "tasks with no GPU need no part": ([Pile(2, {"a": Capacity(1, 0, 0), "b": Capacity(1, 0, 0)})], IDLE, 0, ["ab"]),
}  # fmt: skip


@pytest.mark.parametrize(("piles", "seats", "max_gpus", "expected"), CASES.values(), ids=CASES)
def test_deal(piles, seats, max_gpus, expected):
    assert ["".join(hosts) for hosts in deal(piles, seats, max_gpus).hosts] == expected


def test_a_deal_keeps_to_max_gpus_and_gives_no_host_what_it_cannot_start():
    dealt = 0
    for seed in range(100):
        chance = random.Random(seed)
        hosts = {name: any_host(chance) for name in "xyz"}
        seats = {name: Seat(chance.randint(0, 2), room=chance.randint(0, 12)) for name in hosts}
        piles, max_gpus = [], chance.randint(1, 12)
        for job in (any_job(chance, name) for name in "abc"):
            found = {name: capacity_of(job, *host, {}) for name, host in hosts.items()}
            piles.append(Pile(chance.randint(0, 9), {name: one for name, one in found.items() if one}))
        result = deal(piles, seats, max_gpus)
        assert sum(result.parts.values()) <= max_gpus, seed
        if sum(seat.held_gpus for seat in seats.values()) <= max_gpus:
            assert all(result.parts[name] >= seat.held_gpus for name, seat in seats.items()), seed
        for pile, names in zip(piles, result.hosts, strict=True):
            assert len(names) <= pile.waiting, seed
            assert all(pile.capacities[name].gpus_for_a_task <= result.parts[name] for name in names), seed
        counts = collections.Counter(name for names in result.hosts for name in names)
        assert all(counts[name] <= seat.room for name, seat in seats.items()), seed
        dealt += counts.total()
    assert dealt > 200
