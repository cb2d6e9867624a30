"""Intersects the shards into pieces, and groups the pieces by who holds them and who needs them.

`replicas` calls `intersect`. A **piece** is a box of one class of tensors. Every element that a
destination needs lies in exactly one of the pieces that it is sent. If no source holds some
element, the copy is refused.
"""

from collections import Counter
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_DIMS, check_limit
from tensorway.core.plans.problem import CopyProblem
from tensorway.core.plans.program import PieceTable
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType, wire_dtype
from tensorway.core.tensors.layout import Holding
from tensorway.planner.arrays import Ints, columns_of, distinct, starts_of
from tensorway.planner.limits import MAX_COPY_BYTES, MAX_PIECES
from tensorway.planner.match.cells import Cells, cut_into_cells
from tensorway.planner.match.holders import (
    SetHolders,
    can_substitute,
    check_pair,
    dim_order,
    find_holders,
    reorder,
)
from tensorway.planner.match.matching import PieceGroups, RankGroup
from tensorway.planner.match.tensor_classes import TensorClasses, classify


class Intersection(NamedTuple):
    """The parts of a `Matching` that depend only on what each rank holds."""

    rank_groups: list[RankGroup]
    groups: PieceGroups
    pieces: PieceTable
    class_of: dict[bytes, NDArray[np.int32]]
    written: list[int]  # for each destination


class _ClassBoxes(NamedTuple):
    """The boxes of one class that travel in one dtype, each paired with its rank group."""

    tensor_class: int
    wire: DType
    source: str
    held: list[tuple[Box, int]]
    wanted: list[tuple[Box, int]]


def intersect(problem: CopyProblem) -> Intersection:
    classes = classify(problem)
    sets = find_holders(problem.sources + problem.destinations, classes)
    sources, destinations = sets[: len(problem.sources)], sets[len(problem.sources) :]
    matcher = _Matcher(classes)
    holders, wanted_by = _by_class(sources), _by_class(destinations)
    boxes_to_cut = [
        class_boxes
        for number in range(len(classes.size))
        for class_boxes in matcher.boxes_to_cut(number, holders[number], wanted_by[number])
    ]
    check_limit("MAX_COPY_BYTES", MAX_COPY_BYTES, matcher.written.total(), "bytes to copy")
    check_limit("MAX_PIECES", MAX_PIECES, sum(map(_fewest_pieces, boxes_to_cut)), "pieces")
    groups, pieces = matcher.cut(boxes_to_cut)
    written = [matcher.written[each] for each in destinations]
    return Intersection(matcher.rank_groups.all, groups, pieces, classes.class_of, written)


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


def _by_class(sides: list[SetHolders]) -> dict[int, list[SetHolders]]:
    found: dict[int, list[SetHolders]] = {}
    for one_set in sides:
        for number in one_set.by_class:
            found.setdefault(number, []).append(one_set)
    return found


