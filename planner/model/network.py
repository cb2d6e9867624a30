"""The topology as routing sees it: numbered nodes, ports and resources, with the hints applied.

`passes.prepare` builds a `Network`, and every later pass reads it.

A **port** is all of a node's NICs on one network. Routing treats them as one link, and `nic` gives
the single NIC that a device uses. Port p sends through resource 2p and receives through
resource 2p + 1. Ports that can all reach the same ports form a **segment**. Routing searches over
segments, so its graph grows with the number of nodes and not with its square. A segment is a whole
network, except that a node with a broken link gets a segment to itself, and that ports are kept
apart if they differ in whether they accept connections, ask for encryption, or can encrypt.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tensorway.core.cluster.links import Link
from tensorway.core.cluster.registers import SLOT_ALIGNMENT
from tensorway.core.cluster.topology import (
    DEFAULT_BANDWIDTH,
    HopOptions,
    Membership,
    Topology,
    TransportKind,
)
from tensorway.core.errors import InputError, listed
from tensorway.core.plans.problem import Hints
from tensorway.planner.model.resources import Resource

NO_UPLINK = -1
# A node has one address on each network, so all its TCP connections go through one NIC. The
# topology does not say which, and the planner takes it to be the first.
_TCP_NIC = 0


class Hop(NamedTuple):
    """A send from a port of one node to a port of another."""

    sender: int
    receiver: int


# Each hop comes after the hop that feeds its sender. If the bytes start from several nodes, this is
# a forest.
Tree = tuple[Hop, ...]


class Network:
    def __init__(
        self,
        topology: Topology,
        hints: Hints,
        broken_links: frozenset[tuple[str, str]] = frozenset(),
        has_gpu_ranks: bool = True,
        slow_links: Mapping[Link, float] | None = None,
        coded: bool = False,
    ) -> None:
        _check_hints(topology, hints)
        # Nodes are sorted so that a plan does not depend on the order in which agents joined.
        self.nodes = sorted(topology.nodes, key=lambda node: node.name)
        self.number = {node.name: number for number, node in enumerate(self.nodes)}
        self.has_registers = [any(d.registers.sizes for d in node.devices) for node in self.nodes]
        self.may_forward = [node.name not in hints.forbid_relays for node in self.nodes]
        self.forced = tuple(self.number[name] for name in hints.force_relays)
        self.resources: list[Resource] = []
        self.node_of: list[int] = []
        self.network_of: list[str] = []
        self._topology = topology
        self._membership_of: list[Membership] = []
        self.has_gpu_ranks, self.coded = has_gpu_ranks, coded
        self.serves_nccl: list[bool] = []
        self.nic_bandwidth: list[float] = []  # of one NIC of each port
        # For each port that has several NICs, the NIC of each GPU.
        self.gpu_nics: dict[int, dict[str, int]] = {}
        self.ports: list[list[int]] = [[] for _ in self.nodes]
        self._add_ports(hints.only_networks)
        self.uplinks = self._add_uplinks(topology)
        if slow_links:
            self.resources = [_lowered(resource, slow_links) for resource in self.resources]
        self.has_options = any(u.encrypt or u.compress for u in topology.uplinks) or any(
            m.encrypt or m.compress or not m.inbound for m in self._membership_of
        )
        self.bandwidth = np.array([resource.bandwidth for resource in self.resources])
        self.segment_of: list[int] = []
        self.members: list[list[int]] = []
        # What each segment could reach if every hop's two ends could meet, and what it can reach.
        self.joined = self._build_segments(broken_links)
        self.reachable = self._without_obstacles() if self.has_options else self.joined
        self.gateways = [
            [port for port in members if len(self.ports[self.node_of[port]]) > 1]
            for members in self.members
        ]

    def _add_ports(self, only: tuple[str, ...]) -> None:
        for number, node in enumerate(self.nodes):
            for member in node.networks:
                if only and member.network not in only:
                    continue
                port = len(self.node_of)
                self.ports[number].append(port)
                self.node_of.append(number)
                self.network_of.append(member.network)
                self._membership_of.append(member)
                is_nccl = node.gpu_transport(member.network) is TransportKind.NCCL
                self.serves_nccl.append(is_nccl and not self.coded)
                self.nic_bandwidth.append(member.bandwidth or DEFAULT_BANDWIDTH)
                if member.nic_count > 1:
                    self.gpu_nics[port] = node.gpu_nics(member)
                speed = self.nic_bandwidth[port] * self._usable_nics(port)
                self.resources += [
                    Resource("nic", node.name, member.network, way, speed, not member.bandwidth)
                    for way in ("out", "in")
                ]

    def _usable_nics(self, port: int) -> int:
        """Count the NICs of a port that this copy could use at once.

        Only NCCL reaches a GPU's own NIC, and a copy between hosts keeps off GPUs where it can.
        """
        devices = [d for d in self.nodes[self.node_of[port]].devices if d.registers.sizes]
        uses_gpus = self.has_gpu_ranks or all(device.is_gpu for device in devices)
        if not (port in self.gpu_nics and self.serves_nccl[port] and uses_gpus):
            return 1
        return len({_TCP_NIC, *(self.gpu_nics[port][d.name] for d in devices if d.is_gpu)})

    def _add_uplinks(self, topology: Topology) -> dict[tuple[str, str], int]:
        speeds: dict[tuple[str, str], float] = {}
        for uplink in topology.uplinks:
            first, second = uplink.between
            for pair in {(first, second), (second, first)} - {(first, first)}:
                speeds[pair] = speeds.get(pair, 0) + uplink.bandwidth
        numbers = {}
        for pair, speed in sorted(speeds.items()):
            numbers[pair] = len(self.resources)
            self.resources.append(Resource("uplink", *pair, "", speed))
        return numbers

    def _build_segments(self, broken: frozenset[tuple[str, str]]) -> list[list[tuple[int, int]]]:
        """Fill in `segment_of` and `members`, and return what each segment can reach.

        Each entry is a pair of a segment and the uplink that leads to it, or NO_UPLINK.
        """
        apart = {name for pair in broken for name in pair}
        segments: dict[str, dict[tuple[str, object], int]] = {}
        keys: list[tuple[str, str]] = []
        for port, network in enumerate(self.network_of):
            node, member = self.nodes[self.node_of[port]], self._membership_of[port]
            alone = node.name if node.name in apart else ""
            kind = self.has_options and (member.inbound, member.encrypt, bool(node.no_tls))
            segment = segments.setdefault(network, {}).setdefault((alone, kind), len(keys))
            if segment == len(keys):
                keys.append((network, alone))
                self.members.append([])
            self.segment_of.append(segment)
            self.members[segment].append(port)
        reach = {network: [(network, NO_UPLINK)] for network in segments}
        for (first, second), uplink in self.uplinks.items():
            if first in segments and second in segments:
                reach[first].append((second, uplink))
        return [
            [
                (target, uplink)
                for other, uplink in reach[network]
                for (peer, _), target in segments[other].items()
                if (alone, peer) not in broken and (peer, alone) not in broken
            ]
            for network, alone in keys
        ]

    def _without_obstacles(self) -> list[list[tuple[int, int]]]:
        first = [members[0] for members in self.members]
        return [
            [each for each in targets if not self.obstacle(Hop(port, first[each[0]]))]
            for port, targets in zip(first, self.joined, strict=True)
        ]

    def options(self, hop: Hop) -> HopOptions:
        if not self.has_options:
            return HopOptions.NONE
        return self._topology.hop_options(*(self._membership_of[port] for port in hop))

    def obstacle(self, hop: Hop) -> str:
        """Return why the two ends of a hop cannot meet, or "" if they can."""
        sender, receiver = nodes = [self.nodes[self.node_of[port]] for port in hop]
        if not any(self._membership_of[port].inbound for port in hop):
            return (
                f"{sender.name} and {receiver.name} both only dial out (inbound: false), and no "
                "node that accepts connections can relay between them"
            )
        if HopOptions.ENCRYPT in self.options(hop):
            for node in nodes:
                if node.no_tls:
                    return (
                        f"the hop from {sender.name} to {receiver.name} must be encrypted, "
                        f"but node {node.name} {node.no_tls}"
                    )
        return ""

    def uses(self, hops: Iterable[Hop]) -> Iterator[int]:
        """Yield the resources that these hops use, once for each use."""
        for sender, receiver in hops:
            yield 2 * sender
            yield 2 * receiver + 1
            if self.network_of[sender] != self.network_of[receiver]:
                yield self.uplinks[self.network_of[sender], self.network_of[receiver]]

    def nic(self, resource: int, device: str, is_nccl: bool) -> Resource:
        """Return the part of a resource that a hop to or from `device` uses.

        That is one NIC if the resource is a port with several, and otherwise all of it.
        """
        whole, port = self.resources[resource], resource // 2
        if port not in self.gpu_nics:
            return whole
        nic = self.gpu_nics[port][device] if is_nccl else _TCP_NIC
        return whole._replace(bandwidth=min(self.nic_bandwidth[port], whole.bandwidth), nic=nic)

    def joins_by_nccl(self, hop: Hop) -> bool:
        """Return whether GPUs use NCCL on this hop. Both ends must have the very same version."""
        first, second = (self.nodes[self.node_of[port]].nccl for port in hop)
        if self.has_options and self.options(hop).is_restricted:
            return False
        return first == second and self.serves_nccl[hop.sender] and self.serves_nccl[hop.receiver]

    def depth(self, tree: Tree) -> int:
        depths: dict[int, int] = {}
        for sender, receiver in tree:
            depths[self.node_of[receiver]] = depths.get(self.node_of[sender], 0) + 1
        return max(depths.values(), default=0)

    def names(self, nodes: Iterable[int]) -> str:
        return listed(self.nodes[node].name for node in nodes)


def _lowered(resource: Resource, slow_links: Mapping[Link, float]) -> Resource:
    learned = slow_links.get(Link(resource.owner, resource.name, resource.direction), np.inf)
    return resource._replace(bandwidth=min(resource.bandwidth, learned))


def _check_hints(topology: Topology, hints: Hints) -> None:
    for hint, names in (("force", hints.force_relays), ("forbid", hints.forbid_relays)):
        if unknown := [name for name in names if name not in topology.by_name]:
            raise InputError(
                f"cannot {hint} the relay {listed(unknown)}: "
                f"the nodes are {listed(topology.by_name)}"
            )
    if both := sorted(set(hints.force_relays) & set(hints.forbid_relays)):
        raise InputError(f"relay {listed(both)} is both forced and forbidden")
    for name in hints.force_relays:
        if not any(device.registers.sizes for device in topology.node(name).devices):
            raise InputError(f"the forced relay {name!r} has no registers")
    networks = sorted({member.network for node in topology.nodes for member in node.networks})
    if unknown := [name for name in hints.only_networks if name not in networks]:
        raise InputError(f"unknown network {listed(unknown)}: the networks are {listed(networks)}")
    if hints.max_paths is not None and hints.max_paths < 1:
        raise InputError(f"max_paths must be at least 1, not {hints.max_paths}")
    if hints.chunk_size is not None and hints.chunk_size < SLOT_ALIGNMENT:
        raise InputError(
            f"chunk_size must be at least {SLOT_ALIGNMENT} bytes, not {hints.chunk_size}"
        )
