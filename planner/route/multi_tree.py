"""Divides each demand among several trees, by column generation.

The master LP chooses each known tree's share so that the busiest resource finishes soonest. Its
dual values give each resource a price, and the cheapest tree at those prices is added for the next
round. `choose` calls `multi_tree_routing` when one tree for each demand is not fast enough.
"""

import random
from collections.abc import Iterable, Sequence

import numpy as np

from tensorway.planner.arrays import Floats
from tensorway.planner.lp.master import Column, TreeShares
from tensorway.planner.model.network import Network, Tree
from tensorway.planner.route.demands import Demand, Route, Routing, busy_seconds
from tensorway.planner.route.single_tree import SharedSubtree, group_by_destinations
from tensorway.planner.route.steiner import Costs, cheapest_tree

# The search is limited by a count of hops and not by the clock, so that a problem always gets the
# same plan.
_MAX_HOPS_GROWN = 120_000
_MAX_ROUNDS = 150
_MAX_STALLED_ROUNDS = 12
_PROGRESS = 1e-4
# Every hop has a small cost, as this fraction of the time. Among equally fast plans, the LP then
# picks the one that moves the fewest bytes.
_HOP_COST = 2e-4
# Trees with small shares are dropped as long as the time grows by no more than this fraction.
_ALLOWED_SLOWDOWN = 0.003
_NEGLIGIBLE = 1e-6
_STEEPNESS = 8


def multi_tree_routing(
    network: Network,
    demands: Sequence[Demand],
    seeds: Iterable[Routing],
    floor: float,
    max_paths: int | None,
) -> Routing | None:
    """Improve on the routings in `seeds`, or return None if the solver fails.

    `floor` is a time that no routing can beat, so the search stops on reaching it.
    """
    master = _Master(network, demands, floor)
    for routing in seeds:
        master.add((n, tree) for n, routes in enumerate(routing) for tree, _ in routes)
    if not master.solve():
        return None
    pricer = _Pricer(network, demands)
    best, stalled = master.time, 0
    for _ in range(_MAX_ROUNDS):
        if (
            master.time <= 1 + _PROGRESS
            or stalled > _MAX_STALLED_ROUNDS
            or pricer.grown > _MAX_HOPS_GROWN
        ):
            break
        if master.add(pricer.candidates(master, stalled)) and not master.solve():
            return None
        stalled = stalled + 1 if master.time > best * (1 - _PROGRESS) else 0
        best = best if stalled else master.time
    return master.simplest(max_paths)


class _Master(TreeShares):
    """The master LP for trees of nodes. Its times are multiples of `floor`."""

    def __init__(self, network: Network, demands: Sequence[Demand], floor: float) -> None:
        super().__init__(network.bandwidth * floor, len(demands))
        self._network = network
        self._demands = demands
        self.hop_cost = _HOP_COST / sum(
            demand.size * len(demand.destinations) for demand in demands
        )
        self._trees: list[tuple[int, Tree]] = []
        self._known: set[tuple[int, frozenset[object]]] = set()

    def add(self, candidates: Iterable[tuple[int, Tree]]) -> bool:
        """Add pairs of (demand number, tree), and return whether any of them was new."""
        columns = []
        for number, tree in candidates:
            if (number, frozenset(tree)) in self._known:
                continue
            self._known.add((number, frozenset(tree)))
            self._trees.append((number, tree))
            size, uses = self._demands[number].size, self._network.uses(tree)
            columns.append(Column(number, size, uses, self.hop_cost * size * len(tree)))
        self._add_columns(columns)
        return bool(columns)

    def busy(self) -> Floats:
        """Return each resource's busy time as a fraction of the busiest resource's."""
        routing = [self._routes(own) for own in self._used()]
        seconds = busy_seconds(self._network, self._demands, routing)
        return seconds / seconds.max()

    def simplest(self, max_paths: int | None) -> Routing:
        """Return the routing without its smallest trees.

        Trees are dropped first to meet `max_paths`, and then wherever that costs almost no time.
        """
        self._limit_shares(np.flatnonzero(self.shares <= _NEGLIGIBLE).tolist(), 0)
        while max_paths and (extra := [own[0] for own in self._used() if len(own) > max_paths]):
            self._limit_shares(extra, 0)
            if not self.solve():
                break
        limit = self.time * (1 + _ALLOWED_SLOWDOWN)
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
        """Return the trees that carry bytes of each demand, the smallest share first."""
        used: list[list[int]] = [[] for _ in self._demands]
        carrying = np.flatnonzero(self.shares > _NEGLIGIBLE)
        for tree in carrying[np.argsort(self.shares[carrying], kind="stable")].tolist():
            used[self._trees[tree][0]].append(tree)
        return used

    def _routes(self, trees: list[int]) -> list[Route]:
        shares = (self.shares[trees] / self.shares[trees].sum()).tolist()
        return [Route(self._trees[n][1], share) for n, share in zip(trees, shares, strict=True)]


