"""All that can be worked out once for a plan and the memories that it runs on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorway.backends.kernel.build import MappedRank, StageMemory, build_seamed_table, build_table
from tensorway.backends.kernel.stream import Stream
from tensorway.backends.kernel.table import Table
from tensorway.core.plans.program import NodePlan, Op, Program, Role
from tensorway.core.plans.run import Run

StageId = tuple[int, int]  # (program, stage)


class Pairing(NamedTuple):
    """A table, and for each of its sides whether that is a destination's memory."""

    table: Table
    reads_destination: bool
    writes_destination: bool

    def stream(self, run: Run) -> Stream:
        picks = (run.source, run.destination)
        return Stream(self.table, picks[self.reads_destination], picks[self.writes_destination])


class DirectCopy(NamedTuple):
    """Part of a stream that goes from sources to sinks of this worker, and waits for nothing."""

    pairing: int
    start: int
    stop: int
    program_of_row: NDArray[np.intp]  # whose sink each row of the table fills


class Step(NamedTuple):
    op: Op
    pairing: int | None  # None at a relay
    channel: int
    # The stage that a RECEIVE fills, or whose chunks this step must wait for.
    arrival: StageId | None


@dataclass(eq=False)
class LanePlan:
    program: int
    slots: range  # of the program's
    steps: dict[int, Step] = field(default_factory=dict)


class Prepared:
    """A sink that a COPY fills holds what its parent holds, so its children read the parent.

    Then no step waits for a COPY, and copies from sources can run in any order.
    """

    def __init__(
        self,
        plan: NodePlan,
        devices: Sequence[str],
        rank_of: Callable[[str, int], MappedRank],
        run: Run,
    ) -> None:
        self.plan = plan
        self.pairings: list[Pairing] = []
        self.lanes: list[LanePlan] = []
        self.received_bytes = 0
        self._rank_of, self._picks = rank_of, (run.source, run.destination)
        self._numbers: dict[object, int] = {}
        own = [n for n, program in enumerate(plan.programs) if program.device.name in devices]
        self._parents = {
            (number, stage): (from_program, from_stage)
            for number in own
            for op, stage, *_, from_program, from_stage in plan.programs[number].steps.tolist()
            if op == Op.COPY
        }
        for number in own:
            self._add_lanes(number, plan.programs[number])
        self.copies = list(self._direct_copies())
        self.copied_bytes = sum(copy.stop - copy.start for copy in self.copies)
        is_paged = bool(run.source.paged_dims or run.destination.paged_dims) or run.pages != 1
        self._streams = None if is_paged else [each.stream(run) for each in self.pairings]

    def streams(self, run: Run) -> list[Stream]:
        """One for each pairing. Raises InputError if a page lies outside a shard."""
        return self._streams or [pairing.stream(run) for pairing in self.pairings]

    def _stage(self, stage: StageId) -> np.void:
        row: np.void = self.plan.programs[stage[0]].stages[stage[1]]
        return row

    def _origin(self, stage: StageId) -> StageId:
        while stage in self._parents:
            stage = self._parents[stage]
        return stage

    def _add_lanes(self, number: int, program: Program) -> None:
        lanes, first = [], 0
        for lane in program.lanes:
            lanes.append(LanePlan(number, range(first, first + lane.slot_count)))
            first += lane.slot_count
        for step, (op, stage, _, lane, channel, *_) in enumerate(program.steps.tolist()):
            origin = self._origin((number, stage))
            role = self._stage(origin)["role"]
            if op == Op.COPY and role == Role.SOURCE:
                continue
            written = (number, stage) if op == Op.COPY else origin
            pairing = None if role == Role.RELAY else self._pair(origin, written)
            arrival = None if role == Role.SOURCE else origin
            if op == Op.RECEIVE:
                self.received_bytes += int(
                    self._stage(origin)["stop"] - self._stage(origin)["start"]
                )
            lanes[lane].steps[step] = Step(Op(op), pairing, channel, arrival)
        self.lanes += [lane for lane in lanes if lane.steps]

    def _identity(self, stage: StageId) -> tuple[int, ...]:
        """Equal for the stages of flows that share a stream and a memory."""
        _, _, *pieces, _, _, _ = self._stage(stage).item()
        return (stage[0], *pieces)

    def _pair(self, read: StageId, written: StageId) -> int:
        key = (self._identity(read), self._identity(written))
        if key not in self._numbers:
            self._numbers[key] = self._add(self._build(read, written))
        return self._numbers[key]

    def _add(self, pairing: Pairing) -> int:
        self.pairings.append(pairing)
        return len(self.pairings) - 1

    def _build(self, read: StageId, written: StageId) -> Pairing:
        stages = [read] if read == written else [read, written]
        own = [self._memory(stage) for stage in stages]
        sides = [bool(self._stage(stage)["role"] == Role.SINK) for stage in (read, written)]
        if sides[1] and self.plan.pieces.seam[self._stage(written)["first_piece"], 0]:
            next_ranks = [self._memory(stage, 1) for stage in stages]
            return Pairing(build_seamed_table(self.plan, own, next_ranks), *sides)
        return Pairing(build_table(self.plan, *own), *sides)

    def _memory(self, stage: StageId, ranks_on: int = 0) -> StageMemory:
        binding = self.plan.programs[stage[0]].bindings[self._stage(stage)["binding"]]
        rank = self._rank_of(binding.set_name, binding.rank + ranks_on)
        return StageMemory(*stage, rank, self._picks[binding.is_destination])

    def _direct_copies(self) -> Iterator[DirectCopy]:
        """Whole streams are joined into one table, so that a small copy is one call."""
        flows: dict[object, list[StageId]] = {}
        for sink in self._parents:
            if self._stage(origin := self._origin(sink))["role"] == Role.SOURCE:
                flows.setdefault((self._identity(origin), self._identity(sink)), []).append(sink)
        whole: list[tuple[Table, int]] = []
        for sinks in flows.values():
            pairing, program = self._build(self._origin(sinks[0]), sinks[0]), sinks[0][0]
            ranges = [self._stage(sink)[["start", "stop"]].item() for sink in sinks]
            if sum(stop - start for start, stop in ranges) == pairing.table.size:
                whole.append((pairing.table, program))
            else:
                number, programs = self._add(pairing), np.full(len(pairing.table.rows), program)
                yield from (DirectCopy(number, start, stop, programs) for start, stop in ranges)
        if whole:
            table, programs = _join(whole)
            yield DirectCopy(self._add(Pairing(table, False, True)), 0, table.size, programs)


def _join(tables: list[tuple[Table, int]]) -> tuple[Table, NDArray[np.intp]]:
    """Widest first, as in any stream; then by source address, so what is read twice is cached."""
    rows = np.concatenate([table.rows for table, _ in tables])
    programs = np.repeat([program for _, program in tables], [len(t.rows) for t, _ in tables])
    order = np.lexsort((rows["source"], -rows["wire_itemsize"].astype(np.int64)))
    rows = rows[order]
    rows["start"] = np.cumsum(rows["size"]) - rows["size"]
    reads = tuple(map(min, zip(*(table.source_limits for table, _ in tables), strict=True)))
    writes = tuple(map(min, zip(*(table.destination_limits for table, _ in tables), strict=True)))
    return Table(rows, reads, writes), programs[order]
