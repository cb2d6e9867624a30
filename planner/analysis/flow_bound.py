"""The flow LP: each needer draws its own flow, and flows of one demand share a hop's bytes."""

from collections.abc import Sequence

import numpy as np

from tensorway.planner.arrays import Floats, Ints
from tensorway.planner.model.network import Hop, Network
from tensorway.planner.route.demands import Demand

# Within this share, the solver's answer may be too high.
_TOLERANCE = 1e-6


def variable_count(network: Network, demands: Sequence[Demand]) -> int:
    hops = sum(
        len(members) * len(network.members[target])
        for members, links in zip(network.members, network.links, strict=True)
        for target, _ in links
    )
    return hops * sum(len(demand.needers) for demand in demands)


def flow_seconds(network: Network, demands: Sequence[Demand], unit: float) -> float:
    """The LP's optimum, or 0 if it has none. `unit` is a time of about that size."""
    from tensorway.planner.lp.highs import LinearProgram

    model = _Model(network, unit)
    for demand in demands:
        model.add(demand)
    program = LinearProgram(np.concatenate(model.lower), np.concatenate(model.upper), "ipm")
    costs = np.zeros(model.columns)
    costs[0] = 1
    column, row, value = (np.concatenate(part) for part in zip(*model.entries, strict=True))
    program.add_columns(costs, column, row, value)
    solution = program.solve()
    return 0.0 if solution is None else float(solution[0][0]) * unit * (1 - _TOLERANCE)


class _Model:
    """Column 0 is the time, and the first rows say that no resource works for longer."""

    def __init__(self, network: Network, unit: float) -> None:
        self._network = network
        self._capacity = network.bandwidth * unit
        hops = [
            Hop(sender, receiver)
            for members, links in zip(network.members, network.links, strict=True)
            for target, _ in links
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
        for needer in demand.needers:
            hops = np.flatnonzero(usable & (self._sender != needer))
            flow = carried[hops]
            if len(demand.needers) > 1:
                flow, within = self._new_columns(len(hops)), self._new_rows(len(hops))
                self._put(flow, within, 1.0)
                self._put(carried[hops], within, -1.0)
            kept = (np.arange(len(supplies)) == needer).astype(float)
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
