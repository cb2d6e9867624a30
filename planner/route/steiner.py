"""Builds a cheap broadcast tree from some suppliers to some destinations, through relays if needed.

This is the shortest-path heuristic for Steiner trees: add the nearest destination by its cheapest
path, until none is left. The other modules of `route` call it with their own costs. Every tree
enters a node at most once, and obeys the hints about relays.
"""

import heapq
from collections.abc import Callable, Collection, Iterable, Sequence
from math import inf
from typing import NamedTuple

from tensorway.planner.model.network import NO_UPLINK, Hop, Network, Tree


class Costs(NamedTuple):
    # Takes a resource and the number of times that this tree has used it, and returns the cost of
    # one more use. The cost must never fall as that number grows.
    price: Callable[[int, int], float]
    hop: float  # added for each hop, which keeps out relays that do not help
    depth: float = 0.0  # added for each hop between a destination and its supplier


def grow_tree(
    network: Network,
    suppliers: Sequence[int],
    destinations: Collection[int],
    costs: Costs,
    avoid: Collection[int] = (),
) -> Tree | None:
    """Return a tree that uses no node of `avoid`, or None if a destination cannot be reached."""
    if not network.forced:
        return _TreeBuilder(network, costs, suppliers, avoid).reach(destinations)
    # The user has chosen the relays. Other relays are used only if there is no route without them.
    others = set(range(len(network.nodes))).difference(suppliers, destinations, network.forced)
    alone = _forced_tree(network, suppliers, destinations, costs, others.union(avoid))
    return alone or _forced_tree(network, suppliers, destinations, costs, avoid)


def cheapest_tree(
    network: Network,
    suppliers: Sequence[int],
    destinations: Collection[int],
    costs: Costs,
    hubs: Iterable[int] | None = None,
) -> Tree | None:
    """Return the cheapest of `grow_tree`'s tree and the trees that go through one of `hubs`.

    A hub is a node that is on no shortest path, but may help by sending to several destinations. If
    `hubs` is None and some node of the plain tree sends twice, the node that sends most cheaply is
    tried.
    """
    plain = grow_tree(network, suppliers, destinations, costs)
    if plain is None or len(destinations) < 2 or network.forced:
        return plain
    inside = {*suppliers, *(network.node_of[hop.receiver] for hop in plain)}
    if hubs is None:
        fans_out = len({network.node_of[hop.sender] for hop in plain}) < len(plain)
        hubs = _cheapest_hub(network, plain, inside, costs) if fans_out else ()
    trees = [plain]
    for hub in hubs:
        if hub not in inside:
            builder = _TreeBuilder(network, costs, suppliers, ())
            first_hops = builder.reach([hub], excluded=destinations)
            later_hops = first_hops and builder.reach(destinations)
            if (
                first_hops
                and later_hops
                and any(network.node_of[hop.sender] == hub for hop in later_hops)
            ):
                trees.append(first_hops + later_hops)
    return min(trees, key=lambda tree: tree_cost(network, tree, costs)) if trees[1:] else plain


def _cheapest_hub(network: Network, tree: Tree, inside: set[int], costs: Costs) -> list[int]:
    segments = {network.segment_of[port] for hop in tree for port in hop}
    candidates = [
        (costs.price(2 * port, 1), node)
        for segment in segments
        for port in network.members[segment]
        if (node := network.node_of[port]) not in inside
        and network.has_registers[node]
        and network.may_forward[node]
    ]
    return [min(candidates)[1]] if candidates else []


def tree_cost(network: Network, tree: Tree, costs: Costs) -> float:
    used: dict[int, int] = {}
    cost = costs.hop * len(tree)
    for resource in network.uses(tree):
        cost += costs.price(resource, used.get(resource, 0))
        used[resource] = used.get(resource, 0) + 1
    return cost


def _forced_tree(
    network: Network,
    suppliers: Sequence[int],
    destinations: Collection[int],
    costs: Costs,
    avoid: Collection[int],
) -> Tree | None:
    """Return the cheapest tree that passes a forced relay before it reaches any destination."""
    if forced := [node for node in suppliers if node in network.forced]:
        return _TreeBuilder(network, costs, forced, {*suppliers, *avoid}).reach(destinations)
    trees = []
    for relay in network.forced:
        others = set(destinations) - {relay}
        first_hops = _TreeBuilder(network, costs, suppliers, {*others, *avoid}).reach([relay])
        if first_hops is None:
            continue
        behind = {*suppliers, *avoid, *(network.node_of[hop.sender] for hop in first_hops)}
        later_hops = _TreeBuilder(network, costs, [relay], behind).reach(others)
        if later_hops is not None:
            trees.append(first_hops + later_hops)
    return min(trees, key=lambda tree: tree_cost(network, tree, costs), default=None)


class _Prices(dict[int, float]):
    """The current price of each resource.

    A price is computed on first use, because a tree touches few of a large cluster's resources.
    """

    def __init__(self, price: Callable[[int, int], float]) -> None:
        self[NO_UPLINK] = 0.0
        self._price = price
        self._used: dict[int, int] = {}

    def __missing__(self, resource: int) -> float:
        self[resource] = price = self._price(resource, 0)
        return price

    def charge(self, resources: Iterable[int]) -> None:
        for resource in resources:
            self._used[resource] = used = self._used.get(resource, 0) + 1
            self[resource] = self._price(resource, used)


