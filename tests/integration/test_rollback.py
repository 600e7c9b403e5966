"""Rollouts that fail: the canary, putting the previous revision back, rejected revisions and `rollback`."""

import json

import pytest

from tests.driver import acted, codes, pool, states, steps
from tests.lab import until
from tests.releases import CRASH, app, release, versions


def other_controller(ctl):
    return {"XDG_STATE_HOME": str(ctl.folder.parent / "other-state")}


def message(report, code):
    return next(error["message"] for error in report["errors"] if error["code"] == code)


def state_files(host):
    return {path: path.stat().st_mtime_ns for path in host.state("**/*") if path.is_file() and path.suffix != ".log"}


def test_a_file_that_crashes_after_its_ready_line_is_put_back_and_stays_rejected(lab, ctl):
    drained, canary, untouched, rental = hosts = lab.add_many(["nc-001", "nc-002", "nc-003", "nc-004"])
    keys = {"files": ["app.py", "lib"], "setup": "cat lib/* >>setups"}
    (ctl.folder / "lib").mkdir()
    (ctl.folder / "lib/a").write_text("1")
    release(ctl, "good")
    ctl.write(*hosts[:3], encode=app(**keys))
    good = ctl.json("top-up")["hosts"][0]["workers"][0]["revision"]
    ctl("drain", "nc-001")
    release(ctl, "bad", CRASH)
    (ctl.folder / "lib/added").write_text("2")

    report = ctl.json("restart", "--outdated", status=1)
    assert codes(report) == [(None, "halted"), ("nc-002", "start_failed")]
    assert "previous revision was put back" in message(report, "halted") and "out of luck" in report["errors"][1]["log"]
    assert acted(report, "start") == ["nc-002a", "nc-002a"]
    assert [host["name"] for host in report["hosts"] if steps({"hosts": [host]}, "copy")] == ["nc-002"]
    assert {worker["revision"] for host in report["hosts"] for worker in host["workers"]} == {good}
    assert versions(drained, canary, untouched) == {"good": 6}
    assert "'good'" in canary.path("/srv/app/app.py").read_text() and not canary.path("/srv/app/lib/added").exists()
    assert canary.path("/srv/app/setups").read_text() == "1" + "12" + "1"
    assert "'bad'" in (ctl.folder / "app.py").read_text()

    ctl("undrain", "nc-001")
    before = state_files(canary)
    assert "is rejected" in ctl.json("rebalance")["notes"][0]
    assert state_files(canary) == before

    for host in hosts[:3]:
        host.reboot()
    assert "is rejected, so it runs" in steps(ctl.json("rebalance", "nc-002"), "start")[0]["reason"]
    # The second controller has only what the hosts tell it, and nothing good to give the new rental.
    ctl.write(*hosts, encode=app(**keys))
    report = ctl.json("rebalance", env=other_controller(ctl), status=1)
    assert codes(report) == [("nc-004", "no_good_revision")]
    assert versions(*hosts) == {"good": 6} and not rental.path("/srv/app/app.py").exists()
    assert codes(ctl.json("top-up", "nc-004", env=other_controller(ctl), status=1)) == [("nc-004", "no_good_revision")]
    ctl("top-up", "nc-004")
    assert versions(*hosts) == {"good": 8}

    release(ctl, "fixed")
    ctl("restart", "--outdated")
    assert versions(*hosts) == {"fixed": 8}


def test_each_kind_of_bad_release_leaves_the_host_as_it_was(lab, ctl):
    host = lab.add()
    release(ctl, "good")
    base = {"setup": "echo good >setup", "secrets": ["TOKEN"]}
    ctl.env["TOKEN"] = "FAKE-SECRET"
    ctl.write(host, encode=app(**base))
    ctl("top-up")
    second_kills_first = (
        "if sys.argv[2][-1] == 'b': open('die', 'w')\nwhile not os.path.exists('die'): time.sleep(0.02)"
    )
    cases = {
        "exits 0": ("sys.exit()", {"ready": None, "settle": 2}, "start_failed", False),
        "another command": (
            "",
            {"command": "exit 3", "env": {"MODE": "+"}, "workdir": "/srv/new"},
            "start_failed",
            True,
        ),
        "setup": ("", {"setup": "echo bad >setup; false"}, "setup_failed", True),
        "dies later": (f"{second_kills_first}\nif sys.argv[2][-1] == 'a': sys.exit('late')", {}, "start_failed", True),
    }
    for name, (body, keys, code, rejected) in cases.items():
        release(ctl, name, body)
        ctl.write(host, encode=app(**base | keys))
        report = ctl.json("restart", "--outdated", status=1)
        assert codes(report) == [(None, "halted"), ("nc-048", code)], name
        assert ("is rejected" in message(report, "halted")) is rejected, name
        assert versions(host) == {"good": 2}, name
        assert "'good'" in host.path("/srv/app/app.py").read_text(), name
        assert host.path("/srv/app/setup").read_text() == "good\n", name
    assert "late" in report["errors"][1]["log"]
    stored = [*host.state("**/*"), *(ctl.folder.parent / "home").rglob("*")]
    assert not [path for path in stored if path.is_file() and b"FAKE-SECRET" in path.read_bytes()]


