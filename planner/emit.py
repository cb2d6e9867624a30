"""Pass 5: writes one program for each device that takes part.

`passes` calls `emit`. The earlier passes number stages, pieces and channels across the whole plan.
This pass numbers them again within each program, so that a node is sent only its own programs and
the pieces that they use.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorway.core.cluster.topology import HopOptions, TransportKind
from tensorway.core.plans.program import (
    STAGE,
    STEP,
    Binding,
    Channel,
    Lane,
    NodePlan,
    Op,
    PieceTable,
    Program,
    Role,
)
from tensorway.planner.allocate.chunks import Allocation
from tensorway.planner.arrays import Ints, ranges, sorted_values, starts_of
from tensorway.planner.match.matching import Matching
from tensorway.planner.model.network import Hop, Network
from tensorway.planner.place.devices import NONE, Devices
from tensorway.planner.place.flows import Flows
from tensorway.planner.tuning import MAX_COPY_LANES, MAX_PEER_COPY_LANES


def emit(
    matching: Matching, network: Network, devices: Devices, flows: Flows, allocation: Allocation
) -> dict[str, NodePlan]:
    writer = _Writer(matching, network, devices, flows, allocation)
    return {network.nodes[node].name: writer.node_plan(node) for node in writer.devices_of}


class _ByDevice:
    """A table whose rows are sorted by device, and otherwise stay in their order.

    Tables are filled in the order of the flows and sorted once, because gathering each device's
    values column by column would miss the processor's cache on every one.
    """

    def __init__(self, rows: NDArray[Any], owner: Ints, device_count: int) -> None:
        # NumPy sorts narrow integers by radix, which is much quicker.
        order = np.argsort(owner.astype(np.min_scalar_type(device_count)), kind="stable")
        self._starts = starts_of(np.bincount(owner, minlength=device_count))
        self._rows = rows.take(order)

    def __getitem__(self, device: int) -> NDArray[Any]:
        return self._rows[self._starts[device] : self._starts[device + 1]]


class _Writer:
    def __init__(
        self,
        matching: Matching,
        network: Network,
        devices: Devices,
        flows: Flows,
        allocation: Allocation,
    ) -> None:
        self._matching = matching
        self._devices = devices
        self._flows = flows
        self._allocation = allocation
        self._network = network
        self._network_of = [*network.network_of, ""]
        self._first_piece = matching.groups.first_piece
        self._piece_count = matching.groups.piece_count
        self._tables: dict[bytes, PieceTable] = {}
        count, stages = len(devices.ids), np.arange(len(flows.flow))
        # The edge that feeds each stage. It is -1 for a source, which is its flow's first stage.
        self._edge = stages - flows.first_stage[flows.flow] - 1
        # The index of each stage and channel end in its program, and of each program in its node's
        # plan.
        self._stage_number = np.zeros_like(stages)
        self._program_number = np.zeros(count, np.int64)
        self._end_number = np.zeros_like(allocation.lane_of)
        self.devices_of: dict[int, list[int]] = {}
        own = _ByDevice(stages, flows.device, count)
        for device in np.flatnonzero(np.bincount(flows.device)).tolist():
            siblings = self.devices_of.setdefault(devices.node_of[device], [])
            self._program_number[device] = len(siblings)
            siblings.append(device)
            self._stage_number[own[device]] = np.arange(len(own[device]))
        for ends in allocation.ends.values():
            self._end_number[ends] = np.arange(len(ends))

        is_sent = allocation.channels.of_stage != NONE
        sent, copied = np.flatnonzero(is_sent), np.flatnonzero(~is_sent & (self._edge >= 0))
        senders, receivers = flows.device[flows.parent[sent]], flows.device[sent]
        self._stages = _ByDevice(self._all_stages(), flows.device, count)
        self._sends = _ByDevice(self._channel_steps(Op.SEND, sent), senders, count)
        self._receives = _ByDevice(self._channel_steps(Op.RECEIVE, sent), receivers, count)
        self._copied = _ByDevice(copied, flows.device[copied], count)

    def node_plan(self, node: int) -> NodePlan:
        devices = self.devices_of[node]
        tables = [self._stages[device] for device in devices]
        flows = np.concatenate([stages["flow"][stages["role"] != Role.RELAY] for stages in tables])
        groups = sorted_values(self._flows.group[flows])
        first_pieces = starts_of(self._piece_count[groups])
        for stages in tables:
            bound = stages["role"] != Role.RELAY
            group = self._flows.group[stages["flow"][bound]]
            stages["first_piece"][bound] = first_pieces[np.searchsorted(groups, group)]
        return NodePlan(self._pieces(groups), tuple(map(self._program, devices)))

    def _pieces(self, groups: Ints) -> PieceTable:
        """Return the table of these groups' pieces. Nodes with the same groups share one table."""
        key = groups.tobytes()
        if key not in self._tables:
            rows = ranges(self._first_piece[groups], self._piece_count[groups])
            self._tables[key] = self._matching.pieces.take(rows)
        return self._tables[key]

    def _program(self, device: int) -> Program:
        stages = self._stages[device]
        bound = stages["role"] != Role.RELAY
        rank = stages["binding"][bound]
        ranks = sorted_values(rank)
        stages["binding"][bound] = np.searchsorted(ranks, rank)
        lanes = list(self._allocation.lanes.get(device, ()))
        copies = self._copy_steps(self._copied[device], lanes)
        # Join them as bytes, because NumPy would join structured arrays slowly, field by field.
        parts = (self._sends[device], self._receives[device], copies)
        steps = np.frombuffer(b"".join(part.tobytes() for part in parts), STEP)
        return Program(
            self._devices.ids[device],
            tuple(map(self._binding, ranks.tolist())),
            stages,
            steps.take(np.argsort(steps["stage"].astype(np.int64) << 32 | steps["edge"])),
            self._channels(device),
            tuple(lanes),
        )

    def _binding(self, number: int) -> Binding:
        rank = self._matching.ranks[number]
        class_of = self._matching.class_of[rank.layout.catalog.digest]
        return Binding(rank.set_name, rank.number, rank.is_destination, class_of)

    def _all_stages(self) -> NDArray[np.void]:
        """Return the stages of the whole plan.

        `node_plan` fills in `first_piece`, and `_program` turns `binding` from a rank to an index.
        """
        flows = self._flows
        flow, is_relay = flows.flow, flows.rank == NONE
        stages = np.zeros(len(flow), STAGE)
        stages["flow"] = flow
        stages["role"] = np.where(self._edge < 0, Role.SOURCE, Role.SINK)
        stages["role"][is_relay] = Role.RELAY
        stages["binding"] = flows.rank
        stages["duplicate"] = flows.duplicate
        stages["piece_count"] = self._piece_count[flows.group][flow] * ~is_relay
        stages["start"], stages["stop"] = flows.start[flow], flows.stop[flow]
        stages["chunk"] = self._allocation.chunk[flow]
        return stages

    def _channel_steps(self, op: Op, fed: Ints) -> NDArray[np.void]:
        """Return the SEND or RECEIVE steps of the hops that feed the stages in `fed`."""
        # Channel c has the sending end 2c, and the receiving end 2c + 1.
        ends = 2 * self._allocation.channels.of_stage[fed] + (op is Op.RECEIVE)
        steps = np.zeros(len(fed), STEP)
        steps["op"] = op
        steps["stage"] = self._stage_number[self._flows.parent[fed] if op is Op.SEND else fed]
        steps["edge"] = self._edge[fed]
        steps["lane"] = self._allocation.lane_of[ends]
        steps["channel"] = self._end_number[ends]
        steps["from_program"] = steps["from_stage"] = NONE
        return steps

    def _copy_steps(self, fed: Ints, lanes: list[Lane]) -> NDArray[np.void]:
        """Return the COPY steps that feed the stages in `fed`, and append their lanes to `lanes`.

        Copies that wait for different channels get different lanes, up to MAX_COPY_LANES, so that a
        slow channel does not delay the others. So do copies from different peer GPUs.
        """
        steps = np.zeros(len(fed), STEP)
        if not len(fed):
            return steps
        parents = self._flows.parent[fed]
        origin, feeder = self._flows.device[parents], self._allocation.channels.of_stage[parents]
        from_peer = self._devices.is_gpu[origin] & (origin != self._flows.device[fed])
        # Copies that wait for no channel and cross no link have the first lane to themselves.
        lane = np.zeros(len(fed), np.int64)
        for chosen, by, first, most in (
            (feeder != NONE, feeder, 1, MAX_COPY_LANES),
            (from_peer, origin, 1 + MAX_COPY_LANES, MAX_PEER_COPY_LANES),
        ):
            lane[chosen] = first + np.unique(by[chosen], return_inverse=True)[1] % most
        lane = np.unique(lane, return_inverse=True)[1]
        steps["op"] = Op.COPY
        steps["stage"] = self._stage_number[fed]
        steps["edge"] = self._edge[fed]
        steps["lane"] = len(lanes) + lane
        steps["channel"] = NONE
        steps["from_program"] = self._program_number[origin]
        steps["from_stage"] = self._stage_number[parents]
        lanes += [Lane(0, 0)] * (int(lane.max()) + 1)
        return steps

    def _channels(self, device: int) -> tuple[Channel, ...]:
        if device not in self._allocation.ends:
            return ()
        table, ends = self._allocation.channels, self._allocation.ends[device]
        channel, outgoing = ends // 2, ends % 2 == 0
        peers = np.where(outgoing, table.receiver[channel], table.sender[channel])
        rest = (table.transport, table.out_port, table.in_port, table.stripe)
        columns = (peers, outgoing, *(column[channel] for column in rest))
        ids, network_of = self._devices.ids, self._network_of
        options = self._network.options if self._network.has_options else None
        kinds = {int(transport): transport for transport in TransportKind}
        return tuple(
            Channel(
                ids[peer],
                out,
                kinds[kind],
                network_of[first],
                network_of[last],
                stripe,
                options(Hop(first, last)) if options and first != NONE else HopOptions.NONE,
            )
            for peer, out, kind, first, last, stripe in zip(
                *(column.tolist() for column in columns), strict=True
            )
        )
