"""Every metric, with its labels and meaning. Dashboards depend on the names, so they are never changed."""

import enum

_HOST = ("host",)
_GPU = ("host", "gpu", "model")
_POOL = ("pool", "model")
_WORKER = ("host", "worker", "pool")


@enum.unique
class Metric(enum.Enum):
    LAST_PASS_TIMESTAMP_SECONDS = (), "When the fleet was last read, in Unix time."
    LISTING_UP = (), "1 if every source listed its hosts, and 0 if one failed."
    PROBLEMS = ("code",), "The errors that `ps` would report, by their code."

    WORKERS = (*_POOL, "state"), "Workers on the hosts that were read."
    WORKERS_TARGET = _POOL, "Workers wanted on the hosts that were read."
    POOL_UNREAD_HOSTS = ("pool",), "The pool's hosts whose workers or target could not be read."
    POOL_UNITS_PER_SECOND = _POOL, "The sum of the workers' rates that are known."
    POOL_UNITS_PER_USD = _POOL, "Units of work for a dollar."
    POOL_USD_PER_HOUR = _POOL, "The price of the pool's GPUs."
    POOL_BACKLOG = ("pool",), "The units of work that are left, as the pool's `backlog` command prints them."
    POOL_ETA_SECONDS = ("pool",), "How long the backlog will take at the pool's present rate."
    POOL_USD_TO_FINISH = ("pool",), "What the pool's GPUs will cost in that time."

    HOST_UP = _HOST, "1 if the host was read, and 0 if that failed."
    HOST_DRAINED = _HOST, "1 if the host is drained."
    HOST_USD_PER_HOUR = _HOST, "The host's price, whether or not it is up."
    HOST_UNITS_PER_SECOND = ("host", "pool"), "The rate of the pool's workers on the host."
    HOST_UNITS_PER_USD = ("host", "pool"), "The pool's units of work on the host for a dollar."
    HOST_LIMITED = ("host", "by"), "1 for what holds the host's work back."
    HOST_CPU_CORES = _HOST, "The cores that the host or its container may use."
    HOST_CPU_USED_CORES = _HOST, "The cores that are in use."
    HOST_MEMORY_TOTAL_BYTES = _HOST, "The memory that the host or its container may use."
    HOST_MEMORY_USED_BYTES = _HOST, "The host's memory that is in use, without inactive cache."
    TASKS = ("host", "job_name", "state"), "Tasks that run on the host, or whose results wait there."

    GPU_USABLE = _GPU, "0 if the GPU is faulty, or its mode or permissions allow no work."
    GPU_IDLE = _GPU, "1 if nothing of ours runs on the GPU, and nobody else seems to use it."
    GPU_MEMORY_TOTAL_BYTES = _GPU, "The GPU's memory."
    GPU_MEMORY_USED_BYTES = _GPU, "The GPU's memory that is in use, by anyone."
    GPU_UTILIZATION_RATIO = _GPU, "How busy the GPU is, from 0 to 1."
    GPU_POWER_WATTS = _GPU, "The power that the GPU draws."
    GPU_TEMPERATURE_CELSIUS = _GPU, "The GPU's temperature."

    WORKER_RUNNING = _WORKER, "1 if the worker is starting or running."
    WORKER_OUTDATED = _WORKER, "1 if the worker's pool or secrets have changed since it started."
    WORKER_RESTARTS_TOTAL = _WORKER, "How often the worker's keeper has restarted it."
    WORKER_UNITS_PER_SECOND = _WORKER, "The rate of the worker's `progress` counter."

    def __init__(self, labels: tuple[str, ...], meaning: str) -> None:
        self.labels = labels
        self.meaning = meaning
        self.full_name = f"fleetctl_{self.name.lower()}"
