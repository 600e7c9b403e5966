"""Counting the workers on this host, from the records and /proc. It takes no lock and writes nothing."""

from __future__ import annotations

import os
import time

from . import Refusal, adopt, procs
from .environment import host_path
from .gpus import read_cards
from .records import Records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .link import Link

ENDED = ("finished", "failed", "stopped")


class Entry:
    """A worker: what the controller is told, and what is needed here to act on it."""

    def __init__(self, seen: Json, record: Json, members: set[int], keeper: list[int] | None = None) -> None:
        self.seen = seen
        self.record = record
        self.members = members
        self.keeper = keeper
        self.secrets: list[str] = []


def current(records: Records, name: str) -> tuple[Json, list[int] | None] | None:
    """A record, and its keeper if that is alive."""
    record = records.read(name)
    while record is not None:
        if record["boot"] != procs.boot_id():
            return {**record, "roots": [], "keeper": None}, None
        if procs.alive(record["keeper"]):
            return record, record["keeper"]
        # The keeper may have written its last word between our read and our look.
        again = records.read(name)
        if again == record:
            return record, None
        record = again
    return None


def recorded_entry(record: Json, keeper: list[int] | None, table: procs.Table) -> Entry:
    state = record["state"]
    root = next(filter(None, map(procs.alive, record["roots"])), None)
    roots = [keeper, *record["roots"]]
    # A keeper that was forked only to stop a tree is not its ancestor.
    if (keeper is None or state == "stopping") and state not in ENDED and record["keeper"]:
        roots += table.marked(record["launch"])
    members = set(table.tree(roots))
    if keeper is None and state not in ENDED:
        state = "running" if root else "stopped" if record.get("intent") == "stop" else "lost"
    seen = {key: record.get(key) for key in ("name", "pool", "port", "vram_mib", "revision")}
    seen.update(
        gpus=[gpu["index"] for gpu in record["gpus"]],
        state=state,
        pid=root and root.pid,
        age_s=max(0, time.time() - record["since"]) if state == record["state"] else root and root.age_s,
        restarts=record["restarts"],
        exit_code=None if state == "running" else record.get("exit_code"),
        leftovers=keeper is None and root is None and any(map(procs.find, members)),
    )
    return Entry(seen, record, members, keeper)


def _worker_fields(record: Json) -> Json:
    """The fields that a worker has and a task does not."""
    return {
        "ordinal": record.get("place"),
        "launched_at": record.get("turn"),
        "failures": record.get("failures", 0),
        "recipe": record.get("recipe"),
        "adoption": {"fits": [], "guessed": False} if record.get("adopted") else None,
    }


