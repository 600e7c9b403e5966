"""`python -m tests.lab FOLDER`: hosts to try commands on, with an inventory for them, until Ctrl-C."""

import argparse
import contextlib
import shutil
import signal
from pathlib import Path

import yaml

from tests.lab import A6000, L40S, RTX_3090, RTX_4090, Lab, build_tools, unavailable

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="made now, and removed at the end")
parser.add_argument("--hosts", type=int, default=4)
options = parser.parse_args()
if reason := unavailable() or (options.folder.exists() and f"{options.folder} exists already"):
    parser.error(reason)
folder = options.folder.absolute()
lab = Lab(folder, build_tools(folder / "tools"))
signal.signal(signal.SIGTERM, signal.default_int_handler)
try:
    kinds = ([RTX_4090] * 2, [RTX_3090], [L40S], [A6000])
    hosts = [lab.add(f"nc-{48 + n:03}", gpus=kinds[n % len(kinds)]) for n in range(options.hosts)]
    pool = {"command": "python3 worker.py --worker-id {worker}", "workdir": "/srv/app", "per_gpu": 3}
    inventory = {
        "ssh": {"user": "root", "key": "id_ed25519"},
        "pools": {"encode": pool},
        "hosts": [h.entry for h in hosts],
    }
    (folder / "inventory.yaml").write_text(yaml.safe_dump(inventory, sort_keys=False))
    print(f"export FLEETCTL_INVENTORY={folder}/inventory.yaml XDG_STATE_HOME={folder}/state", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        signal.pause()
finally:
    lab.close()
    shutil.rmtree(folder)
