"""A stand-in GPU worker: it takes simulated memory on its visible GPUs, and logs its progress."""

from __future__ import annotations

import fcntl
import os
import random
import sys
import time

FOLDER = os.environ.get("SIMULATED_GPUS", "/run/lab")
DEFAULTS = {
    "--worker-id": "?",
    "--vram": "2800",  # The MiB to take on each GPU.
    "--load": "0",  # Seconds before it takes the memory.
    "--seconds": "inf",  # How long it runs.
    "--exit": "0",  # Its exit status.
    "--every": "5",  # Seconds between lines of progress.
    "--children": "0",  # Forks that share its command line and hold its memory, as data loaders do.
    "--touch": "",  # A file to write at the end.
    "--noise": "0",  # How much its speed varies from line to line, as a share of it.
    "--say": "",  # A variable to print.
}


def gpus() -> list[list[str]]:
    with open(f"{FOLDER}/gpus") as file:
        return [line.strip().split("|") for line in file if line.strip()]


def visible() -> list[int]:
    """The GPUs in CUDA_VISIBLE_DEVICES, by index or UUID prefix. Without that variable, the first GPU."""
    return [
        index
        for name in os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")
        for index, gpu in enumerate(gpus())
        if name == str(index) or (name.startswith("GPU-") and gpu[1].startswith(name))
    ]


def held(index: int) -> list[int]:
    sizes = []
    for name in os.listdir(f"{FOLDER}/claims"):
        with open(f"{FOLDER}/claims/{name}") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError:
                fields = file.read().split()
                sizes += [int(fields[1])] if fields and int(fields[0]) == index else []
    return sizes


def allocate(index: int, mib: int) -> None:
    _, _, total, used, _, mode, health = gpus()[index]
    with open(f"{FOLDER}/gpus") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        others = held(index)
        if health != "ok" or mode in ("prohibited", "mig") or (mode == "exclusive" and others):
            sys.exit("RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable")
        if int(total) and int(used) + sum(others) + mib > int(total):
            sys.exit(f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {mib} MiB on GPU {index}")
        claim = os.open(f"{FOLDER}/claims/{os.getpid()}-{index}-{time.time_ns()}", os.O_WRONLY | os.O_CREAT, 0o644)
        fcntl.flock(claim, fcntl.LOCK_EX)
        os.write(claim, f"{index} {mib} {os.getpid()}\n".encode())


def speed(index: int) -> float:
    """Units a second for one worker: the GPU's total at its present count of workers, split evenly."""
    with open(f"{FOLDER}/curves") as file:
        totals = [float(word) for word in file.read().splitlines()[index].split()]
    count = max(1, len(held(index)))
    return totals[min(count, len(totals)) - 1] / count


def main() -> int:
    options = {**DEFAULTS, **{word: sys.argv[position + 1] for position, word in enumerate(sys.argv[:-1])}}
    print(f"worker {options['--worker-id']} starting on GPUs {visible()}")
    if options["--say"]:
        print(f"{options['--say']}={os.environ.get(options['--say'])}")
    time.sleep(float(options["--load"]))
    for index in visible():
        allocate(index, int(options["--vram"]))
    for _ in range(int(options["--children"])):
        if not os.fork():
            time.sleep(1e9)
    last, done = time.monotonic(), 0.0
    end = last + float(options["--seconds"])
    while True:
        time.sleep(max(0, min(float(options["--every"]), end - time.monotonic())))
        now, noise = time.monotonic(), max(0, random.gauss(1, float(options["--noise"])))
        done += speed(visible()[0]) * noise * (now - last) if os.path.exists(f"{FOLDER}/curves") else 1
        last = now
        print(f"processed {int(done)} shards")
        if now >= end:
            break
    if options["--touch"]:
        os.makedirs(os.path.dirname(options["--touch"]) or ".", exist_ok=True)
        with open(options["--touch"], "w") as output:
            print("done", file=output)
    return int(options["--exit"])


if __name__ == "__main__":
    sys.exit(main())
