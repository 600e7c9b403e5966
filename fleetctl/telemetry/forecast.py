"""How long a pool's backlog will take, and what it will cost."""

from collections.abc import Sequence

from msgspec.structs import replace

from fleetctl.report import Summary
from fleetctl.session.session import Session


def _whole_rate(session: Session, pool: str) -> float | None:
    """Units an hour over all of the pool's workers. It is None unless the pass has seen each of them, with a rate."""
    selection, counted = session.selection, {visit.host.name: visit.snapshot for visit in session.visits}
    if session.listing.problems or selection.models or selection.against_workers:
        return None
    for host in session.listing.hosts:
        snapshot = counted.get(host.name)
        seen = snapshot is not None and selection.whole(host) and pool not in snapshot.uncounted
        if not seen and not host.skipped and session.pools[pool].runs_on(host):
            return None
    workers = (worker for snapshot in counted.values() if snapshot for worker in snapshot.workers)
    rates = [worker.per_hour for worker in workers if worker.pool == pool and worker.running]
    return None if None in rates else sum(filter(None, rates))


def with_forecasts(session: Session, rows: Sequence[Summary]) -> tuple[Summary, ...]:
    """The figures are the whole pool's, so each of its rows gets the same ones."""
    for pool, backlog in session.backlogs.items():
        hours = usd = 0.0 if backlog == 0 else None
        if backlog and (rate := _whole_rate(session, pool)):
            prices = [row.usd_per_hour for row in rows if row.pool == pool]
            hours = backlog / rate
            usd = None if None in prices else round(hours * sum(filter(None, prices)), 4)
        eta_s = None if hours is None else round(hours * 3600, 1)
        rows = [
            replace(row, backlog=backlog, eta_s=eta_s, usd_to_finish=usd) if row.pool == pool else row for row in rows
        ]
    return tuple(rows)
