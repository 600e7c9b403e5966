"""Match the driver's process list with this host's processes: which GPUs ours really use, and who else holds one."""

from __future__ import annotations

from . import procs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json

MOST_HOLDERS = 20


def pids_are_local(gpus: list[Json]) -> bool:
    """Whether the driver's pids are this host's. In a container they may be the machine's, and match by chance."""
    listed = {pid for gpu in gpus for pid, _ in gpu.get("pids") or ()}
    return bool(listed) and (not procs.in_container() or all(pid and procs.find(pid) for pid in listed))


def seen_on(pids: set[int], gpus: list[Json]) -> list[int]:
    """The indices of the GPUs on which the driver lists any of these processes."""
    return [gpu["index"] for gpu in gpus if any(pid in pids for pid, _ in gpu.get("pids") or ())]


def other_holders(gpu: Json, ours: set[int], local: bool) -> list[Json] | None:
    """The memory of the processes that are not in `ours`, by user and program, largest first. None if unknown."""
    if gpu.get("pids") is None or (gpu["pids"] and not local):
        return None
    sizes: dict[tuple[str | None, str | None], list[int | None]] = {}
    for pid, mib in gpu["pids"]:
        if pid not in ours:
            sizes.setdefault(_user_and_program(pid), []).append(mib)
    holders: list[Json] = [
        {"user": user, "program": program, "used_mib": None if None in mibs else sum(filter(None, mibs))}
        for (user, program), mibs in sizes.items()
    ]
    return sorted(holders, key=lambda holder: -(holder["used_mib"] or 0))[:MOST_HOLDERS]


def _user_and_program(pid: int) -> tuple[str | None, str | None]:
    """The command line is never read, because arguments may hold secrets."""
    import pwd

    rows = (line.split() for line in procs.read(f"/proc/{pid}/status").split(b"\n"))
    # Only the first word of the name is kept. A program that sets its own title may have put arguments after it.
    status = {row[0]: row[1].decode(errors="replace") for row in rows if len(row) > 1}
    user = status.get(b"Uid:")
    try:
        user = user and pwd.getpwuid(int(user)).pw_name
    except KeyError:
        user = f"uid {user}"
    return user, status.get(b"Name:")
