"""Taking a job's tasks back from a host's share, after a `handoff`."""

from fleetctl.jobs.active import JobOnHost
from fleetctl.remote.client import AgentClient


async def take_back(here: JobOnHost, agent: AgentClient) -> None:
    """Afterwards the host starts no more of the job's tasks by itself, so a count under its lock has them all."""
