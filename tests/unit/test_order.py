"""Properties of the queue's order, on random hosts and queues. The pure rules are played out with no clock."""

import itertools
import random

from fleetctl.inventory.job import Job
from fleetctl.model import Host, ObservedGpu, ObservedTask, Snapshot
from fleetctl.plan.admission import admit
from fleetctl.plan.assign import Demand, Limits, assign
from tests.unit.test_handoff_plan import any_host, any_job


def any_turn(seed):
    chance = random.Random(seed)
    host, snapshot = any_host(chance)
    demands = [Demand(name, any_job(chance, name), chance.randint(1, 4)) for name in "abcd"[: chance.randint(2, 4)]]
    held = {("h", index) for task in snapshot.tasks if task.holds_gpus for index in task.gpus}
    held |= {("elsewhere", index) for index in range(chance.choice([0, 0, 2]))}
    return demands, host, snapshot, {"pool": 6000}, Limits(chance.choice([None, 1, 2, 4]), frozenset(held))


def chosen(*turn):
    return [[placement.gpus for placement in assignment.chosen] for assignment in assign(*turn)]


def test_later_jobs_take_nothing_from_earlier_ones():
    contested = 0
    for seed in range(600):
        demands, *rest = any_turn(seed)
        together = chosen(demands, *rest)
        assert together[:-1] == chosen(demands[:-1], *rest), seed
        contested += together[-1:] != chosen(demands[-1:], *rest)
    assert contested > 50


def test_no_turn_adds_a_gpu_beyond_max_gpus():
    limited = 0
    for seed in range(600):
        *turn, limits = any_turn(seed)
        if limits.max_gpus:
            cards = {("h", index) for tasks in chosen(*turn, limits) for gpus in tasks for index in gpus}
            assert cards <= limits.held or len(cards | limits.held) <= limits.max_gpus, seed
            limited += chosen(*turn, limits) != chosen(*turn, Limits())
    assert limited > 50


class Cluster:
    """Hosts whose GPUs run only our tasks. Each takes its turn as the scheduler gives it one."""

    def __init__(self, sizes, max_gpus=None):
        self.sizes, self.max_gpus = {f"h{number}": size for number, size in enumerate(sizes)}, max_gpus
        self.running, self._prospects, self._keys = [], {}, itertools.count()

    def fill(self, jobs, waiting):
        """Start what can start. `waiting` has the number of tasks by job, and is counted down."""
        for name, size in self.sizes.items():
            gpus = (ObservedGpu(index=i, name="X", total_mib=24000, used_mib=0, free_mib=24000) for i in range(size))
            snapshot = Snapshot(gpus=tuple(gpus), tasks=tuple(task for host, task in self.running if host == name))
            held = frozenset((host, index) for host, task in self.running for index in task.gpus)
            queue = [job for job in jobs if waiting[job.name]]
            demands = [Demand(j.name, j, waiting[j.name], {}, self._prospects.setdefault(j.name, {})) for j in queue]
            assignments = assign(demands, Host(name=name), snapshot, {}, Limits(self.max_gpus, held))
            for job, assignment in zip(queue, assignments, strict=True):
                self._prospects[job.name].pop(name, None)
                self._prospects[job.name] |= {name: assignment.prospect} if assignment.prospect else {}
                for placement in assignment.chosen:
                    waiting[job.name] -= 1
                    keys = {"pool": job.name, "key": str(next(self._keys)), "owner": job.name, "gpus": placement.gpus}
                    self.running.append((name, ObservedTask(name=job.name, state="running", **keys)))


def test_an_endless_stream_of_small_tasks_never_starves_a_large_one():
    for seed in range(150):
        chance = random.Random(seed)
        sizes = [chance.randint(2, 6) for _ in range(chance.randint(1, 3))]
        large = Job(name="large", command="x", gpu_count=chance.randint(2, max(sizes)))
        cluster = Cluster(sizes, chance.choice([None, chance.randint(large.gpu_count, sum(sizes))]))
        small, waiting = Job(name="small", command="x"), {"large": 1, "small": 10**6}
        cluster.fill([small], waiting)
        cluster.fill([large, small], waiting)
        in_the_way = list(cluster.running)
        # The tasks that start after it end at once, so a GPU that is not held for it is soon taken again.
        while in_the_way and waiting["large"]:
            cluster.running.remove(in_the_way.pop(chance.randrange(len(in_the_way))))
            for _ in range(2):
                cluster.fill([large, small], waiting)
                cluster.running = list(in_the_way) if chance.random() < 0.3 else cluster.running
        assert not waiting["large"], seed


def test_the_window_of_jobs_in_memory_changes_no_start():
    """On up to 32 GPUs that all come free at once, with jobs that take whole GPUs."""
    narrowed = 0
    for seed in range(40):
        chance = random.Random(seed)
        sizes = [chance.choice([2, 8, 8]) for _ in range(chance.randint(1, 4))]
        kinds = [1] * chance.randint(0, 45) + chance.choices([0, 1, 2, 4], k=20)
        jobs = [Job(name=f"j{number}", command="x", gpu_count=count) for number, count in enumerate(kinds)]
        tasks = {job.name: chance.choice([1] * 20 + [3]) for job in jobs}
        front, far_back = admit(((job.name, job.needs) for job in jobs), len(sizes))
        with_all, with_the_front = dict(tasks), dict(tasks)
        Cluster(sizes).fill(jobs, with_all)
        Cluster(sizes).fill([job for job in jobs if job.name in front], with_the_front)
        assert with_the_front == with_all and not front & far_back, seed
        narrowed += len(front) < len(jobs)
    assert narrowed > 10
