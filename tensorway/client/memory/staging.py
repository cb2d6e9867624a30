"""Shared copies of the arrays that a worker cannot map, and of a rank's snapshots.

`MappedMemory` owns them. The worker reads and writes only the staged copy. The client fills it from
the user's array at the end of a write, and copies it back after a transfer has written to it.
"""

import ctypes
import sys
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorway.client.memory.collect import RankShards
from tensorway.client.memory.gpu_order import current_stream, finish_queued_work
from tensorway.client.view import View, dense_strides, is_cupy, is_torch
from tensorway.core.cluster.topology import Device
from tensorway.core.errors import InputError, listed
from tensorway.core.tensors.dtypes import DType
from tensorway.memory.arena import aligned, allocate_shared
from tensorway.memory.cuda import DeviceBuffer, as_cupy, device_uuid
from tensorway.memory.cuda_driver import call, on_device


class Staging:
    """One shared buffer that holds a contiguous copy of some shards.

    `dtypes` maps the number of each shard to stage to the dtype of its copy. `staged` maps the same
    numbers to the copies. Tied shards share one copy.
    """

    def __init__(self, shards: RankShards, dtypes: Mapping[int, DType], device: Device) -> None:
        self._device, self._dtypes = device, dtypes
        self.first_tied = _first_tied(shards, dtypes)
        self._untied = list(dict.fromkeys(self.first_tied.values()))
        sizes = [aligned(shards.views[n].size * dtypes[n].itemsize) for n in self._untied]
        self.size = sum(sizes)
        self._buffer, self.address = allocate_on(device, self.size)
        self.offsets = dict(zip(self._untied, accumulate(sizes, initial=0), strict=False))
        self.staged: dict[int, View] = {}
        self._kinds: dict[int, object] = {}
        self._filled_from: Callable[[], RankShards | None] = lambda: None
        self._memcpy_ranges: list[list[int]] = []
        self._library_copies: list[int] = []
        self.follow(shards)

    def follow(self, shards: RankShards) -> None:
        """Prepare to copy from and to these arrays, and raise if that cannot be done."""
        for number, first in self.first_tied.items():
            view, dtype = shards.views[number], self._dtypes[number]
            if number != first:
                if view[1:] != shards.views[first][1:]:
                    names = listed(map(shards.name_of, (first, number)))
                    raise InputError(
                        f"tensors {names} had the same memory at attach, and no longer have: "
                        "close the set and attach it again"
                    )
                self.staged[number] = self.staged[first]
            elif self._kinds.get(number) != (kind := (type(view.data), view.on_gpu, view.strides)):
                offset, strides = self.offsets[number], dense_strides(view.extent, dtype)
                try:
                    data = _array_like(view, self._buffer, offset, dtype, self._device)
                except InputError as error:
                    raise InputError(f"tensor {shards.name_of(number)!r}: {error}") from None
                self.staged[number] = View(
                    data, self.address + offset, dtype, view.extent, strides, self._device.is_gpu
                )
                self._kinds[number] = kind

    def fill(self, shards: RankShards) -> None:
        """Copy the user's arrays into the buffer, and wait until the copy has finished."""
        if self._filled_from() is not shards:
            pairs = [(self.staged[number], shards.views[number]) for number in self._untied]
            self._memcpy_ranges = _merge_ranges(pair for pair in pairs if _is_memcpy(*pair))
            self._library_copies = [
                n for n, pair in zip(self._untied, pairs, strict=True) if not _is_memcpy(*pair)
            ]
            self._filled_from = weakref.ref(shards)
        for memcpy_range in self._memcpy_ranges:
            ctypes.memmove(*memcpy_range)
        self.fill_some(shards, self._library_copies)

    def fill_some(self, shards: RankShards, numbers: Sequence[int]) -> None:
        """Have these arrays' own libraries copy them, and wait until they have."""
        _copy_all((self.staged[number], shards.views[number]) for number in numbers)
        finish_queued_work(self.staged[number] for number in numbers)

    def read(self, start: int, stop: int, must_copy: bool = False) -> NDArray[np.uint8]:
        """Return a range of the buffer in host memory. Unless `must_copy`, it may be a view."""
        if not self._device.is_gpu:
            return np.array(self._buffer[start:stop], copy=must_copy)
        data = np.empty(stop - start, np.uint8)
        with on_device(self._device.uuid):
            call("cuMemcpyDtoH", data.ctypes.data, self.address + start, data.nbytes)
        return data

    def deliver(self, shards: RankShards, names: Container[str] | None) -> None:
        """Copy the tensors `names`, or all of them, from the buffer into the user's arrays."""
        wanted = {
            first: number
            for number, first in self.first_tied.items()
            if names is None or shards.name_of(number) in names
        }
        _copy_all((shards.views[number], self.staged[number]) for number in wanted.values())
        finish_queued_work(shards.on_gpu)

    def differing(self, shards: RankShards, names: Iterable[str]) -> list[str]:
        """Return those of `names` whose arrays do not have the bytes of their staged copies."""
        layout = shards.layout
        return [
            name
            for name in names
            for at in [layout.catalog.index[name]]
            if any(
                _bytes_of(shards.views[number]) != _bytes_of(self.staged[number])
                for number in range(layout.first_shard[at], layout.first_shard[at + 1])
                if number in self.staged
            )
        ]

    def fits(self, shards: RankShards, dtypes: Mapping[int, DType]) -> bool:
        """Return whether the buffer can be reused: it has the same shards and the same ties."""
        return self.first_tied == _first_tied(shards, dtypes)


