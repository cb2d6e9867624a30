"""A lane at work, and how lanes hand chunks to each other."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tensorway.backends.host.prepared import LanePlan, Prepared, StageId, Step
from tensorway.backends.interface import Lease
from tensorway.backends.kernel.stream import CACHED_BYTES, Stream
from tensorway.backends.tcp.transport import Links
from tensorway.core.errors import CancelledError
from tensorway.core.plans.program import Chunk, Op, chunk_order
from tensorway.core.plans.run import Run
from tensorway.telemetry import tracing
from tensorway.telemetry.counters import wait_counter

_FIRST_BURST, _LARGEST_BURST = 1 << 20, 16 << 20
# Progress is counted between bursts, so on a slow link they shrink to single chunks.
_BURST_SECONDS = 0.1
# No byte moves while a burst's chunks are counted, and no abort is noticed.
_BURST_CHUNKS = 256
_WAITING = wait_counter("link.slot")

Buffer = tuple[int, int]  # a slot's address and size


@dataclass(eq=False)
class Arrival:
    """A stage that a RECEIVE fills."""

    landed: int = 0  # chunks
    readers: list["Lane"] = field(default_factory=list)  # one for each step that it feeds
    # At a relay: the lane that lent the slots, and for each chunk its slot and the sends to come.
    lender: "Lane | None" = None
    slots: dict[int, Buffer] = field(default_factory=dict)
    unsent: dict[int, int] = field(default_factory=dict)


@dataclass(eq=False)
class Shared:
    """What the lanes of a run have in common. `lock` guards arrivals and free slots."""

    run: Run
    prepared: Prepared
    streams: list[Stream]
    links: Links
    lease: Lease
    lock: threading.Lock = field(default_factory=threading.Lock)
    arrivals: dict[StageId, Arrival] = field(default_factory=dict)

    @property
    def is_large(self) -> bool:
        return self.prepared.received_bytes * self.run.pages > CACHED_BYTES


class Lane:
    def __init__(self, shared: Shared, plan: LanePlan, slots: list[Buffer]) -> None:
        self._shared, self._plan = shared, plan
        self._program = shared.prepared.plan.programs[plan.program]
        # A stack, not a ring: the slot that was freed last is still in the cache.
        self._free = slots[::-1]
        self._changed = threading.Condition(shared.lock)
        self._aborted = False
        self.written = self.copied = 0
        self._links = {
            step.channel: shared.links.link(
                self._program.device, self._program.channels[step.channel]
            )
            for step in plan.steps.values()
            if step.op is not Op.COPY
        }
        for step in plan.steps.values():
            if step.arrival is not None:
                arrival = shared.arrivals.setdefault(step.arrival, Arrival())
                if step.op is Op.RECEIVE:
                    arrival.lender = self
                else:
                    arrival.readers.append(self)

    def work(self) -> None:
        for chunk, stop in self._bursts():
            step = self._plan.steps[chunk.step]
            stream = None if step.pairing is None else self._shared.streams[step.pairing]
            if step.op is Op.RECEIVE:
                self._receive(step, chunk, stop, stream)
            elif stream is None:
                self._pass_on(step, chunk)
            elif step.op is Op.SEND:
                self._await_chunk(step, chunk)
                self._links[step.channel].move(chunk, stop, self._free_slot(), stream, False)
            else:
                self._await_chunk(step, chunk)
                self._copy(chunk, stream)

    def abort(self) -> None:
        with self._changed:
            self._aborted = True
            self._changed.notify()

    def _bursts(self) -> Iterator[tuple[Chunk, int]]:
        """Each chunk and its stop; or the stop of those after it that can go in the same call.

        That takes a step which no other lane waits for, or makes wait.
        """
        first, stop, most = None, 0, _FIRST_BURST
        lone = {number for number, step in self._plan.steps.items() if self._is_lone(step)}
        for chunk in chunk_order(self._program, self._plan.steps, self._shared.run.pages):
            joins = first and chunk.step == first.step and chunk.stop - first.start <= most
            joins = first and joins and chunk.number - first.number < _BURST_CHUNKS
            if not (joins and chunk.step in lone):
                if first:
                    began = time.monotonic()
                    yield first, stop
                    is_quick = time.monotonic() - began < _BURST_SECONDS
                    most = min(2 * max(most, stop - first.start), _LARGEST_BURST) if is_quick else 0
                first = chunk
            stop = chunk.stop
        if first:
            yield first, stop

    def _is_lone(self, step: Step) -> bool:
        if step.op is Op.RECEIVE:
            return step.pairing is not None and not self._arrival(step).readers
        return step.arrival is None

    def _receive(self, step: Step, chunk: Chunk, stop: int, stream: Stream | None) -> None:
        slot, link, arrival = self._free_slot(), self._links[step.channel], self._arrival(step)
        if stream is None:
            link.receive(chunk, *slot)
        else:
            bypass_cache = self._shared.is_large and not arrival.readers
            self.written += link.move(chunk, stop, slot, stream, bypass_cache)
        if not arrival.readers:
            return
        with self._changed:
            if stream is None:
                self._free.remove(slot)
                arrival.slots[chunk.number] = slot
                arrival.unsent[chunk.number] = len(arrival.readers)
            arrival.landed += 1
            for reader in arrival.readers:
                reader._changed.notify()

    def _pass_on(self, step: Step, chunk: Chunk) -> None:
        self._await_chunk(step, chunk)
        arrival = self._arrival(step)
        self._links[step.channel].send(chunk, *arrival.slots[chunk.number])
        with self._changed:
            arrival.unsent[chunk.number] -= 1
            if not arrival.unsent[chunk.number] and arrival.lender:
                del arrival.unsent[chunk.number]
                arrival.lender._free.append(arrival.slots.pop(chunk.number))
                arrival.lender._changed.notify()

    def _copy(self, chunk: Chunk, stream: Stream) -> None:
        self._check()
        self._shared.lease.check()
        size, device = chunk.stop - chunk.start, self._program.device.name
        with tracing.span("copy", device, transfer=self._shared.run.transfer, bytes=size):
            self.written += stream.copy(chunk.start, chunk.stop, self._shared.is_large)
        self.copied += size

    def _arrival(self, step: Step) -> Arrival:
        assert step.arrival is not None
        return self._shared.arrivals[step.arrival]

    def _await_chunk(self, step: Step, chunk: Chunk) -> None:
        if step.arrival is not None:
            arrival = self._arrival(step)
            self._wait(lambda: arrival.landed > chunk.number)

    def _free_slot(self) -> Buffer:
        """It stays on the stack, from which only this lane takes."""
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
