"""The decisions of a rollout, as tables."""

import pytest

from fleetctl.inventory.pool import Pool
from fleetctl.model import Host, PoolHistory, SecretChanges, Snapshot, Verdict
from fleetctl.plan import revisions, rollout
from fleetctl.plan.pools import Goal
from fleetctl.plan.stops import plan_restart
from tests.unit.test_plan import brief, make_gpu, make_worker, moves

POOL = Pool(name="p", command="x", per_gpu={"default": 2}, secrets=("TOKEN",))
REJECTED, LIFTED = Verdict(True, 5), Verdict(False, 5)


def table(cases):
    return pytest.mark.parametrize(("case", "expected"), cases.values(), ids=cases.keys())


def host(*workers, clock_s=0, **history):
    return Snapshot(gpus=(make_gpu(),), workers=workers, pools={"p": PoolHistory(**history)}, clock_s=clock_s)


def on(revision, letter="a", state="running", **more):
    return make_worker(letter, state, revision=revision, **more)


def letters(workers):
    return "".join(worker.name[2:] for worker in workers)


VERDICTS = {
    "a later restart lifts a rejection": ((REJECTED, Verdict(False, 6)), False),
    "a later rejection stands": ((LIFTED, Verdict(True, 6)), True),
    "a tie goes to the rejection": ((REJECTED, LIFTED), True),
    "it holds while the setup is the same": ((LIFTED, Verdict(True, 6, revisions.settings_of(POOL))), True),
    "a corrected setup ends it": ((LIFTED, Verdict(True, 6, revisions.settings_of(Pool(name="p", command="x", setup="false")))), False),
}  # fmt: skip


@table(VERDICTS)
def test_hosts_agree_on_a_verdict_in_either_order(case, expected):
    for first, second in (case, case[::-1]):
        assert revisions.rejects(revisions.merged({"r": first}, {"r": second}), "r", POOL) is expected


FALLBACKS = {
    "the newest good one comes first": ((host(good=("g0", "g1", "bad")), ()), ["g1", "g0"]),
    "then what sound workers run": ((host(on("old"), good=("g",)), ("mine",)), ["g", "old", "mine"]),
    "a lost worker shows what ran before a reboot": ((host(on("old", state="lost")), ()), ["old"]),
    "a crashing worker shows nothing": ((host(on("other", state="backoff", failures=2)), ()), []),
    "one that runs again after a crash is better than none": (
        (host(on("old", failures=1), installed="old"), ()),
        ["old"],
    ),
    "but not if it has loaded other files": ((host(on("old", failures=1), installed="later"), ()), []),
    "nor if a good revision is known": ((host(on("old", failures=1), good=("g",)), ()), ["g"]),
    "a worker that has just been launched shows nothing while its peer is down": (
        (host(on("old", launched_at=99), on("old", "b", "backoff", failures=1), clock_s=100), ()),
        [],
    ),
    "but one that has lasted does": (
        (host(on("old", launched_at=50), on("old", "b", "backoff", failures=1), clock_s=100), ()),
        ["old"],
    ),
    "and so does a new one with no such peer": ((host(on("old", launched_at=99), clock_s=100), ()), ["old"]),
    "a new host has only the controller's": ((host(), ("g0", "g1", "bad")), ["g1", "g0"]),
}


@table(FALLBACKS)
def test_the_revisions_to_go_back_to(case, expected):
    assert revisions.fallbacks(case[0], "p", case[1], {"bad"}) == expected


PRESENT = {
    "what runs, and not an edit that was never rolled out": (([host(on("2"), good=("1", "2"))], {}, "3"), "2"),
    "the later one of a half-finished rollout": (([host(on("2"), good=("1",), stored=("1", "2")), host(on("1"), on("1", "b"))], {}, "1"), "2"),
    "the inventory's, if no host knows the order": (([host(on("2")), host(on("1"), on("1", "b"))], {}, "2"), "2"),
    "a rejected one that still has workers": (([host(on("2"), on("1", "b"), good=("2", "1"))], {"2": REJECTED}, "2"), "2"),
    "not a stopped worker's": (([host(on("2", state="stopped"), on("1", "b"))], {"2": REJECTED}, "2"), "1"),
    "none without workers": (([host(good=("1",))], {}, "1"), None),
}  # fmt: skip


@table(PRESENT)
def test_the_revision_that_rollback_leaves(case, expected):
    assert revisions.present_revision(case[0], "p", *case[1:]) == expected


