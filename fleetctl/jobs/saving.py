"""Saving the scheduler's jobs while the job store may be locked, or its disk full.

Changes that cannot be saved stay on their boards and are tried again. Meanwhile no task starts and no host deletes a
result, so nothing is lost however long it lasts, even if the controller is killed.
"""

from fleetctl.clock import Clock
from fleetctl.errors import FleetError
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.background import Halt
from fleetctl.store.jobs import JobStore, Request
from fleetctl.store.sqlite import Unavailable
from fleetctl.store.tasks import TaskEntry

_RETRY_S = 2.0


class Saver:
    def __init__(self, store: JobStore, clock: Clock) -> None:
        self._store = store
        self._clock = clock
        self.trouble: Unavailable | None = None
        self.trouble_since = 0.0
        self._tried_at = 0.0

    @property
    def _resting(self) -> bool:
        """A locked store blocks the event loop for a moment, so it is not tried at every change."""
        return self.trouble is not None and self._clock.monotonic() - self._tried_at < _RETRY_S

    def _note(self, error: FleetError) -> None:
        if not isinstance(error, Unavailable):
            raise Halt(error) from None
        self._tried_at = self._clock.monotonic()
        self.trouble_since = self.trouble_since if self.trouble else self._tried_at
        self.trouble = error

    def save(self, job: ActiveJob) -> list[TaskEntry] | None:
        """Returns the tasks that were saved, or None if the job still has changes that are not."""
        if not job.stored:
            return []
        if self._resting:
            return None
        changes = job.board.take_changes()
        if changes or job.entry_changed or self.trouble:
            try:
                self._store.save(job.entry, changes, answered=job.answered, dequeue=job.finished)
            except FleetError as error:
                job.board.put_back(changes)
                self._note(error)
                return None
        job.entry_changed, self.trouble = False, None
        return changes

    def requests(self, job: ActiveJob) -> dict[int, Request]:
        """The job's unanswered requests, as far as they can be read."""
        if not job.stored or self._resting:
            return {}
        try:
            return {
                number: request for number, request in self._store.requests(job.entry).items() if number > job.answered
            }
        except Unavailable as error:
            self._note(error)
        except FleetError as error:
            job.error = error
        return {}
