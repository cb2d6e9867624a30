"""Pass 5: write out one program for each device, and for each node only the pieces it needs."""

import numpy as np
from numpy.typing import NDArray

from tensorway.core.cluster.topology import Transport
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
from tensorway.planner.match.intersect import Matching
from tensorway.planner.model.network import Network
from tensorway.planner.place.devices import NONE, Devices
from tensorway.planner.place.flows import Flows
from tensorway.planner.tuning import MAX_COPY_LANES


def schedule(
    matching: Matching, network: Network, devices: Devices, flows: Flows, allocation: Allocation
) -> dict[str, NodePlan]:
    writer = _Writer(matching, network, devices, flows, allocation)
    return {network.nodes[node].name: writer.node_plan(node) for node in writer.devices_of}


class _Rows:
    """The rows of a table, sorted by the device that owns them."""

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
        self._stages = _Rows(stages, flows.device, count)
        self._sends = _Rows(sent, flows.device[flows.parent[sent]], count)
        self._edge = stages - flows.first_stage[flows.flow] - 1
        self._first_piece = np.array([group.first_piece for group in matching.groups], np.int64)
        self._piece_count = np.array([group.piece_count for group in matching.groups], np.int64)
        self._tables: dict[bytes, PieceTable] = {}
        # Where each stage, device and end stands in its own program or node's plan.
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
        groups = np.unique(flows.group[flows.flow[stages[flows.party[stages] != NONE]]])
        programs = tuple(self._program(device, groups) for device in devices)
        return NodePlan(self._pieces(groups), programs)

    def _pieces(self, groups: Ints) -> PieceTable:
        """Nodes that need the same rows share one table."""
        key = groups.tobytes()
        if key not in self._tables:
            rows = ranges(self._first_piece[groups], self._piece_count[groups])
            self._tables[key] = self._matching.pieces.take(rows)
        return self._tables[key]

    def _program(self, device: int, groups: Ints) -> Program:
        own = self._stages[device]
        parties = np.unique(self._flows.party[own])
        parties = parties[parties != NONE]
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
            tuple(map(self._binding, parties.tolist())),
            self._stage_table(own, parties, groups),
            steps[np.lexsort((steps["edge"], steps["stage"]))],
            self._channels(device),
            tuple(lanes),
        )

    def _binding(self, number: int) -> Binding:
        party = self._matching.parties[number]
        class_of = self._matching.class_of[party.layout.catalog.digest]
        return Binding(party.set_name, party.rank, party.is_destination, class_of)

    def _stage_table(self, own: Ints, parties: Ints, groups: Ints) -> NDArray[np.void]:
        flows = self._flows
        flow, party = flows.flow[own], flows.party[own]
        group, is_relay = flows.group[flow], party == NONE
        stages = np.zeros(len(own), STAGE)
        stages["flow"] = flow
        stages["role"] = np.where(self._edge[own] < 0, Role.SOURCE, Role.SINK)
        stages["role"][is_relay] = Role.RELAY
        stages["binding"] = np.where(is_relay, NONE, np.searchsorted(parties, party))
        stages["duplicate"] = flows.duplicate[own]
        first_piece = starts_of(self._piece_count[groups])[np.searchsorted(groups, group)]
        stages["first_piece"] = first_piece * ~is_relay
        stages["piece_count"] = self._piece_count[group] * ~is_relay
        stages["start"], stages["stop"] = flows.start[flow], flows.stop[flow]
        stages["chunk"] = self._allocation.chunk[flow]
        return stages

    def _channel_steps(self, op: Op, fed: Ints) -> NDArray[np.void]:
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
        """Also appends their lanes: copies that wait for different connections are kept apart."""
        steps = np.zeros(len(fed), STEP)
        if not len(fed):
            return steps
        parents = self._flows.parent[fed]
        feeders, lane = np.unique(self._allocation.channels.of_stage[parents], return_inverse=True)
        waiting = int(feeders[0] == NONE)  # the first lane of those that wait at all
        lane = np.where(lane < waiting, 0, waiting + (lane - waiting) % MAX_COPY_LANES)
        steps["op"] = Op.COPY
        steps["stage"] = self._stage_number[fed]
        steps["edge"] = self._edge[fed]
        steps["lane"] = len(lanes) + lane
        steps["channel"] = NONE
        steps["from_program"] = self._program_number[self._flows.device[parents]]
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
        kinds = {int(transport): transport for transport in Transport}
        return tuple(
            Channel(ids[peer], out, kinds[kind], network_of[first], network_of[last], stripe)
            for peer, out, kind, first, last, stripe in zip(
                *(column.tolist() for column in columns), strict=True
            )
        )
