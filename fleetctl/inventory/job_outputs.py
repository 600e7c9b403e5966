"""The job keys that bring a task's work back to the controller: `metrics` and `collect`."""

from typing import Annotated

from msgspec import Struct, field

from fleetctl.inventory import values
from fleetctl.inventory.document import Node


class CollectRule(Struct, frozen=True, kw_only=True):
    remote: Annotated[str, values.words] = field(name="from")
    folder: Annotated[str | None, values.words] = field(default=None, name="to")
    """None puts the files at the same place here."""


def read_collect(node: Node) -> tuple[CollectRule, ...]:
    return tuple(
        values.read_struct(CollectRule, item)
        if isinstance(item.value, dict)
        else CollectRule(remote=values.words(item))
        for item in node.items()
    )


def read_metrics(node: Node) -> dict[str, str]:
    return {name: values.pattern(pattern) for name, pattern in node.mapping().items()}
