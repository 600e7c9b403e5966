"""Looking at a job's hosts, and changing nothing there."""

import asyncio
import time

from fleetctl.fleet.engine import Visit
from fleetctl.fleet.jobs import reporting
from fleetctl.fleet.jobs.runner import Runner
from fleetctl.plan import placement
from fleetctl.report import JobsReport
from fleetctl.transport.channel import Channel

_GROUPING = "Grouped cards help only a program that spreads its memory over all the cards that it is given."
_MOST_PLACES = 1000


def usable_places(runner: Runner) -> int:
    """How many tasks the hosts could run at once, if nothing else ran there."""
    return sum(
        len(placement.placements_if_empty(runner.setting.job, station.visit.host, snapshot, _MOST_PLACES).free)
        for station in runner.stations.values()
        if (snapshot := station.visit.snapshot)
    )


async def catch_up(runner: Runner, outputs: bool = False) -> None:
    """Bring the board up to date with the hosts. It serves as a survey too."""
    board = runner.board

    async def look(visit: Visit, agent: Channel) -> None:
        station = runner.stations[visit.host.name]
        snapshot = await station.observe(agent)
        for seen in snapshot.tasks:
            if seen.key and seen.key in board.open:
                board.heard(seen.key, visit.host, seen.log_path)
        await station.collect(agent, snapshot, forget=False)
        if outputs:
            await station.look_for_outputs(agent)

    await asyncio.gather(*(runner.run.on(station.visit, look) for station in runner.stations.values()))
    for station in runner.stations.values():
        station.surveyed.set()
    for host in {attempt.host for _, attempt in board.open.values()}:
        if host not in runner.stations or runner.stations[host].visit.snapshot is None:
            board.silence(host, time.time())


async def dry_run(runner: Runner) -> JobsReport:
    await catch_up(runner, outputs=True)
    job, label, offers = runner.setting.job, runner.setting.label, []
    for station in runner.stations.values():
        if snapshot := station.visit.snapshot:
            found = placement.find_placements(job, label, station.visit.host, snapshot, runner.vram, _MOST_PLACES)
            station.obstacles = found.obstacles
            offers += [(station.name, place) for place in found.free]
    offers.sort(key=lambda offer: (offer[1].load, offer[0]))
    waiting = [task.number for task in runner.board.listed() if task.state == "waiting"]
    runner.entry.waiting_for = runner.waiting_for()
    hopeless = [reporting.nowhere_to_run(runner)] if waiting and not usable_places(runner) else []
    planned = dict(zip(waiting, offers, strict=False))
    return reporting.result(runner, hopeless, planned, notes=(_GROUPING,) if job.group_gpus else ())