def test_two_bad_revisions_in_a_row_go_back_to_the_good_one(lab, ctl):
    host = lab.add()
    release(ctl, "good")
    ctl.write(host, encode=app())
    ctl("top-up")
    release(ctl, "first", CRASH)
    (ctl.folder / "added").write_text("first")
    ctl.write(host, encode=app(files=["app.py", "added"]))
    assert "nothing was put back" in message(ctl.json("restart", "--all", "--no-rollback", status=1), "halted")
    assert "'first'" in host.path("/srv/app/app.py").read_text()
    release(ctl, "second", CRASH)
    (ctl.folder / "added").write_text("second")
    ctl("restart", "--outdated", env=other_controller(ctl), status=1)
    assert versions(host) == {"good": 2} and not host.path("/srv/app/added").exists()


def test_each_pool_has_its_own_canary(lab, ctl):
    hosts = lab.add_many(["nc-001", "nc-002"])
    for name in ("a.py", "b.py"):
        release(ctl, "1", name=name)
    ctl.write(*hosts, pools={"a": app("a.py", per_gpu=1), "b": app("b.py", per_gpu=1)})
    ctl("top-up")
    release(ctl, "2", name="a.py")
    release(ctl, "2", CRASH, name="b.py")
    report = ctl.json("restart", "--outdated", status=1)
    assert report["hosts"][1]["steps"] == []
    assert versions(*hosts, name="a.py") == versions(*hosts, name="b.py") == {"1": 2}
    assert len(report["notes"]) == 1 and "pool b is rejected" in report["notes"][0]


def test_rollback_goes_back_one_revision_and_restart_lifts_the_rejection(lab, ctl):
    host = lab.add()
    release(ctl, "1")
    ctl.write(host, encode=app(settle=0.3))
    ctl("top-up")
    assert codes(ctl.json("rollback", status=1)) == [(None, "no_good_revision")]
    release(ctl, "2")
    ctl.write(host, encode=app(settle=0.3, env={"MODE": "+"}))
    ctl("restart", "--outdated")
    before = state_files(host)
    planned = ctl.json("rollback", "--dry-run")
    assert (acted(planned, "start"), len(steps(planned, "restore"))) == (["nc-048a", "nc-048b"], 1)
    assert (versions(host), state_files(host)) == ({"2+": 2}, before)
    first, second = json.loads(host.state("pools/encode.json")[0].read_text())["good"]
    assert f"The pool encode would go back to revision {first}, and this would reject {second}." in planned["notes"]
    assert "Restarted 2 workers" in ctl("rollback", "--pool", "encode", env=other_controller(ctl)).stdout
    assert versions(host) == {"1": 2} and "'2'" in (ctl.folder / "app.py").read_text()
    assert "it stays rejected" in ctl.json("restart", "nc-048a", "--dry-run")["notes"][-1]
    said = " ".join(ctl("restart", "nc-048a", "--quiet").stdout.split())
    assert said.endswith(f"it is outdated; revision {second} was rejected, and is tried again")
    assert versions(host) == {"1": 1, "2+": 1}
    ctl("stop", "nc-048a")
    ctl("top-up", env=other_controller(ctl))
    assert versions(host) == {"1": 2}
    assert "the rejection ends on every host" in ctl.json("restart", "--outdated")["notes"][0]
    host.reboot()
    assert ctl.json("rebalance", env=other_controller(ctl))["notes"] == []
    assert versions(host) == {"2+": 2}


