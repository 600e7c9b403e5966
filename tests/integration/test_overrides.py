"""A pool's overrides, on OpenSSH hosts: counts, variables, and rollouts of those variables."""

from tests.driver import acted, codes, pool
from tests.integration.test_rollout import outdated, pids
from tests.releases import CRASH, app, release, versions

PICKY = f"if os.environ.get('MODE') == 'bad': {CRASH}"


def write(ctl, hosts, *overrides, **keys):
    ctl.write(*hosts, encode=app(per_gpu=1, overrides=list(overrides), **keys))


def mode(value, *names):
    return {"hosts": list(names), "env": {"MODE": value}}


def each(hosts):
    return [" ".join(versions(host)) for host in hosts]


def app_pids(host):
    return [worker.pid for worker in host.workers("app.py")]


def refill(ctl):
    """End every worker, and let `top-up` choose the revision of each replacement."""
    ctl("stop", "--all")
    return ctl.json("top-up")


def test_counts_and_variables_reach_only_their_hosts_and_counts_outdate_nothing(lab, ctl):
    hosts = lab.add_many(["nc-001", "nc-002"])
    ctl.write(*hosts, encode=pool(per_gpu=1))
    ctl("top-up")
    before = pids(*hosts)
    more = {"hosts": ["nc-002"], "per_gpu": {"4090": 3}, "vram": "3 GiB"}
    ctl.write(*hosts, encode=pool(per_gpu=1, overrides=[more, {"hosts": ["nc-003"], "per_gpu": 9}]))
    report = ctl.json("rebalance")
    assert (acted(report, "start"), outdated(report)) == (["nc-002b", "nc-002c"], [])
    assert [[gpu["target"] for gpu in host["gpus"]] for host in report["hosts"]] == [[1], [3]]
    assert "In encode, the override for nc-003 matches no host of the pool." in report["notes"]
    assert before.items() <= pids(*hosts).items()

    ctl.write(*hosts, encode=pool(per_gpu=1, overrides=[{**more, "vram": "90 GiB"}, mode("x", "nc-001")]))
    assert outdated(ctl.json("ps")) == ["nc-001a"]
    said = ctl("exec", "--pool", "encode", "--", "echo mode=$MODE.").stdout.splitlines()
    assert [line.split()[-1] for line in said if "mode=" in line] == ["mode=x.", "mode=."]
    ctl("stop", "nc-002c")
    assert codes(ctl.json("top-up", status=1)) == [("nc-002", "no_room")]


def test_a_bad_variable_is_put_back_and_rejected_only_where_it_is_a_change(lab, ctl):
    hosts = lab.add_many(["nc-001", "nc-002", "nc-003"])
    release(ctl, "v1", PICKY)
    write(ctl, hosts, mode("a", "nc-002"))
    ctl("top-up")
    untouched = app_pids(hosts[0])
    write(ctl, hosts, mode("bad", "nc-002", "nc-003"))
    assert outdated(ctl.json("ps")) == ["nc-002a", "nc-003a"]
    halted = ctl.json("restart", "--outdated", status=1)["errors"][0]["message"]
    assert "was put back" in halted and "is rejected" in halted
    assert (each(hosts), app_pids(hosts[0])) == (["v1", "v1a", "v1"], untouched)
    report = refill(ctl)
    assert each(hosts) == ["v1", "v1a", "v1"] and any("is rejected" in note for note in report["notes"])

    write(ctl, hosts, mode("b", "nc-002", "nc-003"))
    assert acted(ctl.json("restart", "--outdated"), "start") == ["nc-002a", "nc-003a"]
    assert each(hosts) == ["v1", "v1b", "v1b"]
    assert acted(ctl.json("rollback"), "start") == ["nc-002a", "nc-003a"]
    assert each(hosts) == ["v1", "v1a", "v1"]
    refill(ctl)
    assert each(hosts) == ["v1", "v1a", "v1"]
    ctl("restart", "--outdated")
    assert each(hosts) == ["v1", "v1b", "v1b"]


def test_a_host_that_fails_without_its_override_rejects_nothing_for_the_others(lab, ctl):
    hosts = lab.add_many(["nc-001", "nc-002"])
    hosts[1].path("/srv/app/odd").touch()
    release(ctl, "v1", f"if os.path.exists('odd') and 'MODE' not in os.environ: {CRASH}")
    write(ctl, hosts, mode("a", "nc-002"))
    ctl("top-up")
    write(ctl, hosts)
    ctl("restart", "--outdated", status=1)
    assert each(hosts) == ["v1", "v1a"]
    hosts.append(lab.add("nc-003"))
    write(ctl, hosts)
    assert outdated(refill(ctl)) == ["nc-002a"]
    assert each(hosts) == ["v1", "v1a", "v1"]


def test_bad_code_is_rejected_and_rolled_back_whatever_a_hosts_variables(lab, ctl):
    hosts = lab.add_many(["nc-001", "nc-002"])
    release(ctl, "v1")
    write(ctl, hosts, mode("a", "nc-002"))
    ctl("top-up")
    release(ctl, "v2")
    ctl("restart", "--outdated")
    release(ctl, "v3", CRASH)
    ctl("restart", "--outdated", status=1)
    hosts.append(lab.add("nc-003"))
    write(ctl, hosts, mode("a", "nc-002"), mode("new", "nc-003"))
    refill(ctl)
    assert each(hosts) == ["v2", "v2a", "v2new"]
    ctl("rollback")
    assert each(hosts) == ["v1", "v1a", "v1new"]


def test_correcting_a_variable_ends_the_rejection_of_the_code_that_came_with_it(lab, ctl):
    hosts = [lab.add()]
    release(ctl, "v1")
    write(ctl, hosts, mode("a", "nc-048"))
    ctl("top-up")
    release(ctl, "v2", PICKY)
    write(ctl, hosts, mode("bad", "nc-048"))
    ctl("restart", "--outdated", status=1)
    refill(ctl)
    assert each(hosts) == ["v1a"]
    write(ctl, hosts, mode("b", "nc-048"))
    refill(ctl)
    assert each(hosts) == ["v2b"]
