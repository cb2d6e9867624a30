"""Starts and stops a daemon's HTTP port, trace port and sampling daemon, and records its traces.

The coordinator and each agent keep one `Instruments` open while they run. A daemon records only one
trace at a time.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, Self

from tensorway.core.errors import TensorwayError
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import Address
from tensorway.telemetry import counters, metrics, tracing
from tensorway.telemetry.chrome import DaemonRecording, encode_trace
from tensorway.telemetry.ports.exposition import render_metrics
from tensorway.telemetry.ports.http import HttpRoutes
from tensorway.telemetry.ports.server import BoundedServer, CallerConnection
from tensorway.telemetry.ports.trace import serve_traces
from tensorway.telemetry.recording import Recording, check_duration
from tensorway.telemetry.sampling.process import SamplingProcess
from tensorway.telemetry.sampling.sampler import chosen_interval, chosen_samplers

log = logging.getLogger(__name__)


class WorkerTelemetry(Protocol):
    """How `Instruments` reaches an agent's workers.

    Any thread may call these methods, and none of them may wait long for a frozen worker.
    """

    def counters(self) -> Sequence[Mapping[str, Mapping[str, int]]]:
        """Returns the latest wait counters that each worker has reported."""

    def start_recording(self) -> None: ...

    def stop_recording(self) -> Sequence[bytes]:
        """Returns each worker's result of `tracing.stop_recording`, or b"" if it did not answer."""


class Instruments:
    """A context manager that opens each port that has an address, and starts the sampling daemon.

    By default only an agent samples, which is a daemon that has `children`. Pass `sample` to
    override that. After entry, `http` and `trace` are the addresses that were bound, so a port of 0
    has been replaced by the real one.
    """

    def __init__(
        self,
        label: str,
        http: Address | None,
        trace: Address | None,
        access: Credentials,
        children: WorkerTelemetry | None = None,
        sample: bool | None = None,
    ) -> None:
        self.label = label
        self.http = http
        self.trace = trace
        self._access = access
        self._children = children
        self._sample = children is not None if sample is None else sample
        self._sampling: SamplingProcess | None = None
        self._trace_lock = threading.Lock()
        self._closing = threading.Event()
        self._running = contextlib.ExitStack()

    def __enter__(self) -> Self:
        # Load prometheus-client now, so that the first transfer does not pay for it.
        metrics.registry()
        with contextlib.ExitStack() as stack:
            if self.http is not None:
                routes = HttpRoutes(self._access, self.wait_counters, self._metrics)
                self.http = self._listen(stack, self.http, "the HTTP port", routes.serve)
            if self.trace is not None:
                self.trace = self._listen(stack, self.trace, "the trace port", self._serve_traces)
            if self._sample:
                self._start_sampling(stack)
            self._running = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._running.close()

    def wait_counters(self) -> counters.Snapshot:
        workers = self._children.counters() if self._children is not None else ()
        return counters.merge([counters.snapshot(), *workers])

    def record(self, duration_ms: float) -> bytes:
        """Records a trace, blocking for its duration, and returns the encoded `Recording`."""
        seconds = check_duration(duration_ms) / 1000
        if not self._trace_lock.acquire(blocking=False):
            raise TensorwayError(f"{self.label} is already recording a trace")
        try:
            return self._record(seconds)
        finally:
            self._trace_lock.release()

    def _record(self, seconds: float) -> bytes:
        recording = Recording(time.monotonic_ns(), 0)
        processes: list[bytes] = []
        with contextlib.ExitStack() as stack:
            tracing.start_recording()
            stack.callback(lambda: processes.append(tracing.stop_recording()))
            if (children := self._children) is not None:
                children.start_recording()
                stack.callback(lambda: processes.extend(children.stop_recording()))
            if self._sampling is not None:
                stack.enter_context(self._sampling.recording_into(recording))
            if self._closing.wait(seconds):
                recording.notes.append("cut short, because the daemon is stopping")
            recording.end_ns = time.monotonic_ns()
            for name, values in self.wait_counters().items():
                if values["active_count"]:
                    recording.active_waits[name] = values["active_count"]
        if unanswered := processes.count(b""):
            recording.notes.append(f"{unanswered} of its workers did not answer")
        return recording.encode(filter(None, processes))

    def _listen(
        self,
        stack: contextlib.ExitStack,
        address: Address,
        what: str,
        serve: Callable[[CallerConnection], object],
    ) -> Address:
        self._access.check_listen(address.host, what)
        server = BoundedServer(address, what, serve)
        stack.callback(server.close)
        log.info("%s is open", what, extra={"address": str(server.address)})
        return server.address

    def _start_sampling(self, stack: contextlib.ExitStack) -> None:
        if not (samplers := chosen_samplers()):
            return
        try:
            self._sampling = SamplingProcess(samplers, chosen_interval())
        except OSError as error:
            log.warning("the sampling daemon could not start: %s; going on without it", error)
        else:
            stack.callback(self._sampling.close)

    def _metrics(self) -> bytes:
        return render_metrics(self.wait_counters(), self._sampling)

    def _serve_traces(self, connection: CallerConnection) -> None:
        serve_traces(connection, self._access, self._chrome_trace)

    def _chrome_trace(self, duration_ms: float) -> str:
        recording = Recording.decode(self.record(duration_ms))
        return "".join(encode_trace([DaemonRecording(self.label, recording)]))
