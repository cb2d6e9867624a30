"""Cuts overlapping boxes into cells, each of which lies wholly inside or outside every box.

`intersect` calls it, and makes one piece of each cell. Cells never overlap.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorway.core.limits import check_limit
from tensorway.planner.arrays import Ints, distinct, ranges, starts_of
from tensorway.planner.limits import MAX_PIECES, MAX_STAGES


class Cells(NamedTuple):
    # These columns have a row for each cell, in the order of their spaces and then their offsets.
    space: Ints
    offset: Ints  # [cell, dim]
    extent: Ints
    # These columns pair each cell with each box that contains it, sorted by cell and then by box.
    cell: Ints
    box: Ints


def cut_into_cells(space: Ints, offset: Ints, extent: Ints, is_wanted: NDArray[np.bool_]) -> Cells:
    """Return the cells that cover the wanted boxes. No box may be empty.

    Only boxes of the same `space` cut each other. It sweeps along each dimension in turn, so the
    work grows with the number of cells and not with the number of pairs of boxes.
    """
    spaces = np.arange(space.max(initial=-1) + 1)
    no_dims = np.zeros((len(spaces), 0), np.int64)
    cells = Cells(spaces, no_dims, no_dims, space, np.arange(len(space)))
    for start, length in zip(offset.T, extent.T, strict=True):
        cells = _cut_along(cells, start, start + length, is_wanted)
    return cells


def _cut_along(cells: Cells, start: Ints, stop: Ints, is_wanted: NDArray[np.bool_]) -> Cells:
    """Cut each cell along the next dimension, wherever one of its boxes starts or stops."""
    positions, position = np.unique(np.stack((start, stop)), return_inverse=True)
    owner, position = np.tile(cells.cell, 2), position.reshape(2, -1)[:, cells.box].ravel()
    example, cut = distinct(owner, position)
    first, last = cut.reshape(2, -1)
    # Stretch n runs from cut n to cut n + 1. It becomes a cell if a wanted box covers it.
    wanted, count = is_wanted[cells.box], len(example)
    opened = np.bincount(first[wanted], minlength=count) - np.bincount(last[wanted], None, count)
    is_kept = np.cumsum(opened) > 0
    kept, kept_before = np.flatnonzero(is_kept), starts_of(is_kept)
    check_limit("MAX_PIECES", MAX_PIECES, len(kept), "pieces")
    first, spanned = kept_before[first], kept_before[last] - kept_before[first]
    check_limit("MAX_STAGES", MAX_STAGES, int(spanned[wanted].sum()), "stages")

    cell, box = ranges(first, spanned), np.repeat(cells.box, spanned)
    order = np.argsort(cell, kind="stable")
    whole, at = owner[example[kept]], positions[position[example]]
    return Cells(
        cells.space[whole],
        np.column_stack((cells.offset[whole], at[kept])),
        np.column_stack((cells.extent[whole], at[kept + 1] - at[kept])),
        cell[order],
        box[order],
    )
