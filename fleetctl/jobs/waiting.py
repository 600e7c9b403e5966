"""What a job is waiting for, and whether it is worth waiting."""

from fleetctl.errors import UsageError
from fleetctl.inventory.job import Job
from fleetctl.inventory.schema import Inventory
from fleetctl.jobs import parts, standstill
from fleetctl.jobs.active import ActiveJob, JobOnHost
from fleetctl.jobs.board import UNDER_WAY
from fleetctl.jobs.progress import Progress
from fleetctl.jobs.roster import Roster
from fleetctl.model import Login
from fleetctl.plan import reasons
from fleetctl.plan.assign import fits_under
from fleetctl.plan.placement import describe_obstacles
from fleetctl.report import Problem
from fleetctl.sources import Listing
from fleetctl.store.jobs import JobEntry
from fleetctl.text import some

_MAX_LINES = 20
_QUICK_FAILURE_S = 5.0


def has_begun(job: ActiveJob, roster: Roster, served_s: float) -> bool:
    """Whether `--detach` may report success. A job that cannot run at all ends before this is true."""
    started = any(attempt.confirmed and attempt.silent_since is None for _, attempt in job.board.open.values())
    if started or job.entry.after or any(here.successes for here in job.hosts.values()):
        return True
    waits = any(h.claimed and h.could_take_a_task() and (h.is_held_up or not h.offers) for h in job.hosts.values())
    return (waits and job.could_start_a_task()) or (served_s >= _QUICK_FAILURE_S and patience_s(job, roster) != 0)


def has_ended(job: ActiveJob) -> bool:
    return job.board.state() not in UNDER_WAY and _hosts_are_quiet(job) and not job.delivering


def _hosts_are_quiet(job: ActiveJob) -> bool:
    """No host that answers has a task left, or still has to be searched for outputs."""
    for here in job.hosts.values():
        if here.visit.state == "up" and (not here.claimed or here.attempts() or here.former_tasks()):
            return False
        if job.cancelling and (not here.visit.tried or here.live_tasks()):
            return False
    return True


def patience_s(job: ActiveJob, roster: Roster) -> float | None:
    """None while the job can make progress. Otherwise, how long it is worth waiting for a host to come back."""
    hosts = job.hosts.values()
    if (
        job.delivering
        or not _hosts_are_quiet(job)
        or any(not here.visit.tried or here.visit.state == "busy" for here in hosts)
    ):
        return None
    if job.cancelling or job.paused:
        return 0
    if job.entry.after or job.entry.missing_secret:
        return None
    silent = [attempt for _, attempt in job.board.open.values() if not attempt.given_up]
    if job.could_start_a_task() or (silent and job.definition.lost_after_s is not None):
        return None
    if any(attempt.instance and roster.is_in_doubt(attempt.instance) for attempt in silent):
        return None
    timeouts_s = [
        here.host.login.timeout_s
        for here in hosts
        if here.visit.snapshot is None and (here.visit.was_up or job.board.on_host(here.host.name))
    ]
    if timeouts_s or job.misses_a_host:
        return job.patience_s or 2 * max(timeouts_s, default=Login().timeout_s)
    # The job was accepted, so a host could take it once. But a setup that has failed is worth telling of at once.
    is_blocked = any(here.blocked for here in hosts) and not any(map(_may_be_mended, hosts))
    may_mend = job.is_unattended and job.has_tasks_to_start and not is_blocked
    return (job.patience_s or 0) if may_mend or hosts_not_ready(job, roster) else 0


def _may_be_mended(here: JobOnHost) -> bool:
    snapshot = here.visit.snapshot
    return bool(here.wanted()) and (snapshot is None or bool(snapshot.drained) or snapshot.gpus is None)


def hosts_that_may_be_mended(job: ActiveJob, listing: Listing) -> list[str]:
    """A line for each host of the job that is not running, silent, drained or has unreadable GPUs."""
    lines = [f"{host.name}: {host.skipped}" for host in listing.hosts if host.skipped and job.definition.runs_on(host)]
    for name, here in job.hosts.items():
        if _may_be_mended(here):
            drained = here.visit.snapshot and here.visit.snapshot.drained
            lines.append(f"{name}: {here.visit.reason or ('it is drained' if drained else 'its GPUs cannot be read')}")
    return lines


def over_max_gpus(label: str, job: Job, inventory: Inventory) -> UsageError | None:
    if fits_under(job, max_gpus := inventory.queue.max_gpus):
        return None
    message = f"a task of {label} needs {job.gpus_for_a_task * (job.nodes or 1)} GPUs, and `max_gpus` is {max_gpus}"
    return UsageError("no_place", message, "ask for fewer GPUs, or raise `queue.max_gpus` in the inventory")


def hosts_not_ready(job: ActiveJob, roster: Roster) -> list[str]:
    """While a job has no host at all, a line for each that is listed for it and is not running, as yet."""
    listed = () if job.hosts else roster.listing.hosts
    return [f"{host.name}: {host.skipped}" for host in listed if host.skipped and job.definition.runs_on(host)]


