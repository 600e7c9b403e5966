"""examples/optuna_search.py, with real Optuna."""

import math
import re
import subprocess
import sys

from tests.driver import ROOT
from tests.lab import RTX_4090

TRAIN = """
import json, math, os, sys
if os.environ["FLEETCTL_WORKER"] == "train-2.0":
    sys.exit("out of memory")
loss = math.nan if os.environ["FLEETCTL_WORKER"] == "train-3.0" else (math.log10(float(sys.argv[2])) + 3) ** 2
json.dump({"loss": loss}, open(os.environ["FLEETCTL_RESULT"], "w"))
"""


def test_optuna_drives_trials_through_the_queue(lab, ctl):
    ctl.write(lab.add("a", gpus=[RTX_4090] * 2), lab.add("b"))
    (ctl.folder / "train.py").write_text(TRAIN)
    command = [sys.executable, ROOT / "examples/optuna_search.py", "--trials", "7", "--at-once", "3"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("gave no loss") == 2, done.stdout + done.stderr
    lr, loss = map(float, re.search(r"best lr is (\S+), with a loss of (\S+)\.$", done.stdout).groups())
    results = [
        job["tasks"][0]["result"] for job in ctl.json("jobs")["jobs"] if job["name"] not in ("train-2", "train-3")
    ]
    assert len(results) == 5 and loss == min(result["loss"] for result in results) == (math.log10(lr) + 3) ** 2
