"""Describes what must move inside each node, and which links can carry it.

Any device can send to the network or receive from it, and a piece enters a node once. So the
traffic inside a node can be planned on its own, whatever the routes between nodes are. `choose` and
the lower bound both start from this description.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from tensorway.core.cluster.topology import Node
from tensorway.planner.match.matching import Matching
from tensorway.planner.model.resources import HOST, inner_resources, location_of

# The sender of a piece that arrives from the network.
OUTSIDE = ""

IntranodeHop = tuple[str, str]  # the sending and the receiving location


class IntranodeDemand(NamedTuple):
    """The locations of one node that hold some bytes, and the others that need them.

    `holders` is empty if the bytes arrive from the network.
    """

    holders: frozenset[str]
    destinations: frozenset[str]


def find_intranode_demands(matching: Matching) -> dict[str, Counter[IntranodeDemand]]:
    """Return, by node, the bytes of each demand that must cross a link inside that node."""
    sizes: Counter[tuple[int, int]] = Counter()
    for group in matching.groups:
        sizes[group.suppliers, group.sinks] += group.size
    locations = {
        rank_group: _locations(matching, rank_group)
        for rank_group in {n for pair in sizes for n in pair}
    }
    found: defaultdict[str, Counter[IntranodeDemand]] = defaultdict(Counter)
    wanted: Counter[int] = Counter()
    held: Counter[tuple[int, str]] = Counter()
    for (suppliers, sinks), size in sizes.items():
        wanted[sinks] += size
        for node in locations[suppliers].keys() & locations[sinks].keys():
            held[sinks, node] += size
            holders = locations[suppliers][node]
            if destinations := locations[sinks][node] - holders:
                found[node][IntranodeDemand(holders, destinations)] += size
    for sinks, size in wanted.items():
        for node, destinations in locations[sinks].items():
            if len(destinations) > 1 and size > held[sinks, node]:
                found[node][IntranodeDemand(frozenset(), destinations)] += size - held[sinks, node]
    return dict(found)


def _locations(matching: Matching, rank_group: int) -> dict[str, frozenset[str]]:
    by_node: dict[str, set[str]] = {}
    for rank in matching.rank_groups[rank_group]:
        device = matching.ranks[rank].device
        by_node.setdefault(device.node, set()).add(location_of(device.name))
    return {node: frozenset(locations) for node, locations in by_node.items()}


class IntranodeProblem(NamedTuple):
    """The possible hops and the demands of one node.

    It leaves out the node's name, so that identical nodes compare equal and are solved once.
    """

    # Each hop comes with the numbers of the resources that it uses.
    hops: tuple[tuple[IntranodeHop, tuple[int, ...]], ...]
    bandwidth: tuple[float, ...]  # of each resource
    # Each demand comes with its bytes, and the largest is first.
    demands: tuple[tuple[IntranodeDemand, int], ...]

    @classmethod
    def of(
        cls, node: Node, demands: Counter[IntranodeDemand], locations: Collection[str]
    ) -> "IntranodeProblem":
        numbers: dict[tuple[object, ...], int] = {}
        bandwidth: list[float] = []
        hops = []
        for hop in ((a, b) for a in sorted(locations) for b in sorted(locations) if a != b):
            resources = inner_resources(node, *hop)
            for resource in resources:
                if numbers.setdefault(resource, len(numbers)) == len(bandwidth):
                    bandwidth.append(resource.bandwidth)
            hops.append((hop, tuple(numbers[resource] for resource in resources)))
        ordered = sorted(demands.items(), key=lambda s: (-s[1], *map(sorted, s[0])))
        return cls(tuple(hops), tuple(bandwidth), tuple(ordered))

    def idle_gpus(self, demand: IntranodeDemand) -> list[str]:
        """Return the GPUs that could relay this demand.

        The host never relays, because its links are the same PCIe links that the GPUs already use.
        """
        locations = {sender for (sender, _), _ in self.hops}
        return sorted(locations - demand.holders - demand.destinations - {HOST})
