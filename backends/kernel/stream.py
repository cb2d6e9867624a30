"""A table with one run's pages, in host memory."""

import struct

from tensorway.backends.kernel import _native
from tensorway.backends.kernel.table import Table, checked_pages
from tensorway.core.plans.run import Picks

# More than this would leave the cache before anyone read it, and evict all else on its way.
CACHED_BYTES = 8 << 20

_TW_HOST_STREAM = struct.Struct("PqqqPPPPP")


class Stream:
    """Each method takes a byte range of whole elements, and returns the bytes that it wrote."""

    def __init__(self, table: Table, source: Picks, destination: Picks) -> None:
        """For a table of one stage, both picks are that stage's."""
        count = len(source.pages)
        reads = checked_pages(source, table.source_limits, count)
        writes = checked_pages(destination, table.destination_limits, count)
        self._arrays = (table.rows, reads, writes, *(table.seams or ()))
        rows, *rest = (array.__array_interface__["data"][0] for array in self._arrays)
        rest += [0] * (5 - len(rest))
        self.descriptor = _TW_HOST_STREAM.pack(rows, len(table.rows), count, reads.shape[1], *rest)

    def copy(self, start: int, stop: int, bypass_cache: bool = False) -> int:
        return _native.copy(self.descriptor, start, stop, 0, 0, bypass_cache)

    def pack(self, start: int, stop: int, address: int) -> int:
        return _native.copy(self.descriptor, start, stop, 0, address, False)

    def unpack(self, start: int, stop: int, address: int) -> int:
        return _native.copy(self.descriptor, start, stop, address, 0, False)
