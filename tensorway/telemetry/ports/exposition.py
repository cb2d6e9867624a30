"""Renders the text of /metrics from the daemon's metrics, wait counters and latest samples.

`Instruments` calls it for each scrape.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tensorway.telemetry import metrics
from tensorway.telemetry.counters import Snapshot
from tensorway.telemetry.sampling.process import SamplingProcess
from tensorway.telemetry.sampling.sampler import Sample


def render_metrics(waits: Snapshot, sampling: SamplingProcess | None) -> bytes:
    return generate_latest(_Scrape(waits, sampling))


@dataclass(frozen=True)
class _Scrape:
    """A prometheus-client collector for one scrape."""

    waits: Snapshot
    sampling: SamplingProcess | None

    def collect(self) -> Iterator[Metric]:
        yield from metrics.registry().collect()
        yield from _wait_families(self.waits)
        if self.sampling is not None:
            about = "Whether the sampling daemon is running."
            yield GaugeMetricFamily("tensorway_sampling_up", about, int(self.sampling.ready))
            yield from _sample_families(self.sampling.latest())


def _wait_families(waits: Snapshot) -> list[Metric]:
    active = GaugeMetricFamily(
        "tensorway_waits_active", "Waits that are in progress.", labels=["name"]
    )
    calls = CounterMetricFamily("tensorway_waits", "Waits that have begun.", labels=["name"])
    seconds = CounterMetricFamily(
        "tensorway_wait_seconds", "Total time of the waits that have ended.", labels=["name"]
    )
    for name, values in waits.items():
        active.add_metric([name], values["active_count"])
        calls.add_metric([name], values["total_calls"])
        seconds.add_metric([name], values["total_time_us"] / 1e6)
    return [active, calls, seconds]


def _sample_families(samples: Iterable[Sample]) -> Iterable[Metric]:
    families: dict[str, Metric] = {}
    for name, labels, value in samples:
        family = Metric(f"tensorway_{name}", "Measured by the sampling daemon.", "gauge")
        families.setdefault(name, family).add_sample(family.name, labels, value)
    return families.values()
