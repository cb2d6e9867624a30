"""Checks that a plan writes every destination byte once, from the right source byte.

`checks.verify` calls `check_contents` after it has shown that every flow is a tree. It remains to
show that all stages of a flow mean the same pieces, that each source holds what it reads, and that
the pieces written to each destination cover its shards exactly.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from tensorway.core.plans.problem import CopyProblem
from tensorway.core.plans.program import Binding, NodePlan, PieceTable, Program, Role, Stage
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType, wire_dtype
from tensorway.core.tensors.layout import Holding, RankLayout
from tensorway.planner.analysis.wiring import InvalidPlanError, Wiring, require


class _Piece(NamedTuple):
    tensor_class: int
    wire: int
    offset: tuple[int, ...]
    extent: tuple[int, ...]
    tensors: int
    dims: tuple[str, ...]
    seam: tuple[int, ...]

    def part(self, is_upper: bool) -> "_Piece":
        """Return the part above the seam, for the next rank, or below it, for the sink's own."""
        (dim, length), offset, extent = self.seam, list(self.offset), list(self.extent)
        if dim:
            require(
                0 < dim < len(extent) and 0 < length < extent[dim], "a seam lies outside its piece"
            )
            offset[dim] += length if is_upper else 0
            extent[dim] = extent[dim] - length if is_upper else length
        return self._replace(offset=tuple(offset), extent=tuple(extent))


_RankKey = tuple[str, int, bool]  # a set, a rank, and whether it is a destination
# How a rank uses a stream: the stream's number, the stage's `duplicate`, and whether the rank takes
# the part above the seams.
_Use = tuple[int, int, bool]
_Spans = defaultdict[_Use, list[tuple[int, int]]]  # the ranges of the stream's bytes for each use


def check_contents(problem: CopyProblem, nodes: Mapping[str, NodePlan], wiring: Wiring) -> None:
    checker = _Checker(problem)
    streams = [
        stream
        for plan in nodes.values()
        for program in plan.programs
        for stream in checker.check_program(plan.pieces, program)
    ]
    stream = np.array(streams, np.int64)
    carried = set(zip(wiring.stages["flow"][stream >= 0], stream[stream >= 0], strict=True))
    require(len(dict(carried)) == len(carried), "the stages of a flow disagree on its pieces")
    checker.check_ranks()


