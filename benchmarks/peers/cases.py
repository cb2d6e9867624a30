"""The data that every implementation must move. Each rank holds one flat array of 16-bit values.

Ranks are numbered with the sources first. `iteration` numbers the copies that the same ranks make.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tensorway as tw
from benchmarks.support.kv_shape import DIMS, HEAD_DIM, HEADS, LAYERS, TOKENS
from benchmarks.support.weights import chunk
from tensorway.core.tensors.box import Box


class ByteRanges(NamedTuple):
    """A pair of ranks' bytes, as ranges that are contiguous in the destination, in packed order."""

    # Byte offsets. They are None if the source's bytes are strided, and must be packed first.
    source: np.ndarray | None
    destination: np.ndarray
    lengths: np.ndarray


@dataclass
class Case:
    sources: int
    destinations: int

    @property
    def ranks(self) -> range:
        return range(self.sources + self.destinations)

    def is_source(self, rank: int) -> bool:
        return rank < self.sources

    def peers(self, rank: int) -> list[int]:
        """Lists the ranks that exchange bytes with `rank`, rotated so that the load is spread."""
        others = [other for other in self.ranks if self.is_source(other) != self.is_source(rank)]
        others = [other for other in others if self.pair_size(*sorted((rank, other)))]
        return others[rank % len(others) :] + others[: rank % len(others)]

    def allocate(self, rank: int, spare: int = 0) -> np.ndarray:
        """Returns the rank's initial memory, with `spare` more values at its end."""
        memory = np.full(self.size(rank) + spare, 0, np.uint16)
        self.reset(rank, memory[: self.size(rank)])
        return memory


@dataclass
class WeightsCase(Case):
    """Copies row shards to column shards. With `replicas`, each destination gets everything."""

    shapes: dict[str, tuple[int, ...]]
    file: Path  # the whole tensors, end to end
    replicas: bool = False

    @classmethod
    def of(cls, tensors: dict[str, np.ndarray], file: Path, *ranks: int, replicas=False):
        np.concatenate([each.view(np.uint16).ravel() for each in tensors.values()]).tofile(file)
        return cls(*ranks, {name: each.shape for name, each in tensors.items()}, file, replicas)

    @property
    def nbytes(self) -> int:
        return 2 * sum(map(math.prod, self.shapes.values()))

    def boxes(self, rank: int) -> list[Box]:
        layout = (1, rank - self.sources, self.destinations)
        if self.is_source(rank) or self.replicas:
            layout = (0, rank, self.sources) if self.is_source(rank) else (0, 0, 1)
        return [chunk(shape, *layout) for shape in self.shapes.values()]

    def size(self, rank: int) -> int:
        return sum(box.size for box in self.boxes(rank))

    def shards(self, rank: int, memory: np.ndarray) -> dict[str, tw.Shard]:
        named = zip(self.shapes.items(), self.boxes(rank), self.arrays(rank, memory), strict=True)
        return {name: tw.Shard(data, shape, box.offset) for (name, shape), box, data in named}

    def arrays(self, rank: int, memory: np.ndarray) -> list[np.ndarray]:
        return list(_cut(memory, [box.extent for box in self.boxes(rank)]))

    def reset(self, rank: int, memory: np.ndarray) -> None:
        for array, expected in zip(self.arrays(rank, memory), self._expected(rank), strict=True):
            array[...] = expected if self.is_source(rank) else 0

    def is_correct(self, rank: int, memory: np.ndarray, iteration: int) -> bool:
        return all(map(np.array_equal, self.arrays(rank, memory), self._expected(rank)))

    def pair_size(self, source: int, destination: int) -> int:
        return int(self.byte_ranges(source, destination, 0).lengths.sum()) // 2

    def byte_ranges(self, source: int, destination: int, iteration: int) -> ByteRanges:
        return self._byte_ranges[source, destination]

    def packer(self, rank: int, memory: np.ndarray, peer: int, flat: np.ndarray):
        """Returns a function that packs a source into `flat`, or unpacks into a destination."""
        pieces = self._pieces(rank, memory, peer)
        packed = list(_cut(flat, [piece.shape for piece in pieces]))
        sides = (packed, pieces) if self.is_source(rank) else (pieces, packed)
        return lambda iteration: list(map(np.copyto, *sides))

    def _pieces(self, rank: int, memory: np.ndarray, peer: int) -> list[np.ndarray]:
        pieces = []
        arrays = self.arrays(rank, memory)
        for array, ours, theirs in zip(arrays, self.boxes(rank), self.boxes(peer), strict=True):
            spans = zip(theirs.slices, ours.offset, strict=True)
            pieces.append(array[*(slice(max(s.start - at, 0), s.stop - at) for s, at in spans)])
        return pieces

    @cached_property
    def _byte_ranges(self) -> dict[tuple[int, int], ByteRanges]:
        byte_ranges = {}
        for destination in self.ranks[self.sources :]:
            memory = np.empty(self.size(destination), np.uint16)
            for source in range(self.sources):
                pieces = self._pieces(destination, memory, source)
                offsets = np.array([piece.ctypes.data - memory.ctypes.data for piece in pieces])
                lengths = np.array([piece.nbytes for piece in pieces])
                byte_ranges[source, destination] = ByteRanges(
                    offsets if self.replicas else None, offsets, lengths
                )
        return byte_ranges

    def _expected(self, rank: int) -> list[np.ndarray]:
        wholes = _cut(np.memmap(self.file, np.uint16, "r"), list(self.shapes.values()))
        return [whole[box.slices] for whole, box in zip(wholes, self.boxes(rank), strict=True)]


