"""The Report that the commands on hosts and workers return."""

import collections
from collections.abc import Iterator

from msgspec.structs import replace

from fleetctl.commands.inventory_notes import notes_on_inventory
from fleetctl.inventory.gpu_names import short_name
from fleetctl.model import ObservedGpu, ObservedTask, ObservedWorker, Occupant, Snapshot
from fleetctl.plan.names import name_order
from fleetctl.plan.pools import Goal, is_outdated, on_model, plan
from fleetctl.plan.revisions import proven_instead, rejects
from fleetctl.plan.room import Room, unusable
from fleetctl.plan.slots import UNKNOWN, Slot
from fleetctl.plan.subjects import subjects
from fleetctl.report import Cpu, Gpu, GpuHolder, HostReport, Memory, Report, Worker
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.telemetry.forecast import with_forecasts
from fleetctl.telemetry.host_rates import far_behind, host_rates
from fleetctl.telemetry.idle import gpu_is_idle
from fleetctl.telemetry.limits import limit_of
from fleetctl.telemetry.notes import disk_notes, gpu_notes
from fleetctl.telemetry.rates import progress_notes
from fleetctl.telemetry.summary import summarise
from fleetctl.text import some

Slots = dict[str, list[Slot]]
"""By pool."""


def report_of(session: Session) -> Report:
    """Describe a finished pass. This changes nothing, here or on a host."""
    hosts, problems = [], list(session.problems)
    by_model: dict[tuple[str, str | None], list[tuple[Visit, Slot]]] = collections.defaultdict(list)
    for visit in session.visits:
        snapshot, slots = visit.snapshot, Slots()
        if snapshot and not session.selection.shows(visit.host, snapshot) and not visit.steps:
            continue
        if snapshot:
            slots = plan(session.inventory.pools, visit.host, snapshot, session.goal(visit.host)).slots
        else:
            slots = _billed_slots(session, visit)
        for pool, slot in ((pool, slot) for pool, found in slots.items() for slot in found):
            if slot.model or slot.wanted or slot.present:
                by_model[pool, slot.model].append((visit, slot))
        hosts.append(_host(session, visit, slots))
        problems += session.problems_of(visit)
    behind = far_behind({key: [(visit.host.name, slot) for visit, slot in found] for key, found in by_model.items()})
    pools = list(session.pools)
    keys = sorted(by_model, key=lambda key: (pools.index(key[0]), key[1] or ""))
    return Report(
        ok=not problems,
        dry_run=session.dry_run,
        errors=tuple(problems),
        hosts=tuple(replace(host, behind=behind[host.name]) if host.name in behind else host for host in hosts),
        notes=(
            *_unmatched_pools(session),
            *_host_notes(session),
            *progress_notes(session),
            *gpu_notes(session.visits),
            *disk_notes(session.visits),
            *notes_on_inventory(session),
        ),
        summary=with_forecasts(session, [summarise(*key, by_model[key]) for key in keys]),
    )


def _unmatched_pools(session: Session) -> tuple[str, ...]:
    listing = session.listing
    unmatched = (
        f"The pool {pool.name} is for {', '.join(pool.hosts or ['no hosts'])}, which matches no host."
        for pool in session.inventory.pools
        if pool.hosts is not None and not listing.problems and not any(map(pool.runs_on, listing.hosts))
    )
    rejections = (
        f"The inventory's revision {revision} of the pool {name} is rejected. New workers run the last good one until"
        f" you change the pool or its files, or run `fleetctl restart --pool {name}`.{_on_old_secrets(session, name)}"
        for name, revision in _rejected(session)
    )
    of_hosts = (note for visit in session.visits for note in visit.notes)
    return tuple(dict.fromkeys([*unmatched, *rejections, *_unproven(session), *session.notes, *of_hosts]))


