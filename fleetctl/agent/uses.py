"""Decide from readings what a host is being used for. Each use is a short phrase. This reads nothing itself.

A rental may be destroyed when there is no use, so whatever is in doubt is one.
"""

from __future__ import annotations

from . import activity

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Dict, Optional, Tuple

    from . import Json
    from .process_readings import Reading

    Totals = Dict[str, Tuple[float, Optional[int], bool]]

GPU_MIB, GPU_PERCENT = 1024, 5
CPU_SHARE, LEAST_CPU_S = 0.05, 0.1
BYTES_PER_S, LEAST_BYTES = 100 << 10, 256 << 10
LONGEST_GAP_S = 600

_PRESENT = {"starting": "is starting", "running": "is running", "stopping": "is stopping", "backoff": "is in backoff"}
_ACTIVITIES = {
    activity.EXEC: "an `exec` is running",
    activity.PUSH: "files are being copied to the host",
    activity.PULL: "files are being copied from the host",
    activity.SETUP: "a setup is under way",
    "fleetctl-keeper": "a keeper of fleetctl's is running",
    "fleetctl-result": "a keeper is waiting to save a result",
}
_LOGIN_SERVERS = ("sshd", "dropbear", "login", "mosh-server", "tailscaled")
_MULTIPLEXERS = ("tmux", "screen", "SCREEN")


def of_occupant(kind: str, observed: Json, has_result: bool = False) -> list[str]:
    """`kind` is worker, task or setup."""
    who = f"the {'adopted ' if observed.get('adoption') else ''}{kind} {observed['name']}"
    if observed["state"] in _PRESENT:
        return [f"{who} {_PRESENT[observed['state']]}"]
    if observed.get("leftovers"):
        return [f"{who} has left processes behind"]
    return [f"the result of {who} has not been read"] if has_result else []


def of_gpu(gpu: Json) -> list[str]:
    name, used_mib, percent = f"GPU {gpu['index']}", gpu.get("used_mib"), gpu.get("util")
    if gpu.get("fault") or gpu.get("denied") or used_mib is None:
        return [f"{name} cannot be read"]
    # An integrated GPU reports the memory of the whole host.
    if used_mib >= GPU_MIB and not gpu.get("shared"):
        return [f"{name} holds {used_mib / 1024:.1f} GiB"]
    if percent is not None and percent >= GPU_PERCENT:
        return [f"{name} is {percent} % busy"]
    if (percent is None or gpu.get("shared")) and gpu.get("processes") != 0:
        return [f"{name} has a process on it" if gpu.get("processes") else f"{name} cannot be read"]
    return []


def of_fleetctl(processes: list[Reading]) -> list[str]:
    """Other agents' work, and keepers that have no record in this account."""
    return [f"{_ACTIVITIES[process.name]} (pid {process.pid})" for process in processes if process.name in _ACTIVITIES]


def _terminal_name(device: int) -> str:
    major, minor = device >> 8 & 0xFFF, device & 0xFF | device >> 12 & 0xFFF00
    return f"pts/{(major - 136) * 256 + minor}" if 136 <= major <= 143 else "a terminal"


def of_terminals(processes: dict[int, Reading]) -> list[str]:
    """Logins, and commands in tmux or screen. Someone who is attached to those has a login as well.

    A container's own terminal, a login prompt and a service that was given a terminal are none of these.
    """
    entry = processes[1].terminal if 1 in processes else 0
    found = []
    for process in processes.values():
        if process.terminal in (0, entry):
            continue
        leader, where = processes.get(process.session), _terminal_name(process.terminal)
        opener = processes[leader.parent].name if leader and leader.parent in processes else None
        if opener and opener.startswith(_MULTIPLEXERS):
            if not process.is_prompt:
                found.append(f"the process {process.name} (pid {process.pid}) is running in a terminal at {where}")
        elif opener is None or opener.startswith(_LOGIN_SERVERS) or process.is_prompt:
            found.append(f"someone is logged in at {where}")
    return list(dict.fromkeys(found))


def totals_of(processes: list[Reading]) -> Totals:
    return {process.key: (process.cpu_s, process.moved_bytes, process.waits_for_disk) for process in processes}


def of_work(processes: list[Reading], before: Totals, span_s: float) -> list[str]:
    """The processes that have done real work since `before`, which was read `span_s` ago."""
    found = []
    for process in processes:
        if process.is_ours:
            continue
        cpu_s, moved_bytes, waited = before.get(process.key, (0.0, 0, False))
        over_s = span_s if process.key in before else process.age_s
        who = f"the process {process.name} (pid {process.pid})"
        if process.moved_bytes is None or moved_bytes is None:
            is_moving = waited and process.waits_for_disk
        else:
            is_moving = process.moved_bytes - moved_bytes >= max(LEAST_BYTES, BYTES_PER_S * over_s)
        if is_moving:
            found.append(f"{who} is moving data")
        elif process.cpu_s - cpu_s >= max(LEAST_CPU_S, CPU_SHARE * over_s):
            found.append(f"{who} is using the CPU")
    return found


def idle_since(previous: Json | None, now_s: float, quiet: str | None, in_use: bool) -> float | None:
    """When the unbroken run of unused looks began. `previous` is the last counted look since the host started.

    `quiet` names the present stretch of time without a start, stop or copy of ours.
    """
    if in_use:
        return None
    if previous is None or previous["idle_since"] is None or quiet is None or previous["quiet"] != quiet:
        return now_s
    return float(previous["idle_since"]) if 0 <= now_s - previous["at"] <= LONGEST_GAP_S else now_s
