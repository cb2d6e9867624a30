"""The one thread that gives a GPU its work. It polls events, and never waits for the GPU."""

import logging
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable

from tensorway.backends.gpu.device.gpu import Gpu
from tensorway.backends.gpu.nccl.pairs import Links
from tensorway.backends.gpu.running import Resources, Running
from tensorway.backends.gpu.steps.pace import SMALLEST_ON_A_GPU, Pace
from tensorway.backends.interface import BackendConfig
from tensorway.backends.tcp.transport import Transport
from tensorway.backends.threads import ThreadPool
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.errors import CancelledError
from tensorway.core.plans.run import Outcome

_CHECK_SECONDS = 0.05
_LONGEST_POLL = 0.001

log = logging.getLogger(__name__)


class Engine:
    def __init__(
        self, gpu: Gpu, device: DeviceId, config: BackendConfig, transport: Transport
    ) -> None:
        self._gpu = gpu
        self._poller = select.epoll()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poller.register(self._bell, select.EPOLLIN)
        self._calls: deque[Callable[[], None]] = deque()
        timeout = config.link_timeout
        self._links = Links(gpu, device, transport, timeout, self._poller, self.call_soon)
        self.resources = Resources(
            self._links,
            transport,
            ThreadPool("gpu"),
            Pace(SMALLEST_ON_A_GPU),
            timeout,
            self.call_soon,
        )
        self._runs: dict[Running, Callable[[Outcome], None]] = {}
        self._stirred_at = self._checked_at = time.monotonic()
        self._is_closing = False
        self._aborts: list[threading.Thread] = []
        self._thread = threading.Thread(target=self._serve, name="gpu-engine", daemon=True)
        self._thread.start()

    def call_soon(self, function: Callable[[], None]) -> None:
        """From any thread."""
        self._calls.append(function)
        os.eventfd_write(self._bell, 1)

    def add(self, running: Running, done: Callable[[Outcome], None]) -> None:
        self.call_soon(lambda: self._runs.__setitem__(running, done))

    def close(self, timeout: float) -> bool:
        """Whether the GPU and NCCL have stopped in time."""
        deadline = time.monotonic() + timeout
        self.call_soon(self._stop)
        self._thread.join(timeout)
        for abort in self._aborts:
            abort.join(max(deadline - time.monotonic(), 0))
        self.resources.threads.close()
        return not any(thread.is_alive() for thread in (self._thread, *self._aborts))

    def _stop(self) -> None:
        self._is_closing = True
        for running in self._runs:
            running.state.fail(CancelledError("the worker is stopping"))
        self._aborts = self._links.close()

    def _serve(self) -> None:
        try:
            self._gpu.bind()
            while self._runs or not self._is_closing:
                self._turn_once()
        except BaseException:
            # A fault spoils the whole CUDA context, and only the end of the process proves that
            # the GPU has stopped writing. The agent fails the transfers and starts another worker.
            log.critical("the GPU failed, so its worker stops", exc_info=True)
            os._exit(1)

    def _turn_once(self) -> None:
        links = self._links
        for running in [running for running in self._runs if running.advance()]:
            self._end(running)
        is_blocked = links.write()  # first, so that the peer can post while we do
        links.turns.post()
        now = time.monotonic()
        if now - self._checked_at > _CHECK_SECONDS:
            self._checked_at = now
            links.check()
        self._wait(self._patience(now, is_blocked))

    def _end(self, running: Running) -> None:
        done, outcome = self._runs.pop(running), running.end()
        self._links.write()
        try:
            done(outcome)
        except Exception:
            log.exception("reporting the end of a run failed")
        self._links.shed()
        if not self._runs:
            self._gpu.trim()

    def _patience(self, now: float, is_blocked: bool) -> float | None:
        if any(running.state.is_stirred for running in self._runs):
            self._stirred_at = now
            return 0
        busy = any(running.is_waiting_for_gpu for running in self._runs)
        if busy or is_blocked or any(turn.is_agreed for turn in self._links.turns.pending):
            return min((now - self._stirred_at) / 8, _LONGEST_POLL)
        if self._runs:
            return _CHECK_SECONDS
        return 0 if self._is_closing else None

    def _wait(self, seconds: float | None) -> None:
        if seconds and seconds <= _LONGEST_POLL:  # epoll counts in whole milliseconds
            select.select([self._poller], [], [], seconds)
            seconds = 0
        for descriptor, _ in self._poller.poll(seconds):
            if descriptor == self._bell:
                os.eventfd_read(descriptor)
            else:
                self._links.read(descriptor)
        while self._calls:
            self._calls.popleft()()
