"""The keeper is a worker's small parent process: it runs the command, logs it, restarts it and stops it.

A keeper is a fork of the agent that outlives the connection. It holds the lock on the worker's name for as long as it
lives, and sleeps in one `select`. It is controlled by signals, which work even on a full disk. Later releases must be
able to manage it, so these signals are part of the record format and must not change.
"""

from __future__ import annotations

import os
import select
import signal
import time

from . import RequestError, crashes, procs, resources, result_file, unsaved
from .records import remove
from .shell_report import DESCRIPTOR, MAX_NOTES, ShellReport
from .stop_order import StopOrder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .logfile import LogFile
    from .messages import LaunchSpec
    from .records import Records

INTENTS = {
    "stop": signal.SIGUSR1,  # A person asked for it. The record is kept, in the state `stopped`.
    "retire": signal.SIGUSR2,  # The worker is surplus. The record is deleted.
    "vacate": signal.SIGTERM,  # It will be replaced, or the machine is shutting down. The state becomes `lost`.
}
GIVE_WAY = signal.SIGURG  # Exit so that a replacement can start, but only while in backoff.
SIGNALS = {*INTENTS.values(), GIVE_WAY, signal.SIGCHLD, signal.SIGINT, signal.SIGHUP}

FIRST_DELAY_S, LONGEST_DELAY_S, GOOD_RUN_S = 1.0, 300.0, 600.0
_LEFTOVER_GRACE_S = 5.0
_WRITE_RETRY_S = 1.0  # A replacement waits 2 s for the name's lock, so this must be shorter.
_UNRECORDED = "not started, because the disk is full or read-only"
_NO_BASH = "this host has no bash, so a failing line, a failing stage of a pipeline or a stray `&` goes unnoticed"


def backoff_s(failures: int, jitter: float) -> float:
    """Return the delay before a restart after this many failures in a row. `jitter` is from 0 to 1."""
    return min(LONGEST_DELAY_S, FIRST_DELAY_S * 2.0 ** min(failures - 1, 20) * (1 + jitter / 4))


class Command:
    """What a keeper executes, with every path and placeholder resolved for this host."""

    def __init__(self, argv: list[str], env: dict[str, str], workdir: str, in_bash: bool) -> None:
        self.argv = argv
        self.env = env
        self.workdir = workdir
        self.in_bash = in_bash


