"""`after`: a job waits until other jobs are done, and is cancelled if one of them ends in any other way."""

import graphlib
from collections.abc import Sequence

from msgspec import Struct

from fleetctl.errors import UsageError
from fleetctl.inventory.schema import Inventory
from fleetctl.inventory.template import fill
from fleetctl.jobs import entries
from fleetctl.jobs.board import UNDER_WAY, Board
from fleetctl.jobs.queueing import has_controller
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.session.controller import Controller
from fleetctl.store.jobs import JobEntry, JobStore
from fleetctl.store.sqlite import StoreError, Unavailable

_ENDINGS = {"failed": "has failed", "incomplete": "is incomplete", "cancelled": "was cancelled"}


class Outcome(Struct, frozen=True):
    pending: tuple[str, ...] = ()
    """The jobs that are not done."""
    failure: str | None = None
    """Words such as `lr has failed`."""


def folder_of(inventory: Inventory, entry: JobEntry) -> str:
    """Where a job has run on its hosts, as a value for `env`."""
    resolved = ResolvedJob.of_entry(inventory, entry)
    job = resolved.at(entry.revisions[entry.revision], entry).job if entry.revision else resolved.job
    path = fill(job.workdir or "~", {**job.constants, "host": "{host}"})
    return path if path.startswith(("/", "~", "$")) else f"~/{path}"


class Dependencies:
    def __init__(self, controller: Controller, store: JobStore) -> None:
        self._controller = controller
        self._store = store
        self._mark: object = None
        self._entries: dict[str, JobEntry] = {}
        self._queued: set[str] = set()
        self._states: dict[str, str] = {}

    def forget(self) -> None:
        """Call this when our own process has ended a job. Other processes' changes are noticed."""
        self._mark = None

    def _refresh(self) -> None:
        if (mark := self._store.change_mark()) != self._mark:
            self._queued = self._store.queued()
            self._entries = {entry.label: entry for entry in self._store.jobs()}
            self._mark, self._states = mark, {}

    def _state(self, label: str) -> str:
        """A job that has a controller may yet be retried, or be writing its marker."""
        entry = self._entries.get(label)
        if entry is None:
            return "is not known"
        if entry.owner in self._queued or has_controller(self._controller.inventory.path, label):
            return "pending"
        if label not in self._states:
            try:
                state = Board(self._store.tasks(entry)).state()
            except Unavailable:
                raise
            except StoreError:
                return "is damaged in the job store"
            unended = "was cancelled" if entry.cancelled else "could not go on" if entry.stopped_by else "pending"
            self._states[label] = unended if state in UNDER_WAY else _ENDINGS.get(state, state)
        return self._states[label]

    def outcomes(self, waiting: Sequence[Sequence[str]]) -> list[Outcome]:
        """The outcome for each list of jobs."""
        if any(waiting):
            self._refresh()
        states = {label: self._state(label) for label in {label for labels in waiting for label in labels}}
        return [
            Outcome(
                tuple(label for label in labels if states[label] != "done"),
                next(
                    (f"{label} {states[label]}" for label in labels if states[label] not in ("done", "pending")), None
                ),
            )
            for labels in waiting
        ]

    def check(self, label: str, names: Sequence[str]) -> list[JobEntry]:
        """The jobs that `label` is to come after. It is refused if it could never start."""
        found = []
        for name in names:
            entry = entries.one(self._controller.inventory, self._store, name, {})
            if entry is None:
                message = f"{label} is to come after {name}, which has not been run from here"
                raise UsageError("no_match", message, f"run `fleetctl run {name} --detach` first")
            found.append(entry)
        labels = [entry.label for entry in found]
        self._refuse_a_circle(label, labels)
        if failure := self.outcomes([labels])[0].failure:
            fix = "`fleetctl retry` that job first, or do without `after`"
            raise UsageError("after", f"{label} would never start, because {failure}", fix)
        return found

    def _refuse_a_circle(self, label: str, labels: list[str]) -> None:
        waits_for = {entry.label: entry.after for entry in (self._store.jobs() if labels else ())} | {label: labels}
        try:
            graphlib.TopologicalSorter(waits_for).prepare()
        except graphlib.CycleError as error:
            message = f"these jobs would wait for each other: {' after '.join(reversed(error.args[1]))}"
            raise UsageError("after", message, "take `after` off one of them") from None
