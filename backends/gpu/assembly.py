"""Builds the steps of one run from a program, its tables and the run's slots.

`GpuRun` calls it on the engine's thread when the run begins.
"""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np

from tensorway.backends.gpu.device.gpu import CudaStream, DeviceBlock
from tensorway.backends.gpu.device.kernels import DeviceStream
from tensorway.backends.gpu.device.tables import DeviceTable, ProgramTables
from tensorway.backends.gpu.nccl.steps import NcclReceive, NcclSend
from tensorway.backends.gpu.steps.base import CopyStep, GpuStep, RunState, StageState, StepSpec
from tensorway.backends.gpu.steps.coded import DeltaReceive
from tensorway.backends.gpu.steps.slice_size import SliceSizer
from tensorway.backends.gpu.steps.slots import GpuSlot, SlotRing
from tensorway.backends.gpu.steps.tcp import TcpReceive, TcpSend
from tensorway.backends.kernel.build import MappedRank
from tensorway.backends.kernel.table import checked_pages
from tensorway.core.cluster.registers import Slot
from tensorway.core.cluster.topology import TransportKind
from tensorway.core.errors import InputError
from tensorway.core.plans.program import Op, Program, Role, Step, chunk_order
from tensorway.memory.cuda_driver import call

# With two streams, one can pack or unpack while the other is sending or receiving.
_STREAMS = 2
_STEP_TYPES: dict[tuple[int, int], Callable[[StepSpec], GpuStep]] = {
    (Op.SEND, TransportKind.NCCL): NcclSend,
    (Op.RECEIVE, TransportKind.NCCL): NcclReceive,
    (Op.SEND, TransportKind.TCP): TcpSend,
    (Op.RECEIVE, TransportKind.TCP): TcpReceive,
}


class PreparedProgram(NamedTuple):
    """A program with its tables. Every run of a plan on the same memory shares it."""

    program: Program
    tables: ProgramTables
    ranks: Sequence[MappedRank]  # the memory of each of the program's bindings


