"""Telling of a job that has work left and no host to do it on, while its controller waits for one."""

from fleetctl.events.outbox import Outbox
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.board import UNDER_WAY

_LEFT_THE_LISTING = "its hosts have left the listing, or have changed in it"
TELL_AFTER_S = 10.0


def _is_at_work(job: ActiveJob) -> bool:
    return any(attempt.confirmed and attempt.silent_since is None for _, attempt in job.board.open.values())


def cause(job: ActiveJob) -> str | None:
    """Why the job stands still, if a disk or the listing is the reason. A silent host has an event of its own."""
    if job.cancelling or job.board.state() not in UNDER_WAY or _is_at_work(job):
        return None
    usable = [h for h in job.hosts.values() if h.visit.snapshot and not h.visit.retiring and not h.blocked]
    if not usable:
        return _LEFT_THE_LISTING if job.misses_a_host else None
    if job.misses_a_host and not job.has_tasks_to_start:
        unlisted = (attempt.host for _, attempt in job.board.open.values() if attempt.host not in job.hosts)
        if host := min(unlisted, default=None):
            return f"its remaining tasks were running on {host}, which has left the listing"
    troubles = [f"on {here.host.name} {here.disk_trouble.message}" for here in usable if here.disk_trouble]
    return troubles[0] if len(troubles) == len(usable) else None


class Standstill:
    """It lasts until a task runs again, so that a host that is tried every few seconds is told of once."""

    def __init__(self, job: ActiveJob, outbox: Outbox) -> None:
        self._job = job
        self._outbox = outbox
        self._since: float | None = None
        self._told = False

    def follow(self, now: float) -> None:
        job = self._job
        if why := cause(job):
            self._since = now if self._since is None else self._since
            if not self._told and now - self._since >= TELL_AFTER_S:
                self._told = True
                self._outbox.add("job_paused", f"no task of {job.label} can start, since {why}")
        elif self._since is not None and _is_at_work(job):
            if self._told:
                self._outbox.add("job_resumed", f"a host takes tasks again, and {job.label} goes on")
            self._since, self._told = None, False
