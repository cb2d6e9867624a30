"""The five passes, one after another."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorway.core.cluster.topology import Topology
from tensorway.core.plans.problem import CopyProblem
from tensorway.core.plans.program import NodePlan
from tensorway.planner.allocate.channels import Channels
from tensorway.planner.allocate.chunks import allocate
from tensorway.planner.allocate.stripes import add_stripes
from tensorway.planner.arrays import distinct
from tensorway.planner.emit import schedule
from tensorway.planner.match.intersect import Matching, match
from tensorway.planner.match.seams import join_neighbours
from tensorway.planner.model.network import Network
from tensorway.planner.place.devices import NONE, Devices
from tensorway.planner.place.flows import pack
from tensorway.planner.route.choose import route
from tensorway.planner.route.demands import find_demands
from tensorway.planner.tuning import TYPICAL_PAGED_REQUEST


class Traffic(NamedTuple):
    """Bytes on one hop between nodes. Across an uplink, `network` is the sender's."""

    sender: str
    receiver: str
    network: str
    bytes: int


@dataclass(frozen=True, eq=False)
class Plan:
    """Bytes are those of one page, if the problem is paged."""

    nodes: Mapping[str, NodePlan]  # only those that take part
    bytes: int  # written to destinations
    traffic: tuple[Traffic, ...]
    # Whether more relays or uplinks could make it faster,
    is_improvable: bool = False
    # and whether even a relay with one network could, by serving several needers.
    fans_out: bool = False


def plan_copy(topology: Topology, problem: CopyProblem) -> Plan:
    """Raises InputError, naming the cause, if the copy cannot be done."""
    return plan_matched(*prepare(topology, problem), problem)


def prepare(topology: Topology, problem: CopyProblem) -> tuple[Network, Matching]:
    """The problem restated, with nothing yet chosen: the start of both a plan and a bound."""
    for layout in problem.sources + problem.destinations:
        for device in dict.fromkeys(layout.devices):
            topology.device(device)
    return Network(topology, problem.hints, problem.broken_links), match(problem)


def plan_matched(network: Network, matching: Matching, problem: CopyProblem) -> Plan:
    devices = Devices(network)
    scale = 1.0
    if problem.paged:
        page = sum(group.size for group in matching.groups)
        scale = max(TYPICAL_PAGED_REQUEST / max(page, 1), 2.0)
    elif not problem.variant:  # in a selection, pieces that touch need not do so in memory
        matching = join_neighbours(matching)
    demands = find_demands(matching, network, scale)
    routing, is_final = route(network, demands, problem.hints.max_paths)
    flows = pack(matching, network, devices, demands, routing, problem.hints.max_paths)
    flows = add_stripes(flows, network, scale)
    allocation = allocate(flows, network, devices, problem.hints.chunk_size, scale)
    return Plan(
        schedule(matching, network, devices, flows, allocation),
        matching.written,
        _traffic(network, allocation.channels),
        not is_final,
        bool(problem.broken_links) or any(len(demand.needers) > 1 for demand in demands),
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
