"""Maps clients' GPU memory into the worker through CUDA IPC, for the backend's `map`."""

import ctypes
from dataclasses import dataclass

from tensorway.backends.kernel.build import MappedRank
from tensorway.core.errors import InputError
from tensorway.core.tensors.layout import RankLayout
from tensorway.core.tensors.memory_map import MemoryMap, Segment
from tensorway.memory.cuda import IPC_HANDLE_BYTES
from tensorway.memory.cuda_driver import CudaError, call, driver


@dataclass
class _OpenedHandle:
    address: int
    size: int
    users: int = 0


class IpcMappings:
    """Several ranks may share an allocation.

    It is opened for the first, and closed with the last.
    """

    def __init__(self) -> None:
        self._opened: dict[bytes, _OpenedHandle] = {}

    def map(self, layout: RankLayout, memory: MemoryMap) -> MappedRank:
        memory.check(layout)
        bases: list[int] = []
        try:
            for segment in memory.segments:
                bases.append(self._open(segment))
        except BaseException:
            self._close(memory.segments[: len(bases)])
            raise
        return MappedRank(layout, memory, bases)

    def unmap(self, rank: MappedRank) -> None:
        self._close(rank.memory.segments)

    def _open(self, segment: Segment) -> int:
        if len(segment.cuda_handle) != IPC_HANDLE_BYTES:
            raise InputError("a rank on a GPU needs GPU memory, but this memory is on the host")
        if segment.cuda_handle not in self._opened:
            self._opened[segment.cuda_handle] = _open_handle(segment.cuda_handle)
        opened = self._opened[segment.cuda_handle]
        opened.users += 1
        if segment.size > opened.size:
            self._close((segment,))
            raise InputError(f"a segment claims {segment.size:,} bytes but has {opened.size:,}")
        return opened.address

    def _close(self, segments: tuple[Segment, ...]) -> None:
        for segment in segments:
            opened = self._opened[segment.cuda_handle]
            opened.users -= 1
            if not opened.users:
                del self._opened[segment.cuda_handle]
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
        raise InputError(
            f"the worker cannot map the client's GPU memory ({error}): it must still be allocated, "
            "and containers must share the PID and IPC namespaces"
        ) from None
    base, size = call("cuMemGetAddressRange", address)
    return _OpenedHandle(address, int(base) + size - address)
