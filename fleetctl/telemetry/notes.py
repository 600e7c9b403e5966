"""Notes for a report, on GPUs and bills that are not what its tables would suggest."""

import collections
from collections.abc import Sequence

from fleetctl.session.visit import Visit
from fleetctl.text import some


def _gpus(indices: Sequence[int]) -> str:
    return "GPU " + ",".join(map(str, indices))


def gpu_notes(visits: Sequence[Visit]) -> list[str]:
    names: dict[str, list[str]] = collections.defaultdict(list)
    for visit in visits:
        if (snapshot := visit.snapshot) is None:
            continue
        for occupant in (*snapshot.workers, *snapshot.tasks):
            if occupant.seen_on:
                note = f"given {_gpus(occupant.gpus)}, but the driver shows {_gpus(occupant.seen_on)} in use"
                names[f"{note}. Check how the program chooses its GPU."].append(occupant.name)
        if any(gpu.garbled for gpu in snapshot.gpus or ()):
            names["the driver's list of processes cannot be read. Upgrade the driver."].append(visit.host.name)
    return [f"{some(found)}: {note}" for note, found in names.items()]


def disk_notes(visits: Sequence[Visit]) -> list[str]:
    billed = [(visit.host.name, disk.usd_per_hour) for visit in visits if (disk := visit.host.billed_disk)]
    if not billed:
        return []
    names, prices = zip(*billed, strict=True)
    cost = "" if None in prices else f", about ${24 * sum(filter(None, prices)):,.2f} a day in all"
    return [f"A stopped rental's disk is billed until the rental is destroyed{cost}: {some(names)}."]
