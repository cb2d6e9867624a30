"""The slots of one lane, during one run.

All GPU work on a slot goes on that slot's own CUDA stream. The stream keeps it in order, so the GPU
can reuse a slot without an event.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tensorway.backends.gpu.device.gpu import CudaStream
from tensorway.core.plans.program import Chunk
from tensorway.telemetry.counters import wait_counter

_SLOT_WAITS = wait_counter("link.slot")


@dataclass(eq=False)
class GpuSlot:
    address: int
    pinned_address: int
    stream: CudaStream
    # A socket uses the slot's pinned mirror, and no stream keeps a socket in order. So such a slot
    # is free only when its GPU work has completed.
    serves_tcp: bool
    users: int = 0

    def release(self) -> None:
        self.users -= 1


class SlotRing:
    """Hands out a lane's slots, in one of two ways.

    In a relay, or on the way to or from a socket, a chunk stays in its slot for some time. Such a
    lane grants its slots in the chunk order that all devices share, which prevents deadlock. Any
    other lane takes a **bank** for each NCCL group that it queues, in any order. A bank is some
    slots on one stream, and lanes share their banks so that groups can be large.
    """

    # Only a lane that takes banks has these. The stream is for groups that need no slot.
    next_bank: Callable[[], list[GpuSlot]]
    in_place_stream: CudaStream

    def __init__(self, slots: list[GpuSlot]) -> None:
        self.slots = deque(slots)
        self._chunks: Iterator[Chunk] = iter(())
        self._waiting: Chunk | None = None
        self._wait: int | None = None

    def set_chunks(self, chunks: Iterator[Chunk]) -> None:
        self._chunks, self._waiting = chunks, next(chunks, None)

    def grant_free_slots(self, grant: Callable[[Chunk, GpuSlot], None]) -> None:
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
