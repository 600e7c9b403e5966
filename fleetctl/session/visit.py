"""What a pass has found and done on one host."""

from msgspec.structs import replace

from fleetctl.agent.messages import Tallies
from fleetctl.errors import FleetError
from fleetctl.model import Host, ObservedWorker, Snapshot
from fleetctl.report import Problem, Step


class Visit:
    def __init__(self, host: Host, lane: str = "") -> None:
        """A visit with a `lane` uses a connection of that lane's own, and leaves the host's main one undisturbed."""
        self.host = host
        self.lane = lane
        self.state = "skipped" if host.skipped else "listed"
        self.reason = host.skipped
        self.snapshot: Snapshot | None = None
        self.steps: list[Step] = []
        self.problems: list[Problem] = []
        self.shortfalls: list[tuple[Problem, str, tuple[int, ...]]] = []
        """The problems that belong to a pool, each with that pool and the GPUs that it concerns."""
        self.notes: list[str] = []
        """Sentences for the report, such as which line of a setup failed."""
        self.old_secrets: frozenset[str] = frozenset()
        """The workers of the last count that were launched before one of their secrets changed."""
        self.idle_notice: str | None = None
        """What an idle policy has to tell about a host that it leaves running."""
        self.endpoint: tuple[str | None, int | None, str | None] = (None, None, None)
        """The address, port and user that were dialled, or would be."""
        self.tallies: Tallies | None = None
        """If this is set, the host's counts carry these tallies of work forward."""
        self.crashed: dict[str, tuple[ObservedWorker, Snapshot]] = {}
        """By launch, the workers with crashes in any count of the pass. A replacement erases them on the host."""
        self.tried = False
        """The host has answered or failed at least once."""
        self.was_up = False
        self.retiring = False
        """It has left the listing while jobs run, so it gets no more tasks."""

    def add_problem(self, problem: Problem, pool: str | None = None, gpus: tuple[int, ...] = ()) -> None:
        problem = replace(problem, host=self.host.name)
        if pool:
            self.shortfalls.append((problem, pool, gpus))
        if problem not in self.problems:
            self.problems.append(problem)

    def counted(self, snapshot: Snapshot) -> None:
        self.state, self.reason, self.snapshot = "up", None, snapshot
        self.tried = self.was_up = True
        self.crashed |= {f"{w.name} {w.launched_at}": (w, snapshot) for w in snapshot.workers if w.crashes}

    def fail(self, error: FleetError) -> None:
        """The last count may be out of date by now, so it is dropped."""
        self.state = error.code if error.code in ("unreachable", "busy") else "error"
        self.reason, self.snapshot, self.tried = error.message, None, True
        self.add_problem(error.problem())

    def reopen(self) -> list[Problem]:
        """Let a host that has failed be tried again. Its problems with the connection are taken out, and returned."""
        lost = [problem for problem in self.problems if problem.code == "unreachable"]
        self.state, self.problems = "listed", [problem for problem in self.problems if problem not in lost]
        return lost

    def uncounted(self) -> list[Problem]:
        """A problem for each pool that may have workers here that were not found."""
        problems = self.snapshot.uncounted.values() if self.snapshot else ()
        return [replace(problem, host=self.host.name) for problem in problems]

    def gpu_problems(self) -> list[Problem]:
        """A problem for a driver that cannot be read, or for each faulty GPU that we may use."""
        host, snapshot = self.host, self.snapshot
        if snapshot is None:
            return []
        if snapshot.gpus is None:
            return [replace(snapshot.gpus_problem or Problem("gpu_driver", "the GPUs cannot be read"), host=host.name)]
        fix = "reset the GPU or reboot the host; `fleetctl gpus` shows which GPU it is"
        faults = (gpu.fault for gpu in snapshot.gpus if gpu.fault and (host.gpus is None or gpu.index in host.gpus))
        return [Problem("gpu_fault", f"a GPU is faulty: {fault}", host.name, fix) for fault in faults]
