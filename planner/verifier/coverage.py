"""The verifier's other half: every destination byte is written once, from the right source byte."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from tensorway.core.plans.problem import CopyProblem
from tensorway.core.plans.program import Binding, NodePlan, PieceTable, Program, Role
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
        """What a sink's own rank takes, or the next rank."""
        (dim, length), offset, extent = self.seam, list(self.offset), list(self.extent)
        if dim:
            require(0 < dim < len(extent) and 0 < length < extent[dim], "a seam misses its piece")
            offset[dim] += length if is_upper else 0
            extent[dim] = extent[dim] - length if is_upper else length
        return self._replace(offset=tuple(offset), extent=tuple(extent))


_Rank = tuple[str, int, bool]  # a set, a rank, and whether it is a destination
# A stream that a rank reads or writes, the duplicate, and whether it takes what is above the seams.
_Use = tuple[int, int, bool]
_Spans = defaultdict[_Use, list[tuple[int, int]]]  # ranges of the stream's bytes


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
        self._bindings: dict[_Rank, Binding] = {}
        self._bindings_below: dict[_Rank, Binding] = {}
        self._spans: defaultdict[_Rank, _Spans] = defaultdict(lambda: defaultdict(list))
        self._numbers: dict[tuple[_Piece, ...], int] = {}
        self._streams: list[tuple[_Piece, ...]] = []
        self._sizes: list[int] = []
        self._in_table: dict[tuple[PieceTable, int, int], int] = {}
        self._members: dict[int, list[str]] = {}
        self._checked: set[object] = set()

    def check_program(self, table: PieceTable, program: Program) -> list[int]:
        """Each stage's stream, numbered by its contents; -1 for a relay."""
        streams = []
        ranks = [self._bind(program, binding) for binding in program.bindings]
        for _, role, binding, duplicate, first, count, start, stop, _ in program.stages.tolist():
            streams.append(
                stream := -1 if role == Role.RELAY else self._stream(table, first, count)
            )
            if role != Role.RELAY:
                require(0 <= binding < len(ranks), "a stage has no binding")
                writes = program.bindings[binding].is_destination
                require(writes == (role == Role.SINK), "a stage is bound to the wrong side")
                require(stop <= self._sizes[stream], "a flow runs past its pieces")
                self._spans[ranks[binding]][stream, duplicate, False].append((start, stop))
                if writes and self._streams[stream][0].seam[0]:
                    above = self._next_rank(ranks[binding])
                    self._spans[above][stream, duplicate, True].append((start, stop))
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

    def _bind(self, program: Program, binding: Binding) -> _Rank:
        key = (binding.set_name, binding.rank, binding.is_destination)
        _, device = self._ranks.get(key, (None, None))
        if key in self._bindings or device != program.device:
            who = f"rank {binding.rank} of {binding.set_name!r}"
            raise InvalidPlanError(f"{who} is not {program.device}'s to bind")
        self._bindings[key] = binding
        return key

    def _next_rank(self, below: _Rank) -> _Rank:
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
        require(len(dict(kinds)) == len(kinds), f"{who} holds the tensors of a class unalike")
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
    """Signed corners: two lists have the same ones just if they cover each point as often."""
    corners: Counter[tuple[int, ...]] = Counter()
    for offset, extent in boxes:
        for far in product((0, 1), repeat=len(offset)):
            corner = tuple(at + n * side for at, n, side in zip(offset, extent, far, strict=True))
            corners[corner] += (-1) ** sum(far)
    return {corner: count for corner, count in corners.items() if count}
