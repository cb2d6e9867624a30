"""Routings of one tree a demand, found without a solver."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorway.core.errors import InputError
from tensorway.planner.model.network import Network, Tree
from tensorway.planner.route.demands import Demand, Route, Routing
from tensorway.planner.route.steiner import Tolls, cheapest_tree, grow_tree

# The sum of the resources' times to this power stands in for their maximum.
_POWER = 6
_HOP_TOLL = 1e-4
_OFF_RAIL = 1e-3  # the share of their speed that other networks seem to have


class Crown(NamedTuple):
    """The part of a tree below its first needers, which demands with the same needers can share.

    Sharing it keeps a thousand ranks on one set of connections, and spares growing it again.
    """

    heads: list[int]
    hops: Tree
    nodes: frozenset[int]  # all but the heads

    @classmethod
    def of(cls, network: Network, tree: Tree, needers: Sequence[int]) -> "Crown":
        wanted = set(needers)
        heads, hops, inside = [], [], set()
        for hop in tree:
            receiver = network.node_of[hop.receiver]
            if network.node_of[hop.sender] in inside:
                hops.append(hop)
                inside.add(receiver)
            elif receiver in wanted:
                heads.append(receiver)
                inside.add(receiver)
        return cls(heads, tuple(hops), frozenset(inside.difference(heads)))

    def graft(self, network: Network, demand: Demand, tolls: Tolls) -> Tree | None:
        if network.forced or self.nodes.intersection(demand.suppliers):
            return None
        stem = grow_tree(network, demand.suppliers, self.heads, tolls, self.nodes)
        return stem and stem + self.hops


def direct_routing(network: Network, demands: Sequence[Demand]) -> Routing:
    """As few hops as can be, over the least busy of equally short ways."""
    loads = _Loads(network)
    longest = sum(d.size * len(d.needers) for d in demands) / min(loads.bandwidth, default=1)
    trees = {}
    for demand in sorted(demands, key=lambda demand: -demand.size):
        tolls = loads.linear_tolls(demand.size, hop=4 * longest)
        tree = grow_tree(network, demand.suppliers, demand.needers, tolls)
        if tree is None:
            raise _no_route(network, demand, tolls)
        trees[demand] = tree
        loads.add(tree, demand.size)
    return [[Route(trees[demand], 1.0)] for demand in demands]


def balanced_routing(
    network: Network, demands: Sequence[Demand], seconds: float, depth_toll: float = 0.0
) -> Routing | None:
    """Each tree in turn adds least to the busiest resources. `seconds` is a guess at the time."""
    loads = _Loads(network)
    total = sum(demand.size for demand in demands)
    trees = {}
    for family in families(demands):
        size = sum(demand.size for demand in family)
        tolls = loads.steep_tolls(size, seconds, size / total, depth_toll)
        model = cheapest_tree(network, family[0].suppliers, family[0].needers, tolls)
        if model is None:
            return None
        crown = Crown.of(network, model, family[0].needers)
        for demand in family:
            tolls = loads.steep_tolls(demand.size, seconds, demand.size / total, depth_toll)
            tree = model if len(family) == 1 else crown.graft(network, demand, tolls)
            tree = tree or grow_tree(network, demand.suppliers, demand.needers, tolls)
            if tree is None:
                return None
            trees[demand] = tree
            loads.add(tree, demand.size)
    return [[Route(trees[demand], 1.0)] for demand in demands]


def rail_routings(network: Network, demands: Sequence[Demand], seconds: float) -> list[Routing]:
    """Where several networks each join all the ends, a routing that keeps to each of them."""
    ends = {node for demand in demands for node in (*demand.suppliers, *demand.needers)}
    rails = set.intersection(*({network.network_of[p] for p in network.ports[n]} for n in ends))
    routings = []
    for rail in sorted(rails) if len(rails) > 1 else ():
        biased = copy.copy(network)
        on_rail = [each.kind == "nic" and each.name == rail for each in network.resources]
        biased.bandwidth = network.bandwidth * np.where(on_rail, 1, _OFF_RAIL)
        routings.append(balanced_routing(biased, demands, seconds))
    return [routing for routing in routings if routing]


def families(demands: Sequence[Demand]) -> list[list[Demand]]:
    """Demands by their needers, the largest first."""
    found: dict[tuple[int, ...], list[Demand]] = {}
    for demand in sorted(demands, key=lambda demand: -demand.size):
        found.setdefault(demand.needers, []).append(demand)
    return list(found.values())


class _Loads:
    def __init__(self, network: Network) -> None:
        self._network = network
        self.bandwidth: list[float] = network.bandwidth.tolist()
        self._bytes = [0.0] * len(self.bandwidth)

    def add(self, tree: Tree, size: float) -> None:
        for resource in self._network.uses(tree):
            self._bytes[resource] += size

    def linear_tolls(self, size: float, hop: float) -> Tolls:
        def price(resource: int, used: int) -> float:
            return (self._bytes[resource] + size * (used + 1)) / self.bandwidth[resource]

        return Tolls(price, 0.0, hop)

    def steep_tolls(self, size: float, seconds: float, weight: float, depth: float) -> Tolls:
        def price(resource: int, used: int) -> float:
            capacity = self.bandwidth[resource] * seconds
            before = self._bytes[resource] + size * used
            return ((before + size) / capacity) ** _POWER - (before / capacity) ** _POWER

        return Tolls(price, _HOP_TOLL * weight, depth * weight)


def _no_route(network: Network, demand: Demand, tolls: Tolls) -> InputError:
    """Lift one restriction after another, to name the one that is in the way."""
    lost = next(
        (n for n in demand.needers if not grow_tree(network, demand.suppliers, [n], tolls)),
        demand.needers[0],
    )
    what = f"no route from node {network.names(demand.suppliers)} to node {network.names([lost])}"
    freed = copy.copy(network)
    freed.forced = ()
    if network.forced and grow_tree(freed, demand.suppliers, [lost], tolls):
        return InputError(f"{what} through the forced relay {network.names(network.forced)}")
    for rule, complaint in (
        ("may_forward", "is forbidden as a relay"),
        ("has_registers", "has no registers"),
    ):
        setattr(freed, rule, [True] * len(network.nodes))
        if path := grow_tree(freed, demand.suppliers, [lost], tolls):
            nodes = dict.fromkeys(network.node_of[port] for hop in path for port in hop)
            judged = list(nodes)[1:-1] if rule == "may_forward" else nodes
            culprits = [node for node in judged if not getattr(network, rule)[node]]
            return InputError(f"{what}: node {network.names(culprits)} {complaint}")
    return InputError(f"{what}: no network, uplink or relay that may be used joins them")
