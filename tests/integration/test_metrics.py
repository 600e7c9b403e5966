"""`metrics`, over real OpenSSH hosts and under a real Prometheus server."""

import concurrent.futures
import contextlib
import re
import shutil
import signal
import socket
import subprocess

import httpx
import pytest

from fleetctl import Fleet
from fleetctl.metrics import server
from tests.driver import ROOT, pool, require_programs
from tests.lab import L40S, RTX_4090, until
from tests.lab.provider import KEY, vast_row
from tests.scraping import Exporter, Page

MIB = 1 << 20


def printed(ctl, *arguments, **options):
    return Page(ctl("metrics", *arguments, **options).stdout).checked()


def test_the_metrics_say_what_runs_on_the_hosts(lab, ctl):
    host = lab.add(gpus=[RTX_4090, L40S])
    ctl.env["TOKEN"] = "FAKE-SECRET-token"
    encode = pool("--every 0.1 --say TOKEN", progress=r"processed (\d+)", secrets=["TOKEN"])
    pools = {"encode": encode, "side": pool(command="sleep 1000", per_host=1)}
    jobs = {"sweep": {"command": "sleep 1000", "vram": "1 GiB", "when_busy": "share"}}
    ctl.write(host.entry | {"usd_per_hour": 0.8}, pools=pools, jobs=jobs)
    ctl("top-up", "--pool", "encode")
    ctl("stop", "nc-048a")
    host.kill(host.worker("nc-048b").pid)
    until(
        lambda: (
            (page := printed(ctl))("worker_restarts_total", worker="nc-048b") == [1]
            and len(page("worker_units_per_second")) == 3
        )
    )

    page = printed(ctl)
    assert page("host_up", by="host") == {"nc-048": 1}
    assert page("workers_target", by="model") == {"RTX 4090": 2, "L40S": 2, "": 1}
    assert page("workers", by="model", state="running") == {"RTX 4090": 1, "L40S": 2, "": 0}
    assert page("workers", by="model", state="stopped") == {"RTX 4090": 1, "L40S": 0, "": 0}
    assert page("pool_unread_hosts", by="pool") == {"encode": 0, "side": 0}
    assert page("gpu_memory_total_bytes", by="gpu") == {"0": 24564 * MIB, "1": 46068 * MIB}
    assert page("gpu_memory_used_bytes", by="gpu") == {"0": 2800 * MIB, "1": 5600 * MIB}
    assert page("gpu_utilization_ratio", by="gpu") == {"0": 0.24, "1": 0.48}
    assert page("worker_running", by="worker") == {"nc-048a": 0, "nc-048b": 1, "nc-048c": 1, "nc-048d": 1}
    assert (page("host_usd_per_hour"), page("pool_usd_per_hour", pool="encode")) == ([0.8], [0.4, 0.4])
    rates = page("worker_units_per_second", by="worker")
    assert 0 < rates["nc-048c"] < 20
    both = rates["nc-048c"] + rates["nc-048d"]
    assert page("pool_units_per_second", model="L40S") == [pytest.approx(both, rel=0.01)]
    assert page("pool_units_per_usd", model="L40S") == [pytest.approx(both * 3600 / 0.4, rel=0.01)]
    assert page("host_units_per_second", by="pool") == {"encode": pytest.approx(sum(rates.values()), rel=0.01)}
    assert page("gpu_temperature_celsius", by="gpu") == {"0": 44, "1": 54}
    assert page("gpu_power_watts", by="gpu") == pytest.approx({"0": 106.8, "1": 183.6}, abs=0.5)
    assert 0 < page("host_memory_used_bytes")[0] < page("host_memory_total_bytes")[0]
    assert {"host_cpu_cores", "host_cpu_used_cores", "host_units_per_usd"} <= page.names(host="nc-048")

    narrowed = printed(ctl, "nc-048c", "--pool", "encode", "--gpu", "L40S")
    assert list(narrowed("worker_running", by="worker")) == ["nc-048c"]
    assert (narrowed("workers", state="running"), narrowed("workers_target")) == ([2], [2])

    ctl.start("run", "sweep")
    until(lambda: printed(ctl)("tasks", by="job_name", host="nc-048", state="running") == {"sweep": 1})
    assert {"name": "fleetctl_host_up", "labels": {"host": "nc-048"}, "value": 1} in ctl.json("metrics")["metrics"]


async def test_rates_are_over_the_window(lab, ctl):
    burst = "for n in 1 2 3 4 5 6; do echo done $n; sleep 0.3; done; exec sleep 1000"
    ctl.write(lab.add(), encode=pool(command=burst, per_gpu=1, progress=r"done (\d+)"))
    ctl("top-up")
    Exporter(ctl, "--window", "1s").until(lambda page: page("worker_units_per_second") == [0])
    async with Fleet() as fleet:
        assert Page(await fleet.metrics(window=1))("worker_units_per_second") == [0]
        assert Page(await fleet.metrics())("worker_units_per_second")[0] > 0


