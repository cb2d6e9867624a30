"""Moves torch's host tensors into shared memory and back, while they stay the same objects.

`MappedMemory` calls it. It swaps the memory under a whole storage, so that every view of the
storage moves too: tied weights, an optimizer's references, and the padded flat views that FSDP2
keeps. Setting a tensor's `.data` would leave those views on the old memory, and training would no
longer update the attached tensors. A NumPy array cannot be moved in this way, so a storage that
NumPy may point into stays where it is, unless the caller forces the move.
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
_lock = threading.RLock()


class SharedBlock:
    """The part of a shared buffer that belongs to one storage.

    When the storage moves out, the block frees its pages but keeps its address, for the storage to
    move back into.
    """

    def __init__(self, buffer: SharedBuffer, offset: int, size: int) -> None:
        self.address, self.size = buffer.address + offset, size
        # How many views the storage had when it moved in, apart from the attached tensors.
        self.other_views = 0
        # The storage's old memory, which is kept alive if NumPy may still point into it.
        self.former_memory: Any = None
        self._memory = buffer.array()[offset : offset + size]
        # Free the pages when this array is collected. Any storage that uses the block keeps the
        # array alive.
        weakref.finalize(
            self._memory, _free_pages, buffer, self.address, size, os.getpid()
        ).atexit = False

    def move_in(self, storage: Any, used_by_numpy: bool) -> None:
        if self.size > mmap.PAGESIZE:
            populate(self.address, self.size)
        former = _swap(storage, torch.from_numpy(self._memory).untyped_storage())
        if used_by_numpy:
            self.former_memory = former
        elif former.resizable():
            # Give the old pages back to the system. malloc would keep them, and the process would
            # hold the model twice.
            _advise(former.data_ptr(), self.size, mmap.MADV_DONTNEED)

    def move_out(self, storage: Any) -> None:
        _swap(storage, torch.empty(self.size, dtype=torch.uint8, device="cpu").untyped_storage())
        _advise(self.address, self.size, mmap.MADV_REMOVE)


_blocks: weakref.WeakKeyDictionary[Any, SharedBlock] = weakref.WeakKeyDictionary()


class BlockReservation:
    """Stops some tensors' blocks from being emptied while a worker may read them."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        with _lock:
            self.blocks = [block for _, block in _in_shared_blocks(_storages(tensors))]
            _reservations.add(self)

    def release(self) -> None:
        self.blocks = []


_reservations: weakref.WeakSet[BlockReservation] = weakref.WeakSet()


def move_to_shared(tensors: list[Any], force: bool) -> None:
    """Move the tensors' storages into shared memory.

    Pinned storages, and those that torch has already shared, never move. Those that NumPy may point
    into move only with `force`.
    """
    if not _CAN_MOVE:
        if force:
            raise InputError(
                f"versioned=False needs memory that can be shared, and torch {torch.__version__} "
                "cannot move a tensor there: make it with torch.from_numpy(client.empty(...))"
            )
        return
    with _lock:
        storages, checkpoints = _storages(tensors), CheckpointMappings()
        # Ask a tensor, because a storage would make a new one in order to answer.
        pinned = {tensor.untyped_storage() for tensor in tensors if tensor.is_pinned()}
        used_by_numpy = {
            storage: _numpy_may_use(storage, attached, checkpoints)
            for storage, attached in storages.items()
            if not (storage.is_shared() or storage in pinned)
        }
        moving = [storage for storage in used_by_numpy if force or not used_by_numpy[storage]]
        if force and any(used_by_numpy.values()):
            warnings.warn(
                "torch tensors that share their memory with NumPy are moving into shared memory, "
                "and the arrays will not follow: take them again after attach",
                stacklevel=2,
            )
        _allocate_blocks(moving)
        for storage in moving:
            block = _blocks[storage]
            block.move_in(storage, used_by_numpy[storage])
            block.other_views = _other_views(storage, storages[storage])


def move_to_private(tensors: list[Any]) -> None:
    """Move storages back to torch's allocator, so that they can be resized and freed.

    A storage stays if another set uses it, or if it has gained a view since it moved in, because
    that view may belong to NumPy.
    """
    with _lock:
        storages = _storages(tensors)
        reserved = {block for reservation in _reservations for block in reservation.blocks}
        for storage, block in _in_shared_blocks(storages):
            if (
                block not in reserved
                and _other_views(storage, storages[storage]) <= block.other_views
            ):
                block.move_out(storage)


def _storages(tensors: Iterable[Any]) -> Counter[Any]:
    """Count, for each storage, how many of these tensors and their base tensors view it."""
    known = {id(t): t for tensor in tensors for t in (tensor, tensor._base) if t is not None}
    return Counter(t.untyped_storage() for t in known.values())


def _in_shared_blocks(storages: Iterable[Any]) -> list[tuple[Any, SharedBlock]]:
    """Return each storage that is in its shared block now, with the block."""
    found = ((storage, _blocks.get(storage)) for storage in storages)
    return [
        (storage, block)
        for storage, block in found
        if block and block.address == storage.data_ptr()
    ]


def _other_views(storage: Any, attached: int) -> int:
    """Count the storage's users, leaving out the attached tensors and `storage` itself."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - attached - 1


def _allocate_blocks(storages: list[Any]) -> None:
    """Give a block to each storage that lacks one, all in one new buffer.

    The buffer's pages are touched only as each storage moves in, so the model is never held twice.
    """
    without_block = [s for s in storages if s not in _blocks or _blocks[s].size != s.nbytes()]
    if without_block:
        buffer = SharedBuffer.allocate(sum(aligned(s.nbytes()) for s in without_block), sparse=True)
        offset = 0
        for storage in without_block:
            _blocks[storage] = SharedBlock(buffer, offset, storage.nbytes())
            offset += aligned(storage.nbytes())


def _numpy_may_use(storage: Any, attached: int, checkpoints: CheckpointMappings) -> bool:
    """Return whether something outside torch may point into the storage.

    torch marks memory as not resizable when it shares it with NumPy or does not own it. A mapped
    checkpoint has that mark too, but is safe to move if it has no other views.
    """
    if storage.resizable():
        return False
    return _other_views(storage, attached) > 0 or storage.data_ptr() not in checkpoints


def _swap(storage: Any, other: Any) -> Any:
    """Copy `storage`'s bytes into `other` and exchange their memory. Return `other`."""
    ctypes.memmove(other.data_ptr(), storage.data_ptr(), storage.nbytes())
    storage._swap_data_ptr_(other)
    return other


def _free_pages(_buffer: SharedBuffer, address: int, size: int, owner: int) -> None:
    # A forked child shares these pages, and must not free them under its parent.
    if os.getpid() == owner:
        _advise(address, size, mmap.MADV_REMOVE)


def _advise(address: int, size: int, advice: int) -> None:
    """Call madvise on the pages that lie wholly inside the range."""
    start, stop = -(-address & -mmap.PAGESIZE), (address + size) & -mmap.PAGESIZE
    if start < stop:
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), advice)