def test_a_revision_that_exits_0_is_warned_of_and_leaves_running_workers_their_files(lab, ctl):
    host = lab.add()
    release(ctl, "good")
    ctl.write(host, encode=app(per_gpu=1, ready=None))
    ctl("top-up")
    release(ctl, "quits", "sys.exit()")
    ctl.write(host, encode=app(per_gpu=2, ready=None, settle=5))
    assert "has never kept running here" in " ".join(ctl("rebalance", "--quiet").stdout.split())
    assert "'good'" in host.path("/srv/app/app.py").read_text()
    assert "nc-048b finished on revision" in ctl.json("rebalance")["notes"][0]
    ctl("rollback")
    assert versions(host) == {"good": 2}

    release(ctl, "quits too", "sys.exit()")
    halted = ctl.json("restart", "--outdated", status=1)["errors"][0]
    assert "will still start revision" in halted["message"] and "`fleetctl rollback --pool encode`" in halted["fix"]
    assert acted(ctl.json("rollback", "--pool", "encode"), "start") == []
    ctl.write(host, encode=app(per_gpu=3, ready=None))
    ctl("rebalance")
    assert versions(host) == {"good": 3}


def test_a_secret_can_be_changed_while_a_revision_is_rejected(lab, ctl):
    host = lab.add()
    release(ctl, "good")
    ctl.write(host, encode=app(per_gpu=1, secrets=["TOKEN"]))
    assert ctl("secret", "set", "TOKEN", "--store", "file", input="FAKE-SECRET-1").stderr == ""
    ctl("top-up")
    release(ctl, "bad", CRASH)
    ctl("restart", "--outdated", status=1)
    assert "keep the old TOKEN" in ctl("secret", "set", "TOKEN", "--store", "file", input="FAKE-SECRET-2").stderr
    assert "`fleetctl stop --pool encode`, then `fleetctl top-up --pool encode`" in ctl.json("ps")["notes"][0]
    ctl("stop", "--pool", "encode")
    ctl("top-up", "--pool", "encode")
    assert versions(host) == {"good": 1} and host.workers("app.py")[0].env["TOKEN"] == "FAKE-SECRET-2"


def test_a_controller_killed_while_it_puts_back_is_made_good(lab, ctl):
    host = lab.add()
    release(ctl, "good")
    wait = "touch waiting; until [ -e go ]; do sleep 0.05; done"
    ctl.write(host, encode=app(setup=f"if [ -e failed ]; then {wait}; fi"))
    ctl("top-up")
    release(ctl, "bad", "open('failed', 'w'); sys.exit(1)")
    rollout = ctl.start("restart", "--outdated")
    until(host.path("/srv/app/waiting").exists)
    rollout.kill()
    host.path("/srv/app/go").touch()
    ctl("rollback", env=other_controller(ctl))
    assert versions(host) == {"good": 2}
    assert {worker["revision"] for worker in ctl.json("ps")["hosts"][0]["workers"]} == {
        json.loads(host.state("pools/encode.json")[0].read_text())["good"][-1]
    }


def test_putting_back_never_overwrites_the_users_own_folder(lab, ctl):
    host = lab.add()
    # The project is the host's workdir, as it would be on NFS.
    project = ctl.folder = host.folder / "srv/app"
    release(ctl, "good")
    ctl.write(host, encode=app())
    ctl("top-up")
    release(ctl, "bad", CRASH)
    report = ctl.json("restart", "--outdated", status=1)
    assert "fleetctl did not write what app.py holds" in message(report, "no_good_revision")
    assert "could not be put back on nc-048" in message(report, "halted")
    assert "'bad'" in (project / "app.py").read_text() and versions(host)["good"] == 1


def test_an_edit_during_a_rollout_reaches_no_host_and_is_not_overwritten(lab, ctl):
    other, shared = hosts = lab.add_many(["nc-001", "nc-002"])
    ctl.folder = shared.folder / "srv/app"
    release(ctl, "1")
    wait = "touch waiting; until [ -e go ]; do sleep 0.05; done"
    ctl.write(*hosts, encode=app(per_gpu=1, settle=0.3))
    ctl("top-up")
    release(ctl, "2")
    stores = [{"command": f"{wait}; echo FAKE-SECRET-{{name}}"}]
    ctl.write(*hosts, encode=app(per_gpu=1, settle=0.3, secrets=["TOKEN"]), secret_stores=stores)
    rollout = ctl.start("restart", "--outdated", "--no-rollback")
    until((ctl.folder / "waiting").exists)
    release(ctl, "3")
    (ctl.folder / "go").touch()
    assert rollout.wait() == 1 and "app.py has changed since the command began" in rollout.output()
    assert (versions(other), versions(shared)) == ({"2": 1}, {"1": 1})
    assert "'3'" in (ctl.folder / "app.py").read_text()


