"""Runs a node's part of a small paged plan on the calling thread, with no slot and no connection.

An agent uses it for a granted copy whose bytes fit in one message, where waking two workers would
take far longer than the copy. The payload is what the plan's channels would carry, in the order of
flow and edge, which both nodes agree on.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorway.backends.host.prepared import PreparedPlan
from tensorway.backends.kernel.build import MappedRank
from tensorway.core.errors import TensorwayError
from tensorway.core.plans.program import NodePlan, Op
from tensorway.core.plans.run import Run

# The most bytes that such a run writes. Past it, workers are quicker, since they copy less.
INLINE_BYTES = 128 << 10
# A cast may widen, never on the wire, so a payload is no longer than the bytes that it writes.
_buffer = np.empty(INLINE_BYTES, np.uint8)
_address = _buffer.ctypes.data


class _Range(NamedTuple):
    """A range of one table's stream, for one page."""

    table: int
    start: int
    stop: int


class InlineCopy:
    """Only one thread of a process may use these, since they share a buffer."""

    def __init__(self, plan: NodePlan, rank_of: Callable[[str, int], MappedRank], run: Run) -> None:
        devices = [program.device.name for program in plan.programs]
        self._prepared = prepared = PreparedPlan(plan, devices, rank_of, run)
        found: dict[Op, list[tuple[int, int, _Range]]] = {op: [] for op in Op}
        for lane in prepared.lanes:
            program = plan.programs[lane.program]
            for number, step in lane.steps.items():
                row = program.step_rows[number]
                stage = program.stage_rows[row.stage]
                if step.table_index is None or (step.op is Op.SEND and step.received):
                    raise TensorwayError("a plan that passes bytes on cannot run inline")
                own = _Range(step.table_index, stage.start, stage.stop)
                found[step.op].append((stage.flow, row.edge, own))
        self._sends, self._receives, self._copies = (
            _joined([own for *_, own in sorted(found[op])]) for op in (Op.SEND, Op.RECEIVE, Op.COPY)
        )
        self._copies += [_Range(c.table_index, c.start, c.stop) for c in prepared.copies]
        self._sent, self._received = (
            sum(stop - start for _, start, stop in ranges)
            for ranges in (self._sends, self._receives)
        )

    def pack(self, run: Run) -> bytes:
        streams, pages, at = self._prepared.streams(run), run.pages, 0
        if self._sent * pages > INLINE_BYTES:
            raise TensorwayError("these pages are too many for one message")
        for table, start, stop in self._sends:
            streams[table].pack(start * pages, stop * pages, _address + at)
            at += (stop - start) * pages
        return _buffer.data[:at].tobytes()

    def write(self, run: Run, payload: bytes) -> int:
        """Writes the other node's payload and makes the local copies. Returns the bytes written."""
        streams, pages, at, written = self._prepared.streams(run), run.pages, 0, 0
        if not len(payload) == self._received * pages <= INLINE_BYTES:
            raise TensorwayError(f"the peer sent {len(payload):,} bytes, which the plan does not")
        _buffer.data[: len(payload)] = payload
        for table, start, stop in self._receives:
            written += streams[table].unpack(start * pages, stop * pages, _address + at)
            at += (stop - start) * pages
        for table, start, stop in self._copies:
            written += streams[table].copy(start * pages, stop * pages)
        return written


def _joined(ranges: list[_Range]) -> list[_Range]:
    """Joins neighbours, such as the stripes of one flow."""
    joined: list[_Range] = []
    for each in ranges:
        if joined and (joined[-1].table, joined[-1].stop) == (each.table, each.start):
            joined[-1] = joined[-1]._replace(stop=each.stop)
        else:
            joined.append(each)
    return joined
