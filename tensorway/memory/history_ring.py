"""The layout of the shared memory that holds a rank's history.

The trainer appends a record at each write (`recorder`), and never waits for a worker. Instead, it
says which position it is about to overwrite. A worker looks at that after it has read, and sends
the chunk whole if its records have gone meanwhile. The kernel's `coding.h` has a record's layout.
"""

import numpy as np
from numpy.typing import NDArray

PAGE = 4096  # `TW_PAGE`
_HEADER = np.dtype([("oldest", np.int64), ("first_shard", np.int64)])
_SMALLEST = 64 << 10


class HistoryRing:
    """`header["oldest"]` is the lowest position that is still intact.

    Records count a snapshot's bytes from the address of the shard numbered `header["first_shard"]`.
    """

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self.header = memory[: _HEADER.itemsize].view(_HEADER)[0]
        self.entries = memory[_HEADER.itemsize :].view(np.uint32)
        self.pages = -(-self.entries.nbytes // PAGE)

    @staticmethod
    def size_for(snapshot_bytes: int) -> int:
        return _HEADER.itemsize + max(snapshot_bytes + -snapshot_bytes % 4, _SMALLEST)
