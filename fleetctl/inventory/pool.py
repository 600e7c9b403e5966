"""A pool: a long-running command, and how many of it each GPU should have."""

import re
from collections.abc import Sequence
from typing import Annotated

from msgspec import field
from msgspec.structs import replace

from fleetctl.inventory import counts, values
from fleetctl.inventory.backlog import Backlog, read_backlog
from fleetctl.inventory.document import Node
from fleetctl.inventory.gpu_names import best_key
from fleetctl.inventory.override import Override, read_overrides
from fleetctl.inventory.program import Program, check_env, check_program, digest
from fleetctl.inventory.selectors import selects
from fleetctl.model import Host

PLACEHOLDERS = ("worker", "host", "pool", "gpus", "devices", "gpu_count", "port")


def _adopt(node: Node) -> bool | str:
    return values.flag(node) if str(node.value).lower() in values.FLAGS else values.pattern(node)


def _progress(node: Node) -> str:
    if not re.compile(values.pattern(node)).groups:
        raise node.error("this has no group for the counter", r"put the number in brackets: 'processed (\d+) shards'")
    return node.text()


class Pool(Program, frozen=True, kw_only=True):
    per_gpu: Annotated[counts.Targets | None, counts.per_gpu] = None
    per_host: Annotated[int | None, counts.count] = None
    max_per_host: Annotated[int, counts.count] = counts.MAX_WORKERS
    free_below_mib: Annotated[int | None, values.unless_off(values.size)] = field(default=None, name="free_below")
    port: Annotated[int | None, values.whole(1, 65535)] = None
    adopt: Annotated[bool | str, _adopt] = True
    restart: Annotated[str, values.one_of("on-failure", "always", "never")] = "on-failure"
    max_restarts: Annotated[int | None, values.whole(0, 1_000_000)] = None
    stagger_s: Annotated[float, values.duration] = field(default=0.0, name="stagger")
    settle_s: Annotated[float, values.duration] = field(default=2.0, name="settle")
    ready: Annotated[str | None, values.pattern] = None
    progress: Annotated[str | None, _progress] = None
    backlog: Annotated[Backlog | None, read_backlog] = None
    overrides: Annotated[tuple[Override, ...], read_overrides] = ()
    shared_env: dict[str, str] | None = None
    """The pool's own `env`, if overrides have changed it for one host."""

    def on(self, host: Host) -> "Pool":
        """The pool as it is on one host. The result has no overrides left, so applying this again changes nothing."""
        if not self.overrides:
            return self
        pool = replace(self, overrides=())
        for override in (override for override in self.overrides if selects(override.hosts, host)):
            pool = replace(
                pool,
                per_gpu=pool.per_gpu
                if override.per_gpu is None
                else counts.merged(pool.per_gpu or {}, override.per_gpu),
                per_host=pool.per_host if override.per_host is None else override.per_host,
                max_per_host=pool.max_per_host if override.max_per_host is None else override.max_per_host,
                vram_mib=override.vram_mib or pool.vram_mib,
                env=pool.env | override.env,
            )
        return pool if pool.env == self.env else replace(pool, shared_env=self.env)

    @property
    def all_selectors(self) -> tuple[str, ...]:
        return (*(self.hosts or ()), *(selector for override in self.overrides for selector in override.hosts))

    @property
    def revision_suffix(self) -> str:
        """What the variables that overrides have changed add to the name of a revision."""
        if self.shared_env is None:
            return ""
        changed = {name: value for name, value in self.env.items() if self.shared_env.get(name) != value}
        return f"-{digest(changed)[:8]}"

    def revision(self, files: Sequence[object] = ()) -> str:
        """The hash that all of the pool's hosts share, and after a dash that of this host's own variables, if any."""
        shared = self if self.shared_env is None else replace(self, env=self.shared_env)
        return Program.revision(shared, files) + self.revision_suffix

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
        _check_auto(keys["per_gpu"], keys.get("vram"))
    _check_no_gpu_keys(pool, keys)
    entries = keys["overrides"].items() if pool.overrides else []
    for override, entry in zip(pool.overrides, entries, strict=True):
        _check_override(pool, keys, override, entry.mapping())
    return pool


def _check_auto(per_gpu: Node, vram: Node | None) -> None:
    if vram is None or vram.value is None:
        raise per_gpu.error("`auto` must know what a worker needs", "add its memory, such as `vram: 3 GiB`")
    if vram.text().isdigit() and int(vram.text()) < 100:
        raise vram.error("a bare size is MiB, and `auto` would start hundreds", f"write `{int(vram.text())} GiB`")


def _check_no_gpu_keys(pool: Pool, keys: dict[str, Node]) -> None:
    for key in ("vram", "gpu_count", "free_below"):
        if pool.per_host is not None and key in keys:
            raise keys[key].error("per_host workers have no GPU of their own", f"use `per_gpu`, or remove `{key}`")


def _check_override(pool: Pool, pool_keys: dict[str, Node], override: Override, keys: dict[str, Node]) -> None:
    used, other = ("per_gpu", "per_host") if pool.per_host is None else ("per_host", "per_gpu")
    if getattr(override, other) is not None:
        fix = "to cap these hosts, use `max_per_host`" if other == "per_host" else "use `per_host` here too"
        raise keys[other].error(
            f"the pool counts {used}, so an override cannot count {other}", f"{fix}, or give them a pool"
        )
    _check_no_gpu_keys(pool, keys)
    check_env(pool, keys.get("env"), PLACEHOLDERS, pinned=pool.per_gpu is not None)
    everywhere = [pool.per_gpu or {}, *(entry.targets for entry in pool.overrides)]
    if override.vram_mib and any("auto" in targets.values() for targets in everywhere):
        _check_auto(keys["vram"], keys["vram"])
    elif "auto" in override.targets.values():
        _check_auto(keys["per_gpu"], pool_keys.get("vram"))
