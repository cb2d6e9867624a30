"""Cheap broadcast trees: join the nearest needer by its shortest path, until none is left."""

import heapq
from collections.abc import Callable, Collection, Iterable, Sequence
from math import inf
from typing import NamedTuple

from tensorway.planner.model.network import NO_UPLINK, Hop, Network, Tree


class Tolls(NamedTuple):
    # (resource, how often this tree has used it) -> the cost of one more use; it never falls
    price: Callable[[int, int], float]
    hop: float  # for each hop: this keeps out relays that do not pay
    depth: float = 0.0  # for each hop between a needer and its supplier


def grow_tree(
    network: Network,
    suppliers: Sequence[int],
    needers: Collection[int],
    tolls: Tolls,
    avoid: Collection[int] = (),
) -> Tree | None:
    """A tree that keeps clear of `avoid`, or None if some needer cannot be reached."""
    if not network.forced:
        return _Growth(network, tolls, suppliers, avoid).reach(needers)
    # The user has chosen the relays: others are used only where there is no way without them.
    others = set(range(len(network.nodes))).difference(suppliers, needers, network.forced)
    alone = _forced_tree(network, suppliers, needers, tolls, others.union(avoid))
    return alone or _forced_tree(network, suppliers, needers, tolls, avoid)


def cheapest_tree(
    network: Network,
    suppliers: Sequence[int],
    needers: Collection[int],
    tolls: Tolls,
    hubs: Iterable[int] | None = None,
) -> Tree | None:
    """Also tries going by a hub: a node that is on no shortest path may still pay by fanning out.

    The default is the one that sends most cheaply, if any node of the plain tree sends twice.
    """
    plain = grow_tree(network, suppliers, needers, tolls)
    if plain is None or len(needers) < 2 or network.forced:
        return plain
    inside = {*suppliers, *(network.node_of[hop.receiver] for hop in plain)}
    if hubs is None:
        fans_out = len({network.node_of[hop.sender] for hop in plain}) < len(plain)
        hubs = _cheapest_hub(network, plain, inside, tolls) if fans_out else ()
    trees = [plain]
    for hub in hubs:
        if hub not in inside:
            growth = _Growth(network, tolls, suppliers, ())
            stem = growth.reach([hub], spared=needers)
            crown = stem and growth.reach(needers)
            if stem and crown and any(network.node_of[hop.sender] == hub for hop in crown):
                trees.append(stem + crown)
    return min(trees, key=lambda tree: tree_cost(network, tree, tolls)) if trees[1:] else plain


def _cheapest_hub(network: Network, tree: Tree, inside: set[int], tolls: Tolls) -> list[int]:
    segments = {network.segment_of[port] for hop in tree for port in hop}
    offers = [
        (tolls.price(2 * port, 1), node)
        for segment in segments
        for port in network.members[segment]
        if (node := network.node_of[port]) not in inside
        and network.has_registers[node]
        and network.may_forward[node]
    ]
    return [min(offers)[1]] if offers else []


def tree_cost(network: Network, tree: Tree, tolls: Tolls) -> float:
    used: dict[int, int] = {}
    cost = tolls.hop * len(tree)
    for resource in network.uses(tree):
        cost += tolls.price(resource, used.get(resource, 0))
        used[resource] = used.get(resource, 0) + 1
    return cost


def _forced_tree(
    network: Network,
    suppliers: Sequence[int],
    needers: Collection[int],
    tolls: Tolls,
    avoid: Collection[int],
) -> Tree | None:
    if forced := [node for node in suppliers if node in network.forced]:
        return _Growth(network, tolls, forced, {*suppliers, *avoid}).reach(needers)
    trees = []
    for relay in network.forced:
        others = set(needers) - {relay}
        stem = _Growth(network, tolls, suppliers, {*others, *avoid}).reach([relay])
        if stem is None:
            continue
        behind = {*suppliers, *avoid, *(network.node_of[hop.sender] for hop in stem)}
        crown = _Growth(network, tolls, [relay], behind).reach(others)
        if crown is not None:
            trees.append(stem + crown)
    return min(trees, key=lambda tree: tree_cost(network, tree, tolls), default=None)


class _Prices(dict[int, float]):
    """Worked out on first use, since a tree touches few of a large cluster's resources."""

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


