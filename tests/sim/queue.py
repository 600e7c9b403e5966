"""A seed with a queue: several jobs at once, the background scheduler, `run` beside it, and `handoff`."""

import asyncio
import json
import random
from signal import SIGKILL

from tests.sim import programs
from tests.sim.controller import Controller
from tests.sim.laptop import Laptop
from tests.sim.programs import Card, Host
from tests.sim.project import Project
from tests.sim.queue_checks import QueueObserver, longest_wait_s
from tests.sim.world import World

SHARE = {"none": 0, "some": 0.1, "only": 1}
_SUBMITTED_KEYS = ("priority", "after", "gpu_count", "nodes", "per_host", "retries", "env")
_LONGEST_QUEUE_S = 600
_STOPS_PARTS_S = 150
"""An agent whose controller has gone may keep its host's lock for a part of this time."""
_RACE_TASK_S = 8


def is_drawn(seed, wanted):
    return random.Random(f"has a queue {seed}").random() < SHARE[wanted]


class QueueProject(Project):
    """`jobs` has the submitted ones too, so that the observer and the programs find their keys."""

    declared = frozenset()

    def save(self):
        world, common = self._world, {"secrets": ["TOKEN"], "stop_timeout": 1}
        jobs = {name: keys | common for name, keys in self.jobs.items() if name in self.declared}
        queue = {"defaults": common} | ({"max_gpus": world.max_gpus} if world.max_gpus else {})
        hosts = [{"name": name, "address": name} for name in (*world.hosts, *world.absent)]
        document = {"hosts": hosts, "queue": queue, "secret_stores": ["env"]} | ({"jobs": jobs} if jobs else {})
        self.inventory(0).write_text(json.dumps(document))


