"""Names for shell completion.

Completion must not wait for a provider or a host, so the names come from the inventory and a cache of the last report.
"""

import contextlib
import hashlib
import json
from pathlib import Path

from fleetctl import files, inventory
from fleetctl.errors import FleetError
from fleetctl.report import Report


def _cache_file(inventory_path: Path) -> Path:
    return files.cache_folder() / "names" / hashlib.sha256(bytes(inventory_path)).hexdigest()[:16]


def remember_names(inventory_path: Path, report: Report) -> None:
    """Cache the names in a report on the whole fleet."""
    hosts = [host for host in report.hosts if host.state != "skipped"]
    names = {
        "hosts": [host.name for host in hosts] + [f"tag:{tag}" for host in hosts for tag in host.tags],
        "workers": [worker.name for host in hosts for worker in host.workers or ()],
        "models": [gpu.model for host in hosts for gpu in host.gpus or () if gpu.model],
    }
    with contextlib.suppress(OSError):
        path = _cache_file(inventory_path)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(json.dumps(names))


def _stored_jobs(inventory_path: Path) -> list[str]:
    from fleetctl.store import jobs

    with contextlib.suppress(FleetError):
        if jobs.exists():
            with contextlib.closing(jobs.JobStore(inventory_path, wait_s=0.2)) as store:
                return [entry.label for entry in store.jobs()]
    return []


def known_names(kind: str, inventory_option: str | None) -> list[str]:
    """The names of one kind: hosts, workers, selectors, models, pools, jobs or secrets."""
    try:
        spec = inventory.load(inventory_option)
    except FleetError:
        return []
    names: dict[str, list[str]] = {"hosts": [], "workers": [], "models": []}
    with contextlib.suppress(OSError, ValueError):
        names |= json.loads(_cache_file(spec.path).read_text())
    names["hosts"] += [host.name for host in spec.hosts]
    names["selectors"] = names["hosts"] + names["workers"]
    names["pools"] = [pool.name for pool in spec.pools]
    names["jobs"] = [job.name for job in spec.jobs] + (_stored_jobs(spec.path) if kind == "jobs" else [])
    names["secrets"] = spec.secret_names()
    return sorted(set(names[kind]))
