"""Sharing one host's GPUs among several jobs."""

import pytest

from fleetctl.inventory.job import Job
from fleetctl.model import Host, ObservedGpu, Snapshot
from fleetctl.plan.assign import Demand, assign


def demand(label, waiting, elsewhere=(), **keys):
    return Demand(label, Job(name=label, command="x", **keys), waiting, {"other": elsewhere})


CASES = {
    "the first job chooses first": ([demand("a", 5), demand("b", 5)], [[(0,), (1,)], []]),
    "the second gets what remains": ([demand("a", 1), demand("b", 5)], [[(0,)], [(1,)]]),
    "a job that does not fit leaves the GPUs": ([demand("a", 1, gpu_count=3), demand("b", 1)], [[], [(0,)]]),
    "promised memory is not given twice": ([demand("a", 2, vram_mib=15000), demand("b", 2, vram_mib=15000)], [[(0,), (1,)], []]),
    "jobs that fit together share": ([demand("a", 2, vram_mib=9000), demand("b", 1, vram_mib=9000)], [[(0,), (1,)], [(0,)]]),
    "a less used GPU elsewhere takes the task": ([demand("a", 1, [0.0]), demand("b", 1)], [[], [(0,)]]),
    "a busier one does not": ([demand("a", 1, [90.0])], [[(0,)]]),
}  # fmt: skip


@pytest.mark.parametrize(("demands", "expected"), CASES.values(), ids=CASES)
def test_assign(demands, expected):
    gpus = tuple(ObservedGpu(index=i, name="X", total_mib=24000, used_mib=0, free_mib=24000, util=5) for i in range(2))
    assignments = assign(demands, Host(name="h"), Snapshot(gpus=gpus), {})
    assert [[placement.gpus for placement in found.chosen] for found in assignments] == expected