def test_a_bad_edit_that_a_timer_met_first_is_taken_back_by_the_next_rollout(lab, ctl):
    host = lab.add()
    release(ctl, "good")
    ctl.write(host, encode=app())
    ctl("top-up")
    release(ctl, "bad", CRASH)
    host.reboot()
    # A timer waits for no `ready` line, so the program must start and crash within `settle`.
    ctl.write(host, encode=app(settle="1m"))
    ctl("rebalance", status=1)
    ctl.write(host, encode=app())
    said = ctl("restart", "--outdated", status=1).stdout
    assert versions(host) == {"good": 2} and "put back 1 worker" in said


def test_a_worker_runs_the_revision_it_shows_though_another_command_sent_other_files(lab, ctl):
    host = lab.add()
    wait = "touch waiting; until [ -e go ]; do sleep 0.05; done"
    release(ctl, "1")
    ctl.write(host, encode=app(per_gpu=1, setup=wait, settle=0.3))
    first = ctl.start("top-up")
    until(host.path("/srv/app/waiting").exists)
    release(ctl, "2")
    second = ctl.start("top-up")
    until(lambda: "'2'" in host.path("/srv/app/app.py").read_text())
    second.kill()
    release(ctl, "1")
    host.path("/srv/app/go").touch()
    assert first.wait() == 0, first.output()
    assert versions(host) == {"1": 1}


def test_a_host_cannot_ask_for_other_secrets_through_its_stored_revision(lab, ctl):
    host = lab.add()
    ctl.env["TOKEN"] = "FAKE-SECRET"
    ctl.write(host, encode=pool(secrets=["TOKEN"]))
    ctl("top-up")
    # A worker that its keeper is just trying again counts as running, and `top-up` would leave it alone.
    ctl.write(host, encode=pool(command="exit 1", restart="never", settle="1m"))
    report = ctl.json("restart", "--outdated", env=other_controller(ctl), status=1)
    assert "needs secrets that the pool no longer names" in message(report, "no_good_revision")
    # The first controller stored that revision itself.
    ctl.write(host, encode=pool(command="exit 1", restart="never"))
    assert acted(ctl.json("top-up"), "start") == ["nc-048a"]
    until(lambda: [worker.env.get("TOKEN") for worker in host.workers()] == ["FAKE-SECRET"] * 2)


def test_a_stop_during_a_rollout_is_never_undone(lab, ctl):
    host = lab.add()
    slow = "trap 'touch {worker}.ending; until [ -e {worker}.go ]; do sleep 0.05; done; exit' TERM"
    ctl.write(host, encode=pool(per_gpu=3, command=f"{slow}; while :; do sleep 1; done"))
    ctl("top-up")
    ctl.write(host, encode=pool(per_gpu=3))
    rollout = ctl.start("restart", "--outdated")
    until(host.path("/srv/app/nc-048a.ending").exists)
    # One is being stopped by the rollout already, and the other has not been reached.
    stop = ctl.start("stop", "nc-048a", "nc-048c")
    until(host.path("/srv/app/nc-048c.ending").exists)
    for letter in "abc":
        host.path(f"/srv/app/nc-048{letter}.go").touch()
    assert (rollout.wait(), stop.wait()) == (0, 0), rollout.output()
    assert ctl.states() == {"nc-048a": "stopped", "nc-048b": "running", "nc-048c": "stopped"}


@pytest.mark.parametrize("command", ["stop", "restart"])
def test_a_worker_that_another_command_stops_while_it_settles_has_not_crashed(lab, ctl, command):
    host = lab.add()
    ctl.write(host, encode=pool(per_gpu=1, settle="1m"), notify={"command": "cat >>told"})
    timer = ctl.start("rebalance")
    until(host.workers)
    ctl.write(host, encode=pool(per_gpu=1))
    ctl(command, "--all")
    assert timer.wait() == 0, timer.output()
    assert {event["kind"] for event in ctl.json("events")["events"]} == {"start", "stop"}
    assert not (ctl.folder / "told").exists()


def test_a_full_gpu_in_a_container_is_restarted_whole(lab, ctl):
    host = lab.add(container=True)
    ctl.write(host, encode=pool("--vram 3000", per_gpu=6, vram="3 GiB"))
    report = ctl.json("top-up")
    assert {worker["used_mib"] for worker in report["hosts"][0]["workers"]} == {None}
    for options in (["--dry-run"], []):
        assert acted(ctl.json("restart", "--all", *options), "start") == sorted(states(report))


