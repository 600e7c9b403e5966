"""The inventory's `queue`: a limit on the GPUs that jobs hold, and the keys that submitted jobs begin with."""

from collections.abc import Mapping
from typing import Annotated

from msgspec import Struct

from fleetctl.inventory import values
from fleetctl.inventory.document import Node, from_command_line
from fleetctl.inventory.job import Job, read_job

NOT_DEFAULTS = ("command", "each", "params", "split", "shards", "files", "after")
"""The job keys that only a submission itself can give."""
_FOR_GPUS_ONLY = ("vram", "gpu", "gpus", "per_gpu", "group_gpus")


def _defaults(node: Node) -> dict[str, Node]:
    for key in NOT_DEFAULTS:
        if key in node.mapping():
            raise node.mapping()[key].error("each submitted job has its own", "take this out of `defaults`")
    values.read_struct(Job, node, name="", command="")
    return node.mapping()


class Queue(Struct, frozen=True, kw_only=True):
    max_gpus: Annotated[int | None, values.whole(1, 10**6)] = None
    defaults: Annotated[dict[str, Node], _defaults] = {}

    def job(self, name: str, given: Mapping[str, object], fallback: Mapping[str, object]) -> Job:
        """A submitted job. The `given` keys win over the defaults, and those over `fallback`."""
        defaults, own = dict(self.defaults), from_command_line(dict(given)).mapping()
        for key in _FOR_GPUS_ONLY if str(given.get("gpu_count")) == "0" else ("gpus",) * ("gpu_count" in given):
            defaults.pop(key, None)
        for key in {"env", "metrics"} & own.keys() & defaults.keys():
            own[key].value = defaults[key].mapping() | own[key].mapping()
        node = from_command_line(dict(fallback))
        node.value = node.mapping() | defaults | own
        return read_job(name, node)


def read_queue(node: Node) -> Queue:
    return values.read_struct(Queue, node)
