"""Finds the nodes whose own links hold a copy back, and better trees for them."""

from collections import Counter, defaultdict

from tensorway.core.cluster.topology import Node
from tensorway.planner.match.intersect import Matching
from tensorway.planner.model.network import Network
from tensorway.planner.model.resources import HOST, Resource, inner_resources, place_of
from tensorway.planner.place.intranode.multi_tree import InnerTree, Packing, pack_interior
from tensorway.planner.place.intranode.problem import Interior, Spread, find_spreads
from tensorway.planner.tuning import ROOMY_GPU_SLOT

# More trees mean more connections and longer pipelines, which a small gain does not pay for.
_WORTHWHILE = 0.97
LEAST_GAIN_SECONDS = 2e-3
_MAX_KINDS_OF_NODE = 8

# By node and spread: trees, each with the part at which its turn ends.
Relief = dict[int, dict[Spread, list[tuple[InnerTree, int]]]]


def relieve(
    matching: Matching, network: Network, hops: dict[tuple[int, str, str], int], enough: float
) -> Relief:
    """`hops` has the bytes of (node, sender, receiver) so far, and `enough` the network's time."""
    busy = _busy_seconds(network, hops)
    slow = [node for node in busy if _pays(busy[node], enough)]
    spreads = find_spreads(matching) if slow else {}
    solved: dict[Interior, Packing | None] = {}
    relief: Relief = {}
    for node in sorted(slow, key=lambda node: -busy[node]):
        described = network.nodes[node]
        own = spreads[described.name]
        places = _usable_places(described, own, network.may_forward[node])
        if not places or not _pays(busy[node], enough):
            continue
        interior = Interior.of(described, own, places)
        if interior not in solved and len(solved) < _MAX_KINDS_OF_NODE:
            solved[interior] = pack_interior(interior, busy[node], enough)
        packing = solved.get(interior)
        if packing and _pays(busy[node], packing.seconds):
            relief[node] = packing.trees
        # The copy is no faster than this node, so the others need not be.
        enough = max(enough, packing.seconds if packing else busy[node])
    return relief


def _pays(before: float, after: float) -> bool:
    return after < min(before * _WORTHWHILE, before - LEAST_GAIN_SECONDS)


def _busy_seconds(network: Network, hops: dict[tuple[int, str, str], int]) -> dict[int, float]:
    seconds: defaultdict[tuple[int, Resource], float] = defaultdict(float)
    for (node, sender, receiver), size in hops.items():
        for resource in inner_resources(network.nodes[node], sender, receiver):
            seconds[node, resource] += size / resource.bandwidth
    busy: dict[int, float] = {}
    for (node, _), each in seconds.items():
        busy[node] = max(busy.get(node, 0.0), each)
    return busy


def _usable_places(node: Node, spreads: Counter[Spread], may_relay: bool) -> set[str]:
    """None at all if the registers have no room for more connections."""
    places = {place for spread in spreads for place in spread.holders | spread.needers}
    largest = {d.name: max(d.registers.sizes, default=0) for d in node.devices}
    least = min(size for name, size in largest.items() if place_of(name) in places)
    if least < ROOMY_GPU_SLOT:
        return set()
    gpus = [name for name in largest if place_of(name) != HOST]
    return places.union(gpu for gpu in gpus if may_relay and largest[gpu] >= least)
