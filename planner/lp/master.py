"""The master LP of column generation: given some trees, it chooses each tree's share of the bytes.

`route.multi_tree` extends it for trees between nodes, and `place.intranode.multi_tree` for trees
inside a node. The shares of each demand's trees add up to 1.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tensorway.planner.arrays import Floats


class Column(NamedTuple):
    """One tree, described as if it carried all the bytes of its demand."""

    load: int  # the number of its demand
    size: float
    resources: Iterable[int]  # A resource is listed once for each use.
    cost: float


class TreeShares:
    """Divides each demand among its trees so that the busiest resource finishes soonest.

    `capacity` is the bytes that each resource moves in one unit of `time`.
    """

    def __init__(self, capacity: Floats, load_count: int) -> None:
        from tensorway.planner.lp.highs import LinearProgram

        self._capacity = capacity
        count, ones = len(capacity), np.ones(load_count)
        self._program = LinearProgram(
            np.concatenate((np.full(count, -np.inf), ones)), np.concatenate((np.zeros(count), ones))
        )
        # Column 0 is the time, and the rest are trees.
        self._program.add_columns(
            np.ones(1), np.zeros(count, int), np.arange(count), -np.ones(count)
        )
        self.time = np.inf
        self.shares: Floats = np.zeros(0)  # each tree's fraction of its demand
        self.prices: Floats = np.zeros(count)  # the dual price of one byte through each resource

    def solve(self) -> bool:
        solution = self._program.solve()
        if solution is not None:
            values, duals = solution
            self.time, self.shares = float(values[0]), values[1:]
            self.prices = np.maximum(-duals[: len(self._capacity)], 0) / self._capacity
        return solution is not None

    def _add_columns(self, columns: list[Column]) -> None:
        entries: list[tuple[int, int, float]] = []
        for number, (load, size, resources, _) in enumerate(columns):
            entries.append((number, len(self._capacity) + load, 1.0))
            entries += [
                (number, resource, uses * size / self._capacity[resource])
                for resource, uses in Counter(resources).items()
            ]
        if entries:
            costs = np.array([column.cost for column in columns])
            self._program.add_columns(costs, *map(np.array, zip(*entries, strict=True)))

    def _limit_shares(self, trees: list[int], most: float) -> None:
        self._program.limit_columns([tree + 1 for tree in trees], most)
