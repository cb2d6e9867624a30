"""A table together with one run's pages, in the form that the C kernel takes.

The host backend makes one for each table of a run. The kernel reads its arrays by address, so a
stream must stay alive for as long as its `descriptor` is in use.
"""

import struct

from tensorway.backends.kernel import _native
from tensorway.backends.kernel.table import CopyTable, checked_pages
from tensorway.core.plans.run import Picks

# A copy that is larger than this is written past the processor's cache. It would not stay there
# until it was read, and would only evict everything else.
CACHED_BYTES = 8 << 20

_TW_HOST_STREAM = struct.Struct("PqqqPPPPP")


class HostStream:
    """Each method takes a byte range of whole elements, and returns the bytes written."""

    def __init__(self, table: CopyTable, source: Picks, destination: Picks) -> None:
        """For a table of a single stage, pass that stage's picks as both arguments."""
        count = len(source.pages)
        reads = checked_pages(source, table.source_limits, count)
        is_one_side = destination is source and table.destination_limits == table.source_limits
        writes = (
            reads if is_one_side else checked_pages(destination, table.destination_limits, count)
        )
        self._arrays = (table.rows, reads, writes, *(table.seams or ()))
        rows, *rest = (array.ctypes.data for array in self._arrays)
        rest += [0] * (5 - len(rest))
        self.descriptor = _TW_HOST_STREAM.pack(rows, len(table.rows), count, reads.shape[1], *rest)

    def copy(self, start: int, stop: int, bypass_cache: bool = False) -> int:
        return _native.copy(self.descriptor, start, stop, 0, 0, bypass_cache)

    def measure(self, start: int, stop: int) -> None:
        _native.measure(self.descriptor, start, stop)

    def pack(self, start: int, stop: int, address: int) -> int:
        return _native.copy(self.descriptor, start, stop, 0, address, False)

    def unpack(self, start: int, stop: int, address: int) -> int:
        return _native.copy(self.descriptor, start, stop, address, 0, False)
