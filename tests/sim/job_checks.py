"""No false success, for jobs: what the reports say of each task, against what really ran.

It knows the edits, the commands that people gave, their reports, and the tasks in the kernel. It reads nothing that
the product has stored.
"""

import collections
import math

from fleetctl import FleetError

CANCEL_S = 1.0
"""How long a job's controller may take to notice a `cancel`."""


class JobChecks:
    def __init__(self, observer, world):
        self._check, self._seen, self._world = observer.check, observer.seen, world
        self._orders = collections.defaultdict(list)
        """By job: its `run`, `retry` and `cancel` commands."""
        self._launches = collections.defaultdict(list)
        """By job: the launch of each task that has started."""
        self._successes = collections.defaultdict(list)
        """By task: the processes that really did its work."""
        self._meanings = {}
        """By job and revision: the versions that the name may still stand for."""
        self._shown = {}
        """By task: the command that last reported it, and what that said."""
        self._owed = {}
        """By `retry`: the tasks that had ended before it, and that it must run again."""

    def _given(self, job, *commands):
        return [order for order in self._orders[job] if order.command in commands]

    def ordered(self, order):
        if order.command not in ("run", "retry", "cancel"):
            return
        job = order.arguments[0]
        if order.command == "retry":
            self._owed[order] = self._ended_tasks(job, order.options.get("tasks"))
        self._orders[job].append(order)

    def _ended_tasks(self, job, named):
        """What was shown stands only if no `retry` can have changed it since."""
        last_retry = max((order.ended for order in self._given(job, "retry")), default=0)
        states = ("failed", "incomplete", "done") if named else ("failed", "incomplete")
        shown = [task for order, task in self._shown.values() if max(order.began, _own_end(order)) >= last_retry]
        meant = (task for task in shown if (task.name in named if named else task.name.startswith(f"{job}.")))
        return {task.name: task for task in meant if task.state in states}

    # Which version a task may run.

    def started(self, process):
        job, launch = process.run.program, process.order
        self._launches[job].append(launch)
        frozen = [version for order in self._freezing(job, launch) for version in self._could_freeze(job, order)]
        ran = self._versions(process.run)
        self._check("an edit changes no task", not ran.isdisjoint(frozen), f"{process} runs {process.run.version}")
        self._check("the setup comes first", process.run.set_up, process)
        for cancel in self._given(job, "cancel"):
            self._check("a cancel stands", not self._stands(job, cancel), f"{process} started after it")

    def _versions(self, run):
        """`then` has a command of its own, so it fits any of the job's."""
        if not run.name.endswith(".then"):
            return {run.version}
        editions = self._world.project.editions[run.program]
        return {run.version._replace(argument=version.argument) for _, version in editions}

    def _first_launch(self, job, order):
        return min((launch.asked for launch in self._launches[job] if launch.order is order), default=math.inf)

    def _freezing(self, job, launch):
        """The commands that may have frozen the job for this launch, since the last one that certainly did."""
        orders = [order for order in self._given(job, "run", "retry") if order.began < launch.asked]
        since = max((order.began for order in orders if self._frozen_by(job, order) <= launch.asked), default=0)
        return [order for order in orders if _reads_until(order) > since and self._may_freeze(job, order)]

    def _frozen_by(self, job, order):
        """The moment by which this command has certainly frozen the job anew, if it has."""
        if order.command == "retry":
            return min(order.ended if order.succeeded else math.inf, self._first_launch(job, order))
        cancels = (
            cancel for cancel in self._given(job, "cancel") if _is_recorded(cancel) and cancel.ended < order.began
        )
        resumes = any(self._resumed_at(job, cancel) == order.began for cancel in cancels)
        return self._first_launch(job, order) if resumes else math.inf

    def _begun_before(self, job, order):
        return [other for other in self._given(job, "run", "retry") if self._first_launch(job, other) < order.began]

    def _may_freeze(self, job, order):
        begun = self._begun_before(job, order)
        if order.command == "retry" or not begun:
            return True
        cancels = [cancel for cancel in self._given(job, "cancel") if cancel.began < order.ended]
        # A `retry` that names its tasks leaves the others cancelled, so the next `run` still comes after the `cancel`.
        resuming = [other for other in begun if not other.options.get("tasks")]
        return any(all(other.began < cancel.settled for other in resuming) for cancel in cancels)

    def _could_freeze(self, job, order):
        """A command reads the inventory and the files at some time before it starts a task, perhaps not together."""
        last = min(_reads_until(order), self._first_launch(job, order))
        versions = self._world.project.versions_between(job, order.began, last)
        return [one._replace(files=other.files) for one in versions for other in versions]

    # What is reported.

    def succeeded(self, process):
        self._successes[process.run.name].append(process)

    def reported(self, order, result):
        if order.command == "run":
            self._ran(order.arguments[0], order, result)
        if isinstance(result, FleetError):
            return
        if order.command == "cancel" and order.succeeded:
            self._cancelled(order.arguments[0], order)
        for job in getattr(result, "jobs", ()):
            for task in job.tasks:
                if task.state == "done":
                    self._done(job.name, task)
                self._retried(job.name, order, task)
                # What `jobs` finds on the hosts is not stored, and a command says so if it could not store something.
                if order.command != "jobs" and all(problem.code != "journal" for problem in result.errors):
                    self._shown[task.name] = order, task
            for cancel in self._given(job.name, "cancel"):
                undone = cancel.ended < order.began and self._stands(job.name, cancel) and job.state == "waiting"
                self._check("a cancel stands", not (undone and _is_recorded(cancel)), f"{order.command} shows {job}")

    def _ran(self, job, run, result):
        if isinstance(result, FleetError):
            self._check("an edit changes no task", result.code != "files" or self._may_freeze(job, run), result)
            return
        # Only the first `run` and `retry` may take a new command or environment.
        orders = self._given(job, "run", "retry")
        taking = (order for order in orders if order.command == "retry" or not self._begun_before(job, order))
        frozen = {version._replace(files=()) for order in taking for version in self._could_freeze(job, order)}
        (given,) = self._world.project.versions_between(job, run.began, run.began)
        self._check("old results are not passed off", given._replace(files=()) in frozen, f"run took {given}")

    def _done(self, job, task):
        self._seen["tasks shown as done"] += 1
        runs = [process.run for process in self._successes[task.name] if process.machine.name == task.host]
        self._check("done means done", runs, task)
        ran = {version for run in runs if not run.files_changed for version in self._versions(run)}
        self._check("an edit changes no task", ran or not runs, f"the files of {task.name} changed while it ran")
        meant = self._meanings.get((job, task.revision), ran)
        how = f"{task} ran {ran}, and that revision is {meant}"
        self._check("the revision is the one shown", task.revision and meant & ran, how)
        self._meanings[job, task.revision] = meant & ran

    # Requests.

    def _stands(self, job, cancel):
        """Whether a `cancel` has succeeded, and nobody has asked for the job since."""
        return cancel.succeeded and self._resumed_at(job, cancel) == math.inf

    def _resumed_at(self, job, cancel):
        def waited_its_turn(run):
            return any(other.began < run.began < other.ended for other in self._orders[job])

        # A `run` that waits for another controller to leave has not begun yet, so it may come after the `cancel`.
        earlier = [run for run in self._given(job, "run") if run.ended > cancel.began and waited_its_turn(run)]
        later = [order for order in self._given(job, "run", "retry") if order.began > cancel.began]
        return min((order.began for order in earlier + later), default=math.inf)

    def _cancelled(self, job, cancel):
        self._seen["cancels checked"] += 1
        resumed_at = self._resumed_at(job, cancel)
        late = [launch for launch in self._launches[job] if cancel.began + CANCEL_S < launch.asked < resumed_at]
        self._check("a cancel stands", not late, f"{len(late)} tasks were started after it was given")
        living = [process for host in self._world.hosts.values() for process in host.living("task", "child")]
        left = [process for process in living if process.run.program == job and process.order.asked < resumed_at]
        self._check("a cancel stands", not left, left)

    def _retried(self, job, order, task):
        for retry in self._given(job, "retry"):
            before = self._owed[retry].get(task.name)
            if before and retry.succeeded and (retry.ended < order.began or retry is order):
                self._seen["retries checked"] += 1
                # Outputs that have turned up make an incomplete task done, with no new attempt.
                same = (task.state, task.attempts) == (before.state, before.attempts)
                self._check("a retry is carried out", not same, f"{order.command} still shows {task}")


def _is_recorded(cancel):
    """One that cannot use the job store or reach the controller stops the tasks all the same, and says so."""
    doubts = ("could not be recorded", "has not answered")
    return cancel.succeeded and not any(doubt in note for note in cancel.result.notes for doubt in doubts)


def _reads_until(order):
    return order.settled if order.command == "retry" else order.ended


def _own_end(order):
    """A `retry`'s own report shows what it has done."""
    return order.ended if order.command == "retry" and not order.result.jobs[0].controlled else 0
