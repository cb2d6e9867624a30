"""Steps that send and receive through NCCL.

They move a batch at a time, and `ordering` decides when. A chunk that is contiguous in the rank's
memory moves in place, and any other is packed or unpacked in a slot.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tensorway.backends.gpu.device.spans import Spans
from tensorway.backends.gpu.nccl.communicator import Communicator
from tensorway.backends.gpu.nccl.control import GpuPair, MessageKind
from tensorway.backends.gpu.steps.base import GpuStep, QueuedWork, StepSpec
from tensorway.backends.gpu.steps.slots import GpuSlot
from tensorway.memory.cuda_driver import call
from tensorway.telemetry.counters import wait_counter

_MOST_CHUNKS_IN_A_BATCH = 64


class _NcclGroup(NamedTuple):
    """One NCCL launch. Only its last chunk may use `slot`, and the others move in place."""

    slot: GpuSlot
    start: int
    stop: int
    buffers: list[tuple[int, int]]
    packed_from: int  # where the chunk to pack or unpack starts; `stop` if there is none


class NcclStep(GpuStep):
    pair: GpuPair
    _waits = wait_counter("link.send")

    def __init__(self, spec: StepSpec) -> None:
        super().__init__(spec)
        self.key = (self.state.run.attempt, self.flow, self.edge)
        self.reserved = self.start  # batches have been offered or agreed up to here
        self.ready_until = self.start  # the receiver has said that it has room up to here
        self._wait: int | None = None

    def reserve(self, stop: int) -> None:
        self.reserved = stop
        if self._wait is None:
            self._wait = self._waits.begin()

    def end_wait(self) -> None:
        if self._wait is not None:
            self._waits.end(self._wait)
            self._wait = None

    def post(self, communicator: Communicator, stop: int) -> Iterator[None]:
        """Queues a batch's work on the GPU. It yields whenever NCCL has yet to launch a group."""
        spans, streams, kept = self._spans(), {}, []
        name, hop = ("receive", "hop_in") if self.writes else ("send", "hop_out")
        hop_key: dict[str, object] = {hop: (*self.key, self.issued)}
        for group in self._groups(stop):
            slot, stream = group.slot, group.slot.stream
            self._before(group, spans)
            spans.begin(stream)
            communicator.post(group.buffers, stream.address)
            while not communicator.is_idle():
                yield
            spans.end(stream, name, group.stop - group.start, **hop_key)
            self._after(group, spans)
            streams[stream.address], hop_key = stream, {}
            if slot.serves_tcp:
                kept.append(slot)
            elif slot.users and not (self.writes and self.stage.is_relay):
                slot.release()
        self._track(stop, streams.values(), spans, kept)

    def _groups(self, stop: int) -> Iterator[_NcclGroup]:
        first, buffers = self.issued, []
        for start in range(self.issued, stop, self.stage.chunk):
            end = min(start + self.stage.chunk, stop)
            slot = self._granted_slot(start)
            address = self.table.in_place(start, end) if self.table else 0
            if address and not slot and end < stop:
                buffers.append((address, end - start))
                continue
            slot = slot or self.ring.next_slot()
            buffers.append((address or slot.address, end - start))
            yield _NcclGroup(slot, first, end, buffers, end if address or not self.table else start)
            first, buffers = end, []

    def _granted_slot(self, start: int) -> GpuSlot | None:
        return self.slots.pop(start, None)

    def _before(self, group: _NcclGroup, spans: Spans) -> None:
        raise NotImplementedError

    def _after(self, group: _NcclGroup, spans: Spans) -> None:
        pass

    def _on_completed(self, work: QueuedWork) -> None:
        if self.completed == self.reserved:
            self.end_wait()


class NcclSend(NcclStep):
    _has_confirmed = False

    @property
    def is_over(self) -> bool:
        return self._has_confirmed

    @property
    def is_waiting_for_peer(self) -> bool:
        return self.completed < self.reserved or self.ready_until == self.reserved < self.stop

    def next_offer(self, size: int) -> int:
        """Returns where a batch of about `size` bytes would end, or `reserved` if none is ready."""
        chunk, limit = self.stage.chunk, min(self.ready_until, self.granted, self.stage.filled)
        if limit <= self.reserved or self.state.error:
            return self.reserved
        most = min(max(size // chunk, 1), _MOST_CHUNKS_IN_A_BATCH) * chunk
        stop = min(limit, self.reserved + most)
        return stop if stop == self.stop else stop - (stop - self.start) % chunk

    def advance(self) -> None:
        if self.completed == self.stop and not self._has_confirmed and self.stage.is_confirmed:
            self._has_confirmed = True
            self.pair.queue_message(MessageKind.CONFIRM, self.key)

    def _granted_slot(self, start: int) -> GpuSlot | None:
        return self.stage.slot_for(start) if self.stage.is_relay else super()._granted_slot(start)

    def _before(self, group: _NcclGroup, spans: Spans) -> None:
        stream = group.slot.stream
        if self.table:
            self._wait_for_writer(self.stage, stream, group.start, group.stop)
        if group.packed_from < group.stop:
            self._launch("pack", stream, spans, group.packed_from, group.stop, group.slot.address)

    def _on_completed(self, work: QueuedWork) -> None:
        super()._on_completed(work)
        self.pair.batches_in_flight -= 1
        self.pair.bytes_in_flight -= work.stop - work.start
        self.pair.sizer.observe(work.stop - work.start, work.issued_at)


class NcclReceive(NcclStep):
    writes = True
    is_confirmed = False
    _waits = wait_counter("link.receive")

    @property
    def is_over(self) -> bool:
        return self.completed == self.stop and self.is_confirmed

    @property
    def is_waiting_for_peer(self) -> bool:
        return self.completed < self.granted or (self.completed == self.stop and not self.is_over)

    def advance(self) -> None:
        if self.ready_until < self.granted and self.pair.connection:
            self.state.lease.check()
            self.ready_until = self.granted
            self.pair.queue_message(MessageKind.READY, self.key, self.ready_until)

    def can_accept(self, stop: int) -> bool:
        """Whether an offer is a bounded number of whole chunks that this end has room for."""
        chunks, rest = divmod(stop - self.start, self.stage.chunk)
        is_short = (
            chunks - (self.reserved - self.start) // self.stage.chunk <= _MOST_CHUNKS_IN_A_BATCH
        )
        return (
            self.reserved < stop <= self.ready_until
            and is_short
            and (stop == self.stop or not rest)
        )

    def _before(self, group: _NcclGroup, spans: Spans) -> None:
        self.state.lease.check()

    def _after(self, group: _NcclGroup, spans: Spans) -> None:
        slot = group.slot
        if group.packed_from < group.stop:
            self._launch("unpack", slot.stream, spans, group.packed_from, group.stop, slot.address)
        elif self.stage.is_relay:
            self.stage.hold(group.start, slot)
            if any(reader.uses_tcp for reader in self.stage.readers):
                size, stream = group.stop - group.start, slot.stream.handle
                call("cuMemcpyDtoHAsync", slot.pinned_address, slot.address, size, stream)

    def _on_completed(self, work: QueuedWork) -> None:
        super()._on_completed(work)
        self.stage.mirrored = work.stop
