"""Matching a GPU's name to a key of `per_gpu`. The whole model must match: L40 is not L40S, and 3090 is not 3090 Ti."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

_VENDOR_WORDS = re.compile(r"\b(?:nvidia|geforce|tesla|quadro|generation|edition|blackwell|gpu|q(?= rtx))\b|\b[rg]tx")
_FAMILY = re.compile(r"([ah]100|v100|[ah]800)((?: (?:sxm\d?|pcie|nvl|hbm\d?e?|\d+ ?gb?))*)")
_GH200 = re.compile(r"gh200(?:(\d+)gb?)?(?:hbm3e?|sxm)?")
_ALIASES = {
    "pro6000": "pro6000server",
    "pro6000s": "pro6000server",
    "pro6000ws": "pro6000workstation",
    "pro6000wk": "pro6000workstation",
    "pro6000maxqworkstation": "pro6000maxq",
    "h200sxm": "h200",
    "b200sxm": "b200",
}


class Model(NamedTuple):
    """A GPU model. Memory and form factor are set only for families, such as A100, that come in several variants."""

    base: str
    memory_gb: int | None = None
    form: str | None = None


@functools.lru_cache(maxsize=1024)
def identify(name: str) -> Model:
    lowered = re.sub(r"[-_\s]+", " ", name.lower())

    def without_vendor(text: str) -> str:
        return " ".join(_VENDOR_WORDS.sub(" ", text).split())

    if family := _FAMILY.fullmatch(without_vendor(re.sub(r"[()]", " ", lowered))):
        memory, form = re.search(r"(\d+) ?g", family[2]), re.search(r"sxm|pcie|nvl|hbm3", family[2])
        # NVML calls the SXM H100 "H100 80GB HBM3", and leaves the memory out of the PCIe one's name.
        return Model(family[1], int(memory[1]) if memory else None, form[0].replace("hbm3", "sxm") if form else None)
    base = re.sub(r"[^a-z0-9]", "", without_vendor(re.sub(r"\(.*?\)", " ", lowered)))
    if superchip := _GH200.fullmatch(base):
        return Model("gh200", int(superchip[1]) if superchip[1] else None)
    return Model(_ALIASES.get(base, base))


def covers(key: str, name: str, total_mib: int | None = None) -> bool:
    """Whether a key of `per_gpu` applies to the GPU with this name and memory."""
    wanted, gpu = identify(key), identify(name)
    measured_gb = round(total_mib / 1024) if total_mib else None
    # The size in a GH200's name may be its CPU's memory, so the GPU's own size matches as well.
    sizes = (None, gpu.memory_gb, measured_gb if gpu.memory_gb is None or gpu.base == "gh200" else None)
    return wanted.base == gpu.base and wanted.form in (None, gpu.form) and wanted.memory_gb in sizes


def best_key(keys: Iterable[str], name: str, total_mib: int | None = None) -> str | None:
    """The most specific key that applies to a GPU. A key with a memory size wins over one with a form factor."""
    matching = (key for key in keys if covers(key, name, total_mib))
    return max(matching, key=lambda key: (bool(identify(key).memory_gb), bool(identify(key).form)), default=None)


def short_name(name: str) -> str:
    return re.sub(r"^(?:NVIDIA |GeForce )+", "", name).strip() or name
