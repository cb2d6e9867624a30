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


def along_paths(parent: Ints, values: Floats) -> tuple[Floats, Floats]:
    """The sum and the maximum of `values` from each vertex of a forest up to its root, at -1."""
    total, largest, ancestor = values.copy(), values.copy(), parent.copy()
    for _ in range(len(parent).bit_length()):  # each round doubles the distance covered
        live = np.flatnonzero(ancestor >= 0)
        if not len(live):
            break
        above = ancestor[live]
        total[live] += total[above]
        largest[live] = np.maximum(largest[live], largest[above])
        ancestor[live] = ancestor[above]
    return total, largest


def components(left: Ints, right: Ints) -> Ints:
    """For each vertex of the graph with these edges, the lowest vertex that it is joined to."""
    label = np.arange(max(left.max(initial=-1), right.max(initial=-1)) + 1)
    while len(left):
        np.minimum.at(label, np.maximum(left, right), np.minimum(left, right))
        while not np.array_equal(label, label[label]):
            label = label[label]
        left, right = label[left], label[right]
        left, right = left[left != right], right[left != right]
    return label


def largest_by(owner: NDArray[Any], values: NDArray[Any], count: int) -> NDArray[Any]:
    """For each of `count` owners, the largest of its values, or 0."""
    largest = np.zeros(count, values.dtype)
    np.maximum.at(largest, owner, values)
    return largest


def rank_within(owner: NDArray[Any]) -> Ints:
    """0, 1, 2, ... within each run of equal values of a sorted array."""
    return np.arange(len(owner)) - np.searchsorted(owner, owner)
