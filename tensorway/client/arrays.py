"""NumPy, torch and CuPy arrays, seen as addresses and strides."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from tensorway.core.dtypes import DType
from tensorway.core.errors import InputError


class View(NamedTuple):
    data: Any
    address: int
    dtype: DType
    extent: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    on_gpu: bool

    @property
    def size(self) -> int:
        return math.prod(self.extent)

    @property
    def place(self) -> tuple[object, ...]:
        """Equal for views of the same elements by the same library."""
        return is_torch(self.data), *self[1:]


def is_torch(data: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(data, torch.Tensor)


def is_cupy(data: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(data, cupy.ndarray)


def view_of(data: Any) -> View:
    if isinstance(data, np.ndarray):
        address = data.__array_interface__["data"][0]
        return View(data, address, DType.of(data.dtype), data.shape, data.strides, False)
    if is_torch(data):
        from tensorway.client.torch_tensors import view_of_tensor

        return view_of_tensor(data)
    if (interface := getattr(data, "__cuda_array_interface__", None)) is None:
        raise InputError(f"it is a {type(data).__name__}, not a NumPy, torch or CuPy array")
    # bfloat16 and float8 have no typestr
    dtype = DType.of(data.dtype if hasattr(data, "dtype") else np.dtype(interface["typestr"]))
    extent = tuple(interface["shape"])
    strides = interface.get("strides") or dense_strides(extent, dtype)
    return View(data, interface["data"][0], dtype, extent, tuple(strides), True)


def dense_strides(extent: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    return tuple(dtype.itemsize * math.prod(extent[dim + 1 :]) for dim in range(len(extent)))
