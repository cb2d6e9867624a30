"""A lane's slots. All work on a slot is on the slot's stream, so reusing one needs no event."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle

from tensorway.backends.gpu.device.gpu import Stream
from tensorway.core.plans.program import Chunk
from tensorway.telemetry.counters import wait_counter

_SLOT_WAITS = wait_counter("link.slot")


@dataclass(eq=False)
class Slot:
    address: int
    pinned_address: int
    stream: Stream
    # A socket fills or empties its mirror, so it is free only once the GPU has really left it.
    serves_tcp: bool
    users: int = 0

    def release(self) -> None:
        self.users -= 1


class Ring:
    """Lends slots to a lane's chunks in the order that all devices share.

    That is for lanes whose chunks stay in their slots: in a relay, or on their way to or from a
    socket. Other lanes take `next_slot` just as they queue a chunk, in any order.
    """

    def __init__(self, slots: list[Slot]) -> None:
        self.slots = deque(slots)
        self.next_slot = cycle(slots).__next__
        self._chunks: Iterator[Chunk] = iter(())
        self._waiting: Chunk | None = None
        self._wait: int | None = None

    def lend_to(self, chunks: Iterator[Chunk]) -> None:
        self._chunks, self._waiting = chunks, next(chunks, None)

    def lend(self, grant: Callable[[Chunk, Slot], None]) -> None:
        while self._waiting and not self.slots[0].users:
            self.end_wait()
            grant(self._waiting, self.slots[0])
            self.slots.rotate(-1)
            self._waiting = next(self._chunks, None)
        if self._waiting and self._wait is None:
            self._wait = _SLOT_WAITS.begin()

    def end_wait(self) -> None:
        if self._wait is not None:
            _SLOT_WAITS.end(self._wait)
            self._wait = None
