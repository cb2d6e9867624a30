"""Reads the `tensors` argument of `attach` into a layout and one view for each shard.

`Client.attach` calls it first, and `Attachment` again whenever the tensors may have changed. It
only inspects the arrays, and never moves or copies them.
"""

import itertools
import sys
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tensorway.client.memory.arrays import view_of
from tensorway.client.memory.quantized import quantized_shards, with_scales
from tensorway.client.view import View, is_torch
from tensorway.core.errors import InputError, listed
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import CASTABLE, DType
from tensorway.core.tensors.layout import Holding, RankLayout
from tensorway.core.tensors.memory_map import tensor_of_shard
from tensorway.core.tensors.quantized import Quantized, QuantizedShard, scales_name
from tensorway.core.tensors.shard import Shard

# Globs, each with the dtype that snapshots give its tensors, or None to keep theirs.
SnapshotDTypes = tuple[tuple[str, DType | None], ...]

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

    @cached_property
    def _numpy_shards(self) -> list[int]:
        return [n for n, v in enumerate(self.views) if isinstance(v.data, np.ndarray) and v.size]

    def read_only(self) -> list[int]:
        """Return the numbers of the shards that are read-only NumPy arrays."""
        return [n for n in self._numpy_shards if not self.views[n].data.flags.writeable]

    def moved_from(self, other: "RankShards") -> frozenset[str]:
        """Return the names of the tensors whose memory is not that of `other`'s."""
        pairs = enumerate(zip(self.views, other.views, strict=True))
        moved = [n for n, (ours, theirs) in pairs if ours[1:] != theirs[1:] and ours.size]
        names = self.layout.catalog.names
        at = np.searchsorted(self.layout.first_shard, moved, "right") - 1
        return frozenset(names[number] for number in at.tolist())

    def keeping(self, names: Container[str], other: "RankShards") -> "RankShards":
        """Return these shards, but with `other`'s arrays for the tensors `names`."""
        views = list(self.views)
        bounds = itertools.pairwise(self.layout.first_shard.tolist())
        for name, (start, stop) in zip(self.layout.catalog.names, bounds, strict=True):
            if name in names:
                views[start:stop] = other.views[start:stop]
        return RankShards(self.layout, views)

    def with_new_addresses(self) -> "RankShards":
        """Return the same shards, after torch's storages have moved."""
        views = [
            View(view.data, view.data.data_ptr(), *view[2:]) if is_torch(view.data) else view
            for view in self.views
        ]
        return RankShards(self.layout, views)

    @property
    def torch_tensors(self) -> list[Any]:
        return [view.data for view in self.views if is_torch(view.data)]


def narrowed(layout: RankLayout, casts: SnapshotDTypes) -> dict[str, DType]:
    """Return the tensors that snapshots hold in a narrower dtype, each with that dtype."""
    found = {}
    for name, holding in layout.items() if casts else ():
        matching = (dtype for glob, dtype in casts if name == glob or fnmatchcase(name, glob))
        dtype = next(matching, None)
        castable = holding.dtype in CASTABLE and not holding.is_scales
        if dtype and castable and holding.dtype.itemsize > dtype.itemsize:
            found[name] = dtype
    return found


def with_dtypes(layout: RankLayout, dtypes: Mapping[str, DType]) -> RankLayout:
    if not dtypes:
        return layout
    cast = lru_cache(None)(lambda holding, dtype: replace(holding, dtype=dtype))
    return RankLayout.of(
        {name: cast(each, dtypes.get(name, each.dtype)) for name, each in layout.items()}
    )


def module_or_mapping(source: Any) -> Any:
    """Return a mapping or a torch module as it is, and call a function that returns either."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(source, torch.nn.Module):
        return source
    if callable(source):
        return module_or_mapping(source())
    if not isinstance(source, Mapping):
        raise InputError(
            "attach takes a mapping of names to tensors, a torch module, or a function that "
            f"returns such a mapping, not {type(source).__name__}"
        )
    return source


def named_tensors(source: Any) -> Mapping[str, Any]:
    """Return the tensors of a mapping, a torch module, or a function that returns either."""
    if isinstance(source := module_or_mapping(source), Mapping):
        return source
    from tensorway.client.pytorch.modules import tensors_of_module

    return tensors_of_module(source)


def place_in_mesh(tensors: Mapping[str, Any]) -> tuple[int, int] | None:
    """Return this process's rank and world size in the DTensors' mesh, if there is a DTensor."""
    arrays = [each.codes if isinstance(each, Quantized) else each for each in tensors.values()]
    if not any(map(is_torch, arrays)):
        return None
    from tensorway.client.pytorch.dtensors import mesh_position

    return mesh_position(arrays)


def shards_of(tensor: Any) -> list[Shard]:
    """Return the shards of a `Shard`, a whole array, a DTensor, a `Quantized`, or a list."""
    if isinstance(tensor, Shard):
        return [tensor]
    if isinstance(tensor, Quantized):
        return quantized_shards(shards_of(tensor.codes), shards_of(tensor.scales), tensor.format)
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
    whole_types: tuple[type, ...] = (np.ndarray,)
    if (torch := sys.modules.get("torch")) is not None:
        whole_types += torch.Tensor, torch.nn.Parameter
    for name, tensor in tensors.items():
        try:
            if type(tensor) in whole_types:  # most tensors, so they skip making a Shard
                views[name] = [view := view_of(tensor)]
                holdings[name] = _whole_holding(view.dtype, view.extent)
            elif shards := shards_of(tensor):
                views[name] = [view_of(shard.data) for shard in shards]
                holdings[name] = _holding_of(shards, views[name])
                if any(isinstance(shard, QuantizedShard) for shard in shards):
                    if (scales := scales_name(name)) in tensors:
                        raise InputError(f"the name {scales!r} is taken by its scales")
                    holdings[name], holdings[scales], views[scales] = with_scales(
                        holdings[name], shards
                    )
        except InputError as error:
            raise InputError(f"tensor {name!r} of {label}: {error}") from None
    layout = RankLayout.of(holdings)
    return RankShards(layout, [view for name in layout.catalog.names for view in views[name]])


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
    dims = f" with dims {holding.dims}" if holding.dims else ""
    return f"{holding.dtype} {' '.join(map(str, holding.boxes))} of {holding.shape}{dims}"


@lru_cache(4096)
def _whole_holding(dtype: DType, shape: tuple[int, ...]) -> Holding:
    return Holding(dtype, shape, (Box.whole(shape),))


def _holding_of(shards: list[Shard], views: list[View]) -> Holding:
    kinds = {(view.dtype, s.shape, s.dims) for s, view in zip(shards, views, strict=True)}
    if len(kinds) > 1:
        raise InputError("its shards disagree on the dtype, shape or dims")
    dtype, shape, dims = kinds.pop()
    boxes = tuple(Box(s.offset, view.extent) for s, view in zip(shards, views, strict=True))
    return _holding(dtype, shape, boxes, dims)
