"""No pattern that a user writes holds up a host, whatever a log or a command line holds."""

import pytest

from tests.driver import acted, codes, pool, states, steps
from tests.lab import until
from tests.scraping import Page

ENDLESS = r"^(a+)+ (\d+)"
UNLUCKY = "a" * 60


def rates(report):
    return {worker["pool"]: worker["per_hour"] for worker in report["hosts"][0]["workers"]}


def test_a_slow_progress_pattern_costs_only_its_own_rate_and_never_holds_the_lock(lab, ctl):
    host = lab.add()
    redraws = "\r 45%|#####     | 450/1000 [00:45<00:55, 10.0it/s]" * 4000
    host.path("/srv/app/bar").write_text(f"processed 1\n{redraws}\nprocessed 9\n{UNLUCKY}\n")
    keys = {"command": "cat bar; sleep 1000", "per_gpu": 1}
    ctl.write(host, pools={"bar": pool(progress=r".*processed (\d+)", **keys), "slow": pool(progress=ENDLESS, **keys)})
    ctl("top-up")
    report = until(lambda: rates(found := ctl.json("ps"))["bar"] and found)
    assert rates(report)["slow"] is None
    (note,) = report["notes"]
    assert f"nc-048b: in the pool slow, the `progress` pattern '{ENDLESS}' ran out of time" in note

    # A pass that changes nothing counts only under the lock. Its matcher is frozen, and the host can still be changed.
    def matchers():
        return [p.pid for p in host.processes() if p.argv[0] == "fleetctl-match"]

    ctl.write(host, pools={"bar": pool(**keys), "slow": pool(progress=ENDLESS, **keys)})
    filling = ctl.start("top-up")
    (matcher,) = until(matchers)
    host.kill(matcher, signal_name="STOP")
    (lock,) = host.state("locks/host")
    assert f":{lock.stat().st_ino} " not in host.path("/proc/locks").read_text()
    host.kill(matcher, signal_name="CONT")
    assert filling.wait() == 0 and "ran out of time" in filling.output()
    assert set(states(ctl.json("stop", "--all")).values()) == {"stopped"}


def test_a_pass_that_changes_nothing_still_reports_rates(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool("--every 0.05", per_gpu=1, progress=r"processed (\d+)"))
    ctl("top-up")
    until(lambda: rates(ctl.json("ps"))["encode"])
    for command in (["rebalance"], ["drain", "nc-048"]):
        assert rates(ctl.json(*command))["encode"] > 0


def test_a_slow_adopt_pattern_holds_its_pools_starts(lab, ctl):
    host = lab.add()
    host.by_hand(f"CUDA_VISIBLE_DEVICES=0 python3 worker.py --text {UNLUCKY}")
    (by_hand,) = until(host.workers)
    other = pool(command="sleep 1000", per_gpu=1)
    ctl.write(host, pools={"encode": pool(per_gpu=1, adopt=r"(a+)+!|aa$"), "other": other})
    report = ctl.json("top-up", status=1)
    assert [step["pool"] for step in steps(report, "start")] == ["other"]
    assert codes(report) == codes(ctl.json("ps", status=1)) == [("nc-048", "slow_pattern")]
    assert report["errors"][0]["message"] == (
        "the `adopt` pattern '(a+)+!|aa$' ran out of time, so the pool encode cannot be counted"
    )
    page = Page(ctl("metrics", status=1).stdout)
    assert (page.names(pool="encode"), page("pool_unread_hosts")) == ({"pool_unread_hosts"}, [1, 0])
    assert host.workers() == [by_hand]
    assert acted(ctl.json("stop", "--pool", "other", status=None), "stop") == ["nc-048a"]


def test_many_placeholders_and_a_long_argument_do_not_hold_up_adoption(lab, ctl):
    host = lab.add()
    host.by_hand(f"CUDA_VISIBLE_DEVICES=0 python3 worker.py --text {'a-' * 5000}")
    (by_hand,) = until(host.workers)
    command = "python3 worker.py --text {gpus}-{devices}-{port}-{gpus}-{worker}.txt"
    ctl.write(host, encode=pool(command=command, per_gpu=1))
    assert states(ctl.json("ps")) == {f"nc-048-pid{by_hand.pid}": "running"}


def test_slow_ready_and_grep_patterns_are_named(lab, ctl):
    host = lab.add()
    command = f"case {{worker}} in *a) echo {UNLUCKY};; esac; echo a 1; until [ -e go ]; do sleep 0.05; done"
    ctl.write(host, encode=pool(command=f"{command}; echo {UNLUCKY}; sleep 1000", ready=ENDLESS))
    ctl("top-up")
    report = ctl.json("restart", "nc-048a", status=1)
    assert f"the `ready` pattern '{ENDLESS}' ran out of time" in [error["message"] for error in report["errors"]]
    following = ctl.start("logs", "nc-048", "-f", "--grep", ENDLESS)
    until(lambda: "nc-048b | a 1" in following.output())
    host.path("/srv/app/go").touch()
    assert following.wait() == 1
    assert following.output().count(f"the `--grep` pattern '{ENDLESS}' ran out of time") == 2


@pytest.mark.parametrize("key", ["progress", "adopt"])
def test_a_pattern_that_the_hosts_python_cannot_read_is_named(lab, ctl, python38, key):
    host = lab.add(early=f"mount --bind {python38} /mnt")
    host.by_hand("sleep 1000")
    ssh = {"python": "/mnt/bin/python3.8"}
    ctl.write(host, ssh=ssh, encode=pool(per_gpu=1, **{key: r"processed (\d++)"}))
    assert f"cannot read the `{key}` pattern" in ctl("top-up", status=int(key == "adopt")).output
