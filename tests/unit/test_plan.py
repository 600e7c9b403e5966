"""The planner, as tables. A move reads `start n1b 0`: its action, its worker and its cards."""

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


def card(index=0, name="NVIDIA GeForce RTX 4090", used=0, total=24000, **more):
    return ObservedGpu(
        index=index, uuid=f"GPU-{index}", name=name, total_mib=total, used_mib=used, free_mib=total - used, **more
    )


def seen(letter, state="running", gpu=0, adopted=False, guessed=False, fits=(), **more):
    facts = {
        "adoption": Adoption(fits=fits, guessed=guessed) if adopted or fits else None,
        "pool": "p",
        "launched_at": ord(letter[0]),
        "age_s": 1000,
        "pid": 1 if state == "running" else None,
        "gpus": (gpu,),
    }
    return ObservedWorker(name=f"n1{letter}", state=state, **{**facts, **more})


def moves(workers=(), cards=None, per_gpu=2, goal=None, host=None, drained=False, **keys):
    targets = per_gpu if per_gpu is None or isinstance(per_gpu, dict) else {"default": per_gpu}
    snapshot = Snapshot(gpus=tuple(cards or [card()]), workers=tuple(workers), drained=drained)
    pool = Pool(name="p", command="x", per_gpu=targets, **keys)
    return plan([pool], host or Host(name="n1"), snapshot, goal or Goal()).moves


def brief(found):
    return [" ".join(filter(None, (m.action, m.worker, ",".join(map(str, m.gpus))))) for m in found]


