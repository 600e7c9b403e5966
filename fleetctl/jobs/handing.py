"""One host's side of a `handoff`: bringing its jobs up to date, making it ready, and sending it its share."""

import os
from collections.abc import Callable, Sequence

from fleetctl.agent.messages import LaunchSpec, ShareJob, ShareNeeds
from fleetctl.inventory.gpu_names import covers
from fleetctl.inventory.job import Job
from fleetctl.inventory.rows import Row
from fleetctl.jobs import launching, results, shares
from fleetctl.jobs.active import JobOnHost
from fleetctl.jobs.claims import claim
from fleetctl.jobs.preparing import own_stamps, prepare_host_fully, release_files
from fleetctl.model import Host, Snapshot
from fleetctl.plan.placement import Placement
from fleetctl.remote.client import AgentClient, HostLock
from fleetctl.report import Problem
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.store.tasks import TaskEntry

_PREPARATIONS = 3
"""A setup may edit the files that were just sent, and then they are compared again."""


def needs_on(job: Job, host: Host, snapshot: Snapshot) -> ShareNeeds:
    allowed = [
        gpu.index
        for gpu in snapshot.gpus or ()
        if all(indices is None or gpu.index in indices for indices in (host.gpus, job.gpus))
        and (not job.models or any(covers(key, gpu.name or "", gpu.total_mib) for key in job.models))
    ]
    return ShareNeeds(
        allowed_gpus=allowed,
        fixed_gpus=list(job.gpus or ()),
        gpu_count=job.gpus_for_a_task,
        vram_mib=job.vram_mib,
        free_below_mib=job.free_below_mib,
        per_gpu=job.per_gpu,
        per_host=job.per_host,
        group_gpus=job.group_gpus,
        shares_busy_gpus=job.when_busy == "share",
    )


