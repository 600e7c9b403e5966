"""A pool's backlog: reading its number, what the planner does with it, and the time and money to finish."""

import asyncio

import pytest
import yaml

from fleetctl import inventory
from fleetctl.commands.fleet_report import report_of
from fleetctl.errors import FleetError
from fleetctl.inventory.backlog import Backlog
from fleetctl.metrics.measure import measure
from fleetctl.model import Snapshot
from fleetctl.plan.pools import Goal, Tuning
from fleetctl.report import Problem
from fleetctl.session.backlogs import read_backlog, units_in
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import open_session
from tests.unit.test_plan import brief, make_gpu, make_worker, moves

NUMBERS = {
    "  1200\n\n": 1200,
    "1,200\r\n": 1200,
    "(integer) 5\n": 5,
    '"7"': 7,
    "0": 0,
    "2.5": 2.5,
    "1.1k": 1100,
    "1.2e+06": 1_200_000,
    " count \n-------\n    42\n(1 row)\n\n": 42,
    "  12 2024 queue.txt": None,
    "  12 queue2.txt": 12,
    " 3 a.txt\n 4 b.txt\n 7 total": 7,
    " 3 a.txt\n 4 b.txt": None,
    **dict.fromkeys(["", " \n", "-1", "-0", "1,20", "0,000", "1.200", "1 200", "3\n4", "nan", "inf", "1e99", "(nil)", "5m", "\u0663", "9" * 5000]),
}  # fmt: skip


@pytest.mark.parametrize("output", NUMBERS, ids=lambda output: ascii(output[:20]))
def test_only_an_unambiguous_number_is_read(output):
    if NUMBERS[output] is None:
        with pytest.raises(FleetError, match="it printed"):
            units_in(output, "wc -l *.txt")
    else:
        assert units_in(output, "wc -l *.txt") == NUMBERS[output]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("echo done | grep -c todo", 0),
        ("echo done | grep todo | wc -l", 0),
        ("yes 3 | head -1", 3),
        ("echo done | grep todo | grep -c new", 0),
        ("(exit 22) | grep -c todo", "status 22"),
        ("false | grep todo | wc -l", "status 1"),
        ("echo $(ls missing | wc -l)", "it printed 0, and also an error"),
        ("echo warning >&2; echo 5", 5),
        ("cat missing | wc -l", "status 1: cat: missing"),
        ("cat missing | grep -c todo", "status 1: cat: missing"),
        ("cd missing\necho 0", "status 1"),
        ("echo 404 Not Found", "`404 Not Found`, which is not one number"),
    ],
)
def test_a_command_that_fails_anywhere_gives_no_number(tmp_path, command, expected):
    reading = read_backlog(Backlog(command=command), tmp_path)
    if isinstance(expected, str):
        with pytest.raises(FleetError, match=expected):
            asyncio.run(reading)
    else:
        assert asyncio.run(reading) == expected


ENDED = [make_worker("a", "finished"), make_worker("b", "stopped"), make_worker("c", "lost")]
PLANS = {
    "none is started at 0": (0, {}, ["hold 0"]),
    "work wakes the finished and not the stopped": (5, {}, ["start n1a 0", "start n1c 0", "start n1d 0"]),
    "unknown keeps the usual targets": (None, {}, ["start n1c 0", "start n1d 0"]),
    "one that was just woken rests": (5, {"resting": frozenset(["n1a"])}, ["hold n1a 0", "start n1c 0", "start n1d 0"]),
    "top-up ignores it": (0, {"rebalance": False}, [f"start n1{letter} 0" for letter in "abcd"]),
}


@pytest.mark.parametrize(("backlog", "goal", "expected"), PLANS.values(), ids=PLANS)
def test_the_planner_obeys_the_backlog(backlog, goal, expected):
    assert (
        brief(moves(ENDED, per_gpu=4, goal=Goal(**{"rebalance": True, "backlogs": {"p": backlog}, **goal}))) == expected
    )


