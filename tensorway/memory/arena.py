"""Allocates host arrays that a worker can map, for `Client.empty` and for staging.

A large array gets a memfd of its own. Small ones are cut from a larger memfd, called a slab, so
that thousands of arrays need only a few file descriptors.
"""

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
    """Hands out each part of a slab only once.

    An array's pages are freed when the array is collected, and a slab when its last array is.
    """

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
        populate(slab.address + start, size)
        # Every view of the result keeps this object alive, so its lifetime is the array's.
        whole = slab.array()
        if size >= mmap.PAGESIZE:
            arguments = slab, start, start + size, self._forks
            weakref.finalize(whole, self._free_pages, *arguments).atexit = False
            with self._lock:
                self._owners[slab.address + start, size] = whole
        return whole[start : start + size]

    def owners(self, addresses: Iterable[int]) -> list[object]:
        """Return objects that keep the pages at `addresses` from being freed while they live."""
        in_order = sorted(addresses)
        with self._lock:
            return [
                owner
                for (start, size), owner in self._owners.items()
                if bisect.bisect_left(in_order, start) < bisect.bisect_left(in_order, start + size)
            ]

    def _count_fork(self) -> None:
        self._forks += 1

    def _free_pages(self, slab: SharedBuffer, start: int, stop: int, forks: int) -> None:
        """Free an array's whole pages, unless a process forked since may still be using them."""
        first, last = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if forks == self._forks and first < last:
            slab.madvise(mmap.MADV_REMOVE, first, last - first)


_arena = _Arena()
allocate_shared, owners_of = _arena.allocate, _arena.owners
