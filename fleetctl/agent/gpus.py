"""Read the GPUs in a child process that can be abandoned, because a driver call can hang and ignore SIGKILL."""

from __future__ import annotations

import json
import os
import signal
import time

from . import RequestError, procs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .link import Link

_TITLE = "fleetctl-gpus"


def _hung() -> RequestError:
    return RequestError("gpu_driver", "the GPU driver is not responding", "reboot the host, or replace the rental")


def driver_failure(cause: str) -> RequestError:
    if "mismatch" in cause:
        fix = "the driver was upgraded: reboot the host"
    elif "Unknown Error" in cause:
        fix = "restart the container, or reboot the host"
    else:
        fix = "run nvidia-smi on the host, and check the driver"
    return RequestError("gpu_driver", f"the GPUs cannot be read: {cause}", fix)


def read_gpus(link: Link, table: procs.ProcessTable) -> list[Json]:
    """Read every GPU, or raise RequestError. Each has `pids`: the driver's [pid, MiB] pairs, or None if unknown."""
    # If an earlier reader was killed and has not died, the driver is hung, and a new reader would hang too.
    for process in table.processes.values():
        if process.name in (_TITLE.encode(), b"nvidia-smi") and process.dying and process.age_s > link.timeout_s:
            raise _hung()
    try:
        # Import it in the parent, so that each child need not. The import does not touch the driver.
        from . import nvml  # noqa: F401
    except Exception:
        pass  # The child gets the same error, and falls back to nvidia-smi.
    reader, writer = os.pipe()

    def report() -> None:
        procs.detach(_TITLE, [writer])
        signal.alarm(int(link.timeout_s) + 2)
        with open(writer, "wb") as pipe:
            pipe.write(json.dumps(_probe(link.timeout_s)).encode() + b"\n")

    child = procs.fork(report)
    os.close(writer)
    data, deadline = b"", time.monotonic() + link.timeout_s
    try:
        while not data.endswith(b"\n"):
            if link.pause(deadline - time.monotonic(), reader):
                chunk = os.read(reader, 1 << 16)
                if not chunk:
                    raise driver_failure("the driver's library crashed")
                data += chunk
            elif time.monotonic() >= deadline:
                raise _hung()
    finally:
        os.close(reader)
        try:
            os.killpg(child, signal.SIGKILL)  # The child is not reaped, so its pid cannot be reused.
        except OSError:
            pass
    answer = json.loads(data)
    if isinstance(answer, str):
        raise driver_failure(answer)
    return list(answer)


def _probe(timeout_s: float) -> list[Json] | str:
    """Read the GPUs through NVML, or else through nvidia-smi. If both fail, return the error's text."""
    try:
        from . import nvml

        return _share_memory(_repair_lists(nvml.read_gpus(), timeout_s))
    except Exception as error:  # Old drivers and WSL raise more than NVMLError.
        absent = isinstance(error, ImportError) or type(error).__name__.endswith(("LibraryNotFound", "NotLoaded"))
        nvml_error = str(error)
    from . import smi

    program = smi.locate()
    if program is None:
        if absent and not os.path.exists("/dev/nvidiactl"):
            return []
        return f"{nvml_error}, and there is no nvidia-smi"
    gpus = smi.read_gpus(program, timeout_s)
    return gpus if isinstance(gpus, str) else _share_memory(gpus)


def _repair_lists(gpus: list[Json], timeout_s: float) -> list[Json]:
    """Ask nvidia-smi for the process lists that NVML garbled. It comes with the driver, so it reads them correctly."""
    garbled = [gpu for gpu in gpus if gpu.get("garbled")]
    if garbled:
        from . import smi

        program = smi.locate()
        if program:
            smi.add_processes(garbled, program, timeout_s)
    return gpus


def _share_memory(gpus: list[Json]) -> list[Json]:
    """Give integrated GPUs the host's memory figures. They share the CPU's memory, and report none of their own."""
    for gpu in gpus:
        name = gpu.get("name") or ""
        if gpu.get("total_mib") is None and any(part in name for part in ("GB10", "nvgpu", "Thor")):
            rows = (line.split() for line in procs.read("/proc/meminfo").splitlines())
            mib = {row[0]: int(row[1]) // 1024 for row in rows}
            total, free = mib[b"MemTotal:"], mib[b"MemAvailable:"]
            gpu.update(total_mib=total, free_mib=free, used_mib=total - free, shared=True)
    return gpus
