"""The read and write locks of one rank.

A client's connection calls `read`, `write` and `unlock`, and may wait for a lock. An attempt calls
`buffer_to_read` and `buffer_to_write`, and never waits: it gets the buffer at once or is refused.
After a refusal, the coordinator is told as soon as a lock is released, so that it tries again.
"""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from tensorway.core.errors import InputError, TensorwayError, WaitTimeoutError
from tensorway.core.tensors.contents import VersionId
from tensorway.core.tensors.history import History
from tensorway.nodeagent.ranks.rank import Rank, RankBuffer
from tensorway.protos import coordinator_pb2 as pb
from tensorway.telemetry.counters import WaitCounter, wait_counter
from tensorway.telemetry.tracing import span

if TYPE_CHECKING:
    from tensorway.nodeagent.runs.attempt import LocalAttempt

_READ = wait_counter("lock.read")
_WRITE = wait_counter("lock.write")

# A client that reads in a tight loop would never leave a gap for a waiting copy. So after a copy
# has asked to write, the next few reads each pause briefly, which lets the copy try again. The
# pauses are bounded, so they cannot cause a deadlock.
_PAUSED_READS = 3
_READ_PAUSE_SECONDS = 0.05


class Locks:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._waiting_writers = 0
        self._refused = False
        self._pauses_left = 0
        self._reads_from = 0.0

    @property
    def held_by_client(self) -> bool:
        return any(isinstance(holder, int) for holder in self._holders())

    def has(self, lock: int) -> bool:
        return lock in self._holders()

    async def read(self, lock: int, timeout: float) -> int:
        """Takes a read lock for a client, and returns the number of the version that it holds."""
        rank, buffer = self._rank, self._rank.buffers[0]
        if (pause := self._reads_from - time.monotonic()) > 0:
            await asyncio.sleep(min(pause, timeout))
        await self._wait(lambda: buffer.writer is None, timeout, "read", _READ)
        number = rank.ledger.readable()
        buffer.readers.add(lock)
        return number

    async def write(self, lock: int, number: int, timeout: float) -> int:
        """Takes a write lock for a client, and returns the index of the buffer to write."""
        rank = self._rank
        self._waiting_writers += 1
        try:
            await self._wait(self._can_write, timeout, "write", _WRITE)
        finally:
            self._waiting_writers -= 1
            self.released()
        rank.ledger.check_rising(number)
        index = min(range(len(rank.buffers)), key=self._reuse_order)
        buffer = rank.buffers[index]
        for attempt in [reader for reader in buffer.readers if not isinstance(reader, int)]:
            # A trainer never waits for a slow replica. The coordinator leaves one of several
            # snapshots unread, but a single one must be taken back, and its copies then fail.
            buffer.readers.remove(attempt)
            attempt.abort(TensorwayError(f"{rank} needed the snapshot back for version {number}"))
        buffer.writer = lock
        rank.ledger.begin_write(index, number)
        rank.publish()
        return index

    def unlock(self, lock: int, completed: bool, history: History | None = None) -> bool:
        """Releases a client's lock. `completed` says whether a write ran to its end.

        Returns True if it was a write lock, in which case the caller must tell the coordinator.
        """
        rank = self._rank
        written = next((buffer for buffer in rank.buffers if buffer.writer == lock), None)
        if written is not None:
            written.writer = None
            rank.ledger.end_write(rank.buffers.index(written), completed, history)
        elif lock in rank.buffers[0].readers:
            rank.buffers[0].readers.remove(lock)
            if self._pauses_left and not rank.buffers[0].readers:
                self._pauses_left -= 1
                self._reads_from = time.monotonic() + _READ_PAUSE_SECONDS
                self._refused = True
        self.released()
        return written is not None

    def buffer_to_read(self, version: VersionId | None, retry: bool) -> RankBuffer | str:
        """The buffer that an attempt may read `version` from, or the reason why it may not."""
        rank = self._rank
        if not rank.info.versioned or version is None:
            return self._refuse(self._suspension_reason()) or rank.buffers[0]
        index = rank.ledger.buffer_with(version)
        if index is None or (buffer := rank.buffers[index]).writer is not None:
            return self._refuse(f"{rank} is being written")
        if self._waiting_writers and not retry:
            return self._refuse(f"{rank} is about to write")
        return self._refuse(self._suspension_reason()) or buffer

    def buffer_to_write(self) -> RankBuffer | str:
        """The buffer that an attempt may write, or the reason why it may not."""
        rank, buffer = self._rank, self._rank.buffers[0]
        if not rank.info.versioned:
            return self._refuse(self._suspension_reason()) or buffer
        self._pauses_left = _PAUSED_READS
        if isinstance(buffer.writer, int) or self._waiting_writers:
            return self._refuse(f"{rank} is inside write")
        if self.held_by_client:
            return self._refuse(f"{rank} is inside read")
        if buffer.writer is not None or buffer.readers or rank.finalizing:
            return self._refuse(f"{rank} is part of another transfer")
        return self._refuse(self._suspension_reason()) or buffer

    def copy_started(self) -> None:
        self._pauses_left, self._reads_from = 0, 0.0

    def released(self) -> None:
        """Wakes the clients that wait, and tells the coordinator if an attempt was refused."""
        self._rank.notify()
        if self._refused:
            self._refused = False
            self._rank.report(pb.Report(unlocked=True, unlocked_set=self._rank.info.set))

    def _refuse(self, reason: str) -> str:
        """Returns `reason` and, unless it is empty, remembers that an attempt was refused."""
        self._refused |= bool(reason)
        return reason

    def _suspension_reason(self) -> str:
        rank = self._rank
        unmapped = rank.suspended or any(buffer.memory is None for buffer in rank.buffers)
        return f"{rank} is suspended" if unmapped else ""

    def _holders(self) -> list["LocalAttempt | int"]:
        held = (
            holder for buffer in self._rank.buffers for holder in (buffer.writer, *buffer.readers)
        )
        return [holder for holder in held if holder is not None]

    def _can_write(self) -> bool:
        if self._rank.info.snapshots:
            return not self._rank.ledger.writing
        return not (self._holders() or self._rank.finalizing)

    def _reuse_order(self, buffer: int) -> tuple[bool, bool, int]:
        """A sort key. A write takes the lowest: unread before read, then empty, then oldest."""
        number = self._rank.ledger.number_in(buffer)
        return bool(self._rank.buffers[buffer].readers), number is not None, number or 0

    async def _wait(
        self, condition: Callable[[], bool], timeout: float, verb: str, counter: WaitCounter
    ) -> None:
        rank = self._rank
        with counter.waiting(), span(f"wait to {verb}", rank.info.device, set=rank.info.set):
            try:
                async with asyncio.timeout(timeout):
                    await rank.until(lambda: rank.closed or condition())
            except TimeoutError:
                holder = next(iter(self._holders()), 0)
                who = "another write or read" if isinstance(holder, int) else holder
                raise WaitTimeoutError(
                    f"{rank} could not {verb} within {timeout:g} s: {who} holds it"
                ) from None
        if rank.closed or rank.suspended:
            raise InputError(f"{rank} is {'closed' if rank.closed else 'suspended'}")
