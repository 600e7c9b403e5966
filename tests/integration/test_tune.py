"""`tune` over OpenSSH. The workers are real processes, and the way they contend for a GPU is simulated."""

import json
import signal

import pytest
import yaml

from tests.driver import codes, pool
from tests.lab import A6000, L40S, RTX_3090, RTX_4090, until

PROGRESS = r"processed (\d+) shards"
QUICK = ("--window", "1s", "--yes")
RISING = [1000 * count for count in range(1, 17)]
INVENTORY = """\
# The fleet.
ssh: {{user: root, key: {key}}}
hosts: {hosts}
pools:
  encode:
    command: python3 worker.py --worker-id {{worker}} --every 0.1 --vram 7000   # it logs often
    workdir: /srv/app
    settle: 0.2s
    progress: 'processed (\\d+) shards'
    per_gpu:
      RTX 4090: {}    # a guess
      # These are older.
      RTX 3090: {}
      L40S: {}
      RTX A6000: {}
"""


def counting(arguments="", **keys):
    return pool(f"--every 0.1 {arguments}", progress=PROGRESS, **keys)


def counts(host):
    return [len(names) for names in host.layout().values()]


@pytest.fixture
def host(lab, ctl):
    """Two workers on one GPU, with a rate that rises at every count."""
    added = lab.add()
    added.set_curves(RISING)
    ctl.write(added, encode=counting("--vram 100"))
    ctl("top-up")
    return added


def in_mid_trial(ctl, host, *arguments):
    tuning = ctl.start("tune", *QUICK, *arguments)
    until(lambda: sum(counts(host)) > 2 or tuning.poll() is not None, 120)
    assert tuning.poll() is None, tuning.output()
    return tuning


def test_four_models_get_their_best_counts_while_another_controller_rebalances(lab, ctl, tmp_path):
    curves = {
        RTX_4090: [1000, 1900, 2700],  # A fourth worker runs out of memory.
        RTX_3090: [1000, 700, 500],
        L40S: [1000, 1900, 2700, 3500, 2500, 2000],
        A6000: [1000, 2000, 1700, 1400],
    }
    hosts = [lab.add(f"nc-{48 + number:03}", gpus=[model]) for number, model in enumerate(curves)]
    for host, curve in zip(hosts, curves.values(), strict=True):
        host.set_curves(curve)
    path, names = ctl.folder / "inventory.yaml", {"key": ctl.key, "hosts": json.dumps([host.entry for host in hosts])}
    path.write_text(INVENTORY.format(2, 2, 2, 2, **names))
    path.chmod(0o640)
    ctl("top-up")
    ctl.env["XDG_STATE_HOME"] = str(tmp_path / "other-laptop")
    timer = ctl.start("rebalance", "--every", "2s")
    ctl.env.clear()

    report = ctl.json("tune", *QUICK, "--max", 6, "--apply")

    found = {group["model"]: group for group in report["groups"]}
    assert {model: group["best"] for model, group in found.items()} == {
        "RTX 4090": 3,
        "RTX 3090": 1,
        "L40S": 4,
        "RTX A6000": 2,
    }
    assert found["RTX 4090"]["reason"] == "4 workers crash"
    assert {"per_gpu": 4, "per_hour": 0, "failed": True} in found["RTX 4090"]["trials"]
    assert found["L40S"]["gain"] == pytest.approx(3500 / 1900 - 1, abs=0.2)
    assert report["applied"] and path.read_text() == INVENTORY.format(3, 1, 4, 2, **names)
    assert path.stat().st_mode & 0o777 == 0o640
    until(lambda: [counts(host) for host in hosts] == [[3], [1], [4], [2]])
    assert set(ctl.states().values()) == {"running"}
    assert timer.poll() is None and "`tune` is trying counts" in timer.output()


def test_without_apply_it_draws_the_curve_and_restores_the_workers_that_ran(ctl, host):
    host.set_curves([1000, 600, 400])
    ctl.write(host, encode=counting("--vram 100", per_gpu=3))
    ctl("top-up")
    ctl("stop", "nc-048c")
    inventory = (ctl.folder / "inventory.yaml").read_bytes()
    assert "add --yes" in ctl("tune", status=2).stderr
    pids = [worker.pid for worker in host.workers()]
    assert "nc-048[ab]" in ctl("tune", "--dry-run").stdout
    assert [worker.pid for worker in host.workers()] == pids

    output = ctl("tune", *QUICK, "--max", 3).stdout

    assert "3 -> 1" in output and "2 workers are slower" in output
    assert ctl.states() == {"nc-048a": "running", "nc-048b": "running", "nc-048c": "stopped"}
    assert (ctl.folder / "inventory.yaml").read_bytes() == inventory


