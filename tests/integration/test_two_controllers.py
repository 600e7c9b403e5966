"""The pool of examples/two-controllers.yaml, kept full by two controllers that share nothing but the inventory."""

import contextlib
import fcntl
import json
import subprocess

import pytest
import yaml

from tests.driver import ROOT, SHORT_TIMEOUT_S, Driver, acted, up
from tests.lab import keygen, until


@pytest.fixture
def regions(lab):
    return {region: lab.add_many([f"{region}001", f"{region}002"]) for region in ("eu", "us")}


@pytest.fixture
def controllers(lab, regions, tmp_path):
    pools = yaml.safe_load((ROOT / "examples/two-controllers.yaml").read_text())["pools"]
    entries = [host.entry | {"tags": [region]} for region, hosts in regions.items() for host in hosts]
    with contextlib.ExitStack() as stack:
        made = {}
        for region in regions:
            folder = tmp_path / region / "home"
            folder.mkdir(parents=True)
            made[region] = stack.enter_context(contextlib.closing(Driver(folder, lab.key)))
            made[region].env["HOME"] = str(folder)
            # The account is the same. The key tells the two apart in sshd's log.
            made[region].key = keygen(folder / "key")
            made[region].write(*entries, ssh={"timeout": SHORT_TIMEOUT_S}, pools=pools)
        for host in lab.hosts:
            keys = (driver.key.with_suffix(".pub").read_text() for driver in made.values())
            (host.folder / "authorized_keys").write_text("".join(keys))
        yield made


def visitors(host, controllers):
    """The controllers that have logged in since the host booted."""
    listings = {
        name: subprocess.check_output(["ssh-keygen", "-lf", c.key], text=True) for name, c in controllers.items()
    }
    return [name for name, listing in listings.items() if listing.split()[1] in host.sshd_log()]


def passes(loop):
    """The reports that a `rebalance --every --json` has finished printing."""
    return [json.loads(line) for line in loop.output().split("\n")[:-1]]


def wait_for_more_passes(*loops):
    for loop, count in [(loop, len(passes(loop))) for loop in loops]:
        until(lambda loop=loop, count=count: len(passes(loop)) >= count + 2, 60)


def started(*loops):
    return sorted(name for loop in loops for report in passes(loop) for name in acted(report, "start"))


def names(*hosts):
    return [host.name + letter for host in hosts for letter in "ab"]


def full(host):
    return host.layout() == {"0": names(host)}


def test_each_controller_fills_its_own_hosts_and_contacts_no_other(lab, regions, controllers):
    loops = {"eu": controllers["eu"].start("rebalance", "--every", "1s", "--json", "tag:eu")}
    wait_for_more_passes(loops["eu"])
    assert all(map(full, regions["eu"]))
    assert not any(host.workers() or visitors(host, controllers) for host in regions["us"])

    loops["us"] = controllers["us"].start("rebalance", "--every", "1s", "--json", "tag:us")
    wait_for_more_passes(*loops.values())
    for region, hosts in regions.items():
        assert started(loops[region]) == names(*hosts)
        assert [(full(host), visitors(host, controllers)) for host in hosts] == [(True, [region])] * 2

    rebooted = regions["us"][0]
    rebooted.reboot()
    until(lambda: full(rebooted), 60)
    assert visitors(rebooted, controllers) == ["us"]

    for controller in controllers.values():
        assert controller.states() == dict.fromkeys(names(*lab.hosts), "running")
    assert visitors(rebooted, controllers) == ["eu", "us"]


def test_selectors_that_overlap_start_each_worker_once(lab, regions, controllers):
    loops = [
        controller.start("rebalance", "--every", "0.2s", "--json", f"tag:{region}", "*001")
        for region, controller in controllers.items()
    ]

    def all_full():
        assert all(len(host.workers()) <= 2 for host in lab.hosts)
        return all(map(full, lab.hosts))

    until(all_full, 60)
    wait_for_more_passes(*loops)
    shared = [hosts[0] for hosts in regions.values()]
    assert [visitors(host, controllers) for host in shared] == [["eu", "us"]] * 2

    # A gap opens while the host lock is taken. Both wait for the lock, and then find the same gap.
    with contextlib.ExitStack() as stack:
        for host in shared:
            fcntl.flock(stack.enter_context(host.state("locks/host")[0].open()), fcntl.LOCK_EX)
            host.kill(*host.keepers().values(), *(worker.pid for worker in host.workers()))
        for loop, count in [(loop, len(passes(loop))) for loop in loops]:
            until(
                lambda loop=loop, count=count: any(up(report).count("busy") == 2 for report in passes(loop)[count:]), 90
            )
        assert not any(host.workers() for host in shared)
    until(lambda: all_full() and len(started(*loops)) >= len(names(*lab.hosts, *shared)), 60)
    wait_for_more_passes(*loops)
    assert all_full()
    # A worker too many that a later pass took away would show here.
    assert started(*loops) == sorted(names(*lab.hosts, *shared))
    assert not any(acted(report, "stop") for loop in loops for report in passes(loop))
