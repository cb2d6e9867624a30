"""Pass 2: choose sources, paths and trees between nodes, to minimise the busiest resource's time.

Candidates come simplest first, and one replaces another only if it is clearly faster.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorway.planner.model.network import Network
from tensorway.planner.model.resources import CHUNK_OVERHEAD, HOP_LATENCY
from tensorway.planner.route.binary_trees import fold_chains
from tensorway.planner.route.demands import Demand, Routing, busy_seconds, endpoint_seconds
from tensorway.planner.route.multi_tree import pack_trees
from tensorway.planner.route.single_tree import balanced_routing, direct_routing, rail_routings
from tensorway.planner.route.steiner import Tolls, cheapest_tree
from tensorway.planner.tuning import WORTHWHILE, smallest_chunk

# Where filling a chain takes this share of the time, trees that are this wide are tried.
_SLOW_FILL = 0.1
_WIDTHS = (2, 4)
_BOTTLENECKS_TRIED = 3
# With more peers than this for each node, fewer connections count for more than fewer hops.
_SPRAWL = 8


class Routes(NamedTuple):
    routing: Routing
    # No other node could make it faster: the ends' own NICs, or latency, set the time.
    is_final: bool


class _Candidate(NamedTuple):
    routing: Routing
    busiest: float
    seconds: float  # with the time to fill its longest pipeline
    links: int  # distinct hops
    sprawls: bool

    def beats(self, simpler: "_Candidate") -> bool:
        if simpler.sprawls and self.links * 2 < simpler.links:
            return self.seconds * WORTHWHILE < simpler.seconds
        return self.seconds < simpler.seconds * WORTHWHILE


def route(network: Network, demands: Sequence[Demand], max_paths: int | None = None) -> Routes:
    if not demands:
        return Routes([], True)
    network = _slowed_by_registers(network, demands)
    search = _Search(network, demands)
    floor = search.floor
    if search.can_gain() or search.best.sprawls:
        chains = search.consider(balanced_routing(network, demands, floor))
        if chains and chains.seconds > chains.busiest * (1 + _SLOW_FILL):
            for width in _WIDTHS:
                search.consider(balanced_routing(network, demands, floor * width, 1.0))
    if search.can_gain() and search.needs_solver():
        seeds = [candidate.routing for candidate in search.tried]
        seeds += rail_routings(network, demands, floor)
        search.consider(pack_trees(network, demands, seeds, floor, max_paths))
    search.fold(max_paths)
    at_floor = min(candidate.busiest for candidate in search.tried) * WORTHWHILE <= floor
    return Routes(search.best.routing, at_floor or not search.can_gain())


def _slowed_by_registers(network: Network, demands: Sequence[Demand]) -> Network:
    """An idle node relays at most half its registers in the time that a chunk takes to handle."""
    ends = {node for demand in demands for node in (*demand.suppliers, *demand.needers)}
    slowed = copy.copy(network)
    slowed.bandwidth = network.bandwidth.astype(float)
    for number, node in enumerate(network.nodes):
        if number not in ends and network.has_registers[number]:
            most = max(device.registers.total for device in node.devices) / 2 / CHUNK_OVERHEAD
            for port in network.ports[number]:
                both_ways = slowed.bandwidth[2 * port : 2 * port + 2]
                np.minimum(both_ways, most, out=both_ways)
    return slowed


class _Search:
    def __init__(self, network: Network, demands: Sequence[Demand]) -> None:
        self._network = network
        self._demands = demands
        self.best = self._judge(direct_routing(network, demands))
        self.tried = [self.best]
        self.floor = endpoint_seconds(network, demands)

    def can_gain(self) -> bool:
        """Any other routing has a relay or a second path, and so one more hop to wait for."""
        return self.best.seconds * WORTHWHILE > self.floor + 2 * HOP_LATENCY

    def consider(self, routing: Routing | None) -> _Candidate | None:
        if routing is None:
            return None
        candidate = self._judge(routing)
        self.tried.append(candidate)
        if candidate.beats(self.best):
            self.best = candidate
        return candidate

    def fold(self, max_paths: int | None) -> None:
        """Try folding the routings that only the time to fill their chains holds back."""
        if self._network.forced:
            return
        for candidate in list(self.tried):
            if candidate.busiest < self.best.seconds * WORTHWHILE:
                folded = fold_chains(self._network, self._demands, candidate.routing)
                fits = max_paths is None or max(map(len, folded)) <= max_paths
                if fits and folded != candidate.routing:
                    self.consider(folded)

    def needs_solver(self) -> bool:
        """Not if some routing is already held back only by a load that it cannot shed."""
        lightest = min(self.tried, key=lambda candidate: candidate.busiest)
        goal = lightest.busiest * WORTHWHILE
        if goal <= self.floor:
            return False
        busy = busy_seconds(self._network, self._demands, lightest.routing)
        busiest = np.argsort(-busy, kind="stable")[:_BOTTLENECKS_TRIED].tolist()
        return all(
            self._least_seconds(resource, lightest.routing) < goal
            for resource in busiest
            if busy[resource] >= goal
        )

    def _least_seconds(self, resource: int, routing: Routing) -> float:
        """How long a resource would work if every tree did all it could to spare it."""
        network = self._network
        tolls = Tolls(lambda other, _: float(other == resource), 1e-6)
        load = 0.0
        for demand, [(tree, _)] in zip(self._demands, routing, strict=True):
            if uses := list(network.uses(tree)).count(resource):
                spare = cheapest_tree(network, demand.suppliers, demand.needers, tolls) or tree
                load += demand.size * min(uses, list(network.uses(spare)).count(resource))
        return load / float(network.bandwidth[resource])

    def _judge(self, routing: Routing) -> _Candidate:
        network = self._network
        speeds = network.bandwidth.tolist()
        fill = 0.0
        for demand, routes in zip(self._demands, routing, strict=True):
            for tree, share in routes:
                speed = min(speeds[resource] for resource in network.uses(tree))
                chunk = min(demand.size * share, smallest_chunk(speed))
                depth = network.depth(tree)
                waits = depth + len(routes) - 1
                fill = max(fill, waits * HOP_LATENCY + (depth - 1) * chunk / speed)
        busiest = float(busy_seconds(network, self._demands, routing).max())
        links = set().union(*(tree for routes in routing for tree, _ in routes))
        sprawls = len(links) > _SPRAWL * len({port for hop in links for port in hop})
        return _Candidate(routing, busiest, busiest + fill, len(links), sprawls)
