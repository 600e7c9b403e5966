"""Run a pool's `setup`. It runs under a keeper, so it outlives the connection and never runs twice at once."""

from __future__ import annotations

import os

from . import RequestError
from .census import occupant_from_record, record_and_keeper
from .environment import host_path
from .launch import Launcher
from .procs import ProcessTable
from .records import Records, write_failure
from .setup_edits import SetupEdits
from .tail import run_output_tail

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .link import Link
    from .locks import Locks
    from .messages import FileFacts, LaunchSpec, SetupResult

_MAX_LAUNCHES = 3
"""A run's result is lost if a setup of another revision replaces its record first. That could go on for ever."""


def is_done(link: Link, spec: LaunchSpec) -> bool:
    return SetupEdits(link, spec["name"], spec["revision"]).is_done()


def remember_edits(link: Link, spec: LaunchSpec, files: list[FileFacts]) -> None:
    SetupEdits(link, spec["name"], spec["revision"]).remember(host_path(spec["workdir"]), files)


def make_folder(workdir: str | None) -> None:
    try:
        os.makedirs(host_path(workdir), exist_ok=True)
    except OSError as error:
        raise write_failure(host_path(workdir), error) from None


def ensure(link: Link, locks: Locks, spec: LaunchSpec, wait_s: float, left_running: dict[str, str]) -> SetupResult:
    """Run the setup unless this revision of it has succeeded. `state` is finished, failed or running.

    A job's controllers ask again and again with the same `try`, and must hear of a failure in between. For a run that
    another try began, `left_running` has the launch that each try was last waiting for.
    """
    records, name, this_try = Records("setups"), spec["name"], spec["extra"].get("try")
    awaited = left_running.pop(this_try, None) if this_try else None
    launches = 0
    for _ in link.polls(wait_s):
        record, keeper = record_and_keeper(records, name) or (None, None)
        same = record is not None and record["revision"] == spec["revision"]
        if record and same and this_try and (record.get("try"), record["state"]) == (this_try, "failed"):
            awaited = record["launch"]
        if record and keeper:
            awaited = record["launch"] if same else None
        elif record and same and (record["launch"] == awaited or is_done(link, spec)):
            log = run_output_tail(record["log"], record["log_start"])
            return {
                "state": "finished" if record["state"] == "finished" else "failed",
                "exit_code": record.get("exit_code"),
                "log": log,
                "timed_out": "timed_out" in record,
                "notes": record.get("notes", []),
                "failure": record.get("failure"),
            }
        else:
            if launches >= _MAX_LAUNCHES:
                message = f"another fleetctl keeps running a different setup of {spec['pool']} on this host"
                raise RequestError("files", message, "give both the same files, or let the other one finish first")
            occupants = {name: occupant_from_record(record, None, ProcessTable())} if record else {}
            launcher = Launcher(link, records, locks, occupants)
            if record and occupants[name].pids:
                # The setup's keeper was killed, but its processes are still running.
                launcher.stop({"name": name, "intent": "vacate", "stop_timeout_s": 5})
                continue
            try:
                awaited = launcher.start(spec, unless=lambda: is_done(link, spec))["launch"]
                launches += 1
            except RequestError as error:
                if error.problem["code"] != "name_taken":
                    raise
    if this_try and awaited:
        left_running[this_try] = awaited
    return {"state": "running"}