def test_ctrl_c_restores_the_counts_and_after_a_kill_rebalance_does(ctl, host):
    tuning = in_mid_trial(ctl, host, "--apply")
    assert ("nc-048", "tuning") in codes(ctl.json("restart", "--all", status=1))
    assert "another `tune` is using it" in ctl.json("tune", *QUICK, status=1)["notes"][0]
    tuning.send_signal(signal.SIGINT)
    assert tuning.wait(120) == 130, tuning.output()
    assert ctl.states() == {"nc-048a": "running", "nc-048b": "running"}

    in_mid_trial(ctl, host, "--apply").kill()
    until(lambda: not host.agents())
    ctl("rebalance")
    assert counts(host) == [2] and list(ctl.states().values()) == ["running"] * 2


def test_a_lapsed_lease_discards_the_trial_and_changes_nothing_more(ctl, host):
    tuning = in_mid_trial(ctl, host, "--apply", "--json")
    tuning.send_signal(signal.SIGSTOP)
    host.kill(*host.agents())
    ctl("rebalance")
    pids = [worker.pid for worker in host.workers()]
    tuning.send_signal(signal.SIGCONT)
    assert tuning.wait(120) == 1
    report = json.loads(tuning.output())
    assert (report["applied"], report["groups"][0]["best"], report["groups"][0]["trials"]) == (False, None, [])
    assert len(pids) == 2 and [worker.pid for worker in host.workers()] == pids


def test_a_stop_during_a_trial_stands_even_for_a_worker_that_the_trial_had_paused(ctl, host):
    host.set_curves([1000, 500])
    tuning = ctl.start("tune", "--window", "1m", "--max", 1, "--yes")
    until(lambda: counts(host) == [1])
    ctl("stop", "--all")
    assert tuning.wait(120) == 1 and "a worker was stopped" in tuning.output()
    ctl("rebalance")
    assert ctl.states() == {"nc-048a": "stopped", "nc-048b": "stopped"} and not host.workers()


def test_an_inventory_that_was_edited_meanwhile_is_not_written_and_the_result_is_kept(ctl, host):
    tuning, path = in_mid_trial(ctl, host, "--apply", "--max", 3, "--json"), ctl.folder / "inventory.yaml"
    path.write_text(edited := path.read_text() + "# a colleague's note\n")
    assert tuning.wait(120) == 1
    report = json.loads(tuning.output())
    assert (codes(report), report["groups"][0]["best"]) == ([(None, "inventory_changed")], 3)
    assert path.read_text() == edited and counts(host) == [2]


def test_hosts_with_far_fewer_cores_for_each_gpu_get_an_override(lab, ctl):
    small, large = lab.add("small", gpus=[RTX_4090]), lab.add("large", gpus=[RTX_4090] * 2)
    small.set_curves(RISING)
    large.set_curves([1000, 500], [1000, 500])
    ctl.write(small, large, encode=counting("--vram 100"))
    ctl("tune", *QUICK, "--max", 3, "--apply")
    written = yaml.safe_load((ctl.folder / "inventory.yaml").read_text())["pools"]["encode"]
    assert (written["per_gpu"], written["overrides"]) == (
        2,
        [{"hosts": ["large"], "per_gpu": {"RTX 4090": 1}}, {"hosts": ["small"], "per_gpu": {"RTX 4090": 3}}],
    )
    assert (counts(small), counts(large)) == ([3], [1, 1])


def test_a_count_that_was_not_compared_with_the_present_one_is_not_written(ctl, host):
    inventory = (ctl.folder / "inventory.yaml").read_bytes()
    output = ctl("tune", *QUICK, "--max", 1, "--apply").stdout
    assert "2 stays" in output and "was not written" in output
    assert (ctl.folder / "inventory.yaml").read_bytes() == inventory and counts(host) == [2]


def test_no_worker_is_stopped_while_a_secret_or_a_listing_is_missing(lab, ctl):
    host, encode = lab.add(), counting("--vram 100", secrets=["TOKEN"])
    ctl.write(host, encode=encode)
    ctl("top-up", env={"TOKEN": "a value"})
    pids = [worker.pid for worker in host.workers()]
    assert codes(ctl.json("tune", *QUICK, "--max", 1, status=1)) == [("nc-048", "secret_missing")]
    ctl.write(host, encode=encode, sources=[{"type": "command", "command": "false"}])
    assert (None, "no_host") in codes(ctl.json("tune", *QUICK, "--max", 1, status=1, env={"TOKEN": "a value"}))
    assert [worker.pid for worker in host.workers()] == pids


def test_without_a_counter_that_moves_it_says_what_to_add_and_changes_nothing(ctl, host):
    pids = [worker.pid for worker in host.workers()]
    ctl.write(host, encode=pool("--every 0.1 --vram 100"))
    assert "add a pattern" in ctl("tune", *QUICK, status=2).stderr
    ctl.write(host, encode=pool("--every 0.1 --vram 100", progress=r"encoded (\d+)"))
    inventory = (ctl.folder / "inventory.yaml").read_bytes()
    (error,) = ctl.json("tune", *QUICK, "--apply", status=1)["errors"]
    assert error["code"] == "no_progress" and "matched nothing" in error["message"]
    assert [worker.pid for worker in host.workers()] == pids
    assert (ctl.folder / "inventory.yaml").read_bytes() == inventory
