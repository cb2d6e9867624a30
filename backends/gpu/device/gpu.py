"""A worker's GPU: its kernels and registers, and its pools of streams, events and table memory.

The engine and the background threads share one `CudaDevice`.
"""

import threading
import weakref
from collections import defaultdict, deque
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tensorway.backends.gpu.device.kernels import (
    CudaKernel,
    DeviceStream,
    architecture_of,
    cubin_for,
)
from tensorway.core.cluster.registers import RegisterSet, Slot
from tensorway.core.errors import InputError
from tensorway.memory.cuda_driver import (
    CudaError,
    call,
    driver,
    event_completed,
    ordinal_of,
    poll,
    primary_context,
)

_SMALLEST_BLOCK = 4096
_MOST_SPARE_BYTES = 8 << 20
_FINISH_SECONDS = 60.0


class CudaStream(NamedTuple):
    handle: Any
    address: int  # the handle as an integer, which NCCL takes


class GpuRegister(NamedTuple):
    """Device memory, with a pinned mirror of the same size for TCP."""

    address: int
    pinned_address: int
    size: int


class DeviceBlock:
    """Device memory for tables, pages or scales. It returns to its pool when it is collected."""

    def __init__(self, address: int) -> None:
        self.address = address


class CudaDevice:
    """Allocates the registers and loads the kernels as soon as it is made.

    Both can wait for the kernels that are running, so they must be done before an NCCL kernel runs.
    """

    def __init__(self, uuid: str, registers: RegisterSet) -> None:
        self.uuid = uuid
        self._context = primary_context(uuid)
        self.bind()
        self._streams: deque[CudaStream] = deque()
        self._events: dict[bool, deque[Any]] = {False: deque(), True: deque()}
        self._blocks: defaultdict[int, deque[int]] = defaultdict(deque)
        self._block_lock = threading.Lock()
        self._registers = [_allocate_register(uuid, size) for size in registers.sizes]
        module = call("cuModuleLoadData", cubin_for(architecture_of(ordinal_of(uuid))))
        self.copy = CudaKernel(module, "tw_copy_kernel")
        self.checksum = CudaKernel(module, "tw_checksum_kernel")
        self.measure = CudaKernel(module, "tw_measure_kernel")
        self.copy_scales = CudaKernel(module, "tw_copy_kernel")  # `copy` is the engine's alone
        stream = self.take_stream()
        for kernel in (self.copy, self.checksum, self.measure):  # each loads at its first launch
            kernel.launch(stream.handle, DeviceStream(0, 0), 0, 0)
        self.finish(stream)
        self.return_stream(stream)

    def bind(self) -> None:
        """Makes this GPU's context current. Every thread calls it before it uses the GPU."""
        call("cuCtxSetCurrent", self._context)

    def locate(self, slot: Slot) -> tuple[int, int]:
        """Returns a slot's address on the device, and the address of its pinned mirror."""
        known = 0 <= slot.register < len(self._registers)
        if not (known and 0 <= slot.offset <= self._registers[slot.register].size - slot.size):
            raise InputError(f"{slot} lies outside the registers")
        register = self._registers[slot.register]
        return register.address + slot.offset, register.pinned_address + slot.offset

    def take_stream(self) -> CudaStream:
        try:
            return self._streams.pop()
        except IndexError:
            handle = call("cuStreamCreate", driver().CUstream_flags.CU_STREAM_NON_BLOCKING)
            return CudaStream(handle, int(handle))

    def return_stream(self, stream: CudaStream) -> None:
        self._streams.append(stream)

    def record(self, stream: CudaStream, timed: bool = False) -> Any:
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
        """Pools events. Recording one again does not affect a stream that already waits for it."""
        self._events[timed].extend(events)

    def finish(self, stream: CudaStream) -> None:
        """Waits for a stream's work. The engine's thread must never call this."""
        event = self.record(stream)
        if not poll(lambda: event_completed(event), _FINISH_SECONDS):
            raise CudaError(f"the GPU did not finish its work in {_FINISH_SECONDS:g} s")
        self.return_events([event])

    def allocate(self, least: int) -> DeviceBlock:
        size = max(1 << (least - 1).bit_length(), _SMALLEST_BLOCK)
        with self._block_lock:
            spare = self._blocks[size]
            block = DeviceBlock(spare.pop() if spare else int(call("cuMemAlloc", size)))
        weakref.finalize(block, spare.append, block.address)
        return block

    def upload(self, array: NDArray[Any], stream: CudaStream) -> DeviceBlock:
        """Queues the upload of a contiguous array. The array may be changed once this returns."""
        block = self.allocate(array.nbytes)
        if array.nbytes:
            host = array.__array_interface__["data"][0]
            call("cuMemcpyHtoDAsync", block.address, host, array.nbytes, stream.handle)
        return block

    def trim(self, keep: int = _MOST_SPARE_BYTES) -> None:
        """Frees spare blocks.

        Freeing waits for the whole GPU, so call it only when no kernel can be running.
        """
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


def _allocate_register(uuid: str, size: int) -> GpuRegister:
    try:
        address, pinned = int(call("cuMemAlloc", size)), int(call("cuMemHostAlloc", size, 0))
    except CudaError as error:
        raise CudaError(
            f"cannot allocate a register of {size:,} bytes on {uuid} ({error}): "
            "free some memory, or declare smaller registers"
        ) from None
    return GpuRegister(address, pinned, size)
