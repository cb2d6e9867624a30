"""One run on the host backend, from its start until it touches no memory any more.

A run has parts: one for each lane, and one for its direct copies. They work on different threads,
and the run is reported as over only when the last part has ended.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorway.backends.host.coded_lanes import CodedLane, coded_lanes
from tensorway.backends.host.copiers import CopierPool
from tensorway.backends.host.memory import HostRegisters
from tensorway.backends.host.native_lanes import NativeLane, native_lanes
from tensorway.backends.host.prepared import DirectCopy, LanePlan, PreparedPlan
from tensorway.backends.interface import Lease
from tensorway.backends.kernel.stream import CACHED_BYTES, HostStream
from tensorway.backends.kernel.table import CopyTable
from tensorway.backends.threads import Task, ThreadPool
from tensorway.backends.transport import DataTransport
from tensorway.core.plans.run import Progress, Run, RunResult
from tensorway.telemetry import tracing

# A copy of up to this size takes less time than waking another thread for it.
SMALL_COPY = 1 << 20
_SLICE_SIZES = (256 << 10, 4 << 20)
_SLICES_PER_COPIER = 8


class HostContext(NamedTuple):
    """What all the runs of a backend share."""

    registers: Mapping[str, HostRegisters]
    transport: DataTransport
    threads: ThreadPool
    copiers: CopierPool
    lease: Lease


class HostRun:
    def __init__(self, context: HostContext, run: Run, done: Callable[[RunResult], None]) -> None:
        self._context, self._run, self._done = context, run, done
        self._channels = context.transport.channels(run)
        self._lock = threading.Lock()
        self._lanes: Sequence[NativeLane | CodedLane] = []
        self._error: Exception | None = None
        self._unfinished = 1
        self._written = self._copied = 0

    def begin(self, prepare: Callable[[], PreparedPlan]) -> None:
        """Starts every part, and works on the last one in the calling thread."""
        self._part(partial(self._begin, prepare))

    def fail(self, error: Exception) -> None:
        """Aborts the run. Only the first error is kept, since later ones follow from it."""
        with self._lock:
            if self._error is not None or not self._unfinished:
                return
            self._error = error
            self._channels.abort()
            for lane in self._lanes:
                lane.abort()

    def progress(self) -> Progress:
        copied = self._copied + sum(lane.copied for lane in self._lanes)
        return Progress(
            self._total_written(), copied + self._channels.moved, self._channels.waiting_for
        )

    def _total_written(self) -> int:
        return self._written + sum(lane.written for lane in self._lanes)

    def _begin(self, prepare: Callable[[], PreparedPlan]) -> None:
        prepared = prepare()
        streams = prepared.streams(self._run)
        if prepared.lanes:
            slots = [self._slots(prepared, plan) for plan in prepared.lanes]
            given = self._run, prepared, streams, slots, self._channels
            is_coded = self._run.coding is not None
            lanes = coded_lanes(*given, self._context.lease) if is_coded else native_lanes(*given)
            with self._lock:
                if self._error is not None:
                    return
                self._lanes = lanes
        parts: list[Task] = [lane.work for lane in self._lanes]
        if prepared.copies:
            parts.append(partial(self._copy_all, prepared, streams))
        for part in parts[:-1]:
            self._add_part()
            try:
                self._context.threads.submit(partial(self._part, part))
            except RuntimeError:
                self._end_part()
                raise
        if parts:
            parts[-1]()

    def _slots(self, prepared: PreparedPlan, lane: LanePlan) -> list[tuple[int, int]]:
        device = prepared.plan.programs[lane.program].device.name
        slots = [self._run.slots[device][number] for number in lane.slots]
        return [(self._context.registers[device].address(slot), slot.size) for slot in slots]

    def _part(self, work: Task) -> None:
        try:
            work()
        except Exception as error:
            self.fail(error)
        self._end_part()

    def _add_part(self) -> None:
        with self._lock:
            self._unfinished += 1

    def _end_part(self) -> None:
        with self._lock:
            self._unfinished -= 1
            if self._unfinished:
                return
        self._channels.close(self._error is None)
        sent, seconds = self._channels.sent, self._channels.send_seconds
        self._done(RunResult(self._error, sent, self._total_written(), seconds))

    def _copy_all(self, prepared: PreparedPlan, streams: list[HostStream]) -> None:
        total, copiers = prepared.copied_bytes * self._run.pages, self._context.copiers
        least, most = _SLICE_SIZES
        if total <= SMALL_COPY:
            for task in self._slices(prepared, streams, most, False):
                task()
            return
        size = min(max(total // (copiers.count * _SLICES_PER_COPIER), least), most) & -4096
        slices = self._slices(prepared, streams, size, total > CACHED_BYTES)
        self._add_part()
        copiers.share(slices, -(-total // size), self._end_part)

    def _slices(
        self, prepared: PreparedPlan, streams: list[HostStream], size: int, bypass_cache: bool
    ) -> Iterator[Task]:
        for copy in prepared.copies:
            end = copy.stop * self._run.pages
            for start in range(copy.start * self._run.pages, end, size):
                if self._error is not None:
                    return
                stream, stop = streams[copy.table_index], min(start + size, end)
                yield partial(self._copy, prepared, copy, stream, start, stop, bypass_cache)

    def _copy(
        self,
        prepared: PreparedPlan,
        copy: DirectCopy,
        stream: HostStream,
        start: int,
        stop: int,
        bypass_cache: bool,
    ) -> None:
        try:
            self._context.lease.check()
            began = time.monotonic_ns()
            written = stream.copy(start, stop, bypass_cache)
            with self._lock:
                self._written += written
                self._copied += stop - start
            if tracing.is_tracing():
                _trace(self._run, prepared, copy, start, stop, began)
        except Exception as error:
            self.fail(error)


def _trace(
    run: Run, prepared: PreparedPlan, copy: DirectCopy, start: int, stop: int, began: int
) -> None:
    """Records a slice as a span on each device that it wrote to."""
    ended = time.monotonic_ns()
    rows = prepared.tables[copy.table_index].table.rows
    first = int(np.searchsorted(rows["start"], start // run.pages, "right")) - 1
    touched = slice(first, int(np.searchsorted(rows["start"], stop / run.pages)))
    programs = copy.program_of_row[touched]
    for program in np.unique(programs).tolist():
        size = CopyTable(rows[touched][programs == program], (), ()).written(start, stop, run.pages)
        device = prepared.plan.programs[program].device.name
        tracing.add_span("copy", device, began, ended, transfer=run.transfer, bytes=size)