class _Pricer:
    """Searches for new trees that could improve the master LP."""

    def __init__(self, network: Network, demands: Sequence[Demand]) -> None:
        self._network = network
        self._number = {demand: number for number, demand in enumerate(demands)}
        self._demand_groups = group_by_destinations(demands)
        self._random = random.Random(0)
        able = zip(network.has_registers, network.may_forward, strict=True)
        self._relays = [node for node, conditions in enumerate(able) if all(conditions)]
        self._average: Floats | None = None
        self._shares_subtrees = sum(len(d.destinations) for d in demands) * 50 > _MAX_HOPS_GROWN
        self.grown = 0

    def candidates(self, master: _Master, stalled: int) -> list[tuple[int, Tree]]:
        """Return new trees for the master, as pairs of (demand number, tree).

        It searches with three sets of prices: the LP's own, their running average, and prices that
        follow the loads. The search is not exact, so random noise is added when the LP stalls.
        """
        prices = master.prices
        self._average = prices if self._average is None else 0.75 * self._average + 0.25 * prices
        noise = 0.15 * min(stalled, 5)
        noise_factors = np.exp([self._random.gauss(0, noise) for _ in prices])
        # Most prices are 0. A small extra price makes the search prefer the faster and the less
        # used of those free resources.
        mean_price = float(prices @ self._network.bandwidth) / len(prices) / self._network.bandwidth
        # Where many resources are equally busy the LP prices only one, and a tree that avoids only
        # that one gains nothing. Prices that follow the loads find a tree that avoids them all.
        by_load = master.busy() ** _STEEPNESS * mean_price
        return [
            *self._trees(prices * noise_factors, 1e-3 * mean_price, master.hop_cost),
            *self._trees(self._average * noise_factors, 0.05 * mean_price, master.hop_cost),
            *self._trees(by_load, 0.1 * by_load + 1e-3 * mean_price, 0.01 * master.hop_cost),
        ]

    def _trees(self, prices: Floats, reuse_prices: Floats, hop: float) -> list[tuple[int, Tree]]:
        network, base, step = self._network, prices.tolist(), reuse_prices.tolist()
        costs = Costs(lambda resource, used: base[resource] + step[resource] * (used + 1), hop)
        hubs = self._random.sample(self._relays, min(len(self._relays), 1))
        found = []
        for similar in self._demand_groups:
            subtree = None
            for demand in similar:
                tree = subtree.attach(network, demand, costs) if subtree else None
                self.grown += len(tree) // 4 + 1 if tree else 2 * len(demand.destinations)
                if not tree:
                    tree = cheapest_tree(
                        network, demand.suppliers, demand.destinations, costs, hubs
                    )
                    if tree and self._shares_subtrees:
                        subtree = SharedSubtree.of(network, tree, demand.destinations)
                if tree:
                    found.append((self._number[demand], tree))
        return found
