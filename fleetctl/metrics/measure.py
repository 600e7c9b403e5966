"""The metrics' values, from a finished pass and its report."""

from fleetctl.metrics.catalog import Metric
from fleetctl.metrics.samples import Samples
from fleetctl.plan.pools import plan
from fleetctl.plan.slots import Slot
from fleetctl.report import Gpu, HostReport, Report, Worker
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit

_WORKER_STATES = ("starting", "running", "stopping", "backoff", "finished", "failed", "stopped", "lost")


def measure(session: Session, report: Report) -> Samples:
    samples = Samples()
    samples.set(Metric.LAST_PASS_TIMESTAMP_SECONDS, (), round(session.clock.time(), 3))
    samples.set(Metric.LISTING_UP, (), not session.listing.problems)
    for problem in report.errors:
        samples.add(Metric.PROBLEMS, (problem.code,), 1)
    listed_twice = {problem.host for problem in report.errors if problem.code == "duplicate_host"}
    for host in report.hosts:
        if host.state != "skipped":
            # Two machines that share a name are both billed. One machine with two names is billed once.
            samples.add(
                Metric.HOST_USD_PER_HOUR, (host.name,), None if host.name in listed_twice else host.usd_per_hour
            )
            measure_host(samples, host)
    for pool, backlog in session.backlogs.items():
        if pool in (session.selection.pools or [pool]):
            samples.set(Metric.POOL_BACKLOG, (pool,), backlog)
    # Without the whole listing, nothing could say how many hosts a total lacks.
    if not session.listing.problems:
        _pools(samples, session, report)
    return samples


def _bytes(mib: int | None) -> int | None:
    return None if mib is None else mib << 20


def _per_second(per_hour: float | None) -> float | None:
    return None if per_hour is None else per_hour / 3600


def measure_host(samples: Samples, host: HostReport) -> None:
    labels = (host.name,)
    # A host that is only listed has neither answered nor failed yet.
    samples.set(Metric.HOST_UP, labels, None if host.state == "listed" else host.state == "up")
    samples.set(Metric.HOST_DRAINED, labels, host.drained)
    if host.limit:
        samples.set(Metric.HOST_LIMITED, (host.name, host.limit), 1)
    if host.cpu:
        samples.set(Metric.HOST_CPU_CORES, labels, host.cpu.cores)
        samples.set(Metric.HOST_CPU_USED_CORES, labels, host.cpu.used)
    if host.memory:
        samples.set(Metric.HOST_MEMORY_TOTAL_BYTES, labels, _bytes(host.memory.total_mib))
        samples.set(Metric.HOST_MEMORY_USED_BYTES, labels, _bytes(host.memory.used_mib))
    for rate in host.rates or ():
        samples.set(Metric.HOST_UNITS_PER_SECOND, (host.name, rate.pool), _per_second(rate.per_hour))
        samples.set(Metric.HOST_UNITS_PER_USD, (host.name, rate.pool), rate.per_usd)
    for gpu in host.gpus or ():
        _gpu(samples, host, gpu)
    for worker in host.workers or ():
        _worker(samples, host, worker)
    for task in host.tasks or ():
        samples.add(Metric.TASKS, (host.name, task.pool, task.state), 1)


def _gpu(samples: Samples, host: HostReport, gpu: Gpu) -> None:
    labels = (host.name, gpu.index, gpu.model)
    samples.set(Metric.GPU_USABLE, labels, gpu.problem is None)
    samples.set(Metric.GPU_IDLE, labels, gpu.idle)
    samples.set(Metric.GPU_MEMORY_TOTAL_BYTES, labels, _bytes(gpu.total_mib))
    samples.set(Metric.GPU_MEMORY_USED_BYTES, labels, _bytes(gpu.used_mib))
    samples.set(Metric.GPU_UTILIZATION_RATIO, labels, None if gpu.util is None else gpu.util / 100)
    samples.set(Metric.GPU_POWER_WATTS, labels, gpu.power_w)
    samples.set(Metric.GPU_TEMPERATURE_CELSIUS, labels, gpu.temp_c)


def _worker(samples: Samples, host: HostReport, worker: Worker) -> None:
    labels = (host.name, worker.name, worker.pool)
    samples.set(Metric.WORKER_RUNNING, labels, worker.state in ("starting", "running"))
    samples.set(Metric.WORKER_UNITS_PER_SECOND, labels, _per_second(worker.per_hour))
    # Nothing records what an adopted worker was started from, or how often.
    if not worker.adopted:
        samples.set(Metric.WORKER_OUTDATED, labels, worker.outdated)
        samples.set(Metric.WORKER_RESTARTS_TOTAL, labels, worker.restarts)


def _pools(samples: Samples, session: Session, report: Report) -> None:
    """Workers and targets come from the same hosts, so a host that was not read never looks like a shortfall."""
    pools = [pool for pool in session.inventory.pools if pool.name in (session.selection.pools or [pool.name])]
    for pool in pools:
        samples.set(Metric.POOL_UNREAD_HOSTS, (pool.name,), 0)
    for visit in session.visits:
        if (snapshot := visit.snapshot) is None:
            for pool in pools:
                if visit.state != "skipped" and pool.runs_on(visit.host):
                    samples.add(Metric.POOL_UNREAD_HOSTS, (pool.name,), 1)
        elif session.selection.shows(visit.host, snapshot):
            planned = plan(session.inventory.pools, visit.host, snapshot, session.goal(visit.host))
            for name, slots in planned.slots.items():
                _slots(samples, visit, name, slots)
    for row in report.summary:
        labels = (row.pool, row.model)
        samples.set(Metric.POOL_UNITS_PER_SECOND, labels, _per_second(row.per_hour))
        samples.set(Metric.POOL_UNITS_PER_USD, labels, row.per_usd)
        samples.set(Metric.POOL_USD_PER_HOUR, labels, row.usd_per_hour)
        samples.set(Metric.POOL_ETA_SECONDS, (row.pool,), row.eta_s)
        samples.set(Metric.POOL_USD_TO_FINISH, (row.pool,), row.usd_to_finish)


def _slots(samples: Samples, visit: Visit, pool: str, slots: list[Slot]) -> None:
    """Add one host's part of a pool to the totals."""
    uncounted = visit.snapshot is None or pool in visit.snapshot.uncounted
    samples.add(Metric.POOL_UNREAD_HOSTS, (pool,), uncounted or any(slot.wanted is None for slot in slots))
    if uncounted:
        return
    for slot in slots:
        if slot.wanted is not None and (slot.model or slot.wanted or slot.present):
            samples.add(Metric.WORKERS_TARGET, (pool, slot.model), slot.wanted)
            for state in _WORKER_STATES:
                samples.add(Metric.WORKERS, (pool, slot.model, state), 0)
    # A worker that spans two slots is in both.
    for model, state in {w.name: (slot.model, w.state) for slot in slots for w in slot.workers}.values():
        samples.add(Metric.WORKERS, (pool, model, state), 1)
