"""Writing counts into an inventory, and leaving its comments, layout and encoding as they are."""

import codecs
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import yaml
from msgspec import Struct

from fleetctl import files
from fleetctl.errors import FleetError
from fleetctl.inventory.counts import MAX_WORKERS
from fleetctl.inventory.document import Node, parse
from fleetctl.inventory.gpu_names import covers, identify
from fleetctl.inventory.hosts import safe_name
from fleetctl.inventory.pool import Pool, read_pool
from fleetctl.inventory.splicing import Splicer, Unsafe, data_of, flow
from fleetctl.model import Host

_NAME = "the inventory"
_SPARE_STEPS = 200
"""How many edits may go into keeping the aliases of changed values as they were."""
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
Data = dict[str, Any]


class Count(Struct, frozen=True):
    model: str | None
    """A GPU model as hosts report it, or None for a `per_host` pool."""
    hosts: tuple[str, ...] | None
    """The names of the hosts that get it as an override, or None for the pool's own count."""
    count: int


def with_counts(original: bytes, pool: str, counts: Sequence[Count]) -> bytes:
    """The inventory with these counts in a pool. It is returned unchanged if it has them already.

    Whatever shares a changed value through an anchor keeps its old value, which is written in at that place. A pool's
    own count leaves its overrides alone, so those still win on their hosts. Raises FleetError if it cannot be done.
    """
    _check_request(_pool_of(_read(original), pool), counts)
    mark = next((mark for mark in _MARKS if original.startswith(mark)), b"")
    encoding = _MARKS[mark] if mark else json.detect_encoding(original)
    text = original[len(mark) :].decode(encoding)
    fenced = re.fullmatch(r"(\s*```[\w-]*)([\r\n].*[\r\n])(```\s*)", text, re.DOTALL)
    head, body, tail = fenced.groups() if fenced else ("", text, "")

    data = data_of(body)
    before = after = data["pools"][pool]
    for count in counts:
        after = _with_own(after, count) if count.hosts is None else _with_override(after, count)
    wanted = data | {"pools": data["pools"] | {pool: after}}
    splicer = Splicer(body, empty_keys=("overrides",))
    try:
        splicer.make(wanted, 4 * len(counts) + _SPARE_STEPS)
        result = mark + (head + splicer.text + tail).encode(encoding)
        # The inventory's own reader has the last word on what the new text means.
        root = _read(result)
        if splicer.is_same(_plain(root), wanted) and _takes_effect(_pool_of(root, pool), counts):
            return result
    except (Unsafe, yaml.YAMLError, FleetError):
        pass
    message = f"the counts of the pool {pool} cannot be written into the inventory without changing something else"
    raise FleetError("inventory", message, f"write this in the pool {pool} by hand:\n{_by_hand(before, after)}")


def _read(content: bytes) -> Node:
    return parse(files.unfenced(files.decode(content, _NAME)), _NAME)


def _pool_of(root: Node, name: str) -> Pool:
    pools = root.mapping()["pools"].mapping() if "pools" in root.mapping() else {}
    if name not in pools:
        raise FleetError("inventory", f"the inventory has no pool {name}", "check that this is the right file")
    return read_pool(name, pools[name])


def _plain(node: Node) -> Any:
    if isinstance(node.value, dict):
        return {key: _plain(value) for key, value in node.value.items()}
    return [_plain(item) for item in node.value] if isinstance(node.value, list) else node.value


def _check_request(pool: Pool, counts: Iterable[Count]) -> None:
    for count in counts:
        if (count.model is None) != (pool.per_host is not None):
            key, fix = ("per_gpu", "name a GPU model") if count.model is None else ("per_host", "name no GPU model")
            raise FleetError("usage", f"the pool {pool.name} counts {key}", fix)
        if not 0 <= count.count <= MAX_WORKERS:
            raise FleetError("usage", f"{count.count} is no count of workers", f"give 0 to {MAX_WORKERS:,}")
        if count.hosts is not None and (not count.hosts or not all(map(_is_name, count.hosts))):
            raise FleetError("usage", "an override is written for hosts by name", "give names, and no globs or tags")


def _is_name(selector: str) -> bool:
    return bool(selector) and safe_name(selector) == selector


