"""Works out what a source's chunk held at the base, from the records in its rank's history."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tensorway.backends.kernel import _native
from tensorway.backends.kernel.build import MappedRank
from tensorway.backends.kernel.table import CopyTable
from tensorway.core.tensors.history import Extent
from tensorway.memory.history_ring import HistoryRing


class Rewinder:
    """Gives chunks of a snapshot the bytes that they had before some records."""

    def __init__(self, ring: HistoryRing, extents: Sequence[Extent], snapshot: MappedRank) -> None:
        self._ring, self._extents = ring, np.array(extents, np.int64)
        self._lowest = int(self._extents.min())
        self._history = (
            int(snapshot.addresses[ring.header["first_shard"]]),
            ring.pages,
            ring.entries.ctypes.data,
            len(ring.entries),
            self._extents.ctypes.data,
            len(extents),
        )

    def rewind(self, table: CopyTable, start: int, chunk: NDArray[np.uint8]) -> bool:
        """`chunk` holds the stream's bytes from `start`. After False it holds nothing of use."""
        rows, stop = table.rows, start + len(chunk)
        is_rewound = _native.rewind(
            self._history, rows.ctypes.data, len(rows), start, stop, chunk.ctypes.data
        )
        return is_rewound and bool(self._ring.header["oldest"] <= self._lowest)
