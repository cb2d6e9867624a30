"""Joins the pieces that neighbouring host ranks need of the same rows.

Short runs must be packed, and packing two column shards reads each row twice. Joined, they leave
in one pass or with no packing at all, and the worker that serves both ranks parts them.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from math import prod
from typing import NamedTuple

import numpy as np

from tensorway.core.plans.program import PieceTable
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.layout import RankLayout
from tensorway.planner.limits import MAX_STAGES
from tensorway.planner.match.intersect import Crowd, Group, Matching
from tensorway.planner.tuning import SHORT_RUN

# Joining can add half as many stages again, which must not be what takes a copy past the limit.
_MOST_STAGES = MAX_STAGES // 32


class _Piece(NamedTuple):
    row: int
    seam_dim: int = 0
    added: int = 0  # to the row's extent along that dimension


def join_neighbours(matching: Matching) -> Matching:
    """A joined piece's sinks are the ranks that need its lower part."""
    if matching.fewest_stages > _MOST_STAGES or not (pairs := list(_neighbouring_groups(matching))):
        return matching
    free = {
        group: dict.fromkeys(range(group.first_piece, group.first_piece + group.piece_count))
        for group in matching.groups
    }
    in_one_shard = _one_shard_test(matching)
    joined = [
        (
            lower,
            _join(
                matching.pieces, free[lower], free[upper], partial(in_one_shard, lower.suppliers)
            ),
        )
        for lower, upper in pairs
    ]
    rest = [(group, [_Piece(row) for row in rows]) for group, rows in free.items()]
    return _tabulate(matching, [(group, pieces) for group, pieces in joined + rest if pieces])


def _neighbouring_groups(matching: Matching) -> Iterator[tuple[Group, Group]]:
    """In the order of their ranks, so that four ranks make two pairs."""
    crowds, parties = matching.crowds, matching.parties
    sinks = {group.sinks for group in matching.groups}
    number_of = {crowds[number]: number for number in sinks}
    after = {
        number: number_of.get(tuple(party + 1 for party in crowds[number]), -1)
        for number in sinks
        if _each_has_a_neighbour(matching, crowds[number])
    }
    nodes_of = cache(lambda crowd: {parties[party].device.node for party in crowds[crowd]})
    groups = {(group.suppliers, group.sinks): group for group in matching.groups}
    candidates = [group for group in matching.groups if group.sinks in after]
    for group in sorted(candidates, key=lambda group: crowds[group.sinks][0]):
        upper = groups.get((group.suppliers, after[group.sinks]))
        if upper is not None and nodes_of(group.sinks).isdisjoint(nodes_of(group.suppliers)):
            yield group, upper


def _each_has_a_neighbour(matching: Matching, crowd: Crowd) -> bool:
    """The next rank of its set, with the same tensors and the same worker."""
    for number in crowd:
        own, *rest = matching.parties[number : number + 2]
        if not rest or own.device.is_gpu or (other := rest[0]).device.is_gpu:
            return False
        if (own.set_name, own.device.node) != (other.set_name, other.device.node):
            return False
        if own.layout.catalog.digest != other.layout.catalog.digest:
            return False
    return len({*crowd, *(number + 1 for number in crowd)}) == 2 * len(crowd)


def _join(
    table: PieceTable,
    lower: dict[int, None],
    upper: dict[int, None],
    in_one_shard: Callable[[int], bool],
) -> list[_Piece]:
    """Takes the rows that it joins out of `lower` and `upper`."""
    joined = []

    def corner(row: int, offset: list[int]) -> tuple[int, ...]:
        return (int(table.tensor_class[row]), int(table.wire[row]), *offset)

    starting_at = {corner(row, table.offset[row].tolist()): row for row in upper}
    for row in list(lower):
        offset, extent = table.offset[row].tolist(), table.extent[row].tolist()
        itemsize = DType(table.wire[row]).itemsize
        for dim in range(1, len(extent)):
            if prod(extent[:dim]) == 1 or prod(extent[dim:]) * itemsize >= SHORT_RUN:
                continue
            beside = [*offset[:dim], offset[dim] + extent[dim], *offset[dim + 1 :]]
            other = starting_at.get(corner(row, beside), -1)
            if other not in upper or np.delete(table.extent[other] - extent, dim).any():
                continue
            if in_one_shard(int(table.tensor_class[row])):
                joined.append(_Piece(row, dim, int(table.extent[other, dim])))
                del lower[row], upper[other]
                break
    return joined


def _one_shard_test(matching: Matching) -> Callable[[int, int], bool]:
    """Whether each of a crowd has one shard of a class, which then holds any two of its pieces."""

    @cache
    def layouts_of(crowd: int) -> list[RankLayout]:
        layouts = (matching.parties[party].layout for party in matching.crowds[crowd])
        return list({layout.digest: layout for layout in layouts}.values())

    @cache
    def in_one_shard(crowd: int, tensor_class: int) -> bool:
        for layout in layouts_of(crowd):
            tensor = np.argmax(matching.class_of[layout.catalog.digest] == tensor_class)
            if len(layout.holdings[layout.catalog.holding_of[tensor]].boxes) > 1:
                return False
        return True

    return in_one_shard


def _tabulate(matching: Matching, members: list[tuple[Group, list[_Piece]]]) -> Matching:
    row, seam_dim, added = np.array([piece for _, pieces in members for piece in pieces]).T
    table = matching.pieces.take(row)
    seams = np.arange(len(row)), seam_dim
    table.seam[:] = np.column_stack((seam_dim, table.extent[seams] * (added > 0)))
    table.extent[seams] += added
    itemsizes = np.array([DType(wire).itemsize for wire in table.wire.tolist()])
    sizes = table.extent.prod(axis=1) * table.class_size[table.tensor_class] * itemsizes
    groups, first = [], 0
    for group, pieces in members:
        size = int(sizes[first : first + len(pieces)].sum())
        groups.append(Group(group.suppliers, group.sinks, first, len(pieces), size))
        first += len(pieces)
    return replace(matching, groups=groups, pieces=table)
