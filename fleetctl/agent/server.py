"""The agent's requests, one at a time. It lives as long as its connection."""

from __future__ import annotations

import os
import signal
import sys

from . import RequestError, procs
from .census import Census, LocalOccupant
from .errands import Errands
from .link import Link
from .records import write_failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json

_KILL_WAIT_S = 10
_LINES_PER_FRAME = 200


class Server(Errands):
    """Each method `do_NAME` is the request NAME."""

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self.lock: int | None = None
        self.lock_error: RequestError | None = None
        self.census: Census | None = None

    def do_observe(
        self, view: Json, lock: bool = False, gpus: bool = True, job: Json | None = None, watch: Json | None = None
    ) -> Json:
        """With `watch`, it first waits for one of a job's tasks to end."""
        if watch:
            from .tasks import await_end

            lock |= await_end(self.link, watch["keys"], watch["wait_s"]) and watch["lock_at_an_end"]
        if lock:
            self._lock()
        self.census = Census(self.link, self.records, view, gpus)
        return {**self.census.snapshot(job), "locked": bool(self.lock or self.lock_error)}

    def _locked_census(self) -> Census:
        if not (self.census and (self.lock or self.lock_error)):
            raise RequestError("agent", "asked to act without the host lock", "report this as a bug in fleetctl")
        return self.census

    def do_start_tasks(self, orders: list[Json]) -> dict[str, Json | None]:
        from .tasks import start

        census, refusal = self._locked_census(), self.lock_error
        problems = (
            {o["name"]: refusal.problem for o in orders} if refusal else start(self.link, self.locks, census, orders)
        )
        self.do_unlock()
        return dict(problems)

    def do_stop_tasks(self, intents: dict[str, str]) -> None:
        from .tasks import stop

        assert self.census
        stop(self.link, self.locks, self.census, intents)

    def do_reserve(self, order: Json) -> str:
        from .tasks import reserve

        launch = reserve(self._locked_census(), order)
        self.do_unlock()
        return launch

    def do_unlock(self) -> None:
        if self.lock is not None:
            os.close(self.lock)
        self.lock = self.lock_error = None

    def _lock(self) -> None:
        try:
            for _ in self.link.polls(self.link.timeout_s):
                self.lock = self.lock or self.locks.take("host")
                if self.lock:
                    return
        except OSError as error:
            # Nothing can start here, but workers can still be counted and stopped.
            self.lock_error = write_failure(f"{self.locks.folder}/host", error)
            return
        raise RequestError("busy", "another fleetctl is changing this host", "try again when it has finished")

    def do_apply(self, stops: list[Json], starts: list[Json], awaited: list[str], wait_s: float) -> Json:
        """Act on the count that was made under the lock; then let go of it, wait for the results, and count again."""
        from .launch import Launcher, StartupCheck

        census = self._locked_census()
        entries = census.workers
        launcher = Launcher(self.link, self.records, self.locks, {**census.tasks, **entries})
        results: dict[str, Json] = {}
        ending = {order["name"]: launcher.stop(order) for order in stops}
        launched = {}
        for order in starts:
            record, problem = (None, self.lock_error.problem) if self.lock_error else launcher.try_start(order)
            if record:
                launched[order["name"]] = StartupCheck(self.records, record, order)
            else:
                results[order["name"]] = {"ok": False, "problem": problem}
        self.do_unlock()

        for _ in self.link.polls(wait_s):
            for name, check in list(launched.items()):
                result = check.outcome()
                if result:
                    results[name] = result
                    del launched[name]
            if not launched:
                break
        results.update({name: check.give_up() for name, check in launched.items()})
        longest = max((entries[name].record.get("stop_timeout_s", 0) for name in ending), default=0)
        for _ in self.link.polls(min(wait_s, max([longest, *(o["stop_timeout_s"] for o in stops)]) + _KILL_WAIT_S)):
            if not any(map(procs.alive, ending.values())):
                break
        results.update({name: {"ok": not procs.alive(keeper)} for name, keeper in ending.items()})
        for _ in self.link.polls(min(wait_s, 60)):
            if not any((self.records.read(name) or {}).get("state") == "stopping" for name in awaited):
                break
        snapshot = self.do_observe(census.view)
        results.update({name: {"ok": False} for name in ending if self._has_survived(entries[name])})
        return {"results": results, "snapshot": snapshot}

    def _has_survived(self, stopped: LocalOccupant) -> bool:
        """A keeper that is killed is gone too, and has stopped nothing."""
        now = self.census and self.census.workers.get(stopped.observed["name"])
        return bool(now and now.record["launch"] == stopped.record["launch"] and now.pids and not now.keeper)

    def do_logs(self, names: list[str], paths: dict[str, str], lines: int, pattern: str | None, follow: bool) -> None:
        """Send the logs of workers from the last count, and those at these paths, as events."""
        from .tail import Follower, last_lines, size_of

        assert self.census
        followers = {}

        def emit(name: str, found: list[str]) -> None:
            for start in range(0, len(found), _LINES_PER_FRAME):
                self.link.send("event", {"worker": name, "lines": found[start : start + _LINES_PER_FRAME]})
                self.link.pause(0)

        entries = {**{task.observed["name"]: task for task in self.census.tasks.values()}, **self.census.workers}
        for name in names:
            entry = entries.get(name) or LocalOccupant({}, {"log": paths[name]}, set())
            path = entry.record.get("log")
            # No keeper masked an adopted worker's log, and once the process is gone we cannot either.
            if not path or (entry.record.get("unmasked") and not entry.pids):
                self.link.send("event", {"worker": name, "lines": None})
                continue
            end = size_of(path)
            emit(name, last_lines(path, end, lines, pattern, entry.secrets))
            if follow:
                followers[name] = Follower(path, end, pattern, entry.secrets)
        while followers and not self.link.interrupted:
            fresh = {name: follower.poll() for name, follower in followers.items()}
            for name, found in fresh.items():
                emit(name, found)
            self.link.pause(0.01 if any(fresh.values()) else 0.1)
        for follower in followers.values():
            follower.close()

    def do_drain(self, drained: bool) -> None:
        path = f"{self.records.folder}/drained"
        try:
            if drained:
                self.records.save(path, {})
            elif os.path.exists(path):
                os.unlink(path)
        except OSError as error:
            raise write_failure(path, error) from None
        self.do_unlock()


