"""A run's lanes, in the form that the C kernel takes. The layouts must match lane.h.

The host backend makes them, and a transport runs them. The kernel reads and writes these arrays by
address, so a `HostLane` must stay alive while it runs.
"""

import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from tensorway.backends.kernel import _native
from tensorway.backends.kernel.stream import HostStream
from tensorway.core.errors import CancelledError
from tensorway.core.plans.program import Op

NONE = -1
WAITING = -1  # A lane's `channel` while it waits for a chunk or a slot.

_WRITTEN, _COPIED, _CHANNEL, _IS_TRACED, _NEXT_SPAN, _SPANS_LEFT, _CHANNELS = range(7)
_FD, _IS_TUNNEL, _COMPLETED, _CHANNEL_WORDS = range(4)


class StepRow(NamedTuple):
    flow: int
    edge: int
    op: int
    channel: int  # among its lane's; NONE for a copy
    stream: int  # NONE at a relay
    start: int
    stop: int
    chunk: int
    # The counter of the chunks that have reached its stage, or NONE if it reads a source.
    received: int
    readers: int  # for a receive, how many steps read its stage
    # For a relay's send: the first slot of the lane that receives, and its counter of freed slots.
    first_slot: int
    freed: int


class LaneTable:
    """A lane's steps, which are the same in every run. `slots` are indices among the run's."""

    def __init__(self, rows: Iterable[StepRow], slots: range, freed: int) -> None:
        self.rows, self.slots, self.freed = sorted(rows), slots, freed
        self.packed = array("q", chain.from_iterable(self.rows))
        self.channel_count = 1 + max(row.channel for row in self.rows)
        self.writes = any(row.op != Op.SEND for row in self.rows)
        # Such a lane changes nothing but its connection, so it can be run again on another.
        self.is_repeatable = self.channel_count == 1 and all(
            row.op == Op.SEND and row.received == NONE for row in self.rows
        )


class SharedState:
    """What a run's lanes share: its streams, its slots, and the counters on which they wait."""

    def __init__(
        self,
        streams: Sequence[HostStream],
        slots: Iterable[tuple[int, int]],
        counter_count: int,
        pages: int,
        is_large: bool,
    ) -> None:
        self._streams = streams
        self.descriptors = b"".join(stream.descriptor for stream in streams)
        self.slots = array("q", chain.from_iterable((*slot, 0, 0) for slot in slots))
        self.counters = array("I", bytes(4 * counter_count))
        self.pages, self.is_large = pages, is_large
        self._is_aborted = False

    def abort(self) -> None:
        if not self._is_aborted:
            self._is_aborted = True
            _native.abort_lanes(*self.counters.buffer_info())


class ChunkSpan(NamedTuple):
    step: int
    number: int
    size: int
    start_ns: int
    end_ns: int  # 0 while the chunk is moving


class SpanBatch:
    """Room in which the kernel times a traced lane's chunks. Any thread may read it."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.words = array("q", bytes(8 * len(ChunkSpan._fields) * count))

    def __iter__(self) -> Iterator[ChunkSpan]:
        spans = map(ChunkSpan._make, struct.iter_unpack("5q", self.words.tobytes()))
        return (span for span in spans if span.start_ns)


class HostLane:
    """Any thread may read its progress."""

    def __init__(self, table: LaneTable, shared: SharedState) -> None:
        self.table, self._shared = table, shared
        self._state = array("q", [0, 0, WAITING, 0, 0, 0] + [NONE, 0, 0] * table.channel_count)
        self._spans: SpanBatch | None = None  # kept alive while the kernel may write to it

    @property
    def written(self) -> int:
        return self._state[_WRITTEN]

    @property
    def copied(self) -> int:
        return self._state[_COPIED]

    @property
    def channel(self) -> int:
        """The channel that it is using. It is negative while the lane waits or copies."""
        return self._state[_CHANNEL]

    def completed(self, channel: int) -> int:
        """Returns the bytes of the whole chunks that a channel has moved."""
        return self._state[_CHANNELS + channel * _CHANNEL_WORDS + _COMPLETED]

    def connect(self, channel: int, fd: int, is_tunnel: bool) -> None:
        """Gives a channel its connection, on which it has moved nothing yet."""
        at = _CHANNELS + channel * _CHANNEL_WORDS
        self._state[at + _FD], self._state[at + _IS_TUNNEL] = fd, is_tunnel
        self._state[at + _COMPLETED] = 0

    def set_traced(self, is_traced: bool) -> None:
        """Also stops using the current batch of spans, which belongs to an earlier recording."""
        self._state[_IS_TRACED], self._state[_SPANS_LEFT] = is_traced, 0

    def trace_into(self, spans: SpanBatch) -> None:
        """Only for `LaneDriver.renew_spans`, during which the kernel uses no earlier batch."""
        self._spans = spans
        self._state[_NEXT_SPAN] = spans.words.buffer_info()[0]
        self._state[_SPANS_LEFT] = spans.count

    def chunk_count(self) -> int:
        sizes = ((row.stop - row.start) * self._shared.pages for row in self.table.rows)
        return sum(-(-size // row.chunk) for size, row in zip(sizes, self.table.rows, strict=True))

    def run(self, attempt: int, deadline: float, driver: "_native.LaneDriver") -> None:
        """Moves every chunk. It raises OSError if the connection of `channel` fails."""
        table, shared = self.table, self._shared
        is_done = _native.run_lane(
            table.packed.buffer_info()[0],
            len(table.rows),
            shared.descriptors,
            shared.counters.buffer_info()[0],
            shared.slots.buffer_info()[0],
            table.slots.start,
            len(table.slots),
            table.freed,
            self._state.buffer_info()[0],
            shared.pages,
            shared.is_large,
            attempt,
            deadline,
            driver,
        )
        if not is_done:
            raise CancelledError("the run was aborted")
