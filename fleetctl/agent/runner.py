"""The runner: a fork of the agent that outlives the connection, and starts the tasks that `handoff` has left here.

Their launch specs and secrets are in its memory alone, so no other process can ever start them. It exits when it has
started the last one, or when its shares have been withdrawn.
"""

from __future__ import annotations

import json
import os
import signal

from . import RequestError, activity, procs, shares, tasks
from .census import Census
from .launch import Launcher
from .link import SILENCE_S, NoLink
from .records import Records, remove, write_failure
from .share_placement import Turn, holds_gpus

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .leases import LeasedFiles, Leases
    from .link import Link
    from .locks import Locks
    from .messages import HandOff, LaunchSpec, ShareJob
    from .share_placement import Placement

_POLL_S = 2.0
_PATIENCE_S = 300.0
"""How long a start that the host refuses, as on a full disk, is tried again."""


class _Share:
    def __init__(self, job: ShareJob, files: LeasedFiles | None) -> None:
        self.job = job
        self.files = files
        self.specs = job["specs"][::-1]
        """Those that have not started, with the next one last."""
        self.refused_since: float | None = None


def placed(spec: LaunchSpec, blank: str, pin: bool, placement: Placement, gpus: list[Json]) -> LaunchSpec:
    """Fill in the blanks that the controller has left for the task's GPUs."""
    (indices, shares_mib), uuids = placement, {gpu["index"]: gpu.get("uuid") for gpu in gpus}
    by_uuid = any(gpu.get("fault") or gpu.get("denied") or gpu.get("mode") == "mig" for gpu in gpus)
    values = {
        "gpus": indices,
        "devices": range(len(indices)) if pin else indices,
        "gpu_count": [len(indices)],
        "visible": [(by_uuid and uuids[index]) or index for index in indices],
    }
    text = json.dumps(spec)
    for name, value in values.items():
        text = text.replace(blank + name, ",".join(map(str, value)))
    filled: LaunchSpec = json.loads(text)
    filled["gpus"] = [{"index": index, "uuid": uuids[index]} for index in indices]
    for gpu, mib in zip(filled["gpus"], shares_mib):
        gpu["vram_mib"] = mib
    return filled


class Runner:
    def __init__(self, locks: Locks, request: HandOff, leases: Leases, timeout_s: float) -> None:
        self._locks = locks
        self._request = request
        self._link = NoLink(timeout_s)
        self._shares = [_Share(job, leases.files_of(job["owner"], job["own_files"])) for job in request["jobs"]]
        self._began_at = procs.uptime_s()
        self._identity: list[int] = []
        self._live_keys: list[str] = []

    def run(self) -> None:
        procs.detach(shares.RUNNER, [])
        os.chdir("/")
        me = procs.find(os.getpid())
        self._identity = me.identity if me else []
        # The agent holds the host lock until it has written the records, so the first turn waits for that lock.
        lock_first = True
        while self._shares:
            try:
                lock_first = self.step(lock_first)
            except (RequestError, OSError):
                self._link.pause(_POLL_S)  # A record is damaged, or the disk is failing. Either may be mended.
            procs.reap_children()

    def step(self, lock: bool) -> bool:
        """Start what can start, or else wait for a task's end. Returns whether the next step needs the host lock."""
        if lock:
            return not self._take_a_turn()
        tasks.await_end(self._link, self._live_keys, _POLL_S)
        self._drop_withdrawn()
        return any(self._choose(Census(self._link, Records(), self._request["view"], True)))

    def _take_a_turn(self) -> bool:
        """Returns whether it got the host lock."""
        lock = next(filter(None, (self._locks.take("host") for _ in self._link.polls(self._link.timeout_s))), None)
        if lock is None:
            return False
        try:
            # A runner that is stuck must not keep the host lock. Its shares then wait for the controller.
            signal.alarm(SILENCE_S + 2 * int(self._link.timeout_s))
            self._drop_withdrawn()
            census = Census(self._link, Records(), self._request["view"], True)
            launcher = Launcher(self._link, Records("tasks"), self._locks, {**census.workers, **census.tasks})
            for share, placements in zip(list(self._shares), self._choose(census)):
                if placements:
                    self._start(share, placements, launcher, census.gpus or [])
            return True
        finally:
            signal.alarm(0)
            os.close(lock)

    def _drop_withdrawn(self) -> None:
        self._shares = [share for share in self._shares if shares.of_runner(share.job["owner"], self._identity)]

    def _choose(self, census: Census) -> list[list[Placement]]:
        request, snapshot = self._request, census.snapshot([])
        # A task that has left processes behind has ended already, so there is no end to wait for.
        self._live_keys = [task["key"] for task in snapshot["tasks"] if holds_gpus(task) and not task["leftovers"]]
        spared = [index for index, for_s in request["spared"] if procs.uptime_s() < self._began_at + for_s]
        turn = Turn(snapshot, request["vram_by_pool"], request["max_gpus"], request["owners"], spared)
        return turn.choose([(share.job["label"], share.job["needs"], len(share.specs)) for share in self._shares])

    def _start(self, share: _Share, placements: list[Placement], launcher: Launcher, gpus: list[Json]) -> None:
        if disturbance := share.files and share.files.disturbance():
            self._give_up(share, disturbance)
            return
        activity.restart_idle_count()
        for placement in placements:
            signal.alarm(SILENCE_S)
            # It leaves the share first, so that no error, wherever it is raised, can have it started twice.
            spec = share.specs.pop()
            problem = launcher.try_start(placed(spec, self._request["blank"], share.job["pin"], placement, gpus))[1]
            if problem:
                share.specs.append(spec)
                self._refused(share, problem["message"])
                return
            self._live_keys.append(spec["name"])
        if not share.specs:
            self._shares.remove(share)
            remove(Records("shares").path(share.job["owner"]))
        elif share.refused_since is not None:
            share.refused_since = None
            self._note(share, trouble=None)

    def _refused(self, share: _Share, cause: str) -> None:
        if share.refused_since is None:
            share.refused_since = procs.uptime_s()
            self._note(share, trouble=cause[:300])
        elif procs.uptime_s() - share.refused_since >= _PATIENCE_S:
            self._give_up(share, cause)

    def _give_up(self, share: _Share, cause: str) -> None:
        self._shares.remove(share)
        self._note(share, trouble=cause[:300], keeper=None)

    def _note(self, share: _Share, **changes: object) -> None:
        try:
            if record := shares.of_runner(share.job["owner"], self._identity):
                Records("shares").update({**record, **changes})
        except OSError:
            pass  # The controller then gives no cause.


def hand_off(link: Link, locks: Locks, leases: Leases, request: HandOff) -> None:
    """Leave a runner with these shares. The host lock must be held. If this fails, no task of them starts."""
    records, child = Records("shares"), procs.find(procs.fork(Runner(locks, request, leases, link.timeout_s).run))
    if child is None:
        raise RequestError("handoff", "the runner ended at once", "check the host's memory and limits")
    try:
        for job in request["jobs"]:
            record: Json = {"name": job["owner"], "launch": job["owner"], "pool": job["label"], "claim": job["claim"]}
            record.update(boot=procs.boot_id(), keeper=child.identity, keys=[spec["name"] for spec in job["specs"]])
            records.write({**record, "file_set": job["file_set"]})
    except OSError as error:
        procs.send(child.identity, signal.SIGKILL)
        for job in request["jobs"]:
            remove(records.path(job["owner"]))
        raise write_failure(records.path("share"), error) from None
