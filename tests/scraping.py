"""Reading `fleetctl metrics` as Prometheus does."""

import re
import subprocess

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.driver import require_programs
from tests.lab import until


def promtool(*arguments, text=""):
    require_programs("promtool")
    done = subprocess.run(["promtool", *map(str, arguments)], input=text.encode(), capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout.decode()


class Page:
    def __init__(self, text):
        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        assert len({(s.name, *s.labels.items()) for s in self.samples}) == len(self.samples), "a label set repeats"
        assert "FAKE-SECRET" not in text

    def checked(self):
        promtool("check", "metrics", text=self.text)
        return self

    def __call__(self, name, by=None, **labels):
        """The values of the samples with these labels: as a list, or by their label `by`."""
        found = [s for s in self.samples if s.name == f"fleetctl_{name}" and labels.items() <= s.labels.items()]
        return {s.labels[by]: s.value for s in found} if by else [s.value for s in found]

    def names(self, **labels):
        return {s.name.removeprefix("fleetctl_") for s in self.samples if labels.items() <= s.labels.items()}


class Exporter:
    """`metrics --listen` on a free port."""

    def __init__(self, ctl, *arguments, every="0.2s", listen="0"):
        self.process = ctl.start("metrics", "--listen", listen, "--every", every, *arguments)
        self.url, self.endpoint = until(lambda: re.search(r"(http://(\S+)/metrics)", self.process.output())).groups()
        self.client = httpx.Client(timeout=10, verify=False)

    def until(self, condition):
        """Scrape until a page meets the condition, and return that page."""

        def scrape():
            reply = self.client.get(self.url)
            return reply.is_success and condition(page := Page(reply.text)) and page

        return until(scrape, 60)

    def passes(self, number):
        """Wait for this many more passes."""
        seen = set()
        self.until(lambda page: seen.update(page("last_pass_timestamp_seconds")) or len(seen) > number)