def test_a_changed_secret_outdates_the_workers_that_were_launched_before(lab, ctl):
    def outdated(**options):
        return [worker["name"] for worker in ctl.json("ps", **options)["hosts"][0]["workers"] if worker["outdated"]]

    host = lab.add()
    ctl.write(host, pools={"a": pool(secrets=["TOKEN"]), "b": pool(command="sleep 1000", per_host=1)})
    ctl("secret", "set", "TOKEN", "--store", "file", input="FAKE-SECRET-1")
    ctl("top-up", "nc-048", env=other_controller(ctl))
    ctl("restart", "nc-048a")
    ctl("secret", "import", "-", "--store", "file", input="TOKEN=FAKE-SECRET-1\nOTHER=FAKE-SECRET\n")
    assert outdated() == []
    ctl("secret", "set", "TOKEN", "--store", "file", input="FAKE-SECRET-2")
    assert (outdated(), outdated(env=other_controller(ctl))) == (["nc-048a", "nc-048b"], [])
    assert acted(ctl.json("restart", "--outdated"), "start") == ["nc-048a", "nc-048b"]
    assert (outdated(), {worker.env["TOKEN"] for worker in host.workers()}) == ([], {"FAKE-SECRET-2"})


def test_a_rollout_of_a_bad_secret_costs_one_worker_however_often_it_is_run(lab, ctl):
    host = lab.add()
    release(ctl, "1", "os.environ['TOKEN'].endswith('2') and sys.exit(1)")
    ctl.write(host, encode=app(secrets=["TOKEN"]))
    ctl("secret", "set", "TOKEN", "--store", "file", input="FAKE-SECRET-1")
    ctl("top-up")
    ctl("secret", "set", "TOKEN", "--store", "file", input="FAKE-SECRET-2")
    for _ in range(2):
        assert acted(ctl.json("restart", "--outdated", status=1), "start") == ["nc-048a"]


def test_a_revision_whose_setup_was_corrected_can_be_gone_back_to(lab, ctl):
    host = lab.add()
    release(ctl, "1")
    ctl.write(host, encode=app(per_gpu=1))
    ctl("top-up")
    release(ctl, "2")
    ctl.write(host, encode=app(per_gpu=1, setup="false"))
    ctl("restart", "--outdated", status=1)
    ctl.write(host, encode=app(per_gpu=1, setup="true"))
    host.reboot()
    ctl("rebalance")
    release(ctl, "3", CRASH)
    ctl("restart", "--outdated", env=other_controller(ctl), status=1)
    assert versions(host) == {"2": 1}


def test_bad_files_that_a_timer_brought_to_another_host_are_put_back_there_too(lab, ctl):
    canary, other = hosts = lab.add_many(["nc-001", "nc-002"])
    release(ctl, "good")
    ctl.write(*hosts, encode=app())
    ctl("top-up")
    # It lasts long enough on one host for a timer to take it for good.
    canary.path("/srv/app/die").touch()
    release(ctl, "bad", "os.path.exists('die') and sys.exit(1)")
    ctl("stop", "nc-002b")
    ctl("top-up")
    ctl("restart", "--outdated", status=1)
    assert versions(*hosts) == {"good": 4} and "'good'" in other.path("/srv/app/app.py").read_text()


def test_a_top_up_whose_files_were_overwritten_while_it_started_workers_vouches_for_nothing(lab, ctl):
    host = lab.add()
    release(ctl, "mine")
    ctl.write(host, encode=app(per_gpu=2, stagger=3, settle=0.2))
    first = ctl.start("top-up")
    keeper = until(lambda: host.keepers().get("nc-048b"))
    host.kill(keeper, signal_name="STOP")
    release(ctl, "theirs")
    ctl.write(host, encode=app(per_gpu=3, settle=0.2))
    workers = ctl.json("top-up", env=other_controller(ctl))["hosts"][0]["workers"]
    host.kill(keeper, signal_name="CONT")

    assert first.wait(60) == 1 and "put other files of the pool encode here" in first.output()
    assert list(ctl.states().values()) == ["running"] * 3
    ctl("stop", "nc-048c")
    release(ctl, "bad", CRASH)
    ctl.write(host, encode=app(per_gpu=3))
    report = ctl.json("restart", "--outdated", status=1)
    assert report["hosts"][0]["workers"][0]["revision"] == workers[2]["revision"]
    (history,) = host.state("pools/encode.json")
    assert json.loads(history.read_text())["good"] == [workers[2]["revision"]]


