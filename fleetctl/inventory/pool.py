"""A pool: a long-running command, and how many of it each GPU should have."""

import re
from typing import Annotated

from msgspec import field

from fleetctl.inventory import values
from fleetctl.inventory.document import Node
from fleetctl.inventory.gpu_names import best_key, identify
from fleetctl.inventory.program import Program, check_program

MAX_WORKERS = 1000
"""The most workers that a pool may have on one host."""

PLACEHOLDERS = ("worker", "host", "pool", "gpus", "devices", "gpu_count", "port")
_count = values.whole(0, MAX_WORKERS)


def _target(node: Node) -> int | str:
    return "auto" if str(node.value).lower() == "auto" else _count(node)


def _per_gpu(node: Node) -> dict[str, int | str]:
    if isinstance(node.value, list):
        raise node.mismatch("a number, `auto`, or a mapping such as {RTX 4090: 4, default: 3}")
    if not isinstance(node.value, dict):
        return {"default": _target(node)}
    targets: dict[str, int | str] = {}
    for key, value in node.value.items():
        duplicate = next((other for other in targets if identify(other) == identify(key)), None)
        if duplicate:
            raise value.error(f"this is the same GPU as `{duplicate}`", "keep one of the two")
        if ":" in key:
            raise value.error("the number is missing", "put a space after the colon")
        targets["default" if key.lower() == "default" else key] = _target(value)
    return targets


def _adopt(node: Node) -> bool | str:
    return values.flag(node) if str(node.value).lower() in values.FLAGS else values.pattern(node)


def _progress(node: Node) -> str:
    if not re.compile(values.pattern(node)).groups:
        raise node.error("this has no group for the counter", r"put the number in brackets: 'processed (\d+) shards'")
    return node.text()


class Pool(Program, frozen=True, kw_only=True):
    per_gpu: Annotated[dict[str, int | str] | None, _per_gpu] = None
    per_host: Annotated[int | None, _count] = None
    max_per_host: Annotated[int, _count] = MAX_WORKERS
    free_below_mib: Annotated[int | None, values.unless_off(values.size)] = field(default=None, name="free_below")
    port: Annotated[int | None, values.whole(1, 65535)] = None
    adopt: Annotated[bool | str, _adopt] = True
    restart: Annotated[str, values.one_of("on-failure", "always", "never")] = "on-failure"
    max_restarts: Annotated[int | None, values.whole(0, 1_000_000)] = None
    stagger_s: Annotated[float, values.duration] = field(default=0.0, name="stagger")
    settle_s: Annotated[float, values.duration] = field(default=2.0, name="settle")
    ready: Annotated[str | None, values.pattern] = None
    progress: Annotated[str | None, _progress] = None

    def key_for(self, model: str, total_mib: int | None) -> str | None:
        """The key of `per_gpu` that applies to a GPU."""
        keys = self.per_gpu or {}
        return best_key(keys, model, total_mib) or ("default" if "default" in keys else None)


def read_pool(name: str, node: Node) -> Pool:
    pool, keys = values.read_struct(Pool, node, name=name), node.mapping()
    check_program(pool, node, PLACEHOLDERS, ("host", "pool"), pinned=pool.per_gpu is not None)
    if pool.per_gpu is None and pool.per_host is None:
        raise node.error("the pool does not say how many workers it wants", "add `per_gpu: 1`, or `per_host: 1`")
    if pool.per_gpu is not None and pool.per_host is not None:
        raise keys["per_host"].error("a pool has per_gpu or per_host, not both", "to cap a host, use `max_per_host`")
    if "auto" in (pool.per_gpu or {}).values():
        if pool.vram_mib is None:
            raise keys["per_gpu"].error("`auto` must know what a worker needs", "add its memory, such as `vram: 3 GiB`")
        if pool.vram_mib < 100 and keys["vram"].text().isdigit():
            fix = f"write `{pool.vram_mib} GiB`"
            raise keys["vram"].error("a bare size is MiB, and `auto` would start hundreds", fix)
    for key in ("vram", "gpu_count", "free_below"):
        if pool.per_host is not None and key in keys:
            raise keys[key].error("per_host workers have no GPU of their own", f"use `per_gpu`, or remove `{key}`")
    return pool
