import argparse
import os
import resource
import sys

from bench import curves, host_profile, jobs, memory, pools, queue, report, revisions, short_tasks
from tests.lab import unavailable

PARTS = {
    "near": lambda: pools.compare(20, 0.08, options.rounds, peers),
    "wide": lambda: pools.compare(100, 0, options.rounds, peers),
    "trips": lambda: pools.round_trips(options.rounds),
    "warm": lambda: pools.warm(options.rounds),
    "small": lambda: pools.small_things(options.rounds),
    "scale": pools.scale,
    "profile": lambda: host_profile.profile(options.rounds),
    "short": lambda: short_tasks.compare(options.rounds),
    "refill": lambda: jobs.refill(options.rounds),
    "queue": lambda: queue.long_queue(options.rounds),
    "tasks": jobs.growth,
    "memory": memory.largest_inputs,
    "curves": curves.compare,
    "report": lambda: report.month(options.rounds),
    "freeze": lambda: revisions.freezing(options.rounds),
}

parser = argparse.ArgumentParser("scripts/bench")
parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default: all")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--floor-only", action="store_true", help="leave out the other peers")
options = parser.parse_args()
peers = () if options.floor_only else pools.PEERS
if reason := unavailable() or (set(options.parts) - set(PARTS) and f"the parts are {', '.join(PARTS)}"):
    parser.error(reason)
if not os.path.exists("/usr/bin/time"):
    parser.error("install GNU time, which measures peak memory")
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
sys.stdout.reconfigure(line_buffering=True)
for part in options.parts or PARTS:
    PARTS[part]()
