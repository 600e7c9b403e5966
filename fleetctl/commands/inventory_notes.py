"""Notes on parts of the inventory that are valid, but may not do what their writer meant."""

from collections.abc import Iterator

from fleetctl.inventory.gpu_names import covers
from fleetctl.inventory.notes import notes_on_program
from fleetctl.inventory.program import host_matches
from fleetctl.session.session import Session


def notes_on_inventory(session: Session, thorough: bool = False) -> list[str]:
    """Text that may well be meant as it is gets its note only in a dry run, or if the check is `thorough`."""
    inventory = session.inventory
    programs = (*inventory.pools, *inventory.jobs) if thorough else inventory.pools if session.dry_run else ()
    return [*_on_gpu_keys(session, thorough), *(note for program in programs for note in notes_on_program(program))]


def _on_gpu_keys(session: Session, thorough: bool) -> Iterator[str]:
    read = [(v.host, v.snapshot.gpus) for v in session.visits if v.snapshot and v.snapshot.gpus is not None]
    models = {(gpu.name or "", gpu.total_mib) for _, gpus in read for gpu in gpus}
    all_read = len(read) == sum(not host.skipped for host in session.listing.hosts)
    for pool in session.inventory.pools if read else ():
        for key in pool.per_gpu or ():
            if key == "default" or any(covers(key, *model) for model in models):
                continue
            # A host may be named after its GPU, so only the hosts whose GPUs were read count.
            if any(host_matches(host, key) or key in host.tags for host, _ in read):
                yield (
                    f"In {pool.name}, the key {key} of `per_gpu` is ignored: it names hosts, and keys are GPU models. "
                    "To give some hosts their own count, add a pool for them with `hosts`."
                )
            elif thorough and all_read and not session.inventory.sources and "default" in (pool.per_gpu or ()):
                yield f"In {pool.name}, the key {key} of `per_gpu` matches no GPU of the fleet."