class _Growth:
    def __init__(
        self, network: Network, tolls: Tolls, roots: Sequence[int], avoid: Collection[int]
    ) -> None:
        self._network = network
        self._tolls = tolls
        self._prices = _Prices(tolls.price)
        self._taken = set(avoid)
        self._depth: dict[int, int] = {}
        # By segment: a heap of (cost, order of joining, port) of the nodes that have the data;
        # the needers' ports, dearest first; and the ports of nodes that might relay.
        self._senders: dict[int, list[tuple[float, int, int]]] = {}
        self._waiting: dict[int, list[int]] = {}
        self._relays: dict[int, list[int]] = {}
        self._needers: set[int] = set()
        self._spared: set[int] = set()
        for root in roots:
            self._join(root, 0)

    def reach(self, needers: Collection[int], spared: Collection[int] = ()) -> Tree | None:
        """The hops that add `needers` to the tree, none of them through the nodes `spared`."""
        network = self._network
        self._needers = set(needers)
        self._spared = self._needers.union(spared)
        self._waiting, self._relays = {}, {}
        ports = [p for node in needers if network.has_registers[node] for p in network.ports[node]]
        for port in sorted(ports, key=lambda p: (self._prices[2 * p + 1], p), reverse=True):
            self._waiting.setdefault(network.segment_of[port], []).append(port)
        tree: list[Hop] = []
        while self._needers:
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
        self._needers.discard(node)
        self._depth[node] = depth
        if network.has_registers[node] and (depth == 0 or network.may_forward[node]):
            for port in network.ports[node]:
                heap = self._senders.setdefault(network.segment_of[port], [])
                heapq.heappush(heap, (self._sending_cost(port), len(self._depth), port))

    def _sending_cost(self, port: int) -> float:
        return self._prices[2 * port] + self._tolls.depth * self._depth[self._network.node_of[port]]

    def _cheapest_sender(self, segment: int) -> tuple[float, int, int]:
        heap = self._senders[segment]
        while (cost := self._sending_cost(heap[0][2])) != heap[0][0]:
            heapq.heapreplace(heap, (cost, *heap[0][1:]))
        return heap[0]

    def _nearest(self) -> Tree:
        """Dijkstra over segments, from every node that has the data to any needer."""
        network, prices = self._network, self._prices
        step = self._tolls.hop + self._tolls.depth
        frontier: list[tuple[float, int, int, Tree]] = [
            (*self._cheapest_sender(segment), ()) for segment in self._senders
        ]
        heapq.heapify(frontier)
        left: set[int] = set()
        reached: dict[int, float] = {}
        best_cost = inf
        best: Tree = ()
        while frontier and frontier[0][0] + step < best_cost:
            cost, order, sender, trail = heapq.heappop(frontier)
            if network.segment_of[sender] in left:
                continue
            left.add(network.segment_of[sender])
            for segment, uplink in network.links[network.segment_of[sender]]:
                arrival = cost + step + prices[uplink]
                if arrival >= min(best_cost, reached.get(segment, inf)):
                    continue
                reached[segment] = arrival
                port = self._first_waiting(segment)
                if port is not None and arrival + prices[2 * port + 1] < best_cost:
                    best_cost, best = arrival + prices[2 * port + 1], (*trail, Hop(sender, port))
                for port, onward in self._ways_on(segment, trail, left):
                    total = arrival + prices[2 * port + 1] + prices[2 * onward]
                    if total + step < best_cost:
                        entry = (total, order, onward, (*trail, Hop(sender, port)))
                        heapq.heappush(frontier, entry)
        return best

    def _first_waiting(self, segment: int) -> int | None:
        waiting = self._waiting.get(segment)
        while waiting and self._network.node_of[waiting[-1]] not in self._needers:
            waiting.pop()
        return waiting[-1] if waiting else None

    def _ways_on(self, segment: int, trail: Tree, left: set[int]) -> list[tuple[int, int]]:
        """(the port in, the port out) of each relay that leads somewhere new."""
        network = self._network
        if segment not in self._relays:
            self._relays[segment] = self._find_relays(segment)
        passed = [network.node_of[hop.receiver] for hop in trail]
        return [
            (port, onward)
            for port in self._relays[segment]
            if (node := network.node_of[port]) not in self._taken and node not in passed
            for onward in network.ports[node]
            if network.segment_of[onward] not in left
        ]

    def _find_relays(self, segment: int) -> list[int]:
        network, prices = self._network, self._prices
        leads_on = len(network.links[segment]) > 1
        gateways: list[int] = []
        plain: list[int] = []
        for port in network.members[segment] if leads_on else network.gateways[segment]:
            node = network.node_of[port]
            able = network.has_registers[node] and network.may_forward[node]
            if able and node not in self._spared and node not in self._taken:
                (gateways if len(network.ports[node]) > 1 else plain).append(port)
        # Nodes with one port all lead to the same places, so the cheapest stands for them all.
        cheapest = heapq.nsmallest(1, plain, key=lambda p: prices[2 * p] + prices[2 * p + 1])
        return gateways + cheapest
