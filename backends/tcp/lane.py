"""Looks after the connections of a lane that runs in the copy kernel.

`TcpRunChannels.run_lane` makes one. The kernel calls back to connect, and a few times a second to
report progress and check the peer. Only TLS runs Python for each chunk.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence

from tensorway.backends.interface import Lease
from tensorway.backends.kernel.lane import WAITING, HostLane, SpanBatch
from tensorway.backends.tcp.channel import RECEIVING, SENDING, TICK_SECONDS, TcpChannelEnd
from tensorway.backends.tcp.tls import TlsSocket
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.plans.run import Run
from tensorway.telemetry import tracing
from tensorway.telemetry.counters import WaitCounter, wait_counter

_WAITING = wait_counter("link.slot")
_SPANS_PER_BATCH = 64


class TcpLane:
    """`tick`, `carry` and `renew_spans` implement `_native.LaneDriver`."""

    def __init__(
        self,
        lease: Lease,
        run: Run,
        device: DeviceId,
        ends: Sequence[TcpChannelEnd],
        lane: HostLane,
    ) -> None:
        self._lease, self._run, self._device = lease, run, device
        self._ends, self._lane = ends, lane
        self._end: TcpChannelEnd | None = None  # the one that the lane was last seen to use
        self._counter: WaitCounter | None = None
        self._counted_from = 0
        self._recording: object = None
        self._untraced: int | None = None  # how many chunks have had no room for a span yet

    def run(self) -> None:
        try:
            try:
                self._try(at_once=self._lane.table.is_repeatable)
            except OSError:
                if not self._was_never_opened():
                    raise
                self._ends[0].close(reusable=False)
                self._try(at_once=False)
        except OSError as error:
            self._ends[max(self._lane.channel, 0)].fail(error)
        finally:
            self._report(0)
            self._show(None, None)

    def tick(self, moved: int) -> float:
        self._report(moved)
        if (number := self._lane.channel) < 0:
            self._show(None, _WAITING if number == WAITING else None)
        else:
            end = self._use(number, at_once=False)
            end.confirm(wait=False)
            end.check_peer()
        if self._lane.table.writes:
            self._lease.check()
        return self._next_tick()

    def carry(self, view: memoryview, outgoing: bool) -> int:
        connection = self._ends[self._lane.channel].connection
        assert isinstance(connection, TlsSocket)
        return connection.carry(view, outgoing)

    def renew_spans(self) -> None:
        # A short lane asks for no more room than it needs, since a trace has a limited amount.
        untraced = self._lane.chunk_count() if self._untraced is None else self._untraced
        batch = SpanBatch(min(max(untraced, 1), _SPANS_PER_BATCH))
        self._untraced = untraced - batch.count
        self._lane.trace_into(batch)
        tracing.add_batch(batch.count, lambda: self._describe(batch))

    def _describe(self, batch: SpanBatch) -> Iterator[tracing.SpanFields]:
        for step, number, size, start_ns, end_ns in batch:
            row = self._lane.table.rows[step]
            name, args = (
                self._ends[row.channel].describe(row.flow, row.edge, number, size)
                if row.channel >= 0
                else ("copy", {"transfer": self._run.transfer, "bytes": size})
            )
            yield name, self._device.name, start_ns, end_ns or None, args

    def _try(self, at_once: bool) -> None:
        """With `at_once`, the chunks follow the open request, which saves a round trip."""
        if len(self._ends) == 1 and self._ends[0].dials:
            # A relay is then connected to its next hop by the time that its first chunk arrives.
            self._use(0, at_once)
        self._lane.run(self._run.attempt, self._next_tick(), self)
        if at_once:
            self._ends[0].confirm(wait=True)

    def _was_never_opened(self) -> bool:
        if not self._ends or self._ends[0].unconfirmed_since is None:
            return False
        with contextlib.suppress(OSError):
            self._ends[0].confirm(wait=False)
        return self._ends[0].unconfirmed_since is not None

    def _use(self, number: int, at_once: bool) -> TcpChannelEnd:
        end = self._ends[number]
        self._show(end, SENDING if end.channel.outgoing else RECEIVING)
        if end.connection is None:
            connection = end.connect(at_once)
            self._lane.connect(number, connection.fileno(), isinstance(connection, TlsSocket))
        return end

    def _next_tick(self) -> float:
        if (recording := tracing.current_recording()) is not self._recording:
            self._recording = recording
            self._lane.set_traced(recording is not None)
        soon = time.monotonic() + TICK_SECONDS
        return min(soon, self._lease.until) if self._lane.table.writes else soon

    def _report(self, moved: int) -> None:
        for number, end in enumerate(self._ends):
            if end.unconfirmed_since is None:  # Else its bytes may be going nowhere.
                end.completed = self._lane.completed(number)
                end.moved = end.completed + max(moved, 0) * (number == self._lane.channel)

    def _show(self, end: TcpChannelEnd | None, counter: WaitCounter | None) -> None:
        """Shows what the lane is waiting for, to the coordinator and to the wait counters."""
        if self._end is not None:
            self._end.is_busy = False
        if end is not None:
            end.is_busy = True
        if counter is not self._counter:
            if self._counter is not None:
                self._counter.end(self._counted_from)
            self._counted_from = counter.begin() if counter else 0
        self._end, self._counter = end, counter
