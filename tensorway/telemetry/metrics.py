"""The Prometheus metrics that the coordinator and the agents update, and /metrics shows.

prometheus-client is slow to import, so it is loaded at the first call.
"""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

_TRANSFER_BUCKETS = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    120,
)


class _Metrics:
    def __init__(self) -> None:
        from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

        self.registry = CollectorRegistry()
        self.link_bytes = Counter(
            "tensorway_link_bytes",
            "Tensor bytes sent from node to node.",
            ["sender", "receiver", "network"],
            registry=self.registry,
        )
        self.transfer_seconds = Histogram(
            "tensorway_transfer_seconds",
            "Time from a transfer's request to its end.",
            ["state"],
            buckets=_TRANSFER_BUCKETS,
            registry=self.registry,
        )
        self.plan_cache = Counter(
            "tensorway_plan_cache_lookups",
            "Look-ups in the plan cache.",
            ["result"],
            registry=self.registry,
        )
        self.registers_used = Gauge(
            "tensorway_register_used_bytes",
            "Bytes of a device's registers that transfers hold.",
            ["device"],
            registry=self.registry,
        )
        self.registers_size = Gauge(
            "tensorway_register_size_bytes",
            "Bytes of all of a device's registers.",
            ["device"],
            registry=self.registry,
        )


_loading = threading.Lock()
_loaded: _Metrics | None = None


def _metrics() -> _Metrics:
    global _loaded
    if _loaded is None:
        with _loading:
            _loaded = _loaded or _Metrics()
    return _loaded


def registry() -> "CollectorRegistry":
    return _metrics().registry


def count_link_bytes(sender: str, receiver: str, network: str, n: int) -> None:
    _metrics().link_bytes.labels(sender, receiver, network).inc(n)


def observe_transfer(seconds: float, state: str) -> None:
    _metrics().transfer_seconds.labels(state).observe(seconds)


def count_plan_cache(hit: bool) -> None:
    _metrics().plan_cache.labels("hit" if hit else "miss").inc()


def forget_node(node: str, devices: list[str]) -> None:
    """Drops the series of a node that has gone, or they would pile up as nodes come and go."""
    metrics = _metrics()
    for gauge in (metrics.registers_used, metrics.registers_size):
        _drop_series(gauge, lambda labels: labels["device"] in {f"{node}/{d}" for d in devices})
    _drop_series(metrics.link_bytes, lambda labels: node in (labels["sender"], labels["receiver"]))


def _drop_series(metric: Any, is_dropped: Callable[[dict[str, str]], bool]) -> None:
    samples = (sample for family in metric.collect() for sample in family.samples)
    for values in {
        tuple(sample.labels.values()) for sample in samples if is_dropped(sample.labels)
    }:
        metric.remove(*values)


def set_register_use(device: str, used: int, total: int) -> None:
    metrics = _metrics()
    metrics.registers_used.labels(device).set(used)
    metrics.registers_size.labels(device).set(total)
