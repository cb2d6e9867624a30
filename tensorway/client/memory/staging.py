"""Shared stand-ins for arrays that the worker cannot map, and for snapshots."""

import ctypes
import sys
import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import numpy as np

from tensorway.client.memory.collect import Collected
from tensorway.client.memory.gpu_order import current_stream, finish_queued_work
from tensorway.client.view import View, dense_strides, is_cupy, is_torch
from tensorway.core.cluster.topology import Device
from tensorway.core.errors import InputError
from tensorway.core.tensors.dtypes import DType
from tensorway.memory.arena import aligned, allocate_shared
from tensorway.memory.cuda import DeviceBuffer, as_cupy, device_uuid
from tensorway.memory.cuda_driver import call, on_device


class Staging:
    """One buffer with a dense twin of each of some shards, in the dtypes given."""

    def __init__(self, collected: Collected, dtypes: Mapping[int, DType], device: Device) -> None:
        self.firsts = first_of_each(collected, dtypes)
        dtypes = {number: dtypes[number] for number in self.firsts.values()}
        sizes = [aligned(collected.views[n].size * dtype.itemsize) for n, dtype in dtypes.items()]
        self._buffer, base = allocate_on(device, sum(sizes))
        self.twins: dict[int, View] = {}
        offset = 0
        for (number, dtype), size in zip(dtypes.items(), sizes, strict=True):
            view = collected.views[number]
            try:
                data = _array_like(view, self._buffer, offset, dtype, device)
            except InputError as error:
                raise InputError(f"tensor {collected.name_of(number)!r}: {error}") from None
            strides = dense_strides(view.extent, dtype)
            self.twins[number] = View(
                data, base + offset, dtype, view.extent, strides, device.is_gpu
            )
            offset += size
        self._distinct = list(self.twins)
        self._filled_from: Callable[[], Collected | None] = lambda: None
        self._runs: list[list[int]] = []
        self._others: list[int] = []
        self.twins |= {number: self.twins[first] for number, first in self.firsts.items()}

    def fill(self, collected: Collected) -> None:
        if self._filled_from() is not collected:
            pairs = [(self.twins[number], collected.views[number]) for number in self._distinct]
            self._runs = _joined(pair for pair in pairs if _is_memcpy(*pair))
            self._others = [
                n for n, pair in zip(self._distinct, pairs, strict=True) if not _is_memcpy(*pair)
            ]
            self._filled_from = weakref.ref(collected)
        for run in self._runs:
            ctypes.memmove(*run)
        _copy_all((self.twins[number], collected.views[number]) for number in self._others)
        finish_queued_work(self.twins.values())

    def deliver(self, collected: Collected, names: Container[str] | None) -> None:
        wanted = {
            first
            for number, first in self.firsts.items()
            if names is None or collected.name_of(number) in names
        }
        _copy_all((collected.views[number], self.twins[number]) for number in wanted)
        finish_queued_work(collected.on_gpu)

    def fits(self, collected: Collected, numbers: Iterable[int]) -> bool:
        return self.firsts == first_of_each(collected, numbers)


def first_of_each(collected: Collected, numbers: Iterable[int]) -> dict[int, int]:
    """For each of these shards, the first that is the very same memory: tied ones share a twin."""
    seen: dict[tuple[object, ...], int] = {}
    return {number: seen.setdefault(collected.views[number].place, number) for number in numbers}


def allocate_on(device: Device, size: int) -> tuple[Any, int]:
    """Memory that the device's worker can map, and its address."""
    if not device.is_gpu:
        array = allocate_shared(size)
        return array, array.ctypes.data
    buffer = DeviceBuffer.allocate(device.uuid, size)
    return buffer, buffer.address


def array_over(buffer: Any, offset: int, extent: tuple[int, ...], dtype: DType) -> Any:
    if isinstance(buffer, np.ndarray):
        return np.ndarray(extent, dtype.numpy, buffer, offset)
    return as_cupy(buffer, extent, dtype, offset)


def _array_like(view: View, buffer: Any, offset: int, dtype: DType, device: Device) -> Any:
    """Of the same library as the view, so that it can do the copying; None if there is none."""
    if is_torch(view.data):
        from tensorway.client.pytorch.tensors import tensor_over

        return tensor_over(buffer, offset, view.extent, dtype)
    if view.on_gpu != device.is_gpu:
        where = "on a GPU" if view.on_gpu else "in host memory"
        raise InputError(f"it is {where}, so it cannot be attached to {device.name}")
    if not view.on_gpu or is_cupy(view.data):
        return array_over(buffer, offset, view.extent, dtype)
    if dtype is not view.dtype or view.strides != dense_strides(view.extent, dtype):
        raise InputError("only torch and CuPy arrays can be staged with strides or a cast")
    return view.data


def _is_memcpy(twin: View, view: View) -> bool:
    if twin.on_gpu or view.on_gpu or (twin.dtype, twin.strides) != (view.dtype, view.strides):
        return False
    # With threads to spare, torch's own copy is the faster.
    return not is_torch(view.data) or sys.modules["torch"].get_num_threads() <= 2


def _joined(pairs: Iterable[tuple[View, View]]) -> list[list[int]]:
    """[target, source, size] of each run. One long memcpy bypasses the cache; short ones cannot."""
    runs: list[list[int]] = []
    for twin, view in pairs:
        size = view.size * view.dtype.itemsize
        if runs and twin.address - runs[-1][0] == view.address - runs[-1][1] == aligned(
            runs[-1][2]
        ):
            runs[-1][2] = aligned(runs[-1][2]) + size
        else:
            runs.append([twin.address, view.address, size])
    return runs


def _copy_all(pairs: Iterable[tuple[View, View]]) -> None:
    of_torch = []
    for target, source in pairs:
        if is_torch(target.data):
            of_torch.append((target.data, source.data))
        else:
            _copy(target, source)
    if of_torch:
        from tensorway.client.pytorch.tensors import copy_tensors

        copy_tensors(of_torch)


def _copy(target: View, source: View) -> None:
    if not target.on_gpu:
        with np.errstate(all="ignore"):  # a narrowing cast may overflow to infinity
            np.copyto(target.data, source.data, casting="unsafe")
    elif is_cupy(target.data):
        with target.data.device:
            target.data[...] = source.data
    else:
        size, stream = target.size * target.dtype.itemsize, current_stream(source.data)
        with on_device(device_uuid(target.address)):
            call("cuMemcpyDtoDAsync", target.address, source.address, size, stream)
