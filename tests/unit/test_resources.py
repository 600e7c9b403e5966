"""Reading cores and memory from the files of cgroups, versions 1 and 2."""

import os
from types import SimpleNamespace

import pytest

from fleetctl.agent import resources

MIB = 1 << 20
MACHINE = {"/proc/meminfo": f"MemTotal: {64_000 << 10} kB\nMemFree: 1 kB\nMemAvailable: {50_000 << 10} kB\n"}
V1 = "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Write a host's files, and return their root. A relative path is under /sys/fs/cgroup. It has 16 processors."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))

    def write(groups, files):
        for name, content in {**MACHINE, "/proc/self/cgroup": groups, **files}.items():
            path = tmp_path / os.path.join("/sys/fs/cgroup", name)[1:]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")
        return str(tmp_path)

    return write


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "200000 50000"}, 4),
        ("0::/not/mounted", {"cpu.max": "50000 100000"}, 0.5),
        ("0::/", {"cpu.max": "nonsense 0"}, 16),
        (V1, {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        (V1, {"cpu/docker/abc/cpu.cfs_quota_us": 300000, "cpu/docker/abc/cpu.cfs_period_us": 100000}, 3),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16),
    ],
)
def test_cores_are_the_least_of_the_quotas_and_the_affinity(host, groups, files, cores):
    assert resources.cores(host(groups, files)) == cores


PROCESSORS = "cpu 9 9 9 9 9 9 9 9\ncpu0 100 0 50 999 999 0 0 50\ncpu15 300 0 0 999 0 0 0 0\ncpu16 700 0 0 0 0 0 0 0\n"
V1_QUOTA = {"cpu/docker/abc/cpu.cfs_quota_us": 300000, "cpu/docker/abc/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "files", "seconds"),
    [
        ("0::/", {"cpu.max": "max 100000", "cpu.stat": "usage_usec 7000000"}, 5),
        ("0::/", {"cpu.max": "200000 100000", "cpu.stat": "usage_usec 7000000"}, 7),
        (
            "0::/a/b",
            {"a/cpu.max": "200000 100000", "a/cpu.stat": "usage_usec 8000000", "a/b/cpu.stat": "usage_usec 1"},
            8,
        ),
        (V1, V1_QUOTA | {"cpu/docker/abc/cpu.stat": "nr_periods 4", "cpuacct/docker/abc/cpuacct.usage": 9 * 10**9}, 9),
        (V1, V1_QUOTA, None),
    ],
)
def test_processor_time_is_that_of_all_who_share_the_cores(host, groups, files, seconds):
    assert resources.cpu_seconds(host(groups, {"/proc/stat": PROCESSORS, **files})) == seconds


def v2(folder, limit, used, inactive=0):
    files = {"max": limit and limit * MIB, "current": used * MIB, "stat": f"anon 5\ninactive_file {inactive * MIB}"}
    return {f"{folder}memory.{name}": "max" if value is None else value for name, value in files.items()}


def v1(limit, used, stat=""):
    files = {"limit_in_bytes": limit * MIB if limit else 2**63 - 4096, "usage_in_bytes": used * MIB, "stat": stat}
    return {f"memory/memory.{name}": value for name, value in files.items()}


@pytest.mark.parametrize(
    ("groups", "files", "total_used_free"),
    [
        ("", {}, (64_000, 14_000, 50_000)),
        ("", {"/proc/meminfo": ""}, ()),
        ("0::/", v2("", None, 900), (64_000, 14_000, 50_000)),
        ("0::/", v2("", 8000, 7900, inactive=4900), (8000, 3000, 5000)),
        ("0::/", v2("", 60_000, 1000), (60_000, 1000, 50_000)),
        ("0::/a/b", v2("a/b/", None, 10) | v2("a/", 8000, 6000), (8000, 6000, 2000)),
        ("0::/a/b", v2("a/b/", 4000, 10) | v2("a/", 8000, 7000), (4000, 10, 1000)),
        (V1, v1(None, 900), (64_000, 14_000, 50_000)),
        (V1, v1(8000, 7000, f"inactive_file 1\ntotal_inactive_file {4000 * MIB}"), (8000, 3000, 5000)),
        (V1, v1(None, 1000, f"hierarchical_memory_limit {2000 * MIB}"), (2000, 1000, 1000)),
    ],
)
def test_memory_is_measured_against_the_tightest_limit(host, groups, files, total_used_free):
    assert tuple(resources.memory(host(groups, files)).values()) == total_used_free


@pytest.mark.parametrize(("exact", "mib"), [(True, 1300), (False, 1200)])
def test_pages_that_forks_share_count_once(host, exact, mib):
    tree, files = [], {}
    for pid, parent, forked, rss, share in ((1, 0, False, 1000, 400), (2, 1, True, 1200, 600), (3, 1, True, 900, 300)):
        tree.append(SimpleNamespace(pid=pid, parent=parent, forked=forked))
        files[f"/proc/{pid}/status"] = f"Name:\tpython\nVmRSS:\t{rss << 10} kB"
        files[f"/proc/{pid}/smaps_rollup"] = f"Rss: {rss << 10} kB\nPss: {share << 10} kB"
    root = host("", files)
    assert resources.resident_mib(tree, exact, root) == mib
    assert resources.resident_mib([], exact, root) is None
