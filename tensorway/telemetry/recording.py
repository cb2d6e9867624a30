"""The spans and samples that one daemon and its workers recorded, and their encoding.

`Instruments` encodes a recording. `tensorway trace` and the trace port decode it, and pass it to
`chrome`.
"""

import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorway.core.errors import InputError

MAX_DURATION_MS = 60_000


def check_duration(duration_ms: object, what: str = "duration_ms") -> float:
    if isinstance(duration_ms, bool) or not isinstance(duration_ms, int | float):
        raise InputError(f"{what} must be a number of milliseconds")
    if not 0 < duration_ms <= MAX_DURATION_MS:
        raise InputError(f"{what} must be above 0 and at most {MAX_DURATION_MS:,} ms")
    return duration_ms


class Span(NamedTuple):
    name: str
    track: str
    start_ns: int
    end_ns: int
    hop_out: str | None
    hop_in: str | None
    args: dict[str, Any]


class Point(NamedTuple):
    """One sampled value of one series, such as a GPU's power."""

    series: str
    time_ns: int
    value: float


@dataclass
class Recording:
    start_ns: int
    end_ns: int
    spans: list[Span] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    dropped: int = 0
    notes: list[str] = field(default_factory=list)  # Each note says what is missing, and why.
    # For each wait counter, the number of waits still in progress at the end. This is the only sign
    # of a wait that began before the recording, because such a wait has no span.
    active_waits: dict[str, int] = field(default_factory=dict)

    def encode(self, processes: Iterable[bytes]) -> bytes:
        """Encodes the recording together with each process's result of `tracing.stop_recording`.

        Those results are appended as they are, so that the daemon spends no time parsing them.
        """
        return zlib.compress(b"\n".join([json.dumps(vars(self)).encode(), *processes]), 1)

    @classmethod
    def decode(cls, data: bytes) -> "Recording":
        own, *processes = zlib.decompress(data).split(b"\n")
        recording = cls(**json.loads(own))
        recording.spans = list(map(Span._make, recording.spans))
        recording.points = list(map(Point._make, recording.points))
        for process in map(json.loads, processes):
            recording.dropped += process["dropped"]
            recording.spans += map(Span._make, process["spans"])
        return recording
