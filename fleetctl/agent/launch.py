"""Start and stop workers under the host lock, and check after releasing it that new workers stay up."""

from __future__ import annotations

import os
import signal
import sys
import time

from . import RequestError, marks, procs, result_file
from .census import occupant_from_record, record_and_keeper
from .environment import FREE_PORT, expanded, find_bash, host_path, inherited, shell_command
from .follower import Follower
from .keeper import GIVE_WAY, INTENTS, SIGNALS, Command, Keeper, TreeStopper
from .logfile import NOTE, LogFile
from .patterns import Pattern, PatternError
from .records import remove, write_failure
from .tail import run_output_tail
from .timeline import Timeline, header_for

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from . import Json
    from .census import LocalOccupant
    from .link import Link
    from .locks import Locks
    from .messages import LaunchSpec, Outcome, Problem, Startup, StopSpec
    from .records import Records

_PR_SET_CHILD_SUBREAPER = 36
_NOT_BEGUN: Problem = {
    "code": "start_failed",
    "message": "a worker's command has not begun to run",
    "fix": "check that the host's disk has room and can be written; the worker then starts by itself",
}


class Launcher:
    """Starts keepers and stops workers, given the workers and tasks that were last observed."""

    def __init__(self, link: Link, records: Records, locks: Locks, occupants: dict[str, LocalOccupant]) -> None:
        self.link = link
        self.records = records
        self.locks = locks
        self.occupants = occupants
        self._ports = {occupant.record.get("port") for occupant in occupants.values()}
        self._last_turn = max(
            (occupant.record.get("turn", 0) for occupant in occupants.values() if occupant.keeper), default=0
        )

    def start(self, spec: LaunchSpec, unless: Callable[[], bool] = lambda: False) -> Json:
        """Fork a keeper for the launch spec, and return its record.

        `unless` is called once the name's lock is held, and cancels the start by returning true.
        """
        import ctypes

        self.link.pause(0)
        name, previous = spec["name"], self.occupants.get(spec["name"])
        if previous and previous.keeper:
            procs.send(previous.keeper, GIVE_WAY)
        lock = self._take_name(name, 2 if previous else 0)
        # A keeper whose record was deleted during its backoff still holds the name.
        if lock is None and not previous and (unrecorded := marks.keeper_of(name)):
            procs.send(unrecorded, GIVE_WAY)
            lock = self._take_name(name, 2)
        try:
            if lock is None or unless():
                raise RequestError("name_taken", "its keeper has just restarted it", "see `fleetctl ps`")
            if previous and (previous.keeper or previous.observed["state"] != "stopped"):
                self._check_still_ended(name)
            record, command, log = self._prepare(spec)
            libc = ctypes.CDLL(None)
            prctl, malloc_trim = libc.prctl, getattr(libc, "malloc_trim", None)

            def keep() -> TreeStopper:
                prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
                # A keeper imports nothing more, so it gives back the memory in which the loader holds the bytecode.
                getattr(sys.meta_path[0], "codes", {}).clear()
                if malloc_trim:
                    malloc_trim(ctypes.c_ulong(0))
                return Keeper(self.records, record, spec, command, log)

            try:
                self._fork(record, keep, [lock, log.descriptor], must_record=True)
            finally:
                os.close(log.descriptor)
        finally:
            if lock:
                os.close(lock)
        if spec["replaces"] is not None and spec["replaces"] != name:
            remove(self.records.path(spec["replaces"]))
        return record

    def _check_still_ended(self, name: str) -> None:
        """Refuse the start if the old worker has been stopped or restarted since it was observed.

        The host lock does not pause keepers, so the old keeper may have acted in the meantime. So may one that was
        forked to stop the worker on a read-only disk, and that its record could not name.
        """
        found = record_and_keeper(self.records, name)
        occupant = found and occupant_from_record(*found, procs.ProcessTable())
        if occupant and occupant.observed["state"] == "stopped":
            raise RequestError("name_taken", "it has just been stopped", "see `fleetctl ps`")
        if occupant and (occupant.observed["pid"] or occupant.observed["leftovers"]):
            raise RequestError("name_taken", "its keeper has just restarted it", "see `fleetctl ps`")

    def try_start(self, spec: LaunchSpec) -> tuple[Json | None, Problem | None]:
        """Like `start`, but return (record, None) on success and (None, problem) on failure."""
        try:
            return self.start(spec), None
        except RequestError as error:
            return None, error.problem
        except OSError as error:
            message = f"cannot start a process: {error.strerror}"
            return None, {"code": "start_failed", "message": message, "fix": "check the host's memory and limits"}

    def stop(self, spec: StopSpec) -> list[int] | None:
        """Begin stopping a worker. Return the identity of the process that exits once the worker has stopped."""
        occupant = self.occupants[spec["name"]]
        if occupant.keeper:
            # If the keeper has exited since it was observed, the signal is not sent and its final record stays.
            procs.send(occupant.keeper, INTENTS[spec["intent"]])
            return occupant.keeper
        record = {**occupant.record, "state": "stopping", "intent": spec["intent"]}
        record.setdefault("stop_timeout_s", spec["stop_timeout_s"])
        try:
            lock = self._take_name(spec["name"], 1)
        except RequestError:
            lock = None  # Stopping must work even when the disk cannot be written.
        try:
            self._fork(record, lambda: TreeStopper(self.records, record), [lock] if lock else [], must_record=False)
        finally:
            if lock:
                os.close(lock)
        return list(record["keeper"])

    def _take_name(self, name: str, wait_s: float) -> int | None:
        try:
            return next(
                filter(None, (self.locks.take(f"{self.records.unique(name)}.name") for _ in self.link.polls(wait_s))),
                None,
            )
        except OSError as error:
            raise write_failure(f"{self.locks.folder}/{name}", error) from None

    def _prepare(self, spec: LaunchSpec) -> tuple[Json, Command, LogFile]:
        """Resolve the launch spec's port, paths and environment for this host, build its record and open its log."""
        name, launch = spec["name"], os.urandom(8).hex()
        port = spec["port"] or (self._free_port(spec["last_port"]) if spec["wants_port"] else None)

        def fill(text: str) -> str:
            return text.replace(FREE_PORT, str(port))

        workdir, secrets = host_path(spec["workdir"]), spec["secrets"]
        env = inherited(spec["container_env"])
        env.update({key: fill(text) for key, text in expanded(spec["env"], env).items()})
        env.update(secrets, PWD=workdir, **{procs.LAUNCH_MARK: launch})
        if self.records.kind == "workers":
            env.setdefault(procs.POOL_MARK, spec["pool"])
        if "owner" in spec["extra"]:
            env[result_file.VARIABLE] = self.records.result_path(name)
        bash = find_bash(env)
        if spec["needs_bash"] and not bash:
            message = f"{spec['pool']} has `strict: true`, which needs bash, and this host has none"
            raise RequestError("no_bash", message, "install bash on the host, or take out `strict`")
        command = Command([*map(fill, shell_command(spec, bash))], env, workdir, in_bash=bool(bash))
        # Two inventories may each have a job of one name, so a task's log is also named for its job's owner.
        log_name = "{title}+{owner}".format_map(spec["extra"]) if "owner" in spec["extra"] else name
        path = host_path(fill(spec["log"]), workdir) if spec["log"] else self.records.log_path(log_name)
        try:
            log = LogFile(path, rotate=not spec["log"], secrets=list(secrets.values()))
        except OSError as error:
            raise write_failure(path, error) from None
        if self.records.kind == "workers":
            header = header_for(launch, [gpu["index"] for gpu in spec["gpus"]])
            log.timeline = Timeline(self.records.timeline_path(name), header)
        self._last_turn = turn = max(time.time(), self._last_turn + spec["stagger_s"] if spec["stagger_s"] else 0)
        copied = ("name", "pool", "gpus", "place", "vram_mib", "recipe", "revision", "stop_timeout_s")
        record: Json = {key: value for key, value in spec.items() if key in copied}
        record.update(launch=launch, state="starting", roots=[], restarts=0, port=port, turn=turn)
        record.update(log=path, log_start=log.size, **spec["extra"])
        if self.records.kind == "workers":
            record["crashes"] = {}
        return record, command, log

    def _free_port(self, preferred: int | None) -> int:
        """Choose a free port. A replacement keeps the `preferred` port of the old worker, unless it is in use."""
        import socket

        while True:
            with socket.socket() as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                try:
                    probe.bind(("", preferred or 0))
                except OSError:
                    probe.bind(("", 0))
                port: int = probe.getsockname()[1]
            if port == preferred or port not in self._ports:
                self._ports.add(port)
                return port

    def _fork(self, record: Json, make: Callable[[], TreeStopper], keep: list[int], must_record: bool) -> None:
        """Fork a keeper that waits until its record is on disk. If the agent dies first, the keeper exits unused."""
        record.update(boot=procs.boot_id(), since=time.time())
        gate, opener = os.pipe()

        def become_keeper() -> None:
            procs.detach(f"fleetctl-keeper {record.get('title', record['name'])}", [gate, *keep])
            os.chdir("/")
            me = procs.find(os.getpid())
            if me and os.read(gate, 1):
                os.close(gate)
                record["keeper"] = me.identity
                make().run()

        # Block signals until the child has installed its handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            child = procs.fork(become_keeper)
            process = procs.find(child)
            record["keeper"] = process.identity if process else [child, 0]
            try:
                (self.records.write if must_record else self.records.update)(record)
            except OSError as error:
                if must_record:
                    raise write_failure(self.records.path(record["name"]), error) from None
            os.write(opener, b"1")
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
            os.close(gate)
            os.close(opener)


