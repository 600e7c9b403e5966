"""What a trial makes of the readings from a host, and when its result is sure enough to be written."""

import asyncio
from types import SimpleNamespace

import pytest

from bench import curves
from fleetctl.events.conditions import host_conditions
from fleetctl.inventory.pool import Pool
from fleetctl.model import Host, Snapshot
from fleetctl.plan.curve import Window
from fleetctl.plan.doubt import doubt_about
from fleetctl.plan.groups import Group, Member
from fleetctl.plan.search import Search, choose, next_count
from fleetctl.plan.slots import Slot
from fleetctl.session.visit import Visit
from fleetctl.tuning.group import GroupSearch, Settings
from fleetctl.tuning.results import result_of
from fleetctl.tuning.trial import Abandoned, Crashed, HostTrial, Measured, NoRoom
from tests.unit.test_plan import make_gpu, make_worker

POLL_S = 10


def group_of(gpus=1, before=2, **keys):
    slots = [Slot(gpus=(index,), wanted=before) for index in range(gpus)]
    member = Member(Host(name="n1"), slots, make_gpu(), None, 8, 1.0, None)
    return Group(
        Pool(name="p", command="x", per_gpu={"default": before}, **keys), "RTX 4090", [member], [member], False
    )


class ScriptedHost:
    """`script` gives the workers at each time. The clock moves on with every reading."""

    def __init__(self, script, group=None):
        self.script, self.now, self.gpus = script, 0, (make_gpu(),)
        self.visit = Visit(Host(name="n1"))
        self.session = SimpleNamespace(clock=SimpleNamespace(monotonic=lambda: self.now))
        group = group or group_of()
        self.trial = HostTrial(self, self, group, group.members[0], "mine", window_s=3)

    async def observe(self, gpus=True):
        self.now += POLL_S
        workers = tuple(self.script(self.now))
        self.visit.counted(Snapshot(gpus=self.gpus, workers=workers, tuning="mine", clock_s=self.now))

    async def read_progress(self):
        """The script has given the counters already."""

    def measure(self, count):
        return asyncio.run(self.trial.measure(count, lambda: False))


def working(letter, now, **more):
    return make_worker(letter, **{"count": 5 * now, "counted_at": now, **more})


def host_at_work():
    host = ScriptedHost(lambda now: [working("a", now)])
    assert host.measure(1).per_hour == pytest.approx(5 * 3600)
    return host


def test_a_worker_may_load_for_longer_than_ten_windows():
    host = host_at_work()
    ready_at = host.now + 80
    host.script = lambda now: [working("a", now), working("b", now) if now > ready_at else make_worker("b")]
    assert host.measure(2).per_hour == pytest.approx(10 * 3600)


@pytest.mark.parametrize(("failures", "result"), [(0, Measured), (1, Crashed)])
def test_a_worker_that_ends_well_and_is_run_again_has_not_crashed(failures, result):
    def script(now):
        if now == 30:
            return [working("a", now), make_worker("b", "backoff", failures=failures, exit_code=failures)]
        return [working("a", now), working("b", now, restarts=now > 30, failures=failures * (now > 30))]

    assert isinstance(ScriptedHost(script).measure(2), result)


def test_a_worker_whose_counter_stops_has_stalled():
    host = ScriptedHost(lambda now: [working("a", now), working("b", min(now, 30))])
    assert host.measure(2) == Crashed(stalled=True)


def test_a_gpu_that_becomes_faulty_takes_its_host_out_and_sets_no_limit():
    host = ScriptedHost(lambda now: [working("a", now), make_worker("b", "failed" if now > 10 else "running")])
    host.gpus = (make_gpu(fault="lost"),)
    with pytest.raises(Abandoned, match="faulty"):
        host.measure(2)


def test_max_per_host_is_shared_evenly_among_the_gpus():
    assert ScriptedHost(lambda now: [], group_of(gpus=2, max_per_host=7)).measure(4) == NoRoom(3)


def test_a_crash_during_a_trial_is_not_announced():
    def announced(lease):
        visit = Visit(Host(name="n1"))
        visit.counted(Snapshot(gpus=(), workers=(make_worker("a", "failed"),), tuning=lease))
        return [condition.kind for condition, message in host_conditions(visit, []).items() if message]

    assert (announced(None), announced("mine")) == (["crash_loop"], [])


def result(rounds, before=2, most=16):
    """Each round is a count, with a rate or with what else a host gave."""
    run = GroupSearch(None, None, group_of(before=before), Settings(60, most, "mine"))
    run.finished = True
    for count, found in rounds:
        run._counts.append(count)
        run._results["n1"].append(Measured(found, 0, 99) if isinstance(found, int) else found)
    return result_of(run)


CLEAR = {
    "more": ([(2, 200), (2, 201), (4, 300), (5, 250)], 2, 16, 4),
    "fewer for the same work": ([(2, 200), (2, 200), (1, 200), (1, 200)], 2, 16, 1),
    "the present count crashes": ([(2, Crashed()), (1, 100), (1, 100)], 2, 16, 1),
    "flat long before --max": ([(8, 200), (8, 200), (2, 200), (2, 200), (1, 100)], 24, 8, 2),
}
DOUBTFUL = {
    "noise": ([(2, 180), (2, 230), (3, 250), (3, 205), (1, 100)], 2, 16, "vary too much"),
    "above --max": ([(2, 200), (2, 200), (1, 100)], 4, 2, "give --max 4"),
    "no room on one host": ([(4, NoRoom(2)), (2, 200), (2, 200), (1, 100)], 4, 16, "no room"),
    "a crash for another cause": ([(4, 400), (4, 400), (2, Crashed()), (1, 100)], 4, 16, "4 had worked before 2"),
}


@pytest.mark.parametrize("name", CLEAR)
def test_a_clear_result_is_sure(name):
    *search, best = CLEAR[name]
    found = result(*search)
    assert (found.best, found.doubt) == (best, None)


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_change_that_was_not_shown_to_be_good_is_in_doubt_and_claims_no_saving(name):
    *search, why = DOUBTFUL[name]
    found = result(*search)
    assert found.best != found.before and why in found.doubt and found.usd_saved_per_hour is None


def test_a_sure_gain_has_a_saving():
    assert result([(2, 200), (2, 200), (4, 400)]).usd_saved_per_hour == 0.5


def test_a_stall_is_not_called_a_crash():
    assert "stall" in result([(2, 200), (2, 200), (3, Crashed(stalled=True))]).reason
    assert result([(2, 200), (2, 200), (3, Crashed())]).reason == "3 workers crash"


def test_a_count_that_has_run_fits_in_the_ram_whatever_fewer_workers_suggest():
    found = result([(4, 400), (4, 400), (1, Measured(100, 0, memory_allows=3))], before=4)
    assert (found.best, found.reason) == (4, "there is no room for more than 4 workers")


def test_most_moves_that_noise_makes_from_the_best_count_are_in_doubt():
    moved = sure = 0
    for gpu in map(curves.Gpu, range(1, 300, 5)):
        windows: list[Window] = []
        before = gpu.rates.index(max(gpu.rates)) + 1
        while count := next_count(search := Search(before, gpu.limit, windows)):
            windows.append(gpu.measure(count))
        best = choose(search).best
        if best > before or gpu.rates[best - 1] < 0.95 * max(gpu.rates):
            moved, sure = moved + 1, sure + (doubt_about(search, best) is None)
    assert moved >= 5 and sure < moved / 2
