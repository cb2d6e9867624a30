"""Joins the pieces that two neighbouring host ranks need from the same rows of a tensor.

A sender must pack short runs into a slot, and packing two column shards reads each row twice. A
joined piece is read once, and often needs no packing. The worker that serves both ranks then splits
each row at the **seam**, the position at which the second rank's part begins.

`passes` calls `join_neighbours` after the match pass. The two ranks must share a worker, and every
source must hold the joined piece in one shard.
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
from tensorway.planner.match.matching import Matching, PieceGroup, PieceGroups, RankGroup
from tensorway.planner.tuning import SHORT_RUN

# Joining can add 50% more stages. Copies with more stages than this are not joined, so that joining
# never takes a copy past MAX_STAGES.
_MOST_STAGES = MAX_STAGES // 32


class _JoinedRow(NamedTuple):
    row: int
    seam_dim: int = 0
    added: int = 0  # how much the row's extent grows along `seam_dim`


def join_neighbours(matching: Matching) -> Matching:
    """Return the matching with pieces joined. A joined piece's sinks are the lower ranks."""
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
    rest = [(group, [_JoinedRow(row) for row in rows]) for group, rows in free.items()]
    return _tabulate(matching, [(group, pieces) for group, pieces in joined + rest if pieces])


def _neighbouring_groups(matching: Matching) -> Iterator[tuple[PieceGroup, PieceGroup]]:
    """Yield pairs of groups whose sinks are neighbouring ranks, on other nodes than the sources.

    Pairs come in the order of their ranks, so that four ranks are joined as 0-1 and 2-3.
    """
    rank_groups, ranks = matching.rank_groups, matching.ranks
    sinks = {group.sinks for group in matching.groups}
    number_of = {rank_groups[number]: number for number in sinks}
    after = {
        number: number_of.get(tuple(rank + 1 for rank in rank_groups[number]), -1)
        for number in sinks
        if _each_has_a_neighbour(matching, rank_groups[number])
    }
    nodes_of = cache(
        lambda rank_group: {ranks[rank].device.node for rank in rank_groups[rank_group]}
    )
    groups = {(group.suppliers, group.sinks): group for group in matching.groups}
    candidates = [group for group in matching.groups if group.sinks in after]
    for group in sorted(candidates, key=lambda group: rank_groups[group.sinks][0]):
        upper = groups.get((group.suppliers, after[group.sinks]))
        if upper is not None and nodes_of(group.sinks).isdisjoint(nodes_of(group.suppliers)):
            yield group, upper


def _each_has_a_neighbour(matching: Matching, rank_group: RankGroup) -> bool:
    """Return whether each rank's successor in its set has the same tensors and the same worker."""
    for number in rank_group:
        own, *rest = matching.ranks[number : number + 2]
        if not rest or own.device.is_gpu or (other := rest[0]).device.is_gpu:
            return False
        if (own.set_name, own.device.node) != (other.set_name, other.device.node):
            return False
        if own.layout.catalog.digest != other.layout.catalog.digest:
            return False
    return len({*rank_group, *(number + 1 for number in rank_group)}) == 2 * len(rank_group)


def _join(
    table: PieceTable,
    lower: dict[int, None],
    upper: dict[int, None],
    in_one_shard: Callable[[int], bool],
) -> list[_JoinedRow]:
    """Join adjacent rows of `lower` and `upper`, and remove the joined rows from both."""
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
                joined.append(_JoinedRow(row, dim, int(table.extent[other, dim])))
                del lower[row], upper[other]
                break
    return joined


def _one_shard_test(matching: Matching) -> Callable[[int, int], bool]:
    """Return a test of whether every rank of a rank group holds a class in a single shard.

    If so, that shard also contains the result of joining any two of its pieces.
    """

    @cache
    def layouts_of(rank_group: int) -> list[RankLayout]:
        layouts = (matching.ranks[rank].layout for rank in matching.rank_groups[rank_group])
        return list({layout.digest: layout for layout in layouts}.values())

    @cache
    def in_one_shard(rank_group: int, tensor_class: int) -> bool:
        for layout in layouts_of(rank_group):
            tensor = np.argmax(matching.class_of[layout.catalog.digest] == tensor_class)
            if len(layout.holdings[layout.catalog.holding_of[tensor]].boxes) > 1:
                return False
        return True

    return in_one_shard


def _tabulate(matching: Matching, members: list[tuple[PieceGroup, list[_JoinedRow]]]) -> Matching:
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
        groups.append(PieceGroup(group.suppliers, group.sinks, first, len(pieces), size))
        first += len(pieces)
    return replace(matching, groups=PieceGroups.of(groups), pieces=table)
