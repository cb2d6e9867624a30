"""Times a step's work on the GPU with CUDA events, while a trace is being recorded."""

from time import monotonic_ns
from typing import Any

from tensorway.backends.gpu.device.gpu import CudaDevice, CudaStream
from tensorway.memory.cuda_driver import call
from tensorway.telemetry import tracing


class Spans:
    """The interface that steps call. This base class records nothing, for when tracing is off."""

    def begin(self, stream: CudaStream) -> None:
        pass

    def end(self, stream: CudaStream, name: str, size: int, **args: object) -> None:
        pass

    def report(self) -> None:
        """Adds the spans to the trace. Call it as soon as all their work is seen to be complete."""


NO_SPANS = Spans()


class TimedSpans(Spans):
    def __init__(self, gpu: CudaDevice, track: str, **args: object) -> None:
        self._gpu, self._track, self._args = gpu, track, args
        self._events: list[Any] = []  # each span's start and end in turn
        self._spans: list[tuple[str, dict[str, object]]] = []

    def begin(self, stream: CudaStream) -> None:
        self._events.append(self._gpu.record(stream, timed=True))

    def end(self, stream: CudaStream, name: str, size: int, **args: object) -> None:
        self.begin(stream)
        self._spans.append((name, {**self._args, "bytes": size, **args}))

    def report(self) -> None:
        # Events give only relative times. To put them on the host's clock, assume that the last one
        # happened just now.
        now, first = monotonic_ns(), self._events[0]
        times = [int(call("cuEventElapsedTime", first, event) * 1e6) for event in self._events]
        origin = now - max(times)
        for (name, args), start, end in zip(self._spans, times[::2], times[1::2], strict=True):
            tracing.add_span(name, self._track, origin + start, origin + end, **args)
        self._gpu.return_events(self._events, timed=True)
