"""Timers, for work that has to prepare something before the part that is timed."""

import time
from collections.abc import Callable, Mapping

# A timer does its work once, and returns the seconds that the timed part took.
Timer = Callable[[], float]


def timed(run: Callable[..., object], *arguments: object) -> Timer:
    def timer() -> float:
        started = time.perf_counter()
        run(*arguments)
        return time.perf_counter() - started

    return timer


def best_of(timers: Mapping[str, Timer], rounds: int) -> dict[str, float]:
    """Returns each timer's best time. They take turns, so that noise affects them all alike."""
    times = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: min(each[name] for each in times) for name in timers}
