"""`View`, which describes a NumPy, torch or CuPy array in one common form.

`memory` and `pytorch` both work on views. Nothing here imports torch or CuPy: an array can only be
theirs if the user has already imported them.
"""

import math
import sys
from typing import Any, NamedTuple

from tensorway.core.tensors.dtypes import DType


class View(NamedTuple):
    data: Any  # the array itself
    address: int
    dtype: DType
    extent: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    on_gpu: bool

    @property
    def size(self) -> int:
        return math.prod(self.extent)

    @property
    def identity(self) -> tuple[object, ...]:
        """A key that is equal for two views of the same elements through the same library."""
        return is_torch(self.data), *self[1:]


def is_torch(data: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(data, torch.Tensor)


def is_cupy(data: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(data, cupy.ndarray)


def dense_strides(extent: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    """Return the strides, in bytes, of a contiguous row-major array."""
    return tuple(dtype.itemsize * math.prod(extent[dim + 1 :]) for dim in range(len(extent)))
