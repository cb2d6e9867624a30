"""Divides the groups of pieces among their routes, before any device is chosen for the way.

`builder` calls `routed_portions`. A **portion** is a range of the bytes of one group of pieces,
with the rank that sends it and a tree of nodes. Portions are cut only at multiples of
SLOT_ALIGNMENT, so no element is ever split.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tensorway.core.cluster.registers import SLOT_ALIGNMENT
from tensorway.planner.arrays import Ints, columns_of, sorted_values, starts_of
from tensorway.planner.match.matching import Matching, PieceGroups
from tensorway.planner.model.network import Hop, Network, Tree
from tensorway.planner.place.devices import Placer
from tensorway.planner.place.intranode.multi_tree import PARTS
from tensorway.planner.route.demands import Demand, Route, Routing
from tensorway.planner.tuning import SMALLEST_PART

# A group of pieces is not cut between two routes if one part would be less than this fraction of
# the smaller route's bytes.
_SMALLEST_SHARE = 0.002


class Portions(NamedTuple):
    """A table with a row for each portion."""

    group: Ints
    start: Ints
    stop: Ints
    tree: Ints  # an index into a list of trees of nodes, each of which has one root
    part: Ints  # the point, out of PARTS, that chooses its tree inside a node that has several
    supplier: Ints  # a rank on the tree's root

    def take(self, rows: Ints) -> "Portions":
        return Portions(*(column[rows] for column in self))

    def cut(self, owner: Ints, shares: Sequence[dict[int, float]]) -> tuple["Portions", Ints]:
        """Lay each owner's portions end to end, and cut them in proportion to its `shares`.

        Returns the new portions, and the key of the share that each belongs to.
        """
        ordered = self.take(np.argsort(owner, kind="stable"))
        ends = starts_of(ordered.stop - ordered.start)
        spans = pairwise(ends[starts_of(np.bincount(owner))].tolist())
        beginnings = []
        for (start, stop), own in zip(spans, shares, strict=True):
            passed, total = 0.0, sum(own.values())
            for key, share in own.items():
                beginnings.append(
                    (min(start + int((stop - start) * passed / total), stop - 1), key)
                )
                passed += share
        cuts, keys = columns_of(beginnings, 2)
        cuts -= (cuts - ends[np.searchsorted(ends, cuts, "right") - 1]) % SLOT_ALIGNMENT
        edges = sorted_values(np.concatenate((ends, cuts)))
        row = np.searchsorted(ends, edges[:-1], "right") - 1
        parts = ordered.take(row)
        start = parts.start + edges[:-1] - ends[row]
        key_of = keys[np.searchsorted(cuts, edges[:-1], "right") - 1]
        return parts._replace(start=start, stop=start + np.diff(edges)), key_of


def routed_portions(
    matching: Matching,
    network: Network,
    placer: Placer,
    demands: Sequence[Demand],
    routing: Routing,
    on_rails: bool,
) -> tuple[Portions, list[Tree]]:
    """Return the portions of all the demands, and the trees that they refer to.

    On rails, every large group is divided among all the routes. Each rail then carries each route's
    share, as the routing assumed when it took a node's NICs for one link.
    """
    groups = matching.groups
    trees: list[Tree] = []
    tables = [np.zeros((5, 0), np.int64)]
    for demand, routes in zip(demands, routing, strict=True):
        numbers = []
        for forest, _ in routes:
            own = _by_root(network, forest)
            numbers.append(range(len(trees), len(trees) + len(own)))
            trees += own
        if len(numbers) == len(numbers[0]) == 1 and not placer.has_several_trees:
            # Nothing is cut. This is the common case, and can have millions of groups.
            table = np.empty((5, len(demand.groups)), np.int64)
            table[0], table[1], table[2] = demand.groups, 0, groups.size[demand.groups]
            table[3], table[4] = numbers[0][0], PARTS
        else:
            least = groups.size[demand.groups] * min(share for _, share in routes)
            alone = on_rails & (least >= SMALLEST_PART)
            rows = [
                (group, start, stop, tree, part)
                for some in (demand.groups[~alone], *demand.groups[alone, None])
                for group, route, part, start, stop in _cut_groups(groups, placer, some, routes)
                for tree in numbers[route]
            ]
            table = columns_of(rows, 5)
        tables.append(table)
    group, start, stop, tree, part = np.concatenate(tables, axis=1)
    roots = np.array([network.node_of[hops[0].sender] for hops in trees], np.int64)
    supplier = placer.pick_suppliers(groups.suppliers[group], roots[tree], stop - start)
    return Portions(group, start, stop, tree, part, supplier), trees


def _cut_groups(
    groups: PieceGroups, placer: Placer, chosen: Ints, routes: list[Route]
) -> Iterator[tuple[int, int, int, int, int]]:
    """Divide some groups among their routes, and yield (group, route, part, start, stop).

    A route's bytes are cut again wherever a node with several trees changes to its next tree.
    """
    numbers, sizes = chosen.tolist(), groups.size[chosen].tolist()
    uncut: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
    for position, route, start, stop in divide(sizes, [share for _, share in routes]):
        number = numbers[position]
        if placer.has_several_trees:
            uncut.setdefault((route, groups.sinks.item(number)), []).append((number, start, stop))
        else:
            yield number, route, PARTS, start, stop
    for (route, rank_group), portions in uncut.items():
        ends = placer.part_ends(rank_group)
        sizes = [stop - start for _, start, stop in portions]
        for position, index, start, stop in divide(sizes, shares_of(ends)):
            number, offset, _ = portions[position]
            yield number, route, ends[index], offset + start, offset + stop


def _by_root(network: Network, forest: Tree) -> list[Tree]:
    root_of: dict[int, int] = {}
    trees: dict[int, list[Hop]] = {}
    for hop in forest:
        sender = network.node_of[hop.sender]
        root = root_of[network.node_of[hop.receiver]] = root_of.get(sender, sender)
        trees.setdefault(root, []).append(hop)
    return [tuple(hops) for hops in trees.values()]


def shares_of(ends: Sequence[int]) -> list[float]:
    return [(end - start) / PARTS for start, end in pairwise((0, *ends))]


def divide(sizes: list[int], shares: list[float]) -> Iterator[tuple[int, int, int, int]]:
    """Lay the groups end to end, cut them by the shares, and yield (group, route, start, stop)."""
    total = sum(sizes)
    route, passed, due = 0, 0, shares[0] * total
    for group, size in enumerate(sizes):
        start = 0
        while route + 1 < len(shares):
            too_small = _SMALLEST_SHARE * total * min(shares[route : route + 2])
            cut = int(due - passed) // SLOT_ALIGNMENT * SLOT_ALIGNMENT
            if cut >= size - too_small:
                break
            if cut > start + too_small:
                yield group, route, start, cut
                start = cut
            route += 1
            due += shares[route] * total
        yield group, route, start, size
        passed += size
