"""A pool's `setup`. It runs under a keeper, so it outlives the connection and never runs twice at once."""

from __future__ import annotations

import os

from . import Refusal
from .census import current, recorded_entry
from .environment import host_path
from .launch import Launcher
from .procs import Table
from .records import Records, write_refusal
from .tail import last_words

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .link import Link
    from .locks import Locks


def is_done(order: Json) -> bool:
    record = Records("setups").read(order["name"])
    return record is not None and record["state"] == "finished" and record["revision"] == order["revision"]


def make_folder(workdir: str | None) -> None:
    try:
        os.makedirs(host_path(workdir), exist_ok=True)
    except OSError as error:
        raise write_refusal(host_path(workdir), error) from None


def ensure(link: Link, locks: Locks, order: Json, wait_s: float) -> Json:
    """Run the setup unless this revision of it has succeeded. `state` is finished, failed or running."""
    records, name, awaited = Records("setups"), order["name"], None
    for _ in link.polls(wait_s):
        record, keeper = current(records, name) or (None, None)
        same = record is not None and record["revision"] == order["revision"]
        if record and keeper:
            awaited = record["launch"] if same else None
        elif record and same and (record["state"] == "finished" or record["launch"] == awaited):
            log = last_words(record["log"], record["log_start"])
            state = "finished" if record["state"] == "finished" else "failed"
            return {
                "state": state,
                "exit_code": record.get("exit_code"),
                "log": log,
                "timed_out": "timed_out" in record,
            }
        else:
            entries = {name: recorded_entry(record, None, Table())} if record else {}
            launcher = Launcher(link, records, locks, entries)
            if record and entries[name].members:
                # Its keeper was killed, and what it started still runs.
                launcher.stop({"name": name, "intent": "vacate", "stop_timeout_s": 5})
                continue
            try:
                awaited = launcher.start(dict(order), unless=lambda: is_done(order))["launch"]
            except Refusal as refusal:
                if refusal.problem["code"] != "name_taken":
                    raise
    return {"state": "running"}