def _on_old_secrets(session: Session, pool: str) -> str:
    workers = ((visit, w) for visit in session.visits if visit.snapshot for w in visit.snapshot.workers)
    if not any(w.pool == pool and w.present and w.name in visit.old_secrets for visit, w in workers):
        return ""
    commands = f"`fleetctl stop --pool {pool}`, then `fleetctl top-up --pool {pool}`"
    return f" To give its workers a changed secret without trying that revision, run {commands}."


def _unproven(session: Session) -> Iterator[str]:
    """Notes on workers that finished without ever settling, where those of an earlier revision did settle."""
    names = collections.defaultdict[tuple[str, str], list[str]](list)
    for visit in session.visits:
        for worker in session.selection.workers(visit.host, visit.snapshot) if visit.snapshot else ():
            pool, revision = worker.pool or "", worker.revision or ""
            unproven = visit.snapshot and revision and proven_instead(visit.snapshot, pool, revision)
            if worker.state == "finished" and unproven and (pool, revision) not in session.proven:
                names[pool, revision].append(worker.name)
    for (pool, revision), finished in names.items():
        yield (
            f"{some(sorted(finished, key=name_order), 3)} finished on revision {revision} of the pool {pool}, which has"
            " never kept running, though an earlier one has. Unless the work has run out, correct it, or go back with"
            f" `fleetctl rollback --pool {pool}`."
        )


def _rejected(session: Session) -> Iterator[tuple[str, str]]:
    """The pools whose revision in the inventory is rejected, everywhere or on a host that was counted."""
    for name, verdicts in session.verdicts.items():
        if not verdicts or name not in session.pool_files.revisions:
            continue
        pool, shared = session.pools[name], session.pool_files.revisions[name]
        if rejects(verdicts, shared, pool):
            yield name, shared
            continue
        for visit in (visit for visit in session.visits if visit.snapshot and pool.runs_on(visit.host)):
            revision = shared + pool.on(visit.host).revision_suffix
            if any(rejects(verdicts, subject, pool) for subject in subjects(revision, visit.snapshot, name)):
                yield name, revision


def _host_notes(session: Session) -> list[str]:
    """What the hosts, and the shells of setups and workers, reported. A note that many have in common is given once."""
    sources: dict[str, list[str]] = collections.defaultdict(list)
    for visit in session.visits:
        for note in dict.fromkeys([*visit.notes, *(visit.snapshot.notes if visit.snapshot else ())]):
            sources[note].append(visit.host.name)
        if visit.snapshot and visit.snapshot.tuning:
            sources["`tune` is trying counts of workers here, and will restore them."].append(visit.host.name)
        for worker in session.selection.workers(visit.host, visit.snapshot) if visit.snapshot else ():
            for note in worker.notes:
                sources[f"In the pool {worker.pool}, {note}."].append(worker.name)
    return [f"{some(sorted(names, key=name_order), 3)}: {note}" for note, names in sources.items()]


def _billed_slots(session: Session, visit: Visit) -> Slots:
    """A host that could not be counted is still billed, so its price goes into the summary under an unknown model."""
    host, selection = visit.host, session.selection
    listed_twice = any(problem.code == "duplicate_host" for problem in visit.problems)
    if visit.state not in ("unreachable", "error", "busy") or not host.usd_per_hour or listed_twice:
        return {}
    if selection.models or not selection.whole(host):
        return {}  # Nothing shows whether the selection includes it.
    pools = (pool.name for pool in session.inventory.pools if pool.runs_on(host))
    return {name: [Slot(model=UNKNOWN, wanted=None)] for name in pools if name in (selection.pools or [name])}


