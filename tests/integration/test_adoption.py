"""Workers that were started without fleetctl count once each, and nothing else counts."""

import pytest

from tests.driver import acted, codes, pool, states, steps
from tests.lab import RTX_4090, until


def test_wrappers_forks_editors_and_other_peoples_copies_add_nothing(lab, ctl):
    host = lab.add()
    host.run("mkdir /srv/elsewhere; cp /srv/app/worker.py /srv/elsewhere; ln -s /srv/app /srv/link")
    host.by_hand("bash -c 'timeout 1h python3 -u /srv/link/worker.py --worker-id=nc-048c --children 4; true'")
    host.by_hand("tail -f worker.py")
    host.by_hand("python3 -c 'import time; time.sleep(1e6)' worker.py")
    host.by_hand("python3 ../elsewhere/worker.py --worker-id nc-048x")
    host.by_hand("python3 worker.py --worker-id nc-048y", user="other")
    until(lambda: len(host.running("/srv/link/worker.py")) == 5 and host.worker("nc-048y"))
    ctl.write(host, encode=pool(per_gpu=3))
    report = ctl.json("top-up")
    assert acted(report, "start") == ["nc-048a", "nc-048b"]
    assert [(w["name"], w["adopted"]) for w in report["hosts"][0]["workers"]] == [
        ("nc-048a", False),
        ("nc-048b", False),
        ("nc-048c", True),
    ]
    before = {process.pid for process in host.processes()}
    ctl("stop", "--all", "--adopted")
    assert host.running("/srv/link/worker.py") == []
    survivors = [" ".join(p.argv) for p in host.processes() if p.pid in before and "worker.py" in " ".join(p.argv)]
    assert len(survivors) == 4 and not any("nc-048a" in line or "nc-048c" in line for line in survivors)


def test_only_its_exact_name_or_the_flag_stops_an_adopted_worker(lab, ctl):
    host = lab.add()
    host.by_hand("python3 worker.py --worker-id nc-048 --children 2")
    until(lambda: len(host.running()) == 3)
    ctl.write(host, encode=pool())
    ctl("top-up")
    for selector in ("--all", "nc-048", "nc-048*"):
        assert acted(ctl.json("stop", selector), "hold") == ["nc-048a"]
        assert len(host.running()) == 3
    assert states(ctl.json("stop", "nc-048a")) == {"nc-048a": "stopped"}
    assert host.running() == []
    ctl("top-up")
    assert host.layout() == {"0": ["nc-048a", "nc-048b"]}


def test_the_card_comes_from_the_environment_then_from_nvml(lab, ctl):
    host = lab.add(gpus=[RTX_4090] * 3)
    host.by_hand("CUDA_VISIBLE_DEVICES=2 python3 worker.py --worker-id by-index")
    host.by_hand(f"CUDA_VISIBLE_DEVICES={host.cards()[1].split('|')[1][:12]} python3 worker.py --worker-id by-uuid")
    host.run(
        """sed -i 's/^def main.*/&\\n    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "1")/' /srv/app/worker.py"""
    )
    host.by_hand("python3 worker.py --worker-id by-nvml")
    until(lambda: len(list(host.path("/run/lab/claims").iterdir())) == 3)
    ctl.write(host, encode=pool())
    cards = {worker["name"]: worker["gpus"] for worker in ctl.json("ps")["hosts"][0]["workers"]}
    assert cards == {"by-index": [2], "by-uuid": [1], "by-nvml": [1]}


def test_workers_on_an_unknown_card_count_against_the_hosts_total(lab, ctl):
    host = lab.add(gpus=[RTX_4090] * 2, container=True)
    for _ in range(3):
        host.by_hand("python3 worker.py --worker-id nc-048")
    until(lambda: len(host.workers()) == 3)
    ctl.write(host, encode=pool())
    report = ctl.json("top-up")
    assert [(step["worker"], step["gpus"]) for step in steps(report, "start")] == [("nc-048b", [1])]
    assert len(states(report)) == 4
    assert acted(ctl.json("top-up"), "start") == []