async def test_what_was_not_read_is_left_out(lab, ctl, dead_port):
    good, broken = lab.add(gpus=[('NVIDIA odd "name" \\ é', 1000), RTX_4090]), lab.add("nc-049")
    good.set_card(1, health="lost")
    broken.set_card(0, health="mismatch")
    dead = {"name": "dead", "address": "127.0.0.1", "port": dead_port, "usd_per_hour": 0.5}
    ctl.write(good, broken, dead, encode=pool())
    done = ctl("metrics", status=1, env={"PYTHONIOENCODING": "ascii"})
    page = Page(done.stdout).checked()
    assert "dead" in done.stderr
    assert page("host_up", by="host") == {"nc-048": 1, "nc-049": 1, "dead": 0}
    assert page.names(host="dead") == {"host_up", "host_usd_per_hour"}
    assert page("gpu_usable", host="nc-049") == page("host_usd_per_hour", host="nc-048") == []
    assert (page.names(gpu="1"), page("gpu_usable", gpu="1")) == ({"gpu_usable"}, [0])
    assert page("workers_target", by="model") == {'odd "name" \\ é': 2}
    assert page("workers", by="model", state="running") == {'odd "name" \\ é': 0}
    assert page("pool_unread_hosts") == [3]

    async with Fleet() as fleet:
        alone = Page(await fleet.metrics("dead"))
    assert (alone("host_up"), alone("workers"), alone("workers_target")) == ([0], [], [])


def test_a_failed_listing_leaves_out_the_totals_and_a_shared_name_is_one_series(lab, ctl, provider):
    host, other = lab.add_many(["nc-048", "nc-049"])
    ctl.env["VAST_API_KEY"] = KEY
    ctl.write(host, sources=[{"type": "vast", "url": provider.url, "name_from": r"nc-\d+"}], encode=pool())
    provider.serve_vast([vast_row(other, dph_total=0.25), vast_row(other, id=1, dph_total=0.5)])
    page = printed(ctl, status=1)
    assert (page("listing_up"), page("host_up", by="host")) == ([1], {"nc-048": 1, "nc-049": 0})
    assert (page("host_usd_per_hour"), page("workers_target")) == ([0.75], [2])

    page = printed(ctl, status=1, env={"VAST_API_KEY": "FAKE-SECRET-wrong"})
    assert (page("listing_up"), page("host_up", by="host")) == ([0], {"nc-048": 1})
    assert page.names(pool="encode") == set() and page("gpu_usable") == [1]


def test_scrapes_share_passes_over_one_connection_and_one_listing(lab, ctl, provider):
    host = lab.add()
    ctl.env["VAST_API_KEY"] = KEY
    provider.serve_vast([vast_row(host)])
    ctl.write(sources=[{"type": "vast", "url": provider.url}], encode=pool())
    often = Exporter(ctl)
    assert often.endpoint.startswith("127.0.0.1:")
    often.until(lambda page: page("host_up") == [1] and page("host_cpu_used_cores"))
    often.passes(3)
    assert (host.sshd_log().count("Accepted"), len(provider.requests)) == (1, 1)
    often.process.send_signal(signal.SIGINT)
    assert often.process.wait() == 130
    until(lambda: not host.agents())

    # The port is free again at once.
    seldom = Exporter(ctl, every="1h", listen=often.endpoint)
    first = seldom.until(lambda page: True)
    with concurrent.futures.ThreadPoolExecutor(20) as threads:
        assert set(threads.map(lambda _: seldom.client.get(seldom.url).text, range(100))) == {first.text}
    seldom.process.terminate()
    assert seldom.process.wait() == 0
    until(lambda: not host.agents())
    assert seldom.process.output() == often.process.output().rstrip() + "\n" == f"Serving {often.url} until Ctrl-C.\n"


