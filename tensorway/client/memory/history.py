"""Fills the snapshots of a rank that has `deltas`, and records what each write changes.

`MappedMemory` owns it. A contiguous host array is cast, compared and stored in one native pass. Any
other array is copied by its own library, as it is without deltas, and compared afterwards.
"""

import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorway.client.memory.collect import RankShards
from tensorway.client.memory.staging import Staging
from tensorway.client.view import View
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.history import History
from tensorway.memory.history_ring import HistoryRing
from tensorway.memory.memfd import SharedBuffer
from tensorway.memory.recorder import BATCH_BYTES, SPAN, Recorder, Spans

_NATIVE_CASTS = {(DType.float32, DType.bfloat16), (DType.float32, DType.float16)}
_MOST_THREADS = 16
# Shards that their library copies are compared in groups of about this size, on the host.
_GROUP_BYTES = 32 << 20
# A record straight to a slow copy's version may take this share of the history. It is made again
# when the history has used the second share since, so that it outlasts the delta that follows.
_DIRECT_SHARE, _RENEWED_AT = 0.65, 0.85


class _Held(NamedTuple):
    version: int
    write: int  # counts the writes


class SnapshotHistory:
    """`snapshots` all have the same shards at the same offsets."""

    def __init__(self, snapshots: Sequence[Staging]) -> None:
        self._snapshots = snapshots
        self.ring = SharedBuffer.allocate(HistoryRing.size_for(snapshots[0].size))
        self._recorder = Recorder(self.ring.array(), next(iter(snapshots[0].offsets), 0))
        # What each snapshot holds, the newest last. One that is being filled is left out, so that
        # nothing is ever compared with what an interrupted write left.
        self._held: dict[Staging, _Held] = {}
        self._writes = 0
        self._highest: int | None = None  # of the versions that were begun
        self._groups: list[list[int] | Spans] = []
        self._grouped_from: Callable[[], RankShards | None] = lambda: None

    @property
    def history(self) -> History:
        return self._recorder.history

    def fill(self, buffer: int, shards: RankShards, version: int) -> None:
        if self._highest is not None and version <= self._highest:
            # The number of a write that failed is being used again, for other values.
            self._recorder.forget()
            self._held.clear()
        self._highest, self._writes, snapshot = version, self._writes + 1, self._snapshots[buffer]
        before, last = next(reversed(self._held.items()), (snapshot, None))
        self._held.pop(snapshot, None)
        # As many threads as torch would use to fill a plain snapshot.
        threads = sys.modules["torch"].get_num_threads() if shards.torch_tensors else 1
        threads, batches = min(threads, _MOST_THREADS), self._batches(before, snapshot, shards)
        if not (last and self._recorder.record(last.version, version, batches, threads)):
            snapshot.fill(shards)
        self._keep_reachable(snapshot, version, threads)
        self._held[snapshot] = _Held(version, self._writes)

    def _keep_reachable(self, snapshot: Staging, version: int, threads: int) -> None:
        """Keeps a way back to each snapshot that a slow copy has kept from being reused.

        That version will be the replica's base. One record straight to it is far smaller than those
        of all the writes since, because the same small weights change again and again.
        """
        for old, held in list(self._held.items()):
            if self._writes - held.write < len(self._snapshots):
                continue
            records = self.history.between(held.version, version)
            if records and self._recorder.used_since(records[-1][0]) < _RENEWED_AT:
                continue
            batches = (
                batch
                for start in range(0, old.size, _GROUP_BYTES)
                for stop in [min(start + _GROUP_BYTES, old.size)]
                for batch in _compare(old.read(start, stop), snapshot.read(start, stop), start)
            )
            if not self._recorder.record(held.version, version, batches, threads, _DIRECT_SHARE):
                del self._held[old]  # It has drifted too far, and will only drift further.

    def _batches(self, before: Staging, snapshot: Staging, shards: RankShards) -> Iterator[Spans]:
        if self._grouped_from() is not shards:
            self._groups, self._grouped_from = list(_group(snapshot, shards)), weakref.ref(shards)
        for group in self._groups:
            if isinstance(group, list):
                yield from _copy_and_compare(before, snapshot, shards, group)
                continue
            spans = group.copy()
            spans["before"] = before.address + spans["offset"]
            spans["to"] = snapshot.address + spans["offset"]
            yield spans


def _group(snapshot: Staging, shards: RankShards) -> Iterator[list[int] | Spans]:
    """Yields, in the snapshot's order, batches of spans and lists of shards that have none."""
    offsets = snapshot.offsets
    runs = itertools.groupby(offsets, lambda n: _is_native(snapshot.staged[n], shards.views[n]))
    for is_native, numbers in runs:
        if not is_native:
            groups = itertools.groupby(numbers, lambda n: offsets[n] // _GROUP_BYTES)
            yield from (list(group) for _, group in groups)
            continue
        spans = (
            s for n in numbers for s in _spans(snapshot.staged[n], shards.views[n], offsets[n])
        )
        for _, batch in itertools.groupby(spans, lambda span: span[5] // BATCH_BYTES):
            yield np.array(list(batch), SPAN)


def _is_native(staged: View, view: View) -> bool:
    if staged.on_gpu or view.on_gpu:
        return False
    if view.dtype is not staged.dtype and (view.dtype, staged.dtype) not in _NATIVE_CASTS:
        return False
    ratio = view.dtype.itemsize // staged.dtype.itemsize
    dims = zip(view.extent, view.strides, staged.strides, strict=True)
    return all(extent == 1 or stride == ratio * dense for extent, stride, dense in dims)


def _spans(staged: View, view: View, offset: int) -> Iterator[tuple[int, ...]]:
    """Cuts a shard wherever a batch ends. The spans lack their addresses in the snapshots."""
    ratio = view.dtype.itemsize // staged.dtype.itemsize
    stop = offset + staged.size * staged.dtype.itemsize
    cuts = [offset, *range(offset - offset % BATCH_BYTES + BATCH_BYTES, stop, BATCH_BYTES), stop]
    for start, end in itertools.pairwise(cuts):
        address = view.address + ratio * (start - offset)
        yield address, view.dtype, staged.dtype, 0, 0, start, end - start


class _HeldSpans(np.ndarray):
    """Spans that keep the arrays alive into which they point."""

    arrays: tuple[NDArray[np.uint8], ...]


def _copy_and_compare(
    before: Staging, snapshot: Staging, shards: RankShards, numbers: list[int]
) -> Iterator[Spans]:
    last = snapshot.staged[numbers[-1]]
    start = snapshot.offsets[numbers[0]]
    stop = snapshot.offsets[numbers[-1]] + last.size * last.dtype.itemsize
    old = before.read(start, stop, must_copy=before is snapshot)
    snapshot.fill_some(shards, numbers)
    yield from _compare(old, snapshot.read(start, stop), start)


def _compare(old: NDArray[np.uint8], new: NDArray[np.uint8], offset: int) -> Iterator[Spans]:
    """Yields batches that store nothing, and compare two versions of the bytes at `offset`."""
    for at in range(0, len(new), BATCH_BYTES):
        size = min(BATCH_BYTES, len(new) - at)
        span = new.ctypes.data + at, 0, 0, old.ctypes.data + at, 0, offset + at, size
        spans = np.array([span], SPAN).view(_HeldSpans)
        spans.arrays = old, new
        yield spans
