"""Remove this machine's old logs, and the records that nothing reads any more. The host lock must be held.

Only files of the kinds that are named here are removed, and only from this machine's own folder. Every record of a
worker, task, setup or claim stays, whichever controller wrote it. So do the folders, which show that work has run here.
"""

from __future__ import annotations

import contextlib
import os
import re
import time

from . import RequestError, claims, pool_history, procs, shares
from .census import record_and_keeper
from .records import Records
from .sweep import Sweep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .census import Census
    from .link import Link
    from .locks import Locks
    from .messages import Clean, Swept

_LOG = re.compile(r"(.+)\.log(\.1|\.starts)?")
_TIMELINE = re.compile(r"(.+)\.(marks|looks)")
_DEFINITION = re.compile(r"([^+]+)\+([0-9a-f-]+)\.json")


def clean(link: Link, locks: Locks, census: Census, request: Clean) -> Swept:
    sweep = Sweep(time.time() - request["older_than_s"], request["dry_run"])
    # These are read first, so that a record that cannot be read refuses the request before anything is removed.
    owners = {*request["owners"], *_owners_under_way(), *Records("shares").names()}
    dead_leases = [name for name in Records("leases").names() if _has_ended(Records("leases"), name)]
    dead_shares = [record["name"] for record, runner in shares.read_all() if not runner]
    _logs(link, sweep, census, owners)
    for kind, names in (("tasks", census.ended_terminal_runs), ("leases", dead_leases), ("shares", dead_shares)):
        for name in set(sweep.names_in(f"{census.records.folder}/{kind}")) & {f"{name}.json" for name in names}:
            sweep.remove("records", f"{census.records.folder}/{kind}/{name}")
    tasks = Records("tasks")
    for name in sweep.names_in(f"{tasks.folder}/tasks"):
        # A task may also have written a draft beside its result, under a longer name.
        key, is_result, _ = name.partition(".result")
        if is_result and not os.path.exists(tasks.path(key)):
            sweep.remove("records", f"{tasks.folder}/tasks/{name}")
    try:
        with contextlib.nullcontext() if sweep.dry_run else pool_history.HistoryLock(link, locks):
            _definitions(sweep)
            _overwritten_contents(sweep)
    except RequestError as error:
        sweep.fail(f"the pools' revisions are kept: {error}")
    except OSError as error:
        sweep.fail(f"the pools' revisions are kept: {error.filename}: {error.strerror}")
    return sweep.result


def _has_ended(records: Records, name: str) -> bool:
    found = record_and_keeper(records, name)
    return found is not None and found[1] is None


def _owners_under_way() -> set[str]:
    return {claim["launch"] for claim in map(Records("jobs").read, claims.under_way()) if claim}


def _open_in_keepers(census: Census) -> set[str]:
    """A keeper goes on writing its log when its record has been deleted."""
    paths: set[str] = set()
    for process in census.table.processes.values():
        if process.name.startswith(b"fleetctl-"):
            with contextlib.suppress(OSError):
                folder = f"/proc/{process.pid}/fd"
                paths.update(procs.readlink(f"{folder}/{number}") or "" for number in os.listdir(folder))
    return paths


def _logs(link: Link, sweep: Sweep, census: Census, owners: set[str]) -> None:
    """The log of a worker that has failed or is lost stays, since it tells why. So does that of a setup."""
    folder, tasks = census.records.folder, Records("tasks")
    at_rest = {
        name
        for name, worker in census.workers.items()
        if worker.observed["state"] in ("stopped", "finished") and not (worker.pids or worker.keeper)
        if not worker.record.get("adopted")
    }
    workers = {*census.records.names(), *census.workers} - at_rest
    paths = [occupant.record.get("log") for occupant in census.tasks.values()]
    for name, worker in census.workers.items():
        # A log that a pool names itself is the user's, wherever it lies.
        if name not in at_rest or worker.record.get("log") != census.records.log_path(name):
            paths.append(worker.record.get("log"))
    in_use = {os.path.realpath(path) for path in paths if path} | _open_in_keepers(census)
    # A record that a power cut has damaged does not say which log is its own.
    unknown_tasks = set(tasks.names()) - {*census.tasks, *census.ended_terminal_runs}
    logs = os.path.realpath(f"{folder}/logs")
    for found in filter(None, map(_LOG.fullmatch, sweep.names_in(f"{folder}/logs"))):
        link.pause(0)
        stem, *rest = found[1].split("+")
        keep = (stem != "tasks" or bool(unknown_tasks) or rest[-1] in owners) if rest else stem in workers
        if not keep and f"{logs}/{found[1]}.log" not in in_use:
            sweep.remove("logs", f"{folder}/logs/{found[0]}")
    for found in filter(None, map(_TIMELINE.fullmatch, sweep.names_in(f"{folder}/timelines"))):
        if found[1] not in workers and f"{logs}/{found[1]}.log" not in in_use:
            sweep.remove("records", f"{folder}/timelines/{found[0]}")


def _definitions(sweep: Sweep) -> None:
    """A pool's history limits its own definitions, so only those that an interrupted write has left are unused."""
    folder, pools = f"{Records().folder}/definitions", Records("pools")
    for found in filter(None, map(_DEFINITION.fullmatch, sweep.names_in(folder))):
        history = pools.load(pools.path(found[1]), "good")
        if history and found[2] not in (*history["good"], *history["stored"], *history["verdicts"]):
            sweep.remove("revisions", f"{folder}/{found[0]}")


def _overwritten_contents(sweep: Sweep) -> None:
    records = Records("overwritten")
    listed, folder = records.load(records.path("files"), "paths"), f"{records.folder}/overwritten"
    if listed is None or "contents" not in sweep.names_in(folder):
        return
    needed = {digest for entry in listed["paths"].values() for digest in entry["kept"]}
    needed.update(entry["before"]["digest"] for entry in listed["paths"].values() if entry["before"])
    for name in sweep.names_in(f"{folder}/contents"):
        if name not in needed and re.fullmatch(r"[0-9a-f]{16,}", name):
            sweep.remove("revisions", f"{folder}/contents/{name}")