@dataclass
class PagesCase(Case):
    """A KV cache split by heads. Each iteration moves other pages."""

    cached: int
    moved: int
    replicas = False
    _HEAD = TOKENS * HEAD_DIM

    @property
    def nbytes(self) -> int:
        return 2 * LAYERS * 2 * self.moved * HEADS * self._HEAD

    def heads(self, rank: int) -> range:
        if self.is_source(rank):
            return range(HEADS)[chunk((HEADS,), 0, rank, self.sources).slices[0]]
        return range(HEADS)[chunk((HEADS,), 0, rank - self.sources, self.destinations).slices[0]]

    def lists(self, iteration: int) -> list[np.ndarray]:
        """Returns the pages that are read, and the pages that are written."""
        random = np.random.default_rng(iteration)
        return [random.choice(self.cached, self.moved, replace=False) for _ in "rw"]

    def size(self, rank: int) -> int:
        return LAYERS * 2 * self.cached * len(self.heads(rank)) * self._HEAD

    def shards(self, rank: int, memory: np.ndarray) -> dict[str, tw.Shard]:
        shape, offset = (2, self.cached, HEADS, TOKENS, HEAD_DIM), (0, 0, self.heads(rank)[0], 0, 0)
        layers = memory.reshape(LAYERS, 2, self.cached, -1, TOKENS, HEAD_DIM)
        return {f"{n}": tw.Shard(layer, shape, offset, DIMS) for n, layer in enumerate(layers)}

    def reset(self, rank: int, memory: np.ndarray) -> None:
        for n, plane in enumerate(self._planes(memory)):
            plane[...] = (
                self._values(rank, n, np.arange(self.cached)) if self.is_source(rank) else 0
            )

    def is_correct(self, rank: int, memory: np.ndarray, iteration: int) -> bool:
        read, written = self.lists(iteration)
        planes = enumerate(self._planes(memory))
        return all(np.array_equal(x[written], self._values(rank, n, read)) for n, x in planes)

    def pair_size(self, source: int, destination: int) -> int:
        shared = self.heads(destination)[0] in self.heads(source)
        return shared * LAYERS * 2 * self.moved * len(self.heads(destination)) * self._HEAD

    def byte_ranges(self, source: int, destination: int, iteration: int) -> ByteRanges:
        length = 2 * len(self.heads(destination)) * self._HEAD
        offsets = [
            self._rows(rank, source, destination, iteration) for rank in (source, destination)
        ]
        return ByteRanges(
            offsets[0] * length, offsets[1] * length, np.full(len(offsets[0]), length)
        )

    def packer(self, rank: int, memory: np.ndarray, peer: int, flat: np.ndarray):
        source, destination = sorted((rank, peer))
        width = len(self.heads(destination)) * self._HEAD
        rows, packed = memory.reshape(-1, width), flat.reshape(-1, width)

        def copy(iteration: int) -> None:
            chosen = self._rows(rank, source, destination, iteration)
            if rank == source:
                # The default mode would copy twice.
                np.take(rows, chosen, 0, packed, "clip")
            else:
                rows[chosen] = packed

        return copy

    def _rows(self, rank: int, source: int, destination: int, iteration: int) -> np.ndarray:
        """Returns the rows to move. A row holds the destination's heads of one page."""
        own, wanted = self.heads(rank), self.heads(destination)
        pages = np.arange(LAYERS * 2)[:, None] * self.cached + self.lists(iteration)[rank != source]
        return (pages.ravel() * len(own) + wanted[0] - own[0]) // len(wanted)

    def _planes(self, memory: np.ndarray) -> np.ndarray:
        return memory.reshape(LAYERS * 2, self.cached, -1, self._HEAD)

    def _values(self, rank: int, plane: int, pages: np.ndarray) -> np.ndarray:
        marks = np.random.default_rng(plane).integers(1 << 16, size=(self.cached, HEADS, 1))
        return marks[pages][:, self.heads(rank)].astype("u2") + np.arange(self._HEAD, dtype="u2")


def _cut(flat: np.ndarray, shapes: list[tuple[int, ...]]) -> Iterator[np.ndarray]:
    at = 0
    for shape in shapes:
        yield flat[at : (at := at + math.prod(shape))].reshape(shape)