class StepAssembly:
    """Builds a run's steps, and owns the CUDA streams and device memory that they use."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self.streams: list[CudaStream] = []
        self.rings: list[SlotRing] = []
        self.steps: list[GpuStep] = []
        self._kept: list[DeviceBlock] = []
        self._page_addresses = [0, 0]  # the source's and the destination's

    def build(self, prepared: PreparedProgram, copy_sizer: SliceSizer) -> None:
        program, pages = prepared.program, self._state.run.pages
        self._kept.append(prepared.tables.block)
        uploader = self._upload_pages(prepared.tables)
        stages = [
            StageState(
                row.start * pages,
                row.stop * pages,
                row.chunk,
                row.role == Role.RELAY,
                row.start * pages,
            )
            for row in program.stage_rows
        ]
        ordered = _ordered_lanes(program)
        self._make_rings(program, ordered)
        self._make_steps(prepared, stages, copy_sizer)
        for stage in stages:
            if stage.writer is None:
                stage.filled = stage.stop
        self._order_slot_use(program, ordered)
        if uploader:
            event = self._state.gpu.record(uploader)
            for stream in self.streams[1:]:
                call("cuStreamWaitEvent", stream.handle, event, 0)
            self._state.gpu.return_events([event])

    def release(self) -> None:
        """Gives the streams and memory back. Call it only when the GPU has finished with them."""
        while self.streams:
            self._state.gpu.return_stream(self.streams.pop())
        self._kept.clear()

    def _stream(self) -> CudaStream:
        self.streams.append(self._state.gpu.take_stream())
        return self.streams[-1]

    def _upload_pages(self, tables: ProgramTables) -> CudaStream | None:
        """Queues the upload of the run's page lists, and returns its stream if there are any."""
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

    def _make_rings(self, program: Program, ordered: set[int]) -> None:
        state = self._state
        given = state.run.slots.get(state.device.name, [])
        sizes = program.slot_sizes
        if len(given) != len(sizes) or any(s.size < n for s, n in zip(given, sizes, strict=True)):
            raise InputError(f"the run's slots on {state.device} do not fit its plan")
        places = iter(given)
        tcp_lanes = {
            row.lane
            for row in program.step_rows
            if row.channel >= 0 and program.channels[row.channel].transport is TransportKind.TCP
        }
        sending = {row.lane for row in program.step_rows if row.op == Op.SEND}
        # Lanes share banks if they have the same direction and the same size of slot.
        sharing: dict[tuple[bool, int], tuple[list[SlotRing], list[Slot]]] = {}
        for number, lane in enumerate(program.lanes):
            own = [next(places) for _ in range(lane.slot_count)]
            if number in ordered:
                banks = self._make_banks(own, number in tcp_lanes)
                self.rings.append(SlotRing([slot for bank in banks for slot in bank]))
                continue
            self.rings.append(SlotRing([]))
            if own:
                rings, shared = sharing.setdefault((number in sending, lane.slot_size), ([], []))
                rings.append(self.rings[-1])
                shared += own
        for rings, shared in sharing.values():
            next_bank = cycle(self._make_banks(shared, serves_tcp=False)).__next__
            for ring in rings:
                ring.next_bank, ring.in_place_stream = next_bank, self._stream()

    def _make_banks(self, places: list[Slot], serves_tcp: bool) -> list[list[GpuSlot]]:
        """Divides slots between streams. Neighbours share one, so one group can take them all."""
        streams = [self._stream() for _ in places[:_STREAMS]]
        locate, count = self._state.gpu.locate, len(streams)
        return [
            [GpuSlot(*locate(place), stream, serves_tcp) for place in places[number::count]]
            for number, stream in enumerate(streams)
        ]

    def _make_steps(
        self, prepared: PreparedProgram, stages: list[StageState], copy_sizer: SliceSizer
    ) -> None:
        program, copy_streams, types = prepared.program, {}, _STEP_TYPES
        if (coding := self._state.run.coding) and coding.base is not None:
            types = types | {(Op.RECEIVE, TransportKind.TCP): DeltaReceive}
        for row, table in zip(program.step_rows, prepared.tables.of_step, strict=True):
            flow, stage = program.stage_rows[row.stage].flow, stages[row.stage]
            channel = None if row.op == Op.COPY else program.channels[row.channel]
            ring, on_device = self.rings[row.lane], self._on_device(table)
            spec = StepSpec(self._state, flow, row.edge, stage, ring, channel, table, on_device)
            if channel:
                step = types[row.op, channel.transport](spec)
            else:
                if row.lane not in copy_streams:
                    copy_streams[row.lane] = self._stream()
                step = CopyStep(spec, stages[row.from_stage], copy_streams[row.lane], copy_sizer)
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

    def _order_slot_use(self, program: Program, ordered: set[int]) -> None:
        takers: dict[int, list[int]] = {}
        for number, (row, step) in enumerate(zip(program.step_rows, self.steps, strict=True)):
            if row.lane in ordered and _takes_slots(program, row):
                takers.setdefault(row.lane, []).append(number)
                step.granted = step.start
        for lane, numbers in takers.items():
            self.rings[lane].set_chunks(chunk_order(program, numbers, self._state.run.pages))


def _takes_slots(program: Program, row: Step) -> bool:
    is_relay = program.stage_rows[row.stage].role == Role.RELAY
    return row.op == Op.RECEIVE or (row.op == Op.SEND and not is_relay)


def _ordered_lanes(program: Program) -> set[int]:
    """The lanes that hand out their slots in the shared chunk order: for TCP, or for a relay."""
    return {
        row.lane
        for row in program.step_rows
        if _takes_slots(program, row)
        and (
            program.channels[row.channel].transport is TransportKind.TCP
            or program.stage_rows[row.stage].role == Role.RELAY
        )
    }
