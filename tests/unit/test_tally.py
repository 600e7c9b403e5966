"""The work between two passes, as a host adds it up from real logs."""

import os
import re
from types import SimpleNamespace

import pytest

from fleetctl.agent import logfile, tally
from tests.unit.test_rates import CHATTER, Worker, clock

__all__ = ["clock"]


@pytest.fixture
def carry(clock, monkeypatch):
    """Carries a worker's tally forward, as one pass does."""
    monkeypatch.setattr(tally.Pattern, "apply", lambda self, work, *_: work(re.compile(self._text, self._flags)))

    def run(worker, old=None, clock_s=None):
        view = {"pools": [{"name": "p", "progress": r"done (\S+)"}]}
        census = SimpleNamespace(view=view, records=worker.records, workers={"w": worker.occupant})
        tally.add_tallies(None, census, {"clock_s": clock_s, "workers": {"w": old} if old else {}})
        return worker.occupant.observed["tally"]

    return run


RESTART = None
CASES = {
    "steady": ([range(11, 31)], 20),
    "stalled": ([], 0),
    "a reset that climbs past the old value": ([range(11, 16), range(1, 41)], 45),
    "a restart from nothing": ([range(11, 16), RESTART, [1]], 6),
    "a bar that shows 0 before its checkpoint": ([range(11, 16), RESTART, [0], range(50_000, 50_011)], 15),
    "a restart from a checkpoint": ([range(11, 16), RESTART, range(50_000, 50_011)], 15),
}


@pytest.mark.parametrize("chatter", [0, 600], ids=["quiet", "chatty"])
@pytest.mark.parametrize(("parts", "units"), CASES.values(), ids=CASES)
def test_the_work_since_the_last_pass(clock, carry, parts, units, chatter):
    worker = Worker(clock)
    worker.count(range(1, 11))
    first = carry(worker)
    for part in parts:
        worker.start() if part is RESTART else worker.count(part, line=CHATTER * chatter + "done {}\n")
    second = carry(worker, first)
    assert (first["total"], first["counted"], second["total"], second["counted"]) == (0, False, units, True)
    assert carry(worker, first) == second == carry(worker, second)


def test_a_worker_that_began_after_the_last_pass_counts_from_its_start_to_its_end(clock, carry):
    before, worker = clock.time() - 1, Worker(clock)
    worker.count(range(1, 11))
    worker.say("done 1")
    first = carry(worker, clock_s=before)
    worker.say("1\n")
    worker.occupant.observed["state"] = "finished"
    assert (first["total"], carry(worker, first)["total"]) == (10, 11)


def test_a_rotated_or_emptied_log_loses_nothing(clock, carry, monkeypatch):
    monkeypatch.setattr(logfile, "ROTATE_BYTES", 500)
    worker = Worker(clock)
    worker.count(range(1, 41))
    first = carry(worker)
    worker.count(range(41, 81))
    second = carry(worker, first)
    os.remove(worker.log.path + ".1")
    os.truncate(worker.log.path, 0)
    worker.count(range(1001, 1041))
    assert (second["total"], carry(worker, second)["total"]) == (40, 1000)
