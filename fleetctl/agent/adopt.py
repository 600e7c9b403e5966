"""Find workers that were started without fleetctl. Their command lines are read here and never leave the host.

The controller describes each pool by a `script` or `module` with its `arguments`, or by a `pattern`. In the arguments
and in `name_env`, WORKER marks where the worker's name goes, and ANY marks any other placeholder.
"""

from __future__ import annotations

import os
import re

from . import launchers, marks, procs
from .environment import host_path
from .patterns import Pattern, PatternError
from .programs import ANY, WORKER, program

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .link import Link
    from .messages import PoolDescription, Problem, View


class AdoptedWorker:
    """A worker that fleetctl did not start: its top-level processes, and the pools that match it best."""

    def __init__(self, link: Link, process: procs.Process, pools: list[PoolDescription], arguments: list[str]) -> None:
        self.process = process
        self.roots = [process.identity]
        self.environ = process.environ()
        scores = [_match_score(pool["arguments"], arguments) for pool in pools]
        best = max(scores)
        self.pools = list({pool["name"]: pool for place, pool in enumerate(pools) if scores[place] == best}.values())
        self.name = _name(link, self.pools[0], arguments, self.environ)


def find_unrecorded(
    link: Link, table: procs.ProcessTable, taken: set[int], launches: set[str], view: View
) -> list[AdoptedWorker]:
    """Find the workers that fleetctl started and whose records are gone. They count whatever `adopt` says."""
    found = []
    for members in marks.unrecorded(table, taken.union(table.lineage(os.getpid())), launches):
        environ = members[0].environ()
        arguments: list[str] = []
        pools = [pool for pool in view["pools"] if pool["name"] == environ.get(procs.POOL_MARK)]
        if procs.POOL_MARK not in environ and is_worker_name(environ.get("FLEETCTL_WORKER", ""), view["host"]):
            pools, arguments = _pools_by_command(members, view["pools"])
        if pools and procs.alive(members[0].identity):
            found.append(AdoptedWorker(link, members[0], pools, arguments))
            found[-1].roots = [member.identity for member in members]
    return found


def _pools_by_command(
    members: list[procs.Process], pools: list[PoolDescription]
) -> tuple[list[PoolDescription], list[str]]:
    """Work out the pool and arguments of a worker of release 0.1.0, which did not mark a worker with its pool."""
    ways = [way for pool in pools for way in _ways_to_run(pool)]
    for process in members:
        runs = program(process.argv())
        fitting = [way.pool for way in ways if runs and way.fits(process, runs)]
        if runs and fitting:
            return fitting, runs[2]
    argv = members[0].argv()
    plain = [pool for pool in pools if not (pool["script"] or pool["module"] or pool["pattern"])]
    return [pool for pool in plain if host_path(pool["workdir"]) == members[0].environ().get("PWD")], argv[1:]


def is_worker_name(word: str, host: str) -> bool:
    return re.fullmatch(re.escape(host) + "-?[a-z]{1,3}", word) is not None


class Way:
    """A way in which a pool's worker shows in `ps`: as the pool's command, or as what its launcher hands over to."""

    def __init__(self, pool: PoolDescription, script: str, handover: launchers.Handover | None = None) -> None:
        self.pool = pool
        self.script = script
        self.handover = handover

    def has_literals(self, arguments: list[str]) -> bool:
        return not self.handover or set(split_options(self.handover.literals)) <= set(split_options(arguments))

    def fits(self, process: procs.Process, runs: tuple[str, str, list[str]]) -> bool:
        kind, target, arguments = runs
        if not self.script or not self.has_literals(arguments):
            return False
        if kind == "module" and target == self.pool["module"]:
            return True
        # `python -m worker` and `python worker.py` are the same program.
        target = target.replace(".", "/") + ".py" if kind == "module" else target
        if os.path.isabs(target):
            # Most processes end here, and only a link can be the script under another name.
            named = os.path.basename(target) == os.path.basename(self.script) or procs.readlink(target)
            return bool(named) and os.path.realpath(target) == self.script
        path = os.path.realpath(os.path.join(folder_of(process), target))
        if path == self.script or os.path.exists(path):
            return path == self.script
        # The program has changed its directory since it started. PWD still holds the original one.
        return os.path.realpath(os.path.join(process.environ().get("PWD", "/"), target)) == self.script