class _RankGroups:
    """Gives each distinct rank group a number.

    A piece stores only that number, so one that a thousand ranks need costs no more than any other.
    """

    def __init__(self) -> None:
        self.all: list[RankGroup] = []
        self._numbers: dict[RankGroup, int] = {}
        self._unions: dict[tuple[int, ...], int] = {}

    def of_ranks(self, held: SetHolders, ranks: list[int]) -> int:
        return self._number([held.first_rank + rank for rank in ranks])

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
        self.written: Counter[SetHolders] = Counter()
        self._classes = classes
        self._dims: list[tuple[str, ...]] = []

    def boxes_to_cut(
        self, number: int, holders: list[SetHolders], wanted_by: list[SetHolders]
    ) -> Iterator[_ClassBoxes]:
        reference = holders[0].by_class[number].tensor
        name, count = self._classes.example[number], int(self._classes.size[number])
        self._dims.append(reference.dims)
        by_wire: dict[DType, list[SetHolders]] = {}
        for one_set in wanted_by:
            held_by = one_set.by_class[number]
            check_pair(name, holders[0].name, reference, one_set.name, held_by.tensor)
            wire = wire_dtype(reference.dtype, held_by.tensor.dtype)
            by_wire.setdefault(wire, []).append(one_set)
            elements = sum(box.size * len(ranks) for box, ranks in held_by.ranks_of.items())
            self.written[one_set] += elements * count * held_by.tensor.dtype.itemsize
        for wire, sinks in by_wire.items():
            wanted = [one_set.by_class[number].tensor for one_set in sinks]
            able = [
                one_set
                for one_set in holders
                if can_substitute(one_set.by_class[number].tensor, reference, wire, wanted)
            ]
            held, boxes = (list(self._boxes(number, reference, side)) for side in (able, sinks))
            if boxes:
                yield _ClassBoxes(number, wire, holders[0].name, held, boxes)

    def cut(self, spaces: list[_ClassBoxes]) -> tuple[PieceGroups, PieceTable]:
        """Cut the boxes of all the classes at once, and make a piece of each cell."""
        ndim = max([1, *(len(each.wanted[0][0].offset) for each in spaces)])
        zeros, ones = (0,) * ndim, (1,) * ndim
        rows = [
            (
                space,
                is_wanted,
                rank_group,
                *(box.offset + zeros)[:ndim],
                *(box.extent + ones)[:ndim],
            )
            for space, each in enumerate(spaces)
            for is_wanted, side in enumerate((each.held, each.wanted))
            for box, rank_group in side
        ]
        boxes = columns_of(rows, 3 + 2 * ndim)
        (space, side, rank_group), offset, extent = np.split(boxes, [3, 3 + ndim])
        cells = cut_into_cells(space, offset.T, extent.T, side == 1)
        # Each cell has two runs in `cells.box`: the boxes that hold it, and those that need it.
        runs = np.bincount(2 * cells.cell + side[cells.box], minlength=2 * len(cells.space))
        if not runs.all():
            raise self._not_held(spaces, cells, int(np.argmin(runs)) // 2)
        suppliers, sinks = self._unions(rank_group[cells.box], runs).reshape(-1, 2).T
        return self._tabulate(spaces, cells, suppliers, sinks)

    def _not_held(self, spaces: list[_ClassBoxes], cells: Cells, cell: int) -> InputError:
        space = spaces[cells.space[cell]]
        ndim = len(space.wanted[0][0].offset)
        box = Box(*(tuple(side[cell, :ndim].tolist()) for side in (cells.offset, cells.extent)))
        return InputError(
            f"no rank of source {space.source!r} holds {box} "
            f"of tensor {self._classes.example[space.tensor_class]!r}, which a destination needs"
        )

    def _unions(self, rank_groups: Ints, runs: Ints) -> Ints:
        """Return the union of each run of rank groups. `runs` has their lengths."""
        starts = starts_of(runs)[:-1]
        unions, several = rank_groups[starts], np.flatnonzero(runs > 1)
        unions[several] = [
            self.rank_groups.union(rank_groups[start : start + count].tolist())
            for start, count in zip(starts[several].tolist(), runs[several].tolist(), strict=True)
        ]
        return unions

    def _boxes(
        self, number: int, reference: Holding, side: list[SetHolders]
    ) -> Iterator[tuple[Box, int]]:
        """Yield each distinct box, in the reference's order of dimensions, with its rank group."""
        rank_groups: dict[Box, list[int]] = {}
        for one_set in side:
            held_by = one_set.by_class[number]
            order = dim_order(held_by.tensor, reference) or ()
            in_order = list(order) == sorted(order)
            for box, ranks in held_by.ranks_of.items():
                if not in_order:
                    box = Box(reorder(box.offset, order), reorder(box.extent, order))
                rank_groups.setdefault(box, []).append(self.rank_groups.of_ranks(one_set, ranks))
        return ((box, self.rank_groups.union(numbers)) for box, numbers in rank_groups.items())

    def _tabulate(
        self, spaces: list[_ClassBoxes], cells: Cells, suppliers: Ints, sinks: Ints
    ) -> tuple[PieceGroups, PieceTable]:
        kinds = [(each.tensor_class, each.wire, each.wire.itemsize) for each in spaces]
        tensor_class, wire, itemsize = columns_of(kinds, 3)[:, cells.space]
        size = cells.extent.prod(axis=1) * self._classes.size[tensor_class] * itemsize
        example, group = distinct(suppliers, sinks)
        order, counts = np.lexsort((-itemsize, group)), np.bincount(group)
        first = starts_of(counts)
        groups = PieceGroups(
            suppliers[example],
            sinks[example],
            first[:-1],
            counts,
            np.diff(starts_of(size[order])[first]),
        )
        padding = ((0, 0), (0, MAX_DIMS - cells.offset.shape[1]))
        return groups, PieceTable(
            tensor_class[order].astype(np.int32),
            wire[order].astype(np.uint8),
            np.pad(cells.offset[order], padding),
            np.pad(cells.extent[order], padding, constant_values=1),
            self._classes.size,
            tuple(self._dims),
            np.zeros((len(order), 2), np.int64),
        )
