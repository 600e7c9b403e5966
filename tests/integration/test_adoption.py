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
