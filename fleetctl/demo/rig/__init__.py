"""Simulated GPUs: a stand-in for nvidia-smi, and a worker that takes their memory. Both are copied onto a host.

They share a folder, named by SIMULATED_GPUS. Its file `gpus` has a line for each GPU:

    name|uuid|total MiB (0: not reported)|MiB used by others|utilisation|mode|health

The mode is default, exclusive, prohibited or mig, and the health ok, lost, hang or mismatch. A file in `claims/` is
memory that a worker holds, for as long as the worker or a fork of it keeps the file locked.

If there is a file `curves`, workers contend for their GPU. Each line of it holds one GPU's total units a second with 1,
2, 3... workers, and the last figure also holds for higher counts.
"""

from __future__ import annotations

import uuid


def gpu_line(
    name: str, total_mib: int, used_mib: int = 0, util: int = 0, mode: str = "default", health: str = "ok"
) -> str:
    return f"{name}|GPU-{uuid.uuid4()}|{total_mib}|{used_mib}|{util}|{mode}|{health}\n"
