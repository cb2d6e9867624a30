"""Maps clients' GPU memory into the worker, for the backend's `map`.

The memory may be on this GPU or on a peer, and the calls are the same for both. Memory from
cudaMalloc is opened by its IPC handle. VMM allocations are imported from descriptors, and mapped
side by side as they are in the client, so that a shard can span several.
"""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorway.backends.kernel.build import MappedRank
from tensorway.core.errors import InputError
from tensorway.core.tensors.layout import RankLayout
from tensorway.core.tensors.memory_map import MemoryMap, Segment
from tensorway.memory.cuda import IPC_HANDLE_BYTES, allow_access, descriptor_type
from tensorway.memory.cuda_driver import CudaError, call, driver


@dataclass
class _OpenedHandle:
    address: int
    size: int
    users: int = 0


class GpuMappings:
    def __init__(self, uuid: str) -> None:
        self._uuid = uuid
        # Several ranks may share an IPC handle. It is opened for the first, and closed with the
        # last.
        self._opened: dict[bytes, _OpenedHandle] = {}
        self._undo: dict[MappedRank, contextlib.ExitStack] = {}

    def map(self, layout: RankLayout, memory: MemoryMap, fds: Sequence[int]) -> MappedRank:
        memory.check(layout)
        if len(fds) != sum(len(segment.vmm_sizes) for segment in memory.segments):
            raise InputError("a rank on a GPU needs one descriptor for each VMM allocation")
        unused = iter(fds)
        with contextlib.ExitStack() as undo:
            bases = [
                self._import(each, unused, undo) if each.vmm_sizes else self._open(each, undo)
                for each in memory.segments
            ]
            rank = MappedRank(layout, memory, bases)
            self._undo[rank] = undo.pop_all()
        return rank

    def unmap(self, rank: MappedRank) -> None:
        self._undo.pop(rank).close()

    def _import(self, segment: Segment, fds: Iterator[int], undo: contextlib.ExitStack) -> int:
        try:
            base = address = int(call("cuMemAddressReserve", segment.size, 0, 0, 0))
            undo.callback(call, "cuMemAddressFree", base, segment.size)
            for size in segment.vmm_sizes:
                handle = call("cuMemImportFromShareableHandle", next(fds), descriptor_type())
                try:
                    call("cuMemMap", address, size, 0, handle, 0)
                finally:
                    call("cuMemRelease", handle)  # the mapping keeps the memory alive
                undo.callback(call, "cuMemUnmap", address, size)
                address += size
            allow_access(self._uuid, base, segment.size)
        except CudaError as error:
            raise InputError(f"the worker cannot map the client's GPU memory ({error})") from None
        return base

    def _open(self, segment: Segment, undo: contextlib.ExitStack) -> int:
        if len(segment.cuda_handle) != IPC_HANDLE_BYTES:
            raise InputError("a rank on a GPU needs GPU memory, but this memory is on the host")
        if segment.cuda_handle not in self._opened:
            self._opened[segment.cuda_handle] = _open_handle(segment.cuda_handle)
        opened = self._opened[segment.cuda_handle]
        opened.users += 1
        undo.callback(self._close, segment.cuda_handle)
        if segment.size > opened.size:
            raise InputError(f"a segment claims {segment.size:,} bytes but has {opened.size:,}")
        return opened.address

    def _close(self, handle: bytes) -> None:
        opened = self._opened[handle]
        opened.users -= 1
        if not opened.users:
            del self._opened[handle]
            call("cuIpcCloseMemHandle", opened.address)


def _open_handle(raw: bytes) -> _OpenedHandle:
    handle = driver().CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), raw, IPC_HANDLE_BYTES)
    flags = driver().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    try:
        address = int(call("cuIpcOpenMemHandle", handle, flags))
    except CudaError as error:
        if "ALREADY_MAPPED" in str(error):
            raise InputError(
                "the client's GPU memory lies where the tensors of another attached set were "
                "freed: call suspend() or close() on a set before its tensors are freed"
            ) from None
        if "PEER" in str(error):
            raise InputError(f"the worker cannot map the client's GPU memory ({error})") from None
        raise InputError(
            f"the worker cannot map the client's GPU memory ({error}): it must still be allocated, "
            "and containers must share the PID and IPC namespaces"
        ) from None
    base, size = call("cuMemGetAddressRange", address)
    return _OpenedHandle(address, int(base) + size - address)
