"""Spans of this process, kept only while a trace is being recorded.

The clock is `time.monotonic_ns`. A track is a device's name, such as "cuda:0", or the name of a
part of a daemon, such as "executor". Spans on a track may overlap.

The two ends of a hop give the same key, as `hop_out` on the sender's span and `hop_in` on the
receiver's: a tuple of numbers and strings that no other hop has. The trace joins them by an arrow.
"""

import json
import threading
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral
from time import monotonic_ns
from typing import Any

from tensorway.core.errors import TensorwayError

MAX_SPANS = 100_000
_MAX_TEXT = 200
# The encoder holds the interpreter's lock, so it is given a little at a time.
_SPANS_PER_ENCODE = 500


class _Span:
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
        args = {key: _plain(value) for key, value in self.args.items()}
        end_ns, hop_in = self.end_ns, self.hop_in
        if end_ns is None:
            end_ns, hop_in, args["unfinished"] = now_ns, None, True
        hops = [None if hop is None else _hop_key(hop) for hop in (self.hop_out, hop_in)]
        return [_plain(self.name), _plain(self.track), int(self.start_ns), int(end_ns), *hops, args]


class _Recording:
    def __init__(self, max_spans: int) -> None:
        self.spans: list[_Span] = []
        self.max_spans = max_spans
        self.dropped = 0

    def add(self, span: _Span) -> _Span:
        if len(self.spans) < self.max_spans:
            self.spans.append(span)
        else:
            self.dropped += 1
        return span


_NOTHING = nullcontext()
_switching = threading.Lock()
_recording: _Recording | None = None


def is_tracing() -> bool:
    return _recording is not None


def span(
    name: str, track: str, *, hop_out: object = None, hop_in: object = None, **args: object
) -> AbstractContextManager[None]:
    """Times a `with` block. One that outlasts the recording is shown as unfinished."""
    recording = _recording
    if recording is None:
        return _NOTHING
    return recording.add(_Span(name, track, monotonic_ns(), None, hop_out, hop_in, args))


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
    """A span that was timed elsewhere, such as by CUDA events."""
    recording = _recording
    if recording is not None:
        recording.add(_Span(name, track, start_ns, end_ns, hop_out, hop_in, args))


def start_recording(max_spans: int = MAX_SPANS) -> None:
    global _recording
    with _switching:
        if _recording is not None:
            raise TensorwayError("a trace is already being recorded")
        _recording = _Recording(max_spans)


def stop_recording() -> bytes:
    """JSON: `dropped`, and `spans` as rows of [name, track, start, end, hop out, hop in, args].

    With no recording under way it has no spans: a worker may have started in the middle of one.
    """
    global _recording
    with _switching:
        recording, _recording = _recording or _Recording(0), None
    spans, now_ns = recording.spans[:], monotonic_ns()
    batches = (spans[at : at + _SPANS_PER_ENCODE] for at in range(0, len(spans), _SPANS_PER_ENCODE))
    rows = ",".join(
        json.dumps([span.row(now_ns) for span in batch], separators=(",", ":"))[1:-1]
        for batch in batches
    )
    return f'{{"dropped":{recording.dropped},"spans":[{rows}]}}'.encode()


def _plain(value: object) -> object:
    # A viewer reads numbers as doubles, which would round an attempt's id.
    if isinstance(value, int | float):
        return value if abs(value) < 2**53 else str(value)
    if not isinstance(value, str) and isinstance(value, Integral):
        return _plain(int(value))
    return str(value)[:_MAX_TEXT]


def _hop_key(hop: object) -> str:
    return "|".join(map(str, hop)) if isinstance(hop, tuple) else str(hop)
