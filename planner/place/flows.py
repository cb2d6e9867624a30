"""The flows of a copy, with all their stages stored as columns.

`builder` calls `lay_out`. A flow is a range of the bytes of one group of pieces, with one tree of
devices.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorway.core.cluster.topology import TransportKind
from tensorway.core.limits import check_limit
from tensorway.planner.arrays import Ints, columns_of, distinct, ranges, starts_of
from tensorway.planner.limits import MAX_STAGES
from tensorway.planner.model.network import Hop, Network
from tensorway.planner.place.devices import NONE, Devices, DeviceTree, Vertex

NO_CHANNEL = 0


class FlowRow(NamedTuple):
    """A flow before it has stages. `device_tree` is an index into a list of them."""

    group: int
    start: int
    stop: int
    supplier: int
    device_tree: int
    # A tree on rails serves many source nodes, so it leaves two things for each flow to fill in:
    # the GPU of its first relay, and the port from which that relay sends.
    first_relay: int = NONE
    out_port: int = NONE


@dataclass(frozen=True, eq=False)
class Flows:
    # These columns have a row for each flow.
    group: Ints
    start: Ints
    stop: Ints
    stripe: Ints
    first_stage: Ints  # It has one more entry at the end: the number of all stages.
    # These columns have a row for each stage, flow by flow and parents first. See `Vertex`.
    flow: Ints
    parent: Ints
    device: Ints
    rank: Ints
    duplicate: Ints
    out_port: Ints
    in_port: Ints
    depth: Ints
    # The transport of the hop that feeds the stage. It is NO_CHANNEL for a source or a copy.
    transport: NDArray[np.uint8]

    @cached_property
    def size(self) -> Ints:
        return self.stop - self.start


def lay_out(
    table: Ints, device_trees: list[DeviceTree], device_of: Ints, network: Network, devices: Devices
) -> Flows:
    """Give each flow of `table` the stages of its tree. `device_of` has each rank's device."""
    vertices = columns_of(list(chain.from_iterable(device_trees)), len(Vertex._fields))
    lengths = np.array([len(each) for each in device_trees], np.int64)
    tree_start = starts_of(lengths)
    *_, supplier, device_tree, relay, _ = table
    receiver = np.where(relay == NONE, vertices[1, tree_start[device_tree] + 1], relay)
    order = _staggered(device_of[supplier], receiver)
    group, start, stop, supplier, device_tree, relay, port = table.take(order, axis=1)

    # A source that is on its rail already sends by itself, and takes the first relay's place.
    skips = relay == device_of[supplier]
    counts = lengths[device_tree] - skips
    first = starts_of(counts)
    check_limit("MAX_STAGES", MAX_STAGES, int(first[-1]), "stages")
    flow = np.repeat(np.arange(len(group)), counts)
    rows = ranges(tree_start[device_tree] + skips, counts)
    parent, device, rank, duplicate, out_port, in_port, depth = (each[rows] for each in vertices)
    roots = first[:-1]
    parent += (roots - skips)[flow]
    parent[roots], device[roots], rank[roots], depth[roots] = NONE, device_of[supplier], supplier, 0
    open_relays = np.flatnonzero(device == NONE)
    device[open_relays] = relay[flow[open_relays]]
    open_ports = np.flatnonzero((out_port == NONE) & (in_port != NONE))
    out_port[open_ports] = port[flow[open_ports]]
    transport = _transports(network, devices, parent, device, rank, out_port, in_port, depth)
    stages = (flow, parent, device, rank, duplicate, out_port, in_port, depth, transport)
    return Flows(group, start, stop, np.zeros_like(group), first, *stages)


def _staggered(senders: Ints, receivers: Ints) -> Ints:
    """Order the flows so that each device starts by sending to a different peer."""
    sender, receiver = (distinct(end)[1] for end in (senders, receivers))
    return np.argsort((receiver - sender) % (receiver.max(initial=0) + 1), kind="stable")


def _transports(
    network: Network,
    devices: Devices,
    parent: Ints,
    device: Ints,
    rank: Ints,
    out_port: Ints,
    in_port: Ints,
    depth: Ints,
) -> NDArray[np.uint8]:
    moves = (parent != NONE) & (depth != depth[parent])
    between_gpus = moves & devices.is_gpu[device] & devices.is_gpu[device[parent]]
    transport = np.where(moves, TransportKind.TCP, NO_CHANNEL).astype(np.uint8)
    transport[between_gpus] = TransportKind.NCCL

    crossing = np.flatnonzero(between_gpus & (out_port != NONE))
    example, row = distinct(out_port[crossing], in_port[crossing])
    hops = map(Hop, out_port[crossing[example]].tolist(), in_port[crossing[example]].tolist())
    by_nccl = np.array([network.joins_by_nccl(hop) for hop in hops], bool)
    transport[crossing[~by_nccl[row]]] = TransportKind.TCP

    # A sink copies straight from a source on another GPU, if it has peer access to it.
    from_source = between_gpus & (out_port == NONE) & (parent[parent] == NONE)
    inner = np.flatnonzero(from_source & (rank != NONE))
    sender, receiver = device[parent[inner]], device[inner]
    example, row = distinct(sender, receiver)
    are_peers = [
        network.nodes[devices.node_of[a]].has_peer_access(devices.location[a], devices.location[b])
        for a, b in zip(sender[example].tolist(), receiver[example].tolist(), strict=True)
    ]
    transport[inner[np.array(are_peers, bool)[row]]] = NO_CHANNEL
    return transport
