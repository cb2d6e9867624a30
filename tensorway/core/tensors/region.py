"""The part of a shard that a worker is asked to checksum when a copy is verified."""

from typing import NamedTuple

from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType


class Region(NamedTuple):
    """A box within one shard.

    Each element is hashed from its row-major index in the global tensor, and from the bits of its
    value after a cast to `dtype`. The checksum is the sum of those hashes modulo 2**64. So the
    checksums of disjoint regions add up, however the two sides shard the tensor.
    """

    tensor: str
    shard: int  # an index into the rank's boxes of this tensor
    box: Box  # in the global tensor, in the rank's own order of dimensions
    dtype: DType
    # The order of dimensions in which the index is counted. Empty means the rank's own order.
    dims: tuple[str, ...] = ()