class Hand:
    """The jobs that may use one host, in order, and the tasks that are dealt to it."""

    def __init__(self, session: Session, visit: Visit, jobs: list[JobOnHost]) -> None:
        self.visit = visit
        self.jobs = jobs
        self.dealt: dict[JobOnHost, list[TaskEntry]] = {}
        self.max_gpus: int | None = None
        self.specs: dict[JobOnHost, list[LaunchSpec]] = {}
        """Those of the dealt tasks that have an attempt."""
        self.was_sent = False
        """The host may have the share, so only it can say which tasks have not started."""
        self._session = session
        self._blank = f"blank{os.urandom(8).hex()}"

    async def catch_up(self, _: Visit, agent: AgentClient) -> None:
        """Take back any earlier share, claim the jobs, and learn how their tasks have ended."""
        unclaimed = [here for here in self.jobs if not here.claimed]
        for here in unclaimed:
            here.keep_files_in_use()
        if unclaimed:
            await shares.take_back(unclaimed, agent)
            snapshot = await claim(unclaimed, agent)
        for here in unclaimed:
            if here.job.error:
                continue
            results.confirm_attempts(here, snapshot)
            results.drop_missing_attempts(here, snapshot)
            if intents := results.tasks_to_stop(here, snapshot):
                agent.stop_tasks(intents)
            await results.settle_ended(here, agent, snapshot)
            if here.job.definition.markers and here.job.board.counts["waiting"]:
                await agent.set_marker(here.workdir, here.job.marker(), None)
            await results.search_for_outputs(here, agent)
        if not unclaimed:
            await agent.observe()

    async def preview(self, _: Visit, agent: AgentClient) -> None:
        """The same for a dry run, which changes nothing on the host."""
        snapshot = await agent.observe(jobs=[here.identity for here in self.jobs])
        for here in self.jobs:
            results.confirm_attempts(here, snapshot)
            shares.put_back(here.job.board, [a.key for a in here.attempts() if shares.is_in_a_share(a)])
            await results.settle_ended(here, agent, snapshot)
            await results.search_for_outputs(here, agent)

    async def prepare(self, _: Visit, agent: AgentClient) -> None:
        for here in self.dealt:
            if not here.prepared:
                await prepare_host_fully(self._session, here, agent)

    async def open_attempts(self, _: Visit, agent: AgentClient) -> None:
        """The host chooses each task's GPUs, so the specs have blanks for them."""
        assert self.visit.snapshot
        blanks: Row = {name: self._blank + name for name in ("gpus", "devices", "gpu_count")}
        for here, tasks in self.dealt.items():
            job = here.job.definition
            pinned = {"CUDA_VISIBLE_DEVICES": f"{self._blank}visible"} if job.pin and job.gpu_count else {}
            for task in tasks:
                earlier = len(task.open)
                try:
                    spec = await launching.begin(here, agent, task, Placement((), 0), self.visit.snapshot, blanks)
                finally:
                    task.started_at = None
                    for attempt in task.open[earlier:]:
                        attempt.handed_off, attempt.share_gpus = True, self.max_gpus
                if spec:
                    spec["env"] = {**pinned, **spec["env"]}
                    self.specs.setdefault(here, []).append(spec)

    def take_attempts_back(self, jobs: Sequence[JobOnHost]) -> None:
        """These jobs' tasks have not been sent."""
        for here in jobs:
            self.specs.pop(here, None)
            unsent = (a.key for task in self.dealt.get(here, ()) for a in task.open[-1:] if shares.is_in_a_share(a))
            shares.put_back(here.job.board, [key for key in unsent if not here.job.board.open[key][1].given_up])

    async def send(self, agent: AgentClient, owners: list[str], is_called_off: Callable[[JobOnHost], bool]) -> None:
        """The attempts must be in the job store. The GPUs of the `owners`' tasks count against the host's part."""
        own_files = {here: own_stamps(self._session, here.job.definition) for here in self.specs if here.file_set}
        for tries_left in reversed(range(_PREPARATIONS)):
            async with agent.lock(jobs=[here.identity for here in self.specs]) as lock:
                disturbed = [here for here in self.specs if not here.is_prepared(lock.snapshot)]
                if not (disturbed and tries_left):
                    for here in disturbed:
                        message = f"the files of {here.job.label} do not stay as they were sent"
                        here.blocked = here.blocked or Problem("files", message, fix="run `fleetctl handoff` again")
                    self.take_attempts_back([here for here in self.specs if here in disturbed or is_called_off(here)])
                    await self._send(lock, owners, own_files)
                    return
            for here in disturbed:
                if not here.blocked:
                    await prepare_host_fully(self._session, here, agent)

    async def _send(
        self, lock: HostLock, owners: list[str], own_files: dict[JobOnHost, list[tuple[int, int, int]]]
    ) -> None:
        host, now = self.visit.host, self._session.clock.time()
        jobs = [
            ShareJob(
                owner=here.job.entry.owner,
                label=here.job.label,
                claim=here.identity["claim"],
                file_set=here.file_set,
                own_files=[list(stamp) for stamp in own_files.get(here, ())],
                needs=needs_on(here.job.definition, host, lock.snapshot),
                pin=here.job.definition.pin,
                specs=specs,
            )
            for here, specs in self.specs.items()
        ]
        if not jobs:
            return
        cards = (card for here in self.jobs for card in here.job.entry.spared)
        spared = [(index, until - now) for name, index, until in cards if name == host.name]
        vram_by_pool, self.was_sent = self._session.inventory.vram_by_pool(host), True
        if problem := await lock.hand_off(jobs, self._blank, vram_by_pool, self.max_gpus, owners, spared):
            self.was_sent = False
            self.visit.add_problem(problem)

    async def let_go(self, _: Visit, agent: AgentClient) -> None:
        """The runner has leases of its own. Call this once the boards are saved, since records are deleted."""
        await agent.ping()
        snapshot = self.visit.snapshot
        for here in self.jobs:
            release_files(here, agent)
            spent = results.spent_records(here, snapshot) if snapshot and not here.job.error else []
            if keys := [key for key in spent if key not in here.job.board.open]:
                agent.forget_tasks(keys)
        await agent.ping()
