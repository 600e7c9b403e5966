"""Rates from real logs and timelines, which are written here against a clock that the test moves."""

import os
import re
from types import SimpleNamespace

import pytest

from fleetctl.agent import counter, log_history, logfile, progress, timeline
from fleetctl.agent.census import LocalOccupant
from fleetctl.agent.records import Records

CHATTER = "a line that says nothing about the work\n"
KEPT = ("name", "pool", "state", "gpus", "pid")


class Clock:
    now = 5000.5

    def monotonic(self):
        return self.now

    def time(self):
        return self.now + 1.7e9


class Worker:
    """What a keeper leaves on a host. Without `marks` it is a keeper of release 0.1.0."""

    def __init__(self, clock, name="w", gpu=0, marks=True):
        self.clock, self.records = clock, Records()
        self.log = logfile.LogFile(self.records.log_path(name), True, [])
        self.files = [self.log.path, *[self.records.timeline_path(name)] * marks]
        if marks:
            self.log.timeline = timeline.Timeline(self.files[1], timeline.header_for(name, [gpu]))
        record = {"launch": name, "log": self.log.path, "roots": [[1, 1]], "turn": clock.time()}
        observed = {"name": name, "pool": "p", "state": "running", "gpus": [gpu], "pid": 1, "age_s": 0}
        self.occupant = LocalOccupant(observed, record, set(), keeper=[2, 2])
        self.start()

    def start(self):
        self.occupant.record.update(ran_at=self.clock.time(), run_log=[self.log.inode, self.log.size])
        self.log.note("started, pid 77")
        self.touch()

    def say(self, text):
        self.log.write(text.encode())
        if text:
            self.touch()

    def touch(self):
        for path in self.files:
            os.utime(path, (self.clock.time(),) * 2)

    def count(self, values, every_s=1, line="done {}\n"):
        for value in values:
            self.clock.now += every_s / 2
            self.say(line.format(value))
            self.clock.now += every_s / 2

    def look(self, window_s=600, pattern=r"done (\S+)", others=()):
        """The agent's findings, with the rate in units a second."""
        observed = self.occupant.observed = {key: self.occupant.observed[key] for key in KEPT}
        observed["age_s"] = self.clock.time() - self.occupant.record["ran_at"]
        view = {"pools": [{"name": "p", "progress": pattern}], "window_s": window_s, "may_mark": True}
        workers = {worker.occupant.observed["name"]: worker.occupant for worker in (self, *others)}
        progress.add_counters(None, SimpleNamespace(view=view, records=self.records, workers=workers))
        rate = observed.get("per_hour")
        return SimpleNamespace(**{"no_rate": None, **observed}, rate=rate and rate / 3600)


@pytest.fixture
def clock(tmp_path, monkeypatch):
    clock = Clock()
    monkeypatch.setenv("HOME", str(tmp_path))
    for module in (timeline, log_history, progress):
        monkeypatch.setattr(module, "time", clock)
    # The pattern is applied here, and not in a child.
    monkeypatch.setattr(progress.Pattern, "apply", lambda self, work, keep: work(re.compile(self._text, self._flags)))
    return clock


def about(value, within=0.02):
    return pytest.approx(value, rel=within)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        *[("7", 7), ("1,200", 1200), ("1_200", 1200), ("1.20k", 1200), ("3M", 3e6), ("2.5G", 2.5e9), ("1e+06", 1e6)],
        *[("", None), ("nan", None), ("-3", None), ("5ms", None), ("9" * 20, None), ("٣", None)],
    ],
)
def test_numbers(text, count):
    assert counter.parse_count(text) == count


@pytest.mark.parametrize(
    ("output", "count"),
    [
        ("done 5\ndone 1", 5),
        ("done 5\ndone 1,2", 5),
        ("done 1,200 rows", 1200),
        ("done 1.20k\n", 1200),
        ("done 12, 345\n", 12),
        ("done 5MB\n", 5),
        ("\rdone 8 of 9\rdone 9 of 9", 9),
        ("done \x1b[1;32m41\x1b[0m\n", 41),
    ],
)
def test_the_latest_count(clock, output, count):
    worker = Worker(clock)
    worker.say(output)
    assert worker.look(pattern=r"^done (\d+)").count == count


def test_the_time_of_a_count_is_not_that_of_later_output(clock):
    worker = Worker(clock)
    worker.count([1, 2])
    counted_at = clock.time() - 0.5
    assert worker.look().counted_at == counted_at
    worker.count(range(9), line=CHATTER)
    assert worker.look().counted_at == counted_at


@pytest.mark.parametrize("line", ["done {}\n", "\rdone {} |###  |", "done {}\n" + CHATTER * 200], ids=range(3))
def test_a_rate_is_that_of_the_window_and_not_of_the_whole_run(clock, line):
    worker = Worker(clock)
    worker.count(range(0, 9000, 10), line=line)
    worker.count(range(9000, 10_200, 2), line=line)
    assert [worker.look(window_s).rate for window_s in (10, 60, 590)] == [about(2)] * 3
    assert (worker.look(1200).rate, worker.look(86_400).rate) == (about(6), about(10_200 / 1500))
    assert os.path.getsize(worker.files[1]) == timeline.FILE_BYTES < 20_000


