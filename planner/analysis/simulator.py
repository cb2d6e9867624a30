"""Predicts how long a plan takes, from its programs and the topology alone.

Flows that share a lane advance in proportion, because of the order of their chunks. A **component**
is a set of flows that are tied together in this way. Components share each busy link equally by
connection, and a lane moves one chunk at a time. The time to fill a flow's pipeline is added to its
component's time.

`report`, tests and benchmarks call `simulate`. Of processors it knows only that each TCP connection
is limited by one core, so a machine with too few cores for its links takes longer than predicted.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from tensorway.core.cluster.topology import HopOptions, Topology, TransportKind
from tensorway.core.plans.problem import Hints
from tensorway.core.plans.program import NodePlan
from tensorway.planner.analysis.wiring import DevicePath, Wiring, wire
from tensorway.planner.arrays import (
    Floats,
    Ints,
    along_paths,
    components,
    distinct,
    largest_by,
)
from tensorway.planner.model.fair_share import Work, finish_times
from tensorway.planner.model.network import Hop, Network
from tensorway.planner.model.resources import (
    CHUNK_OVERHEAD,
    HOP_LATENCY,
    SOCKET_BUFFER,
    TCP_CONNECTION_BANDWIDTH,
    TLS_CONNECTION_BANDWIDTH,
    Resource,
    inner_resources,
)


@dataclass(frozen=True, eq=False)
class Simulation:
    seconds: float
    loads: dict[Resource, int]  # the bytes through each resource that is used
    wiring: Wiring
    # For each path of `wiring.paths`: its bytes, and the times of its first and last byte.
    size: Ints
    start: Floats
    stop: Floats


def simulate(topology: Topology, nodes: Mapping[str, NodePlan]) -> Simulation:
    wiring = wire(nodes)
    count = len(wiring.paths)
    if not count:
        return Simulation(0.0, {}, wiring, np.zeros(0, np.int64), np.zeros(0), np.zeros(0))
    resources, user, used = _resources_used(topology, wiring.paths)
    bandwidth = np.array([resource.bandwidth for resource in resources])
    size = np.bincount(wiring.path, wiring.size, count)
    seconds = size[user] / bandwidth[used]
    busy = np.bincount(used, seconds)
    # The seconds that one byte of each path takes when nothing else is running.
    alone = largest_by(user, seconds, count) / size
    # While pipelines fill, a path gets its planned share of a link or an equal share, whichever is
    # larger.
    equal = np.bincount(used)[used] / bandwidth[used]
    shared = largest_by(user, np.minimum(busy[used] / size[user], equal), count)

    component = _find_components(wiring)
    component_count = int(component.max()) + 1
    example, row = distinct(component[user], used)
    work = Work(component[user[example]], used[example], np.bincount(row, seconds).astype(float))
    shortest = _lane_seconds(topology, wiring, alone, component, component_count)
    finish = finish_times(work, largest_by(component, size, component_count), shortest)

    arrival, delay = _pipeline_delays(wiring, shared)
    start = -largest_by(wiring.path, arrival.max() - arrival[wiring.origin], count)
    stop = finish[component] + largest_by(wiring.path, delay[wiring.target], count)
    loads = dict(zip(resources, np.bincount(used, size[user]).astype(int).tolist(), strict=True))
    start += arrival.max()
    return Simulation(float(stop.max()), loads, wiring, size.astype(np.int64), start, stop)


def _resources_used(
    topology: Topology, paths: list[DevicePath]
) -> tuple[list[Resource], Ints, Ints]:
    """Return the resources, and two columns that pair each path with each resource that it uses."""
    network = Network(topology, Hints())
    port_of = {
        (network.nodes[node].name, name): port
        for port, (node, name) in enumerate(zip(network.node_of, network.network_of, strict=True))
    }
    numbers: dict[Resource, int] = {}
    known: dict[tuple[object, ...], list[int]] = {}
    lists = []
    for path in paths:
        sender, receiver, first, second = (
            path.sender,
            path.receiver,
            path.network,
            path.peer_network,
        )
        key = path[:-1]  # All the stripes of a path use the same resources.
        if key not in known:
            if first:
                hop = Hop(port_of[sender.node, first], port_of[receiver.node, second])
                is_nccl = path.transport is TransportKind.NCCL
                out, into, *uplink = network.uses([hop])
                found: tuple[Resource, ...] = (
                    network.nic(out, sender.name, is_nccl),
                    network.nic(into, receiver.name, is_nccl),
                    *(network.resources[number] for number in uplink),
                )
            else:
                found = inner_resources(topology.node(sender.node), sender.name, receiver.name)
            known[key] = [numbers.setdefault(resource, len(numbers)) for resource in found]
        lists.append(known[key])
    user = np.repeat(np.arange(len(lists)), [len(each) for each in lists])
    return list(numbers), user, np.array([number for each in lists for number in each])


def _find_components(wiring: Wiring) -> Ints:
    """Return each path's connected component in the graph of flows, lanes and paths."""
    flow = wiring.stages["flow"][wiring.target].astype(np.int64)
    count = len(wiring.paths)
    first_lane = count + int(flow.max()) + 1
    others = (count + flow, first_lane + wiring.sending_lane, first_lane + wiring.receiving_lane)
    left, right = np.tile(wiring.path, 3), np.concatenate(others)
    return np.unique(components(left, right)[:count], return_inverse=True)[1]


