"""What counts as a use of a host, for how long it has been idle, and what the release hold does to plans."""

import os
import time

import pytest

from fleetctl.agent import RequestError, claims, procs, rental, uses, vast_stop, watcher
from fleetctl.agent.process_readings import Reading
from fleetctl.agent.records import Records
from fleetctl.inventory.job import Job
from fleetctl.inventory.pool import Pool
from fleetctl.model import Host, Rental, Snapshot
from fleetctl.plan import groups
from fleetctl.plan.placement import find_placements, placements_if_empty
from fleetctl.plan.pools import Goal, plan
from fleetctl.plan.reasons import SimpleObstacle
from tests.unit.test_plan import make_gpu, make_worker

MIB = 1 << 20
PTS_0, PTS_1, TTY_1 = 136 << 8, 136 << 8 | 1, 4 << 8 | 1


def process(pid, name, parent=1, session=None, terminal=0, **fields):
    reading = Reading(pid, name, parent, session or pid, terminal)
    vars(reading).update({"moved_bytes": 0, "is_prompt": name == "bash", **fields})
    return reading


@pytest.mark.parametrize(
    ("kind", "observed", "phrase"),
    [
        ("worker", {"state": "running"}, "the worker a is running"),
        ("worker", {"state": "backoff"}, "the worker a is in backoff"),
        ("worker", {"state": "stopping"}, "the worker a is stopping"),
        ("worker", {"state": "running", "adoption": {"fits": []}}, "the adopted worker a is running"),
        ("worker", {"state": "lost", "leftovers": True}, "the worker a has left processes behind"),
        ("worker", {"state": "finished"}, None),
        ("setup", {"state": "starting"}, "the setup a is starting"),
        ("setup", {"state": "failed"}, None),
        ("task", {"state": "finished"}, "the result of the task a has not been read"),
    ],
)
def test_workers_tasks_and_setups(kind, observed, phrase):
    assert uses.of_occupant(kind, {"name": "a", **observed}, kind == "task") == ([phrase] if phrase else [])


@pytest.mark.parametrize(
    ("gpu", "phrase"),
    [
        ({"used_mib": 1023, "util": 4}, None),
        ({"used_mib": 1024, "util": 0}, "holds 1.0 GiB"),
        ({"used_mib": 0, "util": 5}, "is 5 % busy"),
        ({"fault": "GPU is lost"}, "cannot be read"),
        ({"denied": True}, "cannot be read"),
        ({"util": 0}, "cannot be read"),
        ({"used_mib": 0}, "cannot be read"),
        ({"used_mib": 0, "processes": 0}, None),
        ({"used_mib": 9000, "util": 0, "shared": True, "processes": 0}, None),
        ({"used_mib": 9000, "util": 0, "shared": True, "processes": 1}, "has a process on it"),
    ],
)
def test_gpus(gpu, phrase):
    assert uses.of_gpu({"index": 0, **gpu}) == ([f"GPU 0 {phrase}"] if phrase else [])


LOGIN = ["someone is logged in at pts/1"]
TMUX = [process(5, "tmux: server"), process(6, "bash", 5, terminal=PTS_1)]
TERMINALS = {
    "the container's entry shell": ([process(5, "bash", 1, 1, PTS_0), process(6, "jupyter", 5, 1, PTS_0)], []),
    "a login": ([process(5, "sshd-session"), process(6, "bash", 5, terminal=PTS_1)], LOGIN),
    "ssh -t with a command": ([process(5, "sshd"), process(6, "htop", 5, terminal=PTS_1)], LOGIN),
    "docker exec": ([process(6, "python", 0, terminal=PTS_1)], LOGIN),
    "a terminal in Jupyter": ([process(5, "jupyter-lab"), process(6, "bash", 5, terminal=PTS_1)], LOGIN),
    "a login prompt": ([process(5, "agetty", terminal=TTY_1)], []),
    "a service on a terminal": ([process(5, "unbuffer"), process(6, "jupyter", 5, terminal=PTS_1)], []),
    "an idle shell in tmux": (TMUX, []),
    "a command in tmux": (
        [*TMUX, process(7, "vim", 6, 6, PTS_1)],
        ["the process vim (pid 7) is running in a terminal at pts/1"],
    ),
}


@pytest.mark.parametrize("name", TERMINALS)
def test_terminals(name):
    processes, phrases = TERMINALS[name]
    assert uses.of_terminals({p.pid: p for p in [process(1, "bash", 0, 1, PTS_0), *processes]}) == phrases


@pytest.mark.parametrize(
    ("now", "before", "span_s", "phrase"),
    [
        ({"cpu_s": 1014, "moved_bytes": 929 * MIB}, (1000, 900 * MIB, False), 300, None),
        ({"cpu_s": 1015}, (1000, 0, False), 300, "is using the CPU"),
        ({"moved_bytes": 30 * MIB}, (0, 0, False), 300, "is moving data"),
        ({"cpu_s": 0.09, "moved_bytes": 200_000}, (0, 0, False), 0.5, None),
        ({"cpu_s": 2, "age_s": 3}, None, 300, "is using the CPU"),
        ({"cpu_s": 2, "age_s": 200}, None, 300, None),
        ({"cpu_s": 300, "is_ours": True}, (0, 0, False), 300, None),
        ({"moved_bytes": None}, (0, None, True), 300, None),
        ({"moved_bytes": None, "waits_for_disk": True}, (0, None, True), 300, "is moving data"),
    ],
)
def test_other_processes(now, before, span_s, phrase):
    found = uses.of_work([process(9, "rsync", **now)], {"9": before} if before else {}, span_s)
    assert found == ([f"the process rsync (pid 9) {phrase}"] if phrase else [])


