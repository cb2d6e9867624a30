"""Turns a request's `select`s into layouts for the planner and indices for the workers.

A dimension that no rank splits is *paged*: the planner sees one page of it, so one plan serves
every list. A dimension that some rank splits is *fixed*: the list changes who sends to whom, so
the planner sees the layouts as they are after selecting.
"""

import fnmatch
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorway.core.errors import InputError, listed
from tensorway.core.limits import MAX_SELECTED_DIMS, MAX_SELECTED_INDICES, check_limit
from tensorway.core.plans.run import Picks, page_grid
from tensorway.core.plans.spans import SpannedPages, cut_into_units
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.layout import Holding, RankLayout, SetLayout, digest_of
from tensorway.core.tensors.quantized import codes_name, scales_name
from tensorway.protos import requests_pb2 as pb
from tensorway.protos.convert.page_requests import span_of

Indices = NDArray[np.int64]
Names = frozenset[str] | None


@dataclass(frozen=True)
class Selected:
    source: SetLayout
    destination: SetLayout
    source_picks: Picks
    destination_picks: Picks
    variant: bytes
    sizes: Mapping[str, tuple[int, int]]  # of each selected dimension, on each side
    unit: int = 0  # the length of each "page" of a span

    @property
    def pages(self) -> int:
        return len(self.source_picks.pages)


class _Dim(NamedTuple):
    sizes: frozenset[int]
    split: bool


def selected_names(source: pb.Selection, wanted: pb.Selection, destination: SetLayout) -> Names:
    """Gives the names of the tensors to copy, or None for all of the destination's."""
    named = {
        matching_names(destination, tuple(side.tensors.names))
        for side in (source, wanted)
        if side.HasField("tensors")
    }
    if len(named) > 1:
        only_one_side = sorted(frozenset.symmetric_difference(*named))
        raise InputError(f"the two sides select different tensors: {listed(only_one_side)}")
    return named.pop() if named else None


def select(
    source: SetLayout,
    from_source: pb.Selection,
    destination: SetLayout,
    wanted: pb.Selection,
    names: Names,
) -> Selected | None:
    """Gives the layouts and indices of a copy of selected indices, or None if it is empty."""
    if from_source.HasField("span") or wanted.HasField("span"):
        return _select_span(source, from_source, destination, wanted, names)
    dims = sorted({each.dim for each in (*from_source.dims, *wanted.dims)})
    check_limit("MAX_SELECTED_DIMS", MAX_SELECTED_DIMS, len(dims), "selected dimensions")
    tensors = _all_names(destination) if names is None else names
    reads, writes, sizes, fixed = {}, {}, {}, []
    # Every name is checked first. A misspelt one would otherwise show as lists of unequal length.
    described = {dim: [_describe(x, tensors, dim) for x in (destination, source)] for dim in dims}
    for dim, (written, read) in described.items():
        reads[dim] = _indices(source.name, from_source, dim, read)
        writes[dim] = _indices(destination.name, wanted, dim, written)
        _check_pairing(dim, source.name, reads[dim], destination.name, writes[dim])
        sizes[dim] = min(read.sizes), min(written.sizes)
        if read.split or written.split:
            fixed.append(dim)
    count = prod(map(len, reads.values()))
    check_limit("MAX_SELECTED_INDICES", MAX_SELECTED_INDICES, count, "selected indices")
    if count == 0:
        return None
    if source is destination:
        _check_apart(source.name, reads, writes)
    paged = tuple(dim for dim in dims if dim not in fixed)
    lists = [tuple((dim, side[dim].tobytes()) for dim in fixed) for side in (reads, writes)]
    one_page = tuple((dim, 1) for dim in paged)
    return Selected(
        _project(source, one_page, lists[0]),
        _project(destination, one_page, lists[1]),
        _picks(reads, fixed, paged),
        _picks(writes, fixed, paged),
        digest_of(repr((paged, lists)).encode()),
        sizes,
    )


