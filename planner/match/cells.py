"""Cuts overlapping boxes into cells, each of which lies wholly inside or outside every box.

`intersect` calls it, and makes one piece of each cell. Cells never overlap.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from tensorway.core.tensors.box import Box


class Cell(NamedTuple):
    offset: tuple[int, ...]
    extent: tuple[int, ...]
    inside: tuple[int, ...]  # the indices of the boxes that contain it, in rising order


def cells(boxes: Sequence[Box], first_wanted: int) -> Iterator[Cell]:
    """Yield the cells that cover `boxes[first_wanted:]`. No box may be empty.

    It sweeps along each dimension in turn, so the work grows with the number of cells and not with
    the number of pairs of boxes.
    """
    ndim = len(boxes[0].offset)

    def sweep(
        inside: list[int], offset: tuple[int, ...], extent: tuple[int, ...]
    ) -> Iterator[Cell]:
        dim = len(offset)
        if dim == ndim:
            yield Cell(offset, extent, tuple(inside))
            return
        toggled: dict[int, list[int]] = {}
        for number in inside:
            start = boxes[number].offset[dim]
            toggled.setdefault(start, []).append(number)
            toggled.setdefault(start + boxes[number].extent[dim], []).append(number)
        active: set[int] = set()
        for start, stop in pairwise(sorted(toggled)):
            active.symmetric_difference_update(toggled[start])
            if active and max(active) >= first_wanted:
                yield from sweep(sorted(active), (*offset, start), (*extent, stop - start))

    return sweep(list(range(len(boxes))), (), ())
