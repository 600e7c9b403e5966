"""The journal after a month of five-minute passes over 100 hosts, and the time that `report` takes over it.

Older than two days, the ledger has one row an hour however many passes there were. So only every third of those passes
is entered, which saves minutes. Set EVERY_PASS=1 to enter them all.
"""

import json
import os
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

from bench import history
from fleetctl.store.ledger import FINE_S, KEPT_S
from tests.driver import FLEETCTL

HOSTS, DAYS = 100, 30


def _timed(*arguments):
    """The output of a whole command, its time on the wall, and its CPU time."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    output = subprocess.run([FLEETCTL, *map(str, arguments)], capture_output=True, check=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return output, time.monotonic() - began, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def month(rounds):
    passes = DAYS * 86400 // history.PASS_S
    old = range(0 if os.environ.get("EVERY_PASS") else passes - KEPT_S[FINE_S] // history.PASS_S)
    skipped = {number for number in old if number % 3}
    with tempfile.TemporaryDirectory() as top, mock.patch.dict(os.environ, XDG_STATE_HOME=top, XDG_CACHE_HOME=top):
        inventory = Path(top, "inventory.yaml")
        inventory.write_text("hosts: [unused]\n")
        began = time.process_time()
        history.write(inventory, HOSTS, passes, time.time(), skipped, steady=True)
        each_ms = (time.process_time() - began) / (passes - len(skipped)) * 1000
        size_mb = Path(top, "fleetctl/journal.sqlite").stat().st_size / 1e6
        print(f"\n{DAYS} days of {HOSTS} hosts: a journal of {size_mb:.1f} MB, {each_ms:.0f} ms of CPU a pass")
        command = ("report", "-i", inventory, "--since", f"{DAYS}d")
        found = json.loads(_timed(*command, "--json")[0])["report"]
        assert len(found["hosts"]) == HOSTS and found["observed_s"] > 0.99 * DAYS * 86400
        for title, options in {"report": (), "report --html": ("--html", Path(top, "page.html"))}.items():
            _, wall_s, cpu_s = zip(*(_timed(*command, *options) for _ in range(rounds)), strict=True)
            print(f"{title}, {DAYS} days: {statistics.median(wall_s):.2f} s, {statistics.median(cpu_s):.2f} s of CPU")