TWO = [card(0), card(1)]
TOP_UP = {
    "fills an idle card": ({}, ["start n1a 0", "start n1b 0"]),
    "takes the first free letter": ({"workers": [seen("b")]}, ["start n1a 0"]),
    "names are unique across pools": ({"workers": [seen("a", pool="q"), seen("b", "stopped", pool="q")]}, ["start n1c 0", "start n1d 0"]),
    "never stops a running worker": ({"workers": map(seen, "abc")}, []),
    "counts a worker that waits its turn": ({"workers": [seen("a", "starting"), seen("b")]}, []),
    "waits for one that is stopping": ({"workers": [seen("a", "stopping"), seen("b")]}, ["hold n1a 0"]),
    "replaces one in backoff now": ({"workers": [seen("a", "backoff"), seen("b")]}, ["start n1a 0"]),
    "does not hurry a surplus worker in backoff": ({"workers": [seen("a"), seen("b"), seen("c", "backoff")]}, ["hold n1c 0"]),
    "a replacement keeps its card": ({"cards": TWO, "per_gpu": 1, "workers": [seen("a", "stopped", 1)]}, ["start n1b 0", "start n1a 1"]),
    "a name from a vanished card is reused": ({"per_gpu": 1, "workers": [seen("x", "lost", 3, stranded=True)]}, ["start n1x 0"]),
    "leftovers go first": ({"per_gpu": 1, "workers": [seen("a", "lost", leftovers=True)]}, ["stop n1a 0"]),
    "a foreign name is not reused": ({"per_gpu": 1, "workers": [seen("-pid7", "stopped", adopted=True)]}, ["start n1a 0"]),
    "no key and no default": ({"per_gpu": {"L40": 1}}, ["hold 0"]),
    "a sick card is left alone": ({"cards": [card(0, fault="lost"), card(1)], "per_gpu": 1, "workers": [seen("a", "backoff")]}, ["hold 0", "start n1b 1"]),
    "an exclusive card takes one": ({"cards": [card(mode="exclusive")]}, ["hold 0", "start n1a 0"]),
    "an exclusive card in use takes none": ({"cards": [card(mode="exclusive", processes=1)], "per_gpu": 1}, ["hold 0"]),
    "only the host's listed cards": ({"cards": TWO, "per_gpu": 1, "host": Host(name="n1", gpus=(1,))}, ["start n1a 1"]),
    "max_per_host is spread evenly": ({"cards": TWO, "per_gpu": 4, "max_per_host": 3}, ["start n1a 0", "start n1b 0", "start n1c 1"]),
    "max_per_host counts what runs": ({"cards": TWO, "per_gpu": 4, "max_per_host": 4, "workers": map(seen, "abc")}, ["start n1d 1"]),
    "max_per_host counts a crowded card": ({"cards": TWO, "per_gpu": 2, "max_per_host": 4, "workers": map(seen, "abc")}, ["start n1d 1", "hold 1"]),
    "max_per_host goes to a card that has room": ({"cards": [card(0, used=23000), card(1)], "max_per_host": 1, "vram_mib": 3000}, ["start n1a 1"]),
    "max_per_host goes to a card that others leave free": ({"cards": [card(0, used=9000), card(1)], "max_per_host": 2, "free_below_mib": 2000}, ["start n1a 1", "start n1b 1"]),
    "a worker across two groups counts once toward max_per_host": ({"cards": [card(n) for n in range(4)], "gpu_count": 2, "max_per_host": 3, "workers": [seen("a", gpus=(1, 2)), seen("b", gpus=(0, 1))]}, ["start n1c 2,3"]),
    "per_host workers have no card": ({"per_gpu": None, "per_host": 1}, ["start n1a"]),
    "others' memory is counted": ({"cards": [card(used=19000)], "vram_mib": 3000}, ["start n1a 0", "hold 0"]),
    "a loading worker's memory is promised": ({"cards": [card(used=19000)], "vram_mib": 3000, "workers": [seen("a", age_s=299)]}, ["hold 0"]),
    "after five minutes it is taken to be loaded": ({"cards": [card(used=19000)], "vram_mib": 3000, "workers": [seen("a", age_s=300)]}, ["start n1b 0"]),
    "a crashed worker's memory is promised while its children are ended": ({"cards": [card(used=19000)], "vram_mib": 3000, "per_gpu": 2, "workers": [seen("a", "stopping")]}, ["hold n1a 0", "hold 0"]),
    "and before its keeper has noticed": ({"cards": [card(used=19000)], "vram_mib": 3000, "workers": [seen("a", pid=None)]}, ["hold 0"]),
    "measured use is not promised twice": ({"cards": [card(used=20000)], "vram_mib": 3000, "workers": [seen("a", age_s=1, used_mib=2000)]}, ["start n1b 0"]),
    "a worker keeps its vram while it uses less": ({"vram_mib": 13000, "workers": [seen("a")]}, ["hold 0"]),
    "unreadable memory is no room": ({"cards": [ObservedGpu(index=0, name="X")], "vram_mib": 1}, ["hold 0"]),
    "counts need no memory reading": ({"cards": [ObservedGpu(index=0, name="X")], "per_gpu": 1}, ["start n1a 0"]),
    "auto fits what there is room for": ({"cards": [card(used=3000)], "per_gpu": "auto", "vram_mib": 10000}, ["start n1a 0", "start n1b 0"]),
    "free_below leaves a colleague's card": ({"cards": [card(0, used=2001), card(1, used=2000)], "per_gpu": 1, "free_below_mib": 2000}, ["hold 0", "start n1a 1"]),
    "free_below does not count our own": ({"cards": [card(used=9000)], "free_below_mib": 2000, "workers": [seen("a", used_mib=8000)]}, ["start n1b 0"]),
    "groups of cards": ({"cards": [card(n) for n in range(5)], "per_gpu": 1, "gpu_count": 2}, ["start n1a 0,1", "start n1b 2,3", "hold 4"]),
    "a group is of one model": ({"cards": [card(0, "L4"), card(1), card(2)], "per_gpu": 1, "gpu_count": 2}, ["hold 0", "start n1a 1,2"]),
    "a drained host": ({"drained": True}, ["hold 0"]),
}  # fmt: skip

