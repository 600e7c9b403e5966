"""The claims that tell whose a job is, and whether that job is still under way.

A claim stays when its job has failed, so a second record tells whether the job is under way. That one is written
without the host lock, which is why it cannot be part of the claim.
"""

from __future__ import annotations

import os
import time

from . import procs
from .records import Records, remove, write_failure

LAPSES_AFTER_S = 86_400


def set_claim(name: str, owner: str | None) -> None:
    """Record which controller has claimed a job, or remove the claim if `owner` is None."""
    records, renewal = Records("jobs"), Records("job_renewals").path(name)
    if os.path.exists(renewal):
        remove(renewal)
    try:
        remove(records.path(name)) if owner is None else records.write({"name": name, "launch": owner})
    except OSError as error:
        raise write_failure(records.path(name), error) from None


def renew(name: str, owner: str, under_way: bool) -> None:
    """Note that the owner's job goes on, or that it has ended. A disk that refuses this must not stop the job."""
    claim, renewals = Records("jobs").read(name), Records("job_renewals")
    if claim and claim["launch"] == owner:
        now = {"started": procs.start_mark(), "uptime_s": procs.uptime_s(), "time": time.time()}
        try:
            renewals.write({"name": name, "launch": owner, "under_way": under_way, **now})
        except OSError:
            if under_way and not (renewals.read(name) or {}).get("under_way"):
                remove(renewals.path(name))


def under_way() -> list[str]:
    """The names of the claims whose jobs have not ended, and which have not lapsed."""
    records, found = Records("jobs"), []
    for name in records.names():
        claim, renewal = records.read(name), Records("job_renewals").read(name)
        if claim is None:
            continue
        if renewal is None or renewal["launch"] != claim["launch"]:
            age_s = time.time() - os.stat(records.path(name)).st_mtime
        elif not renewal["under_way"]:
            continue
        elif renewal["started"] == procs.start_mark():
            age_s = procs.uptime_s() - renewal["uptime_s"]
        else:
            age_s = time.time() - renewal["time"]
        if age_s < LAPSES_AFTER_S:
            found.append(name)
    return found