class QueueWorld(World):
    def __init__(self, seed, loop, folder, serve):
        self.chance = chance = random.Random(f"queue {seed}")
        self.loop, self.folder, self.serve, self.timing = loop, folder, serve, random.Random(f"timing {seed}")
        self.observer, self.trace, self.controllers, self.calm = QueueObserver(self), [], [], False
        self.schedulers, self.laptops = [], [Laptop(folder / "laptop-0")]
        self.hosts = {f"nc-{n}": self._draw_host(f"nc-{n}") for n in range(chance.choice((1, 2, 2, 3)))}
        self.absent = ["nc-9"] if chance.random() < 0.1 else []
        self.cards = sum(len(host.cards) for host in self.hosts.values())
        self.max_gpus = chance.randint(1, self.cards) if chance.random() < 0.5 else None
        self.note(f"max_gpus is {self.max_gpus}")
        self.project = QueueProject(self, folder / "project", {}, {})
        self.project.save()
        self.teams = {}
        """By task and master."""
        self._given = []
        """The jobs for which `submit` or `run` has been given."""

    def _draw_host(self, name):
        cards = [Card(f"GPU-{name}-{n}", "RTX 4090", 24000, 0) for n in range(self.chance.choice((1, 2, 2, 3)))]
        self.note(f"{name} has {len(cards)} cards")
        return Host(name, self.loop, self.timing, self.observer, cards, hides_pids=self.chance.random() < 0.3)

    def command(self, *words, person=0, **options):
        self.controllers.append(Controller(self, person))
        return self.controllers[-1].start(*words, **options)

    def _draw_size(self):
        """What one task needs. The fleet can always run it."""
        sizes = sorted((len(host.cards) for host in self.hosts.values()), reverse=True)
        while True:
            gpu_count, nodes = self.chance.choice((0, 1, 1, 1, 2, 2, 3)), self.chance.choice((1, 1, 1, 2, 2, 3))
            if nodes <= len(sizes) and gpu_count <= sizes[nodes - 1] and gpu_count * nodes <= (self.max_gpus or 99):
                return {"gpu_count": gpu_count} | ({"nodes": nodes} if nodes > 1 else {})

    def _add_job(self, name, tasks, longest_s, declared, **keys):
        command = programs.command("task", name, 100 * bool(keys["gpu_count"])).replace("{worker}", name + ".{task}")
        job = {"command": command, "each": {"n": list(range(tasks))}, "env": {programs.LONGEST: str(longest_s)}}
        if "nodes" in keys:
            job["env"] |= {programs.MASTER: "{master_addr}:{master_port}", programs.RANK: "{node_rank}"}
        self.project.jobs[name] = job | keys
        self.note(f"{name} has {tasks} tasks, with {keys}")
        if declared:
            self.project.declared |= {name}
            self.project.save()

    def _give(self, name, detach=True):
        self._given.append(name)
        job = self.project.jobs[name]
        if name in self.project.declared:
            return self.command("run", name, **{"detach": True} if detach else {})
        keys = {key: job[key] for key in _SUBMITTED_KEYS if key in job}
        folder = self.project.folder
        return self.command("submit", job["command"], name=name, each=job["each"], workdir="~", folder=folder, **keys)

    # What people do.

    def new_job(self, _):
        chance, name = self.chance, "abcdefghijklmnopqrstuvwxyz"[len(self._given)]
        keys = self._draw_size() | {"priority": chance.choice((0, 0, 5)), "retries": chance.choice((0, 1))}
        if self._given and chance.random() < 0.25:
            keys["after"] = [chance.choice(self._given)]
        declared = chance.random() < 0.4
        if declared and chance.random() < 0.4:
            keys["files"] = [f"{name}.py"]
            self.project.write_file(f"{name}.py")
        self._add_job(name, chance.choice((1, 2, 3, 5)), chance.choice((2, 6)), declared, **keys)
        self._give(name, detach=chance.random() < 0.5)

    def wait(self, _):
        self.command("wait", timeout=self.chance.choice((0.2, 1.5)))

    def list_jobs(self, _):
        self.command("jobs")

    def hand_off(self, _):
        self.command("handoff")

    def cancel_a_task(self, _):
        task = self._some("task")
        name = task.run.name if task and self.chance.random() < 0.7 else f"{self.chance.choice(self._given)}.0"
        self.command("cancel", name, requeue=self.chance.random() < 0.4)

    def drive_a_job(self, _):
        command, name = self.chance.choice(("cancel", "retry", "run")), self.chance.choice(self._given)
        self.command(command, name, **{"detach": True} if command != "cancel" and self.chance.random() < 0.6 else {})

    # What goes wrong.

    def _some_controller(self):
        """The scheduler, more often than not."""
        awake = [controller for controller in self.processes if controller.busy and not controller.is_asleep]
        return self.chance.choice([*awake, *awake[-1:] * 2]) if awake else None

    def kill_a_controller(self, _):
        if controller := self._some_controller():
            self.note(f"{controller.order.command} is killed")
            controller.kill()

    def suspend_a_controller(self, _):
        if controller := self._some_controller():
            controller.sleep(self.chance.choice((2, 10, 70)))

    def cut_a_connection(self, host):
        if controller := self._some_controller():
            for wire in (wire for wire in controller.wires if wire.host is host):
                wire.cut(host_notices=self.chance.random() < 0.8)

    def kill_a_runner(self, _):
        if runner := self._some("runner"):
            runner.signal(SIGKILL)

    async def suffer(self):
        chance = self.chance
        weights = {self.new_job: 4, self.wait: 2, self.list_jobs: 0.5, self.hand_off: 4, self.cancel_a_task: 2}
        weights |= {self.drive_a_job: 2, self.kill_a_controller: 2, self.suspend_a_controller: 1.5}
        weights |= {self.cut_a_connection: 1, self.kill_a_runner: 0.5, self.crash: 1, self.kill_a_keeper: 0.5}
        weights |= {self.reboot: 1, self.fill_the_disk: 0.3, self.trap_a_system_call: 2, self.trap_a_message: 3}
        events = [self.new_job] * 2 + chance.choices(list(weights), list(weights.values()), k=chance.randint(3, 10))
        for event in events:
            self.note(event.__name__)
            self.observer.seen[event.__name__] += 1
            event(chance.choice(list(self.hosts.values())))
            await asyncio.sleep(chance.choice((0, 0.05, 0.4, 1, 3)) * chance.random())

    async def recover(self):
        for host in self.hosts.values():
            host.calm, host.trap, host.stalls = True, None, 0
        for controller in self.processes:
            controller.trap = None
        # A `run` in a terminal rightly waits behind jobs that are handed off, or that have lost their controller.
        while busy := [c for c in self.controllers if c.busy or c.is_asleep]:
            await asyncio.wait([controller.task for controller in busy], timeout=30)
            for controller in busy:
                if controller.order.command in ("run", "retry") and not controller.is_asleep:
                    controller.kill()
            await asyncio.sleep(1)
        await self.let_commands_end()
        await asyncio.sleep(max([3, *(scheduler.wakes_at - self.loop.now for scheduler in self.schedulers)]))
        self.calm = True

    async def _let_the_scheduler_leave(self):
        observer, deadline = self.observer, self.loop.now + _LONGEST_QUEUE_S
        while self.scheduler and self.loop.now < deadline and not observer.broken:
            stranded = self._stranded_parts()
            await asyncio.wait([self.scheduler.task], timeout=_STOPS_PARTS_S)
            left = [part for part in self._stranded_parts() if part in stranded]
            observer.check("all hosts or none", not left, left)
        if self.scheduler:
            observer.check("no job waits for ever", False, await self.command("jobs"))
        observer.check("all hosts or none", not self._stranded_parts(), self._stranded_parts())

    def _stranded_parts(self):
        tasks = (task for host in self.hosts.values() for task in host.living("task"))
        return [task for task in tasks if task.run.team and not task.run.team.is_whole]

    async def settle(self):
        """With no more faults, the hosts work through what is handed off, and one `wait` ends every job."""
        observer = self.observer
        for name in sorted(observer.queue.to_cancel_again):
            await self.command("cancel", name)
        for name in sorted(observer.queue.given_up):
            await self.command("run", name, detach=True)
        if self.chance.random() < 0.3:
            await self.command("handoff")
            deadline = self.loop.now + _LONGEST_QUEUE_S
            stranded = False
            while self._some("runner") and self.loop.now < deadline and not (stranded := self._stranded_parts()):
                await asyncio.sleep(2)
            await asyncio.sleep(1)
            if not (stranded or self._stranded_parts()):  # Only a scheduler stops those, and they keep their GPUs.
                observer.queue.shares_have_ended(self.controllers[-1].order)
        if names := [job.name for job in (await self.command("jobs")).jobs]:
            await self.command("wait", *names, timeout=0)
            await self._let_the_scheduler_leave()
            observer.queue.all_have_ended(await self.command("wait", *names, timeout=0))

    async def race(self):
        """With no faults, jobs of several sizes and priorities meet full GPUs and an endless stream of small tasks."""
        chance, check = self.chance, self.observer.check
        for host in self.hosts.values():
            host.calm, host.stalls = True, 0
        self.calm = True
        self._add_job("first", self.cards, _RACE_TASK_S, False, gpu_count=1)
        rivals = [f"rival{number}" for number in range(chance.randint(1, 3))]
        for name in rivals:
            keys = self._draw_size() | {"priority": chance.choice((0, 0, 5))}
            self._add_job(name, chance.choice((1, 2, 3)), _RACE_TASK_S, chance.random() < 0.4, **keys)
        # The stream is last in the queue, by its turn or by its priority.
        priority = chance.choice((0, -1))
        self._add_job("stream", 200, _RACE_TASK_S, chance.random() < 0.5, gpu_count=1, priority=priority)
        jobs, given = self.project.jobs, {}
        for name in ("first", "stream", *rivals) if priority else jobs:
            command = self._give(name, detach=name == "first" or chance.random() < 0.4)
            await asyncio.wait([command], timeout=1)
            given[name] = self.controllers[-1].order
        deadline = self.loop.now + sum(len(jobs[n]["each"]["n"]) * longest_wait_s(jobs[n]) for n in ["first", *rivals])
        while self.loop.now < deadline and not all(map(self.observer.queue.has_started_all, rivals)):
            await asyncio.sleep(1)
        self.observer.queue.raced(given, endless="stream")
        errors = [error for error in (await self.command("cancel", "stream")).errors if error.host not in self.absent]
        check("a cancel stands", not errors, errors)