@pytest.mark.parametrize(
    ("keys", "by_hand", "adopted"),
    [
        ({"command": "python3 -m worker --worker-id {worker}"}, "python3 -um worker --worker-id w1", ["w1"]),
        (
            {"command": "cd app && python3 worker.py", "workdir": "/srv", "env": {"ID": "{worker}"}},
            "ID=w1 python3 worker.py",
            ["w1"],
        ),
        ({}, "python3 -m worker --worker-id w1", ["w1"]),
        ({"adopt": False}, "python3 worker.py --worker-id w1", []),
        ({"command": "sleep 1000 {worker}"}, "sleep 1000", []),
        ({"command": "tail -F {worker}", "adopt": "^tail -F"}, "tail -F w1", ["w1"]),
    ],
    ids=["module", "cd and a variable", "a script run as a module", "off", "no script", "pattern"],
)
def test_ways_to_adopt(lab, ctl, keys, by_hand, adopted):
    host = lab.add()
    host.by_hand(by_hand)
    until(
        lambda: any(
            p.argv[0] != "env"
            and p.argv[-1] == by_hand.split()[-1]
            and p.parent == 1
            and p.argv[0] not in ("setsid", "nohup")
            for p in host.processes()
        )
    )
    ctl.write(host, encode=pool(**keys))
    assert list(ctl.states()) == adopted


def test_the_arguments_decide_between_two_pools_or_both_hold(lab, ctl):
    host = lab.add()
    ctl.write(host, pools={"audio": pool("--kind audio", per_gpu=1), "video": pool("--kind video", per_gpu=1)})
    host.by_hand("python3 worker.py --worker-id w1 --kind video")
    until(lambda: host.worker("w1"))
    assert [step["pool"] for step in steps(ctl.json("top-up", "--dry-run"), "start")] == ["audio"]
    host.by_hand("python3 worker.py --worker-id w2")
    until(lambda: host.worker("w2"))
    assert codes(ctl.json("top-up", status=1)) == [("nc-048", "ambiguous")]
    assert len(host.workers()) == 2


def test_the_ranks_of_a_launcher_are_one_worker(lab, ctl):
    host = lab.add()
    launcher = (
        "import subprocess, sys\n"
        "ranks = [subprocess.Popen([sys.executable, *sys.argv[3:]], start_new_session=True) for _ in 'ab']\n"
        "ranks[0].wait()\n"
    )
    host.path("/srv/app/torchrun").write_text(launcher)
    host.by_hand("python3 ./torchrun --nproc-per-node 2 worker.py --worker-id nc-048")
    until(lambda: len(host.running()) == 2)
    ctl.write(host, encode=pool(command="torchrun --nproc-per-node 2 worker.py --worker-id {worker}"))
    assert ctl.states() == {"nc-048a": "running"}
    ctl("stop", "nc-048a")
    assert host.running() == []


def test_a_renamed_pool_is_not_doubled(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool())
    ctl("top-up")
    ctl.write(host, pools={"renamed": pool()})
    assert "fleetctl stop --pool encode" in ctl("top-up", status=1).stderr
    assert len(host.workers()) == 2
    ctl("stop", "--pool", "encode")
    assert acted(ctl.json("top-up"), "start") == ["nc-048a", "nc-048b"]


def test_workers_whose_records_were_deleted_still_count(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool())
    ctl("top-up")
    host.run("rm -r /root/.local /root/.cache")
    report = ctl.json("top-up")
    assert (steps(report, "start"), list(states(report))) == ([], ["nc-048a", "nc-048b"])


def test_what_a_launcher_hands_over_to_is_adopted_and_other_work_is_not(lab, ctl):
    host = lab.add()
    host.path("/srv/app/run.sh").write_text('cd "$(dirname "$0")"\nexec python3 worker.py --kind a --worker-id "$1"\n')
    host.run("cp /srv/app/worker.py /srv/app/eval.py")
    host.by_hand("bash run.sh nc-048a")
    host.by_hand("python3 worker.py --kind b")
    host.by_hand("python3 eval.py --kind a")
    until(lambda: len(list(host.path("/run/lab/claims").iterdir())) == 3)
    ctl.write(host, encode=pool(command="bash run.sh {worker}"))
    report = ctl.json("top-up")
    assert (acted(report, "start"), list(states(report)), report["notes"]) == (["nc-048b"], ["nc-048a", "nc-048b"], [])
    host.path("/srv/app/run.sh").write_text("# worker.py\npython3 eval.py | tee log\n")
    (note,) = ctl.json("top-up", "--dry-run")["notes"]
    assert f"does not count pid {host.running('eval.py')[0].pid} (python3), which runs a file" in note


