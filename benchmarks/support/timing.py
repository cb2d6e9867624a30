"""Timers, for work that has to prepare something before the part that is timed."""

import statistics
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


def medians(*methods: Timer, rounds: int, each: int) -> list[float]:
    """Returns each method's median. They take turns of `each` runs, to share the noise."""
    times = [[] for _ in methods]
    for _ in range(rounds):
        for taken, run in zip(times, methods, strict=True):
            taken += [run() for _ in range(each)]
    return [statistics.median(taken) for taken in times]
