"""Decides whether a copy must quantise its source, and gives that source as the planner sees it.

Only a copy's first source is ever quantised. Any other must hold the tensors in the wanted format
already.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

from tensorway.coordinator.registry.structure import Groups, Structure
from tensorway.coordinator.resolve.selection import Names
from tensorway.core.errors import InputError
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.layout import RankLayout, SetLayout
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
    distinct = {rank.digest: rank for rank in layout.ranks}
    views = {digest: view_of(rank, recipe) for digest, rank in distinct.items()}
    viewed = SetLayout(layout.name, tuple(views[r.digest] for r in layout.ranks), layout.devices)
    _check_whole_rows(viewed, recipe)
    ties = _ties_of_view(source.ties, recipe)
    return Quantizing(recipe, Structure(viewed, viewed.digest, ties, source.overlaps))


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


def _check_whole_rows(source: SetLayout, recipe: RankLayout) -> None:
    """A row's scale depends on all of the row, even if the destination wants only a part.

    The planner checks that the source has the rest of what is needed.
    """
    by_row = [
        name
        for name, wanted in recipe.items()
        if wanted.format and wanted.format.block[1] == WHOLE and not wanted.is_scales
    ]
    ranks = list({rank.digest: rank for rank in source.ranks}.values()) if by_row else []
    catalogs = {rank.catalog.digest: rank.catalog for rank in ranks}.values()
    examples = {
        tuple(c.holding_of[c.index[name]] if name in c.index else -1 for c in catalogs): name
        for name in by_row
    }
    for name in examples.values():
        held = [rank.holding(name) for rank in ranks if name in rank.catalog.index]
        boxes, width = {box for each in held for box in each.boxes if box.size}, held[0].shape[1]
        for rows in {Box((b.offset[0], 0), (b.extent[0], width)) for b in boxes} - boxes:
            if missing := uncovered(rows, boxes):
                raise InputError(
                    f"no rank of source {source.name!r} holds {missing} of tensor {name!r}, "
                    f"on which the scales of {held[0].format} depend"
                )
