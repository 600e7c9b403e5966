"""The metrics' text, their documentation, and the example alerts."""

import re
import subprocess
import sys

import pytest
import yaml

from fleetctl.metrics.catalog import Metric
from fleetctl.metrics.samples import Samples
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
