"""Shared host memory by the array. Small arrays share a memfd, so thousands need few of them."""

import bisect
import mmap
import os
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorway.memory.memfd import SharedBuffer, populate

ALIGNMENT = 64
_SLAB_BYTES = 64 << 20
_SMALL_BYTES = _SLAB_BYTES // 4


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class _Arena:
    """Addresses are never reused. An array's pages go with it, and a slab with its last array."""

    def __init__(self) -> None:
        self.reset()
        self._forks = 0
        self._owners: weakref.WeakValueDictionary[tuple[int, int], Any] = (
            weakref.WeakValueDictionary()
        )
        # A forked child still shares the slab, and must not hand out the same bytes.
        os.register_at_fork(before=self._count_fork, after_in_child=self.reset)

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
        whole = slab.array()  # every view of the result keeps this object alive
        if size >= mmap.PAGESIZE:
            arguments = slab, start, start + size, self._forks
            weakref.finalize(whole, self._give_back, *arguments).atexit = False
            with self._lock:
                self._owners[slab.address + start, size] = whole
        return whole[start : start + size]

    def owners(self, addresses: Iterable[int]) -> list[object]:
        """While these are held, the pages at `addresses` stay."""
        wanted = sorted(addresses)
        with self._lock:
            return [
                owner
                for (start, size), owner in self._owners.items()
                if bisect.bisect_left(wanted, start) < bisect.bisect_left(wanted, start + size)
            ]

    def _count_fork(self) -> None:
        self._forks += 1

    def _give_back(self, slab: SharedBuffer, start: int, stop: int, forks: int) -> None:
        """An array's whole pages, unless a fork has left it in use in another process."""
        first, last = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if forks == self._forks and first < last:
            slab.madvise(mmap.MADV_REMOVE, first, last - first)


_arena = _Arena()
allocate_shared, owners_of = _arena.allocate, _arena.owners
