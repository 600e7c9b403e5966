"""Selectors: which hosts to contact, which workers are meant, and whether each selector matched anything."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from typing import TypeVar

from fleetctl.errors import UsageError
from fleetctl.inventory.selectors import host_matches, names_of, split
from fleetctl.model import Host, ObservedTask, ObservedWorker, Occupant, Snapshot
from fleetctl.plan.names import stem
from fleetctl.plan.pools import on_model
from fleetctl.text import nearest

OneOrMore = str | Sequence[str] | None
_Occupant = TypeVar("_Occupant", bound=Occupant)


def _several(value: OneOrMore) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value or ())


def _could_name_a_worker_of(selector: str, host: Host) -> bool:
    literal = re.split(r"[*?\[]", selector)[0]
    if literal != selector:
        return literal.startswith(host.name) or host.name.startswith(literal)
    rest = selector.removeprefix(stem(host.name))
    return rest != selector and re.fullmatch(r"[a-z]{1,3}|-?pid\d+", rest) is not None


class Selection:
    def __init__(self, selectors: Iterable[str] = (), pool: OneOrMore = None, gpu: OneOrMore = None) -> None:
        self.selectors = tuple(dict.fromkeys(selectors))
        self.included, self.excluded = split(self.selectors)
        self.pools = _several(pool)
        self.models = _several(gpu)
        self._for_hosts: list[str] = []
        self.for_workers: list[str] = []
        self.unmatched: list[str] = []
        """An exclusion is listed with its `!`."""
        self._against_hosts: list[str] = []
        self.against_workers: list[str] = []
        self._leaves_nothing = False
        self._unseen_pools = list(self.pools)
        self._unseen_models = list(self.models)
        self._names: set[str] = set()
        self.workers_only = False
        """The command acts on workers, so a selector that matches only tasks is a mistake."""
        self._tasks: dict[str, ObservedTask] = {}

    def choose(self, hosts: Sequence[Host], pools: Iterable[str], workers: bool = True) -> list[Host]:
        """The hosts to contact. A worker's name usually tells its host; if it does not, all are asked."""
        self._for_hosts = [s for s in self.included if any(host_matches(host, s) for host in hosts)]
        self._against_hosts = [s for s in self.excluded if any(host_matches(host, s) for host in hosts)]
        matched = {*self._for_hosts, *(f"!{selector}" for selector in self._against_hosts)}
        self.unmatched = [s for s in self.selectors if s not in matched]
        of_workers = [s for s in self.unmatched if workers and not s.removeprefix("!").startswith("tag:")]
        self.for_workers, self.against_workers = split(of_workers)
        self._known_pools = list(pools)
        self._unseen_pools = [name for name in self.pools if name not in self._known_pools]
        self._names = names_of(hosts)
        if len(of_workers) < len(self.unmatched):
            self.unmatched = [s for s in self.unmatched if s not in of_workers]
            return []
        asked: set[str] = set()
        for selector in of_workers:
            likely = [host for host in hosts if _could_name_a_worker_of(selector.removeprefix("!"), host)]
            if likely and all(map(self.excludes, likely)):
                # Whatever it names is left out with its host, which is not contacted to find out.
                self.unmatched.remove(selector)
            elif selector in self.for_workers:
                asked.update(host.name for host in likely or (host for host in hosts if not host.skipped))
        chosen = [host for host in hosts if self.whole(host) or (host.name in asked and not self.excludes(host))]
        self._leaves_nothing = bool(self.excluded) and not chosen
        return chosen

    def excludes(self, host: Host) -> bool:
        return any(host_matches(host, selector) for selector in self._against_hosts)

    def spares(self, worker: str) -> bool:
        """Whether an exclusion matches this worker's name."""
        return any(fnmatch.fnmatchcase(worker, selector) for selector in self.against_workers)

    def whole(self, host: Host) -> bool:
        """Whether the host itself is selected, and not only some of its workers."""
        included = not self.included or any(host_matches(host, selector) for selector in self._for_hosts)
        return included and not self.excludes(host)

    def names(self, worker: str) -> bool:
        """Whether a selector matches this worker's name."""
        return any(fnmatch.fnmatchcase(worker, selector) for selector in self.for_workers)

    def workers(self, host: Host, snapshot: Snapshot) -> list[ObservedWorker]:
        return self._selected(snapshot.workers, host, snapshot)

    def tasks(self, host: Host, snapshot: Snapshot) -> list[ObservedTask]:
        return self._selected(snapshot.tasks, host, snapshot)

    def _selected(self, occupants: Iterable[_Occupant], host: Host, snapshot: Snapshot) -> list[_Occupant]:
        if self.excludes(host):
            return []
        whole = self.whole(host)
        return [
            worker
            for worker in occupants
            if (whole or self.names(worker.name))
            and not self.spares(worker.name)
            and (not self.pools or worker.pool in self.pools)
            and (snapshot.gpus is None or on_model(worker.gpus, snapshot, self.models))
        ]

    def shows(self, host: Host, snapshot: Snapshot) -> bool:
        """Whether the host has anything that is selected, and so belongs in the report."""
        if not self.whole(host):
            return bool(self.workers(host, snapshot) or self.tasks(host, snapshot))
        return snapshot.gpus is None or on_model([gpu.index for gpu in snapshot.gpus], snapshot, self.models)

    def note(self, snapshot: Snapshot) -> None:
        """Mark the selectors, pools and models that this host matches."""
        occupants = snapshot.workers if self.workers_only else (*snapshot.workers, *snapshot.tasks)
        if self.workers_only:
            self._tasks |= {task.name: task for task in snapshot.tasks}
        self.note_names([occupant.name for occupant in occupants])
        pools = {occupant.pool for occupant in occupants}
        gpus = [gpu.index for gpu in snapshot.gpus or ()]
        self._unseen_pools = [name for name in self._unseen_pools if name not in pools]
        self._unseen_models = [model for model in self._unseen_models if not on_model(gpus, snapshot, [model])]

    def note_names(self, names: Sequence[str]) -> None:
        """Mark the selectors that these workers or tasks match."""
        if self.unmatched:
            self._names.update(names)
            self.unmatched = [s for s in self.unmatched if not fnmatch.filter(names, s.removeprefix("!"))]

    def mismatch(self) -> UsageError | None:
        """The error for a selector that matched nothing."""
        for name, task in self._tasks.items():
            if task.pool in self._unseen_pools or any(fnmatch.fnmatchcase(name, s) for s in self.unmatched):
                fix = f"`fleetctl cancel {task.pool}` stops its job" if task.owner else "end it in its own terminal"
                return UsageError("usage", f"{name} is a task, and not a worker", fix)
        if self.unmatched:
            selector = self.unmatched[0].removeprefix("!")
            sign = "!" if self.unmatched[0].startswith("!") else ""
            near = nearest(selector, self._names)
            fix = f"did you mean {sign}{near}?" if near else "see the names with `fleetctl hosts` or `fleetctl ps`"
            what = "host or worker" if selector in (*self.for_workers, *self.against_workers) else "host"
            return UsageError("no_match", f"no {what} matches {'the exclusion ' if sign else ''}{sign}{selector}", fix)
        if self._leaves_nothing:
            return UsageError("no_match", "the exclusions leave no host", "take one out, or select more")
        if self._unseen_pools:
            fix = f"the inventory has {', '.join(self._known_pools) or 'none'}"
            return UsageError("no_match", f"there is no pool {self._unseen_pools[0]}", fix)
        if self._unseen_models:
            fix = "give the whole model, as `fleetctl gpus` shows it"
            return UsageError("no_match", f"no GPU matches {self._unseen_models[0]}", fix)
        return None
