"""Notes on parts of the inventory that are valid, but may not do what their writer meant."""

from collections.abc import Iterator

from fleetctl.inventory.gpu_names import covers
from fleetctl.inventory.notes import notes_on_exclusions, notes_on_program
from fleetctl.inventory.selectors import host_matches, selects
from fleetctl.session.session import Session
from fleetctl.text import some


def notes_on_inventory(session: Session, thorough: bool = False) -> list[str]:
    """Text that may well be meant as it is gets its note only in a dry run, or if the check is `thorough`."""
    inventory = session.inventory
    programs = (*inventory.pools, *inventory.jobs) if thorough else inventory.pools if session.dry_run else ()
    on_text = (note for program in programs for note in notes_on_program(program))
    return [*_on_exclusions(session, thorough), *_on_overrides(session), *_on_gpu_keys(session, thorough), *on_text]


def _on_exclusions(session: Session, thorough: bool) -> Iterator[str]:
    for program in (*session.inventory.pools, *(session.inventory.jobs if thorough else ())):
        yield from notes_on_exclusions(program, session.listing.hosts)


def _on_overrides(session: Session) -> Iterator[str]:
    if session.listing.problems:
        return  # A host may be missing only from the listing.
    for pool in (pool for pool in session.inventory.pools if pool.overrides):
        hosts = list(filter(pool.runs_on, session.listing.hosts))
        for override in pool.overrides:
            if not any(selects(override.hosts, host) for host in hosts):
                named = some(override.hosts) or "no hosts"
                yield f"In {pool.name}, the override for {named} matches no host of the pool."


def _on_gpu_keys(session: Session, thorough: bool) -> Iterator[str]:
    read = [(v.host, v.snapshot.gpus) for v in session.visits if v.snapshot and v.snapshot.gpus is not None]
    models = {(gpu.name or "", gpu.total_mib) for _, gpus in read for gpu in gpus}
    all_read = len(read) == sum(not host.skipped for host in session.listing.hosts)
    for pool in session.inventory.pools if read else ():
        written = [pool.per_gpu or {}, *(override.targets for override in pool.overrides)]
        for key in dict.fromkeys(key for targets in written for key in targets):
            if key == "default" or any(covers(key, *model) for model in models):
                continue
            # A host may be named after its GPU, so only the hosts whose GPUs were read count.
            if any(host_matches(host, key) or key in host.tags for host, _ in read):
                yield (
                    f"In {pool.name}, the key {key} of `per_gpu` is ignored: it names hosts, and keys are GPU models. "
                    "To give some hosts their own count, list them under `overrides`."
                )
            elif thorough and all_read and not session.inventory.sources and "default" in (pool.per_gpu or ()):
                yield f"In {pool.name}, the key {key} of `per_gpu` matches no GPU of the fleet."
