"""Runs the five passes in order, to turn a copy problem into a plan.

`cache.compiled` calls `plan_copy` for the coordinator, and `analysis` calls its two halves. The
passes are pure: the same topology and problem always give the same plan.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tensorway.core.cluster.topology import Topology, TransportKind
from tensorway.core.plans.problem import CopyProblem
from tensorway.core.plans.program import NodePlan
from tensorway.planner.allocate.channels import Channels
from tensorway.planner.allocate.chunks import allocate
from tensorway.planner.allocate.link_load import busiest_device_bytes, link_seconds
from tensorway.planner.allocate.stripes import add_stripes
from tensorway.planner.arrays import distinct
from tensorway.planner.emit import emit
from tensorway.planner.match.matching import Matching
from tensorway.planner.match.replicas import match
from tensorway.planner.match.seams import join_neighbours
from tensorway.planner.model.communicators import count_communicators
from tensorway.planner.model.network import Network
from tensorway.planner.place.choose import place_flows
from tensorway.planner.place.devices import NONE, Devices
from tensorway.planner.plan_warnings import plan_warnings
from tensorway.planner.route.choose import route
from tensorway.planner.route.demands import find_demands
from tensorway.planner.tuning import TYPICAL_PAGED_REQUEST


class Traffic(NamedTuple):
    """The bytes that one node sends to another. Across an uplink, `network` is the sender's."""

    sender: str
    receiver: str
    network: str
    bytes: int


@dataclass(frozen=True, eq=False)
class Plan:
    """The programs of one copy. If the problem is paged, all byte counts are for one page."""

    nodes: Mapping[str, NodePlan]  # only the nodes that take part
    bytes: int  # written to destinations
    traffic: tuple[Traffic, ...]
    # True if more relays or uplinks could make the copy faster.
    is_improvable: bool = False
    # True if even a new node with only one network could help: by serving several destinations, or
    # by bypassing a broken link. The cache reads both flags to decide which plans to drop.
    fans_out: bool = False
    gpu_peers: int = 0  # the most NCCL communicators that one GPU needs
    gpu_peer_bytes: int = 0  # an estimate of the most memory that they take on one GPU
    warnings: tuple[str, ...] = ()
    link_seconds: float = 0.0  # `link_load` explains this field and the next.
    busiest_device_bytes: int = 0


def plan_copy(topology: Topology, problem: CopyProblem) -> Plan:
    """Plan a copy. Raises InputError, naming the cause, if the copy cannot be done."""
    return plan_matched(*prepare(topology, problem), problem)


def prepare(topology: Topology, problem: CopyProblem) -> tuple[Network, Matching]:
    """Build the `Network` and run the match pass. A plan and a lower bound both start here."""
    used = dict.fromkeys(d for each in problem.sources + problem.destinations for d in each.devices)
    gpus = [device for device in used if topology.device(device).is_gpu]
    if gpus and any(h.format for each in problem.sources for h in each.tensors.values()):
        # The scales with which a source is quantised are in its own worker, which no peer maps.
        nodes = tuple(replace(node, peer_access=()) for node in topology.nodes)
        topology = replace(topology, nodes=nodes)
    network = Network(
        topology, problem.hints, problem.broken_links, bool(gpus), problem.slow_links, problem.coded
    )
    return network, match(problem)


def plan_matched(network: Network, matching: Matching, problem: CopyProblem) -> Plan:
    """Run the other four passes on the result of `prepare`."""
    devices = Devices(network)
    # A paged plan describes one page, but runs on many. Later passes multiply sizes by `scale`, so
    # that they choose routes and chunks for a typical request.
    scale = 1.0
    if problem.paged:
        page = int(matching.groups.size.sum())
        scale = max(TYPICAL_PAGED_REQUEST / max(page, 1), 2.0)
    elif not (problem.variant or problem.coded):
        # Only a selection has a variant, and its adjacent pieces may be far apart in memory.
        matching = join_neighbours(matching)
    demands = find_demands(matching, network, scale)
    routing, is_final = route(network, demands, problem.hints.max_paths)
    flows = place_flows(
        matching, network, devices, demands, routing, problem.hints.max_paths, scale
    )
    flows = add_stripes(flows, network, scale)
    allocation = allocate(flows, network, devices, problem.hints.chunk_size, scale)
    channels = allocation.channels
    by_nccl = channels.transport == TransportKind.NCCL
    communicators = count_communicators(
        channels.sender[by_nccl], channels.receiver[by_nccl], np.array(devices.node_of, np.int64)
    )
    return Plan(
        emit(matching, network, devices, flows, allocation),
        matching.written,
        _traffic(network, channels),
        not is_final,
        bool(problem.broken_links) or any(len(demand.destinations) > 1 for demand in demands),
        int(communicators.number.max(initial=0)),
        int(communicators.memory.max(initial=0)),
        plan_warnings(network, devices, channels, communicators),
        link_seconds(network, channels),
        busiest_device_bytes(channels),
    )


def _traffic(network: Network, channels: Channels) -> tuple[Traffic, ...]:
    between = channels.out_port != NONE
    out_port = channels.out_port[between]
    receiver = np.array(network.node_of, np.int64)[channels.in_port[between]]
    example, row = distinct(out_port, receiver)
    sizes = np.zeros(len(example), np.int64)
    np.add.at(sizes, row, channels.size[between])
    names = [node.name for node in network.nodes]
    return tuple(
        Traffic(names[network.node_of[port]], names[node], network.network_of[port], size)
        for port, node, size in zip(
            out_port[example].tolist(), receiver[example].tolist(), sizes.tolist(), strict=True
        )
    )
