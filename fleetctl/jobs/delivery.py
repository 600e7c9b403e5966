"""What the controller itself does for a job: fetch its `collect` paths, and run a `then` with `where: controller`."""

from collections.abc import Callable

from fleetctl.jobs.active import ActiveJob
from fleetctl.session.session import Session


class Delivery:
    def __init__(self, session: Session, job: ActiveJob, save: Callable[[], bool]) -> None:
        """`save` stores the changes on the job's board, and says whether that worked."""
        self._session = session
        self._job = job
        self._save = save

    @property
    def is_pending(self) -> bool:
        """`run` has something to do now. The scheduler asks after every change, and the job does not end meanwhile."""
        return False

    async def run(self) -> None:
        """It runs beside the host loops, one at a time for each job. It is cancelled if the scheduler leaves."""
