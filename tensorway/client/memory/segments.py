"""Finds the shareable allocation, or segment, that each shard lies in.

`MappedMemory` uses it to decide which shards need staging, and to build the `MemoryMap` that the
worker gets. A segment is a memfd on the host. On a GPU it is an allocation from cudaMalloc, or a
range of VMM allocations.
"""

import bisect
import itertools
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
    memory that the worker has mapped. `vmm_refusal` is the reason, if there is one, why VMM memory
    cannot be mapped.
    """

    def __init__(self, device: Device, vmm_refusal: str | None = None) -> None:
        self._device, self._vmm_refusal = device, vmm_refusal
        self._buffers = [] if device.is_gpu else shared_buffers()
        self._bases = [buffer.address for buffer in self._buffers]
        self._segments = [Segment(len(buffer)) for buffer in self._buffers]
        self._exported: dict[int, int | None] = {}  # GPU allocations' ids, by address
        self._physical: dict[int, int | None] = {}  # the same for VMM allocations
        self._storages: list[object] = []

    def were_replaced(self) -> bool:
        """Return whether any exported GPU allocation has been freed since it was exported.

        This compares allocation ids, because a new allocation often gets the old one's address, and
        always does when vLLM wakes from its sleep.
        """
        return any(
            cuda.allocation_id(base) != number for base, number in self._exported.items()
        ) or any(cuda.physical_id(base) != number for base, number in self._physical.items())

    def has_slept(self) -> bool:
        """Return whether the first VMM allocation has been replaced, as all are by a sleep.

        Unlike `were_replaced`, it takes the same short time however many there are.
        """
        first = itertools.islice(self._physical.items(), 1)
        return any(cuda.physical_id(base) != number for base, number in first)

    def unmappable_reason(self, view: View) -> str | None:
        """Return why the worker cannot map this shard in place, or None if it can.

        A GPU allocation is exported the first time that one of its shards is seen here.
        """
        if not view.size:
            return None
        if view.on_gpu != self._device.is_gpu:
            return f"it is not on {self._device.name}"
        if not view.on_gpu:
            if self._find(view.address) is None:
                return "it is in ordinary host memory: allocate it with client.empty"
            return None
        try:
            if self._segments[self._export(view.address)].vmm_sizes:
                address, stop = _byte_range(view)
                while address < stop:
                    at = self._export(address)
                    address = self._bases[at] + self._segments[at].size
        except cuda.NotExportable as error:
            return str(error)
        return None

    def describe(self, views: Sequence[View]) -> tuple[MemoryMap, list[SharedBuffer]]:
        """Return the memory map of `views`, which must all be mappable, and its host buffers."""
        if self._device.is_gpu:
            for view in views:
                self.unmappable_reason(view)
            self._join_vmm_neighbours()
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

    def _export(self, address: int) -> int:
        """Return the index of the segment that holds a GPU address, and add it if it is new."""
        if (at := self._find(address)) is not None:
            return at
        base, segment = cuda.export(address)
        if not segment.vmm_sizes:
            self._exported[base] = cuda.allocation_id(base)
        elif self._vmm_refusal:
            raise cuda.NotExportable(self._vmm_refusal)
        else:
            self._physical[base] = cuda.physical_id(base)
        at = bisect.bisect(self._bases, base)
        self._bases.insert(at, base)
        self._segments.insert(at, segment)
        return at

    def _join_vmm_neighbours(self) -> None:
        """Make one segment of VMM allocations that lie side by side, since shards may span them."""
        groups: dict[int, list[Segment]] = {}
        vmm_stop = None
        for base, segment in zip(self._bases, self._segments, strict=True):
            if base != vmm_stop or not segment.vmm_sizes:
                group = groups[base] = []
            group.append(segment)
            vmm_stop = base + segment.size if segment.vmm_sizes else None
        self._bases = list(groups)
        self._segments = [
            group[0]._replace(
                size=sum(each.size for each in group),
                vmm_sizes=tuple(size for each in group for size in each.vmm_sizes),
            )
            for group in groups.values()
        ]

    def _find(self, address: int) -> int | None:
        at = bisect.bisect(self._bases, address) - 1
        return at if at >= 0 and address < self._bases[at] + self._segments[at].size else None


def vmm_addresses(memory: MemoryMap) -> list[int]:
    """Return the address of each VMM allocation, in the order in which the agent expects them."""
    return [
        address
        for segment in memory.segments
        if segment.vmm_sizes
        for address in itertools.accumulate(segment.vmm_sizes[:-1], initial=segment.vmm_address)
    ]


def in_this_process(views: Sequence[View]) -> MemoryMap:
    """Return a memory map whose offsets are the views' plain addresses in this process."""
    addresses = np.array([view.address for view in views], np.int64)
    return MemoryMap((_WHOLE_PROCESS,), np.zeros(len(views), np.int32), addresses, _strides(views))


def _byte_range(view: View) -> tuple[int, int]:
    """Return the address of a view's lowest byte, and the one after its highest."""
    reaches = [(n - 1) * stride for n, stride in zip(view.extent, view.strides, strict=True)]
    below = sum(reach for reach in reaches if reach < 0)
    return view.address + below, view.address + sum(reaches) - below + view.dtype.itemsize


def _strides(views: Sequence[View]) -> np.ndarray:
    padded = [view.strides + (0,) * (MAX_DIMS - len(view.strides)) for view in views]
    return np.array(padded, np.int64).reshape(-1, MAX_DIMS)
