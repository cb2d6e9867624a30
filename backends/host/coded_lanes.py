"""The lanes of a coded run, which hand each chunk to a codec. A plain run has `native_lanes`.

`HostRun` gives each lane a thread. A lane takes its chunks in the order of `chunk_order`, which is
what keeps lanes that wait for each other from deadlocking.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tensorway.backends.codecs.channels import CodedChannels, CodedStep
from tensorway.backends.host.prepared import LanePlan, LaneStep, PreparedPlan, StageId
from tensorway.backends.interface import Lease
from tensorway.backends.kernel.stream import CACHED_BYTES, HostStream
from tensorway.backends.transport import RunChannels
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.errors import CancelledError
from tensorway.core.plans.program import Chunk, Op, chunk_order
from tensorway.core.plans.run import Run
from tensorway.telemetry import tracing
from tensorway.telemetry.counters import wait_counter

_WAITING = wait_counter("link.slot")

Buffer = tuple[int, int]  # a slot's address and size


def coded_lanes(
    run: Run,
    prepared: PreparedPlan,
    streams: list[HostStream],
    slots: Sequence[list[Buffer]],
    channels: RunChannels,
    lease: Lease,
) -> list["CodedLane"]:
    """`slots` has those of each of the plan's lanes."""
    coded = CodedChannels(channels.end, run, lease.check, _coded_steps(prepared))
    context = LaneContext(run, prepared, streams, coded, lease)
    return [CodedLane(context, *lane) for lane in zip(prepared.lanes, slots, strict=True)]


def _coded_steps(prepared: PreparedPlan) -> dict[DeviceId, dict[int, CodedStep]]:
    steps: dict[DeviceId, dict[int, CodedStep]] = {}
    for lane in prepared.lanes:
        program = prepared.plan.programs[lane.program]
        for number, step in lane.steps.items():
            if step.op is Op.COPY:
                continue
            table = None if step.table_index is None else prepared.tables[step.table_index].table
            source = None if step.received else prepared.source_of(lane.program, number)
            described = CodedStep(program.channels[step.channel], step.received, table, source)
            steps.setdefault(program.device, {})[number] = described
    return steps


@dataclass(eq=False)
class ReceivedStage:
    """The progress of a stage that a RECEIVE fills."""

    chunk_count: int = 0  # how many chunks have been received
    readers: list["CodedLane"] = field(default_factory=list)  # the lane of each step that reads it
    # Only for a relay: the lane that receives, and so owns the slots. Then, by chunk number, the
    # slot that holds the chunk and how many sends still need it.
    receiver: "CodedLane | None" = None
    slots: dict[int, Buffer] = field(default_factory=dict)
    unsent: dict[int, int] = field(default_factory=dict)


@dataclass(eq=False)
class LaneContext:
    """What the lanes of a run share. `lock` guards the received stages and the free slots."""

    run: Run
    prepared: PreparedPlan
    streams: list[HostStream]
    channels: CodedChannels
    lease: Lease
    lock: threading.Lock = field(default_factory=threading.Lock)
    received_stages: dict[StageId, ReceivedStage] = field(default_factory=dict)

    @property
    def is_large(self) -> bool:
        return self.prepared.received_bytes > CACHED_BYTES


class CodedLane:
    def __init__(self, context: LaneContext, plan: LanePlan, slots: list[Buffer]) -> None:
        self._context, self._plan = context, plan
        self._program = context.prepared.plan.programs[plan.program]
        # The free slots are a stack, because the one that was freed last is still in the cache.
        self._free = slots[::-1]
        self._changed = threading.Condition(context.lock)
        self._aborted = False
        self.written = self.copied = 0
        self._ends = {
            step.channel: context.channels.end(
                self._program.device, self._program.channels[step.channel]
            )
            for step in plan.steps.values()
            if step.op is not Op.COPY
        }
        for step in plan.steps.values():
            if step.received is not None:
                received = context.received_stages.setdefault(step.received, ReceivedStage())
                if step.op is Op.RECEIVE:
                    received.receiver = self
                else:
                    received.readers.append(self)

    def work(self) -> None:
        for chunk in chunk_order(self._program, self._plan.steps):
            step = self._plan.steps[chunk.step]
            stream = None if step.table_index is None else self._context.streams[step.table_index]
            if step.op is Op.RECEIVE:
                self._receive(step, chunk, stream)
            elif stream is None:
                self._relay(step, chunk)
            elif step.op is Op.SEND:
                self._await_chunk(step, chunk)
                self._ends[step.channel].send(chunk, *self._free_slot(), stream)
            else:
                self._await_chunk(step, chunk)
                self._copy(chunk, stream)

    def abort(self) -> None:
        with self._changed:
            self._aborted = True
            self._changed.notify()

    def _receive(self, step: LaneStep, chunk: Chunk, stream: HostStream | None) -> None:
        slot, end, received = self._free_slot(), self._ends[step.channel], self._received(step)
        self.written += end.receive(chunk, *slot, stream)
        if not received.readers:
            return
        with self._changed:
            if stream is None:
                self._free.remove(slot)
                received.slots[chunk.number] = slot
                received.unsent[chunk.number] = len(received.readers)
            received.chunk_count += 1
            for reader in received.readers:
                reader._changed.notify()

    def _relay(self, step: LaneStep, chunk: Chunk) -> None:
        """Sends a chunk from the slot in which it arrived. The last send frees the slot."""
        self._await_chunk(step, chunk)
        received = self._received(step)
        self._ends[step.channel].send(chunk, *received.slots[chunk.number])
        with self._changed:
            received.unsent[chunk.number] -= 1
            if not received.unsent[chunk.number] and received.receiver:
                del received.unsent[chunk.number]
                received.receiver._free.append(received.slots.pop(chunk.number))
                received.receiver._changed.notify()

    def _copy(self, chunk: Chunk, stream: HostStream) -> None:
        self._check()
        self._context.lease.check()
        size, device = chunk.stop - chunk.start, self._program.device.name
        with tracing.span("copy", device, transfer=self._context.run.transfer, bytes=size):
            self.written += stream.copy(chunk.start, chunk.stop, self._context.is_large)
        self.copied += size

    def _received(self, step: LaneStep) -> ReceivedStage:
        assert step.received is not None
        return self._context.received_stages[step.received]

    def _await_chunk(self, step: LaneStep, chunk: Chunk) -> None:
        if step.received is not None:
            received = self._received(step)
            self._wait(lambda: received.chunk_count > chunk.number)

    def _free_slot(self) -> Buffer:
        """Waits for a free slot, and leaves it on the stack: only this lane takes from there."""
        self._wait(self._free.__len__)
        return self._free[-1]

    def _wait(self, is_ready: Callable[[], object]) -> None:
        if is_ready():
            return
        with _WAITING.waiting(), self._changed:
            while not is_ready():
                self._check()
                self._changed.wait()

    def _check(self) -> None:
        if self._aborted:
            raise CancelledError("the run was aborted")
