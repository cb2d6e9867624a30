"""What a coded run adds on a GPU. The codecs work on the host, in the slots' pinned mirrors."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from tensorway.backends.codecs.channels import CodedStep
from tensorway.backends.gpu.device.tables import ProgramTables
from tensorway.backends.gpu.steps.base import StepSpec
from tensorway.backends.gpu.steps.slots import GpuSlot
from tensorway.backends.gpu.steps.tcp import TcpReceive
from tensorway.backends.kernel.build import MappedRank
from tensorway.core.plans.program import Chunk, Op, Program, Role
from tensorway.memory.cuda_driver import call, event_completed


def coded_steps(
    program: Program, tables: ProgramTables, ranks: Sequence[MappedRank]
) -> dict[int, CodedStep]:
    """`ranks` has the memory of each of the program's bindings."""
    copied_from = {row.stage: row.from_stage for row in program.step_rows if row.op == Op.COPY}
    steps = {}
    for number, (row, table) in enumerate(zip(program.step_rows, tables.of_step, strict=True)):
        if row.op == Op.COPY:
            continue
        stage, root = program.stage_rows[row.stage], row.stage
        while root in copied_from:
            root = copied_from[root]
        is_source = stage.role == Role.SOURCE
        source = (program.bindings[stage.binding], ranks[stage.binding]) if is_source else None
        steps[number] = CodedStep(
            program.channels[row.channel], root, table.table if table else None, source
        )
    return steps


class DeltaReceive(TcpReceive):
    """Downloads each chunk's present bytes before it is received, as the base of its delta."""

    def __init__(self, spec: StepSpec) -> None:
        super().__init__(spec)
        self._downloads: deque[tuple[int, Any]] = deque()  # each chunk's end, and its event
        self._downloaded = self.start

    def prepare(self, chunk: Chunk) -> GpuSlot | None:
        if (slot := super().prepare(chunk)) is None or self.table is None:
            return slot
        start, stop, stream, gpu = chunk.start, chunk.stop, slot.stream, self.state.gpu
        if not (address := self.table.in_place(start, stop)):
            gpu.copy.launch(stream.handle, self._on_device, start, stop, 0, address := slot.address)
        call("cuMemcpyDtoHAsync", slot.pinned_address, address, stop - start, stream.handle)
        self._downloads.append((stop, gpu.record(stream)))
        self.state.steps_in_flight.add(self)
        return slot

    def is_prepared(self, chunk: Chunk) -> bool:
        return self.table is None or chunk.stop <= self._downloaded

    def poll(self) -> None:
        while self._downloads and event_completed(self._downloads[0][1]):
            self._downloaded, event = self._downloads.popleft()
            self.state.gpu.return_events([event])
            self.state.dirty = True
        super().poll()
        if self._downloads:
            self.state.steps_in_flight.add(self)
