"""Look for processes that a pool's launcher may have started, when the launcher does not show which file it runs.

Such a process is never adopted, since it could then be stopped on a guess. Only its pid and its name in the kernel are
reported. The suggested pattern comes from the launcher, and never from a command line.
"""

from __future__ import annotations

import os
import re

from . import procs
from .adopt import folder_of, is_worker_name, split_options
from .environment import host_path
from .programs import ANY, WORKER, program

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .adopt import Way
    from .messages import PoolDescription, Problem, View


def examine(
    ways: list[Way], candidates: list[tuple[procs.Process, list[str]]], gpus: list[Json], view: View
) -> tuple[dict[str, Problem], list[str]]:
    """Return the pools that must hold because a process is likely their worker, and notes on less likely ones."""
    on_gpu = {pid for gpu in gpus for pid, _ in gpu.get("pids") or ()}
    holds: dict[str, Problem] = {}
    notes: dict[str, str] = {}
    for way in ways:
        pool = next(pool for pool in view["pools"] if pool["name"] == way.pool["name"])
        name, target = pool["name"], os.path.basename(way.handover.target if way.handover else ANY)
        likely, possible = [], []
        for process, argv in candidates:
            runs = program(argv)
            if ANY in target:
                alike = runs is not None and _has_arguments_of(pool, runs[2], view["host"])
            else:
                named = target in (os.path.basename(argv[0]), runs and os.path.basename(runs[1]))
                alike = named and way.has_literals(argv[1:])
            if not (alike or process.pid in on_gpu) or procs.pid_namespace(process.pid) != procs.pid_namespace():
                continue
            folder = os.path.realpath(host_path(pool["folder"], host_path(pool["workdir"])))
            # Every project lies under the home, so being there says nothing.
            below = folder != os.path.realpath(host_path("~")) and folder_of(process).startswith(folder + "/")
            near = below or folder_of(process) == folder or process.environ().get("PWD") == folder
            if alike and (near or _has_arguments_of(pool, argv[1:], view["host"])):
                likely.append(process)
            elif alike or near:
                possible.append(process)
        pattern = "a pattern for its command line" if ANY in target else f"a pattern such as '{re.escape(target)}'"
        if likely:
            holds[name] = {
                "code": "unexplained",
                "message": f"the launcher of the pool {name} may have started {_listed(likely)}, which is not counted",
                "fix": f"to count it, set `adopt:` to {pattern}; if it is other work, set `adopt: false`",
            }
        elif possible:
            note = f"The pool {name} does not count {_listed(possible)}. If that is its worker, set `adopt:` to"
            notes[name] = f"{note} {pattern}."[:300]
    return holds, [note for name, note in notes.items() if name not in holds][:10]


def run_without_launcher(way: Way, names: set[str], candidates: list[tuple[procs.Process, list[str]]]) -> list[str]:
    """Return a note on the processes that run, in the pool's folder, one of the files that its launcher names."""
    pool = way.pool
    folders = (os.path.realpath(host_path(pool["folder"], host_path(pool["workdir"]))), os.path.dirname(way.script))
    found = [
        process
        for process, argv in candidates
        if (runs := program(argv))
        and os.path.basename(runs[1]) in names
        and folder_of(process) in folders
        and procs.pid_namespace(process.pid) == procs.pid_namespace()
    ]
    if not found:
        return []
    note = f"The pool {pool['name']} does not count {_listed(found)}, which runs a file that its launcher names."
    return [f"{note} If that is its worker, set `adopt:` to a pattern for its command line."[:300]]


def _has_arguments_of(pool: PoolDescription, arguments: list[str], host: str) -> bool:
    """Whether a process was given a worker's name, or ends with the arguments that carry one in the pool's command."""
    wanted, given = split_options(pool["arguments"]), split_options(arguments)
    if not any(WORKER in word for word in wanted):
        return False
    fixed = [(place - len(wanted), word) for place, word in enumerate(wanted) if WORKER not in word and ANY not in word]
    same = bool(fixed) and len(given) >= len(wanted) and all(given[place] == word for place, word in fixed)
    return same or any(is_worker_name(word, host) for word in given)


def _listed(processes: list[procs.Process]) -> str:
    pids = {process.pid for process in processes}
    tops = [process for process in processes if process.parent not in pids]
    names = [f"pid {process.pid} ({process.name.decode(errors='replace')})" for process in tops[:4]]
    return ", ".join(names) + (f" and {len(tops) - 4} more" if tops[4:] else "")
