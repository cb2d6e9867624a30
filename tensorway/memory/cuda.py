"""Allocates GPU memory, and exports it so that a worker can map it.

The client exports the user's arrays with it. Memory from cudaMalloc has an IPC handle. Memory from
CUDA's virtual memory management (VMM), as in torch's expandable segments and vLLM's sleep mode, is
exported as file descriptors. `DeviceBuffer` serves whoever needs GPU memory without torch or CuPy.
"""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.memory_map import Segment
from tensorway.memory.cuda_driver import (
    DEFAULT_STREAM,
    INSTALL_HINT,
    CudaError,
    Event,
    call,
    driver,
    free_when_collected,
    on_device,
    ordinal_of,
    pointer_attribute,
    visible_uuids,
)

IPC_HANDLE_BYTES = 64
_COPY_TIMEOUT = 600.0


class NotExportable(TensorwayError):
    """This memory cannot be shared with another process. The message says why."""


def device_uuid(pointer: int) -> str:
    """Return the UUID of the GPU that holds `pointer`, which must not be an empty array's."""
    ordinal = pointer_attribute("DEVICE_ORDINAL", pointer)
    if ordinal is None or ordinal >= len(visible_uuids()):
        raise InputError(f"address {pointer:#x} is not in a GPU's memory")
    return visible_uuids()[ordinal]


def export(pointer: int) -> tuple[int, Segment]:
    """Return the start of the allocation that contains `pointer`, and a segment of just that.

    The caller must keep the allocation alive until the worker has unmapped it.
    """
    with on_device(device_uuid(pointer)):
        if not pointer_attribute("IS_LEGACY_CUDA_IPC_CAPABLE", pointer):
            return _describe_vmm(pointer)
        try:
            base, size = call("cuMemGetAddressRange", pointer)
            handle = call("cuIpcGetMemHandle", base)
        except CudaError as error:
            raise NotExportable(f"CUDA IPC refused it: {error}") from None
    return int(base), Segment(size, ctypes.string_at(handle.getPtr(), IPC_HANDLE_BYTES))


def _describe_vmm(pointer: int) -> tuple[int, Segment]:
    with _vmm_handle(pointer) as handle:
        properties = call("cuMemGetAllocationPropertiesFromHandle", handle)
    if not int(properties.requestedHandleTypes) & int(descriptor_type()):
        raise NotExportable("its allocator did not make it exportable as a file descriptor")
    if physical_id(pointer) is None:
        raise NotExportable("the driver gives it no id, by which to notice that it was replaced")
    # For VMM memory, this is the range of one allocation, and not all that was reserved.
    base, size = call("cuMemGetAddressRange", pointer)
    return int(base), Segment(size, vmm_sizes=(size,), vmm_address=int(base))


def export_descriptor(pointer: int) -> int:
    """Return a new descriptor for the VMM allocation at `pointer`.

    The memory cannot be freed until that descriptor and all copies of it are closed.
    """
    with on_device(device_uuid(pointer)), _vmm_handle(pointer) as handle:
        try:
            return int(call("cuMemExportToShareableHandle", handle, descriptor_type(), 0))
        except CudaError as error:
            raise NotExportable(f"CUDA refused to export it: {error}") from None


@contextlib.contextmanager
def _vmm_handle(pointer: int) -> Iterator[Any]:
    try:
        handle = call("cuMemRetainAllocationHandle", pointer)
    except CudaError:
        raise NotExportable("it is from a cudaMallocAsync pool, or is managed memory") from None
    try:
        yield handle
    finally:
        call("cuMemRelease", handle)


def descriptor_type() -> Any:
    return driver().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def allow_access(uuid: str, address: int, size: int) -> None:
    """Let the GPU `uuid` read and write a range of VMM memory, which may be on a peer."""
    rule = driver().CUmemAccessDesc()
    rule.location.type = driver().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    rule.location.id = ordinal_of(uuid)
    rule.flags = driver().CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    call("cuMemSetAccess", address, size, [rule], 1)


def allocation_id(pointer: int) -> int | None:
    """Return the id of the allocation at `pointer`, or None. CUDA never reuses an id."""
    return pointer_attribute("BUFFER_ID", pointer)


def physical_id(pointer: int) -> int | None:
    """Like `allocation_id`, for the physical memory that VMM has mapped at `pointer`."""
    return pointer_attribute("MEMORY_BLOCK_ID", pointer)


class DeviceBuffer:
    """GPU memory that can be exported. It is freed when the last array over it is collected."""

    def __init__(self, uuid: str, address: int, size: int) -> None:
        self.uuid, self.address, self.size = uuid, address, size

    @classmethod
    def allocate(cls, uuid: str, size: int) -> "DeviceBuffer":
        """Allocate `size` bytes on the GPU `uuid`, filled with zeros."""
        size = max(size, 1)
        with on_device(uuid):
            try:
                address = call("cuMemAlloc", size)
            except (CudaError, OverflowError) as error:
                raise CudaError(f"cannot allocate {size:,} bytes on {uuid}: {error}") from None
            buffer = cls(uuid, int(address), size)
            free_when_collected(buffer, uuid, "cuMemFree", address)
            call("cuMemsetD8Async", address, 0, size, DEFAULT_STREAM)
        buffer._finish()
        return buffer

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Expose the buffer as bytes, so that `torch.as_tensor(buffer)` works without CuPy."""
        data = (self.address, False)
        return {"version": 3, "shape": (self.size,), "typestr": "|u1", "data": data}

    def write(self, offset: int, data: NDArray[Any]) -> None:
        """Copy a host array's bytes in, in row-major order, and wait until they are there."""
        data = np.ascontiguousarray(data)
        if self._check_range(offset, data.nbytes):
            with on_device(self.uuid):
                call("cuMemcpyHtoD", self.address + offset, data.ctypes.data, data.nbytes)
            # A copy from pageable memory may return before the bytes have reached the GPU.
            self._finish()

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        data = np.empty(size, np.uint8)
        if self._check_range(offset, size):
            with on_device(self.uuid):
                call("cuMemcpyDtoH", data.ctypes.data, self.address + offset, size)
        return data

    def _check_range(self, offset: int, size: int) -> bool:
        """Raise if the range lies outside the buffer, and return whether it has any bytes."""
        if not 0 <= offset <= offset + size <= self.size:
            raise InputError(f"{size:,} bytes at {offset:,} lie outside a buffer of {self.size:,}")
        return size > 0

    def _finish(self) -> None:
        Event(self.uuid, DEFAULT_STREAM).wait(_COPY_TIMEOUT)


def as_cupy(buffer: DeviceBuffer, shape: Sequence[int], dtype: Any, offset: int = 0) -> Any:
    """A row-major CuPy array over `buffer`."""
    try:
        import cupy
    except ImportError:
        raise CudaError(f"a GPU array needs CuPy: {INSTALL_HINT}") from None
    ordinal = ordinal_of(buffer.uuid)
    memory = cupy.cuda.UnownedMemory(buffer.address, buffer.size, buffer, ordinal)
    pointer = cupy.cuda.MemoryPointer(memory, offset)
    try:
        with cupy.cuda.Device(ordinal):
            return cupy.ndarray(tuple(shape), DType.of(dtype).numpy, pointer)
    except (TypeError, ValueError) as error:
        raise InputError(f"CuPy cannot make an array of {DType.of(dtype)}: {error}") from None
