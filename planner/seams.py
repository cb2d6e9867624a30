"""Joins the pieces that neighbouring host ranks need of the same rows.

Short runs must be packed, and packing two column shards reads each row twice. Joined, they leave
in one pass or with no packing at all, and the worker that serves both ranks parts them.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from tensorway.core.dtypes import DType
from tensorway.planner.match import Crowd, Group, Matching
from tensorway.planner.tuning import SHORT_RUN


class _Piece(NamedTuple):
    row: int
    seam_dim: int = 0
    added: int = 0  # to the row's extent along that dimension


def join_neighbours(matching: Matching) -> Matching:
    """A joined piece's sinks are the ranks that need its lower part."""
    pairs = list(_neighbouring_groups(matching))
    if not pairs:
        return matching
    free = {
        group: dict.fromkeys(range(group.first_piece, group.first_piece + group.piece_count))
        for group in matching.groups
    }
    joined = [(lower, _join(matching, lower, free[lower], free[upper])) for lower, upper in pairs]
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
    nodes = {number: {parties[party].device.node for party in crowds[number]} for number in after}
    groups = {(group.suppliers, group.sinks): group for group in matching.groups}
    candidates = [group for group in matching.groups if group.sinks in after]
    for group in sorted(candidates, key=lambda group: crowds[group.sinks][0]):
        upper = groups.get((group.suppliers, after[group.sinks]))
        suppliers = (parties[party].device.node for party in crowds[group.suppliers])
        if upper is not None and nodes[group.sinks].isdisjoint(suppliers):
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
    matching: Matching, group: Group, lower: dict[int, None], upper: dict[int, None]
) -> list[_Piece]:
    """Takes the rows that it joins out of `lower` and `upper`."""
    table, joined = matching.pieces, []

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
            if _in_one_shard(matching, group.suppliers, int(table.tensor_class[row])):
                joined.append(_Piece(row, dim, int(table.extent[other, dim])))
                del lower[row], upper[other]
                break
    return joined


def _in_one_shard(matching: Matching, suppliers: int, tensor_class: int) -> bool:
    """Whether each supplier has one shard of the class, which then holds any two of its pieces."""
    layouts = {matching.parties[party].layout for party in matching.crowds[suppliers]}
    for layout in layouts:
        tensor = np.argmax(matching.class_of[layout.catalog.digest] == tensor_class)
        if len(layout.holdings[layout.catalog.holding_of[tensor]].boxes) > 1:
            return False
    return True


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
