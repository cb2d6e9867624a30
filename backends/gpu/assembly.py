"""Turns a program, its tables and one run's slots into the steps that the engine drives."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorway.backends.gpu.device.gpu import Block, Stream
from tensorway.backends.gpu.device.kernels import DeviceStream
from tensorway.backends.gpu.device.tables import DeviceTable, ProgramTables
from tensorway.backends.gpu.nccl.steps import NcclReceive, NcclSend
from tensorway.backends.gpu.steps.base import CopyStep, RunState, Stage, Step, StepPlace
from tensorway.backends.gpu.steps.pace import Pace
from tensorway.backends.gpu.steps.slots import Ring, Slot
from tensorway.backends.gpu.steps.tcp import TcpReceive, TcpSend
from tensorway.backends.kernel.table import checked_pages
from tensorway.core.cluster.topology import Transport
from tensorway.core.errors import InputError
from tensorway.core.plans.program import Op, Program, Role, chunk_order
from tensorway.memory.cuda_driver import call

# While one of a lane's streams is in NCCL or on the bus, the other packs or unpacks.
_STREAMS_PER_LANE = 2
_STEP_TYPES: dict[tuple[int, int], Callable[[StepPlace], Step]] = {
    (Op.SEND, Transport.NCCL): NcclSend,
    (Op.RECEIVE, Transport.NCCL): NcclReceive,
    (Op.SEND, Transport.TCP): TcpSend,
    (Op.RECEIVE, Transport.TCP): TcpReceive,
}


class Prepared(NamedTuple):
    """What every run of a plan on the same memory starts from."""

    program: Program
    tables: ProgramTables


class Assembly:
    """It keeps the streams and device memory that the steps use."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self.streams: list[Stream] = []
        self.rings: list[Ring] = []
        self.steps: list[Step] = []
        self._kept: list[Block] = []
        self._page_addresses = [0, 0]  # the source's and the destination's

    def build(self, prepared: Prepared, copy_pace: Pace) -> None:
        program, pages = prepared.program, self._state.run.pages
        self._kept.append(prepared.tables.block)
        uploader = self._upload_pages(prepared.tables)
        stages = [
            Stage(start * pages, stop * pages, chunk, role == Role.RELAY, start * pages)
            for _, role, *_, start, stop, chunk in program.stages.tolist()
        ]
        self._make_rings(program)
        self._make_steps(prepared, stages, copy_pace)
        for stage in stages:
            if stage.writer is None:
                stage.filled = stage.stop
        self._lend_slots(program)
        if uploader:
            event = self._state.gpu.record(uploader)
            for stream in self.streams[1:]:
                call("cuStreamWaitEvent", stream.handle, event, 0)
            self._state.gpu.return_events([event])

    def release(self) -> None:
        """Once nothing on the GPU uses them."""
        while self.streams:
            self._state.gpu.return_stream(self.streams.pop())
        self._kept.clear()

    def _stream(self) -> Stream:
        self.streams.append(self._state.gpu.take_stream())
        return self.streams[-1]

    def _upload_pages(self, tables: ProgramTables) -> Stream | None:
        run, sides = self._state.run, tables.page_limits
        lists = [
            checked_pages(run.destination if side else run.source, limits, run.pages).ravel()
            for side, limits in sides.items()
        ]
        if not any(map(len, lists)):
            return None
        stream = self._stream()
        self._kept.append(self._state.gpu.upload(np.concatenate(lists), stream))
        for position, side in enumerate(sides):
            self._page_addresses[side] = self._kept[-1].address + position * lists[0].nbytes
        return stream

    def _make_rings(self, program: Program) -> None:
        state = self._state
        given = state.run.slots.get(state.device.name, [])
        sizes = program.slot_sizes
        if len(given) != len(sizes) or any(s.size < n for s, n in zip(given, sizes, strict=True)):
            raise InputError(f"the run's slots on {state.device} do not fit its plan")
        places = iter(given)
        tcp_lanes = {
            lane
            for *_, lane, channel, _, _ in program.steps.tolist()
            if channel >= 0 and program.channels[channel].transport is Transport.TCP
        }
        for number, lane in enumerate(program.lanes):
            streams = [self._stream() for _ in range(min(lane.slot_count, _STREAMS_PER_LANE))]
            slots = [
                Slot(
                    *state.gpu.locate(next(places)), streams[n % len(streams)], number in tcp_lanes
                )
                for n in range(lane.slot_count)
            ]
            self.rings.append(Ring(slots))

    def _make_steps(self, prepared: Prepared, stages: list[Stage], copy_pace: Pace) -> None:
        program, copy_streams = prepared.program, {}
        flows = program.stages["flow"].tolist()
        for row, table in zip(program.steps.tolist(), prepared.tables.of_step, strict=True):
            op, number, edge, lane, channel_number, _, from_stage = row
            stage = stages[number]
            channel = None if op == Op.COPY else program.channels[channel_number]
            on_device = self._on_device(table)
            place = StepPlace(
                self._state, flows[number], edge, stage, self.rings[lane], channel, table, on_device
            )
            if channel:
                step = _STEP_TYPES[op, channel.transport](place)
            else:
                if lane not in copy_streams:
                    copy_streams[lane] = self._stream()
                step = CopyStep(place, stages[from_stage], copy_streams[lane], copy_pace)
            if step.writes:
                stage.writer = step
            else:
                stage.readers.append(step)
            self.steps.append(step)

    def _on_device(self, table: DeviceTable | None) -> DeviceStream:
        if table is None:
            return DeviceStream(0, 0)
        reads, writes = table.sides
        return DeviceStream(
            table.address,
            len(table.table.rows),
            self._state.run.pages,
            len(table.table.source_limits),
            self._page_addresses[reads],
            self._page_addresses[writes],
        )

    def _lend_slots(self, program: Program) -> None:
        takers: dict[Ring, list[int]] = {}
        for number, step in enumerate(self.steps):
            if step.channel and (step.writes or not step.stage.is_relay):
                takers.setdefault(step.ring, []).append(number)
        for ring, numbers in takers.items():
            steps = [self.steps[number] for number in numbers]
            if any(step.uses_tcp or step.stage.is_relay for step in steps):
                for step in steps:
                    step.granted = step.start
                ring.lend_to(chunk_order(program, numbers, self._state.run.pages))
