"""Having the system run a command on a timer: a line in the crontab, or a LaunchAgent on macOS."""

import hashlib
import os
import sys
from pathlib import Path

from fleetctl.timers.crontab import Crontab
from fleetctl.timers.launchd import LaunchAgent


def scheduler_for(inventory: Path) -> Crontab | LaunchAgent:
    """Each inventory has a schedule of its own."""
    mark = hashlib.sha256(os.fsencode(inventory.resolve())).hexdigest()[:8]
    return LaunchAgent(mark) if sys.platform == "darwin" else Crontab(mark)
