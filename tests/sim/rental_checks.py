"""What must be true when a provider stops or destroys an instance, checked at the moment that it does.

It knows the kernel, the connections, the requests that reached the provider and the files that were fetched. It reads
nothing that the product has stored. docs/releasing.md lists the windows that it excuses.
"""

import collections
import math
from dataclasses import dataclass
from typing import NamedTuple

from fleetctl import Report
from tests.sim.observer import Observer
from tests.sim.rental import OUT, Rental

_CHECK_FRESH_S = 60
_HOLD_S = 3600
_MISSES = 3


class Look(NamedTuple):
    """A command has read the GPUs of a machine, which it took for a certain instance."""

    machine: Rental
    address: str
    at: float
    is_final: bool
    """The command has listed the rentals a second time before it, and has read no output there since."""


@dataclass(eq=False)
class Call:
    controller: object
    rental: Rental
    action: str
    look: Look | None
    listings: list
    """Those that the command had been given, without the one with which it began."""
    began: float
    slept_s: float
    """How long its controller had slept when it began. Once it has arrived: how long it slept while sending it."""
    accepted: bool = False

    def __str__(self):
        return f"the call of {self.controller.order.command} to {self.action} {self.rental.name}"


class RentalObserver(Observer):
    """A name may stand for several machines here, so the promises about counts are left to other seeds."""

    def __init__(self, world):
        super().__init__(world)
        self.listings = collections.defaultdict(list)
        """By command."""
        self._looks, self._calls, self._began = {}, [], {}

    def ordered(self, order):
        pass

    def started(self, process):
        self.world.note(f"{process} starts")
        self.seen[f"{process.role} started"] += 1

    def forked(self, parent, child, purpose):
        super().forked(parent, child, purpose)
        self._began[child] = self.moment()

    def colleague_began(self, process):
        self.world.note(f"{process} starts")
        self._began[process] = self.moment()

    def read_gpus(self, agent):
        if agent.alive:
            machine, is_final = agent.machine, len(self.listings[agent.order]) > 1
            self._looks[agent.order, agent.descriptors[1].meant] = Look(
                machine, machine.address, self.moment(), is_final
            )

    def read_file(self, process, path):
        if path.startswith(OUT) and (key := (process.order, process.descriptors[1].meant)) in self._looks:
            self._looks[key] = self._looks[key]._replace(is_final=False)

    # The calls.

    def call_begins(self, controller, number, action):
        order, rental = controller.order, self.world.rentals[number]
        look, listings = self._looks.get((order, f"vast-{number}")), self.listings[order][1:]
        self._calls.append(Call(controller, rental, action, look, listings, self.moment(), controller.slept_s))
        return self._calls[-1]

    def call_arrives(self, call):
        call.slept_s = call.controller.slept_s - call.slept_s

    def provider_acts(self, call):
        order, rental, look = call.controller.order, call.rental, call.look
        self.world.note(f"{call} takes effect")
        self.seen[f"releases checked, by {order.command}"] += 1
        self.check("looking changes nothing", not order.only_looks, call)
        if order.command == "release":
            wanted = "destroy" if order.options["destroy"] else "stop"
            self.check("the right instance is released", rental.label in order.arguments, call)
        else:
            wanted = self.world.policy["action"]
            self._check_keep(call)
        self.check("the right instance is released", call.action == wanted, call)
        forced = order.options.get("force")
        if look and look.machine is not rental and not (forced and not self.world.collects):
            self._check_the_mistake(call)
            return
        # What begins after a final, recent look cannot be known to the command.
        unseen_from = look.at if look and look.is_final and call.began - look.at < _CHECK_FRESH_S else math.inf
        if not forced:
            self._check_unused(call, unseen_from)
        if self.world.collects:
            self._check_outputs(call, unseen_from)

    def _excuse(self, promise, excused, window, how):
        self.seen[f"excused: {window}"] += bool(excused)
        self.check(promise, excused, how)

    def _check_the_mistake(self, call):
        look = call.look
        vouched = any(listed.rows.get(call.rental.id, {}).get("ssh_host") == look.address for listed in call.listings)
        how = f"{call} follows a look at {look.machine.name}"
        self._excuse("the right instance is released", vouched and not look.machine.gives_id, "a stale address", how)

    def _check_unused(self, call, unseen_from):
        rental = call.rental
        hold_is_lost = rental.halted_at > unseen_from or (call.slept_s and self.moment() - unseen_from > _HOLD_S)
        for process in rental.living("colleague", "keeper", "worker", "task"):
            began, ours = self._began[process], process.role != "colleague"
            window = "a lost hold" if ours else "a late colleague"
            excused = began > unseen_from and (hold_is_lost or not ours)
            self._excuse("nothing in use is released", excused, window, f"{call} ends {process}")

    def _check_outputs(self, call, unseen_from):
        rental = call.rental
        folder = self.world.project.results(call.controller.person) / rental.name / "out"
        for name, data in rental.outputs().items():
            self.seen["outputs checked"] += 1
            if not (folder / name).is_file() or (folder / name).read_bytes() != data:
                how = f"{call} has no true copy of {name}"
                self._excuse("outputs are safe first", rental.written_at[name] > unseen_from, "a late output", how)

    def _check_keep(self, call):
        """An instance with a lower id counts if it still ran at the time that a fresh listing shows."""
        as_of = min((listed.as_of for listed in call.listings), default=math.inf)
        lower = [one for one in self.world.rentals.values() if one.id < call.rental.id and one.ended_at >= as_of]
        self.check("keep holds", len(lower) >= self.world.policy["keep"], call)

    # The reports.

    def reported(self, order, result):
        self.check_the_report(order, result)
        for host in result.hosts if isinstance(result, Report) else ():
            for step in (step for step in host.steps if step.action == "release" and step.ok):
                self._check_released(order, self.world.rentals[int(host.rental.id)], step.reason.partition(":")[0])

    def _check_released(self, order, rental, outcome):
        self.seen["reported releases checked"] += 1
        if rental.state in (outcome, "destroyed"):
            return
        accepted = {call.action for call in self._calls if call.rental is rental and call.accepted}
        rows = [listed.rows.get(rental.id) for listed in self.listings[order]]
        misses = 1 if "destroy" in accepted else _MISSES
        shown = outcome == "destroyed" and any(rows[n : n + misses] == [None] * misses for n in range(len(rows)))
        look = self._looks.get((order, f"vast-{rental.id}"))
        is_silent = not look or look.machine is not rental or rental.halted_at > look.at or order in self.world.cut_off
        how = f"{order.command} says that {rental.name} was {outcome}, and it is {rental.state}"
        self._excuse("released means released", shown and is_silent, "a false listing of a silent host", how)
