"""The planner, as tables. A move reads `start n1b 0`: its action, its worker and its GPUs."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetctl.inventory.job import Job
from fleetctl.inventory.pool import Pool
from fleetctl.model import Adoption, Host, ObservedGpu, ObservedTask, ObservedWorker, Snapshot
from fleetctl.plan.names import free_names
from fleetctl.plan.placement import find_placements
from fleetctl.plan.pools import Goal, plan
from fleetctl.plan.stops import plan_restart


def make_gpu(index=0, name="NVIDIA GeForce RTX 4090", used=0, total=24000, **more):
    return ObservedGpu(
        index=index, uuid=f"GPU-{index}", name=name, total_mib=total, used_mib=used, free_mib=total - used, **more
    )


def make_worker(letter, state="running", gpu=0, adopted=False, guessed=False, fits=(), **more):
    facts = {
        "adoption": Adoption(fits=fits, guessed=guessed) if adopted or fits else None,
        "pool": "p",
        "launched_at": ord(letter[0]),
        "age_s": 1000,
        "pid": 1 if state == "running" else None,
        "gpus": (gpu,),
    }
    return ObservedWorker(name=f"n1{letter}", state=state, **{**facts, **more})


def moves(workers=(), gpus=None, per_gpu=2, goal=None, host=None, drained=False, **keys):
    targets = per_gpu if per_gpu is None or isinstance(per_gpu, dict) else {"default": per_gpu}
    snapshot = Snapshot(gpus=tuple(gpus or [make_gpu()]), workers=tuple(workers), drained=drained)
    pool = Pool(name="p", command="x", per_gpu=targets, **keys)
    return plan([pool], host or Host(name="n1"), snapshot, goal or Goal()).moves


def brief(found):
    return [" ".join(filter(None, (m.action, m.worker, ",".join(map(str, m.gpus))))) for m in found]


TWO = [make_gpu(0), make_gpu(1)]
TOP_UP = {
    "fills an idle GPU": ({}, ["start n1a 0", "start n1b 0"]),
    "takes the first free letter": ({"workers": [make_worker("b")]}, ["start n1a 0"]),
    "names are unique across pools": ({"workers": [make_worker("a", pool="q"), make_worker("b", "stopped", pool="q")]}, ["start n1c 0", "start n1d 0"]),
    "never stops a running worker": ({"workers": map(make_worker, "abc")}, []),
    "counts a worker that waits its turn": ({"workers": [make_worker("a", "starting"), make_worker("b")]}, []),
    "waits for one that is stopping": ({"workers": [make_worker("a", "stopping"), make_worker("b")]}, ["hold n1a 0"]),
    "replaces one in backoff now": ({"workers": [make_worker("a", "backoff"), make_worker("b")]}, ["start n1a 0"]),
    "does not hurry a surplus worker in backoff": ({"workers": [make_worker("a"), make_worker("b"), make_worker("c", "backoff")]}, ["hold n1c 0"]),
    "a replacement keeps its GPU": ({"gpus": TWO, "per_gpu": 1, "workers": [make_worker("a", "stopped", 1)]}, ["start n1b 0", "start n1a 1"]),
    "a name from a vanished GPU is reused": ({"per_gpu": 1, "workers": [make_worker("x", "lost", 3, stranded=True)]}, ["start n1x 0"]),
    "leftovers go first": ({"per_gpu": 1, "workers": [make_worker("a", "lost", leftovers=True)]}, ["stop n1a 0"]),
    "a foreign name is not reused": ({"per_gpu": 1, "workers": [make_worker("-pid7", "stopped", adopted=True)]}, ["start n1a 0"]),
    "no key and no default": ({"per_gpu": {"L40": 1}}, ["hold 0"]),
    "a faulty GPU is left alone": ({"gpus": [make_gpu(0, fault="lost"), make_gpu(1)], "per_gpu": 1, "workers": [make_worker("a", "backoff")]}, ["hold 0", "start n1b 1"]),
    "an exclusive GPU takes one": ({"gpus": [make_gpu(mode="exclusive")]}, ["hold 0", "start n1a 0"]),
    "an exclusive GPU in use takes none": ({"gpus": [make_gpu(mode="exclusive", processes=1)], "per_gpu": 1}, ["hold 0"]),
    "only the host's listed GPUs": ({"gpus": TWO, "per_gpu": 1, "host": Host(name="n1", gpus=(1,))}, ["start n1a 1"]),
    "max_per_host is spread evenly": ({"gpus": TWO, "per_gpu": 4, "max_per_host": 3}, ["start n1a 0", "start n1b 0", "start n1c 1"]),
    "max_per_host counts what runs": ({"gpus": TWO, "per_gpu": 4, "max_per_host": 4, "workers": map(make_worker, "abc")}, ["start n1d 1"]),
    "max_per_host counts a crowded GPU": ({"gpus": TWO, "per_gpu": 2, "max_per_host": 4, "workers": map(make_worker, "abc")}, ["start n1d 1", "hold 1"]),
    "max_per_host goes to a GPU that has room": ({"gpus": [make_gpu(0, used=23000), make_gpu(1)], "max_per_host": 1, "vram_mib": 3000}, ["start n1a 1"]),
    "max_per_host goes to a GPU that others leave free": ({"gpus": [make_gpu(0, used=9000), make_gpu(1)], "max_per_host": 2, "free_below_mib": 2000}, ["start n1a 1", "start n1b 1"]),
    "a worker across two groups counts once toward max_per_host": ({"gpus": [make_gpu(n) for n in range(4)], "gpu_count": 2, "max_per_host": 3, "workers": [make_worker("a", gpus=(1, 2)), make_worker("b", gpus=(0, 1))]}, ["start n1c 2,3"]),
    "per_host workers have no GPU": ({"per_gpu": None, "per_host": 1}, ["start n1a"]),
    "others' memory is counted": ({"gpus": [make_gpu(used=19000)], "vram_mib": 3000}, ["start n1a 0", "hold 0"]),
    "a loading worker's memory is promised": ({"gpus": [make_gpu(used=19000)], "vram_mib": 3000, "workers": [make_worker("a", age_s=299)]}, ["hold 0"]),
    "after five minutes it is taken to be loaded": ({"gpus": [make_gpu(used=19000)], "vram_mib": 3000, "workers": [make_worker("a", age_s=300)]}, ["start n1b 0"]),
    "a crashed worker's memory is promised while its children are ended": ({"gpus": [make_gpu(used=19000)], "vram_mib": 3000, "per_gpu": 2, "workers": [make_worker("a", "stopping")]}, ["hold n1a 0", "hold 0"]),
    "and before its keeper has noticed": ({"gpus": [make_gpu(used=19000)], "vram_mib": 3000, "workers": [make_worker("a", pid=None)]}, ["hold 0"]),
    "measured use is not promised twice": ({"gpus": [make_gpu(used=20000)], "vram_mib": 3000, "workers": [make_worker("a", age_s=1, used_mib=2000)]}, ["start n1b 0"]),
    "a worker keeps its vram while it uses less": ({"vram_mib": 13000, "workers": [make_worker("a")]}, ["hold 0"]),
    "unreadable memory is no room": ({"gpus": [ObservedGpu(index=0, name="X")], "vram_mib": 1}, ["hold 0"]),
    "counts need no memory reading": ({"gpus": [ObservedGpu(index=0, name="X")], "per_gpu": 1}, ["start n1a 0"]),
    "auto fits what there is room for": ({"gpus": [make_gpu(used=3000)], "per_gpu": "auto", "vram_mib": 10000}, ["start n1a 0", "start n1b 0"]),
    "free_below leaves a colleague's GPU": ({"gpus": [make_gpu(0, used=2001), make_gpu(1, used=2000)], "per_gpu": 1, "free_below_mib": 2000}, ["hold 0", "start n1a 1"]),
    "free_below does not count our own": ({"gpus": [make_gpu(used=9000)], "free_below_mib": 2000, "workers": [make_worker("a", used_mib=8000)]}, ["start n1b 0"]),
    "groups of GPUs": ({"gpus": [make_gpu(n) for n in range(5)], "per_gpu": 1, "gpu_count": 2}, ["start n1a 0,1", "start n1b 2,3", "hold 4"]),
    "a group is of one model": ({"gpus": [make_gpu(0, "L4"), make_gpu(1), make_gpu(2)], "per_gpu": 1, "gpu_count": 2}, ["hold 0", "start n1a 1,2"]),
    "a drained host": ({"drained": True}, ["hold 0"]),
}  # fmt: skip

OUTDATED = {"revision": "old"}
REBALANCE = {
    "stops the youngest": ({"workers": [make_worker("a", launched_at=999), make_worker("b"), make_worker("c"), make_worker("d")]}, ["stop n1a 0", "stop n1d 0"]),
    "replaces the lost": ({"workers": [make_worker("a", "lost"), make_worker("b")]}, ["start n1a 0"]),
    "leaves the stopped and the finished": ({"workers": [make_worker("a", "stopped"), make_worker("b", "finished")]}, []),
    "reports the crashing": ({"workers": [make_worker("a", "backoff"), make_worker("b", "failed")]}, ["hold n1a 0", "hold n1b 0"]),
    "replaces the outdated that do not run": ({"per_gpu": 4, "workers": [make_worker("a", "backoff", **OUTDATED), make_worker("b", "finished", **OUTDATED), make_worker("c", "stopped", **OUTDATED), make_worker("d", **OUTDATED)]}, ["start n1a 0", "start n1b 0"]),
    "what it leaves goes first": ({"workers": [make_worker("a", "stopped"), make_worker("b"), make_worker("c")]}, ["stop n1a 0"]),
    "forgets the lost beyond the target": ({"workers": [make_worker("a"), make_worker("b"), make_worker("c", "lost")]}, ["stop n1c 0"]),
    "never signals an adopted worker": ({"per_gpu": 0, "workers": [make_worker("a"), make_worker("z", adopted=True)]}, ["stop n1a 0", "hold 0"]),
    "stops nothing on a guess": ({"gpus": TWO, "per_gpu": 1, "workers": [make_worker("a"), make_worker("z", adopted=True, guessed=True)]}, []),
    "memory makes no surplus": ({"gpus": [make_gpu(used=24000)], "per_gpu": "auto", "vram_mib": 20000, "workers": map(make_worker, "ab")}, []),
    "stops nothing on a faulty GPU": ({"gpus": [make_gpu(fault="lost")], "workers": map(make_worker, "abc")}, ["hold 0"]),
    "stops what is on a GPU taken from it": ({"gpus": TWO, "host": Host(name="n1", gpus=(1,)), "per_gpu": 1, "workers": [make_worker("a"), make_worker("b", gpu=1)]}, ["stop n1a 0"]),
    "stops what is on a host taken from it": ({"hosts": ("other",), "workers": [make_worker("a")]}, ["stop n1a 0"]),
    "leaves a pool that it does not name": ({"per_gpu": 0, "workers": [make_worker("a", pool="q")]}, []),
    "max_per_host does not move a stopped worker to another GPU": ({"gpus": TWO, "max_per_host": 1, "workers": [make_worker("a", "stopped", 1)]}, []),
    "a stopped worker takes a place of max_per_host, and no memory": ({"gpus": [make_gpu(0, used=23000), make_gpu(1, used=20000)], "max_per_host": 2, "vram_mib": 3000, "workers": [make_worker("a", "stopped", 1)]}, ["start n1b 1"]),
    "stops nothing where a faulty GPU may have shifted the groups": ({"gpus": [make_gpu(0, "L4"), ObservedGpu(index=1, fault="lost"), make_gpu(2), make_gpu(3), make_gpu(4)], "gpu_count": 2, "per_gpu": 1, "workers": [make_worker("a", gpus=(1, 2)), make_worker("b", gpus=(3, 4))]}, ["hold 0,1", "hold 2,3", "hold 4"]),
    "a lower max_per_host": ({"gpus": TWO, "max_per_host": 2, "workers": [make_worker("a"), make_worker("b"), make_worker("c", gpu=1), make_worker("d", gpu=1)]}, ["stop n1b 0", "stop n1d 1"]),
}  # fmt: skip


@pytest.mark.parametrize(("case", "expected"), TOP_UP.values(), ids=TOP_UP)
def test_top_up(case, expected):
    found = moves(**case)
    assert brief(found) == expected
    assert all(str(move.reason) != repr(move.reason) for move in found), "a reason has no wording"


@pytest.mark.parametrize(("case", "expected"), REBALANCE.values(), ids=REBALANCE)
def test_rebalance(case, expected):
    assert brief(moves(**case, goal=Goal(rebalance=True, revisions={"p": "new"}))) == expected


@pytest.mark.parametrize("state", ["finished", "failed", "stopped", "lost"])
def test_top_up_replaces_whatever_has_ended_under_its_name(state):
    (move,) = moves([make_worker("a"), make_worker("q", state, ordinal=7)])
    assert (move.worker, move.ordinal, str(move.reason)) == ("n1q", 7, f"1 of 2 running; was {state}")


def test_pools_share_one_gpus_memory():
    pools = [Pool(name=name, command=name, per_gpu={"default": 1}, vram_mib=13000) for name in "pq"]
    found = plan(pools, Host(name="n1"), Snapshot(gpus=(make_gpu(),)), Goal()).moves
    assert brief(found) == ["start n1a 0", "hold 0"]
    assert found[1].shortfall.code == "no_room"


def test_names_go_on_past_z_and_take_a_hyphen_after_a_letter():
    assert list(itertools.islice(free_names("nc-048", ()), 25, 28)) == ["nc-048z", "nc-048aa", "nc-048ab"]
    assert next(free_names("box", {"box-a"})) == "box-b"


STATES = ["starting", "running", "stopping", "backoff", "finished", "failed", "stopped", "lost"]


@given(
    st.lists(st.tuples(st.sampled_from(STATES), st.integers(0, 2), st.booleans()), max_size=12),
    st.integers(0, 4),
    st.integers(0, 13),
    st.booleans(),
)
def test_no_plan_passes_a_target_or_uses_a_live_name(described, target, most, rebalance):
    workers = [
        make_worker(chr(97 + position), state, gpu, adopted=adopted and state == "running")
        for position, (state, gpu, adopted) in enumerate(described)
    ]
    found = moves(workers, [make_gpu(n) for n in range(3)], target, Goal(rebalance=rebalance), max_per_host=most)
    present = {worker.name: worker for worker in workers if worker.present}
    new = [move for move in found if move.action == "start" and move.worker not in present]
    acts = [move.worker for move in found if move.action != "hold"]
    assert len(set(acts)) == len(acts)
    assert all(present[move.worker].state == "backoff" for move in found if move.action == "start" and move not in new)
    assert not new or len(present) + len(new) <= most
    for move in new:
        assert sum(other.gpus == move.gpus for other in [*present.values(), *new]) <= target
    for move in found:
        assert move.action != "stop" or (rebalance and not getattr(present.get(move.worker), "adopted", False))


amounts = st.one_of(st.none(), st.sampled_from([0, 1, 100, 24000, 1 << 40]))
indices = st.lists(st.integers(0, 3), max_size=3).map(tuple)
any_gpu = st.builds(
    ObservedGpu,
    index=st.integers(0, 3),
    name=st.sampled_from([None, "", "X", "A100"]),
    total_mib=amounts,
    used_mib=amounts,
    free_mib=amounts,
    util=amounts,
    mode=st.sampled_from(["default", "exclusive", "mig", "?"]),
    fault=st.sampled_from([None, None, "x"]),
)
shared = {
    "name": st.sampled_from(["n1a", "n1b", "x"]),
    "pool": st.sampled_from([None, "p", "q"]),
    "state": st.sampled_from([*STATES, "?"]),
    "gpus": indices,
    "used_mib": amounts,
    "pid": amounts,
    "stranded": st.booleans(),
    "leftovers": st.booleans(),
}
any_worker = st.builds(
    ObservedWorker, **shared, ordinal=amounts, adoption=st.none() | st.builds(Adoption, guessed=st.booleans())
)
any_task = st.builds(ObservedTask, **shared, key=st.just("k"), shares_mib=indices)
some_tasks = st.lists(any_task, max_size=5).map(tuple)
some_workers = st.lists(any_worker, max_size=5).map(tuple)


@given(
    st.builds(
        Snapshot, gpus=st.none() | st.lists(any_gpu, max_size=4).map(tuple), workers=some_workers, tasks=some_tasks
    ),
    st.booleans(),
)
def test_no_snapshot_that_a_host_could_send_crashes_a_planner(snapshot, flag):
    host, job = Host(name="n1"), Job(name="p", command="x", vram_mib=3000 if flag else None, group_gpus=flag)
    pools = [Pool(name="p", command="x", per_gpu={"default": "auto" if flag else 2}, vram_mib=3000, max_per_host=9)]
    found = plan(pools, host, snapshot, Goal(rebalance=flag)).moves
    found += [move for part in plan_restart(pools, host, snapshot, Goal(), {"n1a"}) for move in part]
    gpus = {gpu.index for gpu in snapshot.gpus or ()}
    assert all(set(move.gpus) <= gpus for move in found if move.action == "start")
    assert all(set(place.gpus) <= gpus for place in find_placements(job, "p", host, snapshot, {}, 5).free)


def test_a_replacement_that_moves_to_another_gpu_needs_room_beside_a_worker_that_is_loading_there():
    workers = [make_worker("a", age_s=1), make_worker("b", "lost", gpu=1)]
    goal = Goal(rollout=True, only="n1b".__eq__, budgeted=frozenset(["n1a", "n1b"]))
    gpus = [make_gpu(0, total=9000), make_gpu(1, "NVIDIA L40S")]
    assert brief(moves(workers, gpus, {"RTX 4090": 2, "L40S": 0}, goal, vram_mib=5000)) == ["hold 0"]
