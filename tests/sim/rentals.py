"""A seed with a provider: rentals whose work ends, an idle policy, people who release, and what races with them."""

import asyncio
import contextvars
import functools
import itertools
import json
import random

from tests.sim import programs
from tests.sim.controller import Controller
from tests.sim.kernel import UID, Process
from tests.sim.laptop import Laptop
from tests.sim.project import Project
from tests.sim.rental import OUT, Rental
from tests.sim.rental_checks import RentalObserver
from tests.sim.vast import URL, Vast
from tests.sim.world import LONGEST_COMMAND_S, World

SHARE = {"none": 0, "some": 0.2, "only": 1}
_AFTER_S = 30
_SLEEPS_S = (5, 40, 100, 700, 4000)
"""The longer ones outlast the agent, the first hold, and the hold that follows a call."""
_DAY_S = 86400


def is_drawn(seed, wanted):
    return random.Random(f"has rentals {seed}").random() < SHARE[wanted]


class RentedProject(Project):
    def results(self, person):
        return self.folder / f"results-{person}"

    def save(self):
        for person in range(2):
            collect = {"from": OUT, "to": str(self.results(person))} if self._world.collects else "none"
            source = {"type": "vast", "url": URL, "idle": self._world.policy | {"collect": collect}}
            document = {"sources": [source], "pools": self.pools, "jobs": self.jobs, "secret_stores": ["env"]}
            self.inventory(person).write_text(json.dumps(document))


