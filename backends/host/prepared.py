"""What the host backend works out once for a plan and the memories that it runs on.

That is the kernel's tables, the steps of each lane, and the copies that need no lane. The backend
caches the result, so later runs do no Python work for each piece.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorway.backends.kernel.build import MappedRank, StageMemory, build_seamed_table, build_table
from tensorway.backends.kernel.stream import HostStream
from tensorway.backends.kernel.table import CopyTable
from tensorway.core.plans.program import Binding, NodePlan, Op, Program, Role, Stage
from tensorway.core.plans.run import Run

StageId = tuple[int, int]  # (program, stage)


class SidedTable(NamedTuple):
    """A table, and whether the memory that it reads and writes belongs to a destination.

    That decides which of a run's two page lists applies to each side of the table.
    """

    table: CopyTable
    reads_destination: bool
    writes_destination: bool

    def stream(self, run: Run) -> HostStream:
        picks = (run.source, run.destination)
        return HostStream(self.table, picks[self.reads_destination], picks[self.writes_destination])


class DirectCopy(NamedTuple):
    """A range of a stream that is copied between this worker's own ranks, and waits for nothing."""

    table_index: int
    start: int
    stop: int
    program_of_row: NDArray[np.intp]  # for each row of the table, the program that it writes for


class LaneStep(NamedTuple):
    op: Op
    table_index: int | None  # an index into PreparedPlan.tables; None at a relay
    channel: int
    # For a RECEIVE, the stage that it fills. For another step, the received stage whose chunks it
    # must wait for, or None if it reads a source.
    received: StageId | None


@dataclass(eq=False)
class LanePlan:
    program: int
    slots: range  # indices into the program's slots
    steps: dict[int, LaneStep] = field(default_factory=dict)