def _select_span(
    source: SetLayout,
    from_source: pb.Selection,
    destination: SetLayout,
    wanted: pb.Selection,
    names: Names,
) -> Selected | None:
    """The planner sees one unit of one page. Both of those dimensions are paged."""
    selections = from_source, wanted
    along = {side.span.dim for side in selections if side.HasField("span")}
    pages = {each.dim for side in selections for each in side.dims}
    if len(along) != 1 or len(pages) != 1 or along == pages:
        raise InputError(
            f"a span lays the pages of one dimension along another, the same on both sides, "
            f"not {listed(sorted(pages))} along {listed(sorted(along))}"
        )
    paged = page, dim = pages.pop(), along.pop()
    tensors = _all_names(destination) if names is None else names
    sides, counts = [], []
    for layout, selection in zip((source, destination), selections, strict=True):
        outer, inner = (_describe(layout, tensors, each) for each in paged)
        if outer.split or inner.split:
            raise InputError(f"the ranks of {layout.name} split {page!r} or {dim!r}: no span fits")
        if len(inner.sizes) > 1:
            raise InputError(f"the tensors of {layout.name} differ in the size of {dim!r}")
        indices = _indices(layout.name, selection, page, outer)
        sides.append(SpannedPages(layout.name, indices, min(inner.sizes), *span_of(selection)))
        counts.append(min(outer.sizes))
    read, written = sides
    _check_unrepeated(page, destination.name, written.pages)
    units = cut_into_units(dim, read, written)
    if not len(units.reads):
        return None
    if source is destination:
        _check_apart(source.name, {page: read.pages}, {page: written.pages})
    one_unit = (page, 1), (dim, units.size)
    return Selected(
        _project(source, one_unit, ()),
        _project(destination, one_unit, ()),
        Picks({}, paged, units.reads),
        Picks({}, paged, units.writes),
        digest_of(repr(one_unit).encode()),
        {page: (counts[0], counts[1]), dim: (read.page_size, written.page_size)},
        units.size,
    )


def selected_boxes(holding: Holding, picks: Picks) -> Iterator[tuple[int, Box]]:
    """Gives the selected parts of each shard, in the tensor's own coordinates."""
    lists = {**picks.fixed, **dict(zip(picks.paged_dims, picks.pages.T, strict=True))}
    lists = {dim: np.unique(indices) for dim, indices in lists.items()}
    for shard, box in enumerate(holding.boxes):
        spans = [
            [(int(lists[dim][first]), length) for first, length in _runs(lists[dim], at, n)]
            if dim in lists
            else [(at, n)]
            for dim, at, n in zip(holding.dims, *box, strict=True)
        ]
        for corner in itertools.product(*spans) if box.size else ():
            yield shard, Box(*zip(*corner, strict=True))


@lru_cache(1024)
def matching_names(destination: SetLayout, patterns: tuple[str, ...]) -> frozenset[str]:
    held = destination.tensors
    known = {name: None for name, holding in held.items() if not holding.is_scales}
    found = {p: [p] if p in known else fnmatch.filter(known, p) for p in patterns}
    if missing := [pattern for pattern, names in found.items() if not names]:
        raise InputError(f"{destination.name} has no tensor {listed(missing)}")
    names = frozenset(itertools.chain.from_iterable(found.values()))
    # Codes mean nothing without their scales.
    return names | {scales_name(name) for name in names if held[name].format}


@lru_cache(256)
def _all_names(layout: SetLayout) -> frozenset[str]:
    return frozenset(layout.tensors)


@lru_cache(1024)
def _describe(layout: SetLayout, tensors: frozenset[str], dim: str) -> _Dim:
    if missing := sorted(tensors - layout.tensors.keys()):
        raise InputError(f"{layout.name} lacks the tensors {listed(missing)}")
    sizes, split = set(), False
    for rank in layout.ranks:
        examples = {holding: name for name, holding in rank.items() if name in tensors}
        for holding, name in examples.items():
            if holding.format:
                raise InputError(
                    f"tensor {codes_name(name)!r} of {layout.name} is quantised, so it is copied "
                    f"whole: {dim!r} cannot be selected"
                )
            if dim not in holding.dims:
                known = listed(holding.dims) or "not named: give Shard(..., dims=...)"
                raise InputError(
                    f"unknown dimension {dim!r}: those of tensor {name!r} of {layout.name} "
                    f"are {known}"
                )
            axis = holding.dims.index(dim)
            sizes.add(holding.shape[axis])
            split |= any(b.size and b.extent[axis] < holding.shape[axis] for b in holding.boxes)
    return _Dim(frozenset(sizes or {0}), split)


