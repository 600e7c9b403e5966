"""Read the GPUs from nvidia-smi, on hosts where NVML cannot be loaded."""

from __future__ import annotations

import os
import re
import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json

_BASIC_FIELDS = "index,uuid,memory.total,memory.used,memory.free,utilization.gpu,temperature.gpu,compute_mode"
_OPTIONAL_FIELDS = (
    "mig.mode.current",
    "power.draw",
    "enforced.power.limit",
    "power.default_limit",
    "clocks_throttle_reasons.active",
)
"""Not every driver knows these."""
# The name goes last, since it is the one field that could hold a comma.
_FIELDS = ",".join([_BASIC_FIELDS, *_OPTIONAL_FIELDS, "name"])
_LOST = re.compile(r"Unable to determine the device handle for GPU ?(?:(\d+): )?\S+ (.*)")
_FAULTY = re.compile(r"\[(GPU requires reset|GPU is lost)\]", re.IGNORECASE)
_DENIED = "Insufficient Permissions"
_CSV = "--format=csv,noheader,nounits"


def locate() -> str | None:
    folders = [*os.get_exec_path(), "/usr/bin", "/usr/local/nvidia/bin", "/usr/lib/wsl/lib"]
    return next((path for path in (f"{folder}/nvidia-smi" for folder in folders) if os.access(path, os.X_OK)), None)


def read_gpus(program: str, timeout_s: float) -> list[Json] | str:
    """Return the GPUs, or nvidia-smi's error message if it lists none."""

    def ask(*query: str) -> str:
        return _run([program, *query, _CSV], timeout_s)

    fields = _FIELDS
    output = ask(f"--query-gpu={fields}")
    while "not a valid field" in output:
        asked = [field for field in _OPTIONAL_FIELDS if field in fields]
        if not asked:
            break
        # Another field keeps the column's place, and reads as unknown.
        for field in [field for field in asked if field in output] or asked:
            fields = fields.replace(field, "pstate")
        output = ask(f"--query-gpu={fields}")
    gpus = parse_gpus(output)
    if _LOST.search(output) and all("fault" in gpu or "denied" in gpu for gpu in gpus):
        # Some drivers print no rows at all once one GPU is lost.
        gpus = []
        for index in range(64):
            found = parse_gpus(ask(f"--query-gpu={fields}", "-i", str(index)))
            if not found:
                break
            gpus.append({**found[0], "index": index})
    if not gpus:
        return [] if "No devices were found" in output else " ".join(output.split())[:200] or "nvidia-smi said nothing"
    add_processes(gpus, program, timeout_s)
    return gpus


def add_processes(gpus: list[Json], program: str, timeout_s: float) -> None:
    """Give each GPU its `pids`. They stay unknown if the query fails, or lists none where NVML has counted some."""
    output = _run([program, "--query-compute-apps=gpu_uuid,pid,used_memory", _CSV], timeout_s)
    processes = parse_processes(output)
    if processes or not _LOST.sub("", output).strip():
        for gpu in gpus:
            pids = processes.get(gpu.get("uuid", ""), [])
            if gpu.get("uuid") and (pids or not gpu.get("garbled")):
                gpu.update(pids=pids, processes=len(pids), garbled=False)


def _failure(cause: str) -> Json:
    return {"denied": True} if _DENIED in cause else {"fault": cause}


def _number(field: str) -> int | None:
    return int(field) if field.isascii() and field.isdigit() else None


def _watts(field: str) -> float | None:
    return float(field) if re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", field) else None


def parse_gpus(output: str) -> list[Json]:
    gpus: dict[int, Json] = {}
    unnumbered = []
    for line in output.splitlines():
        fields = [field.strip() for field in line.split(",", 13)]
        index, lost, faulty = _number(fields[0]), _LOST.search(line), _FAULTY.search(line)
        if lost and lost[1]:
            gpus[int(lost[1])] = {"index": int(lost[1]), **_failure(lost[2])}
        elif lost:
            unnumbered.append(lost[2])
        elif index is not None and len(fields) == 14:
            _, uuid, total, used, free, util, temp, mode, mig, power, limit, default_limit, reasons, name = fields
            mode = "mig" if mig == "Enabled" else mode.lower().partition("_")[0]
            gpus[index] = {
                "index": index,
                "uuid": None if uuid.startswith("[") else uuid,
                "name": None if name.startswith("[") else name,
                "total_mib": _number(total),
                "used_mib": _number(used),
                "free_mib": _number(free),
                "util": _number(util),
                "temp_c": _number(temp),
                "power_w": _watts(power),
                "power_limit_w": _watts(limit),
                "default_power_limit_w": _watts(default_limit),
                "clock_reasons": int(reasons, 16) & 0xFFFF if re.fullmatch("0x[0-9A-Fa-f]+", reasons) else None,
                "mode": mode if mode in ("mig", "exclusive", "prohibited") else "default",
            }
            if faulty or name.startswith("["):
                gpus[index].update(_failure(faulty[1] if faulty else name.strip("[]")))
            elif "[Unknown Error]" in (total, used, free):
                gpus[index]["fault"] = "its memory cannot be read (Unknown Error)"
    # A lost GPU that is identified only by its bus address gets the first unused index.
    for fault in unnumbered:
        gap = next(index for index in range(len(gpus) + 1) if index not in gpus)
        gpus[gap] = {"index": gap, **_failure(fault)}
    return [gpus[index] for index in sorted(gpus)]


def parse_processes(output: str) -> dict[str, list[list[int | None]]]:
    processes: dict[str, list[list[int | None]]] = {}
    for line in output.splitlines():
        fields = [field.strip() for field in line.split(",")]
        if len(fields) == 3:
            processes.setdefault(fields[0], []).append([_number(fields[1]), _number(fields[2])])
    return processes


def _run(argv: list[str], timeout_s: float) -> str:
    reader, writer = os.pipe()
    if not os.fork():
        try:
            os.dup2(writer, 1)
            os.dup2(writer, 2)
            signal.alarm(int(timeout_s) + 2)  # The alarm survives exec, and ends a hung query even if we have exited.
            os.execv(argv[0], argv)
        finally:
            os._exit(127)
    os.close(writer)
    with open(reader, "rb") as pipe:
        return pipe.read(1 << 20).decode(errors="replace")
