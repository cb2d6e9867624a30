"""Divides each demand among several trees, by column generation.

The master LP chooses each known tree's share so that the busiest resource finishes soonest. Its
dual values price the resources, and the cheapest tree at those prices joins the next round.
"""

import random
from collections.abc import Iterable, Sequence

import numpy as np

from tensorway.planner.arrays import Floats
from tensorway.planner.lp.master import Column, TreeShares
from tensorway.planner.model.network import Network, Tree
from tensorway.planner.route.demands import Demand, Route, Routing, busy_seconds
from tensorway.planner.route.single_tree import Crown, families
from tensorway.planner.route.steiner import Tolls, cheapest_tree

# Work is counted in hops grown and not in seconds, so that a problem always gets the same plan.
_MAX_HOPS_GROWN = 120_000
_MAX_ROUNDS = 150
_PATIENCE = 12  # rounds without progress
_PROGRESS = 1e-4
# Each hop of each byte costs this share of the time, so that of equally fast plans the LP takes
# the one that moves least.
_HOP_COST = 2e-4
# Small trees are dropped while the time stays within this share of the best.
_SIMPLICITY = 0.003
_NEGLIGIBLE = 1e-6
_STEEPNESS = 8


def pack_trees(
    network: Network,
    demands: Sequence[Demand],
    seeds: Iterable[Routing],
    floor: float,
    max_paths: int | None,
) -> Routing | None:
    """`floor` is a time that cannot be beaten. None if the solver fails."""
    master = _Master(network, demands, floor)
    for routing in seeds:
        master.add((n, tree) for n, routes in enumerate(routing) for tree, _ in routes)
    if not master.solve():
        return None
    pricer = _Pricer(network, demands)
    best, stalled = master.time, 0
    for _ in range(_MAX_ROUNDS):
        if master.time <= 1 + _PROGRESS or stalled > _PATIENCE or pricer.grown > _MAX_HOPS_GROWN:
            break
        if master.add(pricer.offers(master, stalled)) and not master.solve():
            return None
        stalled = stalled + 1 if master.time > best * (1 - _PROGRESS) else 0
        best = best if stalled else master.time
    return master.simplest(max_paths)


class _Master(TreeShares):
    """Times are in units of the floor."""

    def __init__(self, network: Network, demands: Sequence[Demand], floor: float) -> None:
        super().__init__(network.bandwidth * floor, len(demands))
        self._network = network
        self._demands = demands
        self.hop_cost = _HOP_COST / sum(demand.size * len(demand.needers) for demand in demands)
        self._trees: list[tuple[int, Tree]] = []
        self._known: set[tuple[int, frozenset[object]]] = set()

    def add(self, offers: Iterable[tuple[int, Tree]]) -> bool:
        """Whether any of (demand, tree) was new."""
        columns = []
        for number, tree in offers:
            if (number, frozenset(tree)) in self._known:
                continue
            self._known.add((number, frozenset(tree)))
            self._trees.append((number, tree))
            size, uses = self._demands[number].size, self._network.uses(tree)
            columns.append(Column(number, size, uses, self.hop_cost * size * len(tree)))
        self._add_columns(columns)
        return bool(columns)

    def busy(self) -> Floats:
        """The share of the time that each resource works."""
        routing = [self._routes(own) for own in self._used()]
        seconds = busy_seconds(self._network, self._demands, routing)
        return seconds / seconds.max()

    def simplest(self, max_paths: int | None) -> Routing:
        """Drop the smallest trees: as many as the hint demands, then any that hardly matter."""
        self._limit_shares(np.flatnonzero(self.shares <= _NEGLIGIBLE).tolist(), 0)
        while max_paths and (extra := [own[0] for own in self._used() if len(own) > max_paths]):
            self._limit_shares(extra, 0)
            if not self.solve():
                break
        limit = self.time * (1 + _SIMPLICITY)
        spare = [tree for own in self._used() for tree in own[:-1]]
        spare.sort(key=lambda tree: self.shares[tree] * self._demands[self._trees[tree][0]].size)
        for tree in spare[:_MAX_ROUNDS]:
            shares = self.shares
            self._limit_shares([tree], 0)
            if not self.solve() or self.time > limit or self._too_many(max_paths):
                self._limit_shares([tree], np.inf)
                self.shares = shares
        return [self._routes(own[::-1][:max_paths]) for own in self._used()]

    def _too_many(self, max_paths: int | None) -> bool:
        return max_paths is not None and any(len(own) > max_paths for own in self._used())

    def _used(self) -> list[list[int]]:
        """Each demand's trees, the smallest first."""
        used: list[list[int]] = [[] for _ in self._demands]
        carrying = np.flatnonzero(self.shares > _NEGLIGIBLE)
        for tree in carrying[np.argsort(self.shares[carrying], kind="stable")].tolist():
            used[self._trees[tree][0]].append(tree)
        return used

    def _routes(self, trees: list[int]) -> list[Route]:
        shares = (self.shares[trees] / self.shares[trees].sum()).tolist()
        return [Route(self._trees[n][1], share) for n, share in zip(trees, shares, strict=True)]


class _Pricer:
    def __init__(self, network: Network, demands: Sequence[Demand]) -> None:
        self._network = network
        self._number = {demand: number for number, demand in enumerate(demands)}
        self._families = families(demands)
        self._random = random.Random(0)
        able = zip(network.has_registers, network.may_forward, strict=True)
        self._relays = [node for node, conditions in enumerate(able) if all(conditions)]
        self._average: Floats | None = None
        self._shares_crowns = sum(len(d.needers) for d in demands) * 50 > _MAX_HOPS_GROWN
        self.grown = 0

    def offers(self, master: _Master, stalled: int) -> list[tuple[int, Tree]]:
        """Trees at the LP's prices, at their running average, and at prices that follow the loads.

        The search for a tree is not exact, so when the LP stalls the prices are shaken.
        """
        prices = master.prices
        self._average = prices if self._average is None else 0.75 * self._average + 0.25 * prices
        noise = 0.15 * min(stalled, 5)
        shaken = np.exp([self._random.gauss(0, noise) for _ in prices])
        # Most prices are 0. Among free resources, the faster and the less used come first.
        spread = float(prices @ self._network.bandwidth) / len(prices) / self._network.bandwidth
        # Where many resources are equally busy the LP prices just one, and a tree that spares only
        # that one gains nothing. Prices that follow the loads get a tree that spares them all.
        by_load = master.busy() ** _STEEPNESS * spread
        return [
            *self._trees(prices * shaken, 1e-3 * spread, master.hop_cost),
            *self._trees(self._average * shaken, 0.05 * spread, master.hop_cost),
            *self._trees(by_load, 0.1 * by_load + 1e-3 * spread, 0.01 * master.hop_cost),
        ]

    def _trees(self, prices: Floats, crowding: Floats, hop: float) -> list[tuple[int, Tree]]:
        network, base, step = self._network, prices.tolist(), crowding.tolist()
        tolls = Tolls(lambda resource, used: base[resource] + step[resource] * (used + 1), hop)
        hubs = self._random.sample(self._relays, min(len(self._relays), 1))
        found = []
        for family in self._families:
            crown = None
            for demand in family:
                tree = crown.graft(network, demand, tolls) if crown else None
                self.grown += len(tree) // 4 + 1 if tree else 2 * len(demand.needers)
                if not tree:
                    tree = cheapest_tree(network, demand.suppliers, demand.needers, tolls, hubs)
                    if tree and self._shares_crowns:
                        crown = Crown.of(network, tree, demand.needers)
                if tree:
                    found.append((self._number[demand], tree))
        return found
