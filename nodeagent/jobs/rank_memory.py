"""The memory of one rank of a job: all of its shards, in one buffer on its device.

`sets` fills and attaches it, and `saving` reads it. Both work a block at a time, so the extra host
memory that they need does not grow with a tensor's size.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorway.client import Client
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.layout import RankLayout
from tensorway.core.tensors.quantized import Quantized
from tensorway.core.tensors.shard import Shard
from tensorway.formats.boxes import blocks
from tensorway.formats.checkpoints.quantized import as_stored, stored_scales_name

# The most that is loaded or saved at a time.
BLOCK_BYTES = 16 << 20
_ALIGNMENT = 64

# Takes a tensor's name, a box of it and an array of the box's extent, and fills the array with the
# values as raw bits.
Reader = Callable[[str, Box, NDArray[Any]], None]


class JobMemory:
    def __init__(self, client: Client, layout: RankLayout, device: str, uuid: str) -> None:
        self._formats = {n: x.format for n, x in layout.items() if x.format and not x.is_scales}
        self.layout = layout = as_stored(layout)
        self._starts: dict[str, int] = {}
        size = 0
        for name, holding in layout.items():
            self._starts[name] = size
            size += -(-holding.boxes[0].size * holding.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        # An empty last shard still needs an address inside the buffer.
        size += _ALIGNMENT
        self._buffer = (
            _GpuBuffer(uuid, size)
            if device.startswith("cuda")
            else _HostBuffer(client.empty((size,), np.uint8, device=device))
        )

    def shards(self) -> dict[str, Shard | Quantized]:
        shards: dict[str, Shard | Quantized] = {
            name: Shard(
                self._buffer.array(self._starts[name], holding.boxes[0].extent, holding.dtype.bits),
                holding.shape,
                holding.boxes[0].offset,
                holding.dims,
            )
            for name, holding in self.layout.items()
        }
        for name, format in self._formats.items():
            scales = shards.pop(stored_scales_name(name, format))
            shards[name] = Quantized(shards[name], scales, format.name)
        return shards

    def fills(self, read: Reader) -> Iterator[Callable[[], None]]:
        """Yields a function for each block, which fills it. They may run in any threads."""

        def fill(name: str, start: int, block: Box, dtype: np.dtype[Any]) -> None:
            values = self._buffer.writable(start, block.extent, dtype)
            read(name, block, values)
            self._buffer.written(start, values)

        for name, holding in self.layout.items():
            for start, block in self._blocks(name, holding.boxes[0]):
                yield partial(fill, name, start, block, holding.dtype.bits)

    def read(self, name: str, part: Box | None = None) -> Iterator[tuple[Box, NDArray[Any]]]:
        """Yields a shard's raw bits, block by block.

        With `part`, it yields only the contiguous range of the shard that contains that box.
        """
        holding = self.layout.holding(name)
        for start, block in self._blocks(name, part or holding.boxes[0]):
            yield block, self._buffer.readable(start, block.extent, holding.dtype.bits)

    def _blocks(self, name: str, part: Box) -> Iterator[tuple[int, Box]]:
        holding = self.layout.holding(name)
        shard, width = holding.boxes[0], holding.dtype.itemsize
        for block in blocks(_contiguous_around(part, shard), BLOCK_BYTES // width):
            index = 0
            for at, base, extent in zip(block.offset, shard.offset, shard.extent, strict=True):
                index = index * extent + at - base
            yield self._starts[name] + index * width, block


def _contiguous_around(part: Box, shard: Box) -> Box:
    """Widens `part` until it is contiguous in the shard's memory.

    It takes the shard's whole extent in every dimension after the first one in which `part` is
    longer than 1.
    """
    cut = next((dim + 1 for dim, n in enumerate(part.extent) if n != 1), len(part.extent))
    return Box(part.offset[:cut] + shard.offset[cut:], part.extent[:cut] + shard.extent[cut:])


class _HostBuffer:
    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self._memory = memory

    def array(self, start: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        return np.ndarray(shape, dtype, self._memory, start)

    readable = writable = array

    def written(self, start: int, values: NDArray[Any]) -> None:
        """Does nothing, because `writable` returned a view of the buffer itself."""


@dataclass(frozen=True, eq=False)
class _GpuArray:
    """The least that `attach` needs of a GPU array, so that jobs need neither CuPy nor torch."""

    owner: object
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.address, False)
        return {"shape": self.shape, "typestr": self.dtype.str, "data": data, "version": 3}


class _GpuBuffer:
    def __init__(self, uuid: str, size: int) -> None:
        from tensorway.memory.cuda import DeviceBuffer

        self._memory = DeviceBuffer.allocate(uuid, size)

    def array(self, start: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> _GpuArray:
        return _GpuArray(self._memory, self._memory.address + start, shape, dtype)

    def readable(self, start: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = Box.whole(shape).size * dtype.itemsize
        return self._memory.read(start, size).view(dtype).reshape(shape)

    def writable(self, start: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        return np.empty(shape, dtype)

    def written(self, start: int, values: NDArray[Any]) -> None:
        self._memory.write(start, values.reshape(-1).view(np.uint8))
