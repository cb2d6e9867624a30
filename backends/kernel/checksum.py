"""Computes the checksums that `core.tensors.region` defines, in host memory.

Verification compares them between a source and a destination. They use neither plans nor tables, so
a mistake in those cannot hide itself. The GPU backend shares the helpers here.
"""

import struct
from collections.abc import Sequence

from tensorway.backends.kernel import _native
from tensorway.backends.kernel.build import MappedRank
from tensorway.core.errors import InputError
from tensorway.core.tensors.dtypes import can_copy
from tensorway.core.tensors.layout import Holding
from tensorway.core.tensors.region import Region

_MODULUS = 1 << 64


def locate_region(rank: MappedRank, region: Region) -> tuple[Holding, int, list[int]]:
    """Returns the holding of the region's tensor, its first element's address, and its strides."""
    index = rank.layout.catalog.index.get(region.tensor)
    if index is None:
        raise InputError(f"the rank does not hold tensor {region.tensor!r}")
    holding = rank.layout.holding(region.tensor)
    known = 0 <= region.shard < len(holding.boxes)
    if not (known and (region.box.size == 0 or holding.boxes[region.shard].contains(region.box))):
        raise InputError(f"shard {region.shard} of tensor {region.tensor!r} lacks {region.box}")
    shard = rank.layout.first_shard[index] + region.shard
    strides = rank.memory.strides[shard, : len(holding.shape)].tolist()
    corners = zip(region.box.offset, holding.boxes[region.shard].offset, strides, strict=True)
    inside = sum((at - origin) * stride for at, origin, stride in corners)
    return holding, int(rank.addresses[shard]) + inside, strides


def checksum(region: Region, holding: Holding, address: int, strides: Sequence[int]) -> int:
    """Returns the checksum of a region that starts at `address`. Strides are in bytes."""
    if not can_copy(holding.dtype, region.dtype):
        raise InputError(f"tensor {region.tensor!r} cannot be cast to {region.dtype}")
    if region.box.size == 0:
        return 0
    steps = index_steps(holding, region.dims)
    first = sum(at * step for at, step in zip(region.box.offset, steps, strict=True))
    dims = [dim for dim in zip(region.box.extent, strides, steps, strict=True) if dim[0] > 1]
    # The order of a sum does not matter, so the dimension with the least stride goes innermost.
    dims.sort(key=lambda dim: abs(dim[1]))
    packed = b"".join(struct.pack("qqQ", *dim) for dim in dims or [(1, 0, 0)])
    held, cast = holding.dtype, region.dtype
    return _native.checksum(
        address, first % _MODULUS, packed, held, held.itemsize, cast, cast.itemsize
    )


def index_steps(holding: Holding, dims: tuple[str, ...]) -> list[int]:
    """Returns the strides of the global row-major index, in the holding's order of dimensions."""
    count = len(holding.shape)
    order = [holding.dims.index(dim) for dim in dims] if dims and holding.dims else range(count)
    steps, step = [0] * count, 1
    for own in reversed(order):
        steps[own] = step
        step = step * holding.shape[own] % _MODULUS
    return steps