class Census:
    def __init__(self, link: Link, records: Records, view: Json, gpus: bool) -> None:
        """`view` holds the host's name and the descriptions of its pools."""
        self.view = view
        self.records = records
        self.cards: list[Json] | None = None
        self.gpus_problem: Json | None = None
        self.entries: dict[str, Entry] = {}
        self.tasks: dict[str, Entry] = {}
        self.spent: list[str] = []
        """The records of commands that ran in a terminal, and have ended."""
        self.table = procs.Table()
        if gpus:
            began = time.monotonic()
            try:
                self.cards = read_cards(link, self.table)
            except Refusal as refusal:
                self.gpus_problem = refusal.problem
            if time.monotonic() - began > 0.5:
                self.table = procs.Table()
        self.entries.update(self._read(records))
        for entry in self.entries.values():
            entry.seen.update(_worker_fields(entry.record))
        for key, entry in self._read(Records("tasks")).items():
            if entry.record.get("in_terminal") and not entry.seen["pid"]:
                self.spent.append(key)
            else:
                self.tasks[key] = entry
        taken = {pid for entry in (*self.entries.values(), *self.tasks.values()) for pid in entry.members}
        setups = Records("setups")
        taken.update(self.table.tree((setups.read(name) or {}).get("keeper") for name in setups.names()))
        for launch in adopt.find(self.table, taken, view["pools"]):
            entry = self._adopted(launch)
            self.entries[entry.seen["name"]] = entry
        self._measure()
        patterns = {pool["name"]: pool["progress"] for pool in view["pools"] if pool["progress"]}
        for entry in self.entries.values():
            if entry.seen["state"] == "running" and entry.seen["pool"] in patterns:
                from .progress import read_counter

                entry.seen.update(read_counter(entry.record, patterns[entry.seen["pool"]]))

    def _read(self, records: Records) -> dict[str, Entry]:
        entries = {}
        for name in records.names():
            found = current(records, name)
            if found:
                entries[name] = entry = recorded_entry(*found, self.table)
                entry.seen.update(self._locate(entry.record["gpus"]), name=entry.record.get("title", name))
        return entries

    def _task(self, key: str, entry: Entry, owner: str | None) -> Json:
        record = entry.record
        seen = {**entry.seen, "key": key, "owner": record.get("owner"), "claim": record.get("claim")}
        seen.update(shares_mib=[gpu["vram_mib"] for gpu in record["gpus"] if "vram_mib" in gpu], log_path=record["log"])
        if owner and record.get("owner") == owner and seen["state"] not in ("starting", "running", "stopping"):
            from .tail import last_words

            cut_short = next((mark for mark in ("timed_out", "stalled") if mark in record), None)
            seen.update(
                began="ran_at" in record, cut_short=cut_short, log=last_words(record["log"], record["log_start"])
            )
            seen["ran_s"] = max(0, record["since"] - record.get("ran_at", record["since"]))
        return seen

    def snapshot(self, job: Json | None) -> Json:
        """`job` is the one whose controller asks: it gets to know the job's claim, and how its tasks ended."""
        claim = job and Records("jobs").read(job["claim"])
        cards = self.cards and [
            {**card, "pids": None, "processes": None if card.get("pids") is None else len(card["pids"])}
            for card in self.cards
        ]
        return {
            "account": f"{procs.boot_id()} {procs.pid_namespace()} {os.getuid()} {self.records.folder}",
            "gpus": cards,
            "gpus_problem": self.gpus_problem,
            "workers": [entry.seen for entry in self.entries.values()],
            "tasks": [self._task(key, entry, job["owner"] if job else None) for key, entry in self.tasks.items()],
            "claim": claim and claim["launch"],
            "drained": os.path.exists(f"{self.records.folder}/drained"),
            "no_workdir": [p["name"] for p in self.view["pools"] if not os.path.isdir(host_path(p["workdir"]))],
        }

    def _locate(self, recorded: list[Json]) -> Json:
        """Where a record's cards are now. Indices shift after a fault or a reboot, and UUIDs do not."""
        if self.cards is None:
            return {}
        known = {card["uuid"]: card["index"] for card in self.cards if card.get("uuid")}
        nameless = {card["index"] for card in self.cards if not card.get("uuid")}
        return {
            "gpus": [known.get(gpu["uuid"], gpu["index"]) for gpu in recorded],
            "stranded": any(g["uuid"] and g["uuid"] not in known and g["index"] not in nameless for g in recorded),
        }

    def _adopted(self, found: adopt.Found) -> Entry:
        host, process, pool = self.view["host"], found.process, found.pools[0]
        name = found.name
        if name == host:
            name = host + ("a" if host[-1].isdigit() else "-a")
        holder = self.entries.get(name or "")
        if name is None or (holder and (holder.members or holder.keeper)):
            name = f"{host}-pid{process.pid}"
        members = set(self.table.tree(found.roots))
        gpus, guessed = adopt.cards_of(found, members, self.cards or [])
        decided = len(found.pools) == 1
        seen = {
            "name": name,
            "pool": pool["name"] if decided else None,
            "state": "running",
            "gpus": gpus,
            "pid": process.pid,
            "age_s": process.age_s,
            "adoption": {"fits": [] if decided else [other["name"] for other in found.pools], "guessed": guessed},
        }
        uuids = {card["index"]: card.get("uuid") for card in self.cards or ()}
        stdout = f"/proc/{process.pid}/fd/1"
        record = {
            "name": name,
            "pool": seen["pool"],
            "launch": os.urandom(8).hex(),
            "adopted": True,
            "gpus": [{"index": index, "uuid": uuids.get(index)} for index in gpus],
            "roots": found.roots,
            "restarts": 0,
            "log": procs.readlink(stdout) if os.path.isfile(stdout) else None,
            "unmasked": True,
        }
        entry = Entry(seen, record, members)
        entry.secrets = [found.environ[n] for p in found.pools for n in p["secrets"] if n in found.environ]
        return entry

    def _measure(self) -> None:
        """Each worker's memory on a card. In a container the driver's pids are usually not the ones that we see."""
        entries = [*self.entries.values(), *self.tasks.values()]
        owners = {pid: entry for entry in entries for pid in entry.members}
        listed = [pair for card in self.cards or () for pair in card.get("pids") or ()]
        if not any(pid in owners and mib is not None for pid, mib in listed):
            return
        totals = {entry: 0 for entry in entries if entry.members}
        for pid, mib in listed:
            if pid in owners:
                totals[owners[pid]] += mib or 0
        for entry, mib in totals.items():
            entry.seen["used_mib"] = mib // max(1, len(entry.seen["gpus"]))
