"""A host's `rental`, an `idle` policy, and what each provider's stop and destroy do to a rental."""

import re
from typing import Annotated, NamedTuple

from msgspec import Struct, field

from fleetctl.inventory import values
from fleetctl.inventory.document import Node
from fleetctl.inventory.program import check_placeholders
from fleetctl.model import Collect, IdlePolicy, Rental

COMMAND_PLACEHOLDERS = ("host", "provider", "id")


class Effect(NamedTuple):
    erases: str | None
    still_billed: str | None


class Terms(NamedTuple):
    title: str
    effects: dict[str, Effect]
    """For each action that the provider has."""


TERMS = {
    "vast": Terms("Vast", {"stop": Effect(None, "its disk"), "destroy": Effect("its disk", "any volume")}),
    "runpod": Terms(
        "RunPod",
        {
            "stop": Effect("its container disk: all but its volume", "its volume"),
            "destroy": Effect("its container disk and its volume disk", "any network volume"),
        },
    ),
    "lambda": Terms("Lambda", {"destroy": Effect("its disk", "any filesystem")}),
}


def why_unsuitable(policy: IdlePolicy, provider: str) -> tuple[str, str] | None:
    """Why a policy must not act on this provider's rentals, and what to change."""
    title, effects = TERMS[provider]
    if policy.action == "stop" and "stop" not in effects:
        return f"{title} cannot stop an instance", "use `action: destroy`, which erases its disk"
    if policy.action == "stop" and effects["stop"].erases and policy.collect is None:
        return f"a stop on {title} erases {effects['stop'].erases}", _COLLECT_FIX
    if policy.self_stop and provider != "vast":
        return f"`self_stop` needs a stop that keeps the disk, and {title} has none", "take `self_stop` out"
    return None


_COLLECT_FIX = "add `collect: {from: PATH, to: FOLDER}` to fetch the outputs first, or `collect: none`"


def _id(node: Node) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,78}[A-Za-z0-9])?", node.text()):
        raise node.mismatch("the id that the provider gives the instance")
    return node.text()


class RentalEntry(Struct, frozen=True, kw_only=True):
    provider: Annotated[str, values.one_of(*TERMS)]
    id: Annotated[str, _id]


def read_rental(node: Node) -> Rental:
    if not isinstance(node.value, dict):
        raise node.mismatch("a mapping", "write it as `rental: {provider: vast, id: 9000048}`")
    entry = values.read_struct(RentalEntry, node)
    return Rental(entry.provider, entry.id)


class CollectEntry(Struct, frozen=True, kw_only=True):
    remote: Annotated[str, values.words] = field(name="from")
    folder: Annotated[str, values.local_path] = field(name="to")


def _collect(node: Node) -> tuple[Collect, ...]:
    if str(node.value).lower() == "none":
        return ()
    if not node.items() or not all(isinstance(item.value, dict) for item in node.items()):
        raise node.mismatch("{from: PATH, to: FOLDER}, a list of those, or `none`")
    entries = [values.read_struct(CollectEntry, item) for item in node.items()]
    return tuple(Collect(entry.remote, entry.folder) for entry in entries)


def _action(node: Node) -> tuple[str, str | None]:
    if not isinstance(node.value, dict):
        return values.one_of("notify", "stop", "destroy")(node), None
    command = values.check_keys(node, ("command",)).get("command")
    if command is None:
        raise node.mismatch("notify, stop, destroy or {command: ...}")
    check_placeholders(command, COMMAND_PLACEHOLDERS)
    return "command", values.shell(command)


def _after(node: Node) -> float:
    if re.fullmatch(r"[0-9.]+", node.text()):
        raise node.error("this has no unit, and a mistake here ends rentals early", f"write `{node.text()}m`, say")
    return values.positive(values.duration)(node)


class IdleEntry(Struct, frozen=True, kw_only=True):
    after_s: Annotated[float, _after] = field(default=1800.0, name="after")
    action: Annotated[tuple[str, str | None], _action] = ("notify", None)
    collect: Annotated[tuple[Collect, ...] | None, _collect] = None
    keep: Annotated[int, values.whole(0, 100_000)] = 0
    self_stop: Annotated[bool, values.flag] = False


def read_idle(node: Node) -> IdlePolicy:
    if not isinstance(node.value, dict):
        raise node.mismatch("a mapping", "write it as `idle: {after: 30m, action: stop}`")
    entry = values.read_struct(IdleEntry, node)
    action, command = entry.action
    if action in ("destroy", "command") and entry.collect is None:
        raise node.error("this action may erase the disk", _COLLECT_FIX)
    if entry.self_stop and action != "stop":
        raise node.value["self_stop"].error("a host can only stop itself", "set `action: stop`")
    if entry.self_stop and entry.collect:
        fix = "take out one of the two; a stop on Vast keeps the disk"
        raise node.value["self_stop"].error("a host that stops itself cannot wait for `collect`", fix)
    return IdlePolicy(entry.after_s, action, command, entry.collect, entry.keep, entry.self_stop)


def check_policy(node: Node, policy: IdlePolicy | None, provider: str) -> None:
    """`node` is the source or the host."""
    if policy and provider in TERMS and (why := why_unsuitable(policy, provider)):
        raise node.mapping()["idle"].error(*why)