class StartupCheck:
    """Watches a new worker until it has printed its `ready` line, if it needs one, and has then run for `settle`."""

    def __init__(self, link: Link, records: Records, launched: Json, spec: Startup, must_stay: bool) -> None:
        self.records = records
        self.launched = launched
        self.settle_s = spec["settle_s"]
        self.must_stay = must_stay
        self.follower = Follower(launched["log"], launched["log_start"], obey_moves=False) if spec["ready"] else None
        self.ready = Pattern(link, "ready", spec["ready"] or "")
        self.ready_at: float | None = None
        self.is_starting = False

    def outcome(self) -> Outcome | None:
        """Return the result of the start, or None if it is too early to tell."""
        record, keeper = record_and_keeper(self.records, self.launched["name"]) or (None, None)
        if record is None or record["launch"] != self.launched["launch"]:
            return self.close({"ok": True, "interrupted": True})
        if record.get("intent") and "failures" not in record:
            # It was told to stop before any run of it had ended by itself.
            return self.close({"ok": True, "interrupted": True})
        self.is_starting = record["state"] == "starting"
        if keeper and not record["restarts"] and record["state"] in ("starting", "running", "stopping"):
            try:
                return self.close({"ok": True}) if record["state"] == "running" and self._has_settled(record) else None
            except PatternError as error:
                return self.close({"ok": False, "problem": error.problem})
        if record["state"] == "finished" and not self.must_stay and "left_processes" not in record:
            return self.close({"ok": True, "exit_code": 0})
        return self.close({"ok": False, "exit_code": record.get("exit_code")})

    def _has_settled(self, record: Json) -> bool:
        if self.follower is None:
            return bool(time.time() - record["ran_at"] >= self.settle_s)
        if self.ready_at is None and self.ready.select(
            [line for line in self.follower.poll() if not line.startswith(NOTE)]
        ):
            self.ready_at = time.monotonic()
        return self.ready_at is not None and time.monotonic() - self.ready_at >= self.settle_s

    def give_up(self) -> Outcome:
        if self.is_starting:
            return self.close({"ok": False, "problem": _NOT_BEGUN})
        return self.close({"ok": False, "not_ready": True} if self.follower and self.ready_at is None else {"ok": True})

    def close(self, result: Outcome) -> Outcome:
        if self.follower:
            self.follower.close()
        return (
            result
            if result["ok"]
            else {**result, "log": run_output_tail(self.launched["log"], self.launched["log_start"])}
        )
