"""Turns a prepared plan's lanes into tables, which the copy kernel runs with no Python.

`HostRun` uses these lanes for every run whose chunks travel as they are. They behave as those of
`coded_lanes` do, which need Python for each chunk.
"""

from collections import Counter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tensorway.backends.host.prepared import LanePlan, PreparedPlan, StageId
from tensorway.backends.kernel.lane import NONE, HostLane, LaneTable, SharedState, StepRow
from tensorway.backends.kernel.stream import CACHED_BYTES, HostStream
from tensorway.backends.transport import RunChannels
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.plans.program import Channel, Op
from tensorway.core.plans.run import Run


class _PreparedLane(NamedTuple):
    device: DeviceId
    channels: list[Channel]
    table: LaneTable


class _PreparedLanes:
    """Counter n is the slots that lane n has had freed. Those of the received stages follow."""

    def __init__(self, prepared: PreparedPlan) -> None:
        self._slots: list[range] = []
        self._receiver: dict[StageId, tuple[int, int]] = {}  # a stage's lane, and its counter
        self._readers: Counter[StageId | None] = Counter()
        for number, lane in enumerate(prepared.lanes):
            first = self._slots[-1].stop if self._slots else 0
            self._slots.append(range(first, first + len(lane.slots)))
            for step in lane.steps.values():
                if step.op is Op.RECEIVE and step.received is not None:
                    counter = len(prepared.lanes) + len(self._receiver)
                    self._receiver[step.received] = number, counter
                else:
                    self._readers[step.received] += 1
        self.counter_count = len(prepared.lanes) + len(self._receiver)
        self.lanes = [self._lane(prepared, *each) for each in enumerate(prepared.lanes)]

    def _lane(self, prepared: PreparedPlan, number: int, lane: LanePlan) -> _PreparedLane:
        program, rows = prepared.plan.programs[lane.program], []
        channels: dict[int, int] = {}
        for index, step in lane.steps.items():
            planned = program.step_rows[index]
            stage = program.stage_rows[planned.stage]
            owner, counter = self._receiver[step.received] if step.received else (number, NONE)
            is_copy = step.op is Op.COPY
            rows.append(
                StepRow(
                    stage.flow,
                    planned.edge,
                    step.op,
                    NONE if is_copy else channels.setdefault(step.channel, len(channels)),
                    NONE if step.table_index is None else step.table_index,
                    stage.start,
                    stage.stop,
                    stage.chunk,
                    counter,
                    self._readers[step.received] if step.op is Op.RECEIVE else 0,
                    self._slots[owner].start,
                    owner,
                )
            )
        table = LaneTable(rows, self._slots[number], number)
        return _PreparedLane(program.device, [program.channels[n] for n in channels], table)


_cache: WeakKeyDictionary[PreparedPlan, _PreparedLanes] = WeakKeyDictionary()


class NativeLane:
    def __init__(self, lane: _PreparedLane, shared: SharedState, channels: RunChannels) -> None:
        self._prepared, self._shared, self._channels = lane, shared, channels
        self._lane = HostLane(lane.table, shared)

    @property
    def written(self) -> int:
        return self._lane.written

    @property
    def copied(self) -> int:
        return self._lane.copied

    def work(self) -> None:
        self._channels.run_lane(self._prepared.device, self._prepared.channels, self._lane)

    def abort(self) -> None:
        self._shared.abort()


def native_lanes(
    run: Run,
    prepared: PreparedPlan,
    streams: list[HostStream],
    slots: list[list[tuple[int, int]]],
    channels: RunChannels,
) -> list[NativeLane]:
    """`slots` has the address and size of each slot of each of the plan's lanes."""
    if (tables := _cache.get(prepared)) is None:
        tables = _cache[prepared] = _PreparedLanes(prepared)
    is_large = prepared.received_bytes * run.pages > CACHED_BYTES
    every_slot = (slot for own in slots for slot in own)
    shared = SharedState(streams, every_slot, tables.counter_count, run.pages, is_large)
    return [NativeLane(lane, shared, channels) for lane in tables.lanes]
