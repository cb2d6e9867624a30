"""A lower bound on the time between nodes, from a network-flow LP.

Each destination node must receive its own unit of network flow from the suppliers. A hop carries a
demand's bytes only once for all destinations, so its load is the largest of their flows, not the
sum. `lower_bound` calls `flow_seconds`.
"""

from collections.abc import Sequence

import numpy as np

from tensorway.planner.arrays import Floats, Ints
from tensorway.planner.model.network import Hop, Network
from tensorway.planner.route.demands import Demand

# The solver's answer may be too high by this fraction, so the bound is lowered by as much.
_TOLERANCE = 1e-6


def variable_count(network: Network, demands: Sequence[Demand]) -> int:
    hops = sum(
        len(members) * len(network.members[target])
        for members, reachable in zip(network.members, network.reachable, strict=True)
        for target, _ in reachable
    )
    return hops * sum(len(demand.destinations) for demand in demands)


def flow_seconds(network: Network, demands: Sequence[Demand], unit: float) -> float:
    """Return the LP's optimum, or 0 if it has none.

    `unit` is a rough estimate of the answer, which keeps the LP well scaled.
    """
    from tensorway.planner.lp.highs import LinearProgram

    model = _FlowLP(network, unit)
    for demand in demands:
        model.add(demand)
    program = LinearProgram(np.concatenate(model.lower), np.concatenate(model.upper), "ipm")
    costs = np.zeros(model.columns)
    costs[0] = 1
    column, row, value = (np.concatenate(part) for part in zip(*model.entries, strict=True))
    program.add_columns(costs, column, row, value)
    solution = program.solve()
    return 0.0 if solution is None else float(solution[0][0]) * unit * (1 - _TOLERANCE)


class _FlowLP:
    """The LP's matrix. Column 0 is the time, and the first rows keep each resource within it."""

    def __init__(self, network: Network, unit: float) -> None:
        self._network = network
        self._capacity = network.bandwidth * unit
        hops = [
            Hop(sender, receiver)
            for members, reachable in zip(network.members, network.reachable, strict=True)
            for target, _ in reachable
            for sender in members
            for receiver in network.members[target]
            if network.node_of[sender] != network.node_of[receiver]
        ]
        uses = [(number, used) for number, hop in enumerate(hops) for used in network.uses([hop])]
        self._user, self._used = np.array(uses, np.int64).reshape(-1, 2).T
        ends = np.array(network.node_of)[np.array(hops, np.int64).reshape(-1, 2)]
        self._sender, self._receiver = ends.T
        self.lower: list[Floats] = []
        self.upper: list[Floats] = []
        self.entries: list[tuple[Ints, Ints, Floats]] = []
        self.columns = self._rows = 0
        time = self._new_columns(1)
        self._put(time.repeat(len(self._capacity)), self._new_rows(len(self._capacity)), -1.0)

    def add(self, demand: Demand) -> None:
        network = self._network
        supplies = np.isin(np.arange(len(network.nodes)), demand.suppliers)
        has_registers = np.array(network.has_registers)
        sends = has_registers & (supplies | network.may_forward)
        usable = sends[self._sender] & (has_registers & ~supplies)[self._receiver]
        carried = np.full(len(usable), -1)
        carried[usable] = self._new_columns(int(usable.sum()))
        user, used = self._user[usable[self._user]], self._used[usable[self._user]]
        self._put(carried[user], used, demand.size / self._capacity[used])
        for destination in demand.destinations:
            hops = np.flatnonzero(usable & (self._sender != destination))
            flow = carried[hops]
            if len(demand.destinations) > 1:
                flow, within = self._new_columns(len(hops)), self._new_rows(len(hops))
                self._put(flow, within, 1.0)
                self._put(carried[hops], within, -1.0)
            kept = (np.arange(len(supplies)) == destination).astype(float)
            balance = self._new_rows(len(supplies), np.where(supplies, -np.inf, kept), kept)
            self._put(flow, balance[self._receiver[hops]], 1.0)
            self._put(flow, balance[self._sender[hops]], -1.0)

    def _new_columns(self, count: int) -> Ints:
        self.columns += count
        return np.arange(self.columns - count, self.columns)

    def _new_rows(
        self, count: int, lower: Floats | float = -np.inf, upper: Floats | float = 0.0
    ) -> Ints:
        self.lower.append(np.zeros(count) + lower)
        self.upper.append(np.zeros(count) + upper)
        self._rows += count
        return np.arange(self._rows - count, self._rows)

    def _put(self, columns: Ints, rows: Ints, values: Floats | float) -> None:
        self.entries.append((columns, rows, np.zeros(len(rows)) + values))
