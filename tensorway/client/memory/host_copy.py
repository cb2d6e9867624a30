"""Allocates a second set of a rank's shards in shared host memory, for `prefetch` to fill."""

from collections.abc import Iterable, Sequence

import numpy as np

from tensorway.client.memory.arrays import view_of
from tensorway.client.memory.collect import RankShards
from tensorway.core.tensors.layout import RankLayout
from tensorway.memory.arena import aligned, allocate_shared


def allocate_host_copy(layout: RankLayout, ties: Iterable[Sequence[str]]) -> RankShards:
    """Return contiguous shards for `layout`, in one buffer. The names of a tie share theirs."""
    first_of_tie = {name: names[0] for names in ties for name in names}
    offsets: dict[tuple[str, int], int] = {}
    places, size = [], 0
    for name, holding in layout.items():
        for number, box in enumerate(holding.boxes):
            if (key := (first_of_tie.get(name, name), number)) not in offsets:
                offsets[key] = size
                size += aligned(box.size * holding.dtype.itemsize)
            places.append((box.extent, holding.dtype.numpy, offsets[key]))
    buffer = allocate_shared(size)
    arrays = (np.ndarray(extent, dtype, buffer, offset) for extent, dtype, offset in places)
    return RankShards(layout, list(map(view_of, arrays)))
