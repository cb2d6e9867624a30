"""What must be spread inside each node, over which links.

Any device can send to the network or receive from it, and a piece enters a node once. So the links
inside a node are a problem of their own, whatever the routes between nodes are.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from tensorway.core.cluster.topology import Node
from tensorway.planner.match.intersect import Matching
from tensorway.planner.model.resources import HOST, inner_resources, place_of

# Stands for the sender of a piece that comes off the network.
OUTSIDE = ""

Link = tuple[str, str]  # places


class Spread(NamedTuple):
    """Places of one node that hold some bytes, if any do, and the others that need them."""

    holders: frozenset[str]
    needers: frozenset[str]


def find_spreads(matching: Matching) -> dict[str, Counter[Spread]]:
    """By node, the bytes of each spread that takes a link."""
    sizes: Counter[tuple[int, int]] = Counter()
    for group in matching.groups:
        sizes[group.suppliers, group.sinks] += group.size
    places = {crowd: _places(matching, crowd) for crowd in {n for pair in sizes for n in pair}}
    found: defaultdict[str, Counter[Spread]] = defaultdict(Counter)
    wanted: Counter[int] = Counter()
    held: Counter[tuple[int, str]] = Counter()
    for (suppliers, sinks), size in sizes.items():
        wanted[sinks] += size
        for node in places[suppliers].keys() & places[sinks].keys():
            held[sinks, node] += size
            holders = places[suppliers][node]
            if needers := places[sinks][node] - holders:
                found[node][Spread(holders, needers)] += size
    for sinks, size in wanted.items():
        for node, needers in places[sinks].items():
            if len(needers) > 1 and size > held[sinks, node]:
                found[node][Spread(frozenset(), needers)] += size - held[sinks, node]
    return dict(found)


def _places(matching: Matching, crowd: int) -> dict[str, frozenset[str]]:
    by_node: dict[str, set[str]] = {}
    for party in matching.crowds[crowd]:
        device = matching.parties[party].device
        by_node.setdefault(device.node, set()).add(place_of(device.name))
    return {node: frozenset(places) for node, places in by_node.items()}


class Interior(NamedTuple):
    """A node's links and spreads without its name, so that nodes that are alike are solved once."""

    links: tuple[tuple[Link, tuple[int, ...]], ...]  # with the resources that each takes
    bandwidth: tuple[float, ...]  # of each resource
    spreads: tuple[tuple[Spread, int], ...]  # with their bytes, the largest first

    @classmethod
    def of(cls, node: Node, spreads: Counter[Spread], places: Collection[str]) -> "Interior":
        numbers: dict[tuple[object, ...], int] = {}
        bandwidth: list[float] = []
        links = []
        for link in ((a, b) for a in sorted(places) for b in sorted(places) if a != b):
            resources = inner_resources(node, *link)
            for resource in resources:
                if numbers.setdefault(resource, len(numbers)) == len(bandwidth):
                    bandwidth.append(resource.bandwidth)
            links.append((link, tuple(numbers[resource] for resource in resources)))
        ordered = sorted(spreads.items(), key=lambda s: (-s[1], *map(sorted, s[0])))
        return cls(tuple(links), tuple(bandwidth), tuple(ordered))

    def idle_gpus(self, spread: Spread) -> list[str]:
        """These may relay. The host does not: its links are the GPUs' own PCIe lanes."""
        places = {sender for (sender, _), _ in self.links}
        return sorted(places - spread.holders - spread.needers - {HOST})
