"""Spans of work on the GPU, timed by CUDA events while a trace is being recorded."""

from time import monotonic_ns
from typing import Any

from tensorway.backends.gpu.device.gpu import Gpu, Stream
from tensorway.memory.cuda_driver import call
from tensorway.telemetry import tracing


class Spans:
    """Records nothing."""

    def begin(self, stream: Stream) -> None:
        pass

    def end(self, stream: Stream, name: str, size: int, **args: object) -> None:
        pass

    def report(self) -> None:
        """All the work has just been seen to be over."""


NO_SPANS = Spans()


class TimedSpans(Spans):
    def __init__(self, gpu: Gpu, track: str, **args: object) -> None:
        self._gpu, self._track, self._args = gpu, track, args
        self._events: list[Any] = []  # each span's start and end in turn
        self._spans: list[tuple[str, dict[str, object]]] = []

    def begin(self, stream: Stream) -> None:
        self._events.append(self._gpu.record(stream, timed=True))

    def end(self, stream: Stream, name: str, size: int, **args: object) -> None:
        self.begin(stream)
        self._spans.append((name, {**self._args, "bytes": size, **args}))

    def report(self) -> None:
        # The GPU's clock is tied to the host's by taking the last event to be now.
        now, first = monotonic_ns(), self._events[0]
        times = [int(call("cuEventElapsedTime", first, event) * 1e6) for event in self._events]
        origin = now - max(times)
        for (name, args), start, end in zip(self._spans, times[::2], times[1::2], strict=True):
            tracing.add_span(name, self._track, origin + start, origin + end, **args)
        self._gpu.return_events(self._events, timed=True)
