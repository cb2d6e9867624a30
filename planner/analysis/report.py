"""Plans a copy and collects what can be said of it: its time, its lower bound and its routes.

`tensorway plan` calls `analyse`, and displays the result.
"""

import time
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorway.core.cluster.topology import Topology
from tensorway.core.plans.problem import CopyProblem
from tensorway.planner.analysis.lower_bound import Bound, bound_matched, inner_seconds
from tensorway.planner.analysis.simulator import Simulation, simulate
from tensorway.planner.analysis.wiring import Wiring
from tensorway.planner.match.matching import Matching
from tensorway.planner.model.network import Network
from tensorway.planner.passes import Plan, plan_matched, prepare
from tensorway.planner.route.demands import Demand, busy_seconds
from tensorway.planner.route.single_tree import direct_routing


class NodeHop(NamedTuple):
    sender: str
    receiver: str
    network: str  # the sender's network


class NodeRoute(NamedTuple):
    """All the flows that take one tree of nodes."""

    source: str
    # Parents come first. It is empty if the flows stay inside the source's node.
    hops: tuple[NodeHop, ...]
    size: int
    chunk: int  # the largest chunk size among the flows


@dataclass(frozen=True, eq=False)
class Analysis:
    plan: Plan
    planning_seconds: float
    simulation: Simulation
    bound: Bound
    direct_seconds: float  # the time if each destination rank got its own copy by a shortest path
    routes: list[NodeRoute]  # the largest first


def analyse(topology: Topology, problem: CopyProblem) -> Analysis:
    started = time.perf_counter()
    network, matching = prepare(topology, problem)
    plan = plan_matched(network, matching, problem)
    planning_seconds = time.perf_counter() - started
    simulation = simulate(topology, plan.nodes)
    bound = bound_matched(network, matching)
    direct = max(_direct_seconds(network, matching), inner_seconds(network, matching))
    routes = _node_routes(simulation.wiring)
    return Analysis(plan, planning_seconds, simulation, bound, direct, routes)


def _direct_seconds(network: Network, matching: Matching) -> float:
    node_of = [network.number[rank.device.node] for rank in matching.ranks]
    ranks_on = [
        Counter(node_of[rank] for rank in set(rank_group)) for rank_group in matching.rank_groups
    ]
    by_rank_group: Counter[tuple[tuple[int, ...], int]] = Counter()
    for group in matching.groups:
        by_rank_group[tuple(sorted(ranks_on[group.suppliers])), group.sinks] += group.size
    by_node: Counter[tuple[tuple[int, ...], int]] = Counter()
    for (suppliers, rank_group), size in by_rank_group.items():
        for node, ranks in ranks_on[rank_group].items():
            if node not in suppliers:
                by_node[suppliers, node] += size * ranks
    demands = [Demand(suppliers, (node,), size) for (suppliers, node), size in by_node.items()]
    return float(busy_seconds(network, demands, direct_routing(network, demands)).max(initial=0))


def _node_routes(wiring: Wiring) -> list[NodeRoute]:
    numbers: dict[NodeHop, int] = {}
    hop_of = [
        numbers.setdefault(NodeHop(c.sender.node, c.receiver.node, c.network), len(numbers))
        if c.network
        else -1
        for c in wiring.paths
    ]
    hops = list(numbers)
    flow, hop = wiring.stages["flow"][wiring.target], np.array(hop_of, np.int64)[wiring.path]
    order = np.lexsort((wiring.number, flow))
    order = order[hop[order] >= 0]
    flow, hop = flow[order], hop[order]
    roots = np.flatnonzero(wiring.parent < 0)
    stages = wiring.stages[roots]
    starts, stops = (np.searchsorted(flow, stages["flow"], side) for side in ("left", "right"))
    columns = (wiring.program_of[roots], starts, stops, stages["stop"] - stages["start"])
    found: dict[tuple[str, bytes], NodeRoute] = {}
    for program, start, stop, size, chunk in np.column_stack((*columns, stages["chunk"])).tolist():
        key = (wiring.programs[program].device.node, hop[start:stop].tobytes())
        if key not in found:
            found[key] = NodeRoute(key[0], tuple(hops[n] for n in hop[start:stop].tolist()), 0, 0)
        route = found[key]
        found[key] = route._replace(size=route.size + size, chunk=max(route.chunk, chunk))
    return sorted(found.values(), key=lambda route: (-route.size, route.source))