class TreeStopper:
    """Stops a process tree and records the result. It is used on its own to stop a worker that has no keeper."""

    def __init__(self, records: Records, record: Json) -> None:
        self.records = records
        self.record = record
        self.intent: str | None = record.get("intent")
        self.asked_to_give_way = False
        self.write_failed = False
        """The record on disk is out of date, because the disk would not take the last change."""
        self.output: int | None = None
        self.report_pipe: int | None = None
        self._signal_pipe, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in SIGNALS:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def run(self) -> None:
        self.end_tree(self.record["stop_timeout_s"])
        self.record_ending()

    def sleep(self, seconds: float | None) -> None:
        """Sleep until a signal arrives, the worker prints something, or the time is up."""
        watched = [pipe for pipe in (self._signal_pipe, self.output, self.report_pipe) if pipe is not None]
        ready = select.select(watched, [], [], None if seconds is None else max(0, seconds))[0]
        if self.output in ready:
            self.copy_output()
        if self._signal_pipe in ready:
            numbers = os.read(self._signal_pipe, 512)
            self.asked_to_give_way |= GIVE_WAY in numbers
            for intent, number in INTENTS.items():
                # Once a person has asked for a stop, no later signal changes the intent.
                if number in numbers and self.intent != "stop":
                    self.intent = intent
            self.reap()
        if self.report_pipe in ready:
            self.read_report()

    def copy_output(self) -> bool:
        return False

    def read_report(self) -> None:
        pass

    def reap(self) -> bool:
        """Collect the children that have exited, and return whether any are still alive."""
        return False

    def save(self, **changes: object) -> bool:
        """Update the record and return whether it was written. It is not written if another launch has replaced it."""
        if changes.get("state", self.record["state"]) != self.record["state"]:
            changes["since"] = time.time()
        self.record.update(changes)
        self.write_failed = False
        try:
            if not self.owns_record():
                return False
            self.records.update(self.record)
        except OSError:
            self.write_failed = True
            return False
        return True

    def save_result(self, **changes: object) -> None:
        """Write the last record. If the disk is full or read-only, keep the record until it can be written."""
        self.save(roots=[], **changes)
        if not self.write_failed:
            return
        unsaved.publish(self.record)
        writer, self.intent = self.recorded_keeper(), None
        # SIGTERM still ends the keeper, so that it does not hold up a shutdown.
        while self.write_failed and self.intent != "vacate":
            self.intent = None
            self.sleep(_WRITE_RETRY_S)
            if writer and self.recorded_keeper() not in (writer, None):
                return  # A later stop has written its own result.
            self.save()

    def recorded_keeper(self) -> list[int] | None:
        try:
            return (self.records.read(self.record["name"]) or {}).get("keeper")
        except (RequestError, OSError):
            return None

    def owns_record(self) -> bool:
        try:
            stored = self.records.read(self.record["name"])
        except RequestError:
            return False
        except OSError:
            return True  # The disk is failing. The lock on the name still keeps other launches out.
        return stored is not None and stored["launch"] == self.record["launch"]

    def live_processes(self, known: list[procs.Process]) -> list[procs.Process]:
        table = procs.ProcessTable()
        roots = [self.record["keeper"], *self.record["roots"], *table.of_launch(self.record["launch"])]
        tree = table.tree([*roots, *(process.identity for process in known)])
        return [process for process in tree.values() if process.pid != os.getpid()]

    def end_tree(self, grace_s: float) -> None:
        """Send SIGTERM once to every process, since wrappers do not forward it. After `grace_s`, send SIGKILL.

        A program's helpers get SIGTERM when it has ended, or else when half of the time has passed.
        """
        remaining = self.live_processes([])
        order, deadline, interval = StopOrder(remaining), time.monotonic() + grace_s, 0.01
        for process in remaining:
            procs.send(process.identity, signal.SIGCONT)
        while remaining:
            for process in order.take_turn(remaining, patient=time.monotonic() < deadline - grace_s / 2):
                procs.send(process.identity, signal.SIGTERM)
            if time.monotonic() >= deadline:
                for process in remaining:
                    procs.send(process.identity, signal.SIGKILL)
            check_at = time.monotonic() + interval
            while time.monotonic() < check_at:
                self.sleep(check_at - time.monotonic())
            interval = min(interval * 1.5, 0.25 if time.monotonic() < deadline + 10 else 5)
            remaining = self.live_processes(remaining)
        self.reap()

    def record_ending(self) -> None:
        self.sleep(0)
        if self.intent == "stop":
            self.save_result(state="stopped", intent=self.intent)
        elif self.intent != "retire":
            self.save(state="lost", intent=self.intent, roots=[])  # Without a keeper it is lost, written or not.
        elif self.owns_record():
            remove(self.records.path(self.record["name"]))  # On a read-only disk it stays, as that of a lost worker.


