"""A fleet, what people do to it and what goes wrong in it, all drawn from one seed."""

import asyncio
import random
from signal import SIGKILL

from tests.sim import kernel, programs
from tests.sim.controller import Controller
from tests.sim.kernel import UID, Process
from tests.sim.laptop import Laptop
from tests.sim.observer import Observer
from tests.sim.outages import Outages
from tests.sim.programs import Card, Host
from tests.sim.project import Project
from tests.sim.releases import Releases

MODELS = {"RTX 4090": 24000, "RTX 3090": 12000}
TASK_MIB = 100
SHARDS = 4
LONGEST_COMMAND_S = 3000
_QUEUE_S = 30


class World:
    def __init__(self, seed, loop, folder, serve, plain, outages):
        self.chance, self.loop, self.folder, self.serve = random.Random(seed), loop, folder, serve
        self.timing = random.Random(f"timing {seed}")
        """Apart from `chance`, so that a seed keeps its fleet and its events when the product's calls change."""
        self.observer, self.trace, self.controllers = Observer(self), [], []
        self.schedulers = []
        """The background schedulers. The `controllers` are the commands that people and timers have given."""
        chance = self.chance
        jobs = {"j": self._draw_job()} if chance.random() < 0.25 else {}
        self.has_job, self.calm = bool(jobs), False
        self.project = Project(self, folder / "project", self._draw_pools(), jobs)
        self.hosts = {f"nc-{n}": self._draw_host(f"nc-{n}") for n in range(chance.choice((1, 1, 1, 2)))}
        self.absent = ["nc-9"] if chance.random() < 0.15 else []
        """In the inventory, and never answers."""
        self.prefixes = ("", chance.choice(("", "lab-")))
        """Two people share the fleet. The second may know the hosts by other names."""
        self._timers = {}
        self.releases = Releases(self, random.Random(f"releases {seed}"), plain)
        laptops = [Laptop(folder / f"laptop-{person}") for person in range(2)]
        self.laptops = laptops if self.releases.two_laptops else [laptops[0]] * 2
        """By person."""
        self.outages = Outages(self, seed, "none" if plain else outages)
        self.project.save()

    @property
    def pools(self):
        return self.project.pools

    @property
    def processes(self):
        return self.controllers + self.schedulers

    @property
    def scheduler(self):
        """The one that is running, if any."""
        return next((scheduler for scheduler in self.schedulers if scheduler.busy), None)

    def note(self, text):
        self.trace.append((self.loop.now, text))

    def _draw_job(self):
        job = {"command": programs.command("task", "j", TASK_MIB).replace("{worker}", "j.{task}")}
        job |= {"shards": SHARDS, "vram": TASK_MIB, "per_gpu": self.chance.choice((1, 2)), "secrets": ["TOKEN"]}
        job |= {"retries": self.chance.choice((0, 1)), "stop_timeout": 1}
        if self.chance.random() < 0.3:
            job["then"] = programs.command("task", "j", 0).replace("{worker}", "j.then")
        if self.chance.random() < 0.2:
            job["lost_after"], self.observer.copies_allowed = 2, True
        return job

    def _draw_pools(self):
        chance, pools = self.chance, {}
        for name in "ab"[: chance.choice((1, 1, 2))]:
            on_cards = name == "a" or chance.random() < 0.5
            mib = chance.choice((0, 1000) if self.has_job else (0, 1000, 5000)) if on_cards else 0
            pools[name] = pool = {"command": programs.command("worker", name, mib), "secrets": ["TOKEN"]}
            pool |= {"settle": chance.choice((0, 0.3)), "stagger": chance.choice((0, 0, 1)), "stop_timeout": 1}
            pool |= chance.choice(({}, {}, {"restart": "never"}, {"max_restarts": 1}))
            pool |= {"vram": mib} if mib else {}
            pool |= {"gpu_count": 2} if on_cards and chance.random() < 0.1 else {}
            pool |= self._draw_target(on_cards)
        return pools

    def _draw_target(self, on_cards):
        chance = self.chance
        if not on_cards:
            return {"per_host": chance.randint(0, 2)}
        per_gpu = {model: chance.choice((0, 1, 1, 2, 2, 3)) for model in MODELS}
        return {"per_gpu": per_gpu, "max_per_host": chance.choice((1000, 1000, 1000, 1, 3))}

    def _draw_host(self, name):
        chance = self.chance
        paired = any("gpu_count" in pool for pool in self.pools.values())
        models = sorted(chance.choices(list(MODELS), k=chance.choice((3, 4, 5) if paired else (1, 1, 2, 2, 3))))
        held = (0, 0, 3000) if self.has_job else (0, 0, 3000, 9000)
        cards = [Card(f"GPU-{name}-{n}", model, MODELS[model], chance.choice(held)) for n, model in enumerate(models)]
        self.note(repr(cards))
        host = Host(name, self.loop, self.timing, self.observer, cards, hides_pids=chance.random() < 0.3)
        if chance.random() < 0.25 and not paired:
            text = programs.command("worker", "a", 0).replace("{worker}", f"{name}{chance.choice('abx')}")
            env = {"CUDA_VISIBLE_DEVICES": str(chance.randrange(len(cards)))}
            Process(host, "adopted", body=lambda: programs.become(kernel.current, programs.parse(text), env, "adopted"))
        return host

    def command(self, *words, person=None, **options):
        person = self.chance.randrange(2) if person is None else person
        if words[0] in ("run", "retry") and self.outages.detaches():
            options["detach"] = True
        self.controllers.append(Controller(self, person))
        return self.controllers[-1].start(*words, **options)

    def _some(self, *roles):
        found = [process for host in self.hosts.values() for process in host.living(*roles)]
        return self.chance.choice(found) if found else None

    # What people and timers do.

    def top_up(self, _):
        self.command("top_up")

    def two_at_once(self, _):
        for person in range(2):
            self.command(self.chance.choice(("top_up", "rebalance")), person=person)

    def tick(self, _):
        """Of `rebalance --every`."""
        person = self.chance.randrange(2)
        timer = self._timers.get(person)
        if timer is None or timer.killed:
            timer = self._timers[person] = Controller(self, person)
            self.controllers.append(timer)
        if not timer.busy:
            timer.start("rebalance", stay=True)

    def look(self, _):
        command = self.chance.choice(("ps", "top_up", "rebalance"))
        self.command(command, **({} if command == "ps" else {"dry_run": True}))

    def stop_or_restart(self, _):
        command, worker = self.chance.choice(("stop", "restart")), self._some("worker", "adopted")
        if worker and self.chance.random() < 0.7:
            self.command(command, worker.run.name)
        else:
            self.command(command, all=True, adopted=self.chance.random() < 0.3)

    def drain(self, host):
        self.command(self.chance.choice(("drain", "drain", "undrain")), host.name, person=0)

    def edit(self, _):
        name = self.chance.choice(list(self.pools))
        if self.chance.random() < 0.7:
            self.project.editable(name).update(self._draw_target("per_gpu" in self.pools[name]))
        else:
            self.project.write_variable(name)
        self.project.save()

    def drive_the_job(self, _):
        self.command(self.chance.choice(("run", "run", "run", "retry", "cancel", "jobs")), "j", person=0)

    # What goes wrong.

    def crash(self, _):
        if victim := self._some("worker", "task", "adopted"):
            victim.signal(SIGKILL)

    def kill_a_keeper(self, _):
        if keeper := self._some("keeper"):
            children = keeper.children() if self.chance.random() < 0.6 else []
            for process in (keeper, *children):
                process.signal(SIGKILL)
            self.bystanders(keeper.machine)

    def bystanders(self, host):
        """They take the pids that have just become free."""
        for _ in range(self.chance.randint(1, 4) if host.up else 0):
            Process(host, "bystander", uid=self.chance.choice((UID, UID, UID + 1)))

    def reboot(self, host):
        def come_up():
            host.up = True
            self.bystanders(host)

        self.observer.rebooted(host)
        host.halt()
        for controller in self.processes:
            for wire in controller.wires:
                if wire.host is host:
                    wire.cut()
        # A container that restarts has the boot id that it had.
        host.boots += self.chance.random() < 0.5
        self.loop.call_later(self.chance.choice((0.1, 3)), come_up)

    def sicken_or_heal(self, host):
        if self.chance.random() < 0.75:
            card = self.chance.choice(host.cards)
            card.sick = not card.sick
            self.note(repr(card))
        else:
            host.driver = self.chance.choice(("broken", "hung")) if host.driver == "well" else "well"

    def fill_the_disk(self, host):
        host.disk_full = True
        self.loop.call_later(self.chance.choice((0.5, 4)), setattr, host, "disk_full", False)

    def trap_a_system_call(self, host):
        """Some calls from now, an agent or a keeper is killed or frozen, or its host fails under it."""
        faults = (
            lambda process: process.signal(SIGKILL),
            lambda process: process.signal(SIGKILL),
            lambda process: process.sleep(self.chance.choice((3, 20))),
            lambda _: self.reboot(host),
            lambda _: self.fill_the_disk(host),
        )
        self._set_trap(host, self.chance.randint(1, 30), self.chance.choice(faults))

    def trap_a_message(self, _):
        """Some messages from now, a controller is killed, or its connection is cut or held up."""
        faults = (
            lambda wire: wire.controller.kill(),
            lambda wire: wire.cut(),
            lambda wire: wire.cut(host_notices=False),
            lambda wire: wire.hold(self.chance.choice((2, 20))),
        )
        if self.controllers:
            fault, late_s = self.chance.choice(faults), self.chance.choice((0, 0.002, 0.05))

            def spring(wire):
                self.loop.call_later(late_s, fault, wire) if late_s else fault(wire)

            victim = self.chance.choice(self.controllers[-2:])
            if self.scheduler and not victim.busy:
                victim = self.scheduler
            self._set_trap(victim, self.chance.randint(1, 8), spring)

    def _set_trap(self, place, countdown, fault):
        def trap(victim):
            nonlocal countdown
            countdown -= 1
            if not countdown:
                place.trap = None
                self.note(f"a trap springs on {victim}")
                self.observer.seen["traps sprung"] += 1
                fault(victim)

        place.trap = trap

    async def fill(self):
        for host in self.hosts.values():
            host.calm = True
        await self.command("top_up")

    async def suffer(self):
        weights = {self.top_up: 2, self.two_at_once: 2, self.tick: 4, self.look: 1, self.stop_or_restart: 3}
        weights |= {self.drain: 0.5, self.edit: 3, self.drive_the_job: 5 if self.has_job else 0}
        weights |= {self.crash: 3, self.kill_a_keeper: 3, self.reboot: 1, self.sicken_or_heal: 2}
        weights |= {self.fill_the_disk: 0.5, self.trap_a_system_call: 3, self.trap_a_message: 4}
        events = [self.chance.choice((self.top_up, self.two_at_once, self.tick))]
        events += [self.drive_the_job] if self.has_job else []
        events += self.chance.choices(list(weights), list(weights.values()), k=self.chance.randint(4, 14))
        for event in self.releases.mix_into(events):
            self.outages.before_an_event()
            self.note(event.__name__)
            self.observer.seen[event.__name__] += 1
            if event in events:
                event(self.chance.choice(list(self.hosts.values())))
                await asyncio.sleep(self.chance.choice((0, 0, 0.05, 0.4, 1, 3)) * self.chance.random())
            else:
                event()
                await asyncio.sleep(self.releases.pause_s())

    async def recover(self):
        """The faults end, and so do the commands that were running."""
        for host in self.hosts.values():
            host.calm, host.trap, host.driver, host.stalls = True, None, "well", 0
            for card in host.cards:
                card.sick = False
        for controller in self.processes:
            controller.trap = None
        await self.outages.ended()
        await self.let_commands_end()
        # It rightly waits a day for a host that is drained or silent. The person is less patient.
        if scheduler := self.scheduler:
            await asyncio.wait([scheduler.task], timeout=_QUEUE_S)
            scheduler.kill()
        self.calm = True

    async def let_commands_end(self):
        if busy := [controller.task for controller in self.controllers if controller.busy]:
            _, pending = await asyncio.wait(busy, timeout=LONGEST_COMMAND_S)
            self.observer.check("commands end", not pending, [c.order for c in self.controllers if c.busy])
        for controller in self.controllers:
            if controller.task and controller.task.done() and not controller.task.cancelled():
                controller.task.result()
            controller.kill()
