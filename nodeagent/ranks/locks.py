"""A rank's locks. Clients wait for them; transfers take them at once or are refused."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from tensorway.core.errors import InputError, TensorwayError, WaitTimeoutError
from tensorway.nodeagent.ranks.rank import Bank, Rank
from tensorway.protos import coordinator_pb2 as pb
from tensorway.telemetry.counters import WaitCounter, wait_counter
from tensorway.telemetry.tracing import span

if TYPE_CHECKING:
    from tensorway.nodeagent.runs.attempt import LocalAttempt

_READ = wait_counter("lock.read")
_WRITE = wait_counter("lock.write")

# Back-to-back reads would leave a parked copy no gap. So while one is about, the next few reads
# each hold back for a moment: long enough for it to try again, and bounded, so never a deadlock.
_COURTESIES = 3
_COURTESY_SECONDS = 0.05


class Locks:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._waiting_writers = 0
        self._refused = False
        self._courtesies = 0
        self._reads_from = 0.0

    @property
    def held_by_client(self) -> bool:
        return any(isinstance(holder, int) for holder in self._holders())

    def has(self, lock: int) -> bool:
        return lock in self._holders()

    async def read(self, lock: int, timeout: float) -> int:
        """Returns the version."""
        rank, bank = self._rank, self._rank.banks[0]
        if (pause := self._reads_from - time.monotonic()) > 0:
            await asyncio.sleep(min(pause, timeout))
        await self._wait(lambda: bank.writer is None, timeout, "read", _READ)
        if rank.failure is not None:
            raise TensorwayError(f"{rank} cannot be read, as its last pull failed: {rank.failure}")
        if bank.version is None:
            why = "a copy or write into it did not finish" if rank.spoiled else "pull or write one"
            raise TensorwayError(f"{rank} holds no version: {why}")
        bank.readers.add(lock)
        return bank.version.number

    async def write(self, lock: int, number: int, timeout: float) -> int:
        """Returns the bank to write."""
        rank = self._rank
        self._waiting_writers += 1
        try:
            await self._wait(self._can_write, timeout, "write", _WRITE)
        finally:
            self._waiting_writers -= 1
            self.released()
        if rank.published is not None and number <= rank.published:
            raise InputError(f"{rank} wrote version {rank.published}, so it cannot write {number}")
        bank = min(rank.banks, key=_worth_keeping)
        for attempt in [reader for reader in bank.readers if not isinstance(reader, int)]:
            # The trainer never waits for a slow replica: that one's copy is not confirmed.
            bank.readers.remove(attempt)
            attempt.abort(TensorwayError(f"{rank} needed the snapshot back for version {number}"))
        bank.writer, bank.version = lock, None
        rank.latest, rank.writing = number, True
        rank.publish()
        return rank.banks.index(bank)

    def unlock(self, lock: int, whole: bool) -> bool:
        """Returns whether it was a write, whose outcome the coordinator must now be told."""
        rank = self._rank
        written = next((bank for bank in rank.banks if bank.writer == lock), None)
        if written is not None:
            written.writer, rank.writing = None, False
            if whole:
                written.version = pb.Version(origin=rank.info.set, number=rank.latest)
                rank.published, rank.failure = rank.latest, None
                rank.spoiled.clear()
            else:
                rank.spoiled.update(rank.layout.catalog.names)
        elif lock in rank.banks[0].readers:
            rank.banks[0].readers.remove(lock)
            if self._courtesies and not rank.banks[0].readers:
                self._courtesies -= 1
                self._reads_from = time.monotonic() + _COURTESY_SECONDS
                self._refused = True
        self.released()
        return written is not None

    def bank_to_read(self, version: pb.Version | None, retry: bool) -> Bank | str:
        """For a transfer: the bank, or why not."""
        rank = self._rank
        if not rank.info.versioned or version is None:
            return self._refuse(self._absence()) or rank.banks[0]
        bank = next((bank for bank in rank.banks if bank.holds(version)), None)
        if bank is None or bank.writer is not None:
            return self._refuse(f"{rank} is being written")
        if self._waiting_writers and not retry:
            return self._refuse(f"{rank} is about to write")
        return self._refuse(self._absence()) or bank

    def bank_to_write(self) -> Bank | str:
        rank, bank = self._rank, self._rank.banks[0]
        if not rank.info.versioned:
            return self._refuse(self._absence()) or bank
        self._courtesies = _COURTESIES
        if isinstance(bank.writer, int) or self._waiting_writers:
            return self._refuse(f"{rank} is inside write")
        if self.held_by_client:
            return self._refuse(f"{rank} is inside read")
        if bank.writer is not None or bank.readers or rank.finalizing:
            return self._refuse(f"{rank} is part of another transfer")
        return self._refuse(self._absence()) or bank

    def copy_started(self) -> None:
        self._courtesies, self._reads_from = 0, 0.0

    def released(self) -> None:
        self._rank.notify()
        if self._refused:
            self._refused = False
            self._rank.report(pb.Report(unlocked=True))

    def _refuse(self, reason: str) -> str:
        self._refused |= bool(reason)
        return reason

    def _absence(self) -> str:
        rank = self._rank
        unmapped = rank.suspended or any(bank.memory is None for bank in rank.banks)
        return f"{rank} is suspended" if unmapped else ""

    def _holders(self) -> list["LocalAttempt | int"]:
        held = (holder for bank in self._rank.banks for holder in (bank.writer, *bank.readers))
        return [holder for holder in held if holder is not None]

    def _can_write(self) -> bool:
        if self._rank.info.snapshots:
            return not self._rank.writing
        return not (self._holders() or self._rank.finalizing)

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


def _worth_keeping(bank: Bank) -> tuple[bool, bool, int]:
    return bool(bank.readers), bank.version is not None, bank.version.number if bank.version else 0
