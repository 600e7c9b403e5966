"""Once the faults have ended: the job finishes, and two passes bring the fleet to its targets."""

import asyncio
import collections
import itertools

from fleetctl import FleetError
from tests.sim.observer import target_on

TICK_S = 310
"""Between two passes. By then a worker whose memory cannot be measured is taken to have loaded."""
_NO_GOOD = "no_good_revision"
_NEEDS_RETRY = ("failed", "incomplete", "cancelled")


async def settle(world):
    world.releases.mend()
    await asyncio.sleep(TICK_S)
    if any(path.endswith("/drained") for host in world.hosts.values() for path in host.files):
        await world.command("undrain", *world.hosts, person=0)
    for name in world.project.jobs:
        await _finish_the_job(world, name)
    planned = await world.command("rebalance", person=1, dry_run=True) if world.chance.random() < 0.2 else None
    first = await world.command("rebalance", person=1)
    if planned:
        done = _acts(first)
        world.observer.check("a dry run tells", all(act in done for act in _acts(planned)), (_acts(planned), done))
    await _release_for_new_hosts(world, first)
    await asyncio.sleep(TICK_S)
    await world.command("rebalance", person=0)
    await asyncio.sleep(TICK_S)
    # A third pass, from a controller that has seen nothing yet, finds what the kernel has and nothing to do.
    began, third = world.loop.now, await world.command("rebalance")
    world.observer.check("converges", not _acts(third), _acts(third))
    done_at = world.controllers[-1].done_at[len(world.hosts)]
    world.observer.check("a bad host costs only itself", done_at - began < 5, done_at - began)
    for host, report in zip(world.hosts.values(), third.hosts, strict=False):
        _compare(world, host, report)


async def _release_for_new_hosts(world, report):
    """A host where a pool has never settled has no earlier revision to start in place of a rejected one."""
    held = {host.address for host in report.hosts for p in report.errors if (p.host, p.code) == (host.name, _NO_GOOD)}
    has_run = world.observer.has_run
    if names := [name for name in world.pools if not all(has_run(host, name) for host in held)]:
        for name in names:
            world.project.write_variable(name)
        world.project.save()
        await world.command("rebalance", person=1)


def _acts(report):
    steps = ((host.name, step) for host in report.hosts for step in host.steps)
    return [(host, step.action, step.pool, step.worker, step.gpus) for host, step in steps if step.action != "hold"]


async def _finish_the_job(world, job):
    observer, keys = world.observer, world.project.jobs[job]
    if world.releases.of_jobs:
        await world.command("jobs", person=0)
    report = await world.command("run", job, person=0)
    if report.code == "job_changed" if isinstance(report, FleetError) else report.jobs[0].state in _NEEDS_RETRY:
        report = await world.command("retry", job, person=0)
    observer.check("the job ends", not isinstance(report, FleetError) and report.jobs[0].state == "done", report)
    for name in [f"{job}.{number}" for number in range(keys["shards"])] + [f"{job}.then"] * ("then" in keys):
        observer.check("no task is lost", observer.finished[name], name)


def _compare(world, host, report):
    check, living = world.observer.check, host.living("worker", "adopted")
    if report.workers is None:
        check("converges", False, report)
        return
    shown = sorted((worker.pid, worker.pool, list(worker.gpus)) for worker in report.workers if worker.pid)
    check("the count is right", shown == sorted((p.pid, p.run.program, p.run.cards) for p in living), (shown, living))
    left = [child for child in host.living("child", "task") if child.run not in {p.run for p in living}]
    check("no orphans", not left, left)
    resting = [worker for worker in report.workers if worker.state in ("stopped", "finished", "failed")]
    for name, pool in world.pools.items():
        # A worker that a person stopped, or that is out of restarts, keeps its place.
        places = collections.Counter(tuple(p.run.cards) for p in living if p.run.program == name)
        places.update(worker.gpus for worker in resting if worker.pool == name)
        adopted = collections.Counter(tuple(p.run.cards) for p in host.living("adopted") if p.run.program == name)
        targets, most = _targets(host, pool), pool.get("max_per_host", 1000)
        how = (host.name, name, places, targets, most)
        # One that was started beside a sick card may lie across two groups, and has a place in each.
        held = {group: sum(n for cards, n in places.items() if _touch(cards, group)) for group in targets}
        check("converges", all(n <= max(targets[group], adopted[group]) for group, n in held.items()), how)
        check("converges", all(any(_touch(cards, group) for group in targets) for cards in places), how)
        check("converges", places.total() <= most + adopted.total(), how)
        short = [group for group, target in targets.items() if held[group] < target]
        full = places.total() >= most or not any(_has_room(world, host, cards, pool) for cards in short)
        check("converges", full, how)


def _touch(cards, group):
    return cards == group or not set(cards).isdisjoint(group)


def _targets(host, pool):
    if "per_host" in pool:
        return {(): pool["per_host"]}
    size, targets = pool.get("gpu_count", 1), {}
    for _, run in itertools.groupby(range(len(host.cards)), key=lambda index: host.cards[index].model):
        for cards in zip(*[iter(run)] * size, strict=False):
            targets[cards] = target_on(pool, host.cards[cards[0]])
    return targets


def _has_room(world, host, cards, pool):
    def spare(index):
        runs = (process.run for process in host.living("worker", "adopted") if index in process.run.cards)
        card = host.cards[index]
        return card.total_mib - card.others_mib - sum(world.pools[run.program].get("vram", 0) for run in runs)

    return all(spare(index) >= pool.get("vram", 0) for index in cards)
