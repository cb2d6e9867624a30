"""GPU arrays that need neither CuPy nor torch, which cannot allocate on the doubles."""

import numpy as np

from tensorway.memory.cuda import DeviceBuffer
from tensorway.memory.cuda_driver import call, on_device, visible_uuids

_OFFSET = 768  # an array starts inside its allocation, as it does with a caching allocator


class GpuArray:
    """A dense array with a CUDA stream of its own. With `pooled`, its memory has no IPC handle."""

    def __init__(self, values, ordinal=0, pooled=False):
        self.shape, self.dtype, self.size = values.shape, values.dtype, values.nbytes
        self.uuid = visible_uuids()[ordinal]
        with on_device(self.uuid):
            self.stream = int(call("cuStreamCreate", 1))
            if pooled:
                address = int(call("cuMemAllocAsync", _OFFSET + self.size, 0))
                self.buffer = DeviceBuffer(self.uuid, address, _OFFSET + self.size)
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