def test_a_pool_that_had_no_files_is_put_back_when_its_first_files_crash(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool(per_gpu=1))
    before = ctl.json("top-up")["hosts"][0]["workers"][0]["revision"]
    release(ctl, "bad", CRASH)
    ctl.write(host, encode=app(per_gpu=1))
    report = ctl.json("restart", "--outdated", status=1)
    assert codes(report) == [(None, "halted"), ("nc-048", "start_failed")]
    assert [(worker["state"], worker["revision"]) for worker in report["hosts"][0]["workers"]] == [("running", before)]


def test_a_new_worker_that_edits_a_shipped_file_is_not_taken_for_another_rollout(lab, ctl):
    host = lab.add()
    (ctl.folder / "deps.lock").write_text("shipped")
    release(ctl, "1", "'MODE' in os.environ and open('deps.lock', 'w').write('edited')")
    ctl.write(host, encode=app(per_gpu=1, files=["app.py", "deps.lock"]))
    ctl("top-up")
    ctl.write(host, encode=app(per_gpu=1, files=["app.py", "deps.lock"], env={"MODE": "-edits"}))
    ctl("restart", "--outdated")
    assert versions(host) == {"1-edits": 1}
    until(lambda: host.path("/srv/app/deps.lock").read_text() == "edited")


@pytest.mark.parametrize("crashes", [False, True])
def test_a_new_worker_that_removes_a_shipped_file_is_not_taken_for_another_rollout(lab, ctl, crashes):
    host = lab.add()
    (ctl.folder / "seed").write_text("shipped")
    release(ctl, "1", f"'MODE' in os.environ and (os.remove('seed'), {crashes} and sys.exit(1))")
    ctl.write(host, encode=app(per_gpu=1, files=["app.py", "seed"]))
    ctl("top-up")
    ctl.write(host, encode=app(per_gpu=1, files=["app.py", "seed"], env={"MODE": "-removes"}))
    report = ctl.json("restart", "--outdated", status=int(crashes))
    assert codes(report) == ([(None, "halted"), ("nc-048", "start_failed")] if crashes else [])
    assert any("is rejected" in note for note in ctl.json("rebalance")["notes"]) == crashes
    assert versions(host) == {"1" if crashes else "1-removes": 1}


def test_another_commands_file_is_noticed_although_its_setup_has_edited_it(lab, ctl):
    host = lab.add()
    keys = {"files": ["app.py", "deps.lock"], "setup": "echo ' resolved' >>deps.lock", "settle": 0.2}
    keys["ready"] = "loaded"
    release(ctl, "same", "while os.path.exists('hold'): time.sleep(0.05)\nprint('loaded', flush=True)")
    (ctl.folder / "deps.lock").write_text("first")
    ctl.write(host, encode=app(per_gpu=1, **keys))
    old = ctl.json("top-up")["hosts"][0]["workers"][0]["pid"]
    host.path("/srv/app/hold").touch()
    (ctl.folder / "deps.lock").write_text("mine")
    rollout = ctl.start("restart", "--outdated")
    until(lambda: ctl.json("ps")["hosts"][0]["workers"][0]["pid"] not in (old, None))
    (ctl.folder / "deps.lock").write_text("theirs")
    ctl.write(host, encode=app(per_gpu=2, **keys))
    ctl("top-up", env=other_controller(ctl))
    host.path("/srv/app/hold").unlink()
    assert rollout.wait(60) == 1 and "put other files of the pool encode here" in rollout.output()


def test_rollback_says_so_when_the_hosts_go_back_to_different_revisions(lab, ctl):
    tried, other = hosts = lab.add_many(["nc-001", "nc-002"])
    ctl.write(*hosts, encode=app(per_gpu=1, settle=0.2))
    for version, command in (("1", ["top-up"]), ("trial", ["restart", "nc-001a"]), ("2", ["restart", "--outdated"])):
        release(ctl, version)
        ctl(*command)
    report = ctl.json("rollback")
    assert (versions(tried), versions(other)) == ({"trial": 1}, {"1": 1})
    for host in report["hosts"]:
        assert f"{host['workers'][0]['revision']} on {host['name']}" in report["notes"][-1]
