"""The metrics' text, their documentation, and the example alerts."""

import re
import subprocess
import sys

import pytest
import yaml

from fleetctl.metrics.catalog import Metric
from fleetctl.metrics.measure import measure_host
from fleetctl.metrics.samples import Samples
from fleetctl.report import Cpu, Gpu, HostReport, Memory, Rate, Worker
from tests.driver import ROOT
from tests.scraping import Page, promtool

EXAMPLES = ROOT / "examples/prometheus"
NAMES = {metric.full_name for metric in Metric}


def test_every_metric_passes_promtool_whatever_its_labels_hold():
    texts = ['a"} 1\nfleetctl_host_up{host="b', "back\\slash\\", "\\n", "训练 🚀", "{a=b}, #", "no", "1e3"]
    samples = Samples()
    for metric in Metric:
        for text in texts:
            samples.set(metric, (text,) * len(metric.labels), 1)
    page = Page(samples.to_text()).checked()
    assert {sample.name for sample in page.samples} == NAMES
    assert list(page("host_up", by="host")) == texts


def test_labels_that_are_written_alike_are_one_series():
    samples = Samples()
    for name in (None, "", "caf\udce9", "caf?"):
        samples.add(Metric.PROBLEMS, (name,), 1)
    samples.add(Metric.PROBLEMS, ("unknown",), None)
    assert Page(samples.to_text())("problems", by="code") == {"": 2, "caf?": 2}


def test_a_hosts_readings_are_in_base_units_and_only_a_real_zero_is_zero():
    unread = dict.fromkeys(["uuid", "model", "total_mib", "used_mib", "util", "problem", "others_mib", "target"])
    facts = {"gpus": (0,), "state": "running", "pid": 7, "port": None, "exit_code": None, "age_s": 9, "used_mib": None}
    host = HostReport(
        name="a", address=None, port=None, user=None, tags=(), usd_per_hour=None, state="up", limit="heat",
        cpu=Cpu(cores=4, used=None),
        memory=Memory(total_mib=2, used_mib=1),
        rates=(Rate(pool="p", per_hour=7200, per_usd=9), Rate(pool="q", per_hour=None, per_usd=None)),
        gpus=(Gpu(index=0, **unread | {"util": 0}, power_w=310.5, temp_c=88), Gpu(index=1, **unread)),
        workers=(Worker(name="aa", pool=None, adopted=True, outdated=False, restarts=0, per_hour=0, **facts),),
    )  # fmt: skip
    samples = Samples()
    measure_host(samples, host)
    assert [line for line in samples.to_text().splitlines() if not line.startswith("#")] == [
        'fleetctl_host_up{host="a"} 1.0',
        'fleetctl_host_units_per_second{host="a",pool="p"} 2.0',
        'fleetctl_host_units_per_usd{host="a",pool="p"} 9.0',
        'fleetctl_host_limited{by="heat",host="a"} 1.0',
        'fleetctl_host_cpu_cores{host="a"} 4.0',
        'fleetctl_host_memory_total_bytes{host="a"} 2.097152e+06',
        'fleetctl_host_memory_used_bytes{host="a"} 1.048576e+06',
        'fleetctl_gpu_usable{gpu="0",host="a",model=""} 1.0',
        'fleetctl_gpu_usable{gpu="1",host="a",model=""} 1.0',
        'fleetctl_gpu_utilization_ratio{gpu="0",host="a",model=""} 0.0',
        'fleetctl_gpu_power_watts{gpu="0",host="a",model=""} 310.5',
        'fleetctl_gpu_temperature_celsius{gpu="0",host="a",model=""} 88.0',
        'fleetctl_worker_running{host="a",pool="",worker="aa"} 1.0',
        'fleetctl_worker_units_per_second{host="a",pool="",worker="aa"} 0.0',
    ]


def test_the_docs_list_every_metric_and_no_other():
    assert set(re.findall(r"^\| `(fleetctl_\w+)`", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE)) == NAMES


def test_the_example_alerts_use_real_metrics_and_fire_when_they_should():
    rules = (EXAMPLES / "alerts.yml").read_text()
    assert set(re.findall(r"fleetctl_\w+", rules)) <= NAMES
    (tested,) = yaml.safe_load((EXAMPLES / "alerts.test.yml").read_text())["tests"]
    assert {case["alertname"] for case in tested["alert_rule_test"]} == set(re.findall(r"alert: (\w+)", rules))
    promtool("check", "rules", EXAMPLES / "alerts.yml")
    promtool("test", "rules", EXAMPLES / "alerts.test.yml")


def test_other_commands_do_not_import_the_library():
    script = "import sys, fleetctl.cli, fleetctl.fleet; assert 'prometheus_client' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *((["--listen", value], "is not [ADDRESS:]PORT") for value in ("localhost", "65536", "::1:80", "")),
        (["--listen", "0", "--json"], "Leave out --json"),
        (["--every", "5s"], "--every needs --listen"),
    ],
)
def test_bad_arguments_are_refused(ctl, arguments, message):
    assert message in ctl("metrics", *arguments, status=2).stderr
