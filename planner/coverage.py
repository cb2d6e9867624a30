"""The verifier's other half: every destination byte is written once, from the right source byte."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from tensorway.core.box import Box
from tensorway.core.dtypes import DType, wire_dtype
from tensorway.core.layout import Holding, RankLayout
from tensorway.core.problem import CopyProblem
from tensorway.core.program import Binding, NodePlan, PieceTable, Program, Role
from tensorway.planner.wiring import InvalidPlanError, Wiring, require


class _Piece(NamedTuple):
    tensor_class: int
    wire: int
    offset: tuple[int, ...]
    extent: tuple[int, ...]
    tensors: int
    dims: tuple[str, ...]


# (stream, duplicate) of each stream that a rank reads or writes.
_Uses = frozenset[tuple[int, int]]
# For each of those, the ranges of its bytes.
_Spans = defaultdict[tuple[int, int], list[tuple[int, int]]]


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
    checker.check_ranks_left_out()


class _Checker:
    def __init__(self, problem: CopyProblem) -> None:
        self._problem = problem
        self._unseen = {
            (layout.name, number, is_destination): rank
            for is_destination, sets in ((False, problem.sources), (True, problem.destinations))
            for layout in sets
            for number, rank in enumerate(zip(layout.ranks, layout.devices, strict=True))
        }
        self._numbers: dict[tuple[_Piece, ...], int] = {}
        self._streams: list[tuple[_Piece, ...]] = []
        self._sizes: list[int] = []
        self._in_table: dict[tuple[PieceTable, int, int], int] = {}
        self._members: dict[int, list[str]] = {}
        self._checked: set[object] = set()

    def check_program(self, table: PieceTable, program: Program) -> list[int]:
        """Each stage's stream, numbered by its contents; -1 for a relay."""
        streams = []
        spans: list[_Spans] = [defaultdict(list) for _ in program.bindings]
        for _, role, binding, duplicate, first, count, start, stop, _ in program.stages.tolist():
            streams.append(-1 if role == Role.RELAY else self._stream(table, first, count))
            if role != Role.RELAY:
                require(0 <= binding < len(spans), "a stage has no binding")
                writes = program.bindings[binding].is_destination
                require(writes == (role == Role.SINK), "a stage is bound to the wrong side")
                require(stop <= self._sizes[streams[-1]], "a flow runs past its pieces")
                spans[binding][streams[-1], duplicate].append((start, stop))
        self._check_bindings(program, spans)
        return streams

    def _check_bindings(self, program: Program, spans: list[_Spans]) -> None:
        for binding, own in zip(program.bindings, spans, strict=True):
            who = f"rank {binding.rank} of {binding.set_name!r}"
            key = (binding.set_name, binding.rank, binding.is_destination)
            rank, device = self._unseen.pop(key, (None, None))
            if rank is None or device != program.device:
                raise InvalidPlanError(f"{who} is not {program.device}'s to bind")
            for (stream, _), parts in own.items() if binding.is_destination else ():
                starts, stops = zip(*sorted(parts), strict=True)
                tiled = (*starts, self._sizes[stream]) == (0, *stops)
                require(tiled, f"{who} gets some bytes twice or never")
            self._check_rank(who, rank, binding, frozenset(own))

    def check_ranks_left_out(self) -> None:
        for (name, number, is_destination), (rank, _) in self._unseen.items():
            if is_destination:
                self._check_untouched(f"rank {number} of {name!r}", rank, rank.catalog.names)

    def _stream(self, table: PieceTable, first: int, count: int) -> int:
        if (table, first, count) not in self._in_table:
            require(0 <= first <= first + count <= len(table.wire), "a stage's pieces are missing")
            columns = (table.tensor_class, table.wire, table.offset, table.extent)
            rows = zip(*(column[first : first + count].tolist() for column in columns), strict=True)
            pieces = tuple(
                _Piece(n, wire, (*at,), (*extent,), int(table.class_size[n]), table.class_dims[n])
                for n, wire, at, extent in rows
            )
            if pieces not in self._numbers:
                widths = [DType(piece.wire).itemsize for piece in pieces]
                require(widths == sorted(widths, reverse=True), "elements would be misaligned")
                self._numbers[pieces] = len(self._streams)
                self._streams.append(pieces)
                elements = (piece.tensors * prod(piece.extent) for piece in pieces)
                self._sizes.append(sum(n * w for n, w in zip(elements, widths, strict=True)))
            self._in_table[table, first, count] = self._numbers[pieces]
        return self._in_table[table, first, count]

    def _check_rank(self, who: str, rank: RankLayout, binding: Binding, uses: _Uses) -> None:
        key = (rank.digest, binding.is_destination, binding.class_of.tobytes(), uses)
        if key in self._checked:
            return
        self._checked.add(key)
        members = self._class_members(who, rank, binding)
        written: defaultdict[tuple[int, int], list[Box]] = defaultdict(list)
        for stream, duplicate in uses:
            for piece in self._streams[stream]:
                names = members.get(piece.tensor_class, [])
                require(len(names) == piece.tensors, f"{who} lacks tensors that it is to copy")
                holding = rank.holding(names[0])
                self._check_types(who, names[0], holding, piece, binding.is_destination)
                box = _box_in(holding, piece)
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
