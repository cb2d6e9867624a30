"""The flow LP inside a node: each needer draws its own flow, and flows share links."""

from collections import Counter

import numpy as np

from tensorway.core.cluster.topology import Node
from tensorway.planner.match.intersect import Matching
from tensorway.planner.model.network import Network
from tensorway.planner.model.resources import HOST_GPU_BANDWIDTH, place_of
from tensorway.planner.place.intranode.problem import OUTSIDE, Interior, Link, Spread, find_spreads

_MAX_KINDS_OF_NODE = 3


def inner_flow_seconds(
    network: Network, matching: Matching, known: float, max_variables: int
) -> float:
    """The best of `known` and the bounds of the nodes that have the most to do."""
    spreads = find_spreads(matching)
    nodes = [network.nodes[network.number[name]] for name in sorted(spreads)]
    longest = {node.name: _longest(node, spreads[node.name]) for node in nodes}
    solved: set[Interior] = set()
    for node in sorted(nodes, key=lambda node: -longest[node.name]):
        if longest[node.name] <= known or len(solved) == _MAX_KINDS_OF_NODE:
            break
        interior = Interior.of(node, spreads[node.name], {place_of(d.name) for d in node.devices})
        if interior not in solved:
            solved.add(interior)
            known = max(known, _solve(interior, longest[node.name], max_variables))
    return known


def _longest(node: Node, spreads: Counter[Spread]) -> float:
    """A time that chains would keep to, even over the slowest kind of link."""
    speed = min([HOST_GPU_BANDWIDTH, *(fabric.bandwidth for fabric in node.fabrics)])
    return sum(spreads.values()) / speed


def _solve(interior: Interior, unit: float, max_variables: int) -> float:
    from tensorway.planner.lp.highs import LinearProgram

    model = _Model(interior, unit)
    for spread, size in interior.spreads:
        # Leaving a spread out can only make the rest faster.
        if model.columns + len(interior.links) * (len(spread.needers) + 1) <= max_variables:
            model.add(spread, size)
    program = LinearProgram(np.array(model.lower), np.array(model.upper), "ipm")
    costs = (np.arange(model.columns) == 0).astype(float)
    program.add_columns(costs, *map(np.array, zip(*model.entries, strict=True)))
    solution = program.solve()
    # The solver's tolerance must not lift a bound over the optimum.
    return max(float(solution[0][0]) - 1e-7, 0.0) * (1 - 1e-6) * unit if solution else 0.0


class _Model:
    """Column 0 is the time, in units of `unit`. The first rows are the resources."""

    def __init__(self, interior: Interior, unit: float) -> None:
        self._interior = interior
        self._unit = unit
        self.lower = [-np.inf] * len(interior.bandwidth)
        self.upper = [0.0] * len(interior.bandwidth)
        self.entries = [(0, resource, -1.0) for resource in range(len(interior.bandwidth))]
        self.columns = 1

    def add(self, spread: Spread, size: int) -> None:
        places = [*sorted(spread.needers), *self._interior.idle_gpus(spread)]
        senders = {*places, *spread.holders}
        carried: dict[Link, int] = {}
        for (sender, receiver), uses in self._interior.links:
            if sender in senders and receiver in places:
                seconds = {r: size / self._interior.bandwidth[r] / self._unit for r in uses}
                carried[sender, receiver] = self._column(seconds)
        if not spread.holders:
            once = self._row(-np.inf, 1.0)
            carried |= {(OUTSIDE, place): self._column({once: 1.0}) for place in places}
        for needer in sorted(spread.needers):
            balance = {p: self._row(float(p == needer), float(p == needer)) for p in places}
            for (sender, receiver), column in carried.items():
                if sender != needer:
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
