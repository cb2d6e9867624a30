"""Intersects the shards into pieces, and groups the pieces by who holds them and who needs them.

`passes.prepare` calls `match`. A **piece** is a box of one class of tensors. Every element that a
destination needs lies in exactly one of the pieces that it is sent. If no source holds some
element, the copy is refused.
"""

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
    CopyRank,
    EqualReplicas,
    can_substitute,
    check_pair,
    dim_order,
    find_equal_replicas,
    reorder,
)
from tensorway.planner.match.tensor_classes import TensorClasses, classify

# Indices into `Matching.ranks`, in rising order. A rank that holds a piece in two overlapping
# shards is listed twice.
RankGroup = tuple[int, ...]


class PieceGroup(NamedTuple):
    """Consecutive rows of the piece table that the same ranks hold and the same ranks need."""

    suppliers: int  # the ranks that hold the pieces, as an index into Matching.rank_groups
    sinks: int  # the ranks that need them, likewise
    first_piece: int
    piece_count: int
    size: int  # bytes on the wire


@dataclass(frozen=True, eq=False)
class Matching:
    """The result of the match pass: what must move, from which ranks, and to which."""

    ranks: list[CopyRank]
    rank_groups: list[RankGroup]
    groups: list[PieceGroup]
    pieces: PieceTable
    class_of: dict[bytes, NDArray[np.int32]]  # each tensor's class, by the catalog's digest
    written: int  # the bytes written to destinations, in their own dtypes

    @property
    def fewest_stages(self) -> int:
        """The stages that any plan needs: a source and its sinks for each group of pieces."""
        return sum(len(self.rank_groups[group.sinks]) + 1 for group in self.groups)


class _Row(NamedTuple):
    tensor_class: int
    wire: DType
    cell: Cell
    size: int


class _ClassBoxes(NamedTuple):
    """The boxes of one class that travel in one dtype, each paired with its rank group."""

    tensor_class: int
    wire: DType
    source: str
    held: list[tuple[Box, int]]
    wanted: list[tuple[Box, int]]


def match(problem: CopyProblem) -> Matching:
    _check_sets(problem)
    classes = classify(problem)
    ranks: list[CopyRank] = []
    sources = find_equal_replicas(problem.sources, False, classes, ranks)
    destinations = find_equal_replicas(problem.destinations, True, classes, ranks)
    matcher = _Matcher(classes)
    holders, wanted_by = _by_class(sources), _by_class(destinations)
    boxes_to_cut = [
        class_boxes
        for number in range(len(classes.size))
        for class_boxes in matcher.boxes_to_cut(number, holders[number], wanted_by[number])
    ]
    check_limit("MAX_COPY_BYTES", MAX_COPY_BYTES, matcher.written, "bytes to copy")
    check_limit("MAX_PIECES", MAX_PIECES, sum(map(_fewest_pieces, boxes_to_cut)), "pieces")
    for class_boxes in boxes_to_cut:
        matcher.cut(class_boxes)
    groups, pieces = matcher.tabulate()
    return Matching(
        ranks, matcher.rank_groups.all, groups, pieces, classes.class_of, matcher.written
    )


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


