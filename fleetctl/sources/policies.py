"""Giving listed hosts their idle policies."""

import collections
from collections.abc import Sequence

from msgspec.structs import replace

from fleetctl.model import Host, IdlePolicy, Rental


def with_policy(hosts: Sequence[Host], policy: IdlePolicy | None) -> list[Host]:
    """`hosts` are all of one source's. Its `keep` protects the running ones with the lowest ids."""
    if policy is None:
        return list(hosts)
    running = {host.rental for host in hosts if host.rental and not host.skipped}
    kept = set(sorted(running, key=_id_order)[: policy.keep])
    return [replace(host, idle=policy, kept=host.rental in kept) for host in hosts]


def _id_order(rental: Rental) -> tuple[int, str, str]:
    """Ids that are numbers compare as numbers."""
    return len(rental.id) if rental.id.isdigit() else 1000, rental.id, rental.provider


def agreed(hosts: Sequence[Host]) -> list[Host]:
    """Give all the entries of one rental the same policy. Where two policies differ, it only notifies."""
    policies, kept = collections.defaultdict[Rental | None, list[IdlePolicy]](list), set()
    for host in hosts:
        if host.rental and host.idle and host.idle not in policies[host.rental]:
            policies[host.rental].append(host.idle)
        kept.update([host.rental] if host.kept else [])

    def common(found: list[IdlePolicy]) -> IdlePolicy:
        paths = tuple(dict.fromkeys(path for policy in found for path in policy.collect or ()))
        return found[0] if len(found) == 1 else IdlePolicy(max(p.after_s for p in found), "notify", collect=paths)

    return [
        replace(host, idle=common(policies[host.rental]), kept=host.rental in kept) if policies[host.rental] else host
        for host in hosts
    ]
