"""A worker's GPU: its kernels and registers, and pools of streams, events and table memory."""

import threading
import weakref
from collections import defaultdict, deque
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tensorway.backends.gpu.device.kernels import DeviceStream, Kernel, architecture_of, cubin_for
from tensorway.core.cluster.registers import RegisterSet, Slot
from tensorway.core.errors import InputError
from tensorway.memory.cuda_driver import (
    CudaError,
    call,
    driver,
    has_happened,
    ordinal_of,
    poll,
    primary_context,
)

_SMALLEST_BLOCK = 4096
_MOST_SPARE_BYTES = 8 << 20
_PATIENCE = 60.0


class Stream(NamedTuple):
    handle: Any
    address: int  # the same, for NCCL


class Register(NamedTuple):
    """Device memory, with a pinned mirror of the same size for TCP."""

    address: int
    pinned_address: int
    size: int


class Block:
    """Device memory for a table or a run's pages. It goes back to its pool when collected."""

    def __init__(self, address: int) -> None:
        self.address = address


class Gpu:
    """Everything that can wait for a running kernel is done here, before any NCCL kernel runs."""

    def __init__(self, uuid: str, registers: RegisterSet) -> None:
        self.uuid = uuid
        self._context = primary_context(uuid)
        self.bind()
        self._streams: deque[Stream] = deque()
        self._events: dict[bool, deque[Any]] = {False: deque(), True: deque()}
        self._blocks: defaultdict[int, deque[int]] = defaultdict(deque)
        self._block_lock = threading.Lock()
        self._registers = [_allocate_register(uuid, size) for size in registers.sizes]
        module = call("cuModuleLoadData", cubin_for(architecture_of(ordinal_of(uuid))))
        self.copy = Kernel(module, "tw_copy_kernel")
        self.checksum = Kernel(module, "tw_checksum_kernel")
        stream = self.take_stream()
        for kernel in (self.copy, self.checksum):  # a kernel is loaded at its first launch
            kernel.launch(stream.handle, DeviceStream(0, 0), 0, 0)
        self.finish(stream)
        self.return_stream(stream)

    def bind(self) -> None:
        """Every thread calls this before it uses the GPU."""
        call("cuCtxSetCurrent", self._context)

    def locate(self, slot: Slot) -> tuple[int, int]:
        """A slot's address on the device, and its mirror's."""
        known = 0 <= slot.register < len(self._registers)
        if not (known and 0 <= slot.offset <= self._registers[slot.register].size - slot.size):
            raise InputError(f"{slot} lies outside the registers")
        register = self._registers[slot.register]
        return register.address + slot.offset, register.pinned_address + slot.offset

    def take_stream(self) -> Stream:
        try:
            return self._streams.pop()
        except IndexError:
            handle = call("cuStreamCreate", driver().CUstream_flags.CU_STREAM_NON_BLOCKING)
            return Stream(handle, int(handle))

    def return_stream(self, stream: Stream) -> None:
        self._streams.append(stream)

    def record(self, stream: Stream, timed: bool = False) -> Any:
        try:
            event = self._events[timed].pop()
        except IndexError:
            flags = driver().CUevent_flags
            event = call(
                "cuEventCreate", flags.CU_EVENT_DEFAULT if timed else flags.CU_EVENT_DISABLE_TIMING
            )
        call("cuEventRecord", event, stream.handle)
        return event

    def return_events(self, events: list[Any], timed: bool = False) -> None:
        """A stream that was told to wait for one is not affected by its next use."""
        self._events[timed].extend(events)

    def finish(self, stream: Stream) -> None:
        """Wait for a stream. The thread that posts NCCL's operations never does."""
        event = self.record(stream)
        if not poll(lambda: has_happened(event), _PATIENCE):
            raise CudaError(f"the GPU did not finish its work in {_PATIENCE:g} s")
        self.return_events([event])

    def upload(self, array: NDArray[Any], stream: Stream) -> Block:
        """Queue a copy of a contiguous array, which the driver reads before it returns."""
        size = max(1 << (array.nbytes - 1).bit_length(), _SMALLEST_BLOCK)
        with self._block_lock:
            spare = self._blocks[size]
            block = Block(spare.pop() if spare else int(call("cuMemAlloc", size)))
        weakref.finalize(block, spare.append, block.address)
        if array.nbytes:
            host = array.__array_interface__["data"][0]
            call("cuMemcpyHtoDAsync", block.address, host, array.nbytes, stream.handle)
        return block

    def trim(self, keep: int = _MOST_SPARE_BYTES) -> None:
        """Free spare blocks. Freeing waits for the whole GPU, so it is for when no run is on."""
        with self._block_lock:
            for size, spare in sorted(self._blocks.items()):
                while len(spare) * size > keep:
                    call("cuMemFree", spare.pop())
                keep -= len(spare) * size

    def close(self) -> None:
        self.trim(0)
        while self._registers:
            register = self._registers.pop()
            call("cuMemFree", register.address)
            call("cuMemFreeHost", register.pinned_address)


def _allocate_register(uuid: str, size: int) -> Register:
    try:
        address, pinned = int(call("cuMemAlloc", size)), int(call("cuMemHostAlloc", size, 0))
    except CudaError as error:
        raise CudaError(
            f"cannot allocate a register of {size:,} bytes on {uuid} ({error}): "
            "free some memory, or declare smaller registers"
        ) from None
    return Register(address, pinned, size)
