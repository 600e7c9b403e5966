"""Running a command at intervals through the system: a line in the crontab, or a LaunchAgent on macOS."""

import hashlib
import os
import sys
from pathlib import Path

from fleetctl.timers.crontab import Crontab
from fleetctl.timers.launchd import LaunchAgent


def scheduler_for(inventory: Path) -> Crontab | LaunchAgent:
    """The timer for an inventory. Each inventory has its own, identified by a hash of its path."""
    inventory_id = hashlib.sha256(os.fsencode(inventory.resolve())).hexdigest()[:8]
    return LaunchAgent(inventory_id) if sys.platform == "darwin" else Crontab(inventory_id)
