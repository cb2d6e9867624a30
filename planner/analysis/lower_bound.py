"""Computes a time that no plan can beat, from the problem alone.

`report`, tests and benchmarks compare plans with it. It holds for every plan in which a piece
enters each node at most once, never enters a node that holds it, and is relayed inside a node only
by GPUs. It ignores latency and the size of registers.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tensorway.core.cluster.registers import DEFAULT_REGISTERS, RegisterSet
from tensorway.core.cluster.topology import Device, DeviceId, Membership, Node, Topology, Uplink
from tensorway.core.plans.problem import CopyProblem, Hints
from tensorway.planner.analysis.flow_bound import flow_seconds, variable_count
from tensorway.planner.analysis.intranode_bound import inner_flow_seconds
from tensorway.planner.match.matching import Matching
from tensorway.planner.model.network import Network
from tensorway.planner.model.resources import GPU_COPY_BANDWIDTH, inner_resources
from tensorway.planner.passes import prepare
from tensorway.planner.route.demands import Demand, endpoint_seconds, find_demands

# The flow LP takes about a second at this size.
MAX_FLOW_VARIABLES = 12_000


class Bound(NamedTuple):
    seconds: float
    method: str  # "flow LP", "cuts" or "links inside a node"


def lower_bound(
    topology: Topology, problem: CopyProblem, max_variables: int = MAX_FLOW_VARIABLES
) -> Bound:
    return bound_matched(*prepare(topology, problem), max_variables)


def bound_matched(
    network: Network, matching: Matching, max_variables: int = MAX_FLOW_VARIABLES
) -> Bound:
    between = _between_nodes(network, matching, max_variables)
    known = max(between.seconds, inner_seconds(network, matching))
    seconds = inner_flow_seconds(network, matching, known, max_variables)
    return between if seconds == between.seconds > 0 else Bound(seconds, "links inside a node")


def _between_nodes(network: Network, matching: Matching, max_variables: int) -> Bound:
    demands = find_demands(matching, network)
    if not (cut := max(endpoint_seconds(network, demands), _senders_seconds(network, demands))):
        return Bound(0.0, "cuts")
    method = "flow LP"
    if variable_count(network, demands) > max_variables:
        method = "cuts"
        network, demands = _merge_alike(network, demands)
        demands = _shrink_problem(network, demands, max_variables)
    flow = flow_seconds(network, demands, cut) if demands else 0.0
    return Bound(max(cut, flow), method)


def _senders_seconds(network: Network, demands: Sequence[Demand]) -> float:
    """Return the time that all nodes that may send need to send all the bytes that are received."""
    suppliers = {node for demand in demands for node in demand.suppliers}
    speed = sum(
        float(network.bandwidth[2 * port])
        for port, node in enumerate(network.node_of)
        if network.has_registers[node] and (node in suppliers or network.may_forward[node])
    )
    return sum(d.size * len(d.destinations) for d in demands) / speed if speed else 0.0


def _merge_alike(network: Network, demands: Sequence[Demand]) -> tuple[Network, list[Demand]]:
    """Merge nodes that have the same networks and the same role into one node with all their NICs.

    Merging can only make the copy faster, so the result is still a lower bound. It keeps every cut
    that runs between such groups of nodes.
    """
    suppliers = {node for demand in demands for node in demand.suppliers}
    destinations = {node for demand in demands for node in demand.destinations}
    groups: dict[object, list[int]] = {}
    for node, ports in enumerate(network.ports):
        networks = frozenset(network.network_of[port] for port in ports)
        able = network.has_registers[node], network.may_forward[node]
        groups.setdefault((networks, node in suppliers, node in destinations, able), []).append(
            node
        )
    nodes = [_merged_node(network, members) for members in groups.values()]
    forbidden = tuple(n.name for n in nodes if not network.may_forward[network.number[n.name]])
    uplinks = tuple(
        Uplink(pair, float(network.bandwidth[resource]))
        for pair, resource in network.uplinks.items()
        if pair[0] < pair[1]
    )
    merged = Network(Topology(tuple(nodes), uplinks), Hints(forbid_relays=forbidden))
    group_of = {
        member: merged.number[node.name]
        for node, members in zip(nodes, groups.values(), strict=True)
        for member in members
    }
    sizes: defaultdict[tuple[frozenset[int], frozenset[int]], float] = defaultdict(float)
    for demand in demands:
        holders = frozenset(group_of[node] for node in demand.suppliers)
        sizes[holders, frozenset(group_of[n] for n in demand.destinations) - holders] += demand.size
    return merged, [Demand(tuple(a), tuple(b), size) for (a, b), size in sizes.items() if b]


def _merged_node(network: Network, members: list[int]) -> Node:
    speeds: defaultdict[str, float] = defaultdict(float)
    for port in (port for node in members for port in network.ports[node]):
        speeds[network.network_of[port]] += float(network.bandwidth[2 * port])
    registers = DEFAULT_REGISTERS if network.has_registers[members[0]] else RegisterSet(())
    memberships = tuple(Membership(name, speed) for name, speed in speeds.items())
    return Node(network.nodes[members[0]].name, (Device("cpu:0", registers),), memberships)


def _shrink_problem(network: Network, demands: list[Demand], max_variables: int) -> list[Demand]:
    """Drop destinations, and then small demands, until the LP is small enough.

    A copy with less to do is never slower, so the result is still a lower bound.
    """
    demands = sorted(demands, key=lambda demand: -demand.size)
    while variable_count(network, demands) > max_variables:
        if any(len(demand.destinations) > 1 for demand in demands):
            demands = [Demand(d.suppliers, d.destinations[::2], d.size) for d in demands]
        else:
            demands = demands[: len(demands) // 2]
    return demands


def inner_seconds(network: Network, matching: Matching) -> float:
    """Return a bound from the bytes that each device must receive over its own node's links.

    That is everything that it needs, except what arrives directly from the network.
    """
    devices = [rank.device for rank in matching.ranks]
    holders = {
        n: {devices[p] for p in matching.rank_groups[n]}
        for n in set(matching.groups.suppliers.tolist())
    }
    sizes: Counter[tuple[int, frozenset[DeviceId]]] = Counter()
    sinks: dict[int, dict[str, Counter[DeviceId]]] = {}
    for group in matching.groups:
        if group.sinks not in sinks:
            by_node = sinks[group.sinks] = defaultdict(Counter)
            for rank in matching.rank_groups[group.sinks]:
                by_node[devices[rank].node][devices[rank]] += 1
        near = frozenset(d for d in holders[group.suppliers] if d.node in sinks[group.sinks])
        sizes[group.sinks, near] += group.size
    incoming = _IncomingBytes(network)
    for (rank_group, near), size in sizes.items():
        supplied = {device.node for device in near}
        for node, copies in sinks[rank_group].items():
            incoming.add(node, copies, near if node in supplied else frozenset(), size)
    return incoming.seconds()


class _IncomingBytes:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._by_device: Counter[DeviceId] = Counter()
        self._by_node: Counter[str] = Counter()
        self._within_gpu: Counter[DeviceId] = Counter()
        self._receivers: defaultdict[str, set[DeviceId]] = defaultdict(set)

    def add(
        self, node: str, copies: Counter[DeviceId], holders: frozenset[DeviceId], size: int
    ) -> None:
        for device, count in copies.items():
            linked = int(device not in holders) if device.is_gpu else count
            self._within_gpu[device] += (count - linked) * size
            self._by_node[node] += linked * size
            self._receivers[node].add(device)
            # Any one device of the node might be the one that receives from the network, so each is
            # counted as if it were.
            self._by_device[device] += (linked - (not holders)) * size
        self._by_node[node] -= size * (not holders)

    def seconds(self) -> float:
        busy = [node for node, size in self._by_node.items() if size]
        speed = {d: self._speed_into(d) for node in busy for d in self._receivers[node]}
        times = [size / GPU_COPY_BANDWIDTH for size in self._within_gpu.values()]
        times += [size / speed[device] for device, size in self._by_device.items() if size]
        times += [self._by_node[n] / sum(speed[d] for d in self._receivers[n]) for n in busy]
        return max(times, default=0.0)

    def _speed_into(self, device: DeviceId) -> float:
        node = self._network.nodes[self._network.number[device.node]]
        senders = [d.name for d in node.devices if not (device.is_gpu and d.name == device.name)]
        links = {inner_resources(node, sender, device.name)[-1] for sender in senders}
        return sum(link.bandwidth for link in links)
