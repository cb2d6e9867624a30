"""GPU arrays that need neither CuPy nor torch, which cannot allocate on the doubles."""

import numpy as np

from tensorway.memory.cuda import DeviceBuffer, allow_access, descriptor_type
from tensorway.memory.cuda_driver import call, driver, on_device, ordinal_of, visible_uuids

_OFFSET = 768  # an array starts inside its allocation, as it does with a caching allocator


class VmmBuffer(DeviceBuffer):
    """A range of addresses over many small physical allocations, like an expandable segment.

    Like vLLM's allocator, it can give up its memory and later put new memory at the same addresses.
    """

    def __init__(self, uuid, size, exportable=True):
        self._properties = wanted = driver().CUmemAllocationProp()
        wanted.type = driver().CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        wanted.location.type = driver().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        wanted.location.id = ordinal_of(uuid)
        if exportable:
            wanted.requestedHandleTypes = descriptor_type()
        least = driver().CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        with on_device(uuid):
            step = call("cuMemGetAllocationGranularity", wanted, least)
            size += -size % step
            super().__init__(uuid, int(call("cuMemAddressReserve", size, 0, 0, 0)), size)
        self.starts = range(self.address, self.address + size, step)
        self.wake()

    def sleep(self):
        with on_device(self.uuid):
            for start in self.starts:
                call("cuMemUnmap", start, self.starts.step)

    def wake(self):
        with on_device(self.uuid):
            for start in self.starts:
                handle = call("cuMemCreate", self.starts.step, self._properties, 0)
                call("cuMemMap", start, self.starts.step, 0, handle, 0)
                call("cuMemRelease", handle)
            allow_access(self.uuid, self.address, self.size)


class GpuArray:
    """A dense array with a CUDA stream of its own.

    With `pooled`, its memory has no IPC handle. With `vmm`, it is in a `VmmBuffer`.
    """

    def __init__(self, values, ordinal=0, pooled=False, vmm=False, exportable=True):
        self.shape, self.dtype, self.size = values.shape, values.dtype, values.nbytes
        self.uuid = visible_uuids()[ordinal]
        with on_device(self.uuid):
            self.stream = int(call("cuStreamCreate", 1))
            if pooled:
                address = int(call("cuMemAllocAsync", _OFFSET + self.size, 0))
                self.buffer = DeviceBuffer(self.uuid, address, _OFFSET + self.size)
            elif vmm:
                self.buffer = VmmBuffer(self.uuid, _OFFSET + self.size, exportable)
            else:
                self.buffer = DeviceBuffer.allocate(self.uuid, _OFFSET + self.size)
        self.address = self.buffer.address + _OFFSET
        self.set(values)

    @property
    def __cuda_array_interface__(self):
        described = {"shape": self.shape, "typestr": self.dtype.str, "version": 3}
        return described | {"data": (self.address, False), "stream": self.stream}

    def set(self, values):
        self.buffer.write(_OFFSET, np.asarray(values, self.dtype))

    def get(self):
        return self.buffer.read(_OFFSET, self.size).view(self.dtype).reshape(self.shape)

    def queue_fill(self, byte):
        with on_device(self.uuid):
            call("cuMemsetD8Async", self.address, byte, self.size, self.stream)
