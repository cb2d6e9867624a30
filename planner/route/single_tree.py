"""Builds routings that have one tree for each demand, greedily and without a solver.

`choose` tries them as candidates, and passes them to `multi_tree` as starting points.
`direct_routing` runs first, so it is the one that reports a destination that cannot be reached.
"""

import copy
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from tensorway.core.errors import InputError
from tensorway.planner.model.network import Network, Tree
from tensorway.planner.route.demands import Demand, Route, Routing
from tensorway.planner.route.steiner import Costs, cheapest_tree, grow_tree

# The aim is to minimise the longest busy time. The sum of all busy times to this power is a smooth
# approximation of that.
_POWER = 6
_HOP_COST = 1e-4
_EXTRA_SEND_COST = 1e3
# In `rail_routings`, the other networks appear to have this fraction of their speed.
_OFF_RAIL = 1e-3


class SharedSubtree(NamedTuple):
    """The part of a tree below the first destinations that it reaches.

    Demands with the same destinations can all use it. A thousand ranks then use one set of
    connections, and the tree is built only once.
    """

    roots: list[int]
    hops: Tree
    nodes: frozenset[int]  # every node of the subtree except its roots

    @classmethod
    def of(cls, network: Network, tree: Tree, destinations: Sequence[int]) -> "SharedSubtree":
        wanted = set(destinations)
        roots, hops, inside = [], [], set()
        for hop in tree:
            receiver = network.node_of[hop.receiver]
            if network.node_of[hop.sender] in inside:
                hops.append(hop)
                inside.add(receiver)
            elif receiver in wanted:
                roots.append(receiver)
                inside.add(receiver)
        return cls(roots, tuple(hops), frozenset(inside.difference(roots)))

    def attach(self, network: Network, demand: Demand, costs: Costs) -> Tree | None:
        """Return a tree from the demand's suppliers through this subtree, or None."""
        if network.forced or self.nodes.intersection(demand.suppliers):
            return None
        first_hops = grow_tree(network, demand.suppliers, self.roots, costs, self.nodes)
        return first_hops and first_hops + self.hops


def direct_routing(network: Network, demands: Sequence[Demand]) -> Routing:
    """Route by the fewest hops, and among equally short paths by the least busy one."""
    loads = _Loads(network)
    longest = sum(d.size * len(d.destinations) for d in demands) / min(loads.bandwidth, default=1)
    trees = {}
    for demand in sorted(demands, key=lambda demand: -demand.size):
        costs = loads.linear_costs(demand.size, hop=4 * longest)
        tree = grow_tree(network, demand.suppliers, demand.destinations, costs)
        if tree is None:
            raise _no_route(network, demand, costs)
        trees[demand] = tree
        loads.add(tree, demand.size)
    return [[Route(trees[demand], 1.0)] for demand in demands]


def balanced_routing(
    network: Network,
    demands: Sequence[Demand],
    seconds: float,
    depth_cost: float = 0.0,
    most_sends: float = inf,
) -> Routing | None:
    """Give each demand in turn the tree that adds least to the busiest resources.

    `seconds` is an estimate of the copy's time. A larger `depth_cost` gives shallower trees. A node
    sends more than `most_sends` times in one tree only if no other node can.
    """
    loads = _Loads(network, most_sends)
    total = sum(demand.size for demand in demands)
    trees = {}
    for similar in group_by_destinations(demands):
        size = sum(demand.size for demand in similar)
        costs = loads.steep_costs(size, seconds, size / total, depth_cost)
        first_tree = cheapest_tree(network, similar[0].suppliers, similar[0].destinations, costs)
        if first_tree is None:
            return None
        subtree = SharedSubtree.of(network, first_tree, similar[0].destinations)
        for demand in similar:
            costs = loads.steep_costs(demand.size, seconds, demand.size / total, depth_cost)
            tree = first_tree if len(similar) == 1 else subtree.attach(network, demand, costs)
            tree = tree or grow_tree(network, demand.suppliers, demand.destinations, costs)
            if tree is None:
                return None
            trees[demand] = tree
            loads.add(tree, demand.size)
    return [[Route(trees[demand], 1.0)] for demand in demands]


