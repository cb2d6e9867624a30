"""Builds a program's tables and uploads them to the GPU.

The backend does this on a background thread, once for each plan and set of memories.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorway.backends.gpu.device.gpu import CudaDevice, DeviceBlock
from tensorway.backends.kernel.build import MappedRank, StageMemory, build_table
from tensorway.backends.kernel.table import ROW, CopyTable
from tensorway.core.plans.program import NodePlan, Op, Role
from tensorway.core.plans.run import Run


class DeviceTable:
    """A table, its address on the device, and the ranges that can move without packing."""

    def __init__(self, table: CopyTable, address: int, sides: tuple[bool, bool]) -> None:
        """`sides` says whether the memory read, and the memory written, is a destination's."""
        self.table, self.address, self.sides = table, address, sides
        rows = table.rows
        self._keeps_size = bool((rows["wire_itemsize"] == rows["destination_itemsize"]).all())
        plain = rows[
            (rows["ndim"] == 1)
            & (rows["dims"]["source"][:, 0] == rows["wire_itemsize"])
            & (rows["source_type"] == rows["wire_type"])
            & (not table.source_limits)
        ]
        start, size, address_of = plain["start"], plain["size"], plain["source"]
        apart = np.ones(len(plain) + 1, bool)
        apart[1:-1] = (np.diff(start) != size[:-1]) | (np.diff(address_of) != size[:-1])
        self._starts: list[int] = start[apart[:-1]].tolist()
        self._stops: list[int] = (start + size)[apart[1:]].tolist()
        self._shifts: list[int] = (address_of - start)[apart[:-1]].tolist()

    def in_place(self, start: int, stop: int) -> int:
        """Returns a range's address if it is contiguous and needs no cast, and otherwise 0."""
        at = bisect_right(self._starts, start) - 1
        return self._shifts[at] + start if at >= 0 and stop <= self._stops[at] else 0

    def written(self, start: int, stop: int, pages: int) -> int:
        return stop - start if self._keeps_size else self.table.written(start, stop, pages)


@dataclass(frozen=True, eq=False)
class ProgramTables:
    of_step: list[DeviceTable | None]  # None for a relay's steps
    # The limit of each paged dimension. The key is False for the source and True for the
    # destination, and a side that the program does not touch is absent.
    page_limits: dict[bool, tuple[int, ...]]
    block: DeviceBlock


def build_tables(
    gpu: CudaDevice, plan: NodePlan, ranks: Sequence[MappedRank], run: Run
) -> ProgramTables:
    """Builds the tables of the plan's only program, and waits until they are on the device.

    `ranks` has the memory of each of the program's bindings.
    """
    (program,) = plan.programs

    def is_destination(stage: int) -> bool:
        return program.bindings[program.stage_rows[stage].binding].is_destination

    def memory(stage: int) -> StageMemory:
        picks = run.destination if is_destination(stage) else run.source
        return StageMemory(0, stage, ranks[program.stage_rows[stage].binding], picks)

    pairs = [
        (row.from_stage if row.op == Op.COPY else row.stage, row.stage) for row in program.step_rows
    ]
    tables = {
        (reads, writes): build_table(
            plan, memory(reads), None if reads == writes else memory(writes)
        )
        for reads, writes in dict.fromkeys(pairs)
        if program.stage_rows[writes].role != Role.RELAY
    }
    stream = gpu.take_stream()
    rows = np.concatenate([np.zeros(0, ROW), *(table.rows for table in tables.values())])
    block = gpu.upload(rows, stream)
    gpu.finish(stream)
    gpu.return_stream(stream)
    limits: dict[bool, tuple[int, ...]] = {}
    placed, address = {}, block.address
    for pair, table in tables.items():
        placed[pair] = DeviceTable(
            table, address, (is_destination(pair[0]), is_destination(pair[1]))
        )
        address += table.rows.nbytes
        for stage, own in zip(pair, (table.source_limits, table.destination_limits), strict=True):
            side = is_destination(stage)
            limits[side] = tuple(map(min, own, limits.get(side, own)))
    return ProgramTables([placed.get(pair) for pair in pairs], limits, block)
