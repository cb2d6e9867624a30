"""When jobs finish if busy resources are shared out fairly, as TCP connections share a link."""

from typing import NamedTuple

import numpy as np

from tensorway.planner.arrays import Floats, Ints

# With more jobs running than this, those that end at about the same time end together.
_MANY_JOBS = 200
_TOGETHER = 0.005


class Work(NamedTuple):
    """Rows of: this job keeps this resource busy for so long in all."""

    job: Ints
    resource: Ints
    seconds: Floats


def finish_times(work: Work, size: Floats, shortest: Floats) -> Floats:
    """Jobs held back by one resource move equally many bytes of their `size` each second.

    None takes less than its `shortest` time, which is not 0.
    """
    left = np.ones(len(size))
    finish = np.zeros(len(size))
    now = 0.0
    while (running := left > 1e-9).any():
        rate = _fair_rates(work, size, shortest, running)
        step = float((left[running] / rate[running]).min())
        if running.sum() > _MANY_JOBS:
            step = min(max(step, now * _TOGETHER), float((left[running] / rate[running]).max()))
        now += step
        finish[running] = now
        left -= rate * step
    return finish


def _fair_rates(work: Work, size: Floats, shortest: Floats, running: np.ndarray) -> Floats:
    """The share of each job done in a second: all speed up together, until each meets a limit."""
    rate = np.zeros(len(size))
    rising = running.copy()
    ceiling = size / shortest
    while rising.any():
        used = np.bincount(work.resource, work.seconds * rate[work.job])
        slope = np.bincount(work.resource, work.seconds * (rising / size)[work.job])
        full_at = np.full(len(slope), np.inf)
        np.divide(np.maximum(1 - used, 1e-12), slope, out=full_at, where=slope > 0)
        level = full_at.min(initial=np.inf)
        # A job that stops short of the level only leaves more for the others.
        stopped = rising & (ceiling <= level)
        if not stopped.any():
            stopped[work.job[full_at[work.resource] <= level * (1 + 1e-4)]] = True
            stopped &= rising
        rate[stopped] = np.minimum(ceiling, level)[stopped] / size[stopped]
        rising &= ~stopped
    return rate
