"""Applies a job's `layout` rules to its tensors, which gives the box that each rank holds."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from tensorway.core.tensors.box import Box
from tensorway.core.tensors.layout import Catalog, Holding, RankLayout
from tensorway.formats.config.value import YamlValue, suggestion

# For each mesh axis, the tensor dimension that it splits, or None if it replicates the tensor.
MeshPlacement = tuple[int | None, ...]


@dataclass(frozen=True)
class LayoutRule:
    glob: str
    placement: MeshPlacement
    location: YamlValue


def rank_layouts(
    tensors: Mapping[str, Holding], rules: Sequence[LayoutRule], mesh: tuple[int, ...]
) -> tuple[RankLayout, ...]:
    """Returns each rank's layout, with ranks in row-major order of the mesh.

    A tensor follows the first rule that applies to it, and is replicated if none does.
    """
    names = tuple(sorted(tensors))
    chosen: dict[str, MeshPlacement] = {}
    for rule in rules:
        for name in matching_tensors(rule.glob, rule.location, names):
            if name not in chosen and _applies(rule.placement, len(tensors[name].shape)):
                chosen[name] = rule.placement
    kinds: dict[tuple[Holding, MeshPlacement], int] = {}
    numbers = [kinds.setdefault((tensors[n], chosen.get(n, ())), len(kinds)) for n in names]
    catalog = Catalog(names, np.array(numbers, np.int32))
    return tuple(
        RankLayout(
            catalog,
            tuple(
                replace(tensor, boxes=(_shard_box(tensor.shape, placement, mesh, position),))
                for tensor, placement in kinds
            ),
        )
        for position in product(*map(range, mesh))
    )


def matching_tensors(glob: str, location: YamlValue, names: Sequence[str]) -> list[str]:
    """Returns the names that a rule's glob matches, and refuses a glob that matches none."""
    pattern = re.compile(fnmatch.translate(glob))
    found = [name for name in names if name == glob or pattern.match(name)]
    if not found:
        advice = suggestion(glob, names[:5000], "tensors")
        raise location.error(f"the glob {glob!r} matches no tensor: {advice}")
    return found


def _applies(placement: MeshPlacement, ndim: int) -> bool:
    return all(dim is None or -ndim <= dim < ndim for dim in placement)


def _shard_box(
    shape: tuple[int, ...],
    placement: MeshPlacement,
    mesh: tuple[int, ...],
    position: tuple[int, ...],
) -> Box:
    """Returns the box at one position of the mesh. Each axis in turn cuts as `torch.chunk` does."""
    offset, extent = [0] * len(shape), list(shape)
    for axis, dim in enumerate(placement):
        if dim is not None:
            length = -(-extent[dim] // mesh[axis])
            start = min(length * position[axis], extent[dim])
            offset[dim] += start
            extent[dim] = min(length, extent[dim] - start)
    return Box(tuple(offset), tuple(extent))
