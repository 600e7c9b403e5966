"""The inventory's top level, with its hosts, sources and secret stores.

Each field's annotation includes the function that reads and checks its value.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, TypeVar
from urllib.parse import urlsplit

from msgspec import Struct, field
from msgspec.structs import replace

from fleetctl.errors import FleetError
from fleetctl.files import home_as_tilde
from fleetctl.inventory import values
from fleetctl.inventory.document import Node
from fleetctl.inventory.hosts import MAX_RANGE, check_jump, default_name, is_address, is_user, parse_hosts, safe_name
from fleetctl.inventory.job import Job, read_job
from fleetctl.inventory.pool import Pool, read_pool
from fleetctl.inventory.program import Program, check_placeholders
from fleetctl.inventory.queue import Queue, read_queue
from fleetctl.inventory.rentals import TERMS, check_policy, read_idle, read_rental
from fleetctl.inventory.selectors import idle_exclusions, names_of
from fleetctl.model import DEFAULT_STORES, Host, IdlePolicy, Login, Rental, Route, Store
from fleetctl.text import nearest

T = TypeVar("T")


def _parse_node(node: Node, parse: Callable[[str], T]) -> T:
    text = values.words(node)
    try:
        return parse(text)
    except FleetError as error:
        raise node.error(error.message, error.fix) from None


def _user(node: Node) -> str:
    if not is_user(node.text()):
        raise node.mismatch("a user name")
    return node.text()


def _url(node: Node) -> str:
    try:
        parts = urlsplit(node.text())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return node.text()
    except ValueError:
        pass
    raise node.mismatch("an address that begins with https://")


LOGIN_KEYS: dict[str, values.Reader[object]] = {
    "user": _user,
    "key": values.local_path,
    "config": values.local_path,
    "known_hosts": values.local_path,
    "host_keys": values.one_of("accept-new", "strict"),
    "jump": lambda node: _parse_node(node, check_jump),
    "via": values.one_of("asyncssh", "openssh"),
    "timeout": values.positive(values.duration),
    "python": lambda node: home_as_tilde(values.words(node)),
    "persist": lambda node: values.unless_off(values.duration)(node) or 0.0,
}


def _login(node: Node) -> Login:
    given = ((key, value) for key, value in node.mapping().items() if key in LOGIN_KEYS and value.value is not None)
    return Login(**{key: LOGIN_KEYS[key](value) for key, value in given})  # type: ignore[arg-type]


def _ssh(node: Node) -> Login:
    values.check_keys(node, LOGIN_KEYS)
    return _login(node)


class HostEntry(Struct, frozen=True, kw_only=True):
    name: Annotated[str | None, values.words] = None
    address: Annotated[str | None, values.words] = None
    port: Annotated[int | None, values.whole(1, 65535)] = None
    internal_address: Annotated[str | None, values.words] = None
    tags: Annotated[tuple[str, ...], values.list_of(values.words)] = ()
    gpus: Annotated[tuple[int, ...] | None, values.gpu_indices] = None
    usd_per_hour: Annotated[float | None, values.price] = None
    rental: Annotated[Rental | None, read_rental] = None
    idle: Annotated[IdlePolicy | None, read_idle] = None


def _host(node: Node) -> list[Host]:
    folder = os.path.dirname(os.path.abspath(node.file))
    if not isinstance(node.value, dict):
        return _parse_node(node, lambda text: parse_hosts(text, folder))
    entry = values.read_struct(HostEntry, node, also=LOGIN_KEYS)
    if entry.address is None and entry.name is None:
        raise node.error("this host has no address", "add `address: ...`")
    hosts = _parse_node(node.value["address" if entry.address else "name"], lambda text: parse_hosts(text, folder))
    name = safe_name(entry.name) if entry.name and entry.address else None
    if name is not None and len(hosts) > 1:
        raise node.value["name"].error(f"one name cannot serve {len(hosts)} hosts", "leave it out")
    if entry.internal_address and len(hosts) > 1:
        raise node.value["internal_address"].error(
            f"this cannot be the address of {len(hosts)} hosts", "give each host its own entry"
        )
    if entry.internal_address and not is_address(entry.internal_address):
        raise node.value["internal_address"].error("this is no address", "give a name or an IP address, with no port")
    if entry.port:
        hosts = [_on_port(host, entry.port, rename=bool(entry.address)) for host in hosts]
    _check_rental(node, entry, len(hosts))
    login, kept = _login(node), bool(entry.idle and entry.idle.keep)
    shared = {
        name: getattr(entry, name) for name in ("tags", "gpus", "usd_per_hour", "rental", "idle", "internal_address")
    }
    return [replace(host, name=name or host.name, login=login.over(host.login), kept=kept, **shared) for host in hosts]


def _check_rental(node: Node, entry: HostEntry, hosts: int) -> None:
    if entry.rental and hosts > 1:
        raise node.mapping()["rental"].error(f"one instance cannot be {hosts} hosts", "give each host its own entry")
    if entry.rental:
        check_policy(node, entry.idle, entry.rental.provider)
    elif entry.idle and entry.idle.action != "notify":
        fix = "add `rental: {provider: vast, id: ...}`"
        raise node.mapping()["idle"].error("this policy cannot tell which instance to release", fix)


def _on_port(host: Host, port: int, rename: bool) -> Host:
    if host.local:
        return host
    address = host.routes[0].address
    return replace(host, name=default_name(address, port) if rename else host.name, routes=(Route(address, port),))


class Source(Struct, frozen=True, kw_only=True):
    type: str
    login: Login = Login()
    label: Annotated[str | None, values.words] = None
    name_from: Annotated[str | None, values.pattern] = None
    tags: Annotated[tuple[str, ...], values.list_of(values.words)] = ()
    idle: Annotated[IdlePolicy | None, read_idle] = None


class ProviderSource(Source, frozen=True, kw_only=True):
    url: Annotated[str | None, _url] = None


class FileSource(Source, frozen=True, kw_only=True):
    path: Annotated[str, values.local_path]


class CommandSource(Source, frozen=True, kw_only=True):
    command: Annotated[str, values.shell]


SOURCE_TYPES: dict[str, type[Source]] = {
    **dict.fromkeys(TERMS, ProviderSource),
    "file": FileSource,
    "command": CommandSource,
}


def _source(node: Node) -> Source:
    if isinstance(node.value, str):
        raise node.mismatch("a mapping", "write it as `- type: vast`")
    if "type" not in node.mapping():
        raise node.error("this source has no `type`", f"add one of {', '.join(SOURCE_TYPES)}")
    kind = values.one_of(*SOURCE_TYPES)(node.mapping()["type"])
    source = values.read_struct(SOURCE_TYPES[kind], node, also=["type", *LOGIN_KEYS], type=kind, login=_login(node))
    check_policy(node, source.idle, kind)
    return source


def _store(node: Node) -> Store:
    if not isinstance(node.value, dict):
        return Store(values.one_of("keyring", "file", "env")(node))
    keys = values.check_keys(node, ("file", "command"))
    if len(keys) != 1:
        raise node.error("a store is {file: PATH} or {command: ...}", "give each store its own entry")
    if "file" in keys:
        return Store("file", values.local_path(keys["file"]))
    check_placeholders(keys["command"], ("name",))
    if "{name}" not in values.words(keys["command"]):
        raise keys["command"].error("this would give every secret the same value", "put {name} in the command")
    return Store("command", keys["command"].text())


class Webhook(Struct, frozen=True, kw_only=True):
    secret: Annotated[str | None, values.variable] = None
    url: Annotated[str | None, _url] = None
    format: Annotated[str | None, values.one_of("slack", "discord", "ntfy", "json")] = None


def _webhook(node: Node) -> Webhook:
    webhook = values.read_struct(Webhook, node) if isinstance(node.value, dict) else Webhook(url=_url(node))
    if (webhook.secret is None) == (webhook.url is None):
        raise node.error("a webhook has a `secret` that holds its address, or a `url`", "write {secret: ALERT_URL}")
    return webhook


class Heartbeat(Struct, frozen=True, kw_only=True):
    secret: Annotated[str, values.variable]


def _heartbeat(node: Node) -> Heartbeat:
    # The value may be the address itself, so the error does not quote it.
    secret = node.value.get("secret") if isinstance(node.value, dict) else None
    if secret is None or "/" in str(secret.value):
        fix = "write {secret: HEARTBEAT_URL}, and store the address with `fleetctl secret set HEARTBEAT_URL`"
        raise node.error("a heartbeat takes the name of a secret that holds its address", fix)
    return values.read_struct(Heartbeat, node)


class Notify(Struct, frozen=True, kw_only=True):
    webhook: Annotated[Webhook | None, _webhook] = None
    command: Annotated[str | None, values.shell] = None
    digest_s: Annotated[float | None, values.positive(values.duration)] = field(default=None, name="digest")
    heartbeat: Annotated[Heartbeat | None, _heartbeat] = None


def _notify(node: Node) -> Notify:
    notify = values.read_struct(Notify, node)
    only_a_heartbeat = notify.heartbeat and notify == Notify(heartbeat=notify.heartbeat)
    if (notify.webhook is None) == (notify.command is None) and not only_a_heartbeat:
        raise node.error("this takes a `webhook` or a `command`", "give one of the two")
    return notify


def _hosts(node: Node) -> tuple[Host, ...]:
    hosts: list[Host] = []
    for item in node.items():
        hosts += _host(item)
        if len(hosts) > MAX_RANGE:
            raise item.error(f"this makes more than {MAX_RANGE:,} hosts", "split the fleet among several inventories")
    return tuple(hosts)


def _pools(node: Node) -> tuple[Pool, ...]:
    return tuple(read_pool(name, pool) for name, pool in node.mapping().items())


def _jobs(node: Node) -> tuple[Job, ...]:
    return tuple(read_job(name, job) for name, job in node.mapping().items())


class Inventory(Struct, frozen=True, kw_only=True):
    path: Path
    ssh: Annotated[Login, _ssh] = Login()
    hosts: Annotated[tuple[Host, ...], _hosts] = ()
    sources: Annotated[tuple[Source, ...], values.list_of(_source)] = ()
    secret_stores: Annotated[tuple[Store, ...], values.list_of(_store)] = DEFAULT_STORES
    pools: Annotated[tuple[Pool, ...], _pools] = ()
    jobs: Annotated[tuple[Job, ...], _jobs] = ()
    queue: Annotated[Queue, read_queue] = field(default_factory=Queue)
    notify: Annotated[Notify | None, _notify] = None

    def secret_names(self) -> list[str]:
        names = [name for program in (*self.pools, *self.jobs) for name in program.secrets]
        names += (
            [item.text() for item in self.queue.defaults["secrets"].items()] if "secrets" in self.queue.defaults else []
        )
        if self.notify and self.notify.webhook and self.notify.webhook.secret:
            names.append(self.notify.webhook.secret)
        if self.notify and self.notify.heartbeat:
            names.append(self.notify.heartbeat.secret)
        return list(dict.fromkeys(names))

    @property
    def has_rentals(self) -> bool:
        """Whether `rebalance` has anything to look after besides pools: idle policies, and their watchers."""
        return any(host.idle or host.rental for host in self.hosts) or any(
            source.idle or source.type in TERMS for source in self.sources
        )

    def pools_on(self, host: Host) -> list[Pool]:
        """The pools that run on a host, each with its overrides applied."""
        return [pool.on(host) for pool in self.pools if pool.runs_on(host)]

    def vram_by_pool(self, host: Host) -> dict[str, int | None]:
        return {pool.name: pool.on(host).vram_mib for pool in self.pools}


def read_inventory(root: Node, path: Path) -> Inventory:
    inventory = values.read_struct(Inventory, root, path=path)
    if not inventory.hosts and not inventory.sources:
        raise root.error("the inventory names no hosts", "add `hosts: [gpu1, gpu2]`, or a `sources:` entry")
    pools = {pool.name for pool in inventory.pools}
    for job in inventory.jobs:
        if job.name in pools:
            raise root.mapping()["jobs"].mapping()[job.name].error("a pool has this name too", "rename one of the two")
    if not inventory.sources:
        for section, programs in (("pools", inventory.pools), ("jobs", inventory.jobs)):
            for program in programs:
                _check_exclusions(program, root.mapping()[section].mapping()[program.name], inventory.hosts)
    return inventory


def _check_exclusions(program: Program, node: Node, hosts: Sequence[Host]) -> None:
    """A mistyped exclusion would put work on the very host that it was to spare.

    A tag that no host has, and that is like no other, may be kept ready for later. It only gets a note.
    """
    for selector in idle_exclusions(program.all_selectors, hosts):
        is_tag = selector.startswith("tag:")
        plain = {name.removeprefix("tag:"): name for name in sorted(names_of(hosts))}
        near = plain.get(nearest(selector.removeprefix("tag:"), plain) or "")
        if near or not is_tag:
            fix = f'did you mean "!{near}"?' if near else "correct it, or take it out"
            raise node.error(f"the exclusion !{selector} matches no host", fix)