# The secret changed at 1,000 by the controller's clock, which now says 1,100. The host's clock says 50,000.
SECRETS = {
    "our stamp from before the change": ({"secret_stamp": "us 900.0", "launched_at": 49_999}, True),
    "our stamp of the change": ({"secret_stamp": "us 1000.0", "launched_at": 1}, False),
    "no stamp, and older than the change": ({"launched_at": 49_800}, True),
    "no stamp, and younger": ({"launched_at": 49_950}, False),
    "another controller's stamp is not compared": ({"secret_stamp": "them 1.0", "launched_at": 49_950}, False),
    "a damaged stamp is not compared": ({"secret_stamp": "us soon", "launched_at": 49_800}, True),
    "a pool that the inventory lacks": ({"pool": "q", "launched_at": 1}, False),
}


@table(SECRETS)
def test_workers_with_old_secrets(case, expected):
    changes = SecretChanges("us", {"TOKEN": 1000.0, "UNUSED": 1090.0})
    found = revisions.workers_with_old_secrets(host(on("r", **case), clock_s=50_000), {"p": POOL}, changes, 1100)
    assert bool(found) is expected


def test_rebalance_starts_a_failed_worker_again_once_its_secret_has_changed():
    workers = [on("r", state="failed"), on("r", "b", "finished")]
    goal = Goal(rebalance=True, revisions={"p": "r"}, old_secrets=frozenset(["n1a"]))
    assert brief(moves(workers, goal=goal)) == ["start n1a 0"]


def test_the_canary_tests_the_change_and_is_cheap():
    workers = [on("new", "a", "backoff"), on("old", "b", "finished"), on("old", "c"), on("old", "d", "lost")]
    assert letters(rollout.in_order(workers, lambda _: "new")) == "dcba"


@pytest.mark.parametrize(("size", "expected"), [(None, [[3], [1, 4], [2]]), (3, [[3, 1, 4], [2]])])
def test_batches(size, expected):
    assert rollout.batches([[None, 1, 2], [3, 4]], size) == expected


DEATHS = {
    "running": ({}, False),
    "in backoff": ({"state": "backoff"}, True),
    "already restarted by its keeper": ({"restarts": 1}, True),
    "exited with status 0": ({"state": "finished"}, True),
    "stopped by a person": ({"state": "stopped"}, False),
    "being replaced by another rollout": ({"state": "lost"}, False),
    "a later launch under its name": ({"state": "backoff", "launched_at": 8}, False),
}


@table(DEATHS)
def test_which_new_workers_have_died(case, expected):
    assert bool(rollout.deaths(host(on("r", **{"launched_at": 7, **case})), {"n1a": 7})) is expected


PUT_BACK = {
    "it runs the failed revision": ((on("bad"), (), False), True),
    "a person has stopped it": ((on("bad", state="stopped"), ["n1a"], True), False),
    "the rollout stopped it, and started nothing": ((on("good", state="lost"), ["n1a"], False), True),
    "it has run all along": ((on("good"), (), True), False),
    "it restarted with the new files": ((on("good", pid=2), (), True), True),
    "it restarted, and no file was sent": ((on("good", pid=2), (), False), False),
}


@table(PUT_BACK)
def test_which_workers_are_put_back(case, expected):
    worker, replaced, sent_files = case
    assert bool(rollout.to_put_back(host(on("good")), host(worker), "p", {"bad"}, replaced, sent_files)) is expected


@pytest.mark.parametrize(("revived", "expected"), [((), ["hold n1a 0"]), (["n1a"], ["start n1a 0"])])
def test_a_rollout_starts_a_stopped_worker_only_if_it_was_named(revived, expected):
    goal = Goal(rollout=True, only={"n1a"}.__contains__, revived=frozenset(revived))
    planned = plan_restart([POOL], Host(name="n1"), host(on("r", state="stopped")), goal, {"n1a"})
    assert brief(move for part in planned for move in part) == expected


@pytest.mark.parametrize(("budgeted", "expected"), [("", "hold n1d 0"), ("abcdef", "start n1d 0")])
def test_replacements_in_a_container_are_not_counted_twice(budgeted, expected):
    pool = Pool(name="p", command="x", per_gpu={"default": 6}, vram_mib=3072)
    workers = tuple(make_worker(letter, age_s=5 if letter < "d" else 400) for letter in "abcdef")
    snapshot = Snapshot(gpus=(make_gpu(used=6 * 3072),), workers=workers)
    goal = Goal(rollout=True, only={"n1d"}.__contains__, budgeted=frozenset(f"n1{letter}" for letter in budgeted))
    _, starts, holds = plan_restart([pool], Host(name="n1"), snapshot, goal, {"n1d"})
    assert brief([*starts, *holds]) == [expected]