def test_the_server_follows_hosts_that_fail_return_join_and_leave(lab, ctl, relay):
    steady, fickle, late = lab.add_many(["nc-048", "nc-049", "nc-050"])
    line = relay(fickle)
    line.silent = True
    listing = ctl.folder / "hosts.txt"
    hosts = (steady, fickle.entry | {"port": line.ports[0], "timeout": 600})
    ctl.write(*hosts, encode=pool())
    exporter = Exporter(ctl)

    # A host that has neither answered nor failed is not known to be down, and holds up no pass.
    page = exporter.until(lambda page: page("host_up", by="host") == {"nc-048": 1})
    assert (page("workers_target"), page("pool_unread_hosts")) == ([2], [1])
    exporter.passes(3)
    assert line.connections == 1
    line.silent = False
    exporter.until(lambda page: page("host_up") == [1, 1] and page("workers_target") == [4])

    fickle.halt()
    page = exporter.until(lambda page: page("host_up") == [1, 0])
    assert page.names(host="nc-049") == {"host_up"}
    fickle.boot()
    exporter.until(lambda page: page("host_up") == [1, 1])

    (ctl.folder / "inventory.yaml").write_text("hosts: [")
    exporter.until(lambda page: page("problems", by="code") == {"inventory": 1} and page("host_up") == [1, 1])
    exporter.passes(2)
    assert exporter.process.output().count("the last good inventory stays in use") == 1

    listing.write_text(f"127.0.0.1:{steady.port}\n")
    ctl.write(hosts[1], sources=[{"type": "file", "path": str(listing)}], encode=pool(per_gpu=3))
    exporter.until(lambda page: page("workers_target") == [6] and "nc-048" not in page("host_up", by="host"))
    with listing.open("a") as file:
        file.write(f"127.0.0.1:{late.port}\n")
    exporter.until(lambda page: page("host_up") == [1, 1, 1])

    line.silent = True
    exporter.passes(2)
    exporter.process.terminate()
    assert exporter.process.wait() == 0
    assert "No problem is left." in exporter.process.output() and "Traceback" not in exporter.process.output()


def test_a_selector_ends_the_server_only_if_it_matches_nothing_at_first(ctl, dead_port):
    dead = {"name": "dead", "address": "127.0.0.1", "port": dead_port}
    ctl.write(dead | {"tags": ["eu"]})
    assert "no host matches tag:us" in ctl("metrics", "tag:us", "--listen", 0, status=2).stderr
    exporter = Exporter(ctl, "tag:eu")
    exporter.until(lambda page: page("host_up") == [0])
    taken = ctl("metrics", "--listen", exporter.endpoint, status=1).stderr
    assert f"cannot listen on {exporter.endpoint}: Address already in use" in taken and "--listen another" in taken
    ctl.write(dead)
    exporter.until(lambda page: page("problems", by="code") == {"no_match": 1} and not page("host_up"))
    ctl.write(dead | {"tags": ["eu"]})
    exporter.until(lambda page: page("host_up") == [0])


def test_a_scrape_fails_when_there_is_no_recent_pass(monkeypatch):
    monkeypatch.setattr(server, "_FIRST_PAGE_WAIT_S", 0)
    with (
        server.serving("127.0.0.1", 0) as served,
        socket.create_connection(served.server_address),
        httpx.Client() as client,
    ):
        assert client.get(served.url).status_code == 503
        served.publish("a 1\n", good_for_s=600)
        for encoding in ("gzip", "identity"):
            assert client.get(served.url, headers={"Accept-Encoding": encoding}).text == "a 1\n"
        assert client.get(served.url.removesuffix("metrics")).status_code == 404
        served.publish("a 1\n", good_for_s=0)
        assert client.get(served.url).status_code == 503


@contextlib.contextmanager
def prometheus(folder, target):
    """A server with the example's configuration. It yields a function that answers queries."""
    require_programs("prometheus")
    shutil.copytree(ROOT / "examples/prometheus", folder)
    config, log = folder / "prometheus.yml", folder / "log"
    config.write_text(config.read_text().replace("127.0.0.1:9477", target).replace("15s", "1s"))
    options = [f"--config.file={config}", f"--storage.tsdb.path={folder}/data", "--web.listen-address=127.0.0.1:0"]
    with log.open("w") as output:
        process = subprocess.Popen(["setpriv", "--pdeathsig", "KILL", "prometheus", *options], stderr=output)
    try:
        address = until(lambda: re.search(r'"Listening on".* address=(\S+)', log.read_text()))[1]
        with httpx.Client(timeout=30) as client:

            def query(expression):
                reply = client.get(f"http://{address}/api/v1/query", params={"query": expression})
                rows = reply.json()["data"]["result"] if reply.is_success else []
                return [(row["metric"], float(row["value"][1])) for row in rows]

            yield query
    finally:
        process.kill()
        process.wait()


def test_prometheus_scrapes_the_fleet_and_answers_queries(lab, ctl, tmp_path):
    first, second = lab.add_many(["nc-048", "nc-049"])
    ctl.write(first, second, encode=pool())
    with prometheus(tmp_path / "prometheus", Exporter(ctl).endpoint) as query:
        ctl("top-up")
        running = 'sum by (pool, model) (fleetctl_workers{state="running"})'
        until(lambda: query(running) == [({"pool": "encode", "model": "RTX 4090"}, 4)], 60)
        until(lambda: query("sum(fleetctl_gpu_memory_used_bytes)") == [({}, 4 * 2800 * MIB)])
        second.halt()
        alerts = "count by (alertname, host) (ALERTS)"
        until(lambda: query(alerts) == [({"alertname": "HostDown", "host": "nc-049"}, 1)])
        assert query("sum by (host) (fleetctl_gpu_memory_used_bytes)") == [({"host": "nc-048"}, 2 * 2800 * MIB)]
