"""Wait counters, which count and time each kind of wait so that operators see what blocks.

Daemons and backends put a named counter around everything that waits, and the HTTP port shows the
values. Counters are used on hot paths, so an update must stay cheap.
"""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from time import monotonic_ns

from tensorway.telemetry.switches import is_off

SWITCH = "TENSORWAY_WAIT_COUNTERS"

# Each counter's name, with its active_count, total_calls, total_time_us and max_time_us.
Snapshot = dict[str, dict[str, int]]


class WaitCounter:
    """Counts a wait when it begins, and adds its duration when it ends.

    There is no lock, because one would double the cost. None is needed: Python switches threads
    only at calls and loops, and no update has either in the middle.
    """

    __slots__ = ("_begun", "_ended", "_longest_ns", "_total_ns")

    def __init__(self) -> None:
        self._begun = self._ended = self._total_ns = self._longest_ns = 0

    def waiting(self) -> AbstractContextManager[None]:
        return _Wait(self)

    def begin(self) -> int:
        """Returns the start time. Pass it to `end` exactly once, from any thread."""
        self._begun += 1
        return monotonic_ns()

    def end(self, started: int) -> None:
        waited = monotonic_ns() - started
        self._ended += 1
        self._total_ns += waited
        if waited > self._longest_ns:
            self._longest_ns = waited

    def values(self) -> dict[str, int]:
        # Other threads may update the counter between these reads. All four values only rise, so
        # reading in this order keeps ended <= begun and longest_ns <= total_ns.
        ended, longest_ns = self._ended, self._longest_ns
        begun, total_ns = self._begun, self._total_ns
        return {
            "active_count": begun - ended,
            "total_calls": begun,
            "total_time_us": total_ns // 1000,
            "max_time_us": longest_ns // 1000,
        }


class _Wait:
    __slots__ = ("_counter", "_started")

    def __init__(self, counter: WaitCounter) -> None:
        self._counter = counter

    def __enter__(self) -> None:
        self._started = self._counter.begin()

    def __exit__(self, *_: object) -> None:
        self._counter.end(self._started)


class _Disabled(WaitCounter):
    _NOTHING = nullcontext()

    def waiting(self) -> AbstractContextManager[None]:
        return self._NOTHING

    def begin(self) -> int:
        return 0

    def end(self, started: int) -> None:
        pass


_counters: dict[str, WaitCounter] = {}


def wait_counter(name: str) -> WaitCounter:
    """Returns this process's counter of that name. Call it once and keep it in a constant."""
    return _Disabled() if is_off(SWITCH) else _counters.setdefault(name, WaitCounter())


def snapshot() -> Snapshot:
    return {name: counter.values() for name, counter in _counters.copy().items()}


def merge(snapshots: Iterable[Mapping[str, Mapping[str, int]]]) -> Snapshot:
    """Combines several processes' counters, by taking the largest maximum and summing the rest."""
    merged: Snapshot = {}
    for counters in snapshots:
        for name, values in counters.items():
            into = merged.setdefault(name, dict.fromkeys(values, 0))
            for key, value in values.items():
                into[key] = max(into[key], value) if key == "max_time_us" else into[key] + value
    return dict(sorted(merged.items()))
