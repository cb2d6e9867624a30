"""The interface of a sampler, and the environment variables that choose which ones run.

Users' own samplers import `Sample` from here, so this module's name is public.
"""

import os
from collections.abc import Hashable, Iterable
from time import monotonic
from typing import NamedTuple, Protocol

from tensorway.core.errors import InputError
from tensorway.telemetry.switches import is_on

BUILT_IN = {
    "TENSORWAY_SAMPLE_CPU": "tensorway.telemetry.sampling.host:CpuSampler",
    "TENSORWAY_SAMPLE_GPU": "tensorway.telemetry.sampling.gpu:GpuSampler",
    "TENSORWAY_SAMPLE_NET": "tensorway.telemetry.sampling.host:NetSampler",
}


class Sample(NamedTuple):
    name: str  # The gauge's name, ending in its unit. /metrics adds the prefix "tensorway_".
    labels: dict[str, str]
    value: float


class Sampler(Protocol):
    """The sampling daemon creates it with no arguments, and calls it repeatedly on one thread."""

    def sample(self) -> Iterable[Sample]: ...


class Rates:
    """Turns totals that only rise into rates."""

    def __init__(self) -> None:
        self._totals: dict[Hashable, float] = {}
        self._time = 0.0

    def per_second(self, totals: Iterable[Sample]) -> list[Sample]:
        """Returns each total's rate since the last call.

        A total that is new, or has been reset, is left out until the next call.
        """
        keyed = {(total.name, *total.labels.values()): total for total in totals}
        before, self._totals = self._totals, {key: total.value for key, total in keyed.items()}
        then, self._time = self._time, monotonic()
        return [
            total._replace(value=(total.value - before[key]) / (self._time - then))
            for key, total in keyed.items()
            if key in before and total.value >= before[key]
        ]


def chosen_samplers() -> list[str]:
    """Returns the samplers that the environment turns on, each as `module:Class`."""
    own = os.environ.get("TENSORWAY_SAMPLERS", "").replace(",", " ").split()
    return list(dict.fromkeys([name for switch, name in BUILT_IN.items() if is_on(switch)] + own))


def chosen_interval() -> float:
    """Returns the pause between samples, in seconds."""
    text = os.environ.get("TENSORWAY_SAMPLE_INTERVAL_MS", "").strip() or "200"
    if not (text.isascii() and text.isdigit() and len(text) < 6 and 10 <= int(text) <= 60_000):
        raise InputError(f"TENSORWAY_SAMPLE_INTERVAL_MS is {text!r}: write 10 to 60000")
    return int(text) / 1000