@pytest.mark.parametrize(
    ("now_s", "quiet", "was_idle", "in_use", "since"),
    [
        (1600, "q", 100, False, 100),
        (1601, "q", 100, False, 1601),
        (1100, "q", 100, True, None),
        (1100, "q", None, False, 1100),
        (1100, "other", 100, False, 1100),
        (1100, None, 100, False, 1100),
        (900, "q", 100, False, 900),
    ],
)
def test_the_idle_count(now_s, quiet, was_idle, in_use, since):
    assert uses.idle_since({"at": 1000, "quiet": "q", "idle_since": was_idle}, now_s, quiet, in_use) == since


@pytest.mark.parametrize(
    ("environments", "instance"),
    [
        ([{"CONTAINER_ID": "12", "VAST_CONTAINERLABEL": "C.12"}, {}], Rental("vast", "12").instance),
        ([{}, {"VAST_CONTAINERLABEL": "C.12"}], Rental("vast", "12").instance),
        ([{"RUNPOD_POD_ID": "abc"}], Rental("runpod", "abc").instance),
        ([{"CONTAINER_ID": "12"}, {"CONTAINER_ID": "13"}], None),
        ([{"CONTAINER_ID": "fedora-toolbox"}], None),
    ],
)
def test_the_hosts_own_id(environments, instance):
    assert rental.instance_in(environments) == instance


def test_a_claim_counts_until_its_job_ends_or_it_lapses(monkeypatch):
    claims.set_claim("j", "me")
    claims.renew("j", "another", under_way=False)
    assert claims.under_way() == ["j"]
    os.utime(Records("jobs").path("j"), (0, time.time() - 86_401))
    assert claims.under_way() == []
    claims.renew("j", "me", under_way=True)
    assert claims.under_way() == ["j"]
    tomorrow_s = procs.uptime_s() + 86_401
    monkeypatch.setattr(procs, "uptime_s", lambda: tomorrow_s)
    assert claims.under_way() == []
    claims.renew("j", "me", under_way=False)
    assert claims.under_way() == []
    claims.set_claim("j", "me")
    assert claims.under_way() == ["j"]


def test_the_release_hold_allows_stops_and_no_starts():
    pool, host, job = Pool(name="p", command="x", per_gpu={"default": 2}), Host(name="n1"), Job(name="j", command="x")

    def held(letters):
        return Snapshot(gpus=(make_gpu(),), workers=tuple(map(make_worker, letters)), release_hold="token")

    (waits,) = plan([pool], host, held(""), Goal()).moves
    assert (waits.action, waits.reason.cause, waits.shortfall) == ("hold", SimpleObstacle.RELEASING, None)
    assert [move.action for move in plan([pool], host, held("abc"), Goal(rebalance=True)).moves] == ["stop"]
    assert [move.shortfall.code for move in plan([pool], host, held("ab"), Goal(rollout=True)).moves] == ["releasing"]
    assert groups.why_unfit(pool, host, held(""), Goal()) is groups.Unfit.RELEASING
    assert find_placements(job, "j", host, held(""), {}, 1).obstacles == {None: SimpleObstacle.RELEASING}
    assert placements_if_empty(job, host, held("")).free


@pytest.mark.parametrize(
    ("changes", "drained", "states", "why"),
    [
        ({}, False, {"finished", "failed"}, None),
        ({"idle_s": 59}, False, set(), "it has not yet been idle for 60 s"),
        ({"uses": ["GPU 0 is 9 % busy"], "idle_s": None}, False, set(), "it is in use: GPU 0 is 9 % busy"),
        ({"has_run": False}, False, set(), "nothing of fleetctl's has run here"),
        ({}, True, set(), "it is drained"),
        ({}, False, {"finished", "stopped"}, "it has a stopped worker"),
        ({}, False, {"lost"}, "it has a lost worker"),
    ],
)
def test_when_a_host_may_stop_itself(changes, drained, states, why):
    assert watcher.why_it_stays({"uses": [], "has_run": True, "idle_s": 60, **changes}, 60, drained, states) == why


@pytest.mark.parametrize(
    ("status", "body", "outcome"),
    [
        (200, b'{"success": true}', "accepted"),
        (200, b'{"success": false, "error": "FAKE-SECRET"}', "refused"),
        (200, b"<html>", "unclear"),
        (200, b"[]", "unclear"),
        (302, b"", "refused"),
        (429, b"", "refused"),
        (502, b'{"success": true}', "unclear"),
    ],
)
def test_vasts_answers_to_a_stop(status, body, outcome):
    assert vast_stop.read_answer(status, body) == (outcome, f"status {status}")


def test_the_instances_key_is_never_sent_in_the_clear(monkeypatch):
    monkeypatch.setattr(procs, "environ_of", lambda _: {"CONTAINER_ID": "7", "CONTAINER_API_KEY": "FAKE-SECRET"})
    monkeypatch.delenv("CONTAINER_ID", raising=False)
    vast_stop.check("vast-7", "https://vast.invalid")
    with pytest.raises(RequestError, match="https://"):
        vast_stop.check("vast-7", "http://vast.invalid")
