"""Divides each demand inside a node among several trees, by column generation.

`choose` calls `solve_intranode`. The method is that of `route.multi_tree`, with the cheapest
arborescence as the search for new trees.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tensorway.planner.lp.master import Column, TreeShares
from tensorway.planner.place.intranode.arborescence import cheapest_arborescence
from tensorway.planner.place.intranode.problem import (
    OUTSIDE,
    IntranodeDemand,
    IntranodeHop,
    IntranodeProblem,
)

# The search is limited by counts and not by the clock, so that a problem always gets the same plan.
_MAX_ROUNDS = 120
_MAX_HOPS_PRICED = 600_000
# Every hop has a small cost, as this fraction of the time, so that a GPU relays only if it helps.
_HOP_COST = 1e-3
_DEPTH_WEIGHT = 0.25
# Shares are rounded to multiples of 1 / PARTS. The nodes of a route then tend to cut a flow at the
# same points, which gives fewer flows.
PARTS = 840

# Each hop comes after the hop that feeds it. The tree starts at one or more holders, or with a
# single hop from OUTSIDE.
IntranodeTree = tuple[IntranodeHop, ...]


class IntranodeSolution(NamedTuple):
    seconds: float
    # Each tree comes with the point, out of PARTS, at which its share of the bytes ends.
    trees: dict[IntranodeDemand, list[tuple[IntranodeTree, int]]]


def solve_intranode(
    problem: IntranodeProblem, slow: float, enough: float
) -> IntranodeSolution | None:
    """Return the best trees found, or None if the solver fails.

    `slow` is the time with one tree. The search stops early if it gets down to `enough`.
    """
    master = _Master(problem, slow)
    master.add(
        (number, tree)
        for number, (demand, _) in enumerate(problem.demands)
        for tree in _seeds(demand)
    )
    pricer = _Pricer(problem)
    for _ in range(_MAX_ROUNDS):
        if not master.solve():
            return None
        if master.time * slow <= enough or pricer.priced > _MAX_HOPS_PRICED:
            break
        if not master.add(pricer.candidates(master.prices.tolist(), master.hop_cost)):
            break
    return IntranodeSolution(master.time * slow, master.trees_by_demand())


def _seeds(demand: IntranodeDemand) -> Iterator[IntranodeTree]:
    """Yield starting trees: each destination receives first, and feeds a star or a chain."""
    ring = sorted(demand.destinations)
    first = min(demand.holders, default=OUTSIDE)
    for index, head in enumerate(ring):
        rest = ring[index + 1 :] + ring[:index]
        yield ((first, head), *((head, location) for location in rest))
        yield tuple(pairwise([first, head, *rest]))


def _weight(tree: IntranodeTree) -> float:
    """Count a tree's hops. Deeper hops count more, since each depth needs its own channels."""
    depth: dict[str, int] = {}
    for sender, receiver in tree:
        depth[receiver] = depth.get(sender, 0) + 1
    return len(tree) + _DEPTH_WEIGHT * sum(depth.values())


class _Master(TreeShares):
    """The master LP for trees inside a node. Its times are multiples of `slow`."""

    def __init__(self, problem: IntranodeProblem, slow: float) -> None:
        super().__init__(np.array(problem.bandwidth) * slow, len(problem.demands))
        self._demands = problem.demands
        self._uses = dict(problem.hops)
        self.hop_cost = _HOP_COST / sum(size * len(s.destinations) for s, size in self._demands)
        self._trees: dict[tuple[int, IntranodeTree], None] = {}

    def add(self, candidates: Iterable[tuple[int, IntranodeTree]]) -> bool:
        """Add pairs of (demand number, tree), and return whether any of them was new."""
        columns = []
        for number, tree in candidates:
            if (number, tree) in self._trees:
                continue
            self._trees[number, tree] = None
            size = self._demands[number][1]
            uses = [resource for hop in tree for resource in self._uses.get(hop, ())]
            columns.append(Column(number, size, uses, self.hop_cost * size * _weight(tree)))
        self._add_columns(columns)
        return bool(columns)

    def trees_by_demand(self) -> dict[IntranodeDemand, list[tuple[IntranodeTree, int]]]:
        trees_by_demand: dict[IntranodeDemand, list[tuple[IntranodeTree, int]]] = {
            s: [] for s, _ in self._demands
        }
        passed = [0.0] * len(self._demands)
        for (number, tree), share in zip(self._trees, self.shares.tolist(), strict=False):
            own = trees_by_demand[self._demands[number][0]]
            passed[number] += share
            if (end := round(passed[number] * PARTS)) > (own[-1][1] if own else 0):
                own.append((tree, end))
        return trees_by_demand


class _Pricer:
    def __init__(self, problem: IntranodeProblem) -> None:
        self._problem = problem
        self.priced = 0

    def candidates(
        self, prices: Sequence[float], hop_cost: float
    ) -> Iterator[tuple[int, IntranodeTree]]:
        """Yield each demand's cheapest tree, trying no relay, each idle GPU, and all of them."""
        cost = {hop: hop_cost + sum(prices[r] for r in uses) for hop, uses in self._problem.hops}
        for number, (demand, _) in enumerate(self._problem.demands):
            idle = self._problem.idle_gpus(demand)
            choices = dict.fromkeys([(), *((gpu,) for gpu in idle), tuple(idle)])
            trees = [self._tree(demand, relays, cost) for relays in choices]
            yield number, min(trees, key=lambda tree: sum(cost.get(hop, 0) for hop in tree))

    def _tree(
        self, demand: IntranodeDemand, relays: tuple[str, ...], cost: dict[IntranodeHop, float]
    ) -> IntranodeTree:
        locations, holders = [*sorted(demand.destinations), *relays], sorted(demand.holders)
        self.priced += len(locations) * (len(locations) + len(holders))
        # OUTSIDE serves as the one root, and stands for all the holders. If there are none it is
        # the network, and its hops cost so much that the tree uses only one of them.
        if holders:
            first = {p: min(holders, key=lambda holder: cost[holder, p]) for p in locations}
            costs = {(OUTSIDE, p): cost[first[p], p] for p in locations}
        else:
            first = dict.fromkeys(locations, OUTSIDE)
            costs = dict.fromkeys(
                ((OUTSIDE, p) for p in sorted(demand.destinations)), sum(cost.values())
            )
        costs |= {(a, b): cost[a, b] for a in locations for b in locations if a != b}
        parent = cheapest_arborescence(costs)
        tree: dict[str, str] = {}
        for location in sorted(demand.destinations):
            ancestors = []
            while location != OUTSIDE and location not in tree:
                ancestors.append(location)
                location = parent[location]
            tree |= {each: parent[each] or first[each] for each in reversed(ancestors)}
        return tuple((sender, receiver) for receiver, sender in tree.items())
