"""What the queue promises, checked against the tasks in the kernel.

It knows the jobs' keys, the commands that people gave and their reports. It reads nothing that the product has stored.
"""

import collections
import math

from fleetctl import FleetError
from tests.sim import programs
from tests.sim.observer import Observer

_NOTICE_S = 4
"""How long after its command a job may take to have its place, and how far apart two starts of one turn may be."""
_FIRST_ANSWER_S = 3
"""How long a command waits for a host that never answers."""


def longest_wait_s(job):
    """For a task at the front of the queue. Each task in its way may run for its full time, one after another."""
    in_the_way = max(1, job["gpu_count"]) * job.get("nodes", 1)
    return in_the_way * float(job["env"][programs.LONGEST]) + 2 * _NOTICE_S


def _tasks_of(name, job):
    return [f"{name}.{number}" for number in job["each"]["n"]]


class QueueObserver(Observer):
    def __init__(self, world):
        super().__init__(world)
        self.queue = self._jobs = QueueChecks(self, world)

    def _task_started(self, process):
        name = process.run.name
        self.check("a task once", len(self.queue.successes[name]) <= self.excused[name], process)


class QueueChecks:
    def __init__(self, observer, world):
        self._observer, self._check, self._seen, self._world = observer, observer.check, observer.seen, world
        self._starts = collections.defaultdict(list)
        """By task: the moments at which it started."""
        self.successes = collections.defaultdict(list)
        """By task: for each start that did its work, its hosts by rank."""
        self._orders = []
        self.to_cancel_again = set()
        self.given_up = set()
        """The jobs of which a `run` or a `retry` has told its person that it could not go on."""

    @property
    def _jobs(self):
        return self._world.project.jobs

    def ordered(self, order):
        self._orders.append(order)

    def started(self, process):
        world, run, job = self._world, process.run, self._jobs[process.run.program]
        self._starts[run.name].append(run.began)
        self._seen["tasks started by a runner"] += process.order.order.command == "handoff"
        tasks = [task for host in world.hosts.values() for task in host.living("task")]
        held = [(task.machine.name, index) for task in tasks for index in task.run.cards]
        self._check("max_gpus holds", len(set(held)) <= (world.max_gpus or math.inf), tasks)
        self._check("never too many", len(set(held)) == len(held) and len(run.cards) == job["gpu_count"], tasks)
        without_gpus = [task for task in process.machine.living("task") if not task.run.cards]
        self._check("never too many", len(without_gpus) <= 1, without_gpus)
        if run.team:
            hosts = [part.machine for part in run.team.parts.values()]
            self._check("all hosts or none", len(set(hosts)) == len(hosts) <= run.team.size, run.team)
        for earlier in job.get("after", ()):
            undone = [name for name in _tasks_of(earlier, self._jobs[earlier]) if not self.successes[name]]
            self._check("after waits for success", not undone, f"{process} has started before {undone}")
        for cancel in self._orders:
            self._check("a cancel stands", not self._forbids(cancel, run), f"{process} started after {cancel}")

    def _forbids(self, cancel, run):
        """Whether this `cancel` of the task or its job has succeeded, and nobody has asked for the job since."""
        if cancel.command != "cancel" or cancel.arguments[0] not in (run.name, run.program):
            return False
        asking = (order for order in self._orders if order.command in ("run", "retry", "submit"))
        again = any(
            order.settled > cancel.began and run.program in (order.arguments[0], order.options.get("name"))
            for order in asking
        )
        requeues = (order for order in self._orders if order.options.get("requeue") and order.arguments[0] == run.name)
        requeued = any(order.began >= cancel.began and order.began < cancel.ended for order in requeues)
        return cancel.succeeded and not (cancel.options.get("requeue") or again or requeued)

    def succeeded(self, process):
        team = process.run.team
        parts = [part for _, part in sorted(team.parts.items())] if team else [process]
        if all(part.run.worked for part in parts) and (team is None or team.is_whole):
            self._seen["tasks done on several hosts"] += bool(team)
            self.successes[process.run.name].append([part.machine.name for part in parts])

    def reported(self, order, result):
        codes = {error.code for error in getattr(result, "errors", ())}
        # A share that a `cancel` has missed keeps its part of `max_gpus`, as a task on a silent host does.
        was_handed_off = any(other.command == "handoff" for other in self._orders)
        if order.command == "cancel" and ("task_lost" in codes or ("unreachable" in codes and was_handed_off)):
            self.to_cancel_again.add(order.arguments[0])
        for job in () if isinstance(result, FleetError) else result.jobs:
            if order.command in ("run", "retry") and not result.ok and job.state in ("waiting", "running", "lost"):
                self.given_up.add(job.name)
            for task in (task for task in job.tasks if task.state == "done"):
                self._seen["tasks shown as done"] += 1
                hosts = [part.host for part in task.parts] or [task.host]
                self._check("done means done", hosts in self.successes[task.name], task)

    def shares_have_ended(self, handoff):
        """No fault has come since `handoff`, and no other command."""
        jobs = handoff.result.jobs if handoff.succeeded else ()
        for job in (job for job in jobs if self._jobs[job.name].keys().isdisjoint(("after", "nodes"))):
            for task in (task for task in job.tasks if task.state == "waiting"):
                self._seen["handed-off tasks checked"] += 1
                self._check(
                    "a share needs no controller", max(self._starts[task.name], default=0) > handoff.began, task
                )

    def all_have_ended(self, report):
        self._seen["queues checked"] += 1
        if isinstance(report, FleetError):
            self._check("no job waits for ever", False, report)
            return
        for job in report.jobs:
            ended = all(task.state in ("done", "failed", "cancelled") for task in job.tasks)
            # A `cancel` that missed a host has failed, and said so. It must then be asked for again.
            missed = (
                o for o in self._orders if (o.command, *o.arguments[:1]) == ("cancel", job.name) and not o.succeeded
            )
            ended = ended or (any(missed) and any("fleetctl cancel" in line for line in job.waiting_for))
            self._check("no job waits for ever", ended, f"{job}, with {report.errors}")
            was_asked = any(
                order.command == "cancel" and order.arguments[0].partition(".")[0] == job.name for order in self._orders
            )
            may_be_cancelled = was_asked or self._jobs[job.name].get("after")
            self._check("no task is lost", job.state != "cancelled" or may_be_cancelled, job)

    # The order, with no faults.

    def has_started_all(self, name):
        return all(self._starts[task] for task in _tasks_of(name, self._jobs[name]))

    def _start_times(self, name):
        """A task that has not started counts as starting now."""
        now = self._world.loop.now
        return sorted(min(self._starts[task], default=now) for task in _tasks_of(name, self._jobs[name]))

    def raced(self, given, endless):
        """`given` has each job's command, in the order in which they were given."""
        self._seen["races checked"] += 1
        jobs, delay_s = self._jobs, _NOTICE_S + _FIRST_ANSWER_S * bool(self._world.absent)
        queue = sorted(given, key=lambda name: -jobs[name].get("priority", 0))
        placed_at = {name: min(order.began + delay_s, order.ended) + _NOTICE_S for name, order in given.items()}
        front_since = max(placed_at.values())
        for position, name in enumerate(queue[: queue.index(endless)]):
            starts = self._start_times(name)
            for later in queue[position + 1 :]:
                is_certainly_later = jobs[later].get("priority", 0) < jobs[name].get("priority", 0)
                if (is_certainly_later or given[name].ended < given[later].began) and _fits(jobs[name], jobs[later]):
                    early = [at for at in self._start_times(later) if placed_at[name] < at < starts[-1] - _NOTICE_S]
                    self._check("the order holds", not early, f"{later} started at {early}, while {name} waited")
            for start in starts:
                how = f"a task of {name} was at the front for {start - front_since:.0f} s"
                self._check("no job waits for ever", start - front_since <= longest_wait_s(jobs[name]), how)
                front_since = max(front_since, start)


def _fits(job, other):
    """Whether a task of the job could start wherever one of the other does."""
    same_kind = bool(job["gpu_count"]) == bool(other["gpu_count"])
    return same_kind and job["gpu_count"] <= other["gpu_count"] and job.get("nodes", 1) <= other.get("nodes", 1)
