"""Builds the kernel's table from a plan's pieces and the ranks' mapped memory.

Both backends call it at a plan's first run. The kernel trusts the addresses in a table, so every
piece is checked here against the shard that holds it. Python loops only over pieces, and NumPy
handles all the tensors of a piece at once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorway.backends.kernel.table import ROW, CopyTable, SeamParts
from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_DIMS
from tensorway.core.plans.program import NodePlan, PieceTable
from tensorway.core.plans.run import Picks
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType, can_copy
from tensorway.core.tensors.layout import Holding, RankLayout
from tensorway.core.tensors.memory_map import MemoryMap

_ITEMSIZE = np.array([0, *(dtype.itemsize for dtype in sorted(DType))], np.int64)
_NO_LIMIT = np.iinfo(np.int64).max


@dataclass(frozen=True, eq=False)
class MappedRank:
    """A rank's memory, with the address at which this process sees each segment."""

    layout: RankLayout
    memory: MemoryMap
    bases: Sequence[int]

    @cached_property
    def addresses(self) -> NDArray[np.int64]:
        """The address of each shard's first element."""
        bases = np.array([*self.bases, 0], np.int64)
        return bases.take(self.memory.segment, mode="clip") + self.memory.offset

    def quantizing_rows(
        self, tensors: NDArray[np.intp], shard: int, box: Box
    ) -> NDArray[np.void] | None:
        """Rows that read a box of each tensor, or None unless the kernel must make its codes."""
        return None


class StageMemory(NamedTuple):
    """A SOURCE or SINK stage, with its rank's memory and the run's picks for that rank."""

    program: int
    stage: int
    rank: MappedRank
    picks: Picks


def build_table(
    plan: NodePlan, source: StageMemory, destination: StageMemory | None = None
) -> CopyTable:
    """The table that copies between two stages of a flow, or packs and unpacks one stage.

    It does not depend on `picks.pages`, so it serves every run of the plan on the same memory.
    """
    pieces, numbers = plan.pieces, _pieces_of(plan, source)
    counts = pieces.class_size[pieces.tensor_class[numbers]]
    reading = _SideColumns(plan, source, numbers)
    writing = reading if destination is None else _SideColumns(plan, destination, numbers)
    extents = np.repeat(_padded(pieces.extent[numbers], 1), counts, axis=0)
    rows = np.zeros(len(extents), ROW)
    rows["wire_type"] = np.repeat(pieces.wire[numbers], counts)
    rows["wire_itemsize"] = _ITEMSIZE[rows["wire_type"]]
    rows["size"] = extents.prod(axis=1) * rows["wire_itemsize"]
    rows["start"] = np.cumsum(rows["size"]) - rows["size"]
    for name, side in (("source", reading), ("destination", writing)):
        rows[name] = side.address
        rows[f"{name}_type"] = side.dtype
        rows[f"{name}_itemsize"] = _ITEMSIZE[side.dtype]
        rows[f"{name}_page"][:, : len(side.limits)] = side.page_strides
    _merge_dims(rows, extents, reading.strides, writing.strides)
    for at, made in reading.quantizing:
        made["start"], made["destination"] = rows["start"][at], writing.address[at]
        made["dims"]["destination"][:, :2] = writing.strides[at, 1::-1]
        rows[at] = made
    return CopyTable(rows, tuple(reading.limits), tuple(writing.limits))


