"""Turns daemons' recordings into one trace in Chrome's trace-event format, which Perfetto opens.

`tensorway trace` and the trace port call it. Each of our tracks becomes a "process" of that format,
and each row of a track a "thread". The format requires the spans of one thread to nest, but ours
may overlap in any way. So a track gets one row for each span name, and further rows where spans of
the same name overlap.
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


class DaemonRecording(NamedTuple):
    """One daemon's recording, with the label that it gets in the trace."""

    label: str
    recording: Recording
    # Adding this to the recording's times converts them to the trace's clock.
    clock_offset_ns: int = 0


class _Slice(NamedTuple):
    """Where a span is drawn. Its times are in nanoseconds from the start of the trace."""

    pid: int
    tid: int
    start: int
    end: int


def encode_trace(daemons: Sequence[DaemonRecording]) -> Iterator[str]:
    """Yields strings that together are the trace, as one line of JSON."""
    events = _TraceBuilder(daemons).events()
    yield '{"traceEvents":['
    separator = ""
    while batch := list(itertools.islice(events, _EVENTS_PER_ENCODE)):
        yield separator + json.dumps(batch, separators=(",", ":"))[1:-1]
        separator = ","
    other_data = {
        "dropped_events": sum(daemon.recording.dropped for daemon in daemons),
        "notes": [f"{daemon.label}: {note}" for daemon in daemons for note in notes(daemon)],
    }
    yield f'],"displayTimeUnit":"ms","otherData":{json.dumps(other_data)}}}'


def notes(daemon: DaemonRecording) -> list[str]:
    """Returns a message for each thing that is missing from this daemon's recording."""
    recording = daemon.recording
    dropped = [f"dropped {recording.dropped:,} events: record for a shorter time"]
    return recording.notes + (dropped if recording.dropped else [])


class _TraceBuilder:
    def __init__(self, daemons: Sequence[DaemonRecording]) -> None:
        self._daemons = daemons
        # The recording of a daemon that did not answer has only a note, and its times are zero.
        starts = [s.recording.start_ns + s.clock_offset_ns for s in daemons if s.recording.end_ns]
        self._start_ns = min(starts, default=0)
        self._ids = itertools.count(1)
        self._sent: dict[str, _Slice] = {}
        self._received: list[tuple[str, _Slice]] = []

    def events(self) -> Iterator[Event]:
        for daemon in self._daemons:
            shift = daemon.clock_offset_ns - self._start_ns if daemon.recording.end_ns else 0
            yield from self._overview(daemon, shift)
            tracks: dict[str, dict[str, list[Span]]] = defaultdict(lambda: defaultdict(list))
            for span in daemon.recording.spans:
                tracks[span.track][span.name].append(span)
            for track, by_name in sorted(tracks.items()):
                pid = next(self._ids)
                yield _name_event("process_name", pid, pid, f"{daemon.label}/{track}")
                for _, spans in sorted(by_name.items()):
                    yield from self._rows(pid, spans, shift)
        yield from self._arrows()

    def _overview(self, daemon: DaemonRecording, shift: int) -> Iterator[Event]:
        """Yields the daemon's own track: the period recorded, its notes and its samples."""
        recording, pid = daemon.recording, next(self._ids)
        whole = _Slice(pid, pid, recording.start_ns + shift, recording.end_ns + shift)
        yield _name_event("process_name", pid, pid, daemon.label)
        yield _name_event("thread_name", pid, pid, "trace")
        args = {"clock_offset_ns": str(daemon.clock_offset_ns), "dropped_events": recording.dropped}
        yield _slice_event("recording", whole, {**args, "active_waits": recording.active_waits})
        for note in notes(daemon):
            yield _event("i", printable(note), pid, pid, (whole.start + whole.end) // 2, s="p")
        for series, time_ns, value in recording.points:
            at = max(time_ns + shift, whole.start)
            yield _event("C", printable(series), pid, pid, at, args={"value": value})

    def _rows(self, pid: int, spans: list[Span], shift: int) -> Iterator[Event]:
        """Draws spans of one name, adding a row whenever all existing rows are busy."""
        rows: list[tuple[int, int]] = []  # A heap of (end of the row's last span, the row's tid).
        for span in sorted(spans, key=lambda span: span.start_ns):
            start = max(span.start_ns + shift, 0)
            # A span lasts at least 4 ns, so that the end of an arrow fits inside it.
            end = max(span.end_ns + shift, start + 4)
            if rows and rows[0][0] < start:
                tid = heapq.heappop(rows)[1]
            else:
                tid = next(self._ids)
                yield _name_event("thread_name", pid, tid, span.name)
            heapq.heappush(rows, (end, tid))
            drawn = _Slice(pid, tid, start, end)
            yield _slice_event(span.name, drawn, span.args)
            if span.hop_out is not None:
                self._sent.setdefault(span.hop_out, drawn)
            if span.hop_in is not None:
                self._received.append((span.hop_in, drawn))

    def _arrows(self) -> Iterator[Event]:
        for number, (hop, received) in enumerate(self._received, start=1):
            sent = self._sent.get(hop)
            if sent is None or sent.start + 4 >= received.end:
                # No arrow can be drawn: the send began before the recording did, or the hop took
                # less time than the error between the two clocks.
                continue
            if received.start <= sent.start:
                # Perfetto points an arrow at whichever slice starts later, but a receive is often
                # posted before its send. So we add a slice for the part of the receive that follows
                # the start of the send, and end the arrow there.
                received = received._replace(start=sent.start + 1, end=received.end - 1)
                yield _slice_event("in flight", received, {})
            arrow = {"cat": "hop", "id": number}
            yield _event("s", "hop", sent.pid, sent.tid, sent.start + 1, **arrow)
            yield _event("f", "hop", received.pid, received.tid, received.end - 1, bp="e", **arrow)


def _event(phase: str, name: str, pid: int, tid: int, time_ns: int, **more: object) -> Event:
    return {"ph": phase, "name": name, "pid": pid, "tid": tid, "ts": time_ns / 1000, **more}


def _slice_event(name: str, at: _Slice, args: dict[str, Any]) -> Event:
    return _event("X", name, at.pid, at.tid, at.start, dur=(at.end - at.start) / 1000, args=args)


def _name_event(kind: str, pid: int, tid: int, name: str) -> Event:
    return _event("M", kind, pid, tid, 0, args={"name": printable(name)})
