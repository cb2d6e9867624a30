"""A program's tables, built once for each plan and memory, and kept on the device."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorway.backends.gpu.device.gpu import Block, Gpu
from tensorway.backends.kernel.build import MappedRank, StageMemory, build_table
from tensorway.backends.kernel.table import ROW, Table
from tensorway.core.plans.program import NodePlan, Op, Role
from tensorway.core.plans.run import Run


class DeviceTable:
    """A table, with where its rows are on the device and which of its bytes need no kernel."""

    def __init__(self, table: Table, address: int, sides: tuple[bool, bool]) -> None:
        """`sides` says whether what it reads, and what it writes, is a destination's memory."""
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
        """The address of a range that lies in memory just as it travels, or else 0."""
        at = bisect_right(self._starts, start) - 1
        return self._shifts[at] + start if at >= 0 and stop <= self._stops[at] else 0

    def written(self, start: int, stop: int, pages: int) -> int:
        return stop - start if self._keeps_size else self.table.written(start, stop, pages)


@dataclass(frozen=True, eq=False)
class ProgramTables:
    of_step: list[DeviceTable | None]  # None for a relay's steps
    # For the source's side and the destination's, where the program has one: the limit of each
    # paged dimension.
    page_limits: dict[bool, tuple[int, ...]]
    block: Block


def build_tables(
    gpu: Gpu, plan: NodePlan, number: int, ranks: Sequence[MappedRank], run: Run
) -> ProgramTables:
    """For program `number`, whose bindings are `ranks`. It waits until they are on the device."""
    program = plan.programs[number]

    def is_destination(stage: int) -> bool:
        return program.bindings[program.stages["binding"][stage]].is_destination

    def memory(stage: int) -> StageMemory:
        picks = run.destination if is_destination(stage) else run.source
        return StageMemory(number, stage, ranks[program.stages["binding"][stage]], picks)

    pairs = [
        (from_stage if op == Op.COPY else stage, stage)
        for op, stage, *_, from_stage in program.steps.tolist()
    ]
    tables = {
        (reads, writes): build_table(
            plan, memory(reads), None if reads == writes else memory(writes)
        )
        for reads, writes in dict.fromkeys(pairs)
        if program.stages["role"][writes] != Role.RELAY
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
