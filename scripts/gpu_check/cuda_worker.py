"""A CUDA worker that needs only the driver: cuda_worker.py MIB LIFELINE UUID...

It fills that much memory on its first device, prints the devices that it sees, and stays until it can lock the file
LIFELINE. If the device is none of the UUIDs, the pinning is wrong and the card may be somebody's, so it takes nothing.
"""

import ctypes
import fcntl
import json
import os
import sys
import uuid
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_ulonglong, c_void_p

PATTERN = 0xA5
cuda = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    if code := getattr(cuda, name)(*arguments):
        text = c_char_p()
        cuda.cuGetErrorName(code, byref(text))
        sys.exit(f"{name} failed: {(text.value or b'an unknown error').decode()} ({code})")


def devices():
    """Each one's handle, by its UUID."""
    count, found = c_int(), {}
    call("cuDeviceGetCount", byref(count))
    for ordinal in range(count.value):
        device, raw = c_int(), ctypes.create_string_buffer(16)
        call("cuDeviceGet", byref(device), c_int(ordinal))
        call("cuDeviceGetUuid_v2" if hasattr(cuda, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid", raw, device)
        found[f"GPU-{uuid.UUID(bytes=raw.raw)}"] = device
    return found


def fill(device, size):
    context, memory, last = c_void_p(), c_ulonglong(), c_ubyte()
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", byref(memory), c_size_t(size))
    call("cuMemsetD8_v2", memory, c_ubyte(PATTERN), c_size_t(size))
    call("cuCtxSynchronize")
    call("cuMemcpyDtoH_v2", byref(last), c_ulonglong(memory.value + size - 1), c_size_t(1))
    if last.value != PATTERN:
        sys.exit(f"the card was given {PATTERN}, and returned {last.value}")


def main(mib, lifeline, *allowed):
    with open(lifeline) as held:
        call("cuInit", c_uint(0))
        seen = devices()
        first = next(iter(seen), None)
        if first in allowed:
            fill(seen[first], int(mib) << 20)
        print(json.dumps({"pid": os.getpid(), "devices": list(seen)}), flush=True)
        fcntl.flock(held, fcntl.LOCK_SH)


if __name__ == "__main__":
    main(*sys.argv[1:])