def _reap() -> None:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        pass


def serve(token: str, early: bytes, timeout_s: float) -> None:
    for number in (signal.SIGALRM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    link = Link(token, early, timeout_s)
    if sys.platform != "linux":
        link.send("refused", RequestError("not_linux", "a host must run Linux", "take it out of the inventory").problem)
        return
    server = Server(link)
    try:
        while True:
            request = link.receive()
            kind, body = "ok", None
            try:
                body = getattr(server, "do_" + request["op"])(**request["args"])
            except RequestError as refusal:
                kind, body = "refused", refusal.problem
            except OSError as error:
                where = f"{error.filename}: " if error.filename else ""
                kind, body = "refused", {"code": "host", "message": f"{where}{error.strerror}", "fix": "check the host"}
            except Exception as error:
                # Only the type and the place: the text of an exception could quote a secret.
                trace = error.__traceback__
                while trace and trace.tb_next:
                    trace = trace.tb_next
                place = trace and f"{trace.tb_frame.f_code.co_filename}:{trace.tb_lineno}"
                message = f"the agent failed with {type(error).__name__} at {place}"
                kind, body = "refused", {"code": "agent", "message": message, "fix": "report this as a bug in fleetctl"}
            if kind == "refused" and request["reply"]:
                server.do_unlock()
            if request["reply"]:
                link.send(kind, body)
            _reap()
    except SystemExit:
        if server.receiver:
            server.receiver.discard()
        os._exit(0)  # Skips the interpreter's clean-up, which the controller would be waiting for.
