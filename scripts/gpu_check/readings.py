"""The cards by a query to nvidia-smi that shares no parsing with the agent, and the agent's readings against that."""

import json
import sys

from sandbox import last_words, run
from verdicts import Failure

from fleetctl.agent.smi import locate

TOLERANCE_MIB = 64
BY_NVML = "from fleetctl.agent import nvml; answer = nvml.read_gpus()"
BY_SMI = "from fleetctl.agent import smi; answer = smi.read_gpus(smi.locate(), 60)"


def _query(option, *fields):
    program = locate()
    if not program:
        raise Failure("there is no nvidia-smi to compare with")
    done = run("nvidia-smi", [program, f"{option}={','.join(fields)}", "--format=csv,noheader,nounits"])
    if done.returncode:
        raise Failure(f"nvidia-smi failed: {last_words(done)}")
    rows = (line.split(", ", len(fields) - 1) for line in done.stdout.splitlines())
    return [row for row in rows if len(row) == len(fields)]


def _mib(text):
    return int(text) if text.isdigit() else None


def cards():
    fields = ("index", "uuid", "memory.total", "memory.used", "compute_mode", "mig.mode.current", "name")
    return [
        {"index": int(index), "uuid": uuid, "name": name, "total_mib": _mib(total), "used_mib": _mib(used)}
        | {"mode": "MIG" if mig == "Enabled" else mode}
        for index, uuid, total, used, mode, mig, name in _query("--query-gpu", *fields)
    ]


def any_card():
    try:
        return bool(cards())
    except Failure:
        return False


def users():
    """MiB by card's UUID and pid."""
    rows = _query("--query-compute-apps", "gpu_uuid", "pid", "used_memory")
    return {(uuid, pid): _mib(used) for uuid, pid, used in rows}


def _in_a_child(code):
    """Driver calls can hang or crash."""
    done = run("the driver", [sys.executable, "-P", "-c", f"import json; {code}; print(json.dumps(answer))"])
    if done.returncode:
        raise Failure(last_words(done))
    return json.loads(done.stdout)


def driver_version():
    try:
        return _in_a_child("import pynvml; pynvml.nvmlInit(); answer = pynvml.nvmlSystemGetDriverVersion()")
    except Failure:
        return _query("--query-gpu", "driver_version")[0][0]


def _near(value, bounds, tolerance):
    if value is None or None in bounds:
        return value in bounds
    return min(bounds) - tolerance <= value <= max(bounds) + tolerance


def _differences(reader):
    before, read, after = cards(), _in_a_child(reader), cards()
    if isinstance(read, str):
        raise Failure(read)
    if not len(before) == len(read) == len(after):
        raise Failure(f"the agent finds {len(read)} cards, and nvidia-smi {len(after)}")
    for early, card, late in zip(before, read, after, strict=True):
        wrong = [key for key in ("index", "uuid", "name") if card.get(key) != late[key]]
        # One rounds bytes to MiB, and the other cuts them off.
        for key, tolerance in (("total_mib", 1), ("used_mib", TOLERANCE_MIB)):
            wrong += [] if _near(card.get(key), (early[key], late[key]), tolerance) else [key]
        yield from (f"GPU {late['index']} has {key} {card.get(key)}, and nvidia-smi says {late[key]}" for key in wrong)


def compare(reader):
    # Somebody's memory may rise and fall between two queries, but hardly every time.
    for _ in range(3):
        if not (differences := list(_differences(reader))):
            return (
                f"the cards, UUIDs, names and totals of a direct query, and its used memory within {TOLERANCE_MIB} MiB"
            )
    raise Failure("; ".join(differences))
