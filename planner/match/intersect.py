"""Pass 1: intersect the shards, and group the pieces by who can supply and who needs them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorway.core.errors import InputError, listed
from tensorway.core.limits import MAX_DIMS, MAX_RANKS, check_limit
from tensorway.core.plans.problem import CopyProblem
from tensorway.core.plans.program import PieceTable
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType, wire_dtype
from tensorway.core.tensors.layout import Holding
from tensorway.planner.limits import MAX_COPY_BYTES, MAX_PIECES, MAX_PLAN_RANKS
from tensorway.planner.match.cells import Cell, cells
from tensorway.planner.match.holders import (
    Party,
    Twins,
    can_stand_in,
    check_pair,
    dim_order,
    find_twins,
    reorder,
)
from tensorway.planner.match.tensor_classes import Classes, classify

# Parties in order. One that holds a piece in two overlapping shards is there twice.
Crowd = tuple[int, ...]


class Group(NamedTuple):
    """Consecutive rows of the piece table that have the same suppliers and the same sinks."""

    suppliers: int  # an index into Matching.crowds
    sinks: int
    first_piece: int
    piece_count: int
    size: int  # bytes on the wire


@dataclass(frozen=True, eq=False)
class Matching:
    parties: list[Party]
    crowds: list[Crowd]
    groups: list[Group]
    pieces: PieceTable
    class_of: dict[bytes, NDArray[np.int32]]  # by a catalog's digest
    written: int  # bytes, in the destinations' dtypes

    @property
    def fewest_stages(self) -> int:
        """A source and its sinks for each group, before any relay or stripe."""
        return sum(len(self.crowds[group.sinks]) + 1 for group in self.groups)


class _Row(NamedTuple):
    tensor_class: int
    wire: DType
    cell: Cell
    size: int


class _Overlay(NamedTuple):
    """The boxes of one class that travel in one dtype, each with the crowd that has it."""

    tensor_class: int
    wire: DType
    source: str
    held: list[tuple[Box, int]]
    wanted: list[tuple[Box, int]]


def match(problem: CopyProblem) -> Matching:
    _check_sets(problem)
    classes = classify(problem)
    parties: list[Party] = []
    sources = find_twins(problem.sources, False, classes, parties)
    destinations = find_twins(problem.destinations, True, classes, parties)
    matcher = _Matcher(classes)
    holders, needers = _by_class(sources), _by_class(destinations)
    overlays = [
        overlay
        for number in range(len(classes.size))
        for overlay in matcher.overlays(number, holders[number], needers[number])
    ]
    check_limit("MAX_COPY_BYTES", MAX_COPY_BYTES, matcher.written, "bytes to copy")
    check_limit("MAX_PIECES", MAX_PIECES, sum(map(_fewest_pieces, overlays)), "pieces")
    for overlay in overlays:
        matcher.cut(overlay)
    groups, pieces = matcher.tabulate()
    return Matching(parties, matcher.crowds.all, groups, pieces, classes.class_of, matcher.written)


def _check_sets(problem: CopyProblem) -> None:
    if not problem.sources:
        raise InputError("a copy needs a source")
    sets = problem.sources + problem.destinations
    for layout in sets:
        check_limit("MAX_RANKS", MAX_RANKS, len(layout.ranks), f"ranks of {layout.name!r}")
    ranks = sum(len(layout.ranks) for layout in sets)
    check_limit("MAX_PLAN_RANKS", MAX_PLAN_RANKS, ranks, "ranks in one copy")
    counts = Counter(layout.name for layout in problem.destinations)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise InputError(f"destination {listed(repeated)} is named more than once")


def _fewest_pieces(overlay: _Overlay) -> int:
    """No piece is longer, in any dimension, than the longest box that is held."""
    longest = [max(side) for side in zip(*(box.extent for box, _ in overlay.held), strict=True)]
    return sum(
        min(
            prod(-(-n // most) for n, most in zip(box.extent, longest, strict=True)),
            len(overlay.held),
        )
        for box, _ in (overlay.wanted if overlay.held else ())
    )


def _by_class(sides: list[Twins]) -> dict[int, list[Twins]]:
    found: dict[int, list[Twins]] = {}
    for twins in sides:
        for number in twins.by_class:
            found.setdefault(number, []).append(twins)
    return found


class _Crowds:
    """Numbers crowds, so that a piece needed by a thousand ranks costs no more than any other."""

    def __init__(self) -> None:
        self.all: list[Crowd] = []
        self._numbers: dict[Crowd, int] = {}
        self._of_ranks: dict[tuple[Twins, tuple[int, ...]], int] = {}
        self._unions: dict[tuple[int, ...], int] = {}

    def of_ranks(self, twins: Twins, ranks: list[int]) -> int:
        key = (twins, tuple(ranks))
        if key not in self._of_ranks:
            members = [first + rank for first in twins.first_parties for rank in ranks]
            self._of_ranks[key] = self._number(members)
        return self._of_ranks[key]

    def union(self, numbers: list[int]) -> int:
        if len(numbers) == 1:
            return numbers[0]
        key = tuple(numbers)
        if key not in self._unions:
            self._unions[key] = self._number([party for n in numbers for party in self.all[n]])
        return self._unions[key]

    def _number(self, members: list[int]) -> int:
        crowd = tuple(sorted(members))
        number = self._numbers.setdefault(crowd, len(self.all))
        if number == len(self.all):
            self.all.append(crowd)
        return number


class _Matcher:
    def __init__(self, classes: Classes) -> None:
        self.crowds = _Crowds()
        self.written = 0
        self._classes = classes
        self._dims: list[tuple[str, ...]] = []
        self._rows: dict[tuple[int, int], list[_Row]] = {}
        self._row_count = 0

    def overlays(
        self, number: int, holders: list[Twins], needers: list[Twins]
    ) -> Iterator[_Overlay]:
        reference = holders[0].by_class[number].tensor
        name, count = self._classes.example[number], int(self._classes.size[number])
        self._dims.append(reference.dims)
        by_wire: dict[DType, list[Twins]] = {}
        for twins in needers:
            held_by = twins.by_class[number]
            check_pair(name, holders[0].name, reference, twins.name, held_by.tensor)
            by_wire.setdefault(wire_dtype(reference.dtype, held_by.tensor.dtype), []).append(twins)
            elements = sum(box.size * len(ranks) for box, ranks in held_by.ranks_of.items())
            copies = count * len(twins.first_parties)
            self.written += elements * copies * held_by.tensor.dtype.itemsize
        for wire, sinks in by_wire.items():
            wanted = [twins.by_class[number].tensor for twins in sinks]
            able = [
                twins
                for twins in holders
                if can_stand_in(twins.by_class[number].tensor, reference, wire, wanted)
            ]
            held, boxes = (list(self._boxes(number, reference, side)) for side in (able, sinks))
            if boxes:
                yield _Overlay(number, wire, holders[0].name, held, boxes)

    def cut(self, overlay: _Overlay) -> None:
        number, wire, source, held, wanted = overlay
        boxes, crowd_of = zip(*held, *wanted, strict=True)
        # One past the limit is enough to refuse, and nothing more is done for such a class.
        found = list(islice(cells(boxes, len(held)), MAX_PIECES + 1 - self._row_count))
        self._row_count += len(found)
        check_limit("MAX_PIECES", MAX_PIECES, self._row_count, "pieces")
        unit = int(self._classes.size[number]) * wire.itemsize
        for cell in found:
            suppliers = [crowd_of[box] for box in cell.inside if box < len(held)]
            if not suppliers:
                raise InputError(
                    f"no rank of source {source!r} holds {Box(cell.offset, cell.extent)} "
                    f"of tensor {self._classes.example[number]!r}, which a destination needs"
                )
            needers = [crowd_of[box] for box in cell.inside[len(suppliers) :]]
            key = (self.crowds.union(suppliers), self.crowds.union(needers))
            row = _Row(number, wire, cell, prod(cell.extent) * unit)
            self._rows.setdefault(key, []).append(row)

    def _boxes(
        self, number: int, reference: Holding, side: list[Twins]
    ) -> Iterator[tuple[Box, int]]:
        """Each distinct box in the reference's order of dimensions, and the crowd that holds it."""
        crowds: dict[Box, list[int]] = {}
        for twins in side:
            held_by = twins.by_class[number]
            order = dim_order(held_by.tensor, reference) or ()
            in_order = list(order) == sorted(order)
            for box, ranks in held_by.ranks_of.items():
                if not in_order:
                    box = Box(reorder(box.offset, order), reorder(box.extent, order))
                crowds.setdefault(box, []).append(self.crowds.of_ranks(twins, ranks))
        return ((box, self.crowds.union(numbers)) for box, numbers in crowds.items())

    def tabulate(self) -> tuple[list[Group], PieceTable]:
        groups: list[Group] = []
        rows: list[_Row] = []
        for (suppliers, sinks), members in sorted(self._rows.items()):
            size = sum(row.size for row in members)
            groups.append(Group(suppliers, sinks, len(rows), len(members), size))
            rows += sorted(members, key=lambda row: -row.wire.itemsize)
        zeros, ones = (0,) * MAX_DIMS, (1,) * MAX_DIMS
        offsets = [(row.cell.offset + zeros)[:MAX_DIMS] for row in rows]
        extents = [(row.cell.extent + ones)[:MAX_DIMS] for row in rows]
        return groups, PieceTable(
            np.array([row.tensor_class for row in rows], np.int32),
            np.array([row.wire for row in rows], np.uint8),
            np.array(offsets, np.int64).reshape(-1, MAX_DIMS),
            np.array(extents, np.int64).reshape(-1, MAX_DIMS),
            self._classes.size,
            tuple(self._dims),
            np.zeros((len(rows), 2), np.int64),
        )
