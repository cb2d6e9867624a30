"""Tracks the commit of each destination of an attempt.

Destinations commit independently, so one whose `after` function is slow delays no other. Only the
nodes of destinations must answer, so a source or relay that freezes now delays nobody.
"""

import time
from collections import Counter
from collections.abc import Container, Mapping

from tensorway.coordinator.attempt.spec import AttemptSpec
from tensorway.coordinator.registry.nodes import NodeRecord
from tensorway.coordinator.registry.transfers import Delivery
from tensorway.core.deadlines import FINALIZE_DEADLINE, Deadlines
from tensorway.core.release import COMMIT_EACH


class Commits:
    def __init__(self, spec: AttemptSpec) -> None:
        # For each node, the destinations that it has yet to answer for.
        self.nodes: dict[str, set[str]] = {}
        self._spec = spec
        self._deliveries = {delivery.destination: delivery for delivery in spec.deliveries}
        self._nodes_left: Counter[str] = Counter()
        self._heard_at: dict[str, float] = {}
        self._done: list[Delivery] = []

    def begin(self, told: Container[str]) -> None:
        """`told` are the nodes that were sent the Commit."""
        for rank in self._spec.written_ranks:
            if rank.device.node in told:
                self.nodes.setdefault(rank.device.node, set()).add(rank.owner.name)
        self._nodes_left.update(name for names in self.nodes.values() for name in names)
        self._heard_at = dict.fromkeys(self.nodes, time.monotonic())
        self._done += [d for name, d in self._deliveries.items() if not self._nodes_left[name]]

    def answered(self, node: str, destination: str) -> set[str]:
        """Gives the destinations that the answer was for: all of the node's, if none is named."""
        awaited = self.nodes.pop(node, set())
        names = awaited & {destination} if destination else awaited
        if awaited - names:
            self.nodes[node] = awaited - names
        self._nodes_left.subtract(names)
        self._done += [self._deliveries[name] for name in names if not self._nodes_left[name]]
        return names

    def still_working(self, node: str) -> None:
        self._heard_at[node] = time.monotonic()

    def take_done(self) -> list[Delivery]:
        done, self._done = self._done, []
        return done

    def overdue(
        self, now: float, nodes: Mapping[str, NodeRecord], deadlines: Deadlines
    ) -> list[str]:
        """Gives the nodes that neither answer nor say that they are waiting for a live client."""

        def allowance(node: str) -> float:
            reports = COMMIT_EACH in nodes[node].release.features
            return deadlines.stall + (0 if reports else FINALIZE_DEADLINE)

        return [node for node in self.nodes if now - self._heard_at[node] > allowance(node)]