def _keys_for(model: str, rivals: Iterable[str]) -> list[str]:
    """The keys that make a count apply to a model.

    A key with a memory size, such as `H100 80GB`, would win over a name that has none, such as `H100 PCIe`.
    """
    ours, others = identify(model), map(identify, rivals)
    sizes = {other.memory_gb for other in others if other.base == ours.base and other.form in (None, ours.form)}
    return [model, *(f"{model} {size}GB" for size in sorted(filter(None, sizes)) if ours.memory_gb is None)]


def _with_model(targets: Data, model: str, count: int, rivals: Iterable[str]) -> Data:
    for name in _keys_for(model, rivals):
        targets = targets | {next((key for key in targets if identify(key) == identify(name)), name): count}
    return targets


def _with_own(pool: Data, count: Count) -> Data:
    if count.model is None:
        return pool | {"per_host": count.count}
    written = pool["per_gpu"]
    targets = written if isinstance(written, dict) else {"default": written}
    if str(targets.get("default")) == str(count.count) and not any(_may_cover(key, count.model) for key in targets):
        return pool
    if isinstance(written, dict):
        return pool | {"per_gpu": _with_model(targets, count.model, count.count, targets)}
    return pool | {"per_gpu": {count.model: count.count} | targets}


def _hosts_of(entry: Data) -> set[str]:
    return set(map(str, entry["hosts"] if isinstance(entry["hosts"], list) else [entry["hosts"]]))


def _may_cover(key: str, model: str) -> bool:
    """Whether a key applies to a model, if its cards turn out to have the memory that the key names."""
    return covers(key, model, (identify(key).memory_gb or 0) * 1024)


def _may_win_over(entry: Data, count: Count) -> bool:
    """Whether a later override could give one of the hosts another count. Tags and globs may match any host."""
    hosts, value = _hosts_of(entry), entry.get("per_host" if count.model is None else "per_gpu")
    if value is None or (all(map(_is_name, hosts)) and hosts.isdisjoint(count.hosts or ())):
        return False
    return not isinstance(value, dict) or any(_may_cover(key, count.model or "") for key in value)


def _with_override(pool: Data, count: Count) -> Data:
    entries, hosts = list(pool.get("overrides") or ()), list(dict.fromkeys(count.hosts or ()))
    at = max((index for index, entry in enumerate(entries) if _hosts_of(entry) == set(hosts)), default=None)
    if at is not None and any(_may_win_over(entry, count) for entry in entries[at + 1 :]):
        at = None
    if at is not None and not isinstance(number := entries[at].get("per_gpu"), dict | None):
        if str(number) == str(count.count):
            return pool
        # A single number replaces the counts of all models, which no mapping does, so that entry must stay.
        at = None
    entry: Data = {"hosts": hosts} if at is None else entries[at]
    if count.model is None:
        entry = entry | {"per_host": count.count}
    else:
        rivals = [key for part in (pool, *entries) if isinstance(part.get("per_gpu"), dict) for key in part["per_gpu"]]
        entry = entry | {"per_gpu": _with_model(entry.get("per_gpu") or {}, count.model, count.count, rivals)}
    return pool | {"overrides": [*entries, entry] if at is None else [*entries[:at], entry, *entries[at + 1 :]]}


def _takes_effect(pool: Pool, counts: Sequence[Count]) -> bool:
    """Whether each count is what the planner would use. Of two counts for one host and model, the later one is."""
    places = {(name, count.model): count.count for count in counts for name in count.hosts or [None]}
    for (name, model), number in places.items():
        here = pool if name is None else pool.on(Host(name=name))
        targets = here.per_gpu or {}
        sizes = {None, *(size * 1024 for key in targets if (size := identify(key).memory_gb))}
        found = {targets.get(here.key_for(model, size) or "") for size in sizes} if model else {here.per_host}
        if found != {number}:
            return False
    return True


def _by_hand(before: Data, after: Data) -> str:
    lines = []
    for key, value in after.items():
        if value != before.get(key):
            lines += (
                [f"{key}:", *(f"  - {flow(item)}" for item in value)]
                if key == "overrides"
                else [f"{key}: {flow(value)}"]
            )
    return "\n".join(f"  {line}" for line in lines)