def build_seamed_table(
    plan: NodePlan, lower: Sequence[StageMemory], upper: Sequence[StageMemory]
) -> CopyTable:
    """Like `build_table`, for a sink whose pieces are split at a seam between two ranks.

    `lower` has the memory of the stages' own ranks, and `upper` that of the next rank of each set.
    """
    pieces, numbers = plan.pieces, _pieces_of(plan, lower[0])
    parts = [
        build_table(replace(plan, pieces=part), *sides).rows
        for part, sides in zip(pieces.parts, (lower, upper), strict=True)
    ]
    extent = pieces.extent[numbers]
    is_outer = np.arange(extent.shape[1]) < pieces.seam[numbers, :1]
    counts = pieces.class_size[pieces.tensor_class[numbers]]
    line_counts = np.repeat(extent.prod(axis=1, where=is_outer), counts)
    rows = parts[0].copy()
    for column in ("start", "size"):
        rows[column] += parts[1][column]
    lines = np.column_stack([part["size"] // line_counts for part in parts])
    return CopyTable(rows, (), (), SeamParts(parts[0], parts[1], lines))


def _pieces_of(plan: NodePlan, where: StageMemory) -> NDArray[np.int64]:
    """Returns the numbers of the stage's pieces that are not empty."""
    stage = plan.programs[where.program].stage_rows[where.stage]
    numbers = stage.first_piece + np.arange(stage.piece_count)
    return numbers[plan.pieces.extent[numbers].all(axis=1)]


def _padded(columns: NDArray[np.int64], fill: int) -> NDArray[np.int64]:
    padded = np.full((len(columns), MAX_DIMS), fill, np.int64)
    padded[:, : columns.shape[1]] = columns
    return padded


class _SideColumns:
    """The columns of a table that describe its source, or its destination.

    There is a row for each tensor of each piece, and dimensions are in the piece's order.
    """

    def __init__(self, plan: NodePlan, where: StageMemory, numbers: NDArray[np.int64]) -> None:
        program = plan.programs[where.program]
        stage = program.stage_rows[where.stage]
        self._rank, self._picks = where.rank, where.picks
        self._pieces: PieceTable = plan.pieces
        self._class_of = program.bindings[stage.binding].class_of
        self._duplicate = stage.duplicate
        classes = plan.pieces.tensor_class[numbers]
        counts = plan.pieces.class_size[classes]
        total, paged = int(counts.sum()), len(where.picks.paged_dims)
        self.address = np.zeros(total, np.int64)
        self.dtype = np.zeros(total, np.uint8)
        self.strides = np.zeros((total, MAX_DIMS), np.int64)
        self.page_strides = np.zeros((total, paged), np.int64)
        self.limits = [_NO_LIMIT] * paged
        # The numbers of the rows that make codes, with what takes their place.
        self.quantizing: list[tuple[NDArray[np.intp], NDArray[np.void]]] = []
        groups = {number: list(self._by_holding(number)) for number in set(classes.tolist())}
        firsts = np.cumsum(counts) - counts
        for piece, number, first in zip(numbers, classes.tolist(), firsts, strict=True):
            for positions, tensors in groups[number]:
                self._fill(first + positions, piece, tensors)

    def _by_holding(self, tensor_class: int) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
        """Groups a class's tensors by holding, and yields their positions and their numbers.

        A class can have several holdings, because a `select` can make different ones look the same.
        """
        tensors = np.flatnonzero(self._class_of == tensor_class)
        if len(tensors) != self._pieces.class_size[tensor_class]:
            raise InputError("the plan was made for a rank that holds other tensors")
        holdings = self._rank.layout.catalog.holding_of[tensors]
        for holding in set(holdings.tolist()):
            positions = np.flatnonzero(holdings == holding)
            yield positions, tensors[positions]

    def _fill(self, rows: NDArray[np.intp], piece: int, tensors: NDArray[np.intp]) -> None:
        layout = self._rank.layout
        name = layout.catalog.names[tensors[0]]
        holding = layout.holding(name)
        wire = DType(self._pieces.wire[piece])
        if not can_copy(holding.dtype, wire):
            raise InputError(f"tensor {name!r} is {holding.dtype}, which cannot travel as {wire}")
        piece_dims = self._pieces.class_dims[self._pieces.tensor_class[piece]]
        dims = holding.dims or piece_dims
        order = [dims.index(dim) for dim in piece_dims] or list(range(len(holding.shape)))
        box = self._real_box(piece, order, dims)
        number = self._shard_holding(name, holding, box)
        shard, shards = holding.boxes[number], layout.first_shard[tensors] + number
        strides = self._rank.memory.strides[shards, : len(order)]
        inside = np.array(box.offset, np.int64) - np.array(shard.offset, np.int64)
        self.address[rows] = self._rank.addresses[shards] + strides @ inside
        self.dtype[rows] = holding.dtype
        self.strides[rows, : len(order)] = strides[:, order]
        if (made := self._rank.quantizing_rows(tensors, number, box)) is not None:
            self.quantizing.append((rows, made))
        for column, dim in enumerate(self._picks.paged_dims):
            if dim not in dims or box.offset[axis := dims.index(dim)]:
                raise InputError(f"tensor {name!r} cannot be paged along dimension {dim!r}")
            self.page_strides[rows, column] = strides[:, axis]
            room = shard.extent[axis] - box.extent[axis] + 1
            self.limits[column] = min(self.limits[column], room)

    def _real_box(self, piece: int, order: list[int], dims: tuple[str, ...]) -> Box:
        """Returns the piece's box in the rank's own coordinates and order of dimensions."""
        offset, extent = [0] * len(order), [0] * len(order)
        for position, own in enumerate(order):
            offset[own] = int(self._pieces.offset[piece, position])
            extent[own] = int(self._pieces.extent[piece, position])
        for own, dim in enumerate(dims):
            if dim in self._picks.fixed:
                offset[own] = int(self._picks.fixed[dim][offset[own]])
        return Box(tuple(offset), tuple(extent))

    def _shard_holding(self, name: str, holding: Holding, box: Box) -> int:
        found = [number for number, shard in enumerate(holding.boxes) if shard.contains(box)]
        if not 0 <= self._duplicate < len(found):
            raise InputError(f"the plan needs {box} of tensor {name!r}, which the rank lacks")
        return found[self._duplicate]


def _merge_dims(
    rows: NDArray[np.void],
    extents: NDArray[np.int64],
    source: NDArray[np.int64],
    destination: NDArray[np.int64],
) -> None:
    """Fills each row's `dims`, innermost first.

    Two neighbouring dimensions become one if, on both sides, the outer one's stride is the whole
    length of the inner one. That gives the kernel longer runs to copy.
    """
    dims = rows["dims"]
    size, reads, writes = dims["extent"], dims["source"], dims["destination"]
    size[:] = 1
    reads[:, 0], writes[:, 0] = rows["source_itemsize"], rows["destination_itemsize"]
    last = np.zeros(len(rows), np.intp)
    for dim in reversed(range(MAX_DIMS)):
        row = np.flatnonzero(extents[:, dim] > 1)
        if not len(row):
            continue
        inner = (row, last[row])
        joins = (source[row, dim] == reads[inner] * size[inner]) & (
            destination[row, dim] == writes[inner] * size[inner]
        )
        last[row] += ~joins & (size[inner] > 1)
        size[row, last[row]] *= extents[row, dim]
        row = row[~joins]
        reads[row, last[row]], writes[row, last[row]] = source[row, dim], destination[row, dim]
    rows["ndim"] = last + 1
