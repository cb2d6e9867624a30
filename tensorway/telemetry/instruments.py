"""The instruments of one daemon, started and stopped together."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, Self

from tensorway.core.errors import TensorwayError
from tensorway.core.system.access import Access
from tensorway.core.system.address import Address
from tensorway.telemetry import counters, metrics, tracing
from tensorway.telemetry.chrome import Source, encode_trace
from tensorway.telemetry.ports.exposition import render_metrics
from tensorway.telemetry.ports.http import Site
from tensorway.telemetry.ports.server import Port, SocketConnection
from tensorway.telemetry.ports.trace import serve_traces
from tensorway.telemetry.recording import Recording, check_duration
from tensorway.telemetry.sampling.process import SamplingProcess
from tensorway.telemetry.sampling.sampler import chosen_interval, chosen_samplers

log = logging.getLogger(__name__)


class Children(Protocol):
    """An agent's workers. Called from any thread; none may wait long for a frozen worker."""

    def counters(self) -> Sequence[Mapping[str, Mapping[str, int]]]:
        """Each worker's latest snapshot."""

    def start_recording(self) -> None: ...

    def stop_recording(self) -> Sequence[bytes]:
        """What `tracing.stop_recording` gave in each worker; empty if it did not answer."""


class Instruments:
    """The HTTP port, the trace port and the sampling daemon, each if it was asked for.

    Samplers are for agents: unless `sample` says otherwise, they run where there are `children`.
    Once entered, `http` and `trace` are the addresses that were really bound.
    """

    def __init__(
        self,
        label: str,
        http: Address | None,
        trace: Address | None,
        access: Access,
        children: Children | None = None,
        sample: bool | None = None,
    ) -> None:
        self.label = label
        self.http = http
        self.trace = trace
        self._access = access
        self._children = children
        self._sample = children is not None if sample is None else sample
        self._sampling: SamplingProcess | None = None
        self._one_trace = threading.Lock()
        self._closing = threading.Event()
        self._running = contextlib.ExitStack()

    def __enter__(self) -> Self:
        metrics.registry()  # made now, and not in the middle of the first transfer
        with contextlib.ExitStack() as stack:
            if self.http is not None:
                site = Site(self._access, self.wait_counters, self._metrics)
                self.http = self._listen(stack, self.http, "the HTTP port", site.serve)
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
        """Blocks for that long. The result is for `Recording.unpack`."""
        seconds = check_duration(duration_ms) / 1000
        if not self._one_trace.acquire(blocking=False):
            raise TensorwayError(f"{self.label} is already recording a trace")
        try:
            return self._record(seconds)
        finally:
            self._one_trace.release()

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
        if silent := processes.count(b""):
            recording.notes.append(f"{silent} of its workers did not answer")
        return recording.pack(filter(None, processes))

    def _listen(
        self,
        stack: contextlib.ExitStack,
        address: Address,
        what: str,
        serve: Callable[[SocketConnection], object],
    ) -> Address:
        self._access.check_listen(address.host, what)
        port = Port(address, what, serve)
        stack.callback(port.close)
        log.info("%s is open", what, extra={"address": str(port.address)})
        return port.address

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

    def _serve_traces(self, connection: SocketConnection) -> None:
        serve_traces(connection, self._access, self._chrome_trace)

    def _chrome_trace(self, duration_ms: float) -> str:
        recording = Recording.unpack(self.record(duration_ms))
        return "".join(encode_trace([Source(self.label, recording)]))