def folder_of(process: procs.Process) -> str:
    return (procs.readlink(f"/proc/{process.pid}/cwd") or "/").replace(" (deleted)", "")


def _ways_to_run(pool: PoolDescription) -> list[Way]:
    """A way's `script` is empty if the launcher does not show which file it runs."""
    if not (pool["script"] or pool["module"]):
        return []
    folder = host_path(pool["folder"], host_path(pool["workdir"]))
    script = host_path(pool["script"] or _file_of(pool["module"] or ""), folder)
    ways = [Way(pool, os.path.realpath(script))]
    for handover in launchers.handovers(ways[0].script, folder, pool["arguments"]):
        module = handover.target if handover.kind == "module" else None
        path = os.path.join(handover.folder, _file_of(module)) if module else handover.target
        named = {name: value for name, value in handover.variables.items() if WORKER in value}
        becomes = pool.copy()
        becomes.update({"module": module, "arguments": handover.arguments, "name_env": {**named, **pool["name_env"]}})
        known = handover.kind != "program" and ANY not in (module or path)
        ways.append(Way(becomes, os.path.realpath(path) if known else "", handover))
        # The launcher may have been misread, as when its `cd` depends on a condition.
        if known and not module and not os.path.exists(path):
            ways.append(Way(becomes, "", handover))
    return ways


def _file_of(module: str) -> str:
    return module.replace(".", "/") + ".py"


def ways_of(pools: list[PoolDescription]) -> list[Way]:
    return [way for pool in pools if pool["by_program"] for way in _ways_to_run(pool)]


def others(table: procs.ProcessTable, taken: set[int]) -> list[tuple[procs.Process, list[str]]]:
    """Return this user's processes that are not in `taken` and are not fleetctl's own, with their command lines."""
    skipped = taken.union(table.lineage(os.getpid()))
    found = [
        (process, process.argv())
        for process in table.processes.values()
        if process.pid not in skipped and not process.name.startswith(b"fleetctl-") and process.is_mine()
    ]
    # A wide `adopt` pattern would match another command's agent, or one that rests on a kept connection.
    return [(process, argv) for process, argv in found if not procs.is_agent(argv)]


def find(
    link: Link,
    table: procs.ProcessTable,
    taken: set[int],
    pools: list[PoolDescription],
    ways: list[Way],
    uncounted: dict[str, Problem],
) -> list[AdoptedWorker]:
    """Find the workers of these pools among the processes that are not in `taken`, oldest first.

    A pool whose pattern gives no answer is added to `uncounted`.
    """
    pools = [pool for pool in pools if pool["pattern"]]
    if not pools and not ways:
        return []
    candidates, namespace, matches = others(table, taken), procs.pid_namespace(), {}
    lines = _matching_lines(link, pools, [argv for _, argv in candidates], uncounted)
    for process, argv in candidates:
        runs = program(argv)
        fitting = [pool for pool in pools if (pool["name"], " ".join(argv)) in lines]
        fitting += [way.pool for way in ways if runs and way.fits(process, runs)]
        # A process in a container that runs on this host belongs to that container, not to the host.
        if fitting and procs.pid_namespace(process.pid) in (namespace, None):
            matches[process.pid] = (process, fitting, runs[2] if runs else argv[1:])

    launches: dict[object, AdoptedWorker] = {}
    for process, fitting, arguments in sorted(matches.values(), key=lambda match: (match[0].ticks, match[0].pid)):
        if any(pid in matches for pid in table.lineage(process.parent)) or not procs.alive(process.identity):
            continue
        # Forks that have outlived their parent are the remains of one worker, so they are counted together.
        key = (process.session, *arguments) if process.forked else process.pid
        if key in launches:
            launches[key].roots.append(process.identity)
        else:
            launches[key] = AdoptedWorker(link, process, fitting, arguments)
    return list(launches.values())


