"""What passes enter into the ledger, and what a report makes of it. The test chooses the times."""

from pathlib import Path

import pytest
from msgspec.structs import replace
from pytest import approx

from fleetctl import UsageError
from fleetctl.agent import crashes as keepers_crashes
from fleetctl.agent import resources
from fleetctl.events import bookkeeping, crashes, rentals
from fleetctl.events.conditions import Condition
from fleetctl.inventory.schema import Inventory, ProviderSource
from fleetctl.model import BilledDisk, CrashCount, Host, ObservedGpu, ObservedWorker, Rental, Snapshot, Tally
from fleetctl.report import Problem, Step
from fleetctl.session.selection import Selection
from fleetctl.session.visit import Visit
from fleetctl.sources import Listing
from fleetctl.store import history
from fleetctl.store.history import Event
from fleetctl.telemetry.period import account_for

T0, PATH = 1_790_000_123.0, Path("inventory.yaml")
A = Host(name="a", usd_per_hour=12, tags=("big",))


def worker(total=None, gpu=0, **fields):
    tally = None if total is None else Tally(total=total, counted=True, inode=1, offset=1, check=1, run="", count=1)
    return ObservedWorker(
        **{"name": f"w{gpu}", "pool": "p", "state": "running", "gpus": (gpu,), "tally": tally, **fields}
    )


def seen(host, *workers, models=("L4", "L4")):
    visit = Visit(host)
    gpus = tuple(ObservedGpu(index=index, name=name, used_mib=0, util=0) for index, name in enumerate(models))
    visit.counted(Snapshot(gpus=gpus, workers=workers, clock_s=1000))
    return visit


def enter(minute, *visits):
    """Returns the messages of the crashes' events, and of their notifications."""
    with history.opened(PATH) as journal:
        found = bookkeeping.enter(journal.ledger, list(visits), T0 + 60 * minute)
        told = crashes.announce(journal, found, T0 + 60 * minute)
    return tuple([event.message for event in events] for events in told)


def account(until, since=0, *selectors, **narrowing):
    with history.opened(PATH) as journal:
        return account_for(journal, T0 + 60 * since, T0 + 60 * until, Selection(selectors, **narrowing), ())


@pytest.mark.parametrize(
    "minutes", [range(0, 61, 5), sorted([*range(0, 61, 5), *range(1, 60, 7), 30])], ids=["one timer", "two"]
)
@pytest.mark.parametrize("since", [0, -30 * 1440])
def test_an_hour_costs_the_same_however_many_passes_saw_it(minutes, since):
    for minute in minutes:
        enter(minute, seen(A, worker(100 * minute)))
    period = account(60, since).period
    assert (period.usd, period.idle_usd, period.observed_s) == approx((12, 6, 3600))
    assert (period.pools[0].units, period.pools[0].per_usd) == approx((6000, 1000))
    assert account(60, 17).period.usd == approx(12 * 43 / 60)


def test_an_older_count_that_arrives_late_adds_nothing():
    for minute, total in [(0, 0), (5, 500), (6, 400), (10, 1000)]:
        enter(minute, seen(A, worker(total)))
    assert account(10).period.pools[0].units == 1000


def test_a_gap_has_neither_money_nor_work():
    for minute in (0, 5, 100, 105):
        enter(minute, seen(A, worker(100 * minute)))
    period, notes, *_ = account(105)
    assert (period.usd, period.pools[0].units, period.observed_s) == approx((2, 1000, 600))
    assert period.gaps == ((T0 + 300, T0 + 6000),) and "95m of this time, in 1 gap" in notes[1]


def test_an_unreachable_host_is_billed_and_its_work_counts_when_it_is_back():
    for minute in range(0, 61, 5):
        enter(minute, Visit(A) if 0 < minute < 60 else seen(A, worker(100 * minute)))
    period, notes, *_ = account(60)
    assert (period.usd, period.idle_usd, period.pools[0].per_usd) == approx((12, 0.5, 1000))
    assert [model.model for model in period.models] == ["L4"] and "$11.00 went on GPUs" in notes[1]


def test_a_stopped_rental_costs_its_disk_and_no_price_is_not_free():
    stopped = replace(A, billed_disk=BilledDisk(0.6), skipped="stopped")
    for minute in (0, 10):
        enter(minute, Visit(stopped), seen(Host(name="b"), worker(minute)))
    period, notes, *_ = account(10)
    assert [(host.usd, host.idle_usd) for host in period.hosts] == [(0.1, 0), (None, None)]
    assert (period.usd, period.priced_usd, period.pools[0].units, period.pools[0].per_usd) == (None, 0.1, 10, None)
    assert notes[1].endswith("unknown: b.")


@pytest.mark.parametrize("disk_price", [0, None])
def test_a_released_rental_is_billed_until_its_release(disk_price):
    released = Visit(A)
    released.steps.append(Step(action="release", pool=None, worker=None, gpus=(), reason="stopped", ok=True))
    for minute, visit in [(0, seen(A)), (5, released), (10, Visit(replace(A, billed_disk=BilledDisk(disk_price))))]:
        enter(minute, visit)
    period = account(10).period
    assert (period.usd, period.idle_usd) == approx((1, 1))


