"""Named counters around everything that blocks."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from time import monotonic_ns

from tensorway.telemetry.switches import is_off

SWITCH = "TENSORWAY_WAIT_COUNTERS"

# name -> {active_count, total_calls, total_time_us, max_time_us}
Snapshot = dict[str, dict[str, int]]


class WaitCounter:
    """A wait counts as a call when it begins, and adds its time when it ends.

    There is no lock, which would double the cost. The GIL changes hands only at calls and loops,
    and there is none in the middle of an update.
    """

    __slots__ = ("_begun", "_ended", "_longest_ns", "_total_ns")

    def __init__(self) -> None:
        self._begun = self._ended = self._total_ns = self._longest_ns = 0

    def waiting(self) -> AbstractContextManager[None]:
        return _Wait(self)

    def begin(self) -> int:
        """Pass the result to `end` exactly once, from any thread."""
        self._begun += 1
        return monotonic_ns()

    def end(self, started: int) -> None:
        waited = monotonic_ns() - started
        self._ended += 1
        self._total_ns += waited
        if waited > self._longest_ns:
            self._longest_ns = waited

    def values(self) -> dict[str, int]:
        # Both of a pair only rise, so reading the smaller first keeps it the smaller.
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
    """This process's counter of that name. Keep it in a module constant."""
    return _Disabled() if is_off(SWITCH) else _counters.setdefault(name, WaitCounter())


def snapshot() -> Snapshot:
    return {name: counter.values() for name, counter in _counters.copy().items()}


def merge(snapshots: Iterable[Mapping[str, Mapping[str, int]]]) -> Snapshot:
    """Several processes' counters as one."""
    merged: Snapshot = {}
    for counters in snapshots:
        for name, values in counters.items():
            into = merged.setdefault(name, dict.fromkeys(values, 0))
            for key, value in values.items():
                into[key] = max(into[key], value) if key == "max_time_us" else into[key] + value
    return dict(sorted(merged.items()))
