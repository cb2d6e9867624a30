"""Shared host memory by the array. Small arrays share a memfd, so thousands need few of them."""

import os
import threading
import weakref

import numpy as np
from numpy.typing import NDArray

from tensorway.memory.memfd import SharedBuffer, populate

ALIGNMENT = 64
_SLAB_BYTES = 64 << 20
_SMALL_BYTES = _SLAB_BYTES // 4


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class _Arena:
    """A slab is never reused, and goes when the last array in it does."""

    def __init__(self) -> None:
        self.reset()
        # A forked child still shares the slab, and must not hand out the same bytes.
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._slab: weakref.ref[SharedBuffer] | None = None
        self._used = 0

    def allocate(self, size: int) -> NDArray[np.uint8]:
        if size > _SMALL_BYTES:
            return SharedBuffer.allocate(size).array()
        with self._lock:
            slab = self._slab() if self._slab is not None else None
            if slab is None or self._used + size > _SLAB_BYTES:
                slab = SharedBuffer.allocate(_SLAB_BYTES, sparse=True)
                self._slab, self._used = weakref.ref(slab), 0
            start, self._used = self._used, self._used + aligned(size)
        within_page = start % os.sysconf("SC_PAGE_SIZE")
        populate(slab.address + start - within_page, size + within_page)
        return slab.array()[start : start + size]


allocate_shared = _Arena().allocate
