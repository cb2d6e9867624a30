"""The state that a run's steps share, their base class, and the COPY step.

`GpuRun` advances the steps on the engine's thread, so none may block. A position is a byte offset
in a flow's stream, and each position only moves forward.
"""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from threading import Event
from typing import Any, NamedTuple

from tensorway.backends.gpu.device.gpu import CudaDevice, CudaStream
from tensorway.backends.gpu.device.kernels import DeviceStream
from tensorway.backends.gpu.device.spans import NO_SPANS, Spans, TimedSpans
from tensorway.backends.gpu.device.tables import DeviceTable
from tensorway.backends.gpu.steps.slice_size import SliceSizer
from tensorway.backends.gpu.steps.slots import GpuSlot, SlotRing
from tensorway.backends.interface import Lease
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.plans.program import Channel, Chunk
from tensorway.core.plans.run import Run
from tensorway.memory.cuda_driver import call, event_completed
from tensorway.telemetry import tracing

# One slice runs while the next waits behind it.
SLICES_AT_ONCE = 2


@dataclass(eq=False)
class RunState:
    """What the steps of one run share."""

    gpu: CudaDevice
    device: DeviceId
    run: Run
    lease: Lease
    error: Exception | None = None
    dirty: bool = True  # something has happened that may let a step advance
    moved: int = 0
    steps_in_flight: set["GpuStep"] = field(default_factory=set)  # those with work on the GPU
    pending_batches: int = 0  # NCCL batches that are offered or agreed, but not yet posted
    # One for each communicator being aborted. Until it is set, NCCL may launch this run's work.
    aborts: list[Event] = field(default_factory=list)

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.dirty = True


@dataclass(eq=False)
class StageState:
    """How far a stage of the program has come in one run."""

    start: int
    stop: int
    chunk: int
    is_relay: bool
    filled: int  # the work that writes the stage has been queued up to this position
    mirrored: int = 0  # a relay's chunks are in pinned memory up to this position
    writer: "GpuStep | None" = None
    readers: list["GpuStep"] = field(default_factory=list)
    _held: dict[int, list[GpuSlot]] = field(default_factory=dict)

    def hold(self, start: int, slot: GpuSlot) -> None:
        """Remembers the slot of a relay's chunk, until each reader has called `slot_for`."""
        self._held[start] = [slot] * len(self.readers)

    def slot_for(self, start: int) -> GpuSlot:
        copies = self._held[start]
        if len(copies) == 1:
            del self._held[start]
        return copies.pop()

    @property
    def is_confirmed(self) -> bool:
        return self.writer is None or self.writer.is_confirmed


class QueuedWork(NamedTuple):
    """A step's work for one range, with an event recorded after it on each of its streams."""

    start: int
    stop: int
    events: list[Any]
    issued_at: float
    spans: Spans
    slots: Iterable[GpuSlot]  # these are released when the work completes


class StepSpec(NamedTuple):
    """All that a step is built from."""

    state: RunState
    flow: int
    edge: int
    stage: StageState
    ring: SlotRing
    channel: Channel | None
    table: DeviceTable | None  # None in a relay
    on_device: DeviceStream


