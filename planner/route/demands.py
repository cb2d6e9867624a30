"""What must cross between nodes, and the shape of routing's answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensorway.planner.arrays import Floats
from tensorway.planner.match.intersect import Matching
from tensorway.planner.model.network import Network, Tree


@dataclass(eq=False)
class Demand:
    """Bytes that any of some nodes can supply, and that each of some other nodes needs."""

    suppliers: tuple[int, ...]  # the preferred one first
    needers: tuple[int, ...]
    size: float = 0
    groups: list[int] = field(default_factory=list)


class Route(NamedTuple):
    tree: Tree
    share: float  # of its demand's bytes


# For each demand, routes whose shares add up to 1.
Routing = list[list[Route]]


def find_demands(matching: Matching, network: Network, scale: float = 1) -> list[Demand]:
    """A node that holds a piece serves its own ranks, and is no needer of it."""
    node_of = [network.number[party.device.node] for party in matching.parties]
    numbers: dict[tuple[int, ...], int] = {}
    # Many crowds are on the same nodes, and numbers are quicker to look up than long tuples.
    nodes_number = [
        numbers.setdefault(tuple(dict.fromkeys(map(node_of.__getitem__, crowd))), len(numbers))
        for crowd in matching.crowds
    ]
    nodes = list(numbers)
    by_numbers: dict[tuple[int, int], Demand] = {}
    by_nodes: dict[tuple[frozenset[int], tuple[int, ...]], Demand] = {}
    for number, group in enumerate(matching.groups):
        key = (nodes_number[group.suppliers], nodes_number[group.sinks])
        if key not in by_numbers:
            suppliers = nodes[key[0]]
            needers = tuple(sorted(set(nodes[key[1]]).difference(suppliers)))
            fresh = Demand(suppliers, needers)
            by_numbers[key] = by_nodes.setdefault((frozenset(suppliers), needers), fresh)
        by_numbers[key].size += group.size * scale
        by_numbers[key].groups.append(number)
    return [demand for demand in by_nodes.values() if demand.needers]


def busy_seconds(network: Network, demands: Sequence[Demand], routing: Routing) -> Floats:
    """How long each resource works."""
    loads = [0.0] * len(network.resources)
    for demand, routes in zip(demands, routing, strict=True):
        for tree, share in routes:
            for resource in network.uses(tree):
                loads[resource] += demand.size * share
    return np.array(loads) / network.bandwidth


def endpoint_seconds(network: Network, demands: Sequence[Demand]) -> float:
    """A time that no routing beats: needers must take their bytes in, and suppliers send them."""
    speeds = network.bandwidth.tolist()
    speed_of = [sum(speeds[2 * port] for port in ports) for ports in network.ports]
    taken = [0.0] * len(network.nodes)
    given: dict[frozenset[int], float] = {}
    for demand in demands:
        for node in demand.needers:
            taken[node] += demand.size
        suppliers = frozenset(demand.suppliers)
        given[suppliers] = given.get(suppliers, 0) + demand.size
    given[frozenset().union(*given)] = sum(given.values())
    loads = [(size, speed_of[node]) for node, size in enumerate(taken)]
    loads += [(size, sum(speed_of[node] for node in nodes)) for nodes, size in given.items()]
    return max((size / speed for size, speed in loads if speed), default=0.0)
