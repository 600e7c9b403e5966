"""The keeper of a command that runs on the controller. It outlives the controller, and notes how the command ended.

A host's keeper needs Linux, and the controller may be a Mac. This one holds a lock for life, and writes a status
before the command may begin. So with the lock free and no status, the command has never run.
"""

import contextlib
import fcntl
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import msgspec
from msgspec import Struct

from fleetctl import files
from fleetctl.agent import result_file
from fleetctl.agent.logfile import LogFile
from fleetctl.agent.shell_report import DESCRIPTOR, MAX_NOTES, ShellReport
from fleetctl.agent.tail import run_output_tail
from fleetctl.errors import FleetError

FORMAT = 1
_POLL_S = 0.1


class Order(Struct, frozen=True, kw_only=True):
    argv: list[str]
    folder: bytes
    env: dict[str, str]
    secrets: dict[str, str]
    checked_lines: list[list[str]]
    log: bytes
    timeout_s: float | None
    stop_timeout_s: float


class Status(Struct, kw_only=True):
    version: int = FORMAT
    began_at: float | None
    """None if the status is damaged."""
    ran_s: float | None = None
    """None until it has ended."""
    exit_code: int | None = None
    cut_short: str | None = None
    """`stopped`, `timed_out`, or `terminated` if the keeper was sent SIGTERM."""
    failure: str | None = None
    """Why it could not be started."""
    notes: list[str] = []
    log: list[str] = []
    result: dict[str, str] = {}
    """As `result_file.take` returns it."""


def folder() -> Path:
    return files.state_folder() / "then"


class LocalCommand:
    """One start of a command, known by a key that is never used again."""

    def __init__(self, key: str) -> None:
        self._key = key

    def path(self, kind: str) -> Path:
        return folder() / f"{self._key}.{kind}"

    def look(self) -> tuple[bool, Status | None]:
        """Whether its keeper lives, and its status. They are read in this order, so a dead keeper's status is final."""
        lives = False
        try:
            with self.path("lock").open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            lives = True
        except FileNotFoundError:
            pass
        try:
            return lives, files.read_json(self.path("json"), Status, FORMAT)
        except FleetError as error:
            if error.code == "newer_format":
                raise
            return lives, Status(began_at=None)

    def start(self, order: Order) -> None:
        """Returns once the keeper has read the order, which holds secrets and so goes through a pipe."""
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with self.path("lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self.path("json").exists():
                subprocess.run(
                    [sys.executable, "-P", "-m", __name__, self._key],
                    input=msgspec.json.encode(order),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    pass_fds=[lock.fileno()],
                    start_new_session=True,
                    check=False,
                )

    def stop(self) -> None:
        """Its keeper watches for this file. A link needs no room on a full disk."""
        with contextlib.suppress(OSError):
            self.path("stop").symlink_to("stop")

    def forget(self) -> None:
        for kind in ("json", "stop", "result", "lock"):
            with contextlib.suppress(OSError):
                self.path(kind).unlink()


class _Keeper:
    def __init__(self, command: LocalCommand, order: Order) -> None:
        self._command = command
        self._order = order
        self._secrets = list(order.secrets.values())
        self._status = Status(began_at=time.time())
        self._terminated = False

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
        status, began = self._status, time.monotonic()
        files.write_json(self._command.path("json"), status)
        try:
            log = LogFile(os.fsdecode(self._order.log), rotate=True, secrets=self._secrets)
            start = log.size
            self._keep(log)
            log.note(f"exited with status {status.exit_code}")
            status.log = run_output_tail(log.path, start)
        except OSError as error:
            status.failure = f"it could not be started: {os.fsdecode(error.filename or '')}: {error.strerror}"
        status.result = result_file.take(str(self._command.path("result")), self._secrets)
        status.ran_s = time.monotonic() - began
        while True:
            with contextlib.suppress(FleetError):
                return files.write_json(self._command.path("json"), status)
            time.sleep(2)  # The disk may be full only for now.

    def _keep(self, log: LogFile) -> None:
        order, status = self._order, self._status
        (output, sink), (checks, reporter) = os.pipe(), os.pipe()
        os.dup2(reporter, DESCRIPTOR)
        child = subprocess.Popen(
            order.argv,
            stdin=subprocess.DEVNULL,
            stdout=sink,
            stderr=sink,
            cwd=order.folder,
            env={**os.environ, **order.env, **order.secrets, result_file.VARIABLE: str(self._command.path("result"))},
            pass_fds=[DESCRIPTOR],
            start_new_session=True,
        )
        log.note(f"started, pid {child.pid}")
        report = ShellReport(order.checked_lines, self._secrets)

        def copy(wait_s: float) -> bool:
            # This process holds the writing ends too, so a pipe is ready only when it has something to read.
            ready = select.select([output, checks], [], [], wait_s)[0]
            if output in ready:
                log.write(os.read(output, 1 << 16))
            for note in report.feed(os.read(checks, 1 << 16)) if checks in ready else ():
                log.note(note)
                status.notes = [*status.notes, note][:MAX_NOTES]
            return bool(ready)

        began = time.monotonic()
        while child.poll() is None and not status.cut_short:
            copy(_POLL_S)
            status.cut_short = self._reason_to_stop(time.monotonic() - began) if child.poll() is None else None
        if status.cut_short:
            log.note("stopping")
            deadline, alive = time.monotonic() + order.stop_timeout_s, _signal_group(child, signal.SIGTERM)
            while alive and time.monotonic() < deadline:
                copy(_POLL_S)
                alive = _signal_group(child, 0)
            if alive:
                _signal_group(child, signal.SIGKILL)
        code = child.wait()
        status.exit_code = code if code >= 0 else 128 - code
        # The loop is bounded, because a process that the command has left behind may go on writing.
        for _ in range(64):
            if not copy(0):
                break

    def _reason_to_stop(self, ran_s: float) -> str | None:
        if self._command.path("stop").is_symlink():
            return "stopped"
        if self._order.timeout_s and ran_s >= self._order.timeout_s:
            return "timed_out"
        return "terminated" if self._terminated else None


def _signal_group(child: subprocess.Popen[bytes], number: int) -> bool:
    """Says whether the child's process group still exists."""
    child.poll()
    try:
        os.killpg(child.pid, number)
    except OSError:
        return False
    return True


if __name__ == "__main__":
    keeper = _Keeper(LocalCommand(sys.argv[1]), msgspec.json.decode(sys.stdin.buffer.read(), type=Order))
    # The parent leaves at once, so the keeper is no child that the controller would have to wait for.
    if not os.fork():
        keeper.run()