def test_nothing_is_a_shortfall_at_0_and_a_surplus_is_still_stopped():
    blocked = {"p": Problem("secret_missing", "TOKEN is not set")}
    for backlog, expected in ((0, []), (1, ["crash_loop", "secret_missing"])):
        goal = Goal(rebalance=True, backlogs={"p": backlog}, blocked=blocked)
        assert [m.shortfall.code for m in moves([make_worker("a", "failed")], goal=goal) if m.shortfall] == expected
        assert brief(moves(map(make_worker, "abc"), goal=goal)) == ["stop n1c 0"]


def test_a_trial_of_tune_ignores_the_backlog():
    assert Goal(rebalance=True, backlogs={"p": 0}, tuning=Tuning("t", {}, frozenset())).backlog_of("p") is None


def load(folder, **pools):
    hosts = [
        {"name": name, "address": "127.0.0.1", "port": 1 + n, "usd_per_hour": 1 + n}
        for n, name in enumerate(["n1", "n2"])
    ]
    pools = {name: {"command": name, "per_gpu": 1, "progress": "(.)", **keys} for name, keys in pools.items()}
    (folder / "inventory.yaml").write_text(yaml.safe_dump({"hosts": hosts, "pools": pools}))
    return inventory.load(folder / "inventory.yaml")


def test_the_key_outdates_no_worker(tmp_path):
    assert (
        load(tmp_path, p={}).pools[0].revision() == load(tmp_path, p={"backlog": {"command": "x"}}).pools[0].revision()
    )


def after_pass(loaded, selection, rates):
    """A pass in which each host in `rates` shows one worker. The two hosts have different GPU models."""

    async def run():
        async with Controller(loaded) as controller, open_session(controller, selection) as session:
            await asyncio.gather(session.read_backlogs(), session.read_backlogs())
            for visit in session.visits:
                if (name := visit.host.name) in rates:
                    gpu = make_gpu(name="L40S") if name == "n2" else make_gpu()
                    visit.counted(Snapshot(gpus=(gpu,), workers=(make_worker("a", per_hour=rates[name]),)))
        return session

    return asyncio.run(run())


def test_every_pool_is_read_once_whatever_is_selected(tmp_path):
    slow = {"backlog": {"command": "sleep 60", "timeout": 0.1}}
    loaded = load(tmp_path, p={"backlog": {"command": "echo >>runs; wc -l runs"}}, q=slow, r={})
    session = after_pass(loaded, Selection(pool="p"), {})
    assert (session.backlogs, session.problems) == ({"p": 1, "q": None}, [])
    assert (tmp_path / "runs").read_text() == "\n"
    assert "did not finish in 0.1 s" in session.backlog_problems["q"].message


@pytest.mark.parametrize(
    ("selection", "rates", "expected"),
    [
        ({}, {"n1": 100, "n2": 500}, (7200, 6)),
        ({"selectors": ["n*"], "pool": "p"}, {"n1": 100, "n2": 500}, (7200, 6)),
        ({"selectors": ["n1"]}, {"n1": 100}, (None, None)),
        ({"gpu": "L40S"}, {"n1": 100, "n2": 500}, (None, None)),
        ({}, {"n1": 100}, (None, None)),
        ({}, {"n1": 100, "n2": None}, (None, None)),
        ({}, {"n1": 0, "n2": 0}, (None, None)),
    ],
)
def test_only_the_whole_pool_gives_a_time_and_a_cost(tmp_path, selection, rates, expected):
    session = after_pass(load(tmp_path, p={"backlog": {"command": "echo 1,200"}}), Selection(**selection), rates)
    report = report_of(session)
    assert {(row.backlog, row.eta_s, row.usd_to_finish) for row in report.summary} == {(1200, *expected)}
    text = measure(session, report).to_text()
    assert 'fleetctl_pool_backlog{pool="p"} 1200' in text
    assert ('fleetctl_pool_eta_seconds{pool="p"} 7200' in text) == ("usd_to_finish" in text) == bool(expected[0])
