"""Works out which bytes must cross between nodes, and defines the types of routing's answer.

`passes` and the lower bound call `find_demands`. From here on, routing sees only nodes and byte
counts, and no ranks or pieces.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensorway.planner.arrays import Floats
from tensorway.planner.match.intersect import Matching
from tensorway.planner.model.network import Network, Tree


@dataclass(eq=False)
class Demand:
    """Bytes that any one of the nodes `suppliers` can send, and that all `destinations` need."""

    suppliers: tuple[int, ...]  # The preferred supplier comes first.
    destinations: tuple[int, ...]
    size: float = 0
    groups: list[int] = field(default_factory=list)


class Route(NamedTuple):
    tree: Tree
    share: float  # the fraction of its demand's bytes that take this tree


# A list of routes for each demand. The shares of one demand's routes add up to 1.
Routing = list[list[Route]]


def find_demands(matching: Matching, network: Network, scale: float = 1) -> list[Demand]:
    """Merge the groups of pieces that have the same supplier nodes and destination nodes.

    A node that holds a piece serves its own ranks, so it is not a destination of that piece.
    """
    node_of = [network.number[rank.device.node] for rank in matching.ranks]
    numbers: dict[tuple[int, ...], int] = {}
    # Many rank groups are on the same nodes. Number each tuple of nodes, since a number is quicker
    # to look up than a long tuple.
    nodes_number = [
        numbers.setdefault(tuple(dict.fromkeys(map(node_of.__getitem__, rank_group))), len(numbers))
        for rank_group in matching.rank_groups
    ]
    nodes = list(numbers)
    by_numbers: dict[tuple[int, int], Demand] = {}
    by_nodes: dict[tuple[frozenset[int], tuple[int, ...]], Demand] = {}
    for number, group in enumerate(matching.groups):
        key = (nodes_number[group.suppliers], nodes_number[group.sinks])
        if key not in by_numbers:
            suppliers = nodes[key[0]]
            destinations = tuple(sorted(set(nodes[key[1]]).difference(suppliers)))
            fresh = Demand(suppliers, destinations)
            by_numbers[key] = by_nodes.setdefault((frozenset(suppliers), destinations), fresh)
        by_numbers[key].size += group.size * scale
        by_numbers[key].groups.append(number)
    return [demand for demand in by_nodes.values() if demand.destinations]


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