@pytest.mark.parametrize("chatter", [0, 10, 100])
@pytest.mark.parametrize(
    "values",
    [
        [*range(50_001, 50_501)],
        [*range(1, 301), *range(1, 201)],
        [*range(50_001, 50_301), *range(49_001, 49_201)],
        [*range(1, 11)] * 50,
        [*range(1, 126)] * 4,
        [*range(1, 32)] * 16,
    ],
    ids=["resumed", "reset", "back to a checkpoint", "short epochs", "long epochs", "an epoch for each probe"],
)
def test_resets_and_resumed_counters_neither_add_nor_lose_work(clock, values, chatter):
    worker = Worker(clock)
    worker.count(values, line="done {}\n" + CHATTER * chatter)
    assert worker.look().rate == about(1)


@pytest.mark.parametrize("resumed_at", [1, 80, 50_000])
def test_a_restart_costs_only_the_time_that_it_took(clock, resumed_at):
    worker = Worker(clock)
    worker.count(range(1, 101))
    clock.now += 50
    worker.start()
    assert not hasattr(worker.look(), "count")
    worker.count(range(resumed_at, resumed_at + 100))
    assert worker.look().rate == about(200 / 250)


def test_a_restart_in_a_large_log_begins_the_window_again(clock):
    worker = Worker(clock)
    worker.count(range(1, 101), line="done {}\n" + CHATTER * 100)
    worker.start()
    worker.count(range(50_000, 50_200, 2), line="done {}\n" + CHATTER * 100)
    assert worker.look().rate == about(2)


def test_an_earlier_worker_of_the_same_name_does_not_count(clock):
    Worker(clock).count(range(0, 5000, 50))
    worker = Worker(clock)
    assert worker.look().no_rate == "unmatched"
    worker.count(range(6000, 6100))
    assert worker.look().rate == about(1)


@pytest.mark.parametrize("marks", [True, False])
@pytest.mark.parametrize("seconds", [140, 250, 390, 590])
def test_rotation(clock, monkeypatch, marks, seconds):
    monkeypatch.setattr(logfile, "ROTATE_BYTES", 10_000)
    worker = Worker(clock, marks=marks)
    worker.count(range(0, 3 * seconds, 3), line="done {}\n" + CHATTER * 2)
    assert os.path.exists(worker.log.path + ".1") and worker.look().rate == about(3, 0.04)


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 0)], ids=["deleted", "emptied"])
@pytest.mark.parametrize("file", [0, 1], ids=["log", "timeline"])
def test_a_file_that_someone_has_cleared(clock, damage, file):
    worker = Worker(clock)
    worker.count(range(1000, 1100))
    damage(worker.files[file])
    worker.count(range(1100, 1400))
    assert worker.look().rate == about(1)


@pytest.mark.parametrize("line", ["", CHATTER], ids=["silent", "talking"])
def test_a_stalled_workers_rate_falls_to_zero(clock, line):
    worker = Worker(clock)
    worker.count(range(1000))
    worker.count(range(300), line=line)
    assert worker.look().rate == about(0.5, 0.04)
    worker.count(range(330), line=line)
    assert worker.look().rate == 0


def test_one_value_is_too_little_for_a_rate(clock):
    worker = Worker(clock)
    worker.count([50_000], every_s=30)
    found = worker.look()
    assert (found.count, found.rate, found.no_rate) == (50_000, None, None)


@pytest.mark.parametrize(("gpu", "rate"), [(0, 5), (1, 9.5)], ids=["the same GPU", "another GPU"])
@pytest.mark.parametrize("change", ["came", "left"])
def test_a_rate_is_taken_from_when_a_worker_came_to_the_gpu_or_left_it(clock, change, gpu, rate):
    worker = Worker(clock)
    worker.count(range(0, 9000, 10))
    other = Worker(clock, "other", gpu)
    worker.count(range(8995, 9295, 5))
    assert worker.look(others=[other] * (change == "came")).rate == about(rate)


def test_the_timelines_of_workers_that_ended_long_ago_are_deleted(clock):
    gone, worker = Worker(clock, "gone"), Worker(clock)
    worker.look()
    assert os.path.exists(gone.files[1])
    clock.now += 4000
    worker.look()
    assert not os.path.exists(gone.files[1]) and os.path.exists(worker.files[1])


def test_without_a_keepers_marks_the_rate_is_the_runs_average_until_a_look_has_left_one(clock):
    worker = Worker(clock, marks=False)
    worker.count(range(0, 30_000, 100), every_s=10)
    assert worker.look().rate == about(10)
    worker.count(range(29_920, 31_120, 20), every_s=10)
    assert worker.look().rate == about(2)
    clock.now += 700
    assert worker.look().rate == 0


def test_an_adopted_workers_log_is_not_trusted_for_the_time_before_it_began(clock, monkeypatch):
    worker = Worker(clock, marks=False)
    monkeypatch.setattr(log_history, "_created_at", lambda _: 1.0)
    monkeypatch.setattr(log_history, "_appends", lambda _: True)
    worker.count(range(0, 50_000, 1000))
    worker.occupant.record.update(adopted=True, ran_at=clock.time())
    worker.count(range(50_000, 50_020))
    assert worker.look().no_rate == "unsampled"
    worker.count(range(50_020, 50_050))
    assert worker.look().rate == about(1)


def test_the_time_at_which_a_file_was_made_is_not_that_of_its_last_write(tmp_path):
    (tmp_path / "log").touch()
    made_at = (tmp_path / "log").stat().st_mtime
    os.utime(tmp_path / "log", (5, 5))
    # Some file systems do not keep it.
    assert log_history._created_at(str(tmp_path / "log")) in (None, pytest.approx(made_at, abs=1))
