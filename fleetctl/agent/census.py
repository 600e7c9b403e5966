"""Observe this host's workers, tasks and GPUs from the records and /proc. It takes no lock and writes nothing."""

from __future__ import annotations

import os
import time

from . import RequestError, adopt, gpu_users, pool_history, procs, release_hold, self_stop, tuning, unsaved
from .environment import host_path
from .gpus import read_gpus
from .launchers import programs_named
from .records import Records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .link import Link
    from .messages import JobIdentity, Problem, View

ENDED = ("finished", "failed", "stopped")


class LocalOccupant:
    """A worker or task on this host.

    `observed` is what the controller is told. The record, the pids of its processes and its keeper's identity stay
    here, and are used to act on it.
    """

    def __init__(self, observed: Json, record: Json, pids: set[int], keeper: list[int] | None = None) -> None:
        self.observed = observed
        self.record = record
        self.pids = pids
        self.keeper = keeper
        self.secrets: list[str] = []


def record_and_keeper(records: Records, name: str) -> tuple[Json, list[int] | None] | None:
    """Read a record, and return it with its keeper's identity, which is None if the keeper is not alive."""
    record = records.read(name)
    while record is not None:
        if record["boot"] != procs.boot_id():
            return {**record, "roots": [], "keeper": None}, None
        keeper = procs.alive(record["keeper"])
        if keeper:
            result = unsaved.read(keeper)
            return (result, None) if result else (record, record["keeper"])
        # The keeper may have updated the record and exited after we read it, so read it again.
        again = records.read(name)
        if again == record:
            return record, None
        record = again
    return None


def occupant_from_record(record: Json, keeper: list[int] | None, table: procs.ProcessTable) -> LocalOccupant:
    """Work out the real state of a worker or task by comparing its record with the live processes."""
    state = record["state"]
    root = next(filter(None, map(procs.alive, record["roots"])), None)
    roots = [keeper, *record["roots"]]
    # A dead keeper, or one forked only to stop the worker, is not the ancestor of the worker's processes, so also find
    # them by the launch id in their environment.
    if (keeper is None or state == "stopping") and state not in ENDED and record["keeper"]:
        roots += table.of_launch(record["launch"])
    pids = set(table.tree(roots))
    if keeper is None and state not in ENDED:
        state = "running" if root else "stopped" if record.get("intent") == "stop" else "lost"
    observed = {key: record.get(key) for key in ("name", "pool", "port", "vram_mib", "revision")}
    observed.update(
        gpus=[gpu["index"] for gpu in record["gpus"]],
        state=state,
        pid=root and root.pid,
        age_s=max(0, time.time() - record["since"]) if state == record["state"] else root and root.age_s,
        restarts=record["restarts"],
        notes=record.get("notes", []),
        exit_code=None if state == "running" else record.get("exit_code"),
        leftovers=keeper is None and root is None and any(map(procs.find, pids)),
    )
    return LocalOccupant(observed, record, pids, keeper)


def _crashes(record: Json) -> Json:
    """Keepers of release 0.1.0 count no crashes, so theirs are told from their restarts, with no time or cause."""
    if "crashes" in record or not record.get("failures"):
        return record.get("crashes") or {}
    count = record["restarts"] + (record["state"] in ("backoff", "failed"))
    return {"unknown": {"count": count, "at": None, "line": None}}


def _worker_fields(record: Json) -> Json:
    """The fields that a worker has and a task does not."""
    return {
        "ordinal": record.get("place"),
        "launched_at": record.get("turn"),
        "failures": record.get("failures", 0),
        "crashes": _crashes(record),
        "notes": [record["failure"]] if record.get("failure") else record.get("notes", []),
        "recipe": record.get("recipe"),
        "secret_stamp": record.get("secret_stamp"),
        "adoption": {"fits": [], "guessed": False} if record.get("adopted") else None,
    }


def _file_behind(descriptor: str) -> str | None:
    """The path of a file that a process has open. A deleted file can still be read through /proc."""
    if not os.path.isfile(descriptor):
        return None
    path = procs.readlink(descriptor)
    return path if path and os.path.isfile(path) else descriptor


