"""Workers' rates, as their hosts measured them, and notes on those that are missing or rough."""

import collections

from fleetctl.model import ObservedWorker
from fleetctl.plan.names import name_order
from fleetctl.session.session import Session
from fleetctl.text import duration, some

_WHY_NO_RATE = {
    "unmatched": "the `progress` pattern matches no number in the latest output; compare it with `fleetctl logs`",
    "no_log": "the output goes to no file that can be read; `fleetctl restart` gives a worker a log",
    "shared_log": "several workers write to one log; give each its own, as with {worker} in `log`",
    "disk_full": "the log cannot be written; free some space on the host",
    "unsampled": "nothing shows when the log was written, until the next look; run this again in a minute",
}


def _note_on(worker: ObservedWorker, window_s: float) -> tuple[str, str] | None:
    if problem := worker.progress_problem:
        return "No rate", f"{problem.message}; {problem.fix}"
    if worker.no_rate:
        return "No rate", _WHY_NO_RATE[worker.no_rate]
    if (worker.rate_span_s or 0) > 2 * window_s + 2:
        why = f"it is an average over more than {duration(window_s)}, because the host has no later sample"
        return "A rough rate", why
    return None


def progress_notes(session: Session) -> list[str]:
    """Say which workers have no rate, or only a rough one, and why."""
    names: dict[tuple[str, str | None, str], list[str]] = collections.defaultdict(list)
    for visit in session.visits:
        just_started = {step.worker for step in visit.steps}
        for worker in session.selection.workers(visit.host, visit.snapshot) if visit.snapshot else ():
            note = _note_on(worker, session.window_s)
            is_new = worker.name in just_started or bool(visit.snapshot and visit.snapshot.tuning)
            if note and not (worker.no_rate == "unmatched" and is_new):
                names[note[0], worker.pool, note[1]].append(worker.name)
    return [
        f"{what} for {some(sorted(found, key=name_order), 3)}: in the pool {pool}, {why}."
        for (what, pool, why), found in names.items()
    ]
