"""What runs on a modelled host besides fleetctl: workers, tasks, their children, setups, and the GPU driver."""

import contextlib
import re
from dataclasses import dataclass, field
from signal import SIGTERM
from typing import NamedTuple

from tests.sim import kernel
from tests.sim.kernel import Machine, Process
from tests.sim.versions import CRASHES, CRASHES_LATE, GOOD, QUITS, Version

READY = "ready for work"
LONGEST = "LONGEST"
"""The variable that makes tasks long: each works for up to that many seconds."""
FINISHES = "FINISHES"
"""The variable that makes a worker end as a task does. Both then write an output, which only a rental can take."""
MASTER, RANK = "MASTER", "RANK"
"""The variables that make a task a part of one on several hosts. The parts that have the same master are a team."""
_COMMAND = re.compile(r"python3 (\w+\.py) --id (\S+) (\w+) (\d+)(?: (\d+-[a-z]+))?")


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
class Team:
    """The parts of one start of a task. Like real ones, they hang while one of them is missing or has failed."""

    size: int
    parts: dict = field(default_factory=dict)
    """By rank, the processes."""

    @property
    def is_whole(self):
        return len(self.parts) == self.size and all(part.alive or part.run.worked for part in self.parts.values())


@dataclass(eq=False)
class Run:
    """One run of a command, shared by its processes."""

    name: str
    program: str
    """Its pool or its job."""
    cards: list
    began: float
    version: Version
    """As it read its command, its environment and the host's files when it began."""
    set_up: bool
    """Its program has no setup, or the setup last ran with these very files."""
    mib: int = 0
    worked: bool = False
    """It is a task that has exited with 0, and the output that the job expects is there."""
    files_changed: bool = False
    team: Team | None = None


class Command(NamedTuple):
    script: str
    name: str
    kind: str
    mib: str
    argument: str | None


def read_gpus():
    me, host = kernel.current, kernel.current.machine
    me.sleep(0.02)
    if me.parent:
        me.parent.reading = [host.driver == "well" and not card.sick for card in host.cards]
        host.observer.read_gpus(me.parent)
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
        listed = {"pids": pids, "processes": len(pids)}
        found.append({"index": index, "uuid": card.uuid, "name": card.model, "util": 0, **listed, **memory})
    return found


def command(kind, pool, mib):
    """The text of a command that `become` understands."""
    return f"python3 {pool}.py --id {{worker}} {kind} {mib}"


def setup_command(program):
    return f"python3 setup.py --id {program} setup 0"


def has_command(message):
    return b".py --id " in message


def parse(script):
    """There is no shell here, so whatever a script has around the command is passed over."""
    return Command(*_COMMAND.search(script).groups())


def _read(me, name):
    inode = me.machine.files.get(f"{me.cwd}/{name}")
    return inode and inode.data.decode()


def _read_files(me, keys):
    return tuple(_read(me, path.rpartition("/")[2]) for path in keys.get("files", ()))


def _write(me, name, text):
    if me.machine.disk_full or me.machine.read_only:
        me.end(1 << 8)
        me.check()
    me.machine.create(f"{me.cwd}/{name}", text.encode())


def become(me, command, env, role=None):
    host, uuids = me.machine, [card.uuid for card in me.machine.cards]
    me.role, me.name, me.env = role or command.kind, "python3", env
    me.argv = ["python3", command.script, "--id", *filter(None, command[1:])]
    me.changed()
    program = command.script.removesuffix(".py") if command.kind == "worker" else command.name.partition(".")[0]
    keys = host.observer.world.project.program(program)
    files = () if role else _read_files(me, keys)
    if command.kind == "setup":
        return _set_up(me, program, files)
    devices = filter(None, env.get("CUDA_VISIBLE_DEVICES", "").split(","))
    cards = [uuids.index(device) if device in uuids else int(device) for device in devices]
    version = Version(command.argument, env.get("VERSION"), files)
    set_up = "setup" not in keys or _read(me, f"{program}.built") == repr(files)
    me.run = Run(command.name, program, cards, host.observer.moment(), version, set_up)
    if MASTER in env:
        me.run.team = host.observer.world.teams.setdefault((command.name, env[MASTER]), Team(keys["nodes"]))
        me.run.team.parts[env[RANK]] = me
    host.observer.started(me)
    if "TOKEN" in env and 1 in me.descriptors:
        _say(me, f"connecting with {env['TOKEN']}\n")
    return _run(me, command, keys)


def _set_up(me, program, files):
    me.machine.observer.world.note(f"{me} builds {files}")
    me.machine.observer.seen["setup started"] += 1
    if _work(me, me.machine.chance.choice((0.05, 1))):
        _write(me, f"{program}.built", repr(files))
        me.end(0)


def _run(me, command, keys):
    host, ours, behaviour = me.machine, me.role != "adopted", me.run.version.behaviour
    if behaviour in (CRASHES, QUITS):
        me.sleep(0.01)
        return _exit(me, keys, 0 if behaviour == QUITS else 1)
    if ours and host.chance.random() < 0.25:
        Process(host, "child", me, lambda: _work(kernel.current, None))
    # Without a `ready` line, only a crash within `settle` can be noticed.
    if not _work(me, host.chance.choice((0, 0.2, 2)) if behaviour == GOOD or "ready" in keys else 0):
        return None
    me.run.mib = int(command.mib)
    host.observer.allocated(me)
    if ours and "ready" in keys:
        _say(me, f"{READY}\n")
    if behaviour == CRASHES_LATE:
        return _work(me, 0.5) and me.end(1 << 8)
    fails = not host.calm and ours and host.chance.random() < 0.1
    scale = float(me.env.get(LONGEST, 2)) / 2
    ends = command.kind == "task" or fails or FINISHES in me.env
    if _work(me, scale * host.chance.choice((0.05, 0.5, 2)) if ends else None):
        while me.run.team and not me.run.team.is_whole:
            if not _work(me, 1):
                return None
        if FINISHES in me.env:
            host.write_output(command.name)
        if "expect" in keys and not fails:
            _write(me, f"{command.name}.out", "done")
        _exit(me, keys, int(fails))
    return None


def _exit(me, keys, status):
    run = me.run
    if me.role == "task" and status == 0:
        # `expect` names the outputs of the rows' tasks, and none of `then`.
        run.worked = "expect" not in keys or run.name.endswith(".then") or bool(_read(me, f"{run.name}.out"))
        # A real program may load a part of its code at any time.
        run.files_changed = _read_files(me, keys) != run.version.files
    me.end(status << 8)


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
