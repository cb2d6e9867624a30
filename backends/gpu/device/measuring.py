"""Finds the scales of a quantised view on the GPU.

The backend calls it on a background thread, because it waits for the GPU.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from tensorway.backends.gpu.device.checksums import RankGuard
from tensorway.backends.gpu.device.gpu import CudaDevice, CudaStream
from tensorway.backends.gpu.device.kernels import DeviceStream
from tensorway.backends.kernel.quantized import QuantizedRank
from tensorway.memory.cuda_driver import call

_SLICE = 128 << 20  # the elements of one launch, so that runs can use the GPU in between


def allocate(gpu: CudaDevice, size: int) -> tuple[int, object]:
    block = gpu.allocate(size)
    return block.address, block


def measure(gpu: CudaDevice, view: QuantizedRank, using: RankGuard) -> bytes:
    """Fills the view's scales, and returns its partial scales."""
    table, (address, size) = view.measured, view.scales_span
    if not table.size:
        return b""
    with _stream(gpu) as stream:
        # The kernel only ever raises a scale.
        call("cuMemsetD8Async", address, 0, size, stream.handle)
        rows = gpu.upload(table.rows, stream)
        for start in range(0, table.size, _SLICE):
            with using():
                stop = min(start + _SLICE, table.size)
                on_device = DeviceStream(rows.address, len(table.rows))
                gpu.measure.launch(stream.handle, on_device, start, stop)
                gpu.finish(stream)
    table = view.partial_scales
    scales = np.empty(table.size, np.uint8)
    if table.size:
        with _stream(gpu) as stream:
            rows, packed = gpu.upload(table.rows, stream), gpu.allocate(table.size)
            on_device = DeviceStream(rows.address, len(table.rows))
            gpu.copy_scales.launch(stream.handle, on_device, 0, table.size, 0, packed.address)
            call("cuMemcpyDtoHAsync", scales.ctypes.data, packed.address, table.size, stream.handle)
    return scales.tobytes()


def replace_partial_scales(gpu: CudaDevice, view: QuantizedRank, scales: bytes) -> None:
    table = view.partial_scales
    with _stream(gpu) as stream:
        rows = gpu.upload(table.rows, stream)
        packed = gpu.upload(np.frombuffer(scales, np.uint8), stream)
        on_device = DeviceStream(rows.address, len(table.rows))
        gpu.copy_scales.launch(stream.handle, on_device, 0, table.size, packed.address, 0)


@contextlib.contextmanager
def _stream(gpu: CudaDevice) -> Iterator[CudaStream]:
    """Waits for the stream's work at the end of the block."""
    stream = gpu.take_stream()
    yield stream
    gpu.finish(stream)
    gpu.return_stream(stream)