OUTDATED = {"revision": "old"}
REBALANCE = {
    "stops the youngest": ({"workers": [seen("a", launched_at=999), seen("b"), seen("c"), seen("d")]}, ["stop n1a 0", "stop n1d 0"]),
    "replaces the lost": ({"workers": [seen("a", "lost"), seen("b")]}, ["start n1a 0"]),
    "leaves the stopped and the finished": ({"workers": [seen("a", "stopped"), seen("b", "finished")]}, []),
    "reports the crashing": ({"workers": [seen("a", "backoff"), seen("b", "failed")]}, ["hold n1a 0", "hold n1b 0"]),
    "replaces the outdated that do not run": ({"per_gpu": 4, "workers": [seen("a", "backoff", **OUTDATED), seen("b", "finished", **OUTDATED), seen("c", "stopped", **OUTDATED), seen("d", **OUTDATED)]}, ["start n1a 0", "start n1b 0"]),
    "what it leaves goes first": ({"workers": [seen("a", "stopped"), seen("b"), seen("c")]}, ["stop n1a 0"]),
    "forgets the lost beyond the target": ({"workers": [seen("a"), seen("b"), seen("c", "lost")]}, ["stop n1c 0"]),
    "never signals an adopted worker": ({"per_gpu": 0, "workers": [seen("a"), seen("z", adopted=True)]}, ["stop n1a 0", "hold 0"]),
    "stops nothing on a guess": ({"cards": TWO, "per_gpu": 1, "workers": [seen("a"), seen("z", adopted=True, guessed=True)]}, []),
    "memory makes no surplus": ({"cards": [card(used=24000)], "per_gpu": "auto", "vram_mib": 20000, "workers": map(seen, "ab")}, []),
    "stops nothing on a sick card": ({"cards": [card(fault="lost")], "workers": map(seen, "abc")}, ["hold 0"]),
    "stops what is on a card taken from it": ({"cards": TWO, "host": Host(name="n1", gpus=(1,)), "per_gpu": 1, "workers": [seen("a"), seen("b", gpu=1)]}, ["stop n1a 0"]),
    "stops what is on a host taken from it": ({"hosts": ("other",), "workers": [seen("a")]}, ["stop n1a 0"]),
    "leaves a pool that it does not name": ({"per_gpu": 0, "workers": [seen("a", pool="q")]}, []),
    "max_per_host does not move a stopped worker to another card": ({"cards": TWO, "max_per_host": 1, "workers": [seen("a", "stopped", 1)]}, []),
    "a stopped worker takes a place of max_per_host, and no memory": ({"cards": [card(0, used=23000), card(1, used=20000)], "max_per_host": 2, "vram_mib": 3000, "workers": [seen("a", "stopped", 1)]}, ["start n1b 1"]),
    "stops nothing where a sick card may have shifted the groups": ({"cards": [card(0, "L4"), ObservedGpu(index=1, fault="lost"), card(2), card(3), card(4)], "gpu_count": 2, "per_gpu": 1, "workers": [seen("a", gpus=(1, 2)), seen("b", gpus=(3, 4))]}, ["hold 0,1", "hold 2,3", "hold 4"]),
    "a lower max_per_host": ({"cards": TWO, "max_per_host": 2, "workers": [seen("a"), seen("b"), seen("c", gpu=1), seen("d", gpu=1)]}, ["stop n1b 0", "stop n1d 1"]),
}  # fmt: skip


@pytest.mark.parametrize(("case", "expected"), TOP_UP.values(), ids=TOP_UP)
def test_top_up(case, expected):
    found = moves(**case)
    assert brief(found) == expected
    assert all(move.reason for move in found)


@pytest.mark.parametrize(("case", "expected"), REBALANCE.values(), ids=REBALANCE)
def test_rebalance(case, expected):
    assert brief(moves(**case, goal=Goal(rebalance=True, revisions={"p": "new"}))) == expected


@pytest.mark.parametrize("state", ["finished", "failed", "stopped", "lost"])
def test_top_up_replaces_whatever_has_ended_under_its_name(state):
    (move,) = moves([seen("a"), seen("q", state, ordinal=7)])
    assert (move.worker, move.ordinal, str(move.reason)) == ("n1q", 7, f"1 of 2 running; was {state}")


def test_pools_share_one_cards_memory():
    pools = [Pool(name=name, command=name, per_gpu={"default": 1}, vram_mib=13000) for name in "pq"]
    found = plan(pools, Host(name="n1"), Snapshot(gpus=(card(),)), Goal()).moves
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
        seen(chr(97 + place), state, gpu, adopted=adopted and state == "running")
        for place, (state, gpu, adopted) in enumerate(described)
    ]
    found = moves(workers, [card(n) for n in range(3)], target, Goal(rebalance=rebalance), max_per_host=most)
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
any_card = st.builds(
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
        Snapshot, gpus=st.none() | st.lists(any_card, max_size=4).map(tuple), workers=some_workers, tasks=some_tasks
    ),
    st.booleans(),
)
def test_no_snapshot_that_a_host_could_send_crashes_a_planner(snapshot, flag):
    host, job = Host(name="n1"), Job(name="p", command="x", vram_mib=3000 if flag else None, group_gpus=flag)
    pools = [Pool(name="p", command="x", per_gpu={"default": "auto" if flag else 2}, vram_mib=3000, max_per_host=9)]
    found = plan(pools, host, snapshot, Goal(rebalance=flag)).moves
    found += [move for part in plan_restart(pools, host, snapshot, Goal(), {"n1a"}) for move in part]
    cards = {card.index for card in snapshot.gpus or ()}
    assert all(set(move.gpus) <= cards for move in found if move.action == "start")
    assert all(set(place.gpus) <= cards for place in find_placements(job, "p", host, snapshot, {}, 5).free)
