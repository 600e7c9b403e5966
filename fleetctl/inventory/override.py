"""An entry of a pool's `overrides`: other counts, memory or variables for some hosts."""

from typing import Annotated

from msgspec import Struct, field

from fleetctl.inventory import counts, values
from fleetctl.inventory.document import Node
from fleetctl.inventory.program import read_env


class Override(Struct, frozen=True, kw_only=True):
    hosts: Annotated[tuple[str, ...], values.list_of(values.words)]
    per_gpu: Annotated[counts.Targets | int | str | None, counts.per_gpu_as_written] = None
    per_host: Annotated[int | None, counts.count] = None
    max_per_host: Annotated[int | None, counts.count] = None
    vram_mib: Annotated[int | None, values.positive(values.size)] = field(default=None, name="vram")
    env: Annotated[dict[str, str], read_env] = {}

    @property
    def targets(self) -> counts.Targets:
        """Its own `per_gpu`, with a single number as the default."""
        return {} if self.per_gpu is None else counts.merged({}, self.per_gpu)


def read_overrides(node: Node) -> tuple[Override, ...]:
    example = "write `overrides: [{hosts: [gpu1], per_gpu: 2}]`"
    if not isinstance(node.value, list):
        raise node.mismatch("a list", example)
    overrides = []
    for item in node.items():
        if not isinstance(item.value, dict):
            raise item.mismatch("a mapping with `hosts`", example)
        overrides.append(override := values.read_struct(Override, item))
        if override == Override(hosts=override.hosts):
            raise item.error("this entry changes nothing", "give it per_gpu, per_host, max_per_host, vram or env")
    return tuple(overrides)