class _TreeBuilder:
    def __init__(
        self, network: Network, costs: Costs, roots: Sequence[int], avoid: Collection[int]
    ) -> None:
        self._network = network
        self._costs = costs
        self._prices = _Prices(costs.price)
        self._taken = set(avoid)
        self._depth: dict[int, int] = {}
        # All three are keyed by segment. `_senders` is a heap of (cost, order of joining, port) for
        # the nodes that are in the tree. `_waiting` has the ports of the destinations, the most
        # expensive first. `_relays` has the ports of the nodes that could relay.
        self._senders: dict[int, list[tuple[float, int, int]]] = {}
        self._waiting: dict[int, list[int]] = {}
        self._relays: dict[int, list[int]] = {}
        self._destinations: set[int] = set()
        self._excluded: set[int] = set()
        for root in roots:
            self._join(root, 0)

    def reach(self, destinations: Collection[int], excluded: Collection[int] = ()) -> Tree | None:
        """Return the hops that add `destinations` to the tree, without relaying by `excluded`."""
        network = self._network
        self._destinations = set(destinations)
        self._excluded = self._destinations.union(excluded)
        self._waiting, self._relays = {}, {}
        ports = [
            p for node in destinations if network.has_registers[node] for p in network.ports[node]
        ]
        for port in sorted(ports, key=lambda p: (self._prices[2 * p + 1], p), reverse=True):
            self._waiting.setdefault(network.segment_of[port], []).append(port)
        tree: list[Hop] = []
        while self._destinations:
            path = self._nearest()
            if not path:
                return None
            self._prices.charge(network.uses(path))
            for sender, receiver in path:
                self._join(network.node_of[receiver], self._depth[network.node_of[sender]] + 1)
            tree += path
        return tuple(tree)

    def _join(self, node: int, depth: int) -> None:
        network = self._network
        self._taken.add(node)
        self._destinations.discard(node)
        self._depth[node] = depth
        if network.has_registers[node] and (depth == 0 or network.may_forward[node]):
            for port in network.ports[node]:
                heap = self._senders.setdefault(network.segment_of[port], [])
                heapq.heappush(heap, (self._sending_cost(port), len(self._depth), port))

    def _sending_cost(self, port: int) -> float:
        return self._prices[2 * port] + self._costs.depth * self._depth[self._network.node_of[port]]

    def _cheapest_sender(self, segment: int) -> tuple[float, int, int]:
        heap = self._senders[segment]
        while (cost := self._sending_cost(heap[0][2])) != heap[0][0]:
            heapq.heapreplace(heap, (cost, *heap[0][1:]))
        return heap[0]

    def _nearest(self) -> Tree:
        """Return the cheapest path from the tree to any destination, by Dijkstra over segments."""
        network, prices = self._network, self._prices
        step = self._costs.hop + self._costs.depth
        frontier: list[tuple[float, int, int, Tree]] = [
            (*self._cheapest_sender(segment), ()) for segment in self._senders
        ]
        heapq.heapify(frontier)
        left: set[int] = set()
        reached: dict[int, float] = {}
        best_cost = inf
        best: Tree = ()
        while frontier and frontier[0][0] + step < best_cost:
            cost, order, sender, hops_so_far = heapq.heappop(frontier)
            if network.segment_of[sender] in left:
                continue
            left.add(network.segment_of[sender])
            for segment, uplink in network.reachable[network.segment_of[sender]]:
                arrival = cost + step + prices[uplink]
                if arrival >= min(best_cost, reached.get(segment, inf)):
                    continue
                reached[segment] = arrival
                port = self._first_waiting(segment)
                if port is not None and arrival + prices[2 * port + 1] < best_cost:
                    best_cost, best = (
                        arrival + prices[2 * port + 1],
                        (*hops_so_far, Hop(sender, port)),
                    )
                for port, onward in self._onward_relays(segment, hops_so_far, left):
                    total = arrival + prices[2 * port + 1] + prices[2 * onward]
                    if total + step < best_cost:
                        entry = (total, order, onward, (*hops_so_far, Hop(sender, port)))
                        heapq.heappush(frontier, entry)
        return best

    def _first_waiting(self, segment: int) -> int | None:
        waiting = self._waiting.get(segment)
        while waiting and self._network.node_of[waiting[-1]] not in self._destinations:
            waiting.pop()
        return waiting[-1] if waiting else None

    def _onward_relays(
        self, segment: int, hops_so_far: Tree, left: set[int]
    ) -> list[tuple[int, int]]:
        """Return (port in, port out) for each relay that leads to a segment not yet searched."""
        network = self._network
        if segment not in self._relays:
            self._relays[segment] = self._find_relays(segment)
        passed = [network.node_of[hop.receiver] for hop in hops_so_far]
        return [
            (port, onward)
            for port in self._relays[segment]
            if (node := network.node_of[port]) not in self._taken and node not in passed
            for onward in network.ports[node]
            if network.segment_of[onward] not in left
        ]

    def _find_relays(self, segment: int) -> list[int]:
        network, prices = self._network, self._prices
        leads_on = len(network.reachable[segment]) > 1
        gateways: list[int] = []
        plain: list[int] = []
        for port in network.members[segment] if leads_on else network.gateways[segment]:
            node = network.node_of[port]
            able = network.has_registers[node] and network.may_forward[node]
            if able and node not in self._excluded and node not in self._taken:
                (gateways if len(network.ports[node]) > 1 else plain).append(port)
        # Nodes with one port all lead to the same segments, so only the cheapest needs to be tried.
        cheapest = heapq.nsmallest(1, plain, key=lambda p: prices[2 * p] + prices[2 * p + 1])
        return gateways + cheapest
