"""Today's code opens the files that release 0.1.0 stored, and refuses those of a release still to come."""

import contextlib
import json
import re
import sqlite3

import pytest

from tests.compat import scenario, stored
from tests.compat.release import FIXTURES
from tests.compat.scenario import POOLS, SECRETS, lines
from tests.driver import acted, job_of, states, steps, task_states
from tests.lab import until

NEWER = 999


@pytest.fixture
def host(lab, ctl, dead_port):
    """A host and a controller with the state that the scenario left. `host.values` fills the placeholders."""
    host = lab.add(gpus=scenario.GPUS)
    host.values = stored.placeholders(ctl, host, dead_port)
    scenario.write_project(ctl, host)
    stored.restore(host, host.values)
    return host


def cut_to(old, new):
    """`new` without the keys that `old` lacks, since keys may be added."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: cut_to(old[key], value) for key, value in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list):
        return [*map(cut_to, old, new), *new[len(old) :]]
    return new


def outdated(ctl):
    return [worker["name"] for worker in ctl.json("ps")["hosts"][0]["workers"] if worker["outdated"]]


def test_events_jobs_secrets_and_records_read_as_the_release_read_them(ctl, host, dead_port):
    scenario.write_project(ctl, host, scenario.unreachable_host(dead_port))
    expected = json.loads(stored.filled((FIXTURES / "readings.json").read_text(), host.values))
    # The first reading may migrate the files, and the second finds what that left.
    for _ in range(2):
        assert cut_to(expected, stored.read_back(ctl)) == expected


def test_unsent_notifications_go_out_and_known_conditions_are_not_told_again(ctl, host, dead_port):
    scenario.write_project(ctl, host, scenario.unreachable_host(dead_port))
    (ctl.folder / "listening").touch()
    before = ctl.json("events", "--lines", 1000)["events"]
    for _ in range(2):
        ctl("rebalance", status=1)
    assert (ctl.folder / "told").read_text().splitlines()[1:] == [
        "the job table has ended, done: 2 of 2 tasks done",
        "nc-048e of the pool broken keeps exiting with status 3",
        "gone is unreachable: connection refused",
    ]
    assert ctl.json("events", "--lines", 1000)["events"] == before


def test_the_drain_the_stop_the_setup_and_the_secrets_still_hold(ctl, host):
    assert acted(ctl.json("rebalance", "--pool", "encode", status=None), "start") == []
    (ctl.folder / "listening").touch()
    ctl("undrain", "nc-048")
    report = ctl.json("rebalance", "--pool", "encode")
    assert states(report) == {"nc-048a": "running", "nc-048b": "stopped", "nc-048c": "running"}
    assert (steps(report, "setup"), lines(host, "setup.ran")) == ([], [])
    assert until(lambda: lines(host, "nc-048a.secrets")) == [" ".join(SECRETS.values())]


def test_the_stored_digests_decide_what_is_outdated(ctl, host):
    encode = ["nc-048a", "nc-048b", "nc-048c"]
    harmless = {**POOLS["encode"], "per_gpu": 4, "stop_timeout": 5, "secrets": list(reversed(SECRETS))}
    scenario.write_project(ctl, host, pools={**POOLS, "encode": harmless})
    assert outdated(ctl) == []
    (ctl.folder / "settings.txt").write_text("batch=16\n")
    assert outdated(ctl) == encode
    scenario.write_project(ctl, host, pools={**POOLS, "once": {**POOLS["once"], "env": {"NEW": "1"}}})
    assert outdated(ctl) == ["nc-048d"]


def test_stored_jobs_go_on_from_where_they_were(ctl, host):
    (ctl.folder / "listening").touch()
    for name in ("half.go", "mended", "part-0", "part-1"):
        host.path(f"/srv/app/{name}").write_text("x")
    ctl("undrain", "nc-048")
    # The third task was running when the host rebooted.
    assert task_states(ctl.json("run", "half")) == ["done"] * 4
    assert sorted(lines(host, "half.ran")) == ["2", "3"]
    for name in ("whole", "table"):
        assert (task_states(ctl.json("run", name)), lines(host, f"{name}.ran")) == (["done", "done"], [])
    assert task_states(ctl.json("retry", "failing")) == ["done"] * 3
    assert lines(host, "failing.ran") == ["1", "then"]
    assert job_of(ctl.json("run", "tagged", "tag=a", status=1))["outputs"]["missing"] == ["never-a"]
    assert lines(host, "tagged.ran") == []
    with (ctl.folder / "cases.csv").open("a") as table:
        table.write("13,new\n")
    assert task_states(ctl.json("run", "table")) == ["done"] * 3
    assert lines(host, "table.ran") == ["13 new"]


def test_a_stored_claim_keeps_another_controller_out(ctl, host, tmp_path):
    ctl("undrain", "nc-048")
    refused = ctl.json("run", "failing", env={"XDG_STATE_HOME": str(tmp_path / "other")}, status=1)
    assert "another controller" in refused["errors"][0]["message"]
    assert lines(host, "failing.ran") == []


@pytest.mark.parametrize("via", ["asyncssh", "openssh"])
def test_a_pinned_key_is_trusted_and_a_changed_one_is_refused(ctl, host, via):
    scenario.write_project(ctl, host, ssh={"host_keys": "strict", "via": via})
    assert ctl.json("ps")["hosts"][0]["state"] == "up"
    host.reboot(new_key=True)
    assert [error["code"] for error in ctl.json("ps", status=1)["errors"]] == ["host_key_changed"]


def make_newer(path):
    if path.suffix == ".sqlite":
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.execute(f"PRAGMA user_version = {NEWER}")
    else:
        path.write_text(re.sub(r'("version": |format )1\b', rf"\g<1>{NEWER}", path.read_text()))


def test_a_newer_format_is_refused_and_left_as_it_is(ctl, host, home):
    readers = {
        host.path(stored.host_folder(host)) / "workers/nc-048a.json": "ps",
        home / stored.CONTROLLER_FILES["known_hosts"]: "ps",
        home / stored.CONTROLLER_FILES["secrets.json"]: "secret set NEW --store file",
        home / stored.CONTROLLER_FILES["jobs.sql"]: "jobs",
        home / stored.CONTROLLER_FILES["journal.sql"]: "events",
    }
    for path, command in readers.items():
        original = path.read_bytes()
        make_newer(path)
        newer = path.read_bytes()
        said = ctl(*command.split(), input="value", status=1).output
        assert f"format {NEWER}" in said and "upgrade fleetctl" in said, path
        assert path.read_bytes() == newer
        path.write_bytes(original)