def _lane_seconds(
    topology: Topology, wiring: Wiring, alone: Floats, component: Ints, component_count: int
) -> Floats:
    """Return how long each component's busiest lane would take if it had the links to itself."""
    size = wiring.size
    chunks = -(-size // wiring.stages["chunk"][wiring.target])
    # The kernel sends what fits the socket's buffers while the lane moves on to the next chunk.
    is_tcp = np.array([each.transport is TransportKind.TCP for each in wiring.paths])
    unbuffered = size - chunks * SOCKET_BUFFER * is_tcp[wiring.path]
    seconds = np.maximum(unbuffered * alone[wiring.path], chunks * CHUNK_OVERHEAD)
    seconds = np.maximum(seconds, size / _connection_limits(topology, wiring.paths)[wiring.path])
    is_sent = wiring.sending_lane != wiring.receiving_lane
    lanes = np.concatenate((wiring.receiving_lane, wiring.sending_lane[is_sent]))
    busy = np.bincount(lanes, np.concatenate((seconds, seconds[is_sent])))
    slowest = np.maximum(busy[wiring.sending_lane], busy[wiring.receiving_lane])
    return largest_by(component[wiring.path], slowest, component_count)


def _connection_limits(topology: Topology, paths: list[DevicePath]) -> Floats:
    """Return the most bytes a second that the one thread at each end of each path can move."""

    @cache
    def between(sender: str, network: str, receiver: str, peer_network: str) -> float:
        ends = (sender, network), (receiver, peer_network)
        options = topology.hop_options(*(topology.node(n).membership(on) for n, on in ends))
        return (
            TLS_CONNECTION_BANDWIDTH if HopOptions.ENCRYPT in options else TCP_CONNECTION_BANDWIDTH
        )

    return np.array(
        [
            between(path.sender.node, path.network, path.receiver.node, path.peer_network)
            if path.network and path.transport is TransportKind.TCP
            else np.inf
            for path in paths
        ]
    )


def _pipeline_delays(wiring: Wiring, shared: Floats) -> tuple[Floats, Floats]:
    """For each stage, return when its first chunk arrives, and its delay after its slowest hop."""
    chunk = np.minimum(wiring.stages["chunk"][wiring.target], wiring.size)
    moving, hops = np.zeros(len(wiring.stages)), np.zeros(len(wiring.stages))
    moving[wiring.target] = chunk * shared[wiring.path]
    hops[wiring.target] = HOP_LATENCY
    parent = wiring.parent
    total, slowest = along_paths(parent, moving)
    arrival = total + along_paths(parent, hops)[0]
    return arrival, arrival - slowest
