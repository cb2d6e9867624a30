"""Finds the shareable allocation, or segment, that each shard lies in.

`MappedMemory` uses it to decide which shards need staging, and to build the `MemoryMap` that the
worker gets. A segment is a memfd on the host, and an allocation exported by CUDA IPC on a GPU.
"""

import bisect
from collections.abc import Sequence

import numpy as np

from tensorway.client.view import View, is_torch
from tensorway.core.cluster.topology import Device
from tensorway.core.limits import MAX_DIMS
from tensorway.core.tensors.memory_map import MemoryMap, Segment
from tensorway.memory import cuda
from tensorway.memory.memfd import SharedBuffer, shared_buffers

# A segment that starts at address 0 and covers any process's whole address space.
_WHOLE_PROCESS = Segment(1 << 62)


class Segments:
    """The segments of one device that this process has, sorted by address.

    It keeps references to what it finds, so that descriptors stay open and torch does not reuse GPU
    memory that the worker has mapped.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers = [] if device.is_gpu else shared_buffers()
        self._bases = [buffer.address for buffer in self._buffers]
        self._segments = [Segment(len(buffer)) for buffer in self._buffers]
        self._exported: dict[int, int | None] = {}  # GPU allocations' ids, by address
        self._storages: list[object] = []

    def were_replaced(self) -> bool:
        """Return whether any exported GPU allocation has been freed since it was exported.

        This compares allocation ids, because a new allocation often gets the old one's address.
        """
        return any(cuda.allocation_id(base) != number for base, number in self._exported.items())

    def unmappable_reason(self, view: View) -> str | None:
        """Return why the worker cannot map this shard in place, or None if it can.

        A GPU allocation is exported the first time that one of its shards is seen here.
        """
        if not view.size:
            return None
        if view.on_gpu != self._device.is_gpu:
            return f"it is not on {self._device.name}"
        if self._find(view.address) is not None:
            return None
        if not view.on_gpu:
            return "it is in ordinary host memory: allocate it with client.empty"
        try:
            base, segment = cuda.export(view.address)
        except cuda.NotExportable as error:
            return str(error)
        self._exported[base] = cuda.allocation_id(base)
        at = bisect.bisect(self._bases, base)
        self._bases.insert(at, base)
        self._segments.insert(at, segment)
        return None

    def describe(self, views: Sequence[View]) -> tuple[MemoryMap, list[SharedBuffer]]:
        """Return the memory map of `views`, which must all be mappable, and its host buffers."""
        if self._device.is_gpu:
            for view in views:
                self.unmappable_reason(view)
            # Keep the storages. If the user set a tensor's `.data`, torch would otherwise give the
            # mapped bytes to another tensor.
            self._storages += [view.data.untyped_storage() for view in views if is_torch(view.data)]
        found = [self._find(view.address) if view.size else None for view in views]
        used = {at: n for n, at in enumerate(dict.fromkeys(at for at in found if at is not None))}
        offsets = [
            0 if at is None else v.address - self._bases[at]
            for at, v in zip(found, views, strict=True)
        ]
        memory = MemoryMap(
            tuple(self._segments[at] for at in used),
            np.array([0 if at is None else used[at] for at in found], np.int32),
            np.array(offsets, np.int64),
            _strides(views),
        )
        return memory, [self._buffers[at] for at in used] if self._buffers else []

    def _find(self, address: int) -> int | None:
        at = bisect.bisect(self._bases, address) - 1
        return at if at >= 0 and address < self._bases[at] + self._segments[at].size else None


def in_this_process(views: Sequence[View]) -> MemoryMap:
    """Return a memory map whose offsets are the views' plain addresses in this process."""
    addresses = np.array([view.address for view in views], np.int64)
    return MemoryMap((_WHOLE_PROCESS,), np.zeros(len(views), np.int32), addresses, _strides(views))


def _strides(views: Sequence[View]) -> np.ndarray:
    padded = [view.strides + (0,) * (MAX_DIMS - len(view.strides)) for view in views]
    return np.array(padded, np.int64).reshape(-1, MAX_DIMS)
