"""Cuts a range of tokens into equal units, for a copy between caches with different page sizes.

A unit lies inside one page on each side, so the copy is a paged one whose "pages" are units. The
coordinator and the agents both call this, and so agree on what a request means.
"""

from math import gcd
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_SELECTED_INDICES, check_limit


class SpannedPages(NamedTuple):
    """One side's pages, laid end to end, and the range of them to copy."""

    name: str
    pages: NDArray[np.int64]
    page_size: int
    start: int = 0
    stop: int | None = None


class Units(NamedTuple):
    size: int
    # For each unit, its page and its offset inside that page.
    reads: NDArray[np.int64]
    writes: NDArray[np.int64]


def cut_into_units(dim: str, source: SpannedPages, destination: SpannedPages) -> Units:
    sides = source, destination
    lengths = [_length(dim, side) for side in sides]
    length = min(lengths)
    for side, own in zip(sides, lengths, strict=True):
        if own > length and (side.stop is not None or own - length >= side.page_size):
            raise InputError(
                f"the {dim!r} spans are of unequal length: {lengths[0]} of {source.name}, "
                f"{lengths[1]} of {destination.name}"
            )
    size = gcd(length, *(number for side in sides for number in (side.page_size, side.start))) or 1
    check_limit("MAX_SELECTED_INDICES", MAX_SELECTED_INDICES, length // size, "units of a span")
    return Units(size, *(_places(side, length, size) for side in sides))


def _length(dim: str, side: SpannedPages) -> int:
    whole = len(side.pages) * side.page_size
    stop = whole if side.stop is None else side.stop
    if not 0 <= side.start <= stop <= whole:
        raise InputError(
            f"the span {side.start}:{stop} of {dim!r} is out of range: "
            f"the selected pages of {side.name} have {whole}"
        )
    return stop - side.start


def _places(side: SpannedPages, length: int, size: int) -> NDArray[np.int64]:
    starts = np.arange(side.start, side.start + length, size, dtype=np.int64)
    numbers, offsets = np.divmod(starts, side.page_size or 1)
    return np.column_stack((side.pages[numbers], offsets))
