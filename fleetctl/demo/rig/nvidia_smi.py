"""A stand-in for nvidia-smi's CSV queries.

A GPU's power and heat follow its utilisation. A file `sensors-INDEX` can hold its temperature, its power limit in
watts and the driver's reasons for a lowered clock, such as `91 350 0x20`. An empty one means that it has no sensors.
"""

from __future__ import annotations

import fcntl
import os
import sys
import time

FOLDER = os.environ.get("SIMULATED_GPUS", "/run/lab")
MODES = {"exclusive": "Exclusive_Process", "prohibited": "Prohibited"}


def claims() -> list[list[int]]:
    """The memory that workers hold, each entry as the GPU's index, the MiB and the pid."""
    held = []
    shift = 3_000_000 if os.path.exists(f"{FOLDER}/container") else 0
    for name in os.listdir(f"{FOLDER}/claims"):
        with open(f"{FOLDER}/claims/{name}") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError:
                fields = [int(field) for field in file.read().split()]
                held += [[fields[0], fields[1], fields[2] + shift]] if fields else []
    return held


def sensors(index: int, util: int) -> dict[str, object]:
    words = [str(35 + util * 2 // 5), "350", "0x0"]
    if os.path.exists(f"{FOLDER}/sensors-{index}"):
        with open(f"{FOLDER}/sensors-{index}") as file:
            words = file.read().split()
    if not words:
        return {}
    return {
        "temperature.gpu": words[0],
        "power.draw": f"{30 + (int(words[1]) - 30) * util / 100:.2f}",
        "enforced.power.limit": f"{words[1]}.00",
        "power.default_limit": "350.00",
        "clocks_throttle_reasons.active": f"0x{int(words[2], 16):016X}",
    }


def main() -> int:
    words = [part for word in sys.argv[1:] for part in word.split("=", 1)]
    options = {word: words[position + 1] for position, word in enumerate(words[:-1])}
    with open(f"{FOLDER}/gpus") as file:
        gpus = [line.strip().split("|") for line in file if line.strip()]
    if gpus and gpus[0][6] == "mismatch":
        print("Failed to initialize NVML: Driver/library version mismatch")
        return 18
    chosen = [index for index in range(len(gpus)) if options.get("-i", str(index)) == str(index)]
    if not chosen:
        print("No devices were found")
        return 6
    held, status = claims(), 0
    for index in chosen:
        name, uuid, total, others, util, mode, health = gpus[index]
        if health == "hang":
            time.sleep(1e6)
        if health == "lost":
            print(f"Unable to determine the device handle for GPU{index}: 0000:{index + 1:02X}:00.0: Unknown Error")
            status = 15
            continue
        mine = [claim for claim in held if claim[0] == index]
        used = int(others) + sum(claim[1] for claim in mine)
        memory = {"memory.total": total, "memory.used": used, "memory.free": int(total) - used}
        busy = min(100, int(util) + 24 * len(mine))
        gpu = {
            "index": index,
            "name": name,
            "uuid": uuid,
            "utilization.gpu": busy,
            **sensors(index, busy),
            "compute_mode": MODES.get(mode, "Default"),
            "mig.mode.current": "Enabled" if mode == "mig" else "[N/A]",
            **(memory if int(total) else {}),
        }
        apps: list[dict[str, object]] = [{"gpu_uuid": uuid, "used_memory": mib, "pid": pid} for _, mib, pid in mine]
        query = options.get("--query-gpu") or options.get("--query-compute-apps") or "index,name,memory.used"
        for row in apps if "--query-compute-apps" in options else [gpu]:
            print(", ".join(str(row.get(field, "[N/A]")) for field in query.split(",")))
    return status


if __name__ == "__main__":
    sys.exit(main())