class RentedWorld(World):
    def __init__(self, seed, loop, folder, serve):
        self.chance = chance = random.Random(f"rentals {seed}")
        self.loop, self.folder, self.serve, self.timing = loop, folder, serve, random.Random(f"timing {seed}")
        self.observer, self.trace, self.controllers, self.calm = RentalObserver(self), [], [], False
        self.schedulers = []
        self.vast = Vast(self, random.Random(f"vast {seed}"))
        self.laptops = [Laptop(folder / f"laptop-{person}") for person in range(2)]
        self.policy = {"after": f"{_AFTER_S}s", "action": chance.choice(("stop", "destroy"))}
        self.policy["keep"], self.collects = chance.choice((0, 0, 0, 1)), chance.random() < 0.75
        self.note(f"the policy is {self.policy}, and {'collects' if self.collects else 'does not collect'}")
        work = {"per_gpu": 1, "stop_timeout": 1, "env": {programs.FINISHES: "1", programs.LONGEST: "20"}}
        pool = {"command": programs.command("worker", "a", 0), "settle": 0, "stagger": 0, **work}
        job = {"command": programs.command("task", "j", 0).replace("{worker}", "j.{task}"), "shards": 1, **work}
        self.project = RentedProject(self, folder / "project", {"a": pool}, {"j": job | {"when_busy": "share"}})
        self.project.save()
        self.rentals, self.hosts = {}, {}
        """All that there have been, by id, and those that run, by address."""
        self.cut_off = set()
        """The commands whose connections have been cut."""
        self._numbers = itertools.count(98)
        for _ in range(chance.choice((1, 1, 2)) + self.policy["keep"]):
            self._rent()

    def command(self, *words, person=None, **options):
        self.controllers.append(Controller(self, self.chance.randrange(2) if person is None else person))
        return self.controllers[-1].start(*words, **options)

    def _later(self, seconds, event, *arguments):
        """It belongs to no controller, so it happens while one sleeps."""
        self.loop.call_later(seconds, event, *arguments, context=contextvars.Context())

    # What happens to rentals.

    def _rent(self):
        """It gets the first address that is free, and the first name that is not listed."""
        labels = {rental.label for rental in self.rentals.values() if rental.state != "destroyed"}
        label = next(label for n in itertools.count() if (label := f"nc-{n}") not in labels)
        rental = Rental(self, next(self._numbers), label, self._free_address(), self.chance.random() < 0.5)
        self.rentals[rental.id] = self.hosts[rental.address] = rental
        self.note(f"{rental.name} is rented at {rental.address}, and gives {'its' if rental.gives_id else 'no'} id")
        self.vast.changed()

    def _free_address(self):
        return next(address for n in itertools.count() if (address := f"gate-{n}") not in self.hosts)

    def _halt(self, rental):
        rental.halt()
        for wire in (wire for controller in self.controllers for wire in controller.wires if wire.host is rental):
            wire.cut()
        self.vast.changed()

    def end(self, rental, state):
        if rental.state == "running":
            del self.hosts[rental.address]
        rental.state, rental.ended_at = state, min(rental.ended_at, self.observer.moment())
        self._halt(rental)

    def restart(self, rental):
        def come_up():
            if rental.state == "running" and not rental.up:
                rental.start()
                self.vast.changed()

        self._halt(rental)
        self._later(self.chance.choice((0.5, 3)), come_up)

    def move(self, rental):
        """It restarts at another address, and another rental gets the one that it had."""
        if others := [other for other in self.hosts.values() if other is not rental]:
            other = self.chance.choice(others)
            rental.address, other.address = other.address, rental.address
            self.hosts |= {rental.address: rental, other.address: other}
            self.restart(other)
        else:
            old, rental.address = rental.address, self._free_address()
            self.hosts[rental.address] = self.hosts.pop(old)
            self._rent()
        self.restart(rental)
        if self.chance.random() < 0.6:
            self.vast.begin_a_spell("stale")

    def replace(self, rental):
        """Someone destroys it on the provider's site, and rents another, which gets its name and its address."""
        self.end(rental, "destroyed")
        self._rent()

    def colleague(self, rental):
        def finish():
            if process.alive:
                rental.write_output("notes")
                process.end(0)

        if rental.up:
            process = Process(rental, "colleague", uid=UID + 1)
            self.observer.colleague_began(process)
            self._later(self.chance.choice((1, 5, 60, 300)), finish)

    def late_output(self, rental):
        """By something too small to count as a use."""
        if rental.up:
            rental.write_output(self.chance.choice([*rental.outputs(), "late"]))

    # What people and timers do.

    def rebalance(self, _):
        self.command("rebalance", dry_run=self.chance.random() < 0.05)

    def release(self, rental):
        chance = self.chance
        self.command("release", rental.label, destroy=chance.random() < 0.5, force=chance.random() < 0.15)

    def run_the_job(self, _):
        """It rightly waits for a hold, which may last for an hour. The person is less patient."""
        if not any(controller.order.command == "run" for controller in self.controllers):
            self.command("run", "j", person=0)
            self._later(60, self.controllers[-1].kill)
            self.controllers[-1].trap = functools.partial(self._cut_after_the_task, self.controllers[-1])

    def _cut_after_the_task(self, controller, _):
        """The request to delete the task's record may be lost."""
        if self.observer.finished["j.0"]:
            self._set_trap(controller, self.timing.randint(1, 6), lambda _: self._cut(controller))

    # What happens to a controller.

    def _sleep(self, controller):
        """Shortly before it wakes, others may begin to use the hosts."""
        seconds = self.chance.choice(_SLEEPS_S)
        if not controller.sleep(seconds):
            return
        for rental in self.hosts.values():
            if self.chance.random() < 0.6:
                self._later(seconds - 3, self._happen, self.chance.choice((self.colleague, self.top_up)), rental)

    def _cut(self, controller):
        self.cut_off.add(controller.order)
        for wire in controller.wires:
            wire.cut(host_notices=self.chance.random() < 0.5)

    def _race(self, controller, rental):
        """Draw something that happens in the midst of a command: at one of its messages, or some time into it."""
        chance = self.chance
        of_rentals = {self.colleague: 4, self.late_output: 4, self.top_up: 4, self.run_the_job: 1, self.restart: 1.5}
        of_rentals |= {self.rebalance: 1, self.release: 1, self.move: 1, self.replace: 0.5}
        weights = of_rentals | {self._sleep: 3, Controller.kill: 1.5, self._cut: 0.5}
        (event,) = chance.choices(list(weights), list(weights.values()))

        def happen():
            if not self.calm and (rental.state == "running" if event in of_rentals else controller.busy):
                self._happen(event, rental if event in of_rentals else controller)

        def spring(_):
            self._later(0, happen)

        def await_the_release(_):
            """A release begins with a listing of its own, and ends with another if it has fetched outputs."""
            if len(self.observer.listings[controller.order]) > 1 + self.collects:
                self._set_trap(controller, chance.randint(1, 12), spring)

        if controller.trap:
            self._later(chance.choice((1, 5, 15)) * chance.random(), happen)
        elif chance.random() < 0.65:
            controller.trap = await_the_release
        else:
            self._set_trap(controller, chance.randint(1, 30), spring)

    def _happen(self, event, subject):
        name = event.__name__.lstrip("_")
        self.note(f"{name}: {subject.name if isinstance(subject, Rental) else subject.order.command}")
        self.observer.seen[name] += 1
        event(subject)

    async def suffer(self):
        chance = self.chance
        await self.command("top_up")
        await asyncio.sleep(chance.choice((5, 25, 25)))
        await self.command("rebalance")
        for _ in range(chance.randint(1, 3)):
            await asyncio.sleep(chance.choice((10, _AFTER_S + 5, _AFTER_S + 5)))
            if not self.hosts:
                self._rent()
                await self.command("top_up")
                await asyncio.sleep(25)
            rental = chance.choice(list(self.hosts.values())[-2:])
            if chance.random() < 0.25:
                self._happen(chance.choice((self.move, self.move, self.replace, self.colleague)), rental)
                await asyncio.sleep(4)
            self._happen(chance.choice((self.rebalance, self.release)), rental)
            controller = self.controllers[-1]
            for _ in range(chance.choice((1, 2, 2, 3))):
                self._race(controller, rental)
            await asyncio.wait([controller.task], timeout=chance.choice((20, 800, 3800)))

    async def recover(self):
        self.calm = True
        await asyncio.sleep(max(0, *(controller.wakes_at - self.loop.now for controller in self.controllers)))
        await self.let_commands_end()

    async def settle(self):
        """With no more faults, `rebalance` alone releases every rental but those that `keep` protects."""
        await asyncio.sleep(max(0, self.vast.acts_until - self.loop.now) + 1)
        kept = sorted(rental.id for rental in self.hosts.values())[: self.policy["keep"]]
        for run in [controller.order for controller in self.controllers if controller.order.command == "run"]:
            # A job that was given up keeps its hosts until it is cancelled, or its claims lapse.
            if [job.state for job in getattr(run.result, "jobs", ())] != ["done"]:
                await asyncio.wait_for(self.command("cancel", "j", person=0), LONGEST_COMMAND_S)
            await asyncio.sleep(_DAY_S)
        await asyncio.sleep(3600)  # A hold that a killed command has left.
        # One pass starts the work that is left, one finds it done, and one finds the host idle.
        # Only the job's own controller can tell that the record of a task is of no more use, so that one begins.
        for person in (0, None, None):
            report = await asyncio.wait_for(self.command("rebalance", person=person), LONGEST_COMMAND_S)
            running = sorted(rental.id for rental in self.hosts.values())
            if running == kept:
                break
            await asyncio.sleep(2 * _AFTER_S)
        self.observer.check("keep holds", running[: len(kept)] == kept, f"{running} run, and not {kept}")
        said = [(host.name, step.reason) for host in getattr(report, "hosts", ()) for step in host.steps]
        self.observer.check("what is idle is released", running == kept, f"{running} still run, after {said or report}")
