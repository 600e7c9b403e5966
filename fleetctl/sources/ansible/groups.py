"""An inventory's groups and their members, and the order in which groups' variables apply to a host."""

import graphlib
import re
from collections.abc import Iterator

from fleetctl.inventory.hosts import MAX_RANGE
from fleetctl.sources.ansible.connection import PRIORITY, Value, Variables
from fleetctl.sources.ansible.patterns import expand
from fleetctl.sources.entries import check_totals, error_at

MAX_DEPTH = 32
MAX_GROUPS_OF_HOST = 256


class Member:
    """A host or a group."""

    def __init__(self, where: str) -> None:
        self.where = where
        self.variables: Variables = {}
        self.parents: dict[str, str] = {}
        """The groups that it belongs to, each with the location that says so."""


class Groups:
    def __init__(self, origin: str) -> None:
        self.groups = {"all": Member(origin), "ungrouped": Member(origin)}
        self.hosts: dict[str, Member] = {}
        self._mentions = 0

    def group(self, name: str, where: str) -> Member:
        if len(self.groups) > MAX_RANGE:
            raise error_at(where, f"there are more than {MAX_RANGE:,} groups", "list a part of the inventory")
        return self.groups.setdefault(name, Member(where))

    def add_hosts(self, pattern: str, group: str, variables: Variables, where: str) -> None:
        names, port = expand(pattern, where)
        for name in names:
            if name not in self.hosts:
                self.hosts[name] = Member(where)
                # Ansible uses a `:port` only from the first mention of a host.
                if port:
                    self.hosts[name].variables["ansible_port"] = Value(port, where)
            self.hosts[name].variables.update(variables)
            self.hosts[name].parents[group] = where
        self._mentions += len(names)
        check_totals(len(self.hosts), self._mentions, where)

    def hosts_with_groups(self) -> Iterator[tuple[str, Member, list[str]]]:
        """Yield each host with all its groups. Later groups override earlier ones: by depth, priority and then name."""
        ranks = {name: (depth, self._priority(name), name) for name, depth in self._depths().items()}
        for name, host in self.hosts.items():
            found = {"all"}
            pending = list(host.parents.keys() - {"all", "ungrouped"}) or ["ungrouped"]
            while pending:
                if (group := pending.pop()) not in found:
                    found.add(group)
                    pending += self.groups[group].parents
                if len(found) > MAX_GROUPS_OF_HOST:
                    raise error_at(host.where, f"this host is in more than {MAX_GROUPS_OF_HOST} groups", "use fewer")
            yield name, host, sorted(found, key=ranks.__getitem__)

    def _depths(self) -> dict[str, int]:
        parents = {name: [*group.parents, "all"] for name, group in self.groups.items()}
        parents["all"] = list(self.groups["all"].parents)
        try:
            order = list(graphlib.TopologicalSorter(parents).static_order())
        except graphlib.CycleError as error:
            cycle = error.args[1]
            where = self.groups[cycle[-1]].parents.get(cycle[-2]) or self.groups[cycle[-1]].where
            cause = f"a group is among its own children: {' > '.join(cycle)[:200]}"
            raise error_at(where, cause, "remove one of these children") from None
        depths: dict[str, int] = {}
        for name in order:
            depths[name] = max((depths[parent] + 1 for parent in parents[name]), default=0)
            if depths[name] > MAX_DEPTH:
                raise error_at(self.groups[name].where, f"groups are nested more than {MAX_DEPTH} deep", "flatten them")
        return depths

    def _priority(self, name: str) -> int:
        text, where = self.groups[name].variables.get(PRIORITY, Value("1", ""))
        if text is None or not re.fullmatch(r"-?[0-9]{1,9}", text):
            raise error_at(where, f"{PRIORITY} is not a whole number", "write its value out")
        return int(text)
