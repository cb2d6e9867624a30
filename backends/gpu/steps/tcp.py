"""Steps that go through TCP, by way of the registers' pinned mirrors."""

import queue
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from tensorway.backends.gpu.steps.base import RunState, Step, StepPlace
from tensorway.backends.gpu.steps.slots import Slot
from tensorway.core.plans.program import Chunk
from tensorway.memory.cuda_driver import call


class TcpStep(Step):
    uses_tcp = True

    def __init__(self, place: StepPlace) -> None:
        super().__init__(place)
        self.transferred = self.start  # so far, the socket has taken or given it

    def prepare(self, chunk: Chunk) -> Slot | None:
        """The chunk's slot, once it has one and its work before the socket has been queued."""
        return self.slots.pop(chunk.start, None)

    def is_prepared(self, chunk: Chunk) -> bool:
        return True

    def conclude(self, chunk: Chunk, slot: Slot) -> None:
        """The socket is done with the chunk."""
        self.transferred = chunk.stop


class TcpSend(TcpStep):
    @property
    def is_over(self) -> bool:
        return self.transferred == self.stop

    def prepare(self, chunk: Chunk) -> Slot | None:
        start, stop = chunk.start, chunk.stop
        if self.table is None:
            return self.stage.slot_for(start) if stop <= self.stage.mirrored else None
        if stop > min(self.granted, self.stage.filled):
            return None
        slot, spans, address = (
            self.slots.pop(start),
            self._spans(),
            self.table.in_place(start, stop),
        )
        stream = slot.stream
        self._follow(self.stage, stream, start, stop)
        if not address:
            self._launch("pack", stream, spans, start, stop, address := slot.address)
        spans.begin(stream)
        call("cuMemcpyDtoHAsync", slot.pinned_address, address, stop - start, stream.handle)
        spans.end(stream, "download", stop - start)
        self._fly(stop, (stream,), spans)
        return slot

    def is_prepared(self, chunk: Chunk) -> bool:
        # TCP has no word for vouching, so the last chunk stands for it.
        is_good = chunk.stop < self.stop or self.stage.is_vouched_for
        return is_good and (self.table is None or chunk.stop <= self.landed)

    def conclude(self, chunk: Chunk, slot: Slot) -> None:
        super().conclude(chunk, slot)
        slot.release()


class TcpReceive(TcpStep):
    writes = True

    def conclude(self, chunk: Chunk, slot: Slot) -> None:
        super().conclude(chunk, slot)
        start, stop, stream = chunk.start, chunk.stop, slot.stream
        if self.table is None:
            self.stage.hold(start, slot)
            if not all(reader.uses_tcp for reader in self.stage.readers):
                call(
                    "cuMemcpyHtoDAsync",
                    slot.address,
                    slot.pinned_address,
                    stop - start,
                    stream.handle,
                )
            self.stage.filled = self.stage.mirrored = self.landed = stop
            return
        self.state.lease.check()
        spans, in_place = self._spans(), self.table.in_place(start, stop)
        address = in_place or slot.address
        spans.begin(stream)
        call("cuMemcpyHtoDAsync", address, slot.pinned_address, stop - start, stream.handle)
        spans.end(stream, "upload", stop - start)
        if not in_place:
            self._launch("unpack", stream, spans, start, stop, address)
        self._fly(stop, (stream,), spans, (slot,))


class TcpChannel:
    """One connection's chunks, in order. Its thread, `serve`, touches only the socket."""

    def __init__(
        self,
        state: RunState,
        steps: Mapping[int, TcpStep],
        chunks: Iterator[Chunk],
        transfer: Callable[[Chunk, int, int], object],
        call_soon: Callable[[Callable[[], None]], None],
    ) -> None:
        self._state, self._steps, self._transfer, self._call_soon = (
            state,
            steps,
            transfer,
            call_soon,
        )
        self._chunks, self._next = chunks, next(chunks, None)
        self._preparing: deque[tuple[Chunk, Slot]] = deque()
        self._jobs: queue.SimpleQueue[tuple[Chunk, Slot] | None] = queue.SimpleQueue()
        self._transferred: deque[tuple[Chunk, Slot]] = deque()
        self._is_stopped = False
        self.is_serving = True

    def collect(self) -> None:
        while self._transferred:
            chunk, slot = self._transferred.popleft()
            self._steps[chunk.step].conclude(chunk, slot)

    def advance(self) -> None:
        while self._next and (slot := self._steps[self._next.step].prepare(self._next)):
            self._preparing.append((self._next, slot))
            self._next = next(self._chunks, None)
        waiting = self._preparing
        while waiting and self._steps[waiting[0][0].step].is_prepared(waiting[0][0]):
            self._jobs.put(waiting.popleft())
        if not (waiting or self._next):
            self.stop()

    def stop(self) -> None:
        """After the chunks that the thread already has."""
        if not self._is_stopped:
            self._is_stopped = True
            self._jobs.put(None)

    def serve(self) -> None:
        error = None
        try:
            while job := self._jobs.get():
                chunk, slot = job
                self._transfer(chunk, slot.pinned_address, chunk.stop - chunk.start)
                self._transferred.append(job)
                self._call_soon(self._stir)
        except Exception as failure:
            error = failure
        self._call_soon(partial(self._end, error))

    def _stir(self) -> None:
        self._state.is_stirred = True

    def _end(self, error: Exception | None) -> None:
        self.is_serving = False
        self._stir()
        if error:
            self._state.fail(error)
