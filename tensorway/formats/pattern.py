"""Generates the values of a job's source when it gives `tensors` instead of `load`.

Each value is a hash of the tensor's name and the element's position in the whole tensor. So every
rank can fill its own shard, and an element that is copied to the wrong place is noticed.
"""

import zlib
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.formats.boxes import blocks, within

# A block of this many elements stays in the CPU's cache while it is hashed.
_BLOCK_ELEMENTS = 1 << 15
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# For each dtype, the bits of the hash to keep and the bits to set. They make floats finite and near
# 1, so that the values still differ after any cast.
_MASKS = {
    DType.bool: (1, 0),
    DType.float16: (0x9FFF, 0x2000),
    DType.bfloat16: (0x83FF, 0x3C00),
    DType.float32: (0x83FF_FFFF, 0x3C00_0000),
    DType.float64: (0x807F_FFFF_FFFF_FFFF, 0x3F80_0000_0000_0000),
    DType.complex64: (0x83FF_FFFF_83FF_FFFF, 0x3C00_0000_3C00_0000),
    **{dtype: (0xBF, 0x20) for dtype in DType if dtype.name.startswith("float8")},
}


def fill_pattern(
    name: str, dtype: DType, shape: tuple[int, ...], box: Box, out: NDArray[Any]
) -> None:
    """Fills `out` with the part `box` of the tensor.

    `out` must have the box's extent, and hold unsigned integers as wide as `dtype`.
    """
    seed = zlib.crc32(name.encode()) << 31
    for block in blocks(box, _BLOCK_ELEMENTS):
        mixed = np.full(1, seed, np.uint64)
        for dim, span in enumerate(block.slices):
            indices = np.arange(span.start, span.stop, dtype=np.uint64)
            indices *= np.uint64(prod(shape[dim + 1 :]))
            mixed = np.add.outer(mixed, indices).ravel()
        mixed *= _HASH_MULTIPLIER
        mixed ^= mixed >> np.uint64(29)
        mixed *= _HASH_MULTIPLIER
        mixed >>= np.uint64(64 - 8 * dtype.itemsize)
        out[within(block, box)] = mixed.reshape(block.extent)
    if dtype in _MASKS:
        keep, force = map(out.dtype.type, _MASKS[dtype])
        out &= keep
        out |= force
