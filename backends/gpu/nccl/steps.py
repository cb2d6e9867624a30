"""Steps that send and receive through NCCL.

They move a batch at a time, and `ordering` decides when. A chunk that is contiguous in the rank's
memory moves in place, and any other is packed or unpacked in a slot. Each NCCL group costs a thread
and a launch, so a group takes as many of a batch's chunks as can go on one stream.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tensorway.backends.gpu.device.gpu import CudaStream
from tensorway.backends.gpu.device.spans import Spans
from tensorway.backends.gpu.nccl.control import GpuPair, MessageKind
from tensorway.backends.gpu.nccl.launcher import GroupLauncher
from tensorway.backends.gpu.steps.base import GpuStep, QueuedWork, StepSpec
from tensorway.backends.gpu.steps.slots import GpuSlot
from tensorway.memory.cuda_driver import call
from tensorway.telemetry.counters import wait_counter

_MOST_CHUNKS_IN_A_BATCH = 64


class _Operation(NamedTuple):
    """The send or receive of one chunk."""

    start: int
    stop: int
    address: int
    slot: GpuSlot | None
    is_packed: bool


class _NcclGroup(NamedTuple):
    """One NCCL launch. All of its slots are on `stream`."""

    stream: CudaStream
    operations: list[_Operation]

    @property
    def start(self) -> int:
        return self.operations[0].start

    @property
    def stop(self) -> int:
        return self.operations[-1].stop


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

    def post(self, launcher: GroupLauncher, stop: int) -> Iterator[None]:
        """Queues a batch's work on the GPU. It yields whenever NCCL has yet to launch a group."""
        communicator, spans, streams, kept = self.pair.communicator, self._spans(), {}, []
        assert communicator
        name, hop = ("receive", "hop_in") if self.writes else ("send", "hop_out")
        hop_key: dict[str, object] = {hop: (*self.key, self.issued)}
        for group in self._groups(stop):
            stream, operations = group
            self._before(group, spans)
            spans.begin(stream)
            buffers = [(each.address, each.stop - each.start) for each in operations]
            yield from launcher.launch(communicator, buffers, stream)
            spans.end(stream, name, group.stop - group.start, **hop_key)
            self._after(group, spans)
            streams[stream.address], hop_key = stream, {}
            for slot in (each.slot for each in operations if each.slot):
                if slot.serves_tcp:
                    kept.append(slot)
                elif slot.users and not (self.writes and self.stage.is_relay):
                    slot.release()
        self._track(stop, streams.values(), spans, kept)

    def _groups(self, stop: int) -> Iterator[_NcclGroup]:
        operations: list[_Operation] = []
        stream: CudaStream | None = None
        bank: Iterator[GpuSlot] = iter(())
        for start in range(self.issued, stop, self.stage.chunk):
            end = min(start + self.stage.chunk, stop)
            address = self.table.in_place(start, end) if self.table else 0
            is_packed = bool(self.table and not address)
            slot, is_new_bank = self._granted_slot(start), False
            if is_packed and not slot and not (slot := next(bank, None)):
                slot, is_new_bank = next(bank := iter(self.ring.next_bank())), True
            if slot:
                if stream and (is_new_bank or slot.stream is not stream):
                    yield _NcclGroup(stream, operations)
                    operations = []
                stream, address = slot.stream, address or slot.address
            operations.append(_Operation(start, end, address, slot, is_packed))
        yield _NcclGroup(stream or self.ring.in_place_stream, operations)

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
        if self.table:
            self._wait_for_writer(self.stage, group.stream, group.start, group.stop)
        for start, stop, address, _, is_packed in group.operations:
            if is_packed:
                self._launch("pack", group.stream, spans, start, stop, address)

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
        if self.ready_until < self.granted and self.pair.is_ready:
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
        stream = group.stream
        for start, stop, address, slot, is_packed in group.operations:
            if is_packed:
                self._launch("unpack", stream, spans, start, stop, address)
            elif slot and self.stage.is_relay:
                self.stage.hold(start, slot)
                if any(reader.uses_tcp for reader in self.stage.readers):
                    size = stop - start
                    call("cuMemcpyDtoHAsync", slot.pinned_address, address, size, stream.handle)

    def _on_completed(self, work: QueuedWork) -> None:
        super()._on_completed(work)
        self.stage.mirrored = work.stop
