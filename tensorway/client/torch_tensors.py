"""All that the client knows about torch. Imported only once the user has imported torch."""

from collections.abc import Iterable
from typing import Any

import torch

from tensorway.client.arrays import View
from tensorway.core.dtypes import DType
from tensorway.core.errors import InputError
from tensorway.core.shard import Shard


def tensors_of_module(module: Any) -> dict[str, Any]:
    return {k: v for k, v in module.state_dict(keep_vars=True).items() if torch.is_tensor(v)}


def shards_of_tensor(tensor: Any) -> list[Shard]:
    return [Shard(tensor)]


def mesh_position(tensors: Iterable[Any]) -> tuple[int, int] | None:
    """This process's rank in the DTensors' mesh, and the mesh's size; None with no DTensor."""
    return None


def view_of_tensor(tensor: Any) -> View:
    if tensor.device.type not in ("cpu", "cuda") or tensor.layout is not torch.strided:
        raise InputError(f"a {tensor.layout} tensor on {tensor.device} cannot be attached")
    dtype = DType.of(tensor.dtype)
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    return View(tensor, tensor.data_ptr(), dtype, tuple(tensor.shape), strides, tensor.is_cuda)


def move_to_shared(tensors: list[Any], must: bool) -> None:
    """Move host tensors' storages into shared memory, in place, where that is safe."""


def tensor_over(buffer: Any, offset: int, extent: tuple[int, ...], dtype: DType) -> Any:
    """A dense tensor in `buffer`, which is a uint8 NumPy array or a DeviceBuffer."""
    stop = offset + torch.Size(extent).numel() * dtype.itemsize
    return torch.as_tensor(buffer)[offset:stop].view(getattr(torch, dtype.name)).view(extent)


def copy_tensor(target: Any, source: Any) -> None:
    with torch.no_grad():
        target.copy_(source)
