"""Works out the layout of a source rank's quantised view.

A **recipe** says which tensors a destination holds quantised, and how. It is a layout with their
codes and scales, and no boxes but those that `cut_blocks` explains. A rank's **view** is the layout
that it would have if it held those tensors in the same way: the codes of each shard, and the scale
of each block that the shard touches. The planner matches a view like any other source.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensorway.core.errors import InputError
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import CASTABLE
from tensorway.core.tensors.layout import Catalog, Holding, RankLayout
from tensorway.core.tensors.quantized import scales_name


class _Origin(NamedTuple):
    """Where one holding of a view comes from."""

    holding: int  # an index into the rank's own holdings
    wanted: Holding | None  # the recipe's, or None for a tensor that stays as it is


def recipe_of(wanted: Mapping[str, Holding], names: list[str]) -> RankLayout:
    """The recipe for the tensors `names`, which a destination holds as `wanted` says."""
    unplaced = lru_cache(None)(lambda holding: replace(holding, boxes=()))
    both = [*names, *map(scales_name, names)]
    return RankLayout.of({name: unplaced(wanted[name]) for name in both})


def view_of(layout: RankLayout, recipe: RankLayout) -> RankLayout:
    """Raises an `InputError` if the rank has a tensor of the recipe that cannot be quantised."""
    catalog, origins = _catalog_of_view(layout.catalog, recipe)
    holdings = []
    for (number, wanted), name in origins.items():
        held = layout.holdings[number]
        holdings.append(held if wanted is None else _quantized(name, held, wanted))
    return RankLayout(catalog, tuple(holdings))


def is_transposed(held: Holding, wanted: Holding) -> bool:
    """Blocks lie along the destination's dimensions, so a view takes their order."""
    return bool(held.dims and wanted.dims) and held.dims != wanted.dims


@lru_cache(64)
def _catalog_of_view(catalog: Catalog, recipe: RankLayout) -> tuple[Catalog, dict[_Origin, str]]:
    """Also gives each holding's origin, with a tensor's name. Most ranks share the result."""
    wanted, origin_of = dict(recipe.items()), dict[str, _Origin]()
    for name, number in zip(catalog.names, catalog.holding_of.tolist(), strict=True):
        origin_of.setdefault(name, _Origin(number, wanted.get(name)))
        if scales := wanted.get(scales_name(name)):
            # Scales have no names for their dimensions, but follow those of their codes.
            origin_of[scales_name(name)] = _Origin(number, replace(scales, dims=wanted[name].dims))
    names = tuple(sorted(origin_of))
    examples: dict[_Origin, str] = {}
    for name in names:
        examples.setdefault(origin_of[name], name)
    numbers = {origin: number for number, origin in enumerate(examples)}
    return Catalog(names, np.array([numbers[origin_of[n]] for n in names], np.int32)), examples


def _quantized(name: str, held: Holding, wanted: Holding) -> Holding:
    assert wanted.format is not None
    if held.dtype not in CASTABLE:
        raise InputError(
            f"tensor {name!r} is {held.dtype} in the source, which cannot be quantised to "
            f"{wanted.format}. To copy codes and scales as they are, attach them as two tensors"
        )
    if len(held.shape) != 2 or (held.dims and wanted.dims and {*held.dims} != {*wanted.dims}):
        raise InputError(
            f"tensor {name!r} is {held.dims or held.shape} in the source, "
            f"but {wanted.dims or wanted.shape} in the destination"
        )
    step = -1 if is_transposed(held, wanted) else 1
    shape = held.shape[::step]
    boxes = tuple(Box(box.offset[::step], box.extent[::step]) for box in held.boxes)
    if not wanted.is_scales:
        return replace(wanted, shape=shape, boxes=boxes)
    blocks = tuple(map(wanted.format.blocks_of, boxes))
    return replace(wanted, shape=wanted.format.scales_shape(shape), boxes=blocks, dims=())
