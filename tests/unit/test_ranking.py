"""What limits a host, and how hosts are compared."""

import pytest

from fleetctl.model import Host, ObservedGpu, ObservedWorker, Snapshot
from fleetctl.plan.slots import Slot
from fleetctl.report import HostReport, Rate
from fleetctl.telemetry.host_rates import far_behind, host_rates, ranked
from fleetctl.telemetry.limits import limit_of

CAPPED = {"util": 99, "clock_reasons": 0x4, "default_power_limit_w": 450}


def worker(name="w", state="running", **facts):
    return ObservedWorker(name=name, pool="p", state=state, **facts)


@pytest.mark.parametrize(
    ("gpu", "host", "limit"),
    [
        ({}, {}, None),
        ({"util": 40}, {}, None),
        ({"util": 97}, {}, "gpu"),
        ({"util": 97}, {"used_cores": 4, "free_memory_mib": 10}, "gpu"),
        ({"util": 40}, {"used_cores": 3.9}, "cpu"),
        ({"util": 40}, {"used_cores": None}, None),
        ({"util": 40}, {"used_cores": 3.9, "free_memory_mib": 900}, "memory"),
        ({"util": 40}, {"free_memory_mib": None}, None),
        (CAPPED | {"power_limit_w": 450}, {}, "gpu"),
        (CAPPED | {"power_limit_w": 250}, {}, "power"),
        (CAPPED | {"power_limit_w": 250, "clock_reasons": 0}, {}, "gpu"),
        (CAPPED, {}, "gpu"),
        ({"util": 99, "clock_reasons": 0x88, "temp_c": 85}, {}, "power"),
        ({"util": 99, "clock_reasons": 0x24}, {}, "heat"),
        ({"util": 99, "clock_reasons": 0x48}, {}, "heat"),
        ({"util": 99, "clock_reasons": 0x8, "temp_c": 91}, {}, "heat"),
        ({"util": 99, "clock_reasons": 0x8, "temp_c": 50}, {}, "power"),
        ({"util": 99, "clock_reasons": 0, "temp_c": 85}, {}, "gpu"),
        ({"util": 99}, {"workers": (worker(state="stopped", gpus=(0,)),), "used_cores": 4}, None),
        ({"util": 99, "clock_reasons": 0x20}, {"workers": (worker(),), "used_cores": 4}, "cpu"),
        ({}, {"gpus": None, "used_cores": 4}, "cpu"),
    ],
)
def test_what_limits_a_host(gpu, host, limit):
    roomy = {"cores": 4, "used_cores": 1, "total_memory_mib": 32_000, "free_memory_mib": 20_000}
    usual = {"gpus": (ObservedGpu(index=0, **gpu), ObservedGpu(index=1, util=0)), "workers": (worker(gpus=(0,)),)}
    assert limit_of(Snapshot(**roomy | usual | host)) == limit


def slot(index, *rates, wanted=2, span_s=600):
    workers = [worker(f"w{index}{n}", per_hour=rate, rate_span_s=span_s) for n, rate in enumerate(rates)]
    return Slot(gpus=(index,), model="L4", wanted=wanted, workers=workers)


@pytest.mark.parametrize(
    ("slots", "price", "expected"),
    [
        ([slot(0, 100, 200), slot(1, 300)], 2, (600, 300)),
        ([slot(0, 100, 200), slot(1)], 2, (300, 150)),
        ([slot(0, 100, 200), slot(1, wanted=0)], 2, (300, 300)),
        ([slot(0, 0), slot(1, 0)], 2, (0, 0)),
        ([slot(0, 100, None)], 2, (None, None)),
        ([slot(0, 100)], None, (100, None)),
        ([slot(0, 100)], 0, (100, None)),
    ],
)
def test_a_hosts_work_and_its_price(slots, price, expected):
    snapshot = Snapshot(gpus=(ObservedGpu(index=0), ObservedGpu(index=1)))
    (rate,) = host_rates(Host(name="h", usd_per_hour=price), snapshot, {"p": slots, "absent": [slot(0)]})
    assert (rate.per_hour, rate.per_usd) == expected


@pytest.mark.parametrize(
    ("hosts", "behind"),
    [
        ({"a": [slot(0, 50)]}, {}),
        ({"a": [slot(0, 100)], "b": [slot(0, 80)]}, {}),
        ({"a": [slot(0, 100)], "b": [slot(0, 30, 30)]}, {"b": 0.4}),
        ({"a": [slot(0, 100), slot(1, 100)], "b": [slot(0, 100), slot(1)]}, {}),
        ({"a": [slot(0, 100)], "b": [slot(0, 100)], "fast": [slot(0, 900)]}, {}),
        ({"a": [slot(0, 100)], "b": [slot(0, 100)], "stalled": [slot(0, 0)]}, {"stalled": 1}),
        ({"a": [slot(0, 100)], "unknown": [slot(0, 10, None)]}, {}),
        ({"a": [slot(0, 100)], "new": [slot(0, 10, span_s=40)]}, {}),
        ({"a": [slot(0, 0)], "b": [slot(0, 0)]}, {}),
    ],
)
def test_a_host_is_far_behind_only_by_a_fair_comparison(hosts, behind):
    members = [(name, found) for name, slots in hosts.items() for found in slots]
    assert far_behind({("p", "L4"): members, ("p", "H100"): [("other model", slot(0, 5000))]}) == behind


def test_hosts_are_ranked_by_work_per_dollar_and_then_by_work():
    def host(name, *rates, workers=()):
        found = tuple(Rate(pool=pool, per_hour=per_hour, per_usd=per_usd) for pool, per_hour, per_usd in rates)
        blank = dict.fromkeys(("address", "port", "user", "usd_per_hour"))
        return HostReport(name=name, tags=(), state="up", workers=workers, rates=found, **blank)

    hosts = [
        host("cheap", ("p", 10, 100)),
        host("dear", ("p", 90, 30), ("q", 1, 1)),
        host("free and fast", ("p", 500, None)),
        host("free and stalled", ("p", 0, None)),
        host("unknown", ("p", None, None)),
        host("idle"),
        host("down", workers=None),
    ]
    assert [found for found, _ in ranked(hosts[::-1])] == [*hosts[:5], hosts[1], *hosts[5:]]
