"""Predicts how long a plan takes, from its programs and the topology alone.

Flows that share a lane advance in proportion, as the order of chunks makes them: together they are
a **convoy**. Convoys share each busy link equally by connection, and a lane moves one chunk at a
time. To a convoy's time is added that of filling each of its pipelines. The model knows links, not
processors: a machine too slow to fill its links takes longer.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tensorway.core.cluster.topology import Topology, Transport
from tensorway.core.plans.problem import Hints
from tensorway.core.plans.program import NodePlan
from tensorway.planner.analysis.wiring import Connection, Wiring, wire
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
    Resource,
    inner_resources,
)


@dataclass(frozen=True, eq=False)
class Simulation:
    seconds: float
    loads: dict[Resource, int]  # bytes through each resource that is used
    wiring: Wiring
    # For each of the wiring's connections: its bytes, and when the first and the last move.
    size: Ints
    start: Floats
    stop: Floats


def simulate(topology: Topology, nodes: Mapping[str, NodePlan]) -> Simulation:
    wiring = wire(nodes)
    count = len(wiring.connections)
    if not count:
        return Simulation(0.0, {}, wiring, np.zeros(0, np.int64), np.zeros(0), np.zeros(0))
    resources, user, used = _resources_used(topology, wiring.connections)
    bandwidth = np.array([resource.bandwidth for resource in resources])
    size = np.bincount(wiring.connection, wiring.size, count)
    seconds = size[user] / bandwidth[used]
    busy = np.bincount(used, seconds)
    alone = largest_by(user, seconds, count) / size  # seconds a byte, with nothing else running
    # While pipelines fill, a connection gets its planned share of a link or an equal one.
    equal = np.bincount(used)[used] / bandwidth[used]
    shared = largest_by(user, np.minimum(busy[used] / size[user], equal), count)

    convoy = _convoys(wiring)
    convoys = int(convoy.max()) + 1
    example, row = distinct(convoy[user], used)
    work = Work(convoy[user[example]], used[example], np.bincount(row, seconds).astype(float))
    shortest = _lane_seconds(wiring, alone, convoy, convoys)
    finish = finish_times(work, largest_by(convoy, size, convoys), shortest)

    arrival, delay = _pipeline_delays(wiring, shared)
    start = -largest_by(wiring.connection, arrival.max() - arrival[wiring.origin], count)
    stop = finish[convoy] + largest_by(wiring.connection, delay[wiring.target], count)
    loads = dict(zip(resources, np.bincount(used, size[user]).astype(int).tolist(), strict=True))
    start += arrival.max()
    return Simulation(float(stop.max()), loads, wiring, size.astype(np.int64), start, stop)


def _resources_used(
    topology: Topology, connections: list[Connection]
) -> tuple[list[Resource], Ints, Ints]:
    """The resources, and rows of (a connection, a resource that it uses)."""
    network = Network(topology, Hints())
    port_of = {
        (network.nodes[node].name, name): port
        for port, (node, name) in enumerate(zip(network.node_of, network.network_of, strict=True))
    }
    numbers: dict[Resource, int] = {}
    known: dict[tuple[object, object], list[int]] = {}
    lists = []
    for sender, receiver, _, first, second, _ in connections:
        key = ((sender.node, first), (receiver.node, second)) if first else (sender, receiver)
        if key not in known:
            if first:
                hop = Hop(port_of[sender.node, first], port_of[receiver.node, second])
                found = tuple(network.resources[number] for number in network.uses([hop]))
            else:
                found = inner_resources(topology.node(sender.node), sender.name, receiver.name)
            known[key] = [numbers.setdefault(resource, len(numbers)) for resource in found]
        lists.append(known[key])
    user = np.repeat(np.arange(len(lists)), [len(each) for each in lists])
    return list(numbers), user, np.array([number for each in lists for number in each])


def _convoys(wiring: Wiring) -> Ints:
    """Each connection's convoy: a connected part of the graph of flows, lanes and connections."""
    flow = wiring.stages["flow"][wiring.target].astype(np.int64)
    count = len(wiring.connections)
    first_lane = count + int(flow.max()) + 1
    others = (count + flow, first_lane + wiring.sending_lane, first_lane + wiring.receiving_lane)
    left, right = np.tile(wiring.connection, 3), np.concatenate(others)
    return np.unique(components(left, right)[:count], return_inverse=True)[1]


def _lane_seconds(wiring: Wiring, alone: Floats, convoy: Ints, convoys: int) -> Floats:
    """For each convoy, how long its busiest lane takes with the links to itself."""
    size = wiring.size
    chunks = -(-size // wiring.stages["chunk"][wiring.target])
    # A socket goes on moving a chunk that fits its buffers while the lane turns to the next.
    is_tcp = np.array([each.transport is Transport.TCP for each in wiring.connections])
    attended = size - chunks * SOCKET_BUFFER * is_tcp[wiring.connection]
    seconds = np.maximum(attended * alone[wiring.connection], chunks * CHUNK_OVERHEAD)
    is_sent = wiring.sending_lane != wiring.receiving_lane
    lanes = np.concatenate((wiring.receiving_lane, wiring.sending_lane[is_sent]))
    busy = np.bincount(lanes, np.concatenate((seconds, seconds[is_sent])))
    slowest = np.maximum(busy[wiring.sending_lane], busy[wiring.receiving_lane])
    return largest_by(convoy[wiring.connection], slowest, convoys)


def _pipeline_delays(wiring: Wiring, shared: Floats) -> tuple[Floats, Floats]:
    """For each stage: when its first chunk is in, and how far it trails its slowest hop."""
    chunk = np.minimum(wiring.stages["chunk"][wiring.target], wiring.size)
    moving, hops = np.zeros(len(wiring.stages)), np.zeros(len(wiring.stages))
    moving[wiring.target] = chunk * shared[wiring.connection]
    hops[wiring.target] = HOP_LATENCY
    parent = wiring.parent
    total, slowest = along_paths(parent, moving)
    arrival = total + along_paths(parent, hops)[0]
    return arrival, arrival - slowest
