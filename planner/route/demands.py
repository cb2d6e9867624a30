"""Works out which bytes must cross between nodes, and defines the types of routing's answer.

`passes` and the lower bound call `find_demands`. From here on, routing sees only nodes and byte
counts, and no ranks or pieces.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tensorway.planner.arrays import Floats, Ints, distinct_in_order, starts_of
from tensorway.planner.match.matching import Matching
from tensorway.planner.model.network import Network, Tree

Nodes = tuple[int, ...]


@dataclass(eq=False)
class Demand:
    """Bytes that any one of the nodes `suppliers` can send, and that all `destinations` need."""

    suppliers: Nodes  # The preferred supplier comes first.
    destinations: Nodes
    size: float = 0
    groups: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # rows of Matching.groups


class Route(NamedTuple):
    tree: Tree
    share: float  # the fraction of its demand's bytes that take this tree


# A list of routes for each demand. The shares of one demand's routes add up to 1.
Routing = list[list[Route]]


def find_demands(matching: Matching, network: Network, scale: float = 1) -> list[Demand]:
    """Merge the groups of pieces that have the same supplier nodes and destination nodes.

    A node that holds a piece serves its own ranks, so it is not a destination of that piece.
    """
    groups = matching.groups
    pairs, pair = node_pairs(matching, network)
    found: dict[tuple[frozenset[int], tuple[int, ...]], int] = {}
    demands: list[Demand] = []
    demand_of = []
    for suppliers, sinks in pairs:
        destinations = tuple(sorted(set(sinks).difference(suppliers)))
        demand_of.append(found.setdefault((frozenset(suppliers), destinations), len(found)))
        if len(found) > len(demands):
            demands.append(Demand(suppliers, destinations))
    number = np.array(demand_of, np.int64)[pair]
    sizes = np.bincount(number, groups.size * scale).tolist()
    order, starts = np.argsort(number, kind="stable"), starts_of(np.bincount(number)).tolist()
    for demand, size, (start, stop) in zip(demands, sizes, pairwise(starts), strict=True):
        demand.size, demand.groups = size, order[start:stop]
    return [demand for demand in demands if demand.destinations]


def node_pairs(matching: Matching, network: Network) -> tuple[list[tuple[Nodes, Nodes]], Ints]:
    """List each distinct pair of (nodes that hold a group of pieces, nodes that need it).

    The second result is each group's index in that list.
    """
    node_of = [network.number[rank.device.node] for rank in matching.ranks]
    numbers: dict[Nodes, int] = {}
    nodes_number = np.array(
        [
            numbers.setdefault(tuple(dict.fromkeys(map(node_of.__getitem__, ranks))), len(numbers))
            for ranks in matching.rank_groups
        ],
        np.int64,
    )
    nodes = list(numbers)
    suppliers, sinks = nodes_number[matching.groups.suppliers], nodes_number[matching.groups.sinks]
    first, pair = distinct_in_order(suppliers, sinks)
    ends = zip(suppliers[first].tolist(), sinks[first].tolist(), strict=True)
    return [(nodes[held], nodes[needed]) for held, needed in ends], pair


def busy_seconds(network: Network, demands: Sequence[Demand], routing: Routing) -> Floats:
    """Return how long each resource is busy under this routing."""
    loads = [0.0] * len(network.resources)
    for demand, routes in zip(demands, routing, strict=True):
        for tree, share in routes:
            for resource in network.uses(tree):
                loads[resource] += demand.size * share
    return np.array(loads) / network.bandwidth


def endpoint_seconds(network: Network, demands: Sequence[Demand]) -> float:
    """Return a time that no routing can beat, from the NICs of the suppliers and destinations."""
    speeds = network.bandwidth.tolist()
    speed_of = [sum(speeds[2 * port] for port in ports) for ports in network.ports]
    taken = [0.0] * len(network.nodes)
    given: dict[frozenset[int], float] = {}
    for demand in demands:
        for node in demand.destinations:
            taken[node] += demand.size
        suppliers = frozenset(demand.suppliers)
        given[suppliers] = given.get(suppliers, 0) + demand.size
    given[frozenset().union(*given)] = sum(given.values())
    loads = [(size, speed_of[node]) for node, size in enumerate(taken)]
    loads += [(size, sum(speed_of[node] for node in nodes)) for nodes, size in given.items()]
    return max((size / speed for size, speed in loads if speed), default=0.0)
