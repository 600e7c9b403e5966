"""The numbers of workers that a pool, or one of its overrides, asks for."""

from fleetctl.inventory import values
from fleetctl.inventory.document import Node
from fleetctl.inventory.gpu_names import covers, identify

MAX_WORKERS = 1000
"""The most workers that a pool may have on one host."""

Targets = dict[str, int | str]
"""A number or `auto` for each GPU model, and perhaps for `default`."""

count = values.whole(0, MAX_WORKERS)


def _target(node: Node) -> int | str:
    return "auto" if str(node.value).lower() == "auto" else count(node)


def per_gpu_as_written(node: Node) -> Targets | int | str:
    if isinstance(node.value, list):
        raise node.mismatch("a number, `auto`, or a mapping such as {RTX 4090: 4, default: 3}")
    if not isinstance(node.value, dict):
        return _target(node)
    targets: Targets = {}
    for key, value in node.value.items():
        duplicate = next((other for other in targets if identify(other) == identify(key)), None)
        if duplicate:
            raise value.error(f"this is the same GPU as `{duplicate}`", "keep one of the two")
        if ":" in key:
            raise value.error("the number is missing", "put a space after the colon")
        targets["default" if key.lower() == "default" else key] = _target(value)
    return targets


def per_gpu(node: Node) -> Targets:
    return merged({}, per_gpu_as_written(node))


def merged(earlier: Targets, later: Targets | int | str) -> Targets:
    """A single number replaces everything. A model's key replaces the keys for that model and for its variants."""
    if not isinstance(later, dict):
        return {"default": later}
    return {key: target for key, target in earlier.items() if not any(covers(new, key) for new in later)} | later
