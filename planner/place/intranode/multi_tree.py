"""Divides each spread among several trees of a node's links, by column generation."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tensorway.planner.lp.master import Column, TreeShares
from tensorway.planner.place.intranode.arborescence import cheapest_arborescence
from tensorway.planner.place.intranode.problem import OUTSIDE, Interior, Link, Spread

# Work is counted and not timed, so that a problem always gets the same plan.
_MAX_ROUNDS = 120
_MAX_LINKS_PRICED = 600_000
# Each hop costs this share of the time, so that no GPU relays unless it pays.
_HOP_COST = 1e-3
_DEPTH_WEIGHT = 0.25
# Shares are whole numbers of these parts, so that the nodes on a route cut a flow in few places.
PARTS = 840

# Parents first. It starts at one or more holders, or with one link from OUTSIDE.
InnerTree = tuple[Link, ...]


class Packing(NamedTuple):
    seconds: float
    trees: dict[Spread, list[tuple[InnerTree, int]]]  # each with the part at which its turn ends


def pack_interior(interior: Interior, slow: float, enough: float) -> Packing | None:
    """`slow` is a time to be beaten, and `enough` one that need not be. None if HiGHS fails."""
    master = _Master(interior, slow)
    master.add(
        (number, tree)
        for number, (spread, _) in enumerate(interior.spreads)
        for tree in _seeds(spread)
    )
    pricer = _Pricer(interior)
    for _ in range(_MAX_ROUNDS):
        if not master.solve():
            return None
        if master.time * slow <= enough or pricer.priced > _MAX_LINKS_PRICED:
            break
        if not master.add(pricer.offers(master.prices.tolist(), master.hop_cost)):
            break
    return Packing(master.time * slow, master.turns())


def _seeds(spread: Spread) -> Iterator[InnerTree]:
    """Each needer in turn takes the bytes first, and passes them to all or along a ring."""
    ring = sorted(spread.needers)
    first = min(spread.holders, default=OUTSIDE)
    for turn, head in enumerate(ring):
        rest = ring[turn + 1 :] + ring[:turn]
        yield ((first, head), *((head, place) for place in rest))
        yield tuple(pairwise([first, head, *rest]))


def _weight(tree: InnerTree) -> float:
    """Its hops, the deeper ones counting more: each depth takes its own connections and lanes."""
    depth: dict[str, int] = {}
    for sender, receiver in tree:
        depth[receiver] = depth.get(sender, 0) + 1
    return len(tree) + _DEPTH_WEIGHT * sum(depth.values())


class _Master(TreeShares):
    """Times are in units of `slow`."""

    def __init__(self, interior: Interior, slow: float) -> None:
        super().__init__(np.array(interior.bandwidth) * slow, len(interior.spreads))
        self._spreads = interior.spreads
        self._uses = dict(interior.links)
        self.hop_cost = _HOP_COST / sum(size * len(s.needers) for s, size in self._spreads)
        self._trees: dict[tuple[int, InnerTree], None] = {}

    def add(self, offers: Iterable[tuple[int, InnerTree]]) -> bool:
        """Whether any of (spread, tree) was new."""
        columns = []
        for number, tree in offers:
            if (number, tree) in self._trees:
                continue
            self._trees[number, tree] = None
            size = self._spreads[number][1]
            uses = [resource for link in tree for resource in self._uses.get(link, ())]
            columns.append(Column(number, size, uses, self.hop_cost * size * _weight(tree)))
        self._add_columns(columns)
        return bool(columns)

    def turns(self) -> dict[Spread, list[tuple[InnerTree, int]]]:
        turns: dict[Spread, list[tuple[InnerTree, int]]] = {s: [] for s, _ in self._spreads}
        passed = [0.0] * len(self._spreads)
        for (number, tree), share in zip(self._trees, self.shares.tolist(), strict=False):
            own = turns[self._spreads[number][0]]
            passed[number] += share
            if (end := round(passed[number] * PARTS)) > (own[-1][1] if own else 0):
                own.append((tree, end))
        return turns


class _Pricer:
    def __init__(self, interior: Interior) -> None:
        self._interior = interior
        self.priced = 0

    def offers(self, prices: Sequence[float], hop: float) -> Iterator[tuple[int, InnerTree]]:
        """Each spread's cheapest tree with no relay, with any one, or with them all."""
        cost = {link: hop + sum(prices[r] for r in uses) for link, uses in self._interior.links}
        for number, (spread, _) in enumerate(self._interior.spreads):
            idle = self._interior.idle_gpus(spread)
            choices = dict.fromkeys([(), *((gpu,) for gpu in idle), tuple(idle)])
            trees = [self._tree(spread, relays, cost) for relays in choices]
            yield number, min(trees, key=lambda tree: sum(cost.get(link, 0) for link in tree))

    def _tree(self, spread: Spread, relays: tuple[str, ...], cost: dict[Link, float]) -> InnerTree:
        places, holders = [*sorted(spread.needers), *relays], sorted(spread.holders)
        self.priced += len(places) * (len(places) + len(holders))
        # All holders are one root. The network is so dear a root that it is used only once.
        if holders:
            first = {p: min(holders, key=lambda holder: cost[holder, p]) for p in places}
            costs = {(OUTSIDE, p): cost[first[p], p] for p in places}
        else:
            first = dict.fromkeys(places, OUTSIDE)
            costs = dict.fromkeys(
                ((OUTSIDE, p) for p in sorted(spread.needers)), sum(cost.values())
            )
        costs |= {(a, b): cost[a, b] for a in places for b in places if a != b}
        parent = cheapest_arborescence(costs)
        tree: dict[str, str] = {}
        for place in sorted(spread.needers):
            trail = []
            while place != OUTSIDE and place not in tree:
                trail.append(place)
                place = parent[place]
            tree |= {each: parent[each] or first[each] for each in reversed(trail)}
        return tuple((sender, receiver) for receiver, sender in tree.items())
