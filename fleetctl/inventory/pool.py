"""A pool: a long-running command, and how many of it each GPU should have."""

import fnmatch
import hashlib
import json
from typing import Annotated

from msgspec import Struct, field

from fleetctl.inventory import values
from fleetctl.inventory.document import Node
from fleetctl.inventory.gpu_names import best_key, identify
from fleetctl.inventory.hosts import safe_name
from fleetctl.inventory.template import placeholders
from fleetctl.model import Host
from fleetctl.text import nearest

MAX_WORKERS = 1000
"""On one host."""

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
        twin = next((other for other in targets if identify(other) == identify(key)), None)
        if twin:
            raise value.error(f"this is the same card as `{twin}`", "keep one of the two")
        if ":" in key:
            raise value.error("the number is missing", "put a space after the colon")
        targets["default" if key.lower() == "default" else key] = _target(value)
    return targets


def read_env(node: Node) -> dict[str, str]:
    return {values.variable(Node(name, node.file, value.line)): value.text() for name, value in node.mapping().items()}


def _adopt(node: Node) -> bool | str:
    return values.flag(node) if str(node.value).lower() in values.FLAGS else values.pattern(node)


def host_matches(host: Host, selector: str) -> bool:
    if selector.startswith("tag:"):
        return any(fnmatch.fnmatchcase(tag, selector[4:]) for tag in host.tags)
    return fnmatch.fnmatchcase(host.name, selector)


def digest(*parts: object) -> str:
    """Stored on hosts and compared by later releases, so its input must never change form."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


class Pool(Struct, frozen=True, kw_only=True):
    name: str
    command: Annotated[str, values.words]
    workdir: Annotated[str | None, values.words] = None
    activate: Annotated[str | None, values.words] = None
    container_env: Annotated[bool, values.flag] = True
    hosts: Annotated[tuple[str, ...] | None, values.list_of(values.words)] = None
    per_gpu: Annotated[dict[str, int | str] | None, _per_gpu] = None
    per_host: Annotated[int | None, _count] = None
    max_per_host: Annotated[int, _count] = MAX_WORKERS
    gpu_count: Annotated[int, values.whole(1, 256)] = 1
    free_below_mib: Annotated[int | None, values.unless_off(values.size)] = field(default=None, name="free_below")
    vram_mib: Annotated[int | None, values.positive(values.size)] = field(default=None, name="vram")
    pin: Annotated[bool, values.flag] = True
    env: Annotated[dict[str, str], read_env] = {}
    secrets: Annotated[tuple[str, ...], values.list_of(values.variable)] = ()
    port: Annotated[int | None, values.whole(1, 65535)] = None
    log: Annotated[str | None, values.words] = None
    adopt: Annotated[bool | str, _adopt] = True
    restart: Annotated[str, values.one_of("on-failure", "always", "never")] = "on-failure"
    max_restarts: Annotated[int | None, values.whole(0, 1_000_000)] = None
    stagger_s: Annotated[float, values.duration] = field(default=0.0, name="stagger")
    settle_s: Annotated[float, values.duration] = field(default=2.0, name="settle")
    stop_timeout_s: Annotated[float, values.duration] = field(default=30.0, name="stop_timeout")
    stall_after_s: Annotated[float | None, values.unless_off(values.duration)] = field(default=None, name="stall_after")

    def runs_on(self, host: Host) -> bool:
        return self.hosts is None or any(host_matches(host, selector) for selector in self.hosts)

    def key_for(self, model: str, total_mib: int | None) -> str | None:
        """The key of `per_gpu` that applies to a card."""
        keys = self.per_gpu or {}
        return best_key(keys, model, total_mib) or ("default" if "default" in keys else None)

    @property
    def recipe(self) -> str:
        """Equal for two pools that run the same command in the same folder."""
        return digest(self.command, self.workdir)

    @property
    def revision(self) -> str:
        """A worker that started under another revision is outdated."""
        return digest(self.command, self.workdir, self.activate, self.env, sorted(self.secrets))


def check_placeholders(node: Node | None, known: tuple[str, ...]) -> None:
    for name in placeholders(node.value) if node and isinstance(node.value, str) else ():
        if node and name not in known:
            near = nearest(name, known)
            hint = f"did you mean {{{near}}}?" if near else f"use one of {', '.join(known)}."
            raise node.error(f"unknown placeholder {{{name}}}", f"{hint} Write {{{{{name}}}}} for the text itself")


def read_pool(name: str, node: Node) -> Pool:
    if safe_name(name) != name:
        raise node.error(
            "a pool's name may hold only letters, digits and ._-", f"call it `{safe_name(name) or 'work'}`"
        )
    pool, keys = values.read_struct(Pool, node, name=name), node.mapping()
    for key in ("command", "activate", "log"):
        check_placeholders(keys.get(key), PLACEHOLDERS)
    check_placeholders(keys.get("workdir"), ("host", "pool"))
    for variable, value in keys["env"].mapping().items() if "env" in keys else ():
        check_placeholders(value, PLACEHOLDERS)
        if variable in pool.secrets:
            raise value.error("this is also one of the pool's secrets", "take it out of `env`")
        if variable == "CUDA_VISIBLE_DEVICES" and pool.pin and pool.per_gpu is not None:
            raise value.error("fleetctl sets this", "limit the cards with `gpus:` on the host, or set `pin: false`")
    if pool.per_gpu is None and pool.per_host is None:
        raise node.error("the pool does not say how many workers it wants", "add `per_gpu: 1`, or `per_host: 1`")
    if pool.per_gpu is not None and pool.per_host is not None:
        raise keys["per_host"].error("a pool has per_gpu or per_host, not both", "to cap a host, use `max_per_host`")
    if "auto" in (pool.per_gpu or {}).values() and pool.vram_mib is None:
        raise keys["per_gpu"].error("`auto` must know what a worker needs", "add its memory, such as `vram: 3 GiB`")
    for key in ("vram", "gpu_count", "free_below"):
        if pool.per_host is not None and key in keys:
            raise keys[key].error("per_host workers have no card of their own", f"use `per_gpu`, or remove `{key}`")
    return pool