class GpuStep:
    """One step of a program, in one run.

    Its work has been queued on the GPU up to the position `issued`, and has finished up to
    `completed`. It may use slots up to `granted`.
    """

    writes = False
    uses_tcp = False
    # An aborted NCCL operation seems to end normally, but leaves garbage in its buffer. So bytes
    # that came through NCCL count only when every sender upstream has confirmed that it succeeded.
    is_confirmed = True

    def __init__(self, spec: StepSpec) -> None:
        self.state, self.flow, self.edge = spec.state, spec.flow, spec.edge
        self.stage, self.ring, self.channel = spec.stage, spec.ring, spec.channel
        self.table, self._on_device = spec.table, spec.on_device
        self.start, self.stop = self.stage.start, self.stage.stop
        self.issued = self.completed = self.start
        self.granted = self.stop  # `StepAssembly` lowers this if the ring grants its slots
        self.slots: dict[int, GpuSlot] = {}  # the granted slots, by their chunk's start
        self.in_flight: deque[QueuedWork] = deque()

    @property
    def is_over(self) -> bool:
        return self.completed == self.stop

    @property
    def is_waiting_for_peer(self) -> bool:
        return False

    @property
    def written(self) -> int:
        if not (self.writes and self.table):
            return 0
        return self.table.written(self.start, self.completed, self._on_device.pages)

    def advance(self) -> None:
        """Does whatever can be done without waiting."""

    def grant(self, chunk: Chunk, slot: GpuSlot) -> None:
        self.granted = chunk.stop
        self.slots[chunk.start] = slot
        slot.users = len(self.stage.readers) if self.stage.is_relay else 1

    def poll(self) -> None:
        """Takes note of the queued work that the GPU has completed."""
        while self.in_flight and all(map(event_completed, self.in_flight[0].events)):
            work = self.in_flight.popleft()
            self.state.gpu.return_events(work.events)
            work.spans.report()
            for slot in work.slots:
                slot.release()
            self.completed = work.stop
            self.state.moved += work.stop - work.start
            self.state.dirty = True
            self._on_completed(work)
        if not self.in_flight:
            self.state.steps_in_flight.discard(self)

    def _on_completed(self, work: QueuedWork) -> None:
        pass

    def _track(
        self, stop: int, streams: Iterable[CudaStream], spans: Spans, slots: Iterable[GpuSlot] = ()
    ) -> None:
        """Notes that the work up to `stop` has been queued on `streams`, for `poll` to follow."""
        events = [self.state.gpu.record(stream) for stream in streams]
        self.in_flight.append(QueuedWork(self.issued, stop, events, time.monotonic(), spans, slots))
        self.issued = stop
        self.state.steps_in_flight.add(self)
        self.state.dirty = True
        if self.writes:
            self.stage.filled = stop

    def _spans(self) -> Spans:
        if not tracing.is_tracing():
            return NO_SPANS
        peer = {"peer": str(self.channel.peer)} if self.channel else {}
        state = self.state
        return TimedSpans(state.gpu, state.device.name, transfer=state.run.transfer, **peer)

    def _wait_for_writer(
        self, stage: StageState, stream: CudaStream, start: int, stop: int
    ) -> None:
        """Makes `stream` wait for the queued work that writes this range of the stage."""
        for work in stage.writer.in_flight if stage.writer else ():
            if work.start < stop and start < work.stop:
                for event in work.events:
                    call("cuStreamWaitEvent", stream.handle, event, 0)

    def _launch(
        self, name: str, stream: CudaStream, spans: Spans, start: int, stop: int, packed: int = 0
    ) -> None:
        """Launches the copy kernel. `name` is the span's: "pack", "unpack" or "copy"."""
        sides = (packed, 0) if self.writes else (0, packed)
        spans.begin(stream)
        self.state.gpu.copy.launch(stream.handle, self._on_device, start, stop, *sides)
        spans.end(stream, name, stop - start)


class CopyStep(GpuStep):
    """A copy within one GPU, which needs only the copy kernel."""

    writes = True

    def __init__(
        self, spec: StepSpec, source: StageState, stream: CudaStream, sizer: SliceSizer
    ) -> None:
        super().__init__(spec)
        self._source, self._stream, self._sizer = source, stream, sizer

    @property
    def is_confirmed(self) -> bool:  # type: ignore[override]
        return self._source.is_confirmed

    def advance(self) -> None:
        while self.issued < self._source.filled and len(self.in_flight) < SLICES_AT_ONCE:
            start, spans = self.issued, self._spans()
            stop = min(self._source.filled, start + self._sizer.size)
            self.state.lease.check()
            self._wait_for_writer(self._source, self._stream, start, stop)
            self._launch("copy", self._stream, spans, start, stop)
            self._track(stop, (self._stream,), spans)

    def _on_completed(self, work: QueuedWork) -> None:
        self._sizer.observe(work.stop - work.start, work.issued_at)
