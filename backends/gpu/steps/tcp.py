"""Steps that send and receive through the transport, by way of the slots' pinned mirrors.

Socket calls block, so each channel has a thread for them. All the rest, including every CUDA call,
happens on the engine's thread.
"""

import queue
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from tensorway.backends.gpu.steps.base import GpuStep, RunState, StepSpec
from tensorway.backends.gpu.steps.slots import GpuSlot
from tensorway.core.plans.program import Chunk
from tensorway.memory.cuda_driver import call


class TcpStep(GpuStep):
    uses_tcp = True

    def __init__(self, spec: StepSpec) -> None:
        super().__init__(spec)
        self.transferred = self.start  # the socket has moved the bytes up to this position

    def prepare(self, chunk: Chunk) -> GpuSlot | None:
        """Queues the GPU work that comes before the socket, and returns the chunk's slot.

        Returns None if the chunk has no slot yet, or its bytes are not yet available.
        """
        return self.slots.pop(chunk.start, None)

    def is_prepared(self, chunk: Chunk) -> bool:
        """Whether the socket may now move a chunk for which `prepare` has returned a slot."""
        return True

    def on_transferred(self, chunk: Chunk, slot: GpuSlot) -> None:
        """Continues with a chunk that the socket has sent or received."""
        self.transferred = chunk.stop


class TcpSend(TcpStep):
    @property
    def is_over(self) -> bool:
        return self.transferred == self.stop

    def prepare(self, chunk: Chunk) -> GpuSlot | None:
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
        self._wait_for_writer(self.stage, stream, start, stop)
        if not address:
            self._launch("pack", stream, spans, start, stop, address := slot.address)
        spans.begin(stream)
        call("cuMemcpyDtoHAsync", slot.pinned_address, address, stop - start, stream.handle)
        spans.end(stream, "download", stop - start)
        self._track(stop, (stream,), spans)
        return slot

    def is_prepared(self, chunk: Chunk) -> bool:
        # TCP has no CONFIRM message. Instead, the last chunk is held back until the stage is
        # confirmed.
        is_good = chunk.stop < self.stop or self.stage.is_confirmed
        return is_good and (self.table is None or chunk.stop <= self.completed)

    def on_transferred(self, chunk: Chunk, slot: GpuSlot) -> None:
        super().on_transferred(chunk, slot)
        slot.release()


class TcpReceive(TcpStep):
    writes = True

    def on_transferred(self, chunk: Chunk, slot: GpuSlot) -> None:
        super().on_transferred(chunk, slot)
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
            self.stage.filled = self.stage.mirrored = self.completed = stop
            return
        self.state.lease.check()
        spans, in_place = self._spans(), self.table.in_place(start, stop)
        address = in_place or slot.address
        spans.begin(stream)
        call("cuMemcpyHtoDAsync", address, slot.pinned_address, stop - start, stream.handle)
        spans.end(stream, "upload", stop - start)
        if not in_place:
            self._launch("unpack", stream, spans, start, stop, address)
        self._track(stop, (stream,), spans, (slot,))


class TcpChannelDriver:
    """Moves one channel's chunks in order. Its thread runs `serve`, and never calls CUDA."""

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
        self._preparing: deque[tuple[Chunk, GpuSlot]] = deque()
        self._jobs: queue.SimpleQueue[tuple[Chunk, GpuSlot] | None] = queue.SimpleQueue()
        self._transferred: deque[tuple[Chunk, GpuSlot]] = deque()
        self._is_stopped = False
        self.is_serving = True

    def collect(self) -> None:
        """Hands the chunks that the thread has moved back to their steps."""
        while self._transferred:
            chunk, slot = self._transferred.popleft()
            self._steps[chunk.step].on_transferred(chunk, slot)

    def advance(self) -> None:
        """Prepares as many chunks as it can, and gives the thread those that are ready."""
        while self._next and (slot := self._steps[self._next.step].prepare(self._next)):
            self._preparing.append((self._next, slot))
            self._next = next(self._chunks, None)
        waiting = self._preparing
        while waiting and self._steps[waiting[0][0].step].is_prepared(waiting[0][0]):
            self._jobs.put(waiting.popleft())
        if not (waiting or self._next):
            self.stop()

    def stop(self) -> None:
        """Ends the thread once it has moved the chunks that it already has."""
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
                self._call_soon(self._mark_dirty)
        except Exception as failure:
            error = failure
        self._call_soon(partial(self._end, error))

    def _mark_dirty(self) -> None:
        self._state.dirty = True

    def _end(self, error: Exception | None) -> None:
        self.is_serving = False
        self._mark_dirty()
        if error:
            self._state.fail(error)
