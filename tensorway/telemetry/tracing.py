"""Collects this process's spans while a trace is being recorded.

A span is a named period of time, measured by `time.monotonic_ns`. Daemons and backends call `span`
or `add_span` on hot paths, so both must cost almost nothing when no trace is being recorded. Each
span belongs to a track, which is a device such as "cuda:0" or a part of a daemon such as
"executor". Spans on a track may overlap.

To get an arrow from a send to its receive, give the same key as `hop_out` on the sender's span and
as `hop_in` on the receiver's. The key is a tuple of numbers and strings that no other hop uses.
"""

import json
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral
from time import monotonic_ns
from typing import Any

from tensorway.core.errors import TensorwayError

MAX_SPANS = 100_000
_MAX_TEXT = 200
# The JSON encoder holds the GIL, so spans are encoded in small batches to let other threads run.
_SPANS_PER_ENCODE = 500


# A span's name, track, start, end (None if it has not ended), and the keywords of `add_span`.
SpanFields = tuple[str, str, int, int | None, dict[str, Any]]


class _TimedSpan:
    __slots__ = ("args", "end_ns", "hop_in", "hop_out", "name", "start_ns", "track")

    def __init__(
        self,
        name: str,
        track: str,
        start_ns: int,
        end_ns: int | None,
        hop_out: object,
        hop_in: object,
        args: dict[str, object],
    ) -> None:
        self.name = name
        self.track = track
        self.start_ns = start_ns
        self.end_ns = end_ns
        self.hop_out = hop_out
        self.hop_in = hop_in
        self.args = args

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.end_ns = monotonic_ns()

    def row(self, now_ns: int) -> list[Any]:
        args = {key: _json_value(value) for key, value in self.args.items()}
        end_ns, hop_in = self.end_ns, self.hop_in
        if end_ns is None:
            end_ns, hop_in, args["unfinished"] = now_ns, None, True
        hops = [None if hop is None else _hop_key(hop) for hop in (self.hop_out, hop_in)]
        return [
            _json_value(self.name),
            _json_value(self.track),
            int(self.start_ns),
            int(end_ns),
            *hops,
            args,
        ]


class _SpanBuffer:
    def __init__(self, max_spans: int) -> None:
        self.spans: list[_TimedSpan] = []
        self.batches: list[Callable[[], Iterable[SpanFields]]] = []
        self.room = max_spans
        self.dropped = 0

    def add(self, span: _TimedSpan) -> _TimedSpan:
        if self.reserve(1):
            self.spans.append(span)
        return span

    def reserve(self, count: int) -> bool:
        if count > self.room:
            self.dropped += count
            return False
        self.room -= count
        return True

    def all_spans(self) -> list[_TimedSpan]:
        return self.spans + [
            _TimedSpan(
                name, track, start, end, args.pop("hop_out", None), args.pop("hop_in", None), args
            )
            for read in self.batches[:]
            for name, track, start, end, args in read()
        ]


_NOTHING = nullcontext()
_recording_lock = threading.Lock()
_recording: _SpanBuffer | None = None


def is_tracing() -> bool:
    return _recording is not None


def current_recording() -> object | None:
    """Returns something that is the same object for as long as one recording lasts."""
    return _recording


def span(
    name: str, track: str, *, hop_out: object = None, hop_in: object = None, **args: object
) -> AbstractContextManager[None]:
    """Times a `with` block. One that outlasts the recording is shown as unfinished."""
    recording = _recording
    if recording is None:
        return _NOTHING
    return recording.add(_TimedSpan(name, track, monotonic_ns(), None, hop_out, hop_in, args))


def add_span(
    name: str,
    track: str,
    start_ns: int,
    end_ns: int,
    *,
    hop_out: object = None,
    hop_in: object = None,
    **args: object,
) -> None:
    """Adds a span that was timed elsewhere, for example by CUDA events."""
    recording = _recording
    if recording is not None:
        recording.add(_TimedSpan(name, track, start_ns, end_ns, hop_out, hop_in, args))


def add_batch(most: int, read: Callable[[], Iterable[SpanFields]]) -> None:
    """Adds up to `most` spans that native code times. `read` is called when the recording ends."""
    recording = _recording
    if recording is not None and recording.reserve(most):
        recording.batches.append(read)


def start_recording(max_spans: int = MAX_SPANS) -> None:
    global _recording
    with _recording_lock:
        if _recording is not None:
            raise TensorwayError("a trace is already being recorded")
        _recording = _SpanBuffer(max_spans)


def stop_recording() -> bytes:
    """Ends the recording, and returns it as a JSON object with `dropped` and `spans`.

    Each span is a row of [name, track, start, end, hop out, hop in, args]. If nothing was being
    recorded, there are no spans. That is not an error, because a worker may have started in the
    middle of a trace.
    """
    global _recording
    with _recording_lock:
        recording, _recording = _recording or _SpanBuffer(0), None
    spans, now_ns = recording.all_spans(), monotonic_ns()
    batches = (spans[at : at + _SPANS_PER_ENCODE] for at in range(0, len(spans), _SPANS_PER_ENCODE))
    rows = ",".join(
        json.dumps([span.row(now_ns) for span in batch], separators=(",", ":"))[1:-1]
        for batch in batches
    )
    return f'{{"dropped":{recording.dropped},"spans":[{rows}]}}'.encode()


def _json_value(value: object) -> object:
    # A trace viewer reads numbers as doubles, so a large one such as an attempt's id is sent as
    # text.
    if isinstance(value, int | float):
        return value if abs(value) < 2**53 else str(value)
    if not isinstance(value, str) and isinstance(value, Integral):
        return _json_value(int(value))
    return str(value)[:_MAX_TEXT]


def _hop_key(hop: object) -> str:
    return "|".join(map(str, hop)) if isinstance(hop, tuple) else str(hop)
