"""Makes a `View` of a NumPy, torch or CuPy array."""

from typing import Any

import numpy as np

from tensorway.client.view import View, dense_strides, is_torch
from tensorway.core.errors import InputError
from tensorway.core.tensors.dtypes import DType


def view_of(data: Any) -> View:
    if isinstance(data, np.ndarray):
        address = data.__array_interface__["data"][0]
        return View(data, address, DType.of(data.dtype), data.shape, data.strides, False)
    if is_torch(data):
        from tensorway.client.pytorch.tensors import view_of_tensor

        return view_of_tensor(data)
    if (interface := getattr(data, "__cuda_array_interface__", None)) is None:
        raise InputError(f"it is a {type(data).__name__}, not a NumPy, torch or CuPy array")
    # Prefer the array's own dtype, because `typestr` cannot express bfloat16 or float8.
    dtype = DType.of(data.dtype if hasattr(data, "dtype") else np.dtype(interface["typestr"]))
    extent = tuple(interface["shape"])
    strides = interface.get("strides") or dense_strides(extent, dtype)
    return View(data, interface["data"][0], dtype, extent, tuple(strides), True)
