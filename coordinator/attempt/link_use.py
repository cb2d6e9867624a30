"""Collects what one attempt shows of its links, and hands that to `LinkSpeeds` at the end."""

import time
from collections.abc import Mapping

from tensorway.coordinator.registry.link_speeds import LinkSpeeds, TimedHop
from tensorway.coordinator.registry.nodes import NodeRecord
from tensorway.core.cluster.topology import Topology
from tensorway.protos.values_pb2 import Traffic


class LinkUse:
    def __init__(self) -> None:
        self._hops: dict[tuple[str, str, str], TimedHop] = {}
        # Each node, with the number of attempts that had ended there when this one began.
        self._nodes: dict[NodeRecord, int] = {}

    def begin(self, nodes: Mapping[str, NodeRecord]) -> None:
        for record in nodes.values():
            record.attempts_begun += 1
            self._nodes[record] = record.attempts_ended

    def add(self, sender: str, traffic: Traffic) -> None:
        """Each of a node's workers reports for itself, and they send side by side."""
        if traffic.seconds > 0 and traffic.bytes:
            key = sender, traffic.receiver, traffic.network
            hop = self._hops.get(key, TimedHop(*key, 0, 0.0))
            seconds = max(hop.seconds, traffic.seconds)
            self._hops[key] = TimedHop(*key, hop.bytes + traffic.bytes, seconds)

    def end(self, speeds: LinkSpeeds, topology: Topology) -> None:
        sharing = {}
        for record, ended_before in self._nodes.items():
            sharing[record.node.name] = record.attempts_begun - ended_before
            record.attempts_ended += 1
        if self._hops:
            speeds.learn(topology, self._hops.values(), sharing, time.monotonic())