def give_up_on_lost_attempts(job: ActiveJob, roster: Roster, now: float) -> None:
    """Let a silent host's tasks run elsewhere, after `lost_after` or once its rental is gone.

    `lost_after` does not apply during a `cancel`, which must report the tasks that it could not stop.
    """
    board, after_s = job.board, None if job.cancelling else job.definition.lost_after_s
    for key, (_, attempt) in list(board.open.items()):
        if job.paused and not attempt.stop_as:
            continue  # Only the hosts of the tasks that are to be stopped have been asked.
        here = job.hosts.get(attempt.host)
        if here is None or here.host.instance != attempt.instance:
            board.silence(attempt.host, now, key)
        if attempt.silent_since is None or attempt.given_up:
            continue
        if attempt.instance is not None and roster.is_gone(attempt.instance):
            board.vanished(key, started=True)
        elif after_s is not None and now - attempt.silent_since >= after_s:
            board.give_up(key)


def cut_off_silent_parts(job: ActiveJob, now: float) -> None:
    """Without `lost_after`, a task's parts are stopped once one has been silent for twice its host's timeout.

    That time runs only while another part's host answers, so a controller that loses its network stops nothing.
    """
    since, job.cut_off_since = job.cut_off_since, {}
    for key, (task, attempt) in job.board.open.items() if job.definition.lost_after_s is None else ():
        if attempt.rank is None or attempt.silent_since is None or attempt.abandoned:
            continue
        here = job.hosts.get(attempt.host)
        if any(other.silent_since is None for other in parts.under_way(task)):
            job.cut_off_since[key] = since.get(key, now)
            if now - job.cut_off_since[key] >= 2 * (here.host.login if here else Login()).timeout_s:
                job.board.cut_off(key)


def with_last_line(problem: Problem) -> str:
    """The last line of a failed command usually names the cause."""
    return f"{problem.message}: {problem.log[-1][:200]}" if problem.log else problem.message


def obstacles(job: ActiveJob) -> list[str]:
    """What keeps tasks from starting, as a line for each cause on each host. The job's own tasks are no cause."""
    lines, with_room = [], [name for name, here in job.hosts.items() if here.offers] if job.nodes else []
    if 0 < len(with_room) < (job.nodes or 1) and job.board.counts["waiting"] and not job.board.counts["running"]:
        lines.append(f"a task needs {job.nodes} hosts at once, and there is room only on {some(with_room, 3)}")
    for name, here in job.hosts.items():
        found = {i: why for i, why in here.placements.obstacles.items() if not isinstance(why, reasons.RunsThisJob)}
        if on_the_host := found.pop(None, None):
            lines.append(f"{name}: {on_the_host}")
        lines += [f"{name} {line}" for line in describe_obstacles(found)]
        if here.files_in_use and here.wanted():
            lines.append(f"{name}: {here.files_in_use}")
        if here.setup and here.setup.is_slow:
            lines.append(f"{name}: its setup is running")
        if here.blocked and job.board.counts["waiting"]:
            fix = f"; fix: {here.blocked.fix}" if here.blocked.fix else ""
            lines.append(f"{name}: {with_last_line(here.blocked)}{fix}")
        if here.disk_trouble and here.wanted():
            lines.append(f"{name}: {here.disk_trouble.message}")
        if here.visit.snapshot is None and here.visit.reason:
            lines.append(f"{name}: {here.visit.reason}")
    return lines


def comes_after(entry: JobEntry) -> str:
    return f"it comes after {some(entry.after)}"


def progress(job: ActiveJob, roster: Roster) -> Progress:
    hopeful = any(_may_be_mended(h) or h.visit.snapshot is None or h.could_take_a_task() for h in job.hosts.values())
    counts, then, remaining_s = job.board.counts, job.board.then, None
    if job.durations_s and counts["running"]:
        mean_s = sum(job.durations_s) / len(job.durations_s)
        remaining_s = mean_s * (counts["waiting"] / counts["running"] + 0.5)
    lines = obstacles(job) if hopeful else filter(None, [standstill.cause(job), *hosts_not_ready(job, roster)])
    waiting_for = list(lines)[:_MAX_LINES]
    if not hopeful and job.has_tasks_to_start and not (waiting_for or job.board.open or standstill.cause(job)):
        is_blocked = any(here.blocked for here in job.hosts.values())
        waiting_for = obstacles(job)[:_MAX_LINES] if is_blocked else ["no host that is listed now could take a task"]
    if job.is_unattended and job.board.state() in UNDER_WAY:
        waiting_for = [*(problem.message for problem in roster.listing.problems), *waiting_for]
    if problem := job.entry.missing_secret:
        waiting_for = [f"{problem.message}; run `fleetctl wait {job.label}` where it can be read"]
    if job.entry.after:
        waiting_for = [comes_after(job.entry)]
    if not waiting_for and (cause := standstill.cause(job)):
        waiting_for = [cause]
    return Progress(job.label, +counts, then.state if then else None, remaining_s, waiting_for)
