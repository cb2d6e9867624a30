"""From a job's `layout` rules and mesh to the box that each rank holds."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from tensorway.core.tensors.box import Box
from tensorway.core.tensors.layout import Catalog, Holding, RankLayout
from tensorway.formats.config.value import Value, suggestion

# For each mesh axis, the dimension that it splits; None replicates.
Placement = tuple[int | None, ...]


@dataclass(frozen=True)
class Rule:
    glob: str
    placement: Placement
    where: Value


def place(
    tensors: Mapping[str, Holding], rules: Sequence[Rule], mesh: tuple[int, ...]
) -> tuple[RankLayout, ...]:
    """Each rank's layout, with ranks in row-major order of the mesh."""
    names = tuple(sorted(tensors))
    chosen: dict[str, Placement] = {}
    for rule in rules:
        for name in _matches(rule, names):
            if name not in chosen and _applies(rule.placement, len(tensors[name].shape)):
                chosen[name] = rule.placement
    kinds: dict[tuple[Holding, Placement], int] = {}
    numbers = [kinds.setdefault((tensors[n], chosen.get(n, ())), len(kinds)) for n in names]
    catalog = Catalog(names, np.array(numbers, np.int32))
    return tuple(
        RankLayout(
            catalog,
            tuple(
                replace(tensor, boxes=(_chunk(tensor.shape, placement, mesh, position),))
                for tensor, placement in kinds
            ),
        )
        for position in product(*map(range, mesh))
    )


def _matches(rule: Rule, names: Sequence[str]) -> list[str]:
    pattern = re.compile(fnmatch.translate(rule.glob))
    found = [name for name in names if name == rule.glob or pattern.match(name)]
    if not found:
        advice = suggestion(rule.glob, names[:5000], "tensors")
        raise rule.where.error(f"the glob {rule.glob!r} matches no tensor: {advice}")
    return found


def _applies(placement: Placement, ndim: int) -> bool:
    return all(dim is None or -ndim <= dim < ndim for dim in placement)


def _chunk(
    shape: tuple[int, ...], placement: Placement, mesh: tuple[int, ...], position: tuple[int, ...]
) -> Box:
    """As `torch.chunk` cuts, one mesh axis after another."""
    offset, extent = [0] * len(shape), list(shape)
    for axis, dim in enumerate(placement):
        if dim is not None:
            piece = -(-extent[dim] // mesh[axis])
            start = min(piece * position[axis], extent[dim])
            offset[dim] += start
            extent[dim] = min(piece, extent[dim] - start)
    return Box(tuple(offset), tuple(extent))
