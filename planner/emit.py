"""Pass 5: writes one program for each device that takes part.

`passes` calls `emit`. The earlier passes number stages, pieces and channels across the whole plan.
This pass numbers them again within each program, so that a node is sent only its own programs and
the pieces that they use.
"""

import numpy as np
from numpy.typing import NDArray

from tensorway.core.cluster.topology import TransportKind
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
from tensorway.planner.arrays import Ints, ranges, starts_of
from tensorway.planner.match.matching import Matching
from tensorway.planner.model.network import Network
from tensorway.planner.place.devices import NONE, Devices
from tensorway.planner.place.flows import Flows
from tensorway.planner.tuning import MAX_COPY_LANES, MAX_PEER_COPY_LANES


def emit(
    matching: Matching, network: Network, devices: Devices, flows: Flows, allocation: Allocation
) -> dict[str, NodePlan]:
    writer = _Writer(matching, network, devices, flows, allocation)
    return {network.nodes[node].name: writer.node_plan(node) for node in writer.devices_of}


class _RowsByDevice:
    """Gives the row numbers of a table that belong to one device."""

    def __init__(self, rows: Ints, owner: Ints, device_count: int) -> None:
        self._rows = rows[np.argsort(owner.astype(np.int32), kind="stable")]
        self._starts = starts_of(np.bincount(owner, minlength=device_count)).tolist()

    def __getitem__(self, device: int) -> Ints:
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
        self._network_of = [*network.network_of, ""]
        count = len(devices.ids)
        stages = np.arange(len(flows.flow))
        sent = np.flatnonzero(allocation.channels.of_stage != NONE)
        self._stages = _RowsByDevice(stages, flows.device, count)
        self._sends = _RowsByDevice(sent, flows.device[flows.parent[sent]], count)
        # The edge that feeds each stage. It is -1 for a source, which is its flow's first stage.
        self._edge = stages - flows.first_stage[flows.flow] - 1
        self._first_piece = matching.groups.first_piece
        self._piece_count = matching.groups.piece_count
        self._tables: dict[bytes, PieceTable] = {}
        # The index of each stage and channel end in its program, and of each program in its node's
        # plan.
        self._stage_number = np.zeros_like(stages)
        self._program_number = np.zeros(count, np.int64)
        self._end_number = np.zeros_like(allocation.lane_of)
        self.devices_of: dict[int, list[int]] = {}
        for device in np.flatnonzero(np.bincount(flows.device)).tolist():
            siblings = self.devices_of.setdefault(devices.node_of[device], [])
            self._program_number[device] = len(siblings)
            siblings.append(device)
            self._stage_number[self._stages[device]] = np.arange(len(self._stages[device]))
        for ends in allocation.ends.values():
            self._end_number[ends] = np.arange(len(ends))

    def node_plan(self, node: int) -> NodePlan:
        flows, devices = self._flows, self.devices_of[node]
        stages = np.concatenate([self._stages[device] for device in devices])
        groups = np.unique(flows.group[flows.flow[stages[flows.rank[stages] != NONE]]])
        programs = tuple(self._program(device, groups) for device in devices)
        return NodePlan(self._pieces(groups), programs)

    def _pieces(self, groups: Ints) -> PieceTable:
        """Return the table of these groups' pieces. Nodes with the same groups share one table."""
        key = groups.tobytes()
        if key not in self._tables:
            rows = ranges(self._first_piece[groups], self._piece_count[groups])
            self._tables[key] = self._matching.pieces.take(rows)
        return self._tables[key]

    def _program(self, device: int, groups: Ints) -> Program:
        own = self._stages[device]
        ranks = np.unique(self._flows.rank[own])
        ranks = ranks[ranks != NONE]
        lanes = list(self._allocation.lanes.get(device, ()))
        copied = own[(self._allocation.channels.of_stage[own] == NONE) & (self._edge[own] >= 0)]
        received = own[self._allocation.channels.of_stage[own] != NONE]
        steps = np.concatenate(
            (
                self._channel_steps(Op.SEND, self._sends[device]),
                self._channel_steps(Op.RECEIVE, received),
                self._copy_steps(copied, lanes),
            )
        )
        return Program(
            self._devices.ids[device],
            tuple(map(self._binding, ranks.tolist())),
            self._stage_table(own, ranks, groups),
            steps[np.lexsort((steps["edge"], steps["stage"]))],
            self._channels(device),
            tuple(lanes),
        )

    def _binding(self, number: int) -> Binding:
        rank = self._matching.ranks[number]
        class_of = self._matching.class_of[rank.layout.catalog.digest]
        return Binding(rank.set_name, rank.number, rank.is_destination, class_of)

    def _stage_table(self, own: Ints, ranks: Ints, groups: Ints) -> NDArray[np.void]:
        flows = self._flows
        flow, rank = flows.flow[own], flows.rank[own]
        group, is_relay = flows.group[flow], rank == NONE
        stages = np.zeros(len(own), STAGE)
        stages["flow"] = flow
        stages["role"] = np.where(self._edge[own] < 0, Role.SOURCE, Role.SINK)
        stages["role"][is_relay] = Role.RELAY
        stages["binding"] = np.where(is_relay, NONE, np.searchsorted(ranks, rank))
        stages["duplicate"] = flows.duplicate[own]
        first_piece = starts_of(self._piece_count[groups])[np.searchsorted(groups, group)]
        stages["first_piece"] = first_piece * ~is_relay
        stages["piece_count"] = self._piece_count[group] * ~is_relay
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
        kinds = {int(transport): transport for transport in TransportKind}
        return tuple(
            Channel(ids[peer], out, kinds[kind], network_of[first], network_of[last], stripe)
            for peer, out, kind, first, last, stripe in zip(
                *(column.tolist() for column in columns), strict=True
            )
        )
