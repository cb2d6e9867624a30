"""The one thread that queues the runs' work on a GPU.

It loops over the runs and the control connections of the GPU pairs. It polls CUDA events instead of
waiting for the GPU, so one stuck run does not stop the others. Other threads reach it through
`call_soon`.
"""

import logging
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable

from tensorway.backends.gpu.device.gpu import CudaDevice
from tensorway.backends.gpu.nccl.pool import PairPool
from tensorway.backends.gpu.run import GpuContext, GpuRun
from tensorway.backends.gpu.steps.slice_size import SMALLEST_ON_A_GPU, SliceSizer
from tensorway.backends.interface import BackendConfig
from tensorway.backends.threads import ThreadPool
from tensorway.backends.transport import DataTransport
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.errors import CancelledError
from tensorway.core.plans.run import RunResult

_CHECK_SECONDS = 0.05
_LONGEST_POLL = 0.001

log = logging.getLogger(__name__)


class GpuEngine:
    def __init__(
        self, gpu: CudaDevice, device: DeviceId, config: BackendConfig, transport: DataTransport
    ) -> None:
        self._gpu = gpu
        self._poller = select.epoll()
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poller.register(self._wakeup, select.EPOLLIN)
        self._calls: deque[Callable[[], None]] = deque()
        timeout = config.link_timeout
        self._pairs = PairPool(gpu, device, transport, timeout, self._poller, self.call_soon)
        self.context = GpuContext(
            self._pairs,
            transport,
            ThreadPool("gpu"),
            SliceSizer(SMALLEST_ON_A_GPU),
            timeout,
            self.call_soon,
        )
        self._runs: dict[GpuRun, Callable[[RunResult], None]] = {}
        self._dirty_at = self._checked_at = time.monotonic()
        self._is_closing = False
        self._thread = threading.Thread(target=self._serve, name="gpu-engine", daemon=True)
        self._thread.start()

    def call_soon(self, function: Callable[[], None]) -> None:
        """Runs a function on the engine's thread. Any thread may call this."""
        self._calls.append(function)
        os.eventfd_write(self._wakeup, 1)

    def add(self, active: GpuRun, done: Callable[[RunResult], None]) -> None:
        self.call_soon(lambda: self._runs.__setitem__(active, done))

    def close(self, timeout: float) -> bool:
        """Fails every run, and returns whether the GPU and NCCL stopped within `timeout`."""
        self.call_soon(self._stop)
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _stop(self) -> None:
        self._is_closing = True
        for active in self._runs:
            active.state.fail(CancelledError("the worker is stopping"))
        self._pairs.close()

    def _serve(self) -> None:
        try:
            self._gpu.bind()
            while self._runs or not self._is_closing or self._pairs.is_busy or self._calls:
                self._poll_once()
        except BaseException:
            # A CUDA fault ruins the whole context, and a hung abort ruins NCCL. Only the end of the
            # process proves that the GPU has stopped writing. The agent then fails the transfers
            # and starts another worker.
            log.critical("the GPU failed, so its worker stops", exc_info=True)
            os._exit(1)

    def _poll_once(self) -> None:
        pairs = self._pairs
        for active in [active for active in self._runs if active.advance()]:
            self._end(active)
        is_blocked = pairs.write()  # before posting, so that the peer can post at the same time
        pairs.post()
        now = time.monotonic()
        if now - self._checked_at > _CHECK_SECONDS:
            self._checked_at = now
            pairs.check()
        self._wait(self._poll_timeout(now, is_blocked))

    def _end(self, active: GpuRun) -> None:
        done, outcome = self._runs.pop(active), active.end()
        self._pairs.write()
        try:
            done(outcome)
        except Exception:
            log.exception("reporting the end of a run failed")
        self._pairs.evict_idle()
        # Freeing would wait for a pair that is connecting, which only this thread can give up.
        if not (self._runs or self._pairs.is_busy):
            self._gpu.trim()

    def _poll_timeout(self, now: float, is_blocked: bool) -> float | None:
        """Returns how long the loop may sleep, or None to sleep until it is woken.

        The GPU cannot wake this thread. So while it is busy, the thread sleeps for a fraction of
        the time since the last progress.
        """
        if any(active.state.dirty for active in self._runs):
            self._dirty_at = now
            return 0
        busy = self._pairs.is_busy or any(active.is_waiting_for_gpu for active in self._runs)
        if busy or is_blocked or any(batch.is_agreed for batch in self._pairs.order.pending):
            return min((now - self._dirty_at) / 8, _LONGEST_POLL)
        if self._runs:
            return _CHECK_SECONDS
        return 0 if self._is_closing else None

    def _wait(self, seconds: float | None) -> None:
        if seconds and seconds <= _LONGEST_POLL:  # epoll counts in whole milliseconds
            select.select([self._poller], [], [], seconds)
            seconds = 0
        for descriptor, _ in self._poller.poll(seconds):
            if descriptor == self._wakeup:
                os.eventfd_read(descriptor)
            else:
                self._pairs.read(descriptor)
        while self._calls:
            self._calls.popleft()()
