"""The planner's reasons: the values that code decides by, and the sentences that people read."""

import pytest

from fleetctl.inventory.job import Job
from fleetctl.inventory.pool import Pool
from fleetctl.model import Host, ObservedTask, Snapshot
from fleetctl.plan import reasons
from fleetctl.plan.placement import describe_obstacles, find_placements
from fleetctl.plan.pools import Goal, Move
from fleetctl.plan.stops import plan_restart
from fleetctl.report import Problem
from tests.unit.test_plan import make_gpu, make_worker, moves

HOST = Host(name="n1")
NO_SECRET = Problem("no_secret", "TOKEN is not set (looked in the keyring)")
SENTENCES = {
    "0 of 1 running": {},
    "0 of 1 running (auto)": {"per_gpu": "auto", "vram_mib": 20000},
    "0 of 1 running; was in backoff": {"workers": [make_worker("a", "backoff")]},
    "0 of 1 running; the host is drained": {"drained": True},
    "0 of 1 running; TOKEN is not set": {"goal": Goal(blocked={"p": NO_SECRET})},
    "0 of 1 running; 1 cannot start: a worker needs 2 GiB, and there is room for 1000 MiB": {
        "gpus": [make_gpu(used=23000)],
        "vram_mib": 2048,
    },
    "the GPU is faulty: lost": {"gpus": [make_gpu(fault="lost")]},
    "a worker needs 2 GPUs of one model": {"gpu_count": 2},
    "2 of 1 wanted; nothing is stopped while a listing is missing": {
        "workers": [make_worker("a"), make_worker("b")],
        "goal": Goal(rebalance=True, may_stop=False),
    },
}


@pytest.mark.parametrize(("sentence", "case"), SENTENCES.items(), ids=SENTENCES)
def test_a_reason_reads_as_a_sentence(sentence, case):
    assert [str(move.reason) for move in moves(**{"per_gpu": 1, **case})] == [sentence]


def test_leaving_a_gpu_to_others_is_no_shortfall_but_a_lack_of_room_is():
    (left,) = moves(gpus=[make_gpu(used=23000)], free_below_mib=2000)
    assert (left.reason.cause.obstacle, left.shortfall) == (reasons.AboveFreeBelow(23000, 2000), None)
    (full,) = moves(gpus=[make_gpu(used=23000)], vram_mib=2000)
    assert (full.reason.cause.obstacle, full.shortfall.code) == (reasons.NoRoomForWorker(2000, 1000), "no_room")


def test_a_restart_that_cannot_happen_gives_the_cause_without_the_count():
    snapshot = Snapshot(gpus=(make_gpu(),), workers=(make_worker("a"),), drained=True)
    pools, goal = [Pool(name="p", command="x", per_gpu={"default": 1})], Goal(rollout=True, only={"n1a"}.__contains__)
    stops, starts, (hold,) = plan_restart(pools, HOST, snapshot, goal, {"n1a"})
    assert (stops, starts, str(hold.reason)) == ([], [], "it could not be replaced: the host is drained")


def test_a_jobs_own_tasks_are_told_apart_from_other_obstacles():
    task = ObservedTask(name="t", key="k", pool="j", state="running", gpus=(0,))
    snapshot = Snapshot(gpus=(make_gpu(0), make_gpu(1, used=9216), make_gpu(2, used=9217)), tasks=(task,))
    job = Job(name="j", command="x", per_gpu=1, free_below_mib=1024)
    obstacles = find_placements(job, "j", HOST, snapshot, {}, 1).obstacles
    assert obstacles == {
        0: reasons.RunsThisJob(1),
        1: reasons.UsedByOthers(9216, 1024),
        2: reasons.UsedByOthers(9217, 1024),
    }
    assert describe_obstacles(obstacles) == [
        "GPU 0: it runs 1 task of this job",
        "GPU 1,2: others hold 9 GiB of it, which is more than 1 GiB",
    ]


def test_a_task_can_be_held():
    move = Move.hold(ObservedTask(name="t", key="k", pool="j", state="running", gpus=(1,)), reasons.IsTask("j"))
    assert (move.worker, move.gpus, str(move.reason)) == ("t", (1,), "it is a task: `fleetctl cancel j` stops those")
