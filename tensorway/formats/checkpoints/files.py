"""One interface to an open file of a checkpoint, and its implementation for a file on disk."""

import mmap
import os
import weakref
from collections.abc import Iterator
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tensorway.core.errors import TensorwayError

_SPAN_BYTES = 8 << 20


class Stamp(NamedTuple):
    """It changes whenever a file is written or replaced."""

    size: int | None
    version: str


class Strided(NamedTuple):
    """Where an array lies in a file. Both fields count bytes."""

    start: int
    strides: tuple[int, ...]

    @classmethod
    def row_major(cls, start: int, shape: tuple[int, ...], itemsize: int) -> "Strided":
        strides = []
        for extent in reversed(shape):
            strides.append(itemsize)
            itemsize *= extent
        return cls(start, tuple(reversed(strides)))

    def moved(self, index: tuple[int, ...]) -> "Strided":
        """Returns the place of the part of the array whose first element has this index."""
        skipped = sum(at * stride for at, stride in zip(index, self.strides, strict=True))
        return Strided(self.start + skipped, self.strides)

    def span(self, shape: tuple[int, ...], itemsize: int) -> int:
        """Returns the bytes from the start of a non-empty array to the end of its last element."""
        return self.moved(tuple(extent - 1 for extent in shape)).start - self.start + itemsize


def short_spans(place: Strided, out: NDArray[Any]) -> Iterator[tuple[Strided, NDArray[Any]]]:
    """Cuts an array into parts that each lie within a few megabytes of the file.

    A few columns of a large matrix span most of it, and a read holds its whole span in memory.
    """
    if place.span(out.shape, out.itemsize) <= _SPAN_BYTES:
        yield place, out
        return
    dim = max(range(out.ndim), key=lambda dim: place.strides[dim] * (out.shape[dim] > 1))
    half = out.shape[dim] // 2
    first, second = np.split(out, [half], dim)
    yield from short_spans(place, first)
    yield from short_spans(Strided(place.start + half * place.strides[dim], place.strides), second)


class StoredFile(Protocol):
    """Several threads may read it at once. It closes when it is no longer referred to."""

    size: int

    def read(self, start: int, size: int) -> bytes:
        """Returns fewer bytes than `size` only at the end of the file."""

    def read_array(self, place: Strided, out: NDArray[Any]) -> None:
        """Fills `out`, which is not empty, with the array of its shape at that place."""


class DiskFile:
    def __init__(self, file: BinaryIO, label: str) -> None:
        weakref.finalize(self, file.close)
        self._fd = file.fileno()
        self._label = label
        self.size = os.fstat(self._fd).st_size

    def read(self, start: int, size: int) -> bytes:
        try:
            return os.pread(self._fd, max(0, min(size, self.size - start)), start)
        except OSError as error:
            raise TensorwayError(f"cannot read {self._label}: {error.strerror}") from None

    def read_array(self, place: Strided, out: NDArray[Any]) -> None:
        out[...] = np.ndarray(out.shape, out.dtype, self._memory, *place)
        # The pages stay in the kernel's cache, but no longer count as this process's memory.
        first = place.start - place.start % mmap.PAGESIZE
        end = place.start + place.span(out.shape, out.itemsize)
        self._memory.madvise(mmap.MADV_DONTNEED, first, end - first)

    @cached_property
    def _memory(self) -> mmap.mmap:
        return mmap.mmap(self._fd, 0, access=mmap.ACCESS_READ)
