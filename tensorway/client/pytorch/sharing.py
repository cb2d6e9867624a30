"""Moves torch's host tensors into shared memory and back, in place.

Whole storages change their memory, so every view follows: ties, optimizers, and the padded flat
views that FSDP2 keeps. Setting `.data` instead would leave those behind, and training would stop.
"""

import ctypes
import mmap
import os
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from tensorway.client.pytorch.mapped_files import CheckpointMappings
from tensorway.core.errors import InputError
from tensorway.memory.arena import aligned
from tensorway.memory.memfd import SharedBuffer, populate

_CAN_MOVE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # from torch 2.12
_libc = ctypes.CDLL(None)
_moving = threading.RLock()


class Home:
    """A storage's place in a shared buffer. It is kept while the storage is away, but emptied."""

    def __init__(self, buffer: SharedBuffer, offset: int, size: int) -> None:
        self.address, self.size = buffer.address + offset, size
        self.leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self.other_views = 0  # of the storage when it moved in, besides the attached ones
        self.lent: Any = None  # the former memory, if NumPy may still point into it
        self._memory = buffer.array()[offset : offset + size]
        # On the array, which whatever storage has this memory keeps alive.
        weakref.finalize(
            self._memory, _empty, buffer, self.address, size, os.getpid()
        ).atexit = False

    def move_in(self, storage: Any, lent: bool) -> None:
        within_page = self.address % mmap.PAGESIZE
        populate(self.address - within_page, self.size + within_page)
        former = _swap(storage, torch.from_numpy(self._memory).untyped_storage())
        if lent:
            self.lent = former
        elif former.resizable():
            # malloc would keep these pages, and the process would hold the model twice.
            _advise(former.data_ptr(), self.size, mmap.MADV_DONTNEED)

    def move_out(self, storage: Any) -> None:
        _swap(storage, torch.empty(self.size, dtype=torch.uint8, device="cpu").untyped_storage())
        _advise(self.address, self.size, mmap.MADV_REMOVE)


_homes: weakref.WeakKeyDictionary[Any, Home] = weakref.WeakKeyDictionary()


class Lease:
    """Keeps the homes of some tensors filled, for as long as a worker may read them."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        with _moving:
            self._homes = [home for _, home in _at_home(_storages(tensors))]
            for home in self._homes:
                home.leases.add(self)

    def end(self) -> None:
        with _moving:
            for home in self._homes:
                home.leases.discard(self)
            self._homes = []


def move_to_shared(tensors: list[Any], must: bool) -> None:
    """Move those storages that nothing outside torch can be pointing into; or all, if it `must`."""
    if not _CAN_MOVE:
        if must:
            raise InputError(
                f"versioned=False needs memory that can be shared, and torch {torch.__version__} "
                "cannot move a tensor there: make it with torch.from_numpy(client.empty(...))"
            )
        return
    with _moving:
        storages, checkpoints = _storages(tensors), CheckpointMappings()
        lent = {
            storage: _may_be_lent(storage, attached, checkpoints)
            for storage, attached in storages.items()
            if not (storage.is_shared() or storage.is_pinned())
        }
        moving = [storage for storage in lent if must or not lent[storage]]
        if must and any(lent.values()):
            warnings.warn(
                "torch tensors that share their memory with NumPy are moving into shared memory, "
                "and the arrays will not follow: take them again after attach",
                stacklevel=2,
            )
        _find_homes(moving)
        for storage in moving:
            _homes[storage].move_in(storage, lent[storage])
            _homes[storage].other_views = _other_views(storage, storages[storage])


def move_to_private(tensors: list[Any]) -> None:
    """Give moved storages back to torch's allocator, so that they can be resized and freed.

    One stays if another set uses it, or if it has gained a view, which may be NumPy's.
    """
    with _moving:
        storages = _storages(tensors)
        for storage, home in _at_home(storages):
            if not home.leases and _other_views(storage, storages[storage]) <= home.other_views:
                home.move_out(storage)


def _storages(tensors: Iterable[Any]) -> Counter[Any]:
    """Each storage, and how many of these tensors and their bases view it."""
    known = {id(t): t for tensor in tensors for t in (tensor, tensor._base) if t is not None}
    return Counter(t.untyped_storage() for t in known.values())


def _at_home(storages: Iterable[Any]) -> list[tuple[Any, Home]]:
    found = ((storage, _homes.get(storage)) for storage in storages)
    return [
        (storage, home) for storage, home in found if home and home.address == storage.data_ptr()
    ]


def _other_views(storage: Any, attached: int) -> int:
    return int(torch._C._storage_Use_Count(storage._cdata)) - attached - 1  # 1: `storage` itself


def _find_homes(storages: list[Any]) -> None:
    """All in one buffer, whose pages are touched only as each storage arrives."""
    homeless = [s for s in storages if s not in _homes or _homes[s].size != s.nbytes()]
    if homeless:
        buffer = SharedBuffer.allocate(sum(aligned(s.nbytes()) for s in homeless), sparse=True)
        offset = 0
        for storage in homeless:
            _homes[storage] = Home(buffer, offset, storage.nbytes())
            offset += aligned(storage.nbytes())


def _may_be_lent(storage: Any, attached: int, checkpoints: CheckpointMappings) -> bool:
    """torch marks memory that it has lent to NumPy, or borrowed, as not resizable."""
    if storage.resizable():
        return False
    return _other_views(storage, attached) > 0 or storage.data_ptr() not in checkpoints


def _swap(storage: Any, other: Any) -> Any:
    """Give `storage` the other's memory, with its own bytes. Returns its former memory."""
    ctypes.memmove(other.data_ptr(), storage.data_ptr(), storage.nbytes())
    storage._swap_data_ptr_(other)
    return other


def _empty(_buffer: SharedBuffer, address: int, size: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child would empty its parent's tensors
        _advise(address, size, mmap.MADV_REMOVE)


def _advise(address: int, size: int, advice: int) -> None:
    """On the whole pages of a span."""
    start, stop = -(-address & -mmap.PAGESIZE), (address + size) & -mmap.PAGESIZE
    if start < stop:
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), advice)
