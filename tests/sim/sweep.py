"""A detached job of long tasks, on a fleet at its targets, that meets outages and no other fault.

No keeper is killed and no host falls silent here, so nothing excuses a stop, a second run or a job that is given up.
"""

import asyncio

from fleetctl.jobs.roster import GONE_AFTER_S
from tests.sim import programs
from tests.sim.outage_checks import SWEEP

_OUTAGES_S = (0.5, 3, 10, 30, 30, 70, 130, 200)


async def run(world):
    if not world.outages.draw_a_sweep():
        return
    chance, checks, project = world.outages.chance, world.observer.outages, world.project
    seconds = chance.choice(_OUTAGES_S)
    job = {"command": programs.command("task", SWEEP, 0).replace("{worker}", SWEEP + ".{task}"), "secrets": ["TOKEN"]}
    job |= {"shards": sum(len(host.cards) for host in world.hosts.values()) + chance.randint(0, 3)}
    job |= {"per_gpu": 1, "when_busy": "share", "env": {programs.LONGEST: str(seconds * chance.choice((0.3, 1.1)))}}
    if chance.random() < 0.3:
        job["files"] = [f"{SWEEP}.py"]
        project.write_file(f"{SWEEP}.py")
    project.jobs = project.jobs | {SWEEP: job}
    project.save()
    checks.sweep_begins()
    await world.command("run", SWEEP, person=0, detach=True)
    if chance.random() < 0.15:
        await _cut_off(world, chance)
        await world.command("run", SWEEP, person=0, detach=True)
    if world.outages.source and seconds > GONE_AFTER_S:
        await asyncio.sleep(2)  # A scheduler that has never reached a rental could only believe the listing.
    for length_s in [seconds, *chance.choices((0.5, 3, seconds), k=chance.randint(0, 2))]:
        world.outages.begin(length_s, chance.choice((0, 1, seconds / 2)) * chance.random(), checks.outage_lasts)
    await asyncio.sleep(seconds * chance.random())
    await world.command("rebalance", person=chance.randrange(2))
    await world.outages.ended()
    if world.scheduler:
        await world.scheduler.task
    await checks.sweep_ended(job["shards"])
    project.jobs = {name: keys for name, keys in project.jobs.items() if name != SWEEP}
    project.save()


async def _cut_off(world, chance):
    """Something happens that only a person can mend: every host is drained, or the job store is damaged."""
    drained, began = chance.random() < 0.5, world.observer.moment()
    if drained:
        await world.command("drain", *world.hosts, person=0)
    else:
        world.laptops[0].damage_the_job_store()
    while scheduler := world.scheduler:
        await asyncio.wait([scheduler.task], timeout=10)
        scheduler.let_a_day_pass()
    report = await world.command("wait", SWEEP, person=0, timeout=0)
    if not report.ok:
        await world.observer.outages.gave_up(began, report.errors[-1].message)
    if drained:
        await world.command("undrain", *world.hosts, person=0)
    else:
        world.laptops[0].mend_the_job_store()