def _first_tied(shards: RankShards, dtypes: Mapping[int, DType]) -> dict[int, int]:
    """Map each shard's number to that of the first with the same memory and staged dtype."""
    seen: dict[tuple[object, ...], int] = {}
    return {n: seen.setdefault((shards.views[n].identity, dtype), n) for n, dtype in dtypes.items()}


def allocate_on(device: Device, size: int) -> tuple[Any, int]:
    """Allocate memory that the device's worker can map. Return the buffer and its address."""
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
    """Return an array in `buffer` from the same library as `view`, so that it can do the copy.

    A GPU array of an unknown library is returned itself. `_copy` then copies it by address.
    """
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


def _bytes_of(view: View) -> bytes:
    """Return the elements' bytes, which unlike their values can be compared when they are NaN."""
    if is_torch(view.data):
        from tensorway.client.pytorch.tensors import bytes_of_tensor

        return bytes_of_tensor(view.data)
    if not view.on_gpu or is_cupy(view.data):
        return bytes(view.data.tobytes())
    data = np.empty(view.size * view.dtype.itemsize, np.uint8)
    with on_device(device_uuid(view.address)):
        call("cuMemcpyDtoH", data.ctypes.data, view.address, data.nbytes)
    return data.tobytes()


def _is_memcpy(staged: View, view: View) -> bool:
    if staged.on_gpu or view.on_gpu or (staged.dtype, staged.strides) != (view.dtype, view.strides):
        return False
    # With more than two threads, torch's parallel copy is faster than one memcpy.
    return not is_torch(view.data) or sys.modules["torch"].get_num_threads() <= 2


def _merge_ranges(pairs: Iterable[tuple[View, View]]) -> list[list[int]]:
    """Merge neighbouring copies, and return [target, source, size] for each merged range.

    One long memcpy is faster than many short ones, because it bypasses the CPU's cache.
    """
    ranges: list[list[int]] = []
    for staged, view in pairs:
        size = view.size * view.dtype.itemsize
        if ranges and staged.address - ranges[-1][0] == view.address - ranges[-1][1] == aligned(
            ranges[-1][2]
        ):
            ranges[-1][2] = aligned(ranges[-1][2]) + size
        else:
            ranges.append([staged.address, view.address, size])
    return ranges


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
