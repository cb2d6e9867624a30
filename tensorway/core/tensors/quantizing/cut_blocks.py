"""Lists the blocks that a view's shards cut, whose scales must be agreed between shards.

A scale never falls when a block's largest magnitude rises, and positive scales sort as their bits
do. So each shard finds the scale of its own part of a block, and the largest is the block's.

Where shards overlap, one may hold all of a block that another cuts. So if the recipe gives a
tensor's scales a box, all of its blocks count as cut.

A rank's **partial scales** are those of its cut blocks, as bytes, in the order of `cut_blocks`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorway.core.tensors.box import Box
from tensorway.core.tensors.layout import Holding, RankLayout
from tensorway.core.tensors.quantized import codes_name


class CutBlocks(NamedTuple):
    """A box of scales in some tensors. Their bytes come tensor by tensor, each row by row."""

    tensors: NDArray[np.intp]  # the numbers of the tensors of scales, in the view's catalog
    holding: Holding  # which all of those have
    shard: int  # an index into its boxes
    box: Box


def cut_blocks(view: RankLayout, recipe: RankLayout, measured: NDArray[np.intp]) -> list[CutBlocks]:
    """`measured` has the numbers of the tensors of scales that the recipe adds, in rising order.

    The widest dtype comes first, as in every stream.
    """
    found, holding_of = [], view.catalog.holding_of[measured]
    for number in np.unique(holding_of).tolist():
        tensors, scales = measured[holding_of == number], view.holdings[number]
        name = view.catalog.names[tensors[0]]
        codes, are_all_cut = view.holding(codes_name(name)), bool(recipe.holding(name).boxes)
        for shard, box in enumerate(codes.boxes):
            cut = [scales.boxes[shard]] if are_all_cut and box.size else _rims(codes, box)
            found += [CutBlocks(tensors, scales, shard, blocks) for blocks in cut]
    return sorted(found, key=lambda each: -each.holding.dtype.itemsize)


def _rims(codes: Holding, shard: Box) -> Iterator[Box]:
    """Yields the first and last rows and columns of a shard's blocks, where it holds only part."""
    assert codes.format is not None
    offset, extent = map(list, codes.format.blocks_of(shard))
    for dim, (span, side) in enumerate(zip(shard.slices, codes.format.block, strict=True)):
        cuts_first, cuts_last = span.start % side, span.stop % side and span.stop < codes.shape[dim]
        for is_first, is_cut in ((True, cuts_first), (False, cuts_last)):
            if is_cut and all(extent):
                at, size = offset.copy(), extent.copy()
                at[dim] += 0 if is_first else extent[dim] - 1
                size[dim] = 1
                yield Box(tuple(at), tuple(size))
                offset[dim] += is_first
                extent[dim] -= 1
