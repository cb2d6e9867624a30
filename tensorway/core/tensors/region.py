"""What verification asks a worker to hash."""

from typing import NamedTuple

from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType


class Region(NamedTuple):
    """Part of one shard.

    Its checksum is the sum, modulo 2**64, of a hash of (row-major index in the global tensor, bits
    of the value once cast to `dtype`) over its elements, so disjoint regions' checksums add up.
    """

    tensor: str
    shard: int  # among the rank's boxes of this tensor
    box: Box  # in the global tensor, in the rank's own order of dimensions
    dtype: DType
    dims: tuple[str, ...] = ()  # the order of dimensions that defines the index; () for its own
