"""Says where a rank's shards lie in the memory that its worker can map.

The client builds the map. It must pass `MemoryMap.check` before a worker uses it, because the copy
kernels trust its offsets and strides.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_DIMS
from tensorway.core.tensors.layout import RankLayout


class Segment(NamedTuple):
    """A range of memory that a worker maps as a whole.

    With a `cuda_handle` it is one allocation from cudaMalloc. With `vmm_sizes` it is allocations
    from CUDA's virtual memory management (VMM) that lie side by side. With neither, it is a memfd.
    """

    size: int
    cuda_handle: bytes = b""
    vmm_sizes: tuple[int, ...] = ()
    vmm_address: int = 0  # where the allocations lie in the client

    @property
    def on_gpu(self) -> bool:
        return bool(self.cuda_handle or self.vmm_sizes)

    @property
    def descriptors(self) -> int:
        """How many file descriptors are passed for it."""
        return len(self.vmm_sizes) if self.on_gpu else 1


@dataclass(frozen=True, eq=False)
class MemoryMap:
    """A table with a row for each shard, in the layout's order. Empty shards' rows are unused."""

    segments: tuple[Segment, ...]
    segment: NDArray[np.int32]
    offset: NDArray[np.int64]  # of the shard's first element, in bytes
    strides: NDArray[np.int64]  # [shard, MAX_DIMS] in bytes, padded with 0; may be negative

    def check(self, layout: RankLayout) -> None:
        """Refuse a map that would take a worker outside the segments."""
        count = int(layout.first_shard[-1])
        shapes = (self.segment.shape, self.offset.shape, self.strides.shape)
        if shapes != ((count,), (count,), (count, MAX_DIMS)):
            raise InputError(f"the memory map does not describe the rank's {count} shards")
        if any(each.vmm_sizes and sum(each.vmm_sizes) != each.size for each in self.segments):
            raise InputError("a segment's allocations do not add up to its size")
        low, high, occupied = self.spans(layout)
        sizes = np.array([segment.size for segment in self.segments] + [-1], np.float64)
        known = (self.segment >= 0) & (self.segment < len(self.segments))
        outside = occupied & ((low < 0) | (high > sizes[np.where(known, self.segment, -1)]))
        if outside.any():
            name = tensor_of_shard(layout, int(outside.argmax()))
            raise InputError(f"tensor {name!r} lies outside the memory that was passed")

    def spans(
        self, layout: RankLayout
    ) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.bool_]]:
        """Return each shard's first byte, the byte after its last, and whether it has elements.

        The offsets are floats. Those are exact for any real address, and unlike integers cannot
        overflow into a valid range when a client sends absurd strides.
        """
        extents, itemsizes = shard_extents(layout)
        reach = (extents - 1) * self.strides.astype(np.float64)
        low = self.offset + np.minimum(reach, 0).sum(axis=1)
        high = self.offset + np.maximum(reach, 0).sum(axis=1) + itemsizes
        return low, high, extents.min(axis=1) > 0


def shard_extents(layout: RankLayout) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each shard's extents, padded with 1 to MAX_DIMS, and its itemsize."""
    rows = [
        (*box.extent, *(1,) * (MAX_DIMS - len(box.extent)), holding.dtype.itemsize)
        for holding in layout.holdings
        for box in holding.boxes
    ]
    first_row = np.cumsum([0] + [len(holding.boxes) for holding in layout.holdings])
    shift = first_row[layout.catalog.holding_of] - layout.first_shard[:-1]
    picked = np.arange(layout.first_shard[-1]) + np.repeat(shift, np.diff(layout.first_shard))
    table = np.array(rows, np.int64).reshape(-1, MAX_DIMS + 1)[picked]
    return table[:, :-1], table[:, -1]


def tensor_of_shard(layout: RankLayout, shard: int) -> str:
    return layout.catalog.names[int(np.searchsorted(layout.first_shard, shard, "right")) - 1]