def _matching_lines(
    link: Link, pools: list[PoolDescription], argvs: list[list[str]], uncounted: dict[str, Problem]
) -> set[tuple[str, str]]:
    """Return the pairs of a pool's name and a command line that its `adopt` pattern matches."""
    # Skip `sh -c` wrappers. Their text matches the pattern, but their children may be several workers or none.
    shells = ("bash", "sh", "dash", "zsh")
    lines = [" ".join(argv) for argv in argvs if os.path.basename(argv[0]) not in shells or program(argv)]
    found: set[tuple[str, str]] = set()
    for pool in pools:
        name, pattern = pool["name"], pool["pattern"]
        try:
            found.update((name, line) for line in (Pattern(link, "adopt", pattern).select(lines) if pattern else ()))
        except PatternError as error:
            uncounted[name] = {**error.problem, "message": f"{error}, so the pool {name} cannot be counted"}
    return found


def split_options(arguments: list[str]) -> list[str]:
    """Split `--id=7` into two words, so that it compares equal to `--id 7`."""
    return [part for word in arguments for part in (word.split("=", 1) if word.startswith("-") else [word])]


def _match_score(wanted: list[str], arguments: list[str]) -> tuple[int, int]:
    """Score how well a pool's fixed arguments match: the fewest missing wins, and then the most present."""
    fixed = [word for word in split_options(wanted) if WORKER not in word and ANY not in word]
    given = split_options(arguments)
    present = sum(word in given for word in fixed)
    return present - len(fixed), present


def _name_in(link: Link, template: str, value: str) -> str | None:
    """Extract the worker's name from a value that was made from this template."""
    pattern = re.escape(template).replace(WORKER, r"([A-Za-z0-9][A-Za-z0-9._-]{0,99})").replace(ANY, ".*?")

    def extract(regex: re.Pattern[str]) -> str | None:
        match = regex.fullmatch(value)
        return match[1] if match else None

    if template.count(ANY) + template.count(WORKER) < 3 and len(value) < 1000:
        return extract(re.compile(pattern))
    # Many placeholders can divide a long value in too many ways.
    try:
        return Pattern(link, "command", pattern).apply(extract, 0.1)
    except PatternError:
        return None


def _name(link: Link, pool: PoolDescription, arguments: list[str], environ: dict[str, str]) -> str | None:
    """Look for the worker's name in FLEETCTL_WORKER, then in its arguments, then in the pool's variables."""
    wanted, given = split_options(pool["arguments"]), split_options(arguments)
    candidates = [(WORKER, environ.get("FLEETCTL_WORKER", ""))]
    for position, word in enumerate(wanted):
        if WORKER not in word:
            continue
        flag = wanted[position - 1] if position else ""
        if flag.startswith("-") and flag in given[:-1]:
            candidates.append((word, given[given.index(flag) + 1]))
        elif not flag.startswith("-") and len(given) == len(wanted):
            candidates.append((word, given[position]))
    candidates += [(template, environ.get(variable, "")) for variable, template in pool["name_env"].items()]
    return next(filter(None, (_name_in(link, template, value) for template, value in candidates)), None)


def gpus_of(found: AdoptedWorker, pids: set[int], gpus: list[Json]) -> tuple[list[int], bool]:
    """Return the indices of the GPUs that an adopted worker uses, and whether they are a guess."""
    wanted = found.pools[0]["gpu_count"]
    visible = []
    for word in found.environ.get("CUDA_VISIBLE_DEVICES", "").replace(" ", "").split(","):
        if word.isascii() and word.isdigit() and (not gpus or int(word) < len(gpus)):
            visible.append(int(word))
        elif word.startswith("GPU-"):
            visible += [gpu["index"] for gpu in gpus if (gpu.get("uuid") or "").startswith(word)]
    if not wanted or 0 < len(visible) <= wanted:
        return visible if wanted else [], False
    used = [gpu["index"] for gpu in gpus if any(pid in pids for pid, _ in gpu.get("pids") or ())]
    if used:
        return used, False
    options = visible or [gpu["index"] for gpu in gpus]
    return options[:wanted], len(options) != wanted