class _Checker:
    def __init__(self, problem: CopyProblem) -> None:
        self._problem = problem
        self._ranks = {
            (layout.name, number, is_destination): rank
            for is_destination, sets in ((False, problem.sources), (True, problem.destinations))
            for layout in sets
            for number, rank in enumerate(zip(layout.ranks, layout.devices, strict=True))
        }
        self._bindings: dict[_RankKey, Binding] = {}
        self._bindings_below: dict[_RankKey, Binding] = {}
        self._spans: defaultdict[_RankKey, _Spans] = defaultdict(lambda: defaultdict(list))
        self._numbers: dict[tuple[_Piece, ...], int] = {}
        self._streams: list[tuple[_Piece, ...]] = []
        self._sizes: list[int] = []
        self._in_table: dict[tuple[PieceTable, int, int], int] = {}
        self._members: dict[int, list[str]] = {}
        self._checked: set[object] = set()

    def check_program(self, table: PieceTable, program: Program) -> list[int]:
        """Check a program's stages, and return the number of each one's stream, or -1 for a relay.

        Streams with equal pieces get the same number, even on different nodes.
        """
        streams = []
        ranks = [self._bind(program, binding) for binding in program.bindings]
        # `Program.stage_rows` is cached, and the verifier must check the table as it is now.
        for stage in map(Stage._make, program.stages.tolist()):
            if stage.role == Role.RELAY:
                streams.append(-1)
                continue
            stream = self._stream(table, stage.first_piece, stage.piece_count)
            streams.append(stream)
            require(0 <= stage.binding < len(ranks), "a stage has no binding")
            writes = program.bindings[stage.binding].is_destination
            require(writes == (stage.role == Role.SINK), "a stage is bound to the wrong side")
            require(stage.stop <= self._sizes[stream], "a flow runs past its pieces")
            rank, span = ranks[stage.binding], (stage.start, stage.stop)
            self._spans[rank][stream, stage.duplicate, False].append(span)
            if writes and self._streams[stream][0].seam[0]:
                self._spans[self._next_rank(rank)][stream, stage.duplicate, True].append(span)
        return streams

    def check_ranks(self) -> None:
        for key, (rank, _) in self._ranks.items():
            name, number, is_destination = key
            who, spans = f"rank {number} of {name!r}", self._spans[key]
            for (stream, *_), parts in spans.items() if is_destination else ():
                starts, stops = zip(*sorted(parts), strict=True)
                tiled = (*starts, self._sizes[stream]) == (0, *stops)
                require(tiled, f"{who} gets some bytes twice or never")
            bindings = [x[key] for x in (self._bindings, self._bindings_below) if key in x]
            for binding in bindings:
                self._check_rank(who, rank, binding, frozenset(spans))
            if is_destination and not bindings:
                self._check_untouched(who, rank, rank.catalog.names)

    def _bind(self, program: Program, binding: Binding) -> _RankKey:
        key = (binding.set_name, binding.rank, binding.is_destination)
        _, device = self._ranks.get(key, (None, None))
        if key in self._bindings or device != program.device:
            who = f"rank {binding.rank} of {binding.set_name!r}"
            raise InvalidPlanError(
                f"{program.device} binds {who}, which is elsewhere or already bound"
            )
        self._bindings[key] = binding
        return key

    def _next_rank(self, below: _RankKey) -> _RankKey:
        above = (below[0], below[1] + 1, True)
        require(above in self._ranks, "a seam has no rank above it")
        (_, first), (_, second) = self._ranks[below], self._ranks[above]
        shared = first.node == second.node and not (first.is_gpu or second.is_gpu)
        require(shared, "the ranks at a seam have different workers")
        self._bindings_below[above] = self._bindings[below]
        return above

    def _stream(self, table: PieceTable, first: int, count: int) -> int:
        if (table, first, count) not in self._in_table:
            require(0 <= first <= first + count <= len(table.wire), "a stage's pieces are missing")
            columns = (table.tensor_class, table.wire, table.offset, table.extent, table.seam)
            rows = zip(*(column[first : first + count].tolist() for column in columns), strict=True)
            pieces = tuple(
                _Piece(
                    n,
                    wire,
                    (*at,),
                    (*size,),
                    int(table.class_size[n]),
                    table.class_dims[n],
                    (*seam,),
                )
                for n, wire, at, size, seam in rows
            )
            if pieces not in self._numbers:
                widths = [DType(piece.wire).itemsize for piece in pieces]
                require(widths == sorted(widths, reverse=True), "elements would be misaligned")
                require(len({p.seam[0] > 0 for p in pieces}) < 2, "only some pieces have seams")
                self._numbers[pieces] = len(self._streams)
                self._streams.append(pieces)
                elements = (piece.tensors * prod(piece.extent) for piece in pieces)
                self._sizes.append(sum(n * w for n, w in zip(elements, widths, strict=True)))
            self._in_table[table, first, count] = self._numbers[pieces]
        return self._in_table[table, first, count]

    def _check_rank(
        self, who: str, rank: RankLayout, binding: Binding, uses: frozenset[_Use]
    ) -> None:
        key = (rank.digest, binding.is_destination, binding.class_of.tobytes(), uses)
        if key in self._checked:
            return
        self._checked.add(key)
        members = self._class_members(who, rank, binding)
        written: defaultdict[tuple[int, int], list[Box]] = defaultdict(list)
        for stream, duplicate, is_upper in uses:
            for piece in self._streams[stream]:
                names = members.get(piece.tensor_class, [])
                require(len(names) == piece.tensors, f"{who} lacks tensors that it is to copy")
                holding = rank.holding(names[0])
                self._check_types(who, names[0], holding, piece, binding.is_destination)
                box = _box_in(holding, piece.part(is_upper) if binding.is_destination else piece)
                shards = [n for n, shard in enumerate(holding.boxes) if shard.contains(box)]
                require(0 <= duplicate < len(shards), f"{who} does not hold {box} of {names[0]!r}")
                written[piece.tensor_class, shards[duplicate]].append(box)
        if not binding.is_destination:
            return
        self._check_untouched(who, rank, members.pop(-1, []))
        for number, names in members.items():
            require(all(map(self._is_copied, names)), f"{who} gets a tensor that is not copied")
            for shard, box in enumerate(rank.holding(names[0]).boxes):
                exact = _corners(written[number, shard]) == _corners([box])
                require(exact, f"{who} gets part of {box} of {names[0]!r} twice or never")

    def _class_members(self, who: str, rank: RankLayout, binding: Binding) -> dict[int, list[str]]:
        require(len(binding.class_of) == len(rank.catalog.names), f"{who} has other tensors")
        members: dict[int, list[str]] = {}
        for name, number in zip(rank.catalog.names, binding.class_of.tolist(), strict=True):
            members.setdefault(number, []).append(name)
        classed = binding.class_of >= 0
        kinds = set(zip(binding.class_of[classed], rank.catalog.holding_of[classed], strict=True))
        require(
            len(dict(kinds)) == len(kinds),
            f"{who} holds the tensors of one class in different ways",
        )
        for number, names in members.items():
            agreed = number < 0 or self._members.setdefault(number, names) == names
            require(agreed, f"{who} puts other tensors in a class than its peers do")
        return members

    def _check_types(
        self, who: str, name: str, holding: Holding, piece: _Piece, is_destination: bool
    ) -> None:
        origin = next(s.tensors[name] for s in self._problem.sources if name in s.tensors)
        require(piece.dims == origin.dims, f"the dimensions of {name!r} are paired wrongly")
        if is_destination:
            right = piece.wire == wire_dtype(origin.dtype, holding.dtype)
        else:
            right = holding.dtype in (origin.dtype, piece.wire)
        require(right, f"{name!r} passes {who} in the wrong dtype")

    def _check_untouched(self, who: str, rank: RankLayout, names: Iterable[str]) -> None:
        for name in filter(self._is_copied, names):
            empty = not any(box.size for box in rank.holding(name).boxes)
            require(empty, f"{who} never gets {name!r}")

    def _is_copied(self, name: str) -> bool:
        return self._problem.names is None or name in self._problem.names


def _box_in(holding: Holding, piece: _Piece) -> Box:
    ndim = len(holding.shape)
    require(prod(piece.extent[ndim:]) == 1, "a piece has too many dimensions")
    named = piece.dims and holding.dims
    order = [piece.dims.index(dim) for dim in holding.dims] if named else range(ndim)
    return Box(tuple(piece.offset[dim] for dim in order), tuple(piece.extent[dim] for dim in order))


def _corners(boxes: Iterable[Box]) -> dict[tuple[int, ...], int]:
    """Count the corners of the boxes, with alternating signs.

    Two lists of boxes give equal counts exactly if they cover each point equally often.
    """
    corners: Counter[tuple[int, ...]] = Counter()
    for offset, extent in boxes:
        for far in product((0, 1), repeat=len(offset)):
            corner = tuple(at + n * side for at, n, side in zip(offset, extent, far, strict=True))
            corners[corner] += (-1) ** sum(far)
    return {corner: count for corner, count in corners.items() if count}
