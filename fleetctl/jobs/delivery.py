"""What the controller itself does for a job: fetch its `collect` paths, and run a `then` with `where: controller`."""

from collections.abc import Callable

from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.collection import Collection
from fleetctl.jobs.local_then import LocalThen
from fleetctl.session.session import Session


class Delivery:
    def __init__(self, session: Session, job: ActiveJob, save: Callable[[], bool]) -> None:
        """`save` stores the changes on the job's board, and says whether that worked."""
        self._collection = Collection(session, job, save)
        self._then = LocalThen(session, job, save)

    @property
    def is_pending(self) -> bool:
        """`run` has something to do now. The scheduler asks after every change, and the job does not end meanwhile."""
        return self._collection.is_pending or self._then.is_pending

    async def run(self) -> None:
        """It runs beside the host loops, one at a time for each job. It is cancelled if the scheduler leaves."""
        # No file changes under a running `then`, and it does not begin before they are all here.
        await (self._then.run() if self._then.is_pending else self._collection.run())