class Keeper(TreeStopper):
    """Runs a worker's command, and restarts it according to its policy until told to stop."""

    def __init__(self, records: Records, record: Json, spec: LaunchSpec, command: Command, log: LogFile) -> None:
        super().__init__(records, record)
        self.spec = spec
        self.command = command
        self.log = log
        self.child: int | None = None
        self.exit_code: int | None = None
        self.last_output_at = 0.0
        self.interrupted = False
        self.unrecorded = False
        """A worker's last run did not begin, because the disk would not take its pid."""
        self.cause = ""
        """Why the last run failed, if it did."""
        self.report = ShellReport([], [])

    def run(self) -> None:
        self.wait_between_runs(self.record["turn"] - time.time())
        failures = 0
        while self.intent is None:
            began, before = time.monotonic(), dict(self.record)
            succeeded = self.run_once()
            self.sleep(0)
            if self.unrecorded:
                # That is no crash: it must not use up a restart, or get the worker's revision rejected.
                self.record, self.unrecorded = before, False
                self.wait_between_runs(_WRITE_RETRY_S)
                continue
            # A task that ended by itself just before it was told to stop keeps its real result.
            ended_first = "owner" in self.record and self.intent == "stop" and not self.interrupted
            if (self.intent is not None and not ended_first) or not self.owns_record():
                break
            failures = 1 if time.monotonic() - began >= GOOD_RUN_S else failures + 1
            self.record["failures"] = 0 if succeeded else failures
            if not succeeded and "crashes" in self.record:
                crashes.note(self.record, self.cause)
            policy, limit = self.spec["restart"], self.spec["max_restarts"]
            if policy == "never" or (succeeded and policy != "always") or (limit is not None and failures > limit):
                self.save_result(state="finished" if succeeded else "failed")
                return
            delay_s = backoff_s(failures, os.urandom(1)[0] / 255)
            self.log.note(f"restarting in {delay_s:.0f} s")
            self.asked_to_give_way = False
            self.save(state="backoff", roots=[])
            self.wait_between_runs(delay_s)
            self.record["restarts"] += self.intent is None
        self.record_ending()

    def wait_between_runs(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        self.sleep(0)
        # A command cannot start unrecorded, and a try would use up a restart, so this also waits for the disk.
        while self.intent is None and (time.monotonic() < until or self.write_failed):
            self.sleep(_WRITE_RETRY_S if self.write_failed else until - time.monotonic())
            if self.write_failed:
                self.save()
            if self.asked_to_give_way and self.record["state"] == "backoff":
                self.intent = self.intent or "vacate"

    def run_once(self) -> bool:
        """Run the command until it and all of its descendants have ended, and return whether it succeeded."""
        self.record.update(notes=[], failure=None)
        oom_kills = resources.oom_kills()
        try:
            self.spawn()
        except OSError as error:
            self.log.note(f"cannot start: {error.strerror}")
            self.record["exit_code"], self.cause = 126, "cannot start"
            return False
        cut_short = self.watch()
        grace_s, self.interrupted = self.record["stop_timeout_s"], self.child is not None
        self.finish_report()
        # At shutdown the keeper's SIGTERM may arrive just after the command's. Wait, so that it is not seen as a crash.
        self.sleep(0.2 if self.exit_code == 128 + signal.SIGTERM and not self.interrupted else 0)
        if self.child is not None:
            self.log.note(f"{cut_short}: stopping" if cut_short else "stopping")
            self.save(state="stopping", intent=self.intent)
            self.end_tree(grace_s)
        elif self.reap():
            if self.exit_code == 0:
                self.record["failure"] = self.report.abandoned_work({left.pid for left in self.live_processes([])})
            self.save(state="stopping", exit_code=self.exit_code)
            self.end_tree(min(grace_s, _LEFTOVER_GRACE_S))
            if self.exit_code == 0:
                self.record["left_processes"] = True
                self.log.note("ended the processes that it left behind; the work itself must stay in the foreground")
            if self.record["failure"]:
                self.log.note(self.record["failure"])
        # Copy the remaining output. The loop is bounded because a process outside the tree may hold the pipe.
        for _ in range(64):
            if not self.copy_output():
                break
        self.close_output()
        path = f"; PATH was {self.command.env.get('PATH')}" if self.exit_code == 127 else ""
        self.log.note(_UNRECORDED if self.unrecorded else f"exited with status {self.exit_code}{path}")
        self.record["exit_code"] = self.exit_code
        if "owner" in self.record:
            self.keep_result()
        self.cause = cut_short or crashes.cause_of(self.exit_code, resources.oom_kills() > oom_kills)
        return self.exit_code == 0 and not cut_short and not self.record["failure"]

    def keep_result(self) -> None:
        """Put a task's result in its record, with where its part of the log ends. Its `metrics` are read later."""
        log, record = self.log, self.record
        shared = bool(self.spec["log"]) and log.size - record["log_start"] > log.written
        record["log_end"] = {"inode": log.inode, "size": log.size, "written": log.written, "shared": shared}
        record.update(result_file.take(self.records.result_path(record["name"]), list(self.spec["secrets"].values())))

    def watch(self) -> str | None:
        """Sleep until the command ends or must be stopped.

        If it hit a time limit, return a description of that limit.
        """
        began, stall_s, timeout_s = time.monotonic(), self.spec["stall_after_s"], self.spec["timeout_s"]
        while self.child is not None and self.intent is None:
            limits = [(self.last_output_at + stall_s, "stalled", f"no output for {stall_s:g} s")] if stall_s else []
            limits += [(began + timeout_s, "timed_out", f"not finished after {timeout_s:g} s")] if timeout_s else []
            due, mark, why = min(limits, default=(None, "", ""))
            if due is not None and due <= time.monotonic():
                self.record[mark] = True
                return why
            self.sleep(due and due - time.monotonic())
        return None

    def spawn(self) -> None:
        """Fork the command, but let it start only once its pid is recorded on disk."""
        (output, sink), (gate, opener) = os.pipe(), os.pipe()
        checks, theirs = self.spec["checks"], [sink, gate, opener]
        reporter = None

        def run() -> None:
            os.close(opener)
            if reporter is not None:
                os.dup2(reporter, DESCRIPTOR)
            become_command(self.command.argv, self.command.env, self.command.workdir, sink, gate)

        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            if checks and self.command.in_bash:
                self.report = ShellReport(checks["lines"], list(self.spec["secrets"].values()))
                self.close_report()
                self.report_pipe, reporter = os.pipe()
                theirs.append(reporter)
                os.set_blocking(self.report_pipe, False)
            child = procs.fork(run)
            self.child, self.output, self.last_output_at = child, output, time.monotonic()
            os.set_blocking(output, False)
            process = procs.find(child)
            run_log = [self.log.inode, self.log.size]
            if process and self.save(state="running", roots=[process.identity], ran_at=time.time(), run_log=run_log):
                self.log.note(f"started, pid {child}")
                if checks:
                    self.add_notes(checks["notes"] if self.command.in_bash else [_NO_BASH])
                os.write(opener, b"1")
            elif self.write_failed and "owner" in self.record:
                # The task has neither begun nor failed. It ends as lost, so that its controller starts it again.
                self.intent = self.intent or "vacate"
                del self.record["ran_at"]
            else:
                self.unrecorded = self.write_failed
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
            for descriptor in theirs if self.output == output else [*theirs, output]:
                os.close(descriptor)

    def copy_output(self) -> bool:
        if self.output is None:
            return False
        try:
            chunk = os.read(self.output, 1 << 16)
        except BlockingIOError:
            return False
        if chunk:
            self.last_output_at = time.monotonic()
            self.log.write(chunk)
        else:
            self.close_output()
        return bool(chunk)

    def read_report(self) -> None:
        if self.report_pipe is None:
            return
        try:
            chunk = os.read(self.report_pipe, 1 << 16)
        except BlockingIOError:
            return
        if not chunk:
            self.close_report()
        self.add_notes(self.report.feed(chunk))

    def finish_report(self) -> None:
        """Read the rest of the report. Lines that fail from now on do so because they are being stopped."""
        if self.child is None:
            self.read_report()
        self.close_report()

    def close_report(self) -> None:
        if self.report_pipe is not None:
            os.close(self.report_pipe)
            self.report_pipe = None

    def add_notes(self, notes: list[str]) -> None:
        """Write every note to the log, after the output that led to it. The record keeps the latest few."""
        kept = self.record["notes"]
        for note in notes:
            self.copy_output()
            self.log.note(note)
            if note not in kept:
                kept = [*kept[1 - MAX_NOTES :], note]
        if kept != self.record["notes"]:
            self.save(notes=kept)

    def close_output(self) -> None:
        if self.output is not None:
            os.close(self.output)
            self.output = None

    def reap(self) -> bool:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid == self.child:
                self.child = None
                self.exit_code = exit_code_of(status)


def exit_code_of(status: int) -> int:
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def become_command(argv: list[str], env: dict[str, str], workdir: str, sink: int, gate: int | None = None) -> None:
    """Replace this forked process with the command. If `gate` is given, first wait for a byte from that pipe."""
    try:
        os.setsid()
        os.dup2(sink, 1)
        os.dup2(sink, 2)
        # Reset the signals, because one that is ignored here would stay ignored in the command.
        for number in {*SIGNALS, signal.SIGPIPE, signal.SIGXFSZ, signal.SIGQUIT}:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if gate is None or os.read(gate, 1):
            os.chdir(workdir)
            os.execve(argv[0], argv, env)
    except OSError as error:
        os.write(2, os.fsencode(f"{error.filename}: {error.strerror}\n"))
    finally:
        os._exit(126)
