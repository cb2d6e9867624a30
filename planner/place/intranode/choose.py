"""Finds the nodes whose own links limit a copy, and chooses several trees for each of them.

`place.choose` calls it after building flows with one tree in each node. Nodes that are not in the
result keep that one tree.
"""

from collections import Counter, defaultdict

from tensorway.core.cluster.topology import Node
from tensorway.planner.match.matching import Matching
from tensorway.planner.model.network import Network
from tensorway.planner.model.resources import HOST, Resource, inner_resources, location_of
from tensorway.planner.place.intranode.multi_tree import (
    IntranodeSolution,
    IntranodeTree,
    solve_intranode,
)
from tensorway.planner.place.intranode.problem import (
    IntranodeDemand,
    IntranodeProblem,
    find_intranode_demands,
)
from tensorway.planner.tuning import PREFERRED_GPU_SLOT

# More trees mean more connections and longer pipelines, so they are used only if they cut the time
# to this fraction and also save LEAST_GAIN_SECONDS.
_MAX_TIME_RATIO = 0.97
LEAST_GAIN_SECONDS = 2e-3
# The LP is solved for at most this many different problems, to bound the planning time.
_MAX_KINDS_OF_NODE = 8

# The trees of each demand of each node. Each tree comes with the point, out of PARTS, at which its
# share of the bytes ends.
TreesByNode = dict[int, dict[IntranodeDemand, list[tuple[IntranodeTree, int]]]]


def choose_intranode_trees(
    matching: Matching, network: Network, hops: dict[tuple[int, str, str], int], enough: float
) -> TreesByNode:
    """Return the trees of each node that gains from having several.

    `hops` has the bytes of each (node, sender, receiver) with one tree. `enough` is the time that
    the network takes, so no node needs to be faster than that.
    """
    busy = inner_busy_seconds(network, hops)
    slow = [node for node in busy if _saves_enough(busy[node], enough)]
    demands = find_intranode_demands(matching) if slow else {}
    solved: dict[IntranodeProblem, IntranodeSolution | None] = {}
    trees_by_node: TreesByNode = {}
    for node in sorted(slow, key=lambda node: -busy[node]):
        described = network.nodes[node]
        own = demands[described.name]
        locations = _usable_locations(described, own, network.may_forward[node])
        if not locations or not _saves_enough(busy[node], enough):
            continue
        problem = IntranodeProblem.of(described, own, locations)
        if problem not in solved and len(solved) < _MAX_KINDS_OF_NODE:
            solved[problem] = solve_intranode(problem, busy[node], enough)
        solution = solved.get(problem)
        if solution and _saves_enough(busy[node], solution.seconds):
            trees_by_node[node] = solution.trees
        # The copy cannot finish before this node does, so the other nodes need not either.
        enough = max(enough, solution.seconds if solution else busy[node])
    return trees_by_node


def _saves_enough(before: float, after: float) -> bool:
    return after < min(before * _MAX_TIME_RATIO, before - LEAST_GAIN_SECONDS)


def inner_busy_seconds(network: Network, hops: dict[tuple[int, str, str], int]) -> dict[int, float]:
    seconds: defaultdict[tuple[int, Resource], float] = defaultdict(float)
    for (node, sender, receiver), size in hops.items():
        for resource in inner_resources(network.nodes[node], sender, receiver):
            seconds[node, resource] += size / resource.bandwidth
    busy: dict[int, float] = {}
    for (node, _), each in seconds.items():
        busy[node] = max(busy.get(node, 0.0), each)
    return busy


def _usable_locations(node: Node, demands: Counter[IntranodeDemand], may_relay: bool) -> set[str]:
    """Return the locations that trees may use, or none if the registers are too small for more."""
    locations = {
        location for demand in demands for location in demand.holders | demand.destinations
    }
    largest = {d.name: max(d.registers.sizes, default=0) for d in node.devices}
    least = min(size for name, size in largest.items() if location_of(name) in locations)
    if least < PREFERRED_GPU_SLOT:
        return set()
    gpus = [name for name in largest if location_of(name) != HOST]
    return locations.union(gpu for gpu in gpus if may_relay and largest[gpu] >= least)