def test_a_launcher_that_cannot_be_read_holds_only_for_what_looks_like_its_worker(lab, ctl):
    host = lab.add()
    launcher = host.path("/srv/app/run.sh")
    launcher.write_text('exec python3 "$(echo worker.py)" "$@"\n')
    host.run("cp /srv/app/worker.py /srv/app/eval.py")
    host.by_hand("python3 eval.py --token FAKE-SECRET")
    until(lambda: list(host.path("/run/lab/claims").iterdir()))
    keys = {"command": "bash run.sh --worker-id {worker}"}
    ctl.write(host, encode=pool(**keys))
    report = ctl.json("top-up", "--dry-run")
    assert len(acted(report, "start")) == 2 and f"pid {host.running('eval.py')[0].pid} (python3)" in report["notes"][0]

    host.by_hand("bash run.sh --worker-id w1")
    worker = until(lambda: host.worker("w1"))
    (error,) = ctl.json("top-up", status=1)["errors"]
    assert error["code"] == "unexplained" and f"started pid {worker.pid} (python3), which" in error["message"]
    assert "worker.py" not in str(error) and len(host.workers()) == 1
    launcher.write_text('cd "$APP"; exec python3 worker.py "$@"\n')
    assert r"'worker\.py'" in ctl.json("top-up", status=1)["errors"][0]["fix"]
    launcher.write_text('[ -d elsewhere ] && cd elsewhere\nexec python3 worker.py "$@"\n')
    assert ctl.json("top-up", status=1)["errors"][0]["code"] == "unexplained"
    ctl.write(host, encode=pool(**keys, adopt=r"worker\.py"))
    assert len(acted(ctl.json("top-up"), "start")) == 1


def test_a_worker_without_a_record_is_found_by_its_marks_where_nothing_is_adopted(lab, ctl):
    host = lab.add()
    idle = pool(command="sleep 1000", per_host=1, adopt=False)
    ctl.write(host, pools={"encode": pool(adopt=False), "idle": idle})
    ctl("top-up")
    ctl.write(host, pools={"encode": pool(adopt=False, per_gpu=3), "idle": idle})
    host.by_hand("python3 worker.py --worker-id by-hand")
    # Release 0.1.0 did not mark the pool, and another home has records of its own.
    host.by_hand("HOME=/root FLEETCTL_LAUNCH=1 FLEETCTL_WORKER=nc-048x python3 worker.py --worker-id old")
    host.by_hand("HOME=/srv FLEETCTL_LAUNCH=2 FLEETCTL_WORKER=nc-048y FLEETCTL_POOL=encode python3 worker.py")
    until(lambda: len(host.workers()) == 5)
    for record in host.state("workers/*.json"):
        record.unlink()
    host.kill(host.keepers()["nc-048c"])
    report = ctl.json("top-up")
    pools = {worker["name"]: worker["pool"] for worker in report["hosts"][0]["workers"]}
    assert pools == {"nc-048a": "encode", "nc-048b": "encode", "nc-048c": "idle", "nc-048x": "encode"}
    assert steps(report, "start") == []
    assert "worker nc-048a starting" in ctl("logs", "nc-048a").stdout
    before = host.worker("nc-048a").pid
    ctl("restart", "nc-048a")
    assert [p.pid != before for p in host.workers() if p.option("--worker-id") == "nc-048a"] == [True]


def test_a_keeper_in_backoff_gives_way_when_its_record_is_gone(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool(command="test -e ok && exec sleep 1000", per_gpu=1))
    ctl("top-up", status=1)
    until(lambda: host.state("logs/*.log")[0].read_text().count("restarting in") >= 2)
    (record,) = host.state("workers/*.json")
    until(lambda: '"backoff"' in record.read_text())
    record.unlink()
    host.run("touch /srv/app/ok")
    assert states(ctl.json("top-up")) == {"nc-048a": "running"}