def rail_routings(network: Network, demands: Sequence[Demand], seconds: float) -> list[Routing]:
    """If several networks each join all sources and destinations, return a routing for each.

    Such a network is called a rail. Each routing stays on its own rail as far as it can.
    """
    ends = {node for demand in demands for node in (*demand.suppliers, *demand.destinations)}
    rails = set.intersection(*({network.network_of[p] for p in network.ports[n]} for n in ends))
    routings = []
    for rail in sorted(rails) if len(rails) > 1 else ():
        biased = copy.copy(network)
        on_rail = [each.kind == "nic" and each.name == rail for each in network.resources]
        biased.bandwidth = network.bandwidth * np.where(on_rail, 1, _OFF_RAIL)
        routings.append(balanced_routing(biased, demands, seconds))
    return [routing for routing in routings if routing]


def group_by_destinations(demands: Sequence[Demand]) -> list[list[Demand]]:
    """Group the demands that have the same destinations. Larger demands come first."""
    found: dict[tuple[int, ...], list[Demand]] = {}
    for demand in sorted(demands, key=lambda demand: -demand.size):
        found.setdefault(demand.destinations, []).append(demand)
    return list(found.values())


class _Loads:
    """The bytes that the trees chosen so far put on each resource."""

    def __init__(self, network: Network, most_sends: float = inf) -> None:
        self._network = network
        self._most_sends = most_sends
        self.bandwidth: list[float] = network.bandwidth.tolist()
        self._bytes = [0.0] * len(self.bandwidth)

    def add(self, tree: Tree, size: float) -> None:
        for resource in self._network.uses(tree):
            self._bytes[resource] += size

    def linear_costs(self, size: float, hop: float) -> Costs:
        def price(resource: int, used: int) -> float:
            return (self._bytes[resource] + size * (used + 1)) / self.bandwidth[resource]

        return Costs(price, 0.0, hop)

    def steep_costs(self, size: float, seconds: float, weight: float, depth: float) -> Costs:
        def price(resource: int, used: int) -> float:
            capacity = self.bandwidth[resource] * seconds
            before = self._bytes[resource] + size * used
            added = ((before + size) / capacity) ** _POWER - (before / capacity) ** _POWER
            return added + _EXTRA_SEND_COST * (used >= self._most_sends)

        return Costs(price, _HOP_COST * weight, depth * weight)


def _no_route(network: Network, demand: Demand, costs: Costs) -> InputError:
    """Return an error that names the cause, found by lifting one restriction after another."""
    lost = next(
        (n for n in demand.destinations if not grow_tree(network, demand.suppliers, [n], costs)),
        demand.destinations[0],
    )
    what = f"no route from node {network.names(demand.suppliers)} to node {network.names([lost])}"
    freed = copy.copy(network)
    freed.forced = ()
    if network.forced and grow_tree(freed, demand.suppliers, [lost], costs):
        return InputError(f"{what} through the forced relay {network.names(network.forced)}")
    for rule, reason in (
        ("may_forward", "is forbidden as a relay"),
        ("has_registers", "has no registers"),
    ):
        setattr(freed, rule, [True] * len(network.nodes))
        if path := grow_tree(freed, demand.suppliers, [lost], costs):
            nodes = dict.fromkeys(network.node_of[port] for hop in path for port in hop)
            checked = list(nodes)[1:-1] if rule == "may_forward" else nodes
            blocking = [node for node in checked if not getattr(network, rule)[node]]
            return InputError(f"{what}: node {network.names(blocking)} {reason}")
    freed.reachable = network.joined
    if path := grow_tree(freed, demand.suppliers, [lost], costs):
        return InputError(f"{what}: {next(filter(None, map(network.obstacle, path)))}")
    return InputError(
        f"{what}: they are not joined by any network, uplink or relay that the copy may use"
    )
