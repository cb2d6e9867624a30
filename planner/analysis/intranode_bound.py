"""A lower bound on the time inside a node, from the LP of `flow_bound` over the node's own links.

`lower_bound` calls `inner_flow_seconds`. Only the busiest few kinds of node are solved, which can
make the bound lower but never wrong.
"""

from collections import Counter

import numpy as np

from tensorway.core.cluster.topology import Node
from tensorway.planner.match.matching import Matching
from tensorway.planner.model.network import Network
from tensorway.planner.model.resources import HOST_GPU_BANDWIDTH, location_of
from tensorway.planner.place.intranode.problem import (
    OUTSIDE,
    IntranodeDemand,
    IntranodeHop,
    IntranodeProblem,
    find_intranode_demands,
)

_MAX_KINDS_OF_NODE = 3


def inner_flow_seconds(
    network: Network, matching: Matching, known: float, max_variables: int
) -> float:
    """Return the largest of the bound `known` and the bounds of the busiest nodes."""
    demands = find_intranode_demands(matching)
    nodes = [network.nodes[network.number[name]] for name in sorted(demands)]
    longest = {node.name: _longest(node, demands[node.name]) for node in nodes}
    solved: set[IntranodeProblem] = set()
    for node in sorted(nodes, key=lambda node: -longest[node.name]):
        if longest[node.name] <= known or len(solved) == _MAX_KINDS_OF_NODE:
            break
        problem = IntranodeProblem.of(
            node, demands[node.name], {location_of(d.name) for d in node.devices}
        )
        if problem not in solved:
            solved.add(problem)
            known = max(known, _solve(problem, longest[node.name], max_variables))
    return known


def _longest(node: Node, demands: Counter[IntranodeDemand]) -> float:
    """Return an upper bound on a node's time: that of chains over its slowest kind of link."""
    speed = min([HOST_GPU_BANDWIDTH, *(fabric.bandwidth for fabric in node.fabrics)])
    return sum(demands.values()) / speed


def _solve(problem: IntranodeProblem, unit: float, max_variables: int) -> float:
    from tensorway.planner.lp.highs import LinearProgram

    model = _IntranodeLP(problem, unit)
    for demand, size in problem.demands:
        # A demand that would make the LP too large is left out, which can only lower the bound.
        if model.columns + len(problem.hops) * (len(demand.destinations) + 1) <= max_variables:
            model.add(demand, size)
    program = LinearProgram(np.array(model.lower), np.array(model.upper), "ipm")
    costs = (np.arange(model.columns) == 0).astype(float)
    program.add_columns(costs, *map(np.array, zip(*model.entries, strict=True)))
    solution = program.solve()
    # Subtract the solver's tolerance, so that the bound is never above the true optimum.
    return max(float(solution[0][0]) - 1e-7, 0.0) * (1 - 1e-6) * unit if solution else 0.0


class _IntranodeLP:
    """The LP's matrix. Column 0 is the time divided by `unit`. The first rows are resources."""

    def __init__(self, problem: IntranodeProblem, unit: float) -> None:
        self._problem = problem
        self._unit = unit
        self.lower = [-np.inf] * len(problem.bandwidth)
        self.upper = [0.0] * len(problem.bandwidth)
        self.entries = [(0, resource, -1.0) for resource in range(len(problem.bandwidth))]
        self.columns = 1

    def add(self, demand: IntranodeDemand, size: int) -> None:
        locations = [*sorted(demand.destinations), *self._problem.idle_gpus(demand)]
        senders = {*locations, *demand.holders}
        carried: dict[IntranodeHop, int] = {}
        for (sender, receiver), uses in self._problem.hops:
            if sender in senders and receiver in locations:
                seconds = {r: size / self._problem.bandwidth[r] / self._unit for r in uses}
                carried[sender, receiver] = self._column(seconds)
        if not demand.holders:
            once = self._row(-np.inf, 1.0)
            carried |= {(OUTSIDE, location): self._column({once: 1.0}) for location in locations}
        for destination in sorted(demand.destinations):
            balance = {
                p: self._row(float(p == destination), float(p == destination)) for p in locations
            }
            for (sender, receiver), column in carried.items():
                if sender != destination:
                    within = self._row(-np.inf, 0.0)
                    self.entries.append((column, within, -1.0))
                    leaves = {balance[sender]: -1.0} if sender in balance else {}
                    self._column({within: 1.0, balance[receiver]: 1.0, **leaves})

    def _row(self, lower: float, upper: float) -> int:
        self.lower.append(lower)
        self.upper.append(upper)
        return len(self.lower) - 1

    def _column(self, values: dict[int, float]) -> int:
        self.entries += [(self.columns, row, value) for row, value in values.items()]
        self.columns += 1
        return self.columns - 1