def _indices(name: str, selection: pb.Selection, dim: str, described: _Dim) -> Indices:
    chosen = next((each for each in selection.dims if each.dim == dim), pb.DimSelection())
    size = min(described.sizes)
    if chosen.HasField("indices"):
        indices = np.frombuffer(chosen.indices, np.int64)
        outside = indices[indices.view(np.uint64) >= size]
        if len(outside):
            raise InputError(f"{dim} {outside[0]} is out of range: {name} has {size}")
        return indices
    if len(described.sizes) > 1:
        raise InputError(f"the tensors of {name} differ in the size of {dim!r}: select with a list")
    start, stop, step = (
        getattr(chosen.slice, part) if chosen.slice.HasField(part) else None
        for part in ("start", "stop", "step")
    )
    if step == 0 or any(bound is not None and abs(bound) > size for bound in (start, stop)):
        raise InputError(f"{dim} slice({start}, {stop}, {step}) is out of range: {name} has {size}")
    span = range(size)[start:stop:step]
    check_limit("MAX_SELECTED_INDICES", MAX_SELECTED_INDICES, len(span), "selected indices")
    return np.arange(span.start, span.stop, span.step, dtype=np.int64)


def _check_pairing(
    dim: str, source: str, read: Indices, destination: str, written: Indices
) -> None:
    if len(read) != len(written):
        raise InputError(
            f"the {dim!r} lists are of unequal length: {len(read)} of {source}, "
            f"{len(written)} of {destination}"
        )
    _check_unrepeated(dim, destination, written)


def _check_unrepeated(dim: str, destination: str, written: Indices) -> None:
    ordered = np.sort(written)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if len(repeated):
        raise InputError(f"{dim} {repeated[0]} of {destination} is repeated")


def _check_apart(name: str, reads: Mapping[str, Indices], writes: Mapping[str, Indices]) -> None:
    shared = {dim: np.intersect1d(reads[dim], writes[dim]) for dim in reads}
    if all(map(len, shared.values())):
        where = ", ".join(f"{dim} {indices[0]}" for dim, indices in shared.items())
        raise InputError(f"{where} of {name} would be both read and written: they overlap")


def _picks(lists: Mapping[str, Indices], fixed: list[str], paged: tuple[str, ...]) -> Picks:
    kept = {dim: lists[dim] for dim in fixed}
    return Picks(kept, paged, page_grid([lists[dim] for dim in paged])) if paged else Picks(kept)


@lru_cache(256)
def _project(
    layout: SetLayout, paged: tuple[tuple[str, int], ...], fixed: tuple[tuple[str, bytes], ...]
) -> SetLayout:
    """Gives the layout as the planner sees it: one page long, and cut to the fixed indices."""
    lists = {dim: np.frombuffer(indices, np.int64) for dim, indices in fixed}
    lists |= {dim: np.arange(length, dtype=np.int64) for dim, length in paged}
    ranks = (
        RankLayout(rank.catalog, tuple(_project_holding(each, lists) for each in rank.holdings))
        for rank in layout.ranks
    )
    return SetLayout(layout.name, tuple(ranks), layout.devices)


def _project_holding(holding: Holding, lists: Mapping[str, Indices]) -> Holding:
    if not lists.keys() <= set(holding.dims):
        return holding  # this tensor is not being copied
    boxes = []
    for box in holding.boxes:
        spans = [
            _runs(lists[dim], at, n) if dim in lists else [(at, n)]
            for dim, at, n in zip(holding.dims, *box, strict=True)
        ]
        boxes += [Box(*zip(*corner, strict=True)) for corner in itertools.product(*spans)]
    shape = zip(holding.dims, holding.shape, strict=True)
    sizes = tuple(len(lists[dim]) if dim in lists else size for dim, size in shape)
    return Holding(holding.dtype, sizes, tuple(boxes), holding.dims)


def _runs(indices: Indices, offset: int, extent: int) -> list[tuple[int, int]]:
    """Finds the stretches of `indices` that count up by one inside a shard.

    Gives each one's position in the list, and its length.
    """
    inside = np.flatnonzero((indices >= offset) & (indices < offset + extent))
    jumps = np.flatnonzero((np.diff(inside) != 1) | (np.diff(indices[inside]) != 1)) + 1
    return [(int(run[0]), len(run)) for run in np.split(inside, jumps) if len(run)]
