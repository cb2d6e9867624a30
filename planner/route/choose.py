"""Chooses the sources, paths and trees between nodes that let the busiest resource finish soonest.

`passes` calls `route`. It tries candidate routings from the simplest to the most complex: direct
sends, one balanced tree for each demand, several trees, and pairs of binary trees. A candidate
replaces a simpler one only if it is clearly faster, or as fast with far fewer connections.
"""

import copy
from collections import Counter
from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np

from tensorway.planner.model.communicators import SETUP_SECONDS, network_room
from tensorway.planner.model.network import Hop, Network
from tensorway.planner.model.resources import CHUNK_OVERHEAD, HOP_LATENCY
from tensorway.planner.route.binary_trees import fold_chains
from tensorway.planner.route.demands import Demand, Routing, busy_seconds, endpoint_seconds
from tensorway.planner.route.multi_tree import multi_tree_routing
from tensorway.planner.route.single_tree import balanced_routing, direct_routing, rail_routings
from tensorway.planner.route.steiner import Costs, cheapest_tree
from tensorway.planner.tuning import FEW_PEERS_TIME_RATIO, MAX_TIME_RATIO, smallest_chunk

# If filling the chains' pipelines adds this fraction to the time, trees of _WIDTHS are tried too.
_SLOW_FILL = 0.1
_WIDTHS = (2, 4)
_BOTTLENECKS_TRIED = 3
# A routing has many peers if it has more than this many distinct hops for each port. Fewer
# connections then matter more than shorter paths.
_MANY_PEERS = 8
_MANY_GPU_PEERS = 2
_FEWEST_PEERS = 2  # Even a chain needs this many, whatever the cap.


class RoutingResult(NamedTuple):
    routing: Routing
    # True if no added node could make the copy faster, because latency or the NICs of the sources
    # and destinations set its time.
    is_final: bool


class _Candidate(NamedTuple):
    routing: Routing
    busiest: float
    seconds: float  # `busiest`, plus the time to fill the longest pipeline
    hops: int  # the number of distinct hops
    has_many_peers: bool
    setup: float  # the time to set up the communicators that GPUs cannot keep

    def beats(self, simpler: "_Candidate", peers_ratio: float) -> bool:
        """Of two candidates, one with far more hops must take under `peers_ratio` of the time."""
        ours, theirs = self.seconds + self.setup, simpler.seconds + simpler.setup
        if simpler.has_many_peers and self.hops * 2 < simpler.hops:
            return ours * peers_ratio < theirs
        if self.has_many_peers and simpler.hops * 2 < self.hops:
            return ours < theirs * peers_ratio
        return ours < theirs * MAX_TIME_RATIO


def route(
    network: Network, demands: Sequence[Demand], max_paths: int | None = None
) -> RoutingResult:
    if not demands:
        return RoutingResult([], True)
    network = _slowed_by_registers(network, demands)
    search = _RoutingSearch(network, demands)
    floor = search.floor
    has_choice = any(len(demand.suppliers) + len(demand.destinations) > 2 for demand in demands)
    if search.can_gain() or (search.best.has_many_peers and has_choice):
        chains = search.consider(balanced_routing(network, demands, floor))
        if chains and chains.seconds > chains.busiest * (1 + _SLOW_FILL):
            for width in _WIDTHS:
                search.consider(balanced_routing(network, demands, floor * width, 1.0))
    if search.best.setup and has_choice:
        search.consider(balanced_routing(network, demands, floor, most_sends=1))
    if search.can_gain() and search.needs_solver():
        seeds = [candidate.routing for candidate in search.tried]
        seeds += rail_routings(network, demands, floor)
        search.consider(multi_tree_routing(network, demands, seeds, floor, max_paths))
    search.fold(max_paths)
    at_floor = min(candidate.busiest for candidate in search.tried) * MAX_TIME_RATIO <= floor
    return RoutingResult(search.best.routing, at_floor or not search.can_gain())


def _slowed_by_registers(network: Network, demands: Sequence[Demand]) -> Network:
    """Return a copy of the network in which relays are no faster than their registers allow.

    A node that is neither a source nor a destination can pass on at most half of its registers in
    the time that it takes to handle one chunk.
    """
    ends = {node for demand in demands for node in (*demand.suppliers, *demand.destinations)}
    slowed = copy.copy(network)
    slowed.bandwidth = network.bandwidth.astype(float)
    for number, node in enumerate(network.nodes):
        if number not in ends and network.has_registers[number]:
            most = max(device.registers.total for device in node.devices) / 2 / CHUNK_OVERHEAD
            for port in network.ports[number]:
                both_ways = slowed.bandwidth[2 * port : 2 * port + 2]
                np.minimum(both_ways, most, out=both_ways)
    return slowed


