"""Layouts, which say which boxes of which tensors each rank holds.

Clients build them, the coordinator stores them, and the planner reads them. They contain no
addresses or strides: those are in a `MemoryMap`, which stays on the rank's node.

A model has many tensors but few distinct ways of holding one, and its ranks mostly hold the same
names. So a rank's layout is a few `Holding`s, and a `Catalog` that maps each name to one of them.
Ranks with equal catalogs can share one.
"""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tensorway.core.cluster.topology import DeviceId
from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_DIMS, MAX_TENSORS, check_limit, is_text
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.quantized import Format


def digest_of(*parts: bytes) -> bytes:
    hasher = hashlib.blake2b(digest_size=16)
    for part in parts:
        hasher.update(len(part).to_bytes(8, "little"))
        hasher.update(part)
    return hasher.digest()


@dataclass(frozen=True)
class Holding:
    """A global tensor's dtype and shape, and the box of each shard that one rank has of it.

    Boxes may be empty, repeat or overlap. `dims` is empty, or names every dimension. A quantised
    tensor has two holdings with its `format`: one of its codes, and one that `is_scales`.
    """

    dtype: DType
    shape: tuple[int, ...]
    boxes: tuple[Box, ...]
    dims: tuple[str, ...] = ()
    format: Format | None = None
    is_scales: bool = False

    def __post_init__(self) -> None:
        ndim = len(self.shape)
        check_limit("MAX_DIMS", MAX_DIMS, ndim, "dimensions")
        if self.dims and not len(set(self.dims)) == len(self.dims) == ndim:
            raise InputError(f"dims {self.dims} must name each of the {ndim} dimensions once")
        for offset, extent in self.boxes:
            if not len(offset) == len(extent) == ndim:
                raise InputError(
                    f"a shard of shape {extent} at offset {offset} does not have the "
                    f"{ndim} dimensions of its tensor {self.shape}"
                )
            for at, n, whole in zip(offset, extent, self.shape, strict=True):
                if min(at, n, whole) < 0 or (at + n > whole and 0 not in extent):
                    raise InputError(
                        f"shard {Box(offset, extent)} lies outside its tensor {self.shape}"
                    )


@dataclass(frozen=True, eq=False)
class Catalog:
    """A rank's tensor names, sorted, and for each the index of its `Holding`."""

    names: tuple[str, ...]
    holding_of: NDArray[np.int32]

    @cached_property
    def digest(self) -> bytes:
        return digest_of("\0".join(self.names).encode(), self.holding_of.tobytes())

    @cached_property
    def index(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names)}


@dataclass(frozen=True, eq=False)
class RankLayout:
    """One rank's shards. They are numbered in order of tensor name, and then of box."""

    catalog: Catalog
    holdings: tuple[Holding, ...]

    @classmethod
    def of(cls, tensors: Mapping[str, Holding]) -> "RankLayout":
        check_limit("MAX_TENSORS", MAX_TENSORS, len(tensors), "tensors")
        for name in tensors:
            if not is_text(name) or not name or "\0" in name:
                raise InputError(f"{name!r} is not a tensor name")
        names = tuple(sorted(tensors))
        numbers: dict[Holding, int] = {}
        holding_of = [numbers.setdefault(tensors[name], len(numbers)) for name in names]
        return cls(Catalog(names, np.array(holding_of, np.int32)), tuple(numbers))

    def holding(self, name: str) -> Holding:
        return self.holdings[self.catalog.holding_of[self.catalog.index[name]]]

    def items(self) -> Iterator[tuple[str, Holding]]:
        for name, number in zip(self.catalog.names, self.catalog.holding_of.tolist(), strict=True):
            yield name, self.holdings[number]

    @cached_property
    def nbytes(self) -> int:
        counts = np.bincount(self.catalog.holding_of, minlength=len(self.holdings)).tolist()
        return sum(
            count * holding.dtype.itemsize * sum(box.size for box in holding.boxes)
            for count, holding in zip(counts, self.holdings, strict=True)
        )

    @cached_property
    def first_shard(self) -> NDArray[np.int64]:
        """The number of each tensor's first shard, followed by the total number of shards."""
        counts = np.array([len(holding.boxes) for holding in self.holdings], np.int64)
        return np.concatenate(([0], np.cumsum(counts[self.catalog.holding_of])))

    @cached_property
    def digest(self) -> bytes:
        plain = [(int(h.dtype), h.shape, [*map(tuple, h.boxes)], h.dims) for h in self.holdings]
        formats = [(n, h.format.number) for n, h in enumerate(self.holdings) if h.format]
        return digest_of(self.catalog.digest, repr([*plain, *formats]).encode())


@dataclass(frozen=True, eq=False)
class SetLayout:
    """A whole tensor set: rank i holds `ranks[i]` on `devices[i]`. Ranks may share a device."""

    name: str
    ranks: tuple[RankLayout, ...]
    devices: tuple[DeviceId, ...]

    @cached_property
    def digest(self) -> bytes:
        devices = repr([tuple(device) for device in self.devices]).encode()
        return digest_of(self.name.encode(), devices, *(rank.digest for rank in self.ranks))

    @cached_property
    def tensors(self) -> dict[str, Holding]:
        """One rank's `Holding` of each tensor. Use it only for the dtype, shape and dims."""
        found: dict[str, Holding] = {}
        for rank in {rank.catalog.digest: rank for rank in reversed(self.ranks)}.values():
            found.update(rank.items())
        return found
