"""Appends a record of each write to a rank's history. It runs in the trainer's process.

`client.memory.history` describes the write as batches of spans. `_record` copies each batch into
the snapshot, and notes the old value of every word that changes.
"""

import itertools
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from tensorway.core.limits import MAX_HISTORY
from tensorway.core.tensors.history import History
from tensorway.memory import _record
from tensorway.memory.history_ring import PAGE, HistoryRing

# A `tw_span`. A batch is an array of them, in order, that lies within BATCH_BYTES of the snapshot.
SPAN = np.dtype(
    [
        (name, np.int64)
        for name in ("from", "from_type", "to_type", "before", "to", "offset", "size")
    ]
)
BATCH_BYTES = 4 << 20
_LONGEST_RECORD = (1 << 32) - 1  # its directory has 32-bit numbers

Spans = NDArray[np.void]


class Recorder:
    def __init__(self, memory: NDArray[np.uint8], first_shard: int) -> None:
        self._ring = HistoryRing(memory)
        self._ring.header["first_shard"] = first_shard
        self._next = 0  # the position of the next entry
        self._scratch: list[NDArray[np.uint32]] = []
        self._records: deque[tuple[int, int, int, int]] = deque(maxlen=MAX_HISTORY)

    @property
    def history(self) -> History:
        return History(len(self._ring.entries), *zip(*self._records, strict=True))

    def forget(self) -> None:
        self._records.clear()

    def used_since(self, position: int) -> float:
        """How near the record at `position` is to being dropped, which happens at 1."""
        later = sum(start >= position for _, _, start, _ in self._records)
        return max((self._next - position) / len(self._ring.entries), later / MAX_HISTORY)

    def record(
        self, base: int, version: int, batches: Iterable[Spans], threads: int, share: float = 1.0
    ) -> bool:
        """Records the way back from `version` to `base`.

        It stops and returns False once the record would take more than `share` of the ring.
        """
        start, waiting = self._next, iter(batches)
        directory = np.zeros(self._ring.pages + 1, np.uint32)
        room = min(share * len(self._ring.entries) - len(directory), _LONGEST_RECORD)
        while len(self._scratch) < threads:
            self._scratch.append(np.empty(BATCH_BYTES // 2 + 2, np.uint32))
        with ThreadPoolExecutor(threads, "tensorway-history") as pool:
            while some := list(itertools.islice(waiting, threads)):
                found = (pool.map if len(some) > 1 else map)(_compare, some, self._scratch)
                for entries, page, counts in found:
                    if self._next + len(entries) - start > room:
                        return False
                    directory[page + 1 : page + 1 + len(counts)] += counts
                    self._append(entries)
        self._append(np.cumsum(directory, dtype=np.uint32))
        self._records.append((base, version, start, self._next))
        return True

    def _append(self, entries: NDArray[np.uint32]) -> None:
        ring = self._ring.entries
        at, self._next = self._next % len(ring), self._next + len(entries)
        oldest = self._ring.header["oldest"] = self._next - len(ring)
        while self._records and self._records[0][2] < oldest:
            self._records.popleft()
        fitting = min(len(entries), len(ring) - at)
        ring[at : at + fitting] = entries[:fitting]
        ring[: len(entries) - fitting] = entries[fitting:]


def _compare(
    spans: Spans, scratch: NDArray[np.uint32]
) -> tuple[NDArray[np.uint32], int, NDArray[np.uint32]]:
    """Returns a batch's entries, its first page, and how many entries each of its pages has."""
    start, stop = int(spans["offset"][0]), int(spans["offset"][-1] + spans["size"][-1])
    assert stop - start <= BATCH_BYTES
    page = start // PAGE
    counts = np.zeros(-(-stop // PAGE) - page, np.uint32)
    page_zero = counts.ctypes.data - page * counts.itemsize
    count = _record.record_changes(spans.ctypes.data, len(spans), scratch.ctypes.data, page_zero)
    return scratch[:count], page, counts
