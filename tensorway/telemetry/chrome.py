"""Recordings as one Chrome trace-event object, which Perfetto opens.

Each track is a "process" there. Spans on one of its threads must nest, and ours merely overlap, so
a track has a row for each name of span, and more where those of one name overlap.
"""

import heapq
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensorway.telemetry.recording import Recording, Span
from tensorway.telemetry.text import printable

Event = dict[str, Any]
_EVENTS_PER_ENCODE = 500


class Source(NamedTuple):
    label: str
    recording: Recording
    clock_offset_ns: int = 0  # added to its times


class _Placed(NamedTuple):
    """Where a span is drawn, in nanoseconds from the trace's start."""

    pid: int
    tid: int
    start: int
    end: int


def encode_trace(sources: Sequence[Source]) -> Iterator[str]:
    """The pieces of one line of JSON."""
    events = _Drawing(sources).events()
    yield '{"traceEvents":['
    separator = ""
    while batch := list(itertools.islice(events, _EVENTS_PER_ENCODE)):
        yield separator + json.dumps(batch, separators=(",", ":"))[1:-1]
        separator = ","
    about = {
        "dropped_events": sum(source.recording.dropped for source in sources),
        "notes": [f"{source.label}: {note}" for source in sources for note in notes(source)],
    }
    yield f'],"displayTimeUnit":"ms","otherData":{json.dumps(about)}}}'


def notes(source: Source) -> list[str]:
    """What is missing from a source."""
    recording = source.recording
    dropped = [f"dropped {recording.dropped:,} events: record for less long"]
    return recording.notes + (dropped if recording.dropped else [])


class _Drawing:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        # A daemon that did not answer has a note, and no times.
        starts = [s.recording.start_ns + s.clock_offset_ns for s in sources if s.recording.end_ns]
        self._origin = min(starts, default=0)
        self._ids = itertools.count(1)
        self._sent: dict[str, _Placed] = {}
        self._received: list[tuple[str, _Placed]] = []

    def events(self) -> Iterator[Event]:
        for source in self._sources:
            shift = source.clock_offset_ns - self._origin if source.recording.end_ns else 0
            yield from self._overview(source, shift)
            tracks: dict[str, dict[str, list[Span]]] = defaultdict(lambda: defaultdict(list))
            for span in source.recording.spans:
                tracks[span.track][span.name].append(span)
            for track, by_name in sorted(tracks.items()):
                pid = next(self._ids)
                yield _name("process_name", pid, pid, f"{source.label}/{track}")
                for _, spans in sorted(by_name.items()):
                    yield from self._rows(pid, spans, shift)
        yield from self._arrows()

    def _overview(self, source: Source, shift: int) -> Iterator[Event]:
        """When the daemon recorded, what it lacks, and its samples."""
        recording, pid = source.recording, next(self._ids)
        whole = _Placed(pid, pid, recording.start_ns + shift, recording.end_ns + shift)
        yield _name("process_name", pid, pid, source.label)
        yield _name("thread_name", pid, pid, "trace")
        args = {"clock_offset_ns": str(source.clock_offset_ns), "dropped_events": recording.dropped}
        yield _slice("recording", whole, {**args, "active_waits": recording.active_waits})
        for note in notes(source):
            yield _event("i", printable(note), pid, pid, (whole.start + whole.end) // 2, s="p")
        for series, time_ns, value in recording.points:
            at = max(time_ns + shift, whole.start)
            yield _event("C", printable(series), pid, pid, at, args={"value": value})

    def _rows(self, pid: int, spans: list[Span], shift: int) -> Iterator[Event]:
        rows: list[tuple[int, int]] = []  # a heap of (busy until, tid)
        for span in sorted(spans, key=lambda span: span.start_ns):
            start = max(span.start_ns + shift, 0)
            end = max(span.end_ns + shift, start + 4)  # room for an arrow's end inside it
            if rows and rows[0][0] < start:
                tid = heapq.heappop(rows)[1]
            else:
                tid = next(self._ids)
                yield _name("thread_name", pid, tid, span.name)
            heapq.heappush(rows, (end, tid))
            placed = _Placed(pid, tid, start, end)
            yield _slice(span.name, placed, span.args)
            if span.hop_out is not None:
                self._sent.setdefault(span.hop_out, placed)
            if span.hop_in is not None:
                self._received.append((span.hop_in, placed))

    def _arrows(self) -> Iterator[Event]:
        for number, (hop, target) in enumerate(self._received, start=1):
            origin = self._sent.get(hop)
            if origin is None or origin.start + 4 >= target.end:
                continue  # sent before the recording, or quicker than the clocks agree
            if target.start <= origin.start:
                # Perfetto points an arrow at whichever slice starts later, and a receive is often
                # posted first. So it lands on the part of the receive that follows the send.
                target = target._replace(start=origin.start + 1, end=target.end - 1)
                yield _slice("in flight", target, {})
            flow = {"cat": "hop", "id": number}
            yield _event("s", "hop", origin.pid, origin.tid, origin.start + 1, **flow)
            yield _event("f", "hop", target.pid, target.tid, target.end - 1, bp="e", **flow)


def _event(phase: str, name: str, pid: int, tid: int, time_ns: int, **more: object) -> Event:
    return {"ph": phase, "name": name, "pid": pid, "tid": tid, "ts": time_ns / 1000, **more}


def _slice(name: str, at: _Placed, args: dict[str, Any]) -> Event:
    return _event("X", name, at.pid, at.tid, at.start, dur=(at.end - at.start) / 1000, args=args)


def _name(kind: str, pid: int, tid: int, name: str) -> Event:
    return _event("M", kind, pid, tid, 0, args={"name": printable(name)})
