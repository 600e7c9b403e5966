"""The job keys that bring a task's work back to the controller: `metrics` and `collect`."""

from typing import Annotated

from msgspec import Struct, field

from fleetctl.inventory import values
from fleetctl.inventory.document import Node


class CollectRule(Struct, frozen=True, kw_only=True):
    remote: Annotated[str, values.words] = field(name="from")
    folder: Annotated[str | None, values.words] = field(default=None, name="to")
    """None puts the files at the same place here."""

    @property
    def templates(self) -> tuple[str, str]:
        return self.remote, self.folder or ""


def read_collect(node: Node) -> tuple[CollectRule, ...]:
    return tuple(map(_rule, node.items()))


def _rule(node: Node) -> CollectRule:
    is_mapping = isinstance(node.value, dict)
    rule = values.read_struct(CollectRule, node) if is_mapping else CollectRule(remote=values.words(node))
    if not rule.folder and (rule.remote.startswith(("/", "~", "$")) or ".." in rule.remote.split("/")):
        message = f"{rule.remote} is outside the job's folder, so it has no place of its own on this machine"
        raise node.error(message, "name a path inside the job's folder, or write {from: PATH, to: FOLDER}")
    return rule


def read_metrics(node: Node) -> dict[str, str]:
    return {name: values.pattern(pattern) for name, pattern in node.mapping().items()}
