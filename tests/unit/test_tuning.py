"""The pure parts of `tune`: the search, the meter, the groups, and the planner under a lease."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench import curves
from fleetctl.inventory.job import Job
from fleetctl.inventory.override import Override
from fleetctl.inventory.pool import Pool
from fleetctl.model import Host, ObservedTask, Snapshot
from fleetctl.plan import groups
from fleetctl.plan.curve import Window
from fleetctl.plan.placement import find_placements, placements_if_empty
from fleetctl.plan.pools import Goal, Tuning, plan
from fleetctl.plan.search import MAX_WINDOWS, Search, choose, next_count
from fleetctl.tuning.meter import Meter
from tests.unit.test_plan import make_gpu, make_worker

POOL = Pool(name="p", command="x", per_gpu={"default": 2}, vram_mib=3000)


def search(rates, before, limit=16):
    """With no noise. A rate of 0 is a crash, and the last rate holds for higher counts."""
    windows, failed, asked = [], [], []
    while count := next_count(state := Search(before, limit, windows, failed)):
        asked.append(count)
        rate = rates[min(count, len(rates)) - 1]
        windows.append(Window(count, rate)) if rate else failed.append(count)
    choice = choose(state)
    return choice and choice.best, asked


CURVES = {
    "a peak": ([100, 190, 270, 345, 400, 350, 300, 250], 5),
    "a plateau": ([140, 260, 370, 370], 3),
    "flat": ([100], 1),
    "falling": ([100, 90, 80, 70], 1),
    "a crash": ([100, 200, 300, 0], 3),
    "only one fits": ([100, 0], 1),
    "rising at the limit": (list(range(100, 1700, 100)), 16),
    "a gain too small for a worker": ([100, 200, 202, 203], 2),
    "nothing works": ([0], None),
}


@pytest.mark.parametrize("before", [1, 2, 4, 9])
@pytest.mark.parametrize("name", CURVES)
def test_the_search_finds_the_best_count_of_a_clean_curve(name, before):
    rates, best = CURVES[name]
    assert search(rates, before)[0] == best


def test_the_limit_at_which_workers_crash_is_found_by_halving():
    best, asked = search([*range(100, 1000, 100), 0], before=2)
    assert (best, [count for count in asked if count > 9]) == (9, [16, 12, 10])


def test_more_workers_are_not_chosen_unless_they_were_seen_to_do_more():
    windows = [Window(1, 100), Window(2, 230), Window(3, 229, 1.0), Window(3, 229, 1.0)]
    assert choose(Search(before=2, limit=3, windows=windows)).best == 2


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([0, 1, 50, 100, 101, 400, 1e9]), min_size=1, max_size=8),
    st.integers(1, 12),
    st.integers(1, 8),
)
def test_on_any_curve_the_search_ends_within_its_limits_and_below_every_crash(rates, before, limit):
    best, asked = search(rates, before, limit)
    crashed = [count for count in asked if not rates[min(count, len(rates)) - 1]]
    assert max(asked) <= limit and len(asked) - len(crashed) <= MAX_WINDOWS + limit
    assert crashed == sorted(set(crashed), reverse=True)
    assert best is None or (best in asked and best < min(crashed, default=limit + 1))
    assert best is not None or 1 in crashed


@pytest.mark.heavy
def test_the_search_meets_its_targets_on_a_sample_of_the_benchmarks_noisy_curves():
    found = curves.score(curves.tune, range(150))
    assert found.within_5 >= 0.92 and found.within_10 >= 0.96
    assert found.windows <= 12 and found.workers <= 1.2 and found.crashes == 0
    assert curves.score(curves.fill_the_memory, range(150)).crashes == 30


def metered(readings, now):
    """Each reading is a time and a count."""
    workers = [make_worker("a", count=count, counted_at=at) for at, count in readings]
    meter = Meter(workers[:1])
    for worker in workers[1:]:
        meter.read([worker], now)
    return meter.per_hour(now) / 3600


@pytest.mark.parametrize(
    ("readings", "now", "per_second"),
    [
        ([(1, 50_000), (2, 50_010), (3, 50_020), (4, 50_030)], 4.5, 10),
        ([(1, None), (2, 900), (3, 910), (4, 920)], 4, 10),
        ([(1, 0), (7, 64), (8, 64), (15, 128), (23, 192)], 30, 8),
        ([(1, 80), (2, 90), (3, 100), (4, 10), (5, 20)], 5, 10),
        ([(1, 50_000), (2, 50_010), (3, 50_020), (4, 49_000), (5, 49_010)], 5, 10),
        ([(0, 0), (2, 20), (4, 40), (6, 60), (8, 5), (10, 25)], 10, 10),
        ([(1, 80), (2, 90), (3, 100), (7, 10), (8, 20), (9, 30)], 9, 40 / 7),
        ([(1, 0), (2, 10), (3, 20), (4, 30)], 22, 1),
        ([(1, 5), (2, 5)], 9, 0),
    ],
    ids=["resumed", "loading", "large steps", "reset", "checkpoint", "reset unseen", "pause", "stalled", "never moves"],
)
def test_the_meter_times_work_from_step_to_step(readings, now, per_second):
    assert metered(readings, now) == pytest.approx(per_second)


def grouped(snapshots, pool=POOL):
    by_model = {}
    for name, snapshot in snapshots.items():
        for model, member in groups.members_of(pool, Host(name=name), snapshot, Goal()).items():
            by_model.setdefault(model, []).append(member)
    return [
        (g.model, "".join(m.host.name for m in g.members), "".join(m.host.name for m in g.tried), g.split)
        for g in groups.group(pool, by_model)
    ]


def host(cores=8, gpus=None, **more):
    return Snapshot(gpus=tuple(gpus or [make_gpu()]), cores=cores, **more)


def test_hosts_are_grouped_by_model_cores_memory_and_override():
    two = [make_gpu(0), make_gpu(1)]
    assert grouped({name: host() for name in "abcd"}) == [("RTX 4090", "abcd", "abc", False)]
    assert grouped({"a": host(8), "b": host(15), "c": host(16, two)}) == [("RTX 4090", "abc", "abc", False)]
    assert grouped({"a": host(8), "b": host(8, two)}) == [("RTX 4090", "b", "b", True), ("RTX 4090", "a", "a", True)]
    assert [
        group[1:]
        for group in grouped(
            {"a": host(), "b": host(gpus=[make_gpu(total=48000)]), "c": host(gpus=[make_gpu(total=22700)])}
        )
    ] == [("ac", "ac", True), ("b", "b", True)]
    overrides = (Override(hosts=("b",), per_gpu=2), Override(hosts=("c",), per_gpu={"L40S": 1}, env={"A": "1"}))
    pool = Pool(name="p", command="x", per_gpu={"default": 2}, overrides=overrides)
    assert [group[1:] for group in grouped({name: host() for name in "abc"}, pool)] == [
        ("ac", "ac", False),
        ("b", "b", True),
    ]


def test_two_models_of_one_host_are_tried_on_other_hosts_where_there_are_any():
    mixed = host(16, [make_gpu(0), make_gpu(1, "NVIDIA L40S")])
    assert grouped({"a": mixed, "b": host()}) == [("L40S", "a", "a", False), ("RTX 4090", "ab", "b", False)]


UNFIT = {
    "drained": {"drained": True},
    "leased": {"tuning": "other"},
    "a faulty GPU": {"gpus": [make_gpu(0), make_gpu(1, fault="lost")]},
    "another pool": {"workers": (make_worker("a", pool="q"),)},
    "an adopted worker": {"workers": (make_worker("a", adopted=True),)},
    "a task": {"tasks": (ObservedTask(name="j.0", key="k", pool="j", state="running", gpus=(0,), pid=1),)},
    "a stranger's memory": {"gpus": [make_gpu(used=9000)]},
    "a crashing worker": {"workers": (make_worker("a", "backoff"),)},
    "more workers than would fit again": {"workers": tuple(make_worker(letter) for letter in "abcdefghi")},
    "a lost worker": {"workers": (make_worker("a", "lost"),)},
}


@pytest.mark.parametrize("name", UNFIT)
def test_a_host_that_is_sick_or_shared_gets_no_trial(name):
    assert grouped({"a": host(**UNFIT[name])}) == [("RTX 4090", "a", "", False)]


def planned(goal, lease, workers):
    moves = plan([POOL], Host(name="n1"), host(workers=tuple(workers), tuning=lease), goal).moves
    return [(move.action, move.worker, move.intent or (move.shortfall and move.shortfall.code)) for move in moves]


def trial(count, kept="", left_alone=""):
    names = [frozenset(f"n1{letter}" for letter in letters) for letters in (left_alone, kept)]
    return Goal(rebalance=True, tuning=Tuning("mine", {(0,): count}, *names))


def test_a_lease_keeps_other_commands_out_and_a_lapsed_one_keeps_tune_out():
    five = [make_worker(letter) for letter in "abcde"]
    assert planned(Goal(rebalance=True), "mine", five) == planned(Goal(), "mine", []) == [("hold", None, None)]
    assert planned(Goal(rollout=True), "mine", five) == [("hold", None, "tuning")]
    assert planned(trial(1), None, five) == planned(trial(1), "other", five) == [("hold", None, None)]
    job = Job(name="j", command="x")
    assert not find_placements(job, "j", Host(name="n1"), host(tuning="mine"), {}, 1).free
    assert placements_if_empty(job, Host(name="n1"), host(tuning="mine")).free


def test_a_trial_stops_its_own_workers_first_and_keeps_the_records_of_the_others():
    three = [make_worker(letter) for letter in "abc"]
    assert planned(trial(1, kept="bc"), "mine", three) == [("stop", "n1a", "retire"), ("stop", "n1c", "vacate")]
    parked = [make_worker("a"), make_worker("b", "lost"), make_worker("c", "finished")]
    assert planned(trial(1, "ab", "c"), "mine", parked) == []
    assert planned(trial(3, "ab", "c"), "mine", parked) == [("start", "n1b", None), ("start", "n1d", None)]
