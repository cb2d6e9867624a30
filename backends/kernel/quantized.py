"""A source rank's quantised view, as the kernel reads it. Both backends use it.

The view's scales are in a buffer of the worker, which the kernel fills before each copy. Its codes
are stored nowhere: the kernel makes them from the rank's own tensors while it packs or copies.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tensorway.backends.kernel.build import MappedRank
from tensorway.backends.kernel.table import ROW, CopyTable, blocks_of
from tensorway.core.limits import MAX_DIMS
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.layout import RankLayout
from tensorway.core.tensors.memory_map import MemoryMap, Segment, shard_extents
from tensorway.core.tensors.quantized import scales_name
from tensorway.core.tensors.quantizing.cut_blocks import cut_blocks
from tensorway.core.tensors.quantizing.views import is_transposed, view_of

# Takes a size, and returns the address of so many bytes with the object that keeps them alive.
Allocator = Callable[[int], tuple[int, object]]


@dataclass(frozen=True, eq=False)
class QuantizedRank(MappedRank):
    """`layout` is the view. A shard of codes has the address and strides of the rank's own."""

    # For each tensor of the view: the number of its scales, and the dtype that the rank holds. They
    # are 0 for a tensor whose codes are not made here.
    scales_of: NDArray[np.intp]
    stored: NDArray[np.uint8]
    buffer: object
    recipe: RankLayout

    @classmethod
    def of(cls, rank: MappedRank, recipe: RankLayout, allocate: Allocator) -> "QuantizedRank":
        own, view = rank.layout, view_of(rank.layout, recipe)
        count, first, index = len(view.catalog.names), view.first_shard, view.catalog.index
        scales_of, stored = np.zeros(count, np.intp), np.zeros(count, np.uint8)
        turned = np.zeros(count, bool)
        for name, wanted in recipe.items():
            if not wanted.is_scales and name in own.catalog.index:
                held, at = own.holding(name), index[name]
                scales_of[at], stored[at] = index[scales_name(name)], held.dtype
                turned[at] = is_transposed(held, wanted)
        shards = np.diff(first)
        is_new = np.repeat(np.isin(np.arange(count), scales_of[stored > 0]), shards)
        tensors = np.array([own.catalog.index.get(name, 0) for name in view.catalog.names], np.intp)
        origin = (np.arange(first[-1]) + np.repeat(own.first_shard[tensors] - first[:-1], shards))[
            ~is_new
        ]
        extents, itemsizes = (column[is_new] for column in shard_extents(view))
        sizes = -(-extents.prod(axis=1) * itemsizes // 4) * 4
        segment = np.full(len(is_new), len(rank.bases), np.int32)
        offset = np.zeros(len(is_new), np.int64)
        strides = np.zeros((len(is_new), MAX_DIMS), np.int64)
        segment[~is_new], offset[~is_new] = rank.memory.segment[origin], rank.memory.offset[origin]
        strides[~is_new] = rank.memory.strides[origin]
        offset[is_new] = np.cumsum(sizes) - sizes
        strides[is_new, 0], strides[is_new, 1] = extents[:, 1] * itemsizes, itemsizes
        swapped = np.repeat(turned, shards)
        strides[swapped, :2] = strides[swapped, 1::-1]
        address, buffer = allocate(size := int(sizes.sum()))
        memory = MemoryMap((*rank.memory.segments, Segment(size)), segment, offset, strides)
        return cls(view, memory, [*rank.bases, address], scales_of, stored, buffer, recipe)

    @property
    def scales_span(self) -> tuple[int, int]:
        """The address and the size of the buffer of scales."""
        return self.bases[-1], self.memory.segments[-1].size

    def quantizing_rows(
        self, tensors: NDArray[np.intp], shard: int, box: Box
    ) -> NDArray[np.void] | None:
        if not self.stored[tensors[0]]:
            return None
        holding = self.layout.holdings[self.layout.catalog.holding_of[tensors[0]]]
        assert holding.format is not None
        stored, block = DType(self.stored[tensors[0]]), holding.format.block
        rows = self._rows(tensors, shard, box)
        rows["source_type"], rows["source_itemsize"], rows["quantizes"] = stored, stored.itemsize, 1
        # The caller says where the codes go. Until then, this side must not look misaligned.
        rows["destination"], rows["dims"]["destination"][:, :2] = 0, (1, 0)
        scales, blocks = self.layout.first_shard[self.scales_of[tensors]] + shard, blocks_of(rows)
        blocks["format"], blocks["scales"] = holding.format.number, self.addresses[scales]
        blocks["pitch"], blocks["itemsize"] = self.memory.strides[scales, :2].T
        corners = zip(box.offset, holding.boxes[shard].offset, block, strict=True)
        blocks["top"], blocks["left"] = (at - start // side * side for at, start, side in corners)
        blocks["log2_height"], blocks["log2_width"] = (side.bit_length() - 1 for side in block)
        return rows

    @cached_property
    def measured(self) -> CopyTable:
        """Every shard whose scales the kernel must find."""
        holding_of, parts = self.layout.catalog.holding_of, []
        for number in np.unique(holding_of[self.stored > 0]).tolist():
            tensors = np.flatnonzero(holding_of == number)
            for shard, box in enumerate(self.layout.holdings[number].boxes):
                if box.size and (rows := self.quantizing_rows(tensors, shard, box)) is not None:
                    parts.append(rows)
        return _table(parts)

    @cached_property
    def partial_scales(self) -> CopyTable:
        """Packs and unpacks the scales of the blocks that the rank's shards cut."""
        found = cut_blocks(self.layout, self.recipe, np.unique(self.scales_of[self.stored > 0]))
        return _table([self._rows(cut.tensors, cut.shard, cut.box) for cut in found])

    def _rows(self, tensors: NDArray[np.intp], shard: int, box: Box) -> NDArray[np.void]:
        """A row for the same box of each tensor, with that box on both sides."""
        holding = self.layout.holdings[self.layout.catalog.holding_of[tensors[0]]]
        shards, rows = self.layout.first_shard[tensors] + shard, np.zeros(len(tensors), ROW)
        strides = self.memory.strides[shards, :2]
        inside = np.subtract(box.offset, holding.boxes[shard].offset)
        for side in ("source", "destination", "wire"):
            rows[f"{side}_type"], rows[f"{side}_itemsize"] = holding.dtype, holding.dtype.itemsize
        rows["source"] = rows["destination"] = self.addresses[shards] + strides @ inside
        rows["size"], rows["ndim"], dims = box.size * holding.dtype.itemsize, 2, rows["dims"]
        dims["extent"] = (*box.extent[::-1], *(1,) * (MAX_DIMS - 2))
        dims["source"][:, :2] = dims["destination"][:, :2] = strides[:, ::-1]
        return rows


def _table(parts: list[NDArray[np.void]]) -> CopyTable:
    rows = np.concatenate([np.zeros(0, ROW), *parts])
    rows["start"] = np.cumsum(rows["size"]) - rows["size"]
    return CopyTable(rows, (), ())