class Census:
    """The workers, tasks and GPUs of this host at one moment."""

    def __init__(self, link: Link, records: Records, view: View, with_gpus: bool) -> None:
        """`view` holds the host's name and the descriptions of its pools."""
        self.view = view
        self.records = records
        self.gpus: list[Json] | None = None
        self.gpus_problem: Problem | None = None
        self.workers: dict[str, LocalOccupant] = {}
        self.tasks: dict[str, LocalOccupant] = {}
        self.ended_terminal_runs: list[str] = []
        """The keys of the records left by `run -- CMD` commands that have ended."""
        self.table = procs.ProcessTable()
        if with_gpus:
            began = time.monotonic()
            try:
                self.gpus = read_gpus(link, self.table)
            except RequestError as error:
                self.gpus_problem = error.problem
            if time.monotonic() - began > 0.5:
                self.table = procs.ProcessTable()
        self.workers.update(self._read(records))
        for occupant in self.workers.values():
            occupant.observed.update(_worker_fields(occupant.record))
        for key, occupant in self._read(Records("tasks")).items():
            if occupant.record.get("in_terminal") and not occupant.observed["pid"]:
                self.ended_terminal_runs.append(key)
            else:
                self.tasks[key] = occupant
        taken = {pid for occupant in (*self.workers.values(), *self.tasks.values()) for pid in occupant.pids}
        setups = Records("setups")
        taken.update(self.table.tree((setups.read(name) or {}).get("keeper") for name in setups.names()))
        self.uncounted: dict[str, Problem] = {}
        self.notes: list[str] = []
        self.resources: Json = {}
        """The host's cores and memory, once they have been read."""
        self._find_without_records(link, taken)
        self._measure()
        self._note_other_gpus()

    def _find_without_records(self, link: Link, taken: set[int]) -> None:
        launches = {occupant.record["launch"] for occupant in (*self.workers.values(), *self.tasks.values())}
        for launch in adopt.find_unrecorded(link, self.table, taken, launches, self.view):
            occupant = self._add_adopted(launch, taken)
            # Its output still goes through its keeper, into the usual log.
            if os.path.isfile(log := self.records.log_path(occupant.observed["name"])):
                occupant.record["log"] = log
        ways = adopt.ways_of(self.view["pools"])
        for launch in adopt.find(link, self.table, taken, self.view["pools"], ways, self.uncounted):
            self._add_adopted(launch, taken)
        if unsure := [way for way in ways if not way.script]:
            from .unexplained import examine

            holds, self.notes = examine(unsure, adopt.others(self.table, taken), self.gpus or [], self.view)
            self.uncounted.update(holds)
        for way in ways:
            hands_over = any(other.handover and other.pool["name"] == way.pool["name"] for other in ways)
            if not hands_over and (names := programs_named(way.script)):
                from .unexplained import run_without_launcher

                self.notes = [*self.notes, *run_without_launcher(way, names, adopt.others(self.table, taken))][:10]

    def _add_adopted(self, launch: adopt.AdoptedWorker, taken: set[int]) -> LocalOccupant:
        occupant = self._adopted(launch)
        self.workers[occupant.observed["name"]] = occupant
        taken.update(occupant.pids)
        return occupant

    def _read(self, records: Records) -> dict[str, LocalOccupant]:
        occupants = {}
        for name in records.names():
            found = record_and_keeper(records, name)
            if found:
                occupants[name] = occupant = occupant_from_record(*found, self.table)
                occupant.observed.update(self._locate(occupant.record["gpus"]), name=occupant.record.get("title", name))
        return occupants

    def _task(self, key: str, occupant: LocalOccupant, owners: set[str]) -> Json:
        record = occupant.record
        observed = {**occupant.observed, "key": key, "owner": record.get("owner"), "claim": record.get("claim")}
        observed.update(keeper_is_gone=occupant.keeper is None, began_at=record.get("ran_at"))
        observed.update(
            shares_mib=[gpu["vram_mib"] for gpu in record["gpus"] if "vram_mib" in gpu], log_path=record["log"]
        )
        if record.get("owner") in owners and observed["state"] not in ("starting", "running", "stopping"):
            from .tail import run_output_tail

            cut_short = next((mark for mark in ("timed_out", "stalled") if mark in record), None)
            observed.update(
                began="ran_at" in record, cut_short=cut_short, log=run_output_tail(record["log"], record["log_start"])
            )
            observed.update(failure=record.get("failure"), has_result="result" in record or "result_note" in record)
            observed["ran_s"] = max(0, record["since"] - record.get("ran_at", record["since"]))
        return observed

    def snapshot(self, jobs: list[JobIdentity]) -> Json:
        """Build the reply to the controller. For `jobs`, it includes their claims and how their tasks ended."""
        claims = {job["claim"]: Records("jobs").read(job["claim"]) for job in jobs}
        owners = {job["owner"] for job in jobs}
        gpus = self.gpus and [{**gpu, "pids": None} for gpu in self.gpus]
        return {
            "account": f"{procs.boot_id()} {procs.pid_namespace()} {os.getuid()} {self.records.folder}",
            "gpus": gpus,
            "gpus_problem": self.gpus_problem,
            "workers": [occupant.observed for occupant in self.workers.values()],
            "tasks": [self._task(key, occupant, owners) for key, occupant in self.tasks.items()],
            "claims": {name: record["launch"] for name, record in claims.items() if record},
            "pools": {pool["name"]: pool_history.read(pool["name"]) for pool in self.view["pools"]},
            **self.resources,
            "clock_s": time.time(),
            "uncounted": self.uncounted,
            "notes": self.notes,
            "tuning": tuning.holder(),
            "release_hold": release_hold.holder(),
            "self_stop": self_stop.described(),
            "drained": os.path.exists(f"{self.records.folder}/drained"),
            "no_workdir": [p["name"] for p in self.view["pools"] if not os.path.isdir(host_path(p["workdir"]))],
        }

    def _locate(self, recorded: list[Json]) -> Json:
        """Find the current indices of a record's GPUs by UUID, since indices can shift after a fault or a reboot."""
        if self.gpus is None:
            return {}
        known = {gpu["uuid"]: gpu["index"] for gpu in self.gpus if gpu.get("uuid")}
        nameless = {gpu["index"] for gpu in self.gpus if not gpu.get("uuid")}
        return {
            "gpus": [known.get(gpu["uuid"], gpu["index"]) for gpu in recorded],
            "stranded": any(g["uuid"] and g["uuid"] not in known and g["index"] not in nameless for g in recorded),
        }

    def _adopted(self, found: adopt.AdoptedWorker) -> LocalOccupant:
        host, process, pool = self.view["host"], found.process, found.pools[0]
        name = found.name
        if name == host:
            name = host + ("a" if host[-1].isdigit() else "-a")
        holder = self.workers.get(name or "")
        if name is None or (holder and (holder.pids or holder.keeper)):
            name = f"{host}-pid{process.pid}"
        pids = set(self.table.tree(found.roots))
        indices, guessed = adopt.gpus_of(found, pids, self.gpus or [])
        decided = len(found.pools) == 1
        observed: Json = {
            "name": name,
            "pool": pool["name"] if decided else None,
            "state": "running",
            "gpus": indices,
            "pid": process.pid,
            "age_s": process.age_s,
            "adoption": {"fits": [] if decided else [other["name"] for other in found.pools], "guessed": guessed},
        }
        uuids = {gpu["index"]: gpu.get("uuid") for gpu in self.gpus or ()}
        stdout = f"/proc/{process.pid}/fd/1"
        record = {
            "name": name,
            "pool": observed["pool"],
            "launch": os.urandom(8).hex(),
            "adopted": True,
            "gpus": [{"index": index, "uuid": uuids.get(index)} for index in indices],
            "roots": found.roots,
            "restarts": 0,
            "log": _file_behind(stdout),
            "unmasked": True,
        }
        occupant = LocalOccupant(observed, record, pids)
        occupant.secrets = [found.environ[n] for p in found.pools for n in p["secrets"] if n in found.environ]
        return occupant

    def name_other_holders(self) -> None:
        """Say who else holds each GPU. Looking up a user may ask a directory server, so never do it under the lock."""
        occupants = [*self.workers.values(), *self.tasks.values()]
        local = gpu_users.pids_are_local(self.gpus or [])
        for gpu in self.gpus or ():
            here = (o for o in occupants if gpu["index"] in (*o.observed["gpus"], *o.observed.get("seen_on", ())))
            gpu["others"] = gpu_users.other_holders(gpu, {pid for occupant in here for pid in occupant.pids}, local)

    def _note_other_gpus(self) -> None:
        """Mark the workers and tasks that the driver lists on a GPU that they were not given."""
        gpus = self.gpus or []
        for occupant in (*self.workers.values(), *self.tasks.values()):
            given, seen = occupant.observed["gpus"], gpu_users.seen_on(occupant.pids, gpus)
            if given and set(seen) - set(given) and gpu_users.pids_are_local(gpus):
                occupant.observed["seen_on"] = seen

    def _measure(self) -> None:
        """Fill in each worker's and task's memory use per GPU, if the driver's pids can be matched with ours.

        In a container they usually cannot, and the use stays unknown.
        """
        occupants = [*self.workers.values(), *self.tasks.values()]
        owners = {pid: occupant for occupant in occupants for pid in occupant.pids}
        listed = [pair for gpu in self.gpus or () for pair in gpu.get("pids") or ()]
        if not any(pid in owners and mib is not None for pid, mib in listed):
            return
        totals = {occupant: 0 for occupant in occupants if occupant.pids}
        for pid, mib in listed:
            if pid in owners:
                totals[owners[pid]] += mib or 0
        for occupant, mib in totals.items():
            occupant.observed["used_mib"] = mib // max(1, len(occupant.observed["gpus"]))
