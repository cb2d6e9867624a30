"""Checks a torch tensor and describes it as a `View`, and copies tensors for staging."""

from functools import cache
from typing import Any

import numpy as np
import torch

from tensorway.client.view import View
from tensorway.core.errors import InputError
from tensorway.core.tensors.dtypes import DType

_dtype_of = cache(DType.of)


def is_dtensor(tensor: Any) -> bool:
    # Test an attribute and not the class, because importing DTensor takes a second.
    return type(tensor) is not torch.Tensor and hasattr(tensor, "_local_tensor")


def unwrapped(tensor: Any) -> Any:
    """Return the plain tensor inside a wrapper subclass, such as a weight in float8 training."""
    while hasattr(tensor, "__tensor_flatten__"):
        if is_dtensor(tensor):
            raise InputError("a DTensor has its own placement: attach it directly, not in a Shard")
        # This wrapper is the result of a collective, which may still be running.
        if hasattr(tensor, "trigger_wait"):
            tensor.trigger_wait()
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        if [(each.shape, each.dtype) for each in inner] != [(tensor.shape, tensor.dtype)]:
            raise InputError(
                f"a {type(tensor).__name__} is made of other tensors: attach those, by name"
            )
        tensor = inner[0]
    return tensor


def view_of_tensor(tensor: Any) -> View:
    tensor = unwrapped(tensor)
    check_has_memory(tensor)
    dtype = _dtype_of(tensor.dtype)
    itemsize = dtype.itemsize
    strides = tuple([stride * itemsize for stride in tensor.stride()])
    view = View(tensor, tensor.data_ptr(), dtype, tuple(tensor.shape), strides, tensor.is_cuda)
    if tensor.numel():
        last = sum([(n - 1) * stride for n, stride in zip(view.extent, strides, strict=True)])
        if (tensor.storage_offset() + 1) * itemsize + last > tensor.untyped_storage().nbytes():
            raise InputError(
                "its storage has been freed: free it only between suspend() and resume()"
            )
    return view


def tensor_over(buffer: Any, offset: int, extent: tuple[int, ...], dtype: DType) -> Any:
    """Return a contiguous tensor in `buffer`, which is a uint8 NumPy array or a DeviceBuffer."""
    stop = offset + torch.Size(extent).numel() * dtype.itemsize
    if isinstance(buffer, np.ndarray):
        whole = torch.from_numpy(buffer)
    else:
        from tensorway.memory.cuda_driver import ordinal_of

        # Name the device, or torch would copy the buffer to its default device.
        whole = torch.as_tensor(buffer, device=f"cuda:{ordinal_of(buffer.uuid)}")
    return whole[offset:stop].view(getattr(torch, dtype.name)).view(extent)


def copy_tensors(pairs: list[tuple[Any, Any]]) -> None:
    # Only inference mode allows writing to both parameters and inference tensors.
    with torch.inference_mode():
        for target, source in pairs:
            if 0 in target.stride():
                # torch refuses to write to an expanded tensor, so write each element only once.
                index = tuple(slice(None if stride else 1) for stride in target.stride())
                target, source = target[index], source[index]
            target.copy_(source)


def bytes_of_tensor(tensor: Any) -> bytes:
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return bytes(dense.view(-1).view(torch.uint8).numpy())


def check_has_memory(tensor: Any) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise InputError("it is not initialized yet: run the lazy module once")
    if tensor.is_meta:
        raise InputError("it is on the meta device, so it has no memory: call to_empty() first")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise InputError(f"it is on {tensor.device}, and only cpu and cuda tensors can be attached")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise InputError("it is sparse or nested, and only strided tensors can be attached")
    if tensor.is_conj() or tensor.is_neg():
        kind = "conj" if tensor.is_conj() else "neg"
        raise InputError(
            f"it is a lazy {kind} view, whose memory holds other values: call resolve_{kind}()"
        )
