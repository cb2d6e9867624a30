"""Computes the checksums that `core.tensors.region` defines, on the GPU.

The backend calls it on a background thread, because it waits for the GPU.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from math import prod

import numpy as np
from numpy.typing import NDArray

from tensorway.backends.gpu.device.gpu import CudaDevice
from tensorway.backends.gpu.device.kernels import DeviceStream
from tensorway.backends.kernel.build import MappedRank
from tensorway.backends.kernel.checksum import index_steps, locate_region
from tensorway.backends.kernel.table import ROW
from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.tensors.dtypes import can_copy
from tensorway.core.tensors.region import Region
from tensorway.memory.cuda_driver import call

_SLICE = 256 << 20  # the bytes of one launch, so that runs can use the GPU in between


RankGuard = Callable[[], AbstractContextManager[MappedRank]]


def checksum_regions(gpu: CudaDevice, regions: Sequence[Region], using: RankGuard) -> list[int]:
    """`using()` is a context that gives the rank, and keeps its memory mapped until it exits."""
    with using() as rank:
        rows = np.zeros(len(regions), ROW)
    rows["dims"]["extent"] = 1
    for number, region in enumerate(regions):
        _describe(rows[number : number + 1], rank, region)
    filled = rows["size"] > 0
    sums = np.zeros(len(regions), np.uint64)
    if filled.any():
        sums[filled] = _sum_rows(gpu, rows[filled], rank, using)
    return [int(each) for each in sums]


def _describe(rows: NDArray[np.void], rank: MappedRank, region: Region) -> None:
    """Fills in a table of one row for a region.

    The row's source side is the region in memory. Its destination side holds no addresses, but each
    element's index in the global tensor.
    """
    holding, address, strides = locate_region(rank, region)
    if not can_copy(holding.dtype, region.dtype):
        raise InputError(f"tensor {region.tensor!r} cannot be cast to {region.dtype}")
    if region.box.size == 0:
        return
    steps = index_steps(holding, region.dims)
    first = sum(at * step for at, step in zip(region.box.offset, steps, strict=True))
    tensor = np.array([rank.layout.catalog.index[region.tensor]])
    if (made := rank.quantizing_rows(tensor, region.shard, region.box)) is not None:
        made["destination"], made["dims"]["destination"][:, :2] = first, steps[::-1]
        rows[:] = made
        return
    row = rows[0]
    dims = [
        d for d in zip(region.box.extent, strides, map(_signed, steps), strict=True) if d[0] > 1
    ]
    dims.sort(key=lambda dim: abs(dim[1]))
    row["dims"][: len(dims)] = dims
    row["ndim"] = max(len(dims), 1)
    row["size"] = prod(region.box.extent) * region.dtype.itemsize
    row["source"], row["destination"] = address, _signed(first)
    row["source_type"], row["source_itemsize"] = holding.dtype, holding.dtype.itemsize
    row["wire_type"], row["wire_itemsize"] = region.dtype, region.dtype.itemsize


def _signed(index: int) -> int:
    return (index + (1 << 63)) % (1 << 64) - (1 << 63)


def _sum_rows(
    gpu: CudaDevice, rows: NDArray[np.void], rank: MappedRank, using: RankGuard
) -> NDArray[np.uint64]:
    # Put the widest dtypes first, so that no boundary between tiles falls inside an element.
    order = np.argsort(-rows["wire_itemsize"].astype(np.int8), kind="stable")
    rows, sums = rows[order], np.zeros(len(rows), np.uint64)
    rows["start"] = np.cumsum(rows["size"]) - rows["size"]
    total, stream = int(rows["size"].sum()), gpu.take_stream()
    table, result = gpu.upload(rows, stream), gpu.upload(sums, stream)
    gpu.finish(stream)
    for start in range(0, total, _SLICE):
        stop = min(start + _SLICE, total)
        on_device = DeviceStream(table.address, len(rows))
        with using() as mapped:
            if mapped is not rank:
                raise TensorwayError("the memory was replaced while it was being verified")
            gpu.checksum.launch(stream.handle, on_device, start, stop, result.address)
            gpu.finish(stream)
    call("cuMemcpyDtoHAsync", sums.ctypes.data, result.address, sums.nbytes, stream.handle)
    gpu.finish(stream)
    gpu.return_stream(stream)
    return sums[np.argsort(order)]
