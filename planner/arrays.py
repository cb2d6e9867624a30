"""NumPy helpers for tables that are stored as columns.

The passes, the simulator and the verifier call them. A plan can have millions of rows, so none of
them loops over rows in Python.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

# With at most this many possible keys for each row, marking those that occur is quicker than
# sorting.
_DENSE = 4


def columns_of(rows: Sequence[tuple[int, ...]], width: int) -> Ints:
    """Turn rows of `width` integers into an array of [column, row]."""
    flat = np.fromiter(chain.from_iterable(rows), np.int64, len(rows) * width)
    return flat.reshape(-1, width).T.copy()


def starts_of(counts: NDArray[Any]) -> Ints:
    """Return the offset of each run when runs of these lengths lie end to end, then the total."""
    return np.concatenate(([0], np.cumsum(counts, dtype=np.int64)))


def ranges(starts: NDArray[Any], counts: NDArray[Any]) -> Ints:
    """Concatenate `range(start, start + count)` for each start and count."""
    ends = starts_of(counts)
    return np.repeat(starts - ends[:-1], counts) + np.arange(ends[-1])


def distinct(*columns: NDArray[Any]) -> tuple[Ints, Ints]:
    """Number the distinct rows of these columns, in sorted order.

    Returns the index of one example of each distinct row, and the number of every row.
    """
    key = np.zeros(len(columns[0]), np.int64)
    span, dense = 1, _DENSE * len(key)
    for column in columns:
        low = int(column.min(initial=0))
        width = int(column.max(initial=0)) - low + 1
        # Renumber the keys before they overflow, or while that is still cheap.
        if span * width >= 1 << 62 or 1 < span <= dense < span * width:
            key, span = _renumbered(key, span)
        key *= width
        key += column - low if low else column
        span *= width
    number, count = _renumbered(key, span)
    example = np.empty(count, np.int64)
    example[number] = np.arange(len(key))
    return example, number


def _renumbered(key: Ints, span: int) -> tuple[Ints, int]:
    """Number the distinct keys, which lie in `range(span)`, and count them."""
    if span > _DENSE * len(key):
        values, number = np.unique(key, return_inverse=True)
        return number, len(values)
    number_of = np.zeros(span, np.int32)
    number_of[key] = 1
    values = np.flatnonzero(number_of)
    number_of[values] = np.arange(len(values))
    return number_of[key].astype(np.int64), len(values)


def sorted_values(values: Ints) -> Ints:
    """Return the distinct values in order, several times sooner than `np.unique`, which hashes."""
    values = np.sort(values)
    return values[np.diff(values, prepend=values[:1] - 1) != 0]


def distinct_in_order(*columns: NDArray[Any]) -> tuple[Ints, Ints]:
    """Like `distinct`, but number the rows as they first appear, and return those first rows."""
    example, number = distinct(*columns)
    np.minimum.at(example, number, np.arange(len(number)))
    order = np.argsort(example)
    return example[order], np.argsort(order)[number]


def along_paths(parent: Ints, values: Floats) -> tuple[Floats, Floats]:
    """Return the sum and the maximum of `values` on the path from each vertex up to its root.

    `parent` describes a forest, and is -1 for a root.
    """
    total, largest, ancestor = values.copy(), values.copy(), parent.copy()
    for _ in range(len(parent).bit_length()):  # Each round doubles the distance covered.
        live = np.flatnonzero(ancestor >= 0)
        if not len(live):
            break
        above = ancestor[live]
        total[live] += total[above]
        largest[live] = np.maximum(largest[live], largest[above])
        ancestor[live] = ancestor[above]
    return total, largest


def components(left: Ints, right: Ints) -> Ints:
    """Label the connected components of the graph whose edges join `left[i]` and `right[i]`.

    Each vertex gets the lowest vertex of its component as its label.
    """
    label = np.arange(max(left.max(initial=-1), right.max(initial=-1)) + 1)
    while len(left):
        np.minimum.at(label, np.maximum(left, right), np.minimum(left, right))
        while not np.array_equal(label, label[label]):
            label = label[label]
        left, right = label[left], label[right]
        left, right = left[left != right], right[left != right]
    return label


def largest_by(owner: NDArray[Any], values: NDArray[Any], count: int) -> NDArray[Any]:
    """Return the largest value of each of `count` owners, or 0 for an owner that has none."""
    largest = np.zeros(count, values.dtype)
    np.maximum.at(largest, owner, values)
    return largest


def index_within(owner: NDArray[Any]) -> Ints:
    """Count 0, 1, 2, ... within each run of equal values of a sorted array."""
    return np.arange(len(owner)) - np.searchsorted(owner, owner)