def _host(session: Session, visit: Visit, slots: Slots) -> HostReport:
    host, snapshot = visit.host, visit.snapshot
    gpus = workers = tasks = rates = None
    reason = visit.reason
    if snapshot:
        chosen = sorted(session.selection.workers(host, snapshot), key=lambda worker: name_order(worker.name))
        goal = replace(session.goal(host), old_secrets=visit.old_secrets)
        workers = tuple(_worker(goal, worker) for worker in chosen)
        listed = sorted(session.selection.tasks(host, snapshot), key=lambda task: name_order(task.name))
        tasks = tuple(_task(task) for task in listed)
        rates = host_rates(
            host, snapshot, {name: found for name, found in slots.items() if session.pools[name].progress}
        )
        reason = snapshot.gpus_problem.message if snapshot.gpus_problem else None
    if snapshot and snapshot.gpus is not None:
        room = Room(snapshot, session.inventory.vram_by_pool(host))
        shown = (gpu for gpu in snapshot.gpus if on_model([gpu.index], snapshot, session.selection.models))
        gpus = tuple(_gpu(gpu, room, slots) for gpu in shown)
    address, port, user = visit.endpoint
    return HostReport(
        name=host.name,
        address=address,
        port=port,
        user=user,
        tags=host.tags,
        usd_per_hour=host.usd_per_hour,
        state=visit.state,
        reason=reason,
        drained=snapshot.drained if snapshot else None,
        gpus=gpus,
        workers=workers,
        tasks=tasks,
        steps=tuple(visit.steps),
        gpu_count=len(snapshot.gpus) if snapshot and snapshot.gpus is not None else None,
        source=host.source,
        listed_gpus=host.listed_gpus,
        rental=host.rental,
        rates=rates,
        limit=limit_of(snapshot) if snapshot else None,
        cpu=_cpu(snapshot) if snapshot else None,
        memory=_memory(snapshot) if snapshot else None,
    )


def _cpu(snapshot: Snapshot) -> Cpu | None:
    cores, used = snapshot.cores, snapshot.used_cores
    return Cpu(cores=round(cores, 2), used=used and round(used, 2)) if cores else None


def _memory(snapshot: Snapshot) -> Memory | None:
    total, used = snapshot.total_memory_mib, snapshot.used_memory_mib
    return None if total is None or used is None else Memory(total_mib=total, used_mib=used)


def _gpu(gpu: ObservedGpu, room: Room, slots: Slots) -> Gpu:
    wanted = [slot.wanted for found in slots.values() for slot in found if gpu.index in slot.gpus]
    return Gpu(
        idle=gpu_is_idle(gpu, room.running(gpu.index)),
        index=gpu.index,
        shared_memory=gpu.shared,
        running=room.running(gpu.index),
        uuid=gpu.uuid,
        model=gpu.name and short_name(gpu.name),
        total_mib=gpu.total_mib,
        used_mib=gpu.used_mib,
        util=gpu.util,
        power_w=gpu.power_w and round(gpu.power_w, 1),
        temp_c=gpu.temp_c,
        problem=str(why) if (why := unusable(gpu)) else None,
        others=None if gpu.others is None else tuple(GpuHolder(o.user, o.program, o.used_mib) for o in gpu.others),
        others_mib=room.others_mib(gpu.index),
        target=None if None in wanted else sum(filter(None, wanted)),
    )


def _occupant(occupant: Occupant) -> Worker:
    return Worker(
        name=occupant.name,
        pool=occupant.pool,
        gpus=occupant.actual_gpus,
        state=occupant.state,
        pid=occupant.pid,
        port=occupant.port,
        adopted=False,
        outdated=False,
        restarts=occupant.restarts,
        exit_code=occupant.exit_code,
        age_s=occupant.age_s and round(occupant.age_s, 1),
        used_mib=occupant.used_mib,
        revision=occupant.revision,
    )


def _worker(goal: Goal, worker: ObservedWorker) -> Worker:
    outdated, rate = is_outdated(worker, goal), worker.per_hour
    return replace(_occupant(worker), adopted=worker.adopted, outdated=outdated, per_hour=rate and round(rate, 2))


def _task(task: ObservedTask) -> Worker:
    state = "running" if task.present else {"finished": "done", "stopped": "cancelled"}.get(task.state, task.state)
    return replace(_occupant(task), state=state)
