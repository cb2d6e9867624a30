"""Steps that send and receive through NCCL, a turn at a time."""

from collections.abc import Iterator
from typing import NamedTuple

from tensorway.backends.gpu.device.spans import Spans
from tensorway.backends.gpu.nccl.communicator import Communicator
from tensorway.backends.gpu.nccl.pair import Kind, Link
from tensorway.backends.gpu.steps.base import Flight, Step, StepPlace
from tensorway.backends.gpu.steps.slots import Slot
from tensorway.memory.cuda_driver import call
from tensorway.telemetry.counters import wait_counter

_MOST_CHUNKS_IN_A_TURN = 64


class _Group(NamedTuple):
    """One NCCL launch: chunks that move in place, and last at most one that needs `slot`."""

    slot: Slot
    start: int
    stop: int
    buffers: list[tuple[int, int]]
    staged: int  # where that chunk starts; `stop` if there is none


class NcclStep(Step):
    link: Link
    _waits = wait_counter("link.send")

    def __init__(self, place: StepPlace) -> None:
        super().__init__(place)
        self.key = (self.state.run.attempt, self.flow, self.edge)
        self.promised = self.start  # so far, it has been offered or agreed
        self.room = self.start  # so far, the receiver has said that it is ready
        self._wait: int | None = None

    def promise(self, stop: int) -> None:
        self.promised = stop
        if self._wait is None:
            self._wait = self._waits.begin()

    def end_wait(self) -> None:
        if self._wait is not None:
            self._waits.end(self._wait)
            self._wait = None

    def post(self, communicator: Communicator, stop: int) -> Iterator[None]:
        """Queue a turn's work. It yields for as long as NCCL has not launched a group."""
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
        self._fly(stop, streams.values(), spans, kept)

    def _groups(self, stop: int) -> Iterator[_Group]:
        first, buffers = self.issued, []
        for start in range(self.issued, stop, self.stage.chunk):
            end = min(start + self.stage.chunk, stop)
            slot = self._lent(start)
            address = self.table.in_place(start, end) if self.table else 0
            if address and not slot and end < stop:
                buffers.append((address, end - start))
                continue
            slot = slot or self.ring.next_slot()
            buffers.append((address or slot.address, end - start))
            yield _Group(slot, first, end, buffers, end if address or not self.table else start)
            first, buffers = end, []

    def _lent(self, start: int) -> Slot | None:
        return self.slots.pop(start, None)

    def _before(self, group: _Group, spans: Spans) -> None:
        raise NotImplementedError

    def _after(self, group: _Group, spans: Spans) -> None:
        pass

    def _land(self, flight: Flight) -> None:
        if self.landed == self.promised:
            self.end_wait()


class NcclSend(NcclStep):
    _has_vouched = False

    @property
    def is_over(self) -> bool:
        return self._has_vouched

    @property
    def is_waiting_for_peer(self) -> bool:
        return self.landed < self.promised or self.room == self.promised < self.stop

    def next_offer(self, size: int) -> int:
        """Where a turn of about `size` bytes would end: `promised` if no chunk is ready."""
        chunk, limit = self.stage.chunk, min(self.room, self.granted, self.stage.filled)
        if limit <= self.promised or self.state.error:
            return self.promised
        most = min(max(size // chunk, 1), _MOST_CHUNKS_IN_A_TURN) * chunk
        stop = min(limit, self.promised + most)
        return stop if stop == self.stop else stop - (stop - self.start) % chunk

    def advance(self) -> None:
        if self.landed == self.stop and not self._has_vouched and self.stage.is_vouched_for:
            self._has_vouched = True
            self.link.tell(Kind.VOUCH, self.key)

    def _lent(self, start: int) -> Slot | None:
        return self.stage.slot_for(start) if self.stage.is_relay else super()._lent(start)

    def _before(self, group: _Group, spans: Spans) -> None:
        stream = group.slot.stream
        if self.table:
            self._follow(self.stage, stream, group.start, group.stop)
        if group.staged < group.stop:
            self._launch("pack", stream, spans, group.staged, group.stop, group.slot.address)

    def _land(self, flight: Flight) -> None:
        super()._land(flight)
        self.link.turns_under_way -= 1
        self.link.bytes_under_way -= flight.stop - flight.start
        self.link.pace.observe(flight.stop - flight.start, flight.issued_at)


class NcclReceive(NcclStep):
    writes = True
    is_vouched_for = False
    _waits = wait_counter("link.receive")

    @property
    def is_over(self) -> bool:
        return self.landed == self.stop and self.is_vouched_for

    @property
    def is_waiting_for_peer(self) -> bool:
        return self.landed < self.granted or (self.landed == self.stop and not self.is_over)

    def advance(self) -> None:
        if self.room < self.granted and self.link.connection:
            self.state.lease.check()
            self.room = self.granted
            self.link.tell(Kind.READY, self.key, self.room)

    def can_accept(self, stop: int) -> bool:
        chunks, rest = divmod(stop - self.start, self.stage.chunk)
        is_short = (
            chunks - (self.promised - self.start) // self.stage.chunk <= _MOST_CHUNKS_IN_A_TURN
        )
        return self.promised < stop <= self.room and is_short and (stop == self.stop or not rest)

    def _before(self, group: _Group, spans: Spans) -> None:
        self.state.lease.check()

    def _after(self, group: _Group, spans: Spans) -> None:
        slot = group.slot
        if group.staged < group.stop:
            self._launch("unpack", slot.stream, spans, group.staged, group.stop, slot.address)
        elif self.stage.is_relay:
            self.stage.hold(group.start, slot)
            if any(reader.uses_tcp for reader in self.stage.readers):
                size, stream = group.stop - group.start, slot.stream.handle
                call("cuMemcpyDtoHAsync", slot.pinned_address, slot.address, size, stream)

    def _land(self, flight: Flight) -> None:
        super()._land(flight)
        self.stage.mirrored = flight.stop
