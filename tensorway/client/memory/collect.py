"""Reads the `tensors` argument of `attach` into a layout and one view for each shard.

`Client.attach` calls it first, and `Attachment` again whenever the tensors may have changed. It
only inspects the arrays, and never moves or copies them.
"""

import itertools
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tensorway.client.memory.arrays import view_of
from tensorway.client.view import View, is_torch
from tensorway.core.errors import InputError, listed
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import CASTABLE, DType
from tensorway.core.tensors.layout import Holding, RankLayout
from tensorway.core.tensors.memory_map import tensor_of_shard
from tensorway.core.tensors.shard import Shard

_holding = lru_cache(4096)(Holding)


@dataclass(frozen=True, eq=False)
class RankShards:
    """One rank's shards: where each lies in its global tensor, and the array that holds it."""

    layout: RankLayout
    views: list[View]  # one for each shard, in the layout's order

    def name_of(self, shard: int) -> str:
        return tensor_of_shard(self.layout, shard)

    @cached_property
    def on_gpu(self) -> list[View]:
        return [view for view in self.views if view.on_gpu and view.size]

    @cached_property
    def can_move(self) -> bool:
        """Whether any array is a torch tensor, which can change its memory and stay one object."""
        return bool(self.torch_tensors)

    @cached_property
    def ties(self) -> list[tuple[str, ...]]:
        """The groups of tied names: those with the same memory, global shape and boxes."""
        groups: dict[object, list[str]] = {}
        bounds = itertools.pairwise(self.layout.first_shard.tolist())
        for (name, holding), (start, stop) in zip(self.layout.items(), bounds, strict=True):
            if identities := tuple(view.identity for view in self.views[start:stop] if view.size):
                groups.setdefault((id(holding), identities), []).append(name)
        return [tuple(names) for names in groups.values() if len(names) > 1]

    def read_only(self) -> list[int]:
        """Return the numbers of the shards that are read-only NumPy arrays."""
        return [
            number
            for number, view in enumerate(self.views)
            if isinstance(view.data, np.ndarray) and not view.data.flags.writeable and view.size
        ]

    def same_memory(self, other: "RankShards") -> bool:
        return [view[1:] for view in self.views] == [view[1:] for view in other.views]

    def reread(self) -> "RankShards":
        """Return the same shards with the addresses that their arrays have now."""
        return RankShards(self.layout, [view_of(view.data) for view in self.views])

    @property
    def torch_tensors(self) -> list[Any]:
        return [view.data for view in self.views if is_torch(view.data)]

    def narrowed(self, dtype: DType | None) -> RankLayout:
        """The layout, with floating-point tensors that are wider than `dtype` cast to it."""
        if dtype is None:
            return self.layout
        holdings = (
            replace(each, dtype=dtype)
            if each.dtype in CASTABLE and each.dtype.itemsize > dtype.itemsize
            else each
            for each in self.layout.holdings
        )
        return RankLayout(self.layout.catalog, tuple(holdings))


def named_tensors(source: Any) -> Mapping[str, Any]:
    """Return the tensors of a mapping, a torch module, or a function that returns either."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(source, torch.nn.Module):
        from tensorway.client.pytorch.modules import tensors_of_module

        return tensors_of_module(source)
    if callable(source):
        return named_tensors(source())
    if not isinstance(source, Mapping):
        raise InputError(
            "attach takes a mapping of names to tensors, a torch module, or a function that "
            f"returns such a mapping, not {type(source).__name__}"
        )
    return source


def shards_of(tensor: Any) -> list[Shard]:
    """Return the shards of a `Shard`, a whole array, a DTensor, or a list of those."""
    if isinstance(tensor, Shard):
        return [tensor]
    if isinstance(tensor, list | tuple):
        return [shard for each in tensor for shard in shards_of(each)]
    if is_torch(tensor):
        from tensorway.client.pytorch import dtensors as torch_dtensors
        from tensorway.client.pytorch import tensors as torch_tensors

        if torch_tensors.is_dtensor(tensor):
            return torch_dtensors.shards_of_dtensor(tensor)
        torch_tensors.check_has_memory(tensor)
    if isinstance(tensor, np.generic):
        raise InputError("a NumPy scalar has no memory of its own: use numpy.array(value)")
    return [Shard(tensor)]


def collect(tensors: Mapping[str, Any], label: str) -> RankShards:
    """Describe every shard of `tensors`. `label` names the rank in error messages."""
    holdings, views = {}, {}
    for name, tensor in tensors.items():
        try:
            if shards := shards_of(tensor):
                views[name] = [view_of(shard.data) for shard in shards]
                holdings[name] = _holding_of(shards, views[name])
        except InputError as error:
            raise InputError(f"tensor {name!r} of {label}: {error}") from None
    layout = RankLayout.of(holdings)
    return RankShards(layout, [view for name in layout.catalog.names for view in views[name]])


class Fingerprint:
    """A cheap test that the tensors are unchanged, which saves calling `collect` again.

    It compares objects by `id`, so it keeps the tensors alive to stop their ids from being reused.
    Whatever cannot be compared cheaply is recorded as a new `object()`, which never matches.
    """

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._tensors = dict(tensors)
        self._values = self._values_of(tensors)

    def matches(self, tensors: Mapping[str, Any]) -> bool:
        return self._values_of(tensors) == self._values

    @staticmethod
    def _values_of(tensors: Mapping[str, Any]) -> list[object]:
        if (torch := sys.modules.get("torch")) is None:
            return [object()]
        from tensorway.client.pytorch.tensors import fingerprint_of

        def value_of(tensor: Any) -> object:
            if isinstance(tensor, torch.Tensor):
                return fingerprint_of(tensor)
            if isinstance(tensor, Shard):
                return id(tensor), value_of(tensor.data)
            if isinstance(tensor, list | tuple):
                return [
                    (each, value_of(each)) if isinstance(each, Shard) else object()
                    for each in tensor
                ]
            return id(tensor)

        return [list(tensors), *map(value_of, tensors.values())]


def check_same_layout(before: RankLayout, now: RankLayout, label: str) -> None:
    if before.digest == now.digest:
        return
    old, new = dict(before.items()), dict(now.items())
    name = min(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
    raise InputError(
        f"tensor {name!r} of {label} has changed since attach, "
        f"from {_format_holding(old.get(name))} to {_format_holding(new.get(name))}: "
        "close the set and attach it again"
    )


def check_same_ties(before: list[tuple[str, ...]], now: list[tuple[str, ...]], label: str) -> None:
    for names in before:
        if not any(set(names) <= set(group) for group in now):
            raise InputError(
                f"tensors {listed(names)} of {label} were one tensor at attach, and no longer are: "
                "tie them again, or close the set and attach it again"
            )


def _format_holding(holding: Holding | None) -> str:
    if holding is None:
        return "absent"
    return f"{holding.dtype} {' '.join(map(str, holding.boxes))} of {holding.shape}"


def _holding_of(shards: list[Shard], views: list[View]) -> Holding:
    kinds = {(view.dtype, s.shape, s.dims) for s, view in zip(shards, views, strict=True)}
    if len(kinds) > 1:
        raise InputError("its shards disagree on the dtype, shape or dims")
    dtype, shape, dims = kinds.pop()
    boxes = tuple(Box(s.offset, view.extent) for s, view in zip(shards, views, strict=True))
    return _holding(dtype, shape, boxes, dims)
