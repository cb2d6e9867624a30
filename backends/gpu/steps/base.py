"""What a run's steps have in common, and the COPY step. Positions are bytes of a flow's stream."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from threading import Thread
from typing import Any, NamedTuple

from tensorway.backends.gpu.device.gpu import Gpu, Stream
from tensorway.backends.gpu.device.kernels import DeviceStream
from tensorway.backends.gpu.device.spans import NO_SPANS, Spans, TimedSpans
from tensorway.backends.gpu.device.tables import DeviceTable
from tensorway.backends.gpu.steps.pace import Pace
from tensorway.backends.gpu.steps.slots import Ring, Slot
from tensorway.backends.interface import Lease
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.plans.program import Channel, Chunk
from tensorway.core.plans.run import Run
from tensorway.memory.cuda_driver import call, has_happened
from tensorway.telemetry import tracing

# One slice runs while the next waits behind it.
SLICES_AT_ONCE = 2


@dataclass(eq=False)
class RunState:
    """What the steps of one run share."""

    gpu: Gpu
    device: DeviceId
    run: Run
    lease: Lease
    error: Exception | None = None
    is_stirred: bool = True  # something has happened that may let a step go on
    moved: int = 0
    flying: set["Step"] = field(default_factory=set)  # steps with work on the GPU
    turns: int = 0  # offered or agreed with a peer, and not yet on the GPU
    aborts: list[Thread] = field(default_factory=list)  # threads until whose end NCCL may launch

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.is_stirred = True


@dataclass(eq=False)
class Stage:
    start: int
    stop: int
    chunk: int
    is_relay: bool
    filled: int  # so far, the work that writes it has been queued
    mirrored: int = 0  # so far, a relay's chunks are in pinned memory
    writer: "Step | None" = None
    readers: list["Step"] = field(default_factory=list)
    _held: dict[int, list[Slot]] = field(default_factory=dict)

    def hold(self, start: int, slot: Slot) -> None:
        """Keep a relay's chunk until each reader has asked for it."""
        self._held[start] = [slot] * len(self.readers)

    def slot_for(self, start: int) -> Slot:
        copies = self._held[start]
        if len(copies) == 1:
            del self._held[start]
        return copies.pop()

    @property
    def is_vouched_for(self) -> bool:
        return self.writer is None or self.writer.is_vouched_for


class Flight(NamedTuple):
    """Work that has been queued on the GPU, with an event after it on each of its streams."""

    start: int
    stop: int
    events: list[Any]
    issued_at: float
    spans: Spans
    slots: Iterable[Slot]  # to release when it is over


class StepPlace(NamedTuple):
    """A step of a program, in one run."""

    state: RunState
    flow: int
    edge: int
    stage: Stage
    ring: Ring
    channel: Channel | None
    table: DeviceTable | None  # None in a relay
    on_device: DeviceStream


class Step:
    writes = False
    uses_tcp = False
    # An aborted NCCL operation ends like any other, with rubbish in its buffer. So bytes that have
    # come through NCCL count only once every sender above has said that nothing went wrong.
    is_vouched_for = True

    def __init__(self, place: StepPlace) -> None:
        self.state, self.flow, self.edge, self.stage, self.ring = place[:5]
        self.channel, self.table, self._on_device = place[5:]
        self.start, self.stop = self.stage.start, self.stage.stop
        self.issued = self.landed = self.start
        self.granted = self.stop  # unless the ring lends to it
        self.slots: dict[int, Slot] = {}  # lent to it, by position
        self.flights: deque[Flight] = deque()

    @property
    def is_over(self) -> bool:
        return self.landed == self.stop

    @property
    def is_waiting_for_peer(self) -> bool:
        return False

    @property
    def written(self) -> int:
        if not (self.writes and self.table):
            return 0
        return self.table.written(self.start, self.landed, self._on_device.pages)

    def advance(self) -> None:
        """Do whatever can be done now."""

    def grant(self, chunk: Chunk, slot: Slot) -> None:
        self.granted = chunk.stop
        self.slots[chunk.start] = slot
        slot.users = len(self.stage.readers) if self.stage.is_relay else 1

    def poll(self) -> None:
        while self.flights and all(map(has_happened, self.flights[0].events)):
            flight = self.flights.popleft()
            self.state.gpu.return_events(flight.events)
            flight.spans.report()
            for slot in flight.slots:
                slot.release()
            self.landed = flight.stop
            self.state.moved += flight.stop - flight.start
            self.state.is_stirred = True
            self._land(flight)
        if not self.flights:
            self.state.flying.discard(self)

    def _land(self, flight: Flight) -> None:
        pass

    def _fly(
        self, stop: int, streams: Iterable[Stream], spans: Spans, slots: Iterable[Slot] = ()
    ) -> None:
        """The work up to `stop` has been queued on `streams`."""
        events = [self.state.gpu.record(stream) for stream in streams]
        self.flights.append(Flight(self.issued, stop, events, time.monotonic(), spans, slots))
        self.issued = stop
        self.state.flying.add(self)
        self.state.is_stirred = True
        if self.writes:
            self.stage.filled = stop

    def _spans(self) -> Spans:
        if not tracing.is_tracing():
            return NO_SPANS
        peer = {"peer": str(self.channel.peer)} if self.channel else {}
        state = self.state
        return TimedSpans(state.gpu, state.device.name, transfer=state.run.transfer, **peer)

    def _follow(self, stage: Stage, stream: Stream, start: int, stop: int) -> None:
        """Make `stream` wait for the work that writes this range of a rank's memory."""
        for flight in stage.writer.flights if stage.writer else ():
            if flight.start < stop and start < flight.stop:
                for event in flight.events:
                    call("cuStreamWaitEvent", stream.handle, event, 0)

    def _launch(
        self, name: str, stream: Stream, spans: Spans, start: int, stop: int, packed: int = 0
    ) -> None:
        """`name` is "pack", "unpack" or "copy"."""
        sides = (packed, 0) if self.writes else (0, packed)
        spans.begin(stream)
        self.state.gpu.copy.launch(stream.handle, self._on_device, start, stop, *sides)
        spans.end(stream, name, stop - start)


class CopyStep(Step):
    """Within one GPU: the kernel alone."""

    writes = True

    def __init__(self, place: StepPlace, source: Stage, stream: Stream, pace: Pace) -> None:
        super().__init__(place)
        self._source, self._stream, self._pace = source, stream, pace

    @property
    def is_vouched_for(self) -> bool:  # type: ignore[override]
        return self._source.is_vouched_for

    def advance(self) -> None:
        while self.issued < self._source.filled and len(self.flights) < SLICES_AT_ONCE:
            start, spans = self.issued, self._spans()
            stop = min(self._source.filled, start + self._pace.size)
            self.state.lease.check()
            self._follow(self._source, self._stream, start, stop)
            self._launch("copy", self._stream, spans, start, stop)
            self._fly(stop, (self._stream,), spans)

    def _land(self, flight: Flight) -> None:
        self._pace.observe(flight.stop - flight.start, flight.issued_at)
