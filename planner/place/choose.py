"""Chooses how to place a copy: straight to the sinks or along rails, with one tree or several.

`passes` calls `place_flows`. Ways are compared by the time of their busiest link, plus the time to
set up the communicators that their GPUs cannot keep.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tensorway.core.cluster.topology import TransportKind
from tensorway.core.errors import InputError
from tensorway.core.limits import check_limit
from tensorway.planner.arrays import distinct
from tensorway.planner.limits import MAX_STAGES
from tensorway.planner.match.matching import Matching
from tensorway.planner.model.communicators import SETUP_SECONDS, count_communicators
from tensorway.planner.model.network import Network
from tensorway.planner.model.resources import Resource
from tensorway.planner.place.builder import FlowBuilder
from tensorway.planner.place.devices import NONE, Devices
from tensorway.planner.place.flows import Flows
from tensorway.planner.place.intranode.choose import choose_intranode_trees, inner_busy_seconds
from tensorway.planner.place.rails.gpus import Rails
from tensorway.planner.route.demands import Demand, Routing, busy_seconds
from tensorway.planner.tuning import FEW_PEERS_TIME_RATIO

# Rails add a hop inside the node at each end, and need communicators there. They are charged this
# many seconds for it, so that a small copy goes straight.
_RAIL_DELAY = 1e-3


def place_flows(
    matching: Matching,
    network: Network,
    devices: Devices,
    demands: Sequence[Demand],
    routing: Routing,
    max_paths: int | None,
    scale: float,
) -> Flows:
    """Return the flows of the whole copy."""
    check_limit("MAX_STAGES", MAX_STAGES, matching.fewest_stages, "stages")
    floor = float(busy_seconds(network, demands, routing).max(initial=0))

    def straight() -> Flows:
        """Build flows with one tree in each node, and again with several if its links are slow."""
        flows = FlowBuilder(matching, network, devices, {}).build(demands, routing)
        if max_paths is not None or not (hops := _inner_hops(flows, devices)):
            return flows
        trees_by_node = choose_intranode_trees(matching, network, hops, floor)
        if not trees_by_node:
            return flows
        return FlowBuilder(matching, network, devices, trees_by_node).build(demands, routing)

    def seconds(flows: Flows) -> float:
        busiest = max(floor, scale * _busiest_link(flows, network, devices))
        return busiest + _setup_seconds(flows, devices)

    if max_paths is not None or not network.has_gpu_ranks:
        return straight()
    rails = Rails(network, devices, routing, floor / scale)
    if not rails.may_help:
        return straight()
    try:
        on_rails = FlowBuilder(matching, network, devices, {}).build(demands, routing, rails)
    except InputError:  # The relays take the copy past MAX_STAGES.
        return straight()
    # Bytes that change rails load the switches above the NICs, which the topology does not show.
    # So where there are several NICs, rails are worth a little time on paper.
    discount = FEW_PEERS_TIME_RATIO if rails.has_several_nics else 1.0
    rail_seconds = (seconds(on_rails) + _RAIL_DELAY) * discount
    if rail_seconds <= floor + _least_straight_setup_seconds(on_rails, devices):
        return on_rails
    flows = straight()
    return on_rails if rail_seconds < seconds(flows) else flows


def _inner_hops(flows: Flows, devices: Devices) -> dict[tuple[int, str, str], int]:
    """Return the bytes that cross links inside nodes, by (node, sender, receiver)."""
    moves = flows.depth > flows.depth[flows.parent]
    stages = np.flatnonzero((flows.out_port == NONE) & moves)
    sender, receiver = flows.device[flows.parent[stages]], flows.device[stages]
    example, row = distinct(sender, receiver)
    sizes = np.bincount(row, flows.size[flows.flow[stages]]).tolist()
    pairs = zip(sender[example].tolist(), receiver[example].tolist(), sizes, strict=True)
    return {
        (devices.node_of[a], devices.ids[a].name, devices.ids[b].name): int(size)
        for a, b, size in pairs
    }


def _busiest_link(flows: Flows, network: Network, devices: Devices) -> float:
    """Return the seconds for which the busiest NIC or link inside a node works."""
    stages = np.flatnonzero(flows.out_port != NONE)
    size, is_nccl = flows.size[flows.flow[stages]], flows.transport[stages] == TransportKind.NCCL
    loads: Counter[Resource] = Counter()
    for resource, device in (
        (2 * flows.out_port[stages], flows.device[flows.parent[stages]]),
        (2 * flows.in_port[stages] + 1, flows.device[stages]),
    ):
        example, row = distinct(resource, device, is_nccl)
        columns = (resource[example], device[example], is_nccl[example], np.bincount(row, size))
        for port, user, by_nccl, total in zip(*(each.tolist() for each in columns), strict=True):
            loads[network.nic(port, devices.ids[user].name, by_nccl)] += total
    inner = inner_busy_seconds(network, _inner_hops(flows, devices)).values()
    return max([*inner, *(total / nic.bandwidth for nic, total in loads.items())], default=0.0)


def _setup_seconds(flows: Flows, devices: Devices) -> float:
    stages = np.flatnonzero(flows.transport == TransportKind.NCCL)
    sender, receiver = flows.device[flows.parent[stages]], flows.device[stages]
    needed = count_communicators(sender, receiver, np.array(devices.node_of)).number
    return SETUP_SECONDS * float((needed - devices.max_communicators).max(initial=0))


def _least_straight_setup_seconds(flows: Flows, devices: Devices) -> float:
    """Return a lower bound on `_setup_seconds` if these flows went straight to their next nodes.

    It saves building a million straight flows, only to find that they have far too many peers.
    """
    first_hop = (flows.out_port != NONE) & (flows.transport == TransportKind.NCCL)
    source = flows.device[flows.first_stage[flows.flow]]
    node_of = np.array(devices.node_of)
    stages = np.flatnonzero(first_hop & (node_of[flows.device[flows.parent]] == node_of[source]))
    example, _ = distinct(source[stages], flows.in_port[stages])
    stages = stages[example]
    sent = np.bincount(source[stages], minlength=len(node_of))
    # At best, a node's GPUs share the GPUs that send to it evenly.
    gpus = np.bincount(node_of, devices.is_gpu)
    received = np.bincount(node_of[flows.device[stages]], minlength=len(gpus)) / np.maximum(gpus, 1)
    needed = np.maximum(sent, received[node_of])
    return SETUP_SECONDS * float((needed - devices.max_communicators).max(initial=0))
