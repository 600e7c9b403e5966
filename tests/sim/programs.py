"""What runs on a modelled host besides fleetctl: workers, tasks, their children, and the GPU driver."""

import contextlib
from dataclasses import dataclass
from signal import SIGTERM

from tests.sim import kernel
from tests.sim.kernel import Machine, Process


@dataclass
class Card:
    uuid: str
    model: str
    total_mib: int
    others_mib: int
    sick: bool = False


class Host(Machine):
    def __init__(self, name, loop, chance, observer, cards, hides_pids):
        super().__init__(name, loop, chance, observer)
        self.cards = cards
        self.driver = "well"
        self.hides_pids = hides_pids
        """As in a container, where the driver's pids are not the ones in /proc."""
        self.calm = False
        """Once it is set, nothing that starts here fails."""

    def used_mib(self, index):
        runs = (process.run for process in self.living("worker", "task", "adopted"))
        return self.cards[index].others_mib + sum(run.mib for run in runs if index in run.cards)


@dataclass(eq=False)
class Run:
    """One run of a command, shared by its processes."""

    name: str
    pool: str
    cards: list
    mib: int = 0


def read_gpus():
    me, host = kernel.current, kernel.current.machine
    me.sleep(0.02)
    if me.parent:
        me.parent.reading = [host.driver == "well" and not card.sick for card in host.cards]
    if host.driver == "hung":
        me.sleep(1e6)
    if host.driver == "broken":
        raise RuntimeError("Driver/library version mismatch")
    users, found = host.living("worker", "task", "adopted"), []
    for index, card in enumerate(host.cards):
        if card.sick:
            found.append({"index": index, "fault": "GPU is lost"})
            continue
        used = host.used_mib(index)
        pids = [[p.pid + 9000 * host.hides_pids, p.run.mib] for p in users if index in p.run.cards and p.run.mib]
        memory = {"total_mib": card.total_mib, "used_mib": used, "free_mib": max(0, card.total_mib - used)}
        found.append({"index": index, "uuid": card.uuid, "name": card.model, "util": 0, "pids": pids, **memory})
    return found


def command(kind, pool, mib):
    """The text of a command that `become` understands."""
    return f"python3 {pool}.py --id {{worker}} {kind} {mib}"


def become(me, argv, env, role=None):
    _, script, _, name, kind, mib = argv
    host, uuids = me.machine, [card.uuid for card in me.machine.cards]
    devices = filter(None, env.get("CUDA_VISIBLE_DEVICES", "").split(","))
    cards = [uuids.index(device) if device in uuids else int(device) for device in devices]
    me.role, me.name, me.argv, me.env = role or kind, "python3", argv, env
    me.run = Run(name, script.removesuffix(".py"), cards)
    me.changed()
    host.observer.started(me)
    if "TOKEN" in env and 1 in me.descriptors:
        _say(me, f"connecting with {env['TOKEN']}\n")
    if not role and host.chance.random() < 0.25:
        Process(host, "child", me, lambda: _work(kernel.current, None))
    load_s = host.chance.choice((0, 0.2, 2))
    if not _work(me, load_s):
        return
    me.run.mib = int(mib)
    host.observer.allocated(me)
    fails = not host.calm and not role and host.chance.random() < 0.1
    if _work(me, host.chance.choice((0.05, 0.5, 2)) if kind == "task" or fails else None):
        me.end(fails << 8)


def _say(me, text):
    with contextlib.suppress(BrokenPipeError):  # Its keeper may be gone.
        me.descriptors[1].write(text.encode())


def _work(me, seconds):
    """Says whether the time ran out. Otherwise it has met SIGTERM, and has ended at once, slowly or by SIGKILL."""
    me.caught.add(SIGTERM)
    until = None if seconds is None else me.machine.loop.now + seconds
    while SIGTERM not in me.pending:
        left = until and until - me.machine.loop.now
        if left is not None and left < 1e-6:
            return True
        me.wait(left)
    me.sleep(me.machine.chance.choice((0, 0, 0.5, 1e6)))
    me.end(SIGTERM)
    return False
