"""The agent's main loop. It answers one request at a time, and lives as long as its connection."""

from __future__ import annotations

import os
import signal
import sys

from . import RequestError, procs, release_hold, resources, shares
from .activity import restart_idle_count
from .census import Census
from .link import Link
from .records import write_failure
from .requests import Requests

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json, messages

_CPU_SAMPLES_S = {"none": 0, "brief": 0.1, "full": 0.5}


class Server(Requests):
    """Adds the requests that count the host, take its lock, or act on the last count."""

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self.lock: int | None = None
        self.lock_error: RequestError | None = None
        """Why the lock could not be created. Workers can still be counted and stopped, but nothing can start."""
        self.census: Census | None = None
        self._cpu = resources.CpuMeter()

    def do_observe(self, request: messages.Observe) -> Json:
        lock, watch = request["lock"], request["watch"]
        if watch:
            from .tasks import await_end

            lock |= await_end(self.link, watch["keys"], watch["wait_s"]) and watch["lock_at_an_end"]
        if lock:
            self._lock()
        # A share's record goes after its last task's has come, so it is read first.
        described = shares.described() if request["jobs"] else []
        self.census = Census(self.link, self.records, request["view"], request["gpus"])
        locked = bool(self.lock or self.lock_error)
        if request["gpus"] and not (locked or request["jobs"]):
            self._add_counters(self.census)
            self.census.name_other_holders()
        leases = self._leases.undisturbed() if locked and self._leases else []
        return {**self.census.snapshot(request["jobs"]), "locked": locked, "leases": leases, "shares": described}

    def do_progress(self, _: messages.Empty) -> Json:
        """Release the lock, and send the count that was made under it again, now with the `progress` counters."""
        assert self.census
        self.unlock()
        self._add_counters(self.census)
        return self.census.snapshot([])

    def _add_counters(self, census: Census) -> None:
        """Add the host's load and the workers' rates to a count."""
        view = census.view
        working = any(occupant.pids for occupant in (*census.workers.values(), *census.tasks.values()))
        wait_s = _CPU_SAMPLES_S[view["cpu_sample"]] if working or view["cpu_sample"] == "full" else 0
        cores, used = resources.cores(), self._cpu.used_cores(self.link, wait_s, view["window_s"])
        census.resources = {"cores": cores, "used_cores": used and min(used, cores), **resources.memory()}
        if any(pool["progress"] for pool in view["pools"]):
            from .progress import add_counters

            add_counters(self.link, census)
            if known := census.view.get("tallies"):
                from .tally import add_tallies

                add_tallies(self.link, census, known)

    def _lock(self) -> None:
        try:
            for _ in self.link.polls(self.link.timeout_s):
                self.lock = self.lock or self.locks.take("host")
                if self.lock:
                    return
        except OSError as error:
            self.lock_error = write_failure(f"{self.locks.folder}/host", error)
            return
        raise RequestError("busy", "another fleetctl is changing this host", "try again when it has finished")

    def unlock(self) -> None:
        if self.lock is not None:
            os.close(self.lock)
        self.lock = self.lock_error = None

    def do_unlock(self, _: messages.Empty) -> None:
        self.unlock()

    def _locked_census(self) -> Census:
        if not (self.census and (self.lock or self.lock_error)):
            raise RequestError("agent", "asked to act without the host lock", "report this as a bug in fleetctl")
        return self.census

    def do_apply(self, request: messages.Apply) -> messages.Applied:
        """Act on the count that was made under the lock. Then release the lock, await the results and count again."""
        from .changes import Changes

        census = self._locked_census()
        error = self.lock_error or release_hold.refusal()
        if request["stops"] or (request["starts"] and not error):
            restart_idle_count()
        changes = Changes(self.link, self.locks, census, request, error)
        self.unlock()
        changes.wait()
        self.census = Census(self.link, self.records, census.view, True)
        self._add_counters(self.census)
        return {"results": changes.outcomes(self.census), "snapshot": self.census.snapshot([])}

    def do_clean(self, request: messages.Clean) -> messages.Swept:
        from .cleaning import clean

        assert self.census
        # A release compares the files that it has fetched with the host's, so none may go meanwhile.
        release_hold.refuse_if_held()
        swept = clean(self.link, self.locks, self.census if request["dry_run"] else self._locked_census(), request)
        self.unlock()
        return swept

    def do_drain(self, request: messages.Drain) -> None:
        path = f"{self.records.folder}/drained"
        try:
            if request["drained"]:
                self.records.save(path, {})
            elif os.path.exists(path):
                os.unlink(path)
        except OSError as error:
            raise write_failure(path, error) from None
        self.unlock()

    def do_set_tuning(self, request: messages.SetTuning) -> None:
        from .tuning import set_lease

        if request["held"]:
            release_hold.refuse_if_held()
        set_lease(request["token"], request["held"])
        self.unlock()

    def _require_lock(self) -> None:
        self._locked_census()
        if self.lock_error:
            raise self.lock_error

    def do_set_release_hold(self, request: messages.SetReleaseHold) -> None:
        self._require_lock()
        release_hold.set_hold(request["token"], request["lasts_s"])
        self.activity.hold_token = request["token"]
        self.unlock()

    def do_set_self_stop(self, request: messages.SetSelfStop) -> None:
        """It takes the host lock for itself, unless this agent holds it already."""
        from .watcher import set_watcher

        was_locked = bool(self.lock or self.lock_error)
        if not was_locked:
            self._lock()
        if self.lock_error and request["after_s"] is not None:
            raise self.lock_error
        set_watcher(self.link, self.locks, request)
        if not was_locked:
            self.unlock()

    def do_usage(self, request: messages.Look) -> messages.Usage:
        """The host lock stays as it is."""
        from .usage import look

        if request["count"]:
            self._require_lock()
        return look(self.link, request["view"], request["count"], request["busy"])[0]

    def do_start_tasks(self, request: messages.StartTasks) -> dict[str, messages.Problem | None]:
        from .tasks import start

        census, error, specs = self._locked_census(), self.lock_error or release_hold.refusal(), request["specs"]
        try:
            if not error:
                restart_idle_count()
            return (
                {spec["name"]: error.problem for spec in specs}
                if error
                else start(self.link, self.locks, census, specs)
            )
        finally:
            self.unlock()

    def do_free_port(self, _: messages.Empty) -> int:
        from .tasks import free_master_port

        return free_master_port(self._locked_census())

    def do_hand_off(self, request: messages.HandOff) -> messages.Problem | None:
        """A problem in the reply, unlike an error, assures the controller that no task of the shares will start."""
        from .runner import hand_off

        try:
            self._require_lock()
            release_hold.refuse_if_held()
            restart_idle_count()
            hand_off(self.link, self.locks, self.leases, request)
        except RequestError as error:
            return error.problem
        finally:
            self.unlock()
        return None

    def do_withdraw(self, request: messages.Withdraw) -> list[str]:
        """The first round stops a runner even if the lock cannot be had. The second covers a share in transit."""
        keys = shares.withdraw(request)
        self._lock()
        try:
            return keys + shares.withdraw(request)
        finally:
            self.unlock()

    def do_lease_files(self, request: messages.LeaseFiles) -> messages.Conflict | messages.FileDifferences:
        self._lock()
        try:
            if self.lock_error:
                raise self.lock_error
            release_hold.refuse_if_held()
            conflict = self.leases.take(request)
        finally:
            self.unlock()
        return {"conflict": conflict} if conflict else self.leases.compare(request)

    def do_stop_tasks(self, request: messages.StopTasks) -> None:
        from .tasks import stop

        assert self.census
        restart_idle_count()
        stop(self.link, self.locks, self.census, request["intents"])

    def do_reserve(self, request: messages.Reserve) -> str:
        from .tasks import reserve

        release_hold.refuse_if_held()
        restart_idle_count()
        launch = reserve(self._locked_census(), request)
        self.unlock()
        return launch

    def do_reserve_shell(self, request: messages.ReserveShell) -> int:
        from .shell_holder import reserve

        self._require_lock()
        release_hold.refuse_if_held()
        restart_idle_count()
        holder = reserve(self._locked_census(), request)
        self.unlock()
        return holder

    def do_leave(self, _: messages.Empty) -> None:
        """The command that this agent was forked for has finished, and the connection is kept."""
        from .resting import FINISHED

        raise SystemExit(FINISHED)

    def do_logs(self, request: messages.Logs) -> None:
        from .logs import send_logs

        assert self.census
        send_logs(self.link, self.census, request)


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
            if request["op"] == "rest":
                from .resting import fork_for_each_command

                fork_for_each_command(link)
                server = Server(link)
                continue
            kind, body = "ok", None
            try:
                body = getattr(server, "do_" + request["op"])(request["args"])
            except RequestError as refusal:
                kind, body = "refused", refusal.problem
            except OSError as error:
                where = f"{error.filename}: " if error.filename else ""
                kind, body = "refused", {"code": "host", "message": f"{where}{error.strerror}", "fix": "check the host"}
            except Exception as error:
                # The text of an exception could quote a secret, so only its type and its line are reported.
                trace = error.__traceback__
                while trace and trace.tb_next:
                    trace = trace.tb_next
                line = trace and f"{trace.tb_frame.f_code.co_filename}:{trace.tb_lineno}"
                message = f"the agent failed with {type(error).__name__} at {line}"
                kind, body = "refused", {"code": "agent", "message": message, "fix": "report this as a bug in fleetctl"}
            server.activity.end_request()
            if kind == "refused" and request["reply"]:
                server.unlock()
            if request["reply"]:
                link.send(kind, body)
            procs.reap_children()
    except SystemExit as end:
        if server.receiver:
            server.receiver.discard()
        # This skips the interpreter's clean-up, which the controller would be waiting for.
        os._exit(end.code if isinstance(end.code, int) else 0)
