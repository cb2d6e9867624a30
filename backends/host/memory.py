"""The memory that a host worker maps: its clients' segments, and its own registers.

Background threads fault pages in and compute checksums, so a mapping is never removed while one of
them is using it.
"""

import contextlib
import ctypes
import mmap
import os
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from tensorway.backends.kernel.build import MappedRank
from tensorway.core.cluster.registers import RegisterSet, Slot
from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.system import linux
from tensorway.core.tensors.layout import RankLayout
from tensorway.core.tensors.memory_map import MemoryMap
from tensorway.memory.memfd import check_descriptor, populate

_FAULT_BYTES = 16 << 20  # an unmap waits for at most this much to be faulted in

# Python's mmap module keeps a descriptor open for each mapping, and a rank may have thousands of
# segments. So this module calls libc itself.
_libc = ctypes.CDLL(None, use_errno=True)
_SPAN = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mmap.argtypes = (*_SPAN, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = _SPAN
_libc.madvise.argtypes = (*_SPAN, ctypes.c_int)
_libc.mincore.argtypes = (*_SPAN, ctypes.c_void_p)


class _MappedSpans:
    """Mappings that `close` removes. If they are in use then, the last user removes them."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int]] = []
        self._lock = threading.Lock()
        self._users = 0
        self.is_closed = False

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        with self._lock:
            if self.is_closed:
                raise TensorwayError("the memory has been unmapped")
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                self._unmap_if_unused()

    def close(self) -> None:
        self.is_closed = True
        with self._lock:
            self._unmap_if_unused()

    def _unmap_if_unused(self) -> None:
        while self.is_closed and not self._users and self._spans:
            _libc.munmap(*self._spans.pop())

    def _map(self, size: int, flags: int, fd: int) -> int:
        address: int = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0)
        if address == -1:
            cause = os.strerror(ctypes.get_errno())
            self.close()
            raise TensorwayError(f"cannot map {size:,} bytes: {cause}")
        self._spans.append((address, size))
        return address

    def _pieces_of_span(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yields a span in parts. Each part stays mapped until the next one is asked for."""
        for address in range(start, stop, _FAULT_BYTES):
            with self._lock:
                if self.is_closed:
                    return
                yield address, min(_FAULT_BYTES, stop - address)


class MappedSegments(_MappedSpans):
    """One rank's memfd segments, mapped into the worker."""

    def __init__(self, layout: RankLayout, memory: MemoryMap, fds: Sequence[int]) -> None:
        super().__init__()
        if len(fds) != len(memory.segments) or any(each.cuda_handle for each in memory.segments):
            raise InputError("a host device needs one memfd for each segment of memory")
        memory.check(layout)
        sizes = [segment.size for segment in memory.segments]
        for fd, size in zip(fds, sizes, strict=True):
            check_descriptor(fd, size)
        bases = [self._map(size, mmap.MAP_SHARED, fd) for fd, size in zip(fds, sizes, strict=True)]
        self.rank = MappedRank(layout, memory, bases)

    def fault_in(self) -> None:
        """Faults in the shards' pages, so that the first copy does not have to.

        It skips pages that the client has never touched, since reading those would allocate them.
        """
        for start, stop in self._occupied():
            for address, size in self._pieces_of_span(start, stop):
                resident = np.zeros(size // mmap.PAGESIZE + 2, np.int8)
                _libc.mincore(address, size, resident[1:].ctypes.data)
                edges = np.flatnonzero(np.diff(resident & 1)) * mmap.PAGESIZE
                for first, last in edges.reshape(-1, 2).tolist():
                    _libc.madvise(address + first, last - first, linux.MADV_POPULATE_READ)

    def _occupied(self) -> list[list[int]]:
        """Returns the [start, stop] address ranges of the shards' pages, with neighbours merged."""
        memory = self.rank.memory
        low, high, occupied = memory.spans(self.rank.layout)
        if not occupied.any():
            return []
        bases = (self.rank.addresses - memory.offset)[occupied]
        starts = np.sort(bases + low[occupied].astype(np.int64)) & -mmap.PAGESIZE
        stops = -(-np.sort(bases + high[occupied].astype(np.int64)) & -mmap.PAGESIZE)
        gaps = starts[1:] > stops[:-1]
        spans = np.stack((starts[np.append(True, gaps)], stops[np.append(gaps, True)]), axis=1)
        return list(spans.tolist())


class HostRegisters(_MappedSpans):
    """The memory of a device's registers, which is allocated once, when the worker starts."""

    def __init__(self, registers: RegisterSet) -> None:
        super().__init__()
        for size in registers.sizes:
            address = self._map(size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
            _libc.madvise(address, size, linux.MADV_HUGEPAGE)

    def address(self, slot: Slot) -> int:
        if 0 <= slot.register < len(self._spans):
            base, size = self._spans[slot.register]
            if 0 <= slot.offset <= slot.offset + slot.size <= size:
                return base + slot.offset
        raise TensorwayError(f"{slot} lies outside the device's registers")

    def fault_in(self) -> None:
        for base, whole in list(self._spans):
            for address, size in self._pieces_of_span(base, base + whole):
                populate(address, size)
