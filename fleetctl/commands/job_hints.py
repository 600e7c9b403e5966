"""A better error for a selector that matches no host or worker, because it is meant for a job."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from fleetctl.errors import UsageError
from fleetctl.session.selection import Selection
from fleetctl.store import jobs
from fleetctl.store.sqlite import BRIEF_WAIT_S, StoreError

Explanation = Callable[[str, str], tuple[str, str]]
"""From the selector and the job's name, the message and the fix."""


@contextlib.contextmanager
def job_hints(inventory: Path, selection: Selection, explain: Explanation) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        if error.code == "no_match" and selection.unmatched:
            selector = selection.unmatched[0]
            if label := _job_meant_by(inventory, selector):
                raise UsageError("no_match", *explain(selector, label)) from None
        raise


def _job_meant_by(inventory: Path, selector: str) -> str | None:
    if not jobs.exists():
        return None
    with contextlib.suppress(StoreError), contextlib.closing(jobs.JobStore(inventory, BRIEF_WAIT_S)) as store:
        labels = (entry.label for entry in store.jobs())
        return max((label for label in labels if f"{selector}.".startswith(f"{label}.")), key=len, default=None)
    return None
