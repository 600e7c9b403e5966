"""What an outage may not cost, and what a background controller must say of it.

It knows the outages, the processes in the kernel, the notifications that arrived, and what `jobs` and `events` show.
"""

import collections

from fleetctl import FleetError
from fleetctl.commands.events import list_events
from tests.sim.controller import ORDER, STATE_FOLDER
from tests.sim.source import FAILURES

SWEEP = "s"
_TELLS_WITHIN_S = 20
"""How long after a task's end a controller may take to say that it cannot store the result."""
_RETRIES_WITHIN_S = 5
_IDLE_S = 30
"""How long it may run nothing, and say nothing."""
_PAUSED = f"no task of {SWEEP} can start", "no queued task can start"
_DONE = f"{SWEEP} has ended, done"


class OutageChecks:
    def __init__(self, observer, world):
        self._check, self._seen, self._world, self._moment = observer.check, observer.seen, world, observer.moment
        self._unlisted = set()
        """The commands for which a listing has failed."""
        self._held = set()
        """The tasks whose work ended on a read-only disk."""
        self._notifications = []
        """Each with the moment at which it arrived."""
        self._sweeping = False
        self._starts, self._ends, self._pauses = collections.Counter(), [], 0
        self._last_start = 0
        self._first_listings = {}
        """By command: the fault of the listing with which it began."""

    def listed(self, fault):
        self._seen["bad listings"] += bool(fault)
        self._first_listings.setdefault(ORDER.get(), fault)
        if fault in FAILURES:
            self._unlisted.add(ORDER.get())

    def notified(self, text):
        self._notifications += [(self._moment(), line) for line in text.splitlines()]

    def signalled(self, order, how, retires):
        """`retires` says that an agent has told a keeper that its worker is surplus."""
        self._check("an outage stops nothing", not self._sweeping, how)
        self._check("an outage stops nothing", not (retires and order in self._unlisted), how)

    def started(self, process, repeated):
        """`repeated` says that the task has done its work already, and that nothing excuses another run."""
        name = process.run.name
        self._check("a result outlasts a read-only disk", not (repeated and name in self._held), process)
        if process.run.program == SWEEP:
            self._starts[name] += 1
            self._last_start = self._moment()
            self._check("an outage repeats no task", self._starts[name] == 1, process)

    def succeeded(self, process):
        if process.machine.read_only:
            self._seen["results held"] += 1
            self._held.add(process.run.name)
        if process.run.program == SWEEP:
            self._ends.append(self._moment())

    # The sweep.

    def sweep_begins(self):
        self._sweeping = True

    def _told(self, since, *words):
        return [line for at, line in self._notifications if at > since and any(word in line for word in words)]

    def _events(self):
        STATE_FOLDER.set(self._world.laptops[0].folder)
        events = list_events(self._world.project.inventory(0), (), 1000, None)
        return [event.kind for event in events if f" {SWEEP} " in event.message or _PAUSED[1] in event.message]

    async def outage_lasts(self, store_out_since):
        """The controller must have spoken if it cannot store a result, or has long had work left and run nothing."""
        now, hosts = self._moment(), self._world.hosts.values()
        first_listing = self._first_listings.get(self._world.scheduler.order) if self._world.scheduler else None
        unstored = store_out_since and any(store_out_since < at < now - _TELLS_WITHIN_S for at in self._ends)
        # A scheduler whose first listing hid a host may have seen no result to store.
        unstored = unstored and not first_listing
        idle = not any(host.living("task") for host in hosts) and max(self._ends, default=now) < now - _IDLE_S
        if self._told(self._last_start, f"{SWEEP} has ended") or not (unstored or idle):
            return
        # Like any command, a scheduler begins only when its first listing has come or has timed out.
        if first_listing in ("slow", "hangs"):
            return
        # A scheduler whose first listing has an old address finds the host silent, and that has its own notification.
        if (first_listing or "").startswith("old ") and self._told(self._last_start, "is unreachable"):
            return
        self._seen["pauses checked"] += 1
        self._pauses += 1
        self._check("trouble is notified", self._told(self._last_start, *_PAUSED), self._notifications)
        shown = await self._world.command("jobs", SWEEP, person=0)
        # Where the store cannot even be read, `jobs` fails, and names it.
        said = [shown.message] if isinstance(shown, FleetError) else [*shown.notes, *shown.jobs[0].waiting_for]
        causes = ["jobs.sqlite"] if unstored else ["jobs.sqlite", "listing", "Read-only", "no answer", "loading"]
        # If another outage has only just ended, the scheduler may not have met this one yet.
        is_new = self._world.loop.now - self._world.outages.last_end < _RETRIES_WITHIN_S
        self._check("trouble shows in jobs", is_new or any(cause in text for text in said for cause in causes), shown)

    async def gave_up(self, since, cause):
        self._seen["stopped controllers checked"] += 1
        self._check("trouble is notified", self._told(since, cause[:40]), f"nothing says {cause}")
        kinds = self._events()
        self._check("trouble is an event", {"job_stopped", "job_waiting"} & set(kinds), kinds)
        shown = await self._world.command("jobs", SWEEP, person=0)
        self._check("trouble shows in jobs", any(cause in note for note in getattr(shown, "notes", ())), shown)

    async def sweep_ended(self, tasks):
        self._seen["sweeps checked"] += 1
        self._sweeping = False
        shown = await self._world.command("jobs", SWEEP, person=0)
        finished = not isinstance(shown, FleetError) and shown.jobs[0].state == "done"
        self._check("a job finishes unattended", finished and len(self._ends) == tasks, shown)
        kinds = self._events()
        self._check("trouble is an event", "job_paused" in kinds or not self._pauses, kinds)
        told = self._told(0, _DONE)
        self._check("a job's end is told", told and "job_done" in kinds, f"{told} came, and the events are {kinds}")
