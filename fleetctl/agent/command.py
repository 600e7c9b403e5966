"""Run one command to completion for `exec`. Unlike a worker, it is killed when the connection closes."""

from __future__ import annotations

import os
import signal
import time

from . import procs
from .environment import expanded, find_bash, host_path, inherited, shell_command
from .keeper import become_command, exit_code_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .link import Link
    from .messages import CommandResult, CommandSpec

MAX_OUTPUT_BYTES = 1 << 20


def run(link: Link, spec: CommandSpec, timeout_s: float) -> CommandResult:
    env = inherited(spec["container_env"])
    env.update(expanded(spec["env"], env))
    output, sink = os.pipe()

    def become() -> None:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        become_command(shell_command(spec, find_bash(env)), env, host_path(spec["workdir"]), sink)

    child = procs.fork(become)
    os.close(sink)
    os.set_blocking(output, False)
    kept, dropped, status, watched = b"", 0, None, [output]
    deadline = time.monotonic() + timeout_s
    try:
        # Wait for the command to exit, not for the pipe to close: a background process may keep the pipe open.
        while time.monotonic() < deadline:
            ready = link.pause(0.01 if status is None else 0, *watched)
            if ready:
                chunk = os.read(output, 1 << 16)
                watched = watched if chunk else []
                dropped += max(0, len(kept) + len(chunk) - MAX_OUTPUT_BYTES)
                kept = (kept + chunk)[-MAX_OUTPUT_BYTES:]
            elif status is not None:
                break
            if status is None:
                pid, raw = os.waitpid(child, os.WNOHANG)
                if pid:
                    status, deadline = exit_code_of(raw), time.monotonic() + 1
    finally:
        os.close(output)
        if status is None:
            try:
                os.killpg(child, signal.SIGKILL)  # The child is not reaped, so its pid cannot be reused.
            except OSError:
                os.kill(child, signal.SIGKILL)
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in kept.decode(errors="replace").split("\n")]
    return {"exit_code": status, "lines": lines if lines[-1] else lines[:-1], "dropped_bytes": dropped}
