"""A pool's `backlog`: a command on the controller that says how much work is left."""

from typing import Annotated

from msgspec import Struct, field

from fleetctl.inventory import values
from fleetctl.inventory.document import Node


class Backlog(Struct, frozen=True, kw_only=True):
    command: Annotated[str, values.shell]
    timeout_s: Annotated[float, values.positive(values.duration)] = field(default=30.0, name="timeout")


def read_backlog(node: Node) -> Backlog:
    if isinstance(node.value, str):
        raise node.mismatch("a mapping", 'write `backlog: {command: "..."}`, with a command that prints a number')
    return values.read_struct(Backlog, node)