def _fewest_pieces(class_boxes: _ClassBoxes) -> int:
    """Return a lower bound on the number of pieces, so that a huge copy is refused before cutting.

    It relies on no piece being longer, in any dimension, than the longest box of a source.
    """
    longest = [max(side) for side in zip(*(box.extent for box, _ in class_boxes.held), strict=True)]
    return sum(
        min(
            prod(-(-n // most) for n, most in zip(box.extent, longest, strict=True)),
            len(class_boxes.held),
        )
        for box, _ in (class_boxes.wanted if class_boxes.held else ())
    )


def _by_class(sides: list[EqualReplicas]) -> dict[int, list[EqualReplicas]]:
    found: dict[int, list[EqualReplicas]] = {}
    for replicas in sides:
        for number in replicas.by_class:
            found.setdefault(number, []).append(replicas)
    return found


class _RankGroups:
    """Gives each distinct rank group a number.

    A piece stores only that number, so one that a thousand ranks need costs no more than any other.
    """

    def __init__(self) -> None:
        self.all: list[RankGroup] = []
        self._numbers: dict[RankGroup, int] = {}
        self._of_ranks: dict[tuple[EqualReplicas, tuple[int, ...]], int] = {}
        self._unions: dict[tuple[int, ...], int] = {}

    def of_ranks(self, replicas: EqualReplicas, ranks: list[int]) -> int:
        key = (replicas, tuple(ranks))
        if key not in self._of_ranks:
            members = [first + rank for first in replicas.first_ranks for rank in ranks]
            self._of_ranks[key] = self._number(members)
        return self._of_ranks[key]

    def union(self, numbers: list[int]) -> int:
        if len(numbers) == 1:
            return numbers[0]
        key = tuple(numbers)
        if key not in self._unions:
            self._unions[key] = self._number([rank for n in numbers for rank in self.all[n]])
        return self._unions[key]

    def _number(self, members: list[int]) -> int:
        rank_group = tuple(sorted(members))
        number = self._numbers.setdefault(rank_group, len(self.all))
        if number == len(self.all):
            self.all.append(rank_group)
        return number


class _Matcher:
    def __init__(self, classes: TensorClasses) -> None:
        self.rank_groups = _RankGroups()
        self.written = 0
        self._classes = classes
        self._dims: list[tuple[str, ...]] = []
        self._rows: dict[tuple[int, int], list[_Row]] = {}
        self._row_count = 0

    def boxes_to_cut(
        self, number: int, holders: list[EqualReplicas], wanted_by: list[EqualReplicas]
    ) -> Iterator[_ClassBoxes]:
        reference = holders[0].by_class[number].tensor
        name, count = self._classes.example[number], int(self._classes.size[number])
        self._dims.append(reference.dims)
        by_wire: dict[DType, list[EqualReplicas]] = {}
        for replicas in wanted_by:
            held_by = replicas.by_class[number]
            check_pair(name, holders[0].name, reference, replicas.name, held_by.tensor)
            wire = wire_dtype(reference.dtype, held_by.tensor.dtype)
            by_wire.setdefault(wire, []).append(replicas)
            elements = sum(box.size * len(ranks) for box, ranks in held_by.ranks_of.items())
            copies = count * len(replicas.first_ranks)
            self.written += elements * copies * held_by.tensor.dtype.itemsize
        for wire, sinks in by_wire.items():
            wanted = [replicas.by_class[number].tensor for replicas in sinks]
            able = [
                replicas
                for replicas in holders
                if can_substitute(replicas.by_class[number].tensor, reference, wire, wanted)
            ]
            held, boxes = (list(self._boxes(number, reference, side)) for side in (able, sinks))
            if boxes:
                yield _ClassBoxes(number, wire, holders[0].name, held, boxes)

    def cut(self, class_boxes: _ClassBoxes) -> None:
        number, wire, source, held, wanted = class_boxes
        boxes, rank_group_of = zip(*held, *wanted, strict=True)
        # Stop one cell past the limit, which is enough to refuse the copy.
        found = list(islice(cells(boxes, len(held)), MAX_PIECES + 1 - self._row_count))
        self._row_count += len(found)
        check_limit("MAX_PIECES", MAX_PIECES, self._row_count, "pieces")
        unit = int(self._classes.size[number]) * wire.itemsize
        for cell in found:
            suppliers = [rank_group_of[box] for box in cell.inside if box < len(held)]
            if not suppliers:
                raise InputError(
                    f"no rank of source {source!r} holds {Box(cell.offset, cell.extent)} "
                    f"of tensor {self._classes.example[number]!r}, which a destination needs"
                )
            wanted_by = [rank_group_of[box] for box in cell.inside[len(suppliers) :]]
            key = (self.rank_groups.union(suppliers), self.rank_groups.union(wanted_by))
            row = _Row(number, wire, cell, prod(cell.extent) * unit)
            self._rows.setdefault(key, []).append(row)

    def _boxes(
        self, number: int, reference: Holding, side: list[EqualReplicas]
    ) -> Iterator[tuple[Box, int]]:
        """Yield each distinct box, in the reference's order of dimensions, with its rank group."""
        rank_groups: dict[Box, list[int]] = {}
        for replicas in side:
            held_by = replicas.by_class[number]
            order = dim_order(held_by.tensor, reference) or ()
            in_order = list(order) == sorted(order)
            for box, ranks in held_by.ranks_of.items():
                if not in_order:
                    box = Box(reorder(box.offset, order), reorder(box.extent, order))
                rank_groups.setdefault(box, []).append(self.rank_groups.of_ranks(replicas, ranks))
        return ((box, self.rank_groups.union(numbers)) for box, numbers in rank_groups.items())

    def tabulate(self) -> tuple[list[PieceGroup], PieceTable]:
        groups: list[PieceGroup] = []
        rows: list[_Row] = []
        for (suppliers, sinks), members in sorted(self._rows.items()):
            size = sum(row.size for row in members)
            groups.append(PieceGroup(suppliers, sinks, len(rows), len(members), size))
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