def test_selectors_pools_and_models_narrow_the_report():
    for minute in (0, 5):
        enter(minute, seen(A, worker(minute), models=("L4", "A40")), seen(Host(name="b", usd_per_hour=24)))
    assert [account(5, 0, selector).period.usd for selector in ("tag:big", "!a", "*")] == approx([1, 2, 3])
    assert [account(5, gpu="A40").period.usd, account(5, pool="p").period.usd] == approx([0.5, 0.5])
    for wrong in ({"gpu": "H100"}, {"pool": "q"}):
        with pytest.raises(UsageError):
            account(5, **wrong)
    with pytest.raises(UsageError, match="no host matches c"):
        account(5, 0, "c")


def test_old_rows_are_pruned():
    for minute in (0, 5):
        enter(minute, seen(A, worker(minute)))
    enter(3 * 1440, seen(Host(name="b")))
    assert (account(5).period.usd, account(3 * 1440).period.usd) == (None, approx(1))
    enter(91 * 1440, seen(Host(name="b")))
    with history.opened(PATH) as journal:
        assert (list(journal.ledger.machines()), journal.ledger.totals(0, 3600), journal.ledger.observed(0)) == (
            ["b"],
            {},
            [],
        )


def crashed(times, launched_at=1, host=A):
    return seen(host, worker(launched_at=launched_at, crashes={"SIGSEGV": CrashCount(times, 999, "boom")}))


def test_each_crash_is_recorded_once_and_a_loop_is_notified_once_an_hour():
    once = ["w0 of the pool p crashed (SIGSEGV): boom"]
    assert enter(0, seen(A)) == ([], [])
    assert enter(5, crashed(1)) == (once, once)
    assert enter(6, crashed(1)) == ([], [])
    assert enter(10, crashed(4)) == (["w0 of the pool p crashed 3 times (SIGSEGV): boom"], [])
    assert enter(11, crashed(2)) == ([], [])
    assert enter(15, crashed(1, launched_at=2)) == (once, [])
    loop = [("a", Condition("crash_loop", "p").stored_name)]
    with history.opened(PATH) as journal:
        journal.change_conditions(loop, ())
    assert enter(70, crashed(5)) == (once, [])
    with history.opened(PATH) as journal:
        journal.change_conditions((), loop)
    assert enter(75, crashed(6)) == (once, once)
    assert [(crash.cause, crash.count) for crash in account(75).period.crashes] == [("SIGSEGV", 7)]


@pytest.mark.parametrize(
    ("cgroup", "file"), [("0::/job", "job/memory.events"), ("4:memory:/docker/1", "memory/memory.oom_control")]
)
def test_a_kill_is_out_of_memory_only_with_the_cgroups_word(tmp_path, cgroup, file):
    for name, text in {"proc/self/cgroup": cgroup, f"sys/fs/cgroup/{file}": "oom 9\noom_kill 2\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert resources.oom_kills(str(tmp_path)) == 2
    causes = [
        keepers_crashes.cause_of(*case) for case in [(137, True), (137, False), (139, True), (3, True), (255, False)]
    ]
    assert causes == ["out of memory", "SIGKILL", "SIGSEGV", "status 3", "status 255"]


STORIES = {
    "joins and leaves": (["ab", "abc", "ac", "ac", "ac"], ["1 joined c", "3 left b"]),
    "a partial listing": (["ab", "a", "ab", "a", "ab"], []),
    "empty listings": (["ab", "", "", "ab", "", "", ""], ["6 left a", "6 left b"]),
    "failed listings": (["ab", "failed", "failed", "failed", "ab"], []),
    "a first listing that fails": (["failed", "ab"], []),
    "a narrower selector": (["ab", "ac only a", "ac only a", "ac"], ["3 joined c", "3 left b"]),
    "released": (["ab", "release b", "a", "a"], []),
    "released long ago, and used since": (["ab", "release b", *["ab"] * 4, "a", "a"], ["7 left b"]),
    "another source": (["ab", "c elsewhere", "c elsewhere", "c elsewhere"], []),
}


@pytest.mark.parametrize(("passes", "expected"), STORIES.values(), ids=STORIES)
def test_rentals_that_join_and_leave(passes, expected):
    told = []
    with history.opened(PATH) as journal:
        for number, story in enumerate(passes):
            now, names = T0 + 300 * number, story.partition(" ")[0]
            if names == "release":
                journal.add([Event(now, "release", story[-1], None, "")])
                continue
            problems = (Problem("source", "down"),) if names == "failed" else ()
            hosts = tuple(
                Host(name=name, rental=Rental("vast", name), source="vast") for name in ("" if problems else names)
            )
            inventory = Inventory(
                path=PATH, sources=(ProviderSource(type="runpod" if "elsewhere" in story else "vast"),)
            )
            listing, selectors = Listing(hosts, (), problems, frozenset(), {}), ("a",) if "only" in story else ()
            told += [
                f"{number} {e.kind} {e.host}" for e in rentals.changes(journal, inventory, listing, selectors, now, now)
            ]
    assert told == expected
