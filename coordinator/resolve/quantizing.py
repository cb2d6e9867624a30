"""Decides whether a copy must quantise its source, and gives that source as the planner sees it.

Only a copy's first source is ever quantised. Any other must hold the tensors in the wanted format
already.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from tensorway.coordinator.registry.structure import Groups, Structure
from tensorway.coordinator.resolve.selection import Names
from tensorway.core.errors import InputError
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.layout import Holding, RankLayout, SetLayout
from tensorway.core.tensors.quantized import WHOLE, scales_name
from tensorway.core.tensors.quantizing.views import recipe_of, view_of
from tensorway.formats.boxes import uncovered


@dataclass(frozen=True, eq=False)
class Quantizing:
    """`core.tensors.quantizing.views` says what a recipe and a view are."""

    recipe: RankLayout
    structure: Structure  # of the source, with each rank's view in place of its layout


def quantizing(source: Structure, destination: Structure, names: Names) -> Quantizing | None:
    """Raises an `InputError` if the source has a tensor that cannot be quantised."""
    if not must_quantize(source, destination, names):
        return None
    return _quantizing(source.layout, source, _recipe(source, destination, names))


def must_quantize(source: Structure, destination: Structure, names: Names) -> bool:
    return bool(destination.quantized and _recipe(source, destination, names).holdings)


@lru_cache(256)
def _recipe(source: Structure, destination: Structure, names: Names) -> RankLayout:
    held = source.layout.tensors
    copied = destination.quantized if names is None else destination.quantized & names
    plain = [name for name in copied if name in held and held[name].format is None]
    return recipe_of(destination.layout.tensors, plain)


@lru_cache(64)
def _quantizing(layout: SetLayout, source: Structure, recipe: RankLayout) -> Quantizing:
    """`layout` is part of the cache's key, because a structure leaves out the name and devices."""
    viewed, overlapping = _viewed(layout, recipe), list[str]()
    for names, held, boxes in _alike(viewed, recipe):
        _check_whole_rows(layout.name, names[0], held, boxes)
        overlapping += names if _cut_and_overlap(held, boxes) else ()
    if overlapping:
        recipe = _with_all_blocks_cut(recipe, overlapping)
        viewed = _viewed(layout, recipe)
    ties = _ties_of_view(source.ties, recipe)
    return Quantizing(recipe, Structure(viewed, viewed.digest, ties, source.overlaps))


def _viewed(layout: SetLayout, recipe: RankLayout) -> SetLayout:
    distinct = {rank.digest: rank for rank in layout.ranks}
    views = {digest: view_of(rank, recipe) for digest, rank in distinct.items()}
    return SetLayout(layout.name, tuple(views[r.digest] for r in layout.ranks), layout.devices)


def _ties_of_view(ties: Groups, recipe: RankLayout) -> Groups:
    """Tied tensors stay equal where they are quantised alike, and so do their scales."""
    wanted, groups = dict(recipe.items()), defaultdict(list)
    for tie in ties:
        for name in tie:
            how = wanted.get(name), wanted.get(scales_name(name))
            groups[tie, how, False].append(name)
            if name in wanted:
                groups[tie, how, True].append(scales_name(name))
    return frozenset(tuple(sorted(group)) for group in groups.values() if len(group) > 1)


def _alike(source: SetLayout, recipe: RankLayout) -> Iterator[tuple[list[str], Holding, set[Box]]]:
    """Groups the codes that each rank holds alike, and gives a holding and all ranks' boxes."""
    ranks = list({rank.digest: rank for rank in source.ranks}.values())
    catalogs = {rank.catalog.digest: rank.catalog for rank in ranks}.values()
    groups = defaultdict(list)
    for name, wanted in recipe.items():
        if not wanted.is_scales:
            key = tuple(c.holding_of[c.index[name]] if name in c.index else -1 for c in catalogs)
            groups[key].append(name)
    for names in groups.values():
        held = [rank.holding(names[0]) for rank in ranks if names[0] in rank.catalog.index]
        yield names, held[0], {box for each in held for box in each.boxes if box.size}


def _check_whole_rows(source: str, name: str, held: Holding, boxes: set[Box]) -> None:
    """A row's scale depends on all of the row, even if the destination wants only a part.

    The planner checks that the source has the rest of what is needed.
    """
    if held.format and held.format.block[1] == WHOLE:
        for rows in {Box((b.offset[0], 0), (b.extent[0], held.shape[1])) for b in boxes} - boxes:
            if missing := uncovered(rows, boxes):
                raise InputError(
                    f"no rank of source {source!r} holds {missing} of tensor {name!r}, "
                    f"on which the scales of {held.format} depend"
                )


def _cut_and_overlap(held: Holding, boxes: set[Box]) -> bool:
    """Whether some box cuts a block, and some two boxes have elements in common."""
    if len(boxes) < 2:
        return False
    assert held.format is not None
    starts = np.array([box.offset for box in boxes])
    stops, block = starts + [box.extent for box in boxes], held.format.block
    if not ((starts % block).any() or (stops % block)[stops != held.shape].any()):
        return False
    (top, left), (bottom, right) = starts.T, stops.T
    meets = (top[:, None] < bottom) & (left[:, None] < right)
    return int(np.count_nonzero(meets & meets.T)) > len(boxes)


def _with_all_blocks_cut(recipe: RankLayout, names: list[str]) -> RankLayout:
    wanted = dict(recipe.items())
    for name in map(scales_name, names):
        wanted[name] = replace(wanted[name], boxes=(Box((0, 0), wanted[name].shape),))
    return RankLayout.of(wanted)
