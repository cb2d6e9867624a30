"""Works out when jobs finish if they share busy resources fairly, as TCP connections share a link.

The model is max-min fairness. `allocate.stripes` and the simulator call `finish_times`.
"""

from typing import NamedTuple

import numpy as np

from tensorway.planner.arrays import Floats, Ints

# With more jobs running than this, each step of time is at least _SMALLEST_STEP of the time so far.
# Jobs that end at nearly the same time then end in one step, which bounds the work.
_MANY_JOBS = 200
_SMALLEST_STEP = 0.005


class Work(NamedTuple):
    """A table in which each row says how long one job keeps one resource busy in total."""

    job: Ints
    resource: Ints
    seconds: Floats


def finish_times(work: Work, size: Floats, shortest: Floats) -> Floats:
    """Return the time at which each job finishes, if all start at 0.

    Jobs that the same resource limits move equally many bytes of their `size` each second. No job
    takes less than its `shortest` time, which must be above 0.
    """
    left = np.ones(len(size))
    finish = np.zeros(len(size))
    now = 0.0
    while (running := left > 1e-9).any():
        rate = _fair_rates(work, size, shortest, running)
        step = float((left[running] / rate[running]).min())
        if running.sum() > _MANY_JOBS:
            step = min(
                max(step, now * _SMALLEST_STEP), float((left[running] / rate[running]).max())
            )
        now += step
        finish[running] = now
        left -= rate * step
    return finish


def _fair_rates(work: Work, size: Floats, shortest: Floats, running: np.ndarray) -> Floats:
    """Return the fraction of each job that is done in one second.

    All jobs speed up together, and each stops speeding up when it meets a limit.
    """
    rate = np.zeros(len(size))
    rising = running.copy()
    ceiling = size / shortest
    while rising.any():
        used = np.bincount(work.resource, work.seconds * rate[work.job])
        slope = np.bincount(work.resource, work.seconds * (rising / size)[work.job])
        full_at = np.full(len(slope), np.inf)
        np.divide(np.maximum(1 - used, 1e-12), slope, out=full_at, where=slope > 0)
        level = full_at.min(initial=np.inf)
        # Jobs that reach their own top speed first are fixed before the rest, because they leave
        # more of each resource for the others.
        stopped = rising & (ceiling <= level)
        if not stopped.any():
            stopped[work.job[full_at[work.resource] <= level * (1 + 1e-4)]] = True
            stopped &= rising
        rate[stopped] = np.minimum(ceiling, level)[stopped] / size[stopped]
        rising &= ~stopped
    return rate