class _RoutingSearch:
    """The candidates tried so far, and the best. `floor` is a time that no routing can beat."""

    def __init__(self, network: Network, demands: Sequence[Demand]) -> None:
        self._network = network
        self._demands = demands
        self._many_peers = _MANY_GPU_PEERS if network.has_gpu_ranks else _MANY_PEERS
        self._peers_ratio = FEW_PEERS_TIME_RATIO if network.has_gpu_ranks else MAX_TIME_RATIO
        self.best = self._evaluate(direct_routing(network, demands))
        self.tried = [self.best]
        self.floor = endpoint_seconds(network, demands)

    def can_gain(self) -> bool:
        """Return whether another routing could be clearly faster than the best so far.

        It would add a relay or a second path, and so would have to pay for one more hop's latency.
        """
        return self.best.seconds * MAX_TIME_RATIO > self.floor + 2 * HOP_LATENCY

    def consider(self, routing: Routing | None) -> _Candidate | None:
        if routing is None:
            return None
        candidate = self._evaluate(routing)
        self.tried.append(candidate)
        if candidate.beats(self.best, self._peers_ratio):
            self.best = candidate
        return candidate

    def fold(self, max_paths: int | None) -> None:
        """Try binary trees for routings that lose only because their chains fill slowly."""
        if self._network.forced:
            return
        for candidate in list(self.tried):
            if candidate.busiest < self.best.seconds * MAX_TIME_RATIO:
                folded = fold_chains(self._network, self._demands, candidate.routing)
                fits = max_paths is None or max(map(len, folded)) <= max_paths
                if fits and folded != candidate.routing:
                    self.consider(folded)

    def needs_solver(self) -> bool:
        """Return False if the lightest routing is limited by a load that no tree can avoid."""
        lightest = min(self.tried, key=lambda candidate: candidate.busiest)
        goal = lightest.busiest * MAX_TIME_RATIO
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
        """Return how long a resource would be busy if every tree avoided it as far as it could."""
        network = self._network
        costs = Costs(lambda other, _: float(other == resource), 1e-6)
        load = 0.0
        for demand, [(tree, _)] in zip(self._demands, routing, strict=True):
            if uses := list(network.uses(tree)).count(resource):
                spare = cheapest_tree(network, demand.suppliers, demand.destinations, costs) or tree
                load += demand.size * min(uses, list(network.uses(spare)).count(resource))
        return load / float(network.bandwidth[resource])

    def _evaluate(self, routing: Routing) -> _Candidate:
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
        hops = set().union(*(tree for routes in routing for tree, _ in routes))
        has_many_peers = len(hops) > self._many_peers * len({port for hop in hops for port in hop})
        setup = _setup_seconds(network, routing, hops) if network.has_gpu_ranks else 0.0
        return _Candidate(
            routing, busiest, busiest + fill, len(hops), has_many_peers or setup > 0, setup
        )


def _setup_seconds(network: Network, routing: Routing, hops: set[Hop]) -> float:
    """Estimate the time to set up the communicators that the most crowded GPU cannot keep.

    A node's GPUs share its peers evenly, except that one GPU makes all its sends in any one tree.
    """
    gpus = [sum(device.is_gpu for device in node.devices) for node in network.nodes]
    by_nccl = {
        hop
        for hop in hops
        if network.joins_by_nccl(hop) and all(gpus[network.node_of[port]] for port in hop)
    }
    ends = Counter(port for hop in by_nccl for port in hop)
    peers = Counter({port: ceil(n / gpus[network.node_of[port]]) for port, n in ends.items()})
    for tree in (tree for routes in routing for tree, _ in routes if len(tree) > 1):
        for port, sends in Counter(hop.sender for hop in tree if hop in by_nccl).items():
            peers[port] = max(peers[port], sends)
    nodes = ((network.node_of[port], count) for port, count in peers.items())
    excess = (
        count - max(network_room(network.nodes[n], gpus[n]), _FEWEST_PEERS) for n, count in nodes
    )
    return SETUP_SECONDS * max([0, *excess])
