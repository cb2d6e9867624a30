"""The few array idioms that the passes share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


def starts_of(counts: NDArray[Any]) -> Ints:
    """Where each run begins when runs of these lengths lie end to end, and last their total."""
    return np.concatenate(([0], np.cumsum(counts, dtype=np.int64)))


def ranges(starts: NDArray[Any], counts: NDArray[Any]) -> Ints:
    """range(start, start + count) of each pair, end to end."""
    ends = starts_of(counts)
    return np.repeat(starts - ends[:-1], counts) + np.arange(ends[-1])


def distinct(*columns: NDArray[Any]) -> tuple[Ints, Ints]:
    """Number the distinct rows in sorted order: one row of each, and each row's number."""
    key = np.zeros(len(columns[0]), np.int64)
    span = 1
    for column in columns:
        low = int(column.min(initial=0))
        width = int(column.max(initial=0)) - low + 1
        if span * width >= 1 << 62:
            key, span = np.unique(key, return_inverse=True)[1], len(key)
        key = key * width + (column - low)
        span *= width
    values, number = np.unique(key, return_inverse=True)
    example = np.empty(len(values), np.int64)
    example[number] = np.arange(len(key))
    return example, number


def rank_within(owner: NDArray[Any]) -> Ints:
    """0, 1, 2, ... within each run of equal values of a sorted array."""
    return np.arange(len(owner)) - np.searchsorted(owner, owner)
