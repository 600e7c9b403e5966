"""A better error for a selector that matches no host or worker, because it names a pool, a job or a task."""

import contextlib
from collections.abc import Iterator

from fleetctl.errors import FleetError, UsageError
from fleetctl.inventory.schema import Inventory
from fleetctl.session.selection import Selection


@contextlib.contextmanager
def selector_hints(inventory: Inventory, selection: Selection, message: str, fix: str) -> Iterator[None]:
    """`message` and `fix` are for a job or one of its tasks. They may hold {selector} and {job}."""
    try:
        yield
    except UsageError as error:
        if error.code != "no_match" or not selection.unmatched:
            raise
        selector = selection.unmatched[0]
        if any(pool.name == selector for pool in inventory.pools):
            raise UsageError("no_match", error.message, f"it is a pool, so write `--pool {selector}`") from None
        job, has_task = _job_meant_by(inventory, selector)
        if job is None:
            raise
        if not has_task:
            message, fix = "{job} has no task {selector}", "see `fleetctl jobs {job}`"
        raise UsageError("no_match", *(text.format(selector=selector, job=job) for text in (message, fix))) from None


def _job_meant_by(inventory: Inventory, selector: str) -> tuple[str | None, bool]:
    """The job's name, and False if the selector has a number that none of its tasks has."""
    from fleetctl.store import jobs, sqlite  # A `ps` that succeeds does not pay for this import.

    if not jobs.exists():
        return None, False
    with (
        contextlib.suppress(FleetError),
        contextlib.closing(jobs.JobStore(inventory.path, sqlite.BRIEF_WAIT_S)) as store,
    ):
        meant = (entry for entry in store.jobs() if f"{selector}.".startswith(f"{entry.label}."))
        if entry := max(meant, key=lambda entry: len(entry.label), default=None):
            number = selector[len(entry.label) + 1 :]
            return entry.label, not number.isdecimal() or (len(number) < 10 and bool(store.tasks(entry, int(number))))
    return None, False