class PreparedPlan:
    """The tables, lanes and direct copies of the programs that this worker runs.

    A sink that a COPY fills holds the same bytes as the stage that it was copied from. So a step
    that the plan has reading such a sink reads that stage instead. As a result no step waits for a
    COPY, and copies from sources can run in any order.
    """

    def __init__(
        self,
        plan: NodePlan,
        devices: Sequence[str],
        rank_of: Callable[[str, int], MappedRank],
        run: Run,
    ) -> None:
        self.plan = plan
        self.tables: list[SidedTable] = []
        self.lanes: list[LanePlan] = []
        self.received_bytes = 0
        self._rank_of, self._picks = rank_of, (run.source, run.destination)
        self._numbers: dict[object, int] = {}
        own = [n for n, program in enumerate(plan.programs) if program.device.name in devices]
        self._parents = {
            (number, step.stage): (step.from_program, step.from_stage)
            for number in own
            for step in plan.programs[number].step_rows
            if step.op == Op.COPY
        }
        for number in own:
            self._add_lanes(number, plan.programs[number])
        self.copies = list(self._direct_copies())
        self.copied_bytes = sum(copy.stop - copy.start for copy in self.copies)
        is_paged = bool(run.source.paged_dims or run.destination.paged_dims) or run.pages != 1
        self._streams = None if is_paged else [each.stream(run) for each in self.tables]

    def streams(self, run: Run) -> list[HostStream]:
        """Returns a stream for each table. Raises InputError if a page lies outside a shard."""
        return self._streams or [each.stream(run) for each in self.tables]

    def source_of(self, program: int, step: int) -> tuple[Binding, MappedRank]:
        """Returns the rank that a SEND reads, which must be a source."""
        root = self._copy_root((program, self.plan.programs[program].step_rows[step].stage))
        binding = self.plan.programs[root[0]].bindings[self._stage(root).binding]
        return binding, self._memory(root).rank

    def _stage(self, stage: StageId) -> Stage:
        program, number = stage
        return self.plan.programs[program].stage_rows[number]

    def _copy_root(self, stage: StageId) -> StageId:
        """Follows COPY steps back to the source or received stage that they start from."""
        while stage in self._parents:
            stage = self._parents[stage]
        return stage

    def _add_lanes(self, number: int, program: Program) -> None:
        lanes, first = [], 0
        for lane in program.lanes:
            lanes.append(LanePlan(number, range(first, first + lane.slot_count)))
            first += lane.slot_count
        for step_number, step in enumerate(program.step_rows):
            root = self._copy_root((number, step.stage))
            stage = self._stage(root)
            if step.op == Op.COPY and stage.role == Role.SOURCE:
                continue
            written = (number, step.stage) if step.op == Op.COPY else root
            table_index = None if stage.role == Role.RELAY else self._table_index(root, written)
            received = None if stage.role == Role.SOURCE else root
            if step.op == Op.RECEIVE:
                self.received_bytes += stage.stop - stage.start
            lanes[step.lane].steps[step_number] = LaneStep(
                Op(step.op), table_index, step.channel, received
            )
        self.lanes += [lane for lane in lanes if lane.steps]

    def _identity(self, stage: StageId) -> tuple[int, ...]:
        """Returns a key that is equal for stages with the same pieces in the same memory."""
        row = self._stage(stage)
        return (stage[0], row.binding, row.duplicate, row.first_piece, row.piece_count)

    def _table_index(self, read: StageId, written: StageId) -> int:
        key = (self._identity(read), self._identity(written))
        if key not in self._numbers:
            self._numbers[key] = self._add(self._build(read, written))
        return self._numbers[key]

    def _add(self, table: SidedTable) -> int:
        self.tables.append(table)
        return len(self.tables) - 1

    def _build(self, read: StageId, written: StageId) -> SidedTable:
        stages = [read] if read == written else [read, written]
        own = [self._memory(stage) for stage in stages]
        sides = [self._stage(stage).role == Role.SINK for stage in (read, written)]
        if sides[1] and self.plan.pieces.seam[self._stage(written).first_piece, 0]:
            next_ranks = [self._memory(stage, 1) for stage in stages]
            return SidedTable(build_seamed_table(self.plan, own, next_ranks), *sides)
        return SidedTable(build_table(self.plan, *own), *sides)

    def _memory(self, stage: StageId, rank_offset: int = 0) -> StageMemory:
        binding = self.plan.programs[stage[0]].bindings[self._stage(stage).binding]
        rank = self._rank_of(binding.set_name, binding.rank + rank_offset)
        return StageMemory(*stage, rank, self._picks[binding.is_destination])

    def _direct_copies(self) -> Iterator[DirectCopy]:
        """Streams that are copied whole are joined into one table, so a small copy is one call."""
        flows: dict[object, list[StageId]] = {}
        for sink in self._parents:
            if self._stage(root := self._copy_root(sink)).role == Role.SOURCE:
                flows.setdefault((self._identity(root), self._identity(sink)), []).append(sink)
        whole: list[tuple[CopyTable, int]] = []
        for sinks in flows.values():
            sided, program = self._build(self._copy_root(sinks[0]), sinks[0]), sinks[0][0]
            ranges = [(row.start, row.stop) for row in map(self._stage, sinks)]
            if sum(stop - start for start, stop in ranges) == sided.table.size:
                whole.append((sided.table, program))
            else:
                number, programs = self._add(sided), np.full(len(sided.table.rows), program)
                yield from (DirectCopy(number, start, stop, programs) for start, stop in ranges)
        if whole:
            table, programs = _concatenate(whole)
            yield DirectCopy(self._add(SidedTable(table, False, True)), 0, table.size, programs)


def _concatenate(tables: list[tuple[CopyTable, int]]) -> tuple[CopyTable, NDArray[np.intp]]:
    """Joins tables into one, and also returns the program of each row.

    Rows are sorted by widest dtype first, as in every stream. They are then sorted by source
    address, so that bytes with several destinations are still in the cache when they are read
    again.
    """
    rows = np.concatenate([table.rows for table, _ in tables])
    programs = np.repeat([program for _, program in tables], [len(t.rows) for t, _ in tables])
    order = np.lexsort((rows["source"], -rows["wire_itemsize"].astype(np.int64)))
    rows = rows[order]
    rows["start"] = np.cumsum(rows["size"]) - rows["size"]
    reads = tuple(map(min, zip(*(table.source_limits for table, _ in tables), strict=True)))
    writes = tuple(map(min, zip(*(table.destination_limits for table, _ in tables), strict=True)))
    return CopyTable(rows, reads, writes), programs[order]
