"""A set of samples, and its text in Prometheus's format."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fleetctl.metrics.catalog import Metric
from fleetctl.text import encodable

if TYPE_CHECKING:
    from prometheus_client.core import Metric as Family

Labels = tuple[str | int | None, ...]


def _as_text(labels: Labels) -> tuple[str, ...]:
    """To Prometheus, an empty label is the same as none."""
    return tuple("" if label is None else encodable(str(label)) for label in labels)


class Samples:
    """A metric has one value for each set of labels, and none where the value is not known."""

    def __init__(self) -> None:
        self._values: dict[Metric, dict[tuple[str, ...], float]] = {metric: {} for metric in Metric}

    def set(self, metric: Metric, labels: Labels, value: float | None) -> None:
        if value is not None:
            self._values[metric][_as_text(labels)] = float(value)

    def add(self, metric: Metric, labels: Labels, value: float | None) -> None:
        if value is not None:
            values, key = self._values[metric], _as_text(labels)
            values[key] = values.get(key, 0.0) + value

    def to_list(self) -> list[dict[str, object]]:
        """The samples as `--json` prints them."""
        return [
            {"name": metric.full_name, "labels": dict(zip(metric.labels, labels, strict=True)), "value": value}
            for metric, values in self._values.items()
            for labels, value in values.items()
        ]

    def to_text(self) -> str:
        # The library is slow to import, and `Fleet` loads this module whatever it is asked to do.
        from prometheus_client import generate_latest

        return generate_latest(self).decode()

    def collect(self) -> "Iterator[Family]":
        """This method makes the samples a collector for prometheus_client."""
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        for metric, values in self._values.items():
            if values:
                kind = CounterMetricFamily if metric.full_name.endswith("_total") else GaugeMetricFamily
                family = kind(metric.full_name, metric.meaning, labels=metric.labels)
                for labels, value in values.items():
                    family.add_metric(labels, value)
                yield family
