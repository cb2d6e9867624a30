"""Checks the structure of a plan: its trees, its slots and its channels. `coverage` checks its
bytes.

Tests call `verify`; the coordinator does not.

The proof needs no list of chunks. Suppose that every flow is a tree whose edges are numbered
parents first. A chunk waits only for the same chunk at its parent, for the previous chunk of its
lane, and for the chunk that is in its slot, and all three come earlier in `chunk_order`. So no slot
is overwritten while it is in use, and nothing deadlocks, even if each send blocks until its receive
is posted.
"""

from collections.abc import Mapping

import numpy as np

from tensorway.core.cluster.registers import SLOT_ALIGNMENT
from tensorway.core.cluster.topology import HopOptions, Topology, TransportKind
from tensorway.core.plans.problem import CopyProblem
from tensorway.core.plans.program import NodePlan, Role
from tensorway.planner.analysis.wiring import DevicePath, Wiring, require, wire
from tensorway.planner.arrays import distinct
from tensorway.planner.model.resources import location_of
from tensorway.planner.verifier.coverage import check_contents


def verify(topology: Topology, problem: CopyProblem, nodes: Mapping[str, NodePlan]) -> None:
    """Raise InvalidPlanError, saying what is wrong, unless the programs do exactly this copy."""
    for name, plan in nodes.items():
        require(
            all(p.device.node == name for p in plan.programs),
            f"node {name} has another node's program",
        )
    wiring = wire(nodes)
    devices = [program.device for program in wiring.programs]
    require(len(set(devices)) == len(devices), "a device has two programs")
    _check_trees(wiring)
    _check_slots(topology, wiring, problem.paged)
    for path in wiring.paths:
        require(_can_connect(topology, problem, path), f"no such link: {path}")
    _check_options(topology, wiring)
    check_contents(problem, nodes, wiring)


def _check_trees(wiring: Wiring) -> None:
    stages, origin, target = wiring.stages, wiring.origin, wiring.target
    role, flow = stages["role"], stages["flow"]
    require(np.isin(role, list(Role)), "a stage has an unknown role")
    feeds = np.bincount(target, minlength=len(stages))
    require(feeds == (role != Role.SOURCE), "a stage is not fed exactly once")
    sources = flow[role == Role.SOURCE]
    require(len(np.unique(sources)) == len(sources), "two flows have the same number")
    for column in ("flow", "start", "stop", "chunk"):
        same = stages[column][origin] == stages[column][target]
        require(same, f"the ends of an edge disagree on its {column}")
    start, chunk = stages["start"], stages["chunk"]
    require((chunk > 0) & (start >= 0) & (start < stages["stop"]), "a flow or a chunk is empty")
    require((start | chunk) % SLOT_ALIGNMENT == 0, "a chunk would cut an element in two")

    fed_by = np.full(len(stages), -1)
    fed_by[target] = wiring.number
    in_order = fed_by[origin] < wiring.number
    require(in_order, "an edge comes before the one that feeds it, which can deadlock")
    numbers, _ = distinct(flow[target], wiring.number)
    require(len(numbers) == len(target), "two edges of a flow have the same number")

    is_relay = role == Role.RELAY
    is_copy = _transports(wiring) == 0
    require(~(is_copy & (is_relay[origin] | is_relay[target])), "a relay takes part in a copy")
    is_peer = [location_of(p.sender.name) != location_of(p.receiver.name) for p in wiring.paths]
    reads_peer = is_copy & np.array(is_peer, bool)[wiring.path]
    require(role[origin[reads_peer]] == Role.SOURCE, "a GPU copies from a peer's sink")
    require(
        np.bincount(origin, minlength=len(stages))[is_relay] > 0,
        "a relay never sends its chunks on",
    )
    _, visit = distinct(wiring.program_of, flow)
    require(np.bincount(visit)[visit[is_relay]] == 1, "a flow could wait for its own slot")


def _check_slots(topology: Topology, wiring: Wiring, paged: bool) -> None:
    lanes = [lane for program in wiring.programs for lane in program.lanes]
    count = np.array([lane.slot_count for lane in lanes], np.int64)
    size = np.array([lane.slot_size for lane in lanes], np.int64)
    require(size % SLOT_ALIGNMENT == 0, "a slot is not aligned")
    chunk = wiring.stages["chunk"][wiring.target]
    largest = chunk if paged else np.minimum(chunk, wiring.size)
    transport = _transports(wiring)
    is_sent = transport != 0
    from_memory = is_sent & (wiring.stages["role"][wiring.origin] != Role.RELAY)
    for lane, takes in ((wiring.sending_lane, from_memory), (wiring.receiving_lane, is_sent)):
        require(count[lane[takes]] > 0, "a lane needs a slot and has none")
        require(size[lane[takes]] >= largest[takes], "a chunk overruns its slot")
    used = np.concatenate((wiring.sending_lane, wiring.receiving_lane))
    kinds, _ = distinct(used, np.tile(transport, 2))
    require(len(kinds) == len(np.unique(used)), "a lane mixes transports")
    for program in wiring.programs:
        slots = topology.device(program.device).registers.place(program.slot_sizes)
        require(slots is not None, f"the slots of {program.device} do not fit its registers")


def _check_options(topology: Topology, wiring: Wiring) -> None:
    """Checks the sending ends only, since `wire` has matched each with its receiving end."""
    for program in wiring.programs:
        for channel in program.channels:
            if not (channel.outgoing and channel.network):
                continue
            ends = topology.node(program.device.node), topology.node(channel.peer.node)
            members = ends[0].membership(channel.network), ends[1].membership(channel.peer_network)
            options = topology.hop_options(*members)
            require(channel.options == options, "a channel lacks the options of its hop")
            require(members[0].inbound or members[1].inbound, "neither end accepts connections")
            can_encrypt = not (ends[0].no_tls or ends[1].no_tls)
            require(can_encrypt or HopOptions.ENCRYPT not in options, "an end cannot encrypt")


def _transports(wiring: Wiring) -> np.ndarray:
    """Return the transport of each edge, or 0 for a copy."""
    return np.array([c.transport or 0 for c in wiring.paths], np.int64)[wiring.path]


def _can_connect(topology: Topology, problem: CopyProblem, path: DevicePath) -> bool:
    sender, receiver, transport = path.sender, path.receiver, path.transport
    first, second = path.network, path.peer_network
    uses_nccl = sender.is_gpu and receiver.is_gpu
    if sender.node == receiver.node:
        if location_of(sender.name) == location_of(receiver.name):
            return transport is None
        if first or second:
            return False
        if transport is None:
            node = topology.node(sender.node)
            return uses_nccl and node.has_peer_access(sender.name, receiver.name)
    else:
        ends = ((topology.node(sender.node), first), (topology.node(receiver.node), second))
        pairs = {(sender.node, receiver.node), (receiver.node, sender.node)}
        joined = first == second or any({first, second} == {*u.between} for u in topology.uplinks)
        members = all(name in [m.network for m in node.networks] for node, name in ends)
        if not (joined and members) or pairs & problem.broken_links:
            return False
        uses_nccl &= all(node.gpu_transport(name) is TransportKind.NCCL for node, name in ends)
        uses_nccl &= len({node.nccl for node, _ in ends}) == 1
        if uses_nccl:
            options = topology.hop_options(*(node.membership(name) for node, name in ends))
            uses_nccl = not options.is_restricted
    return transport is (TransportKind.NCCL if uses_nccl else TransportKind.TCP)
