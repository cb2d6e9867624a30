"""Ends communicators on one thread, because NCCL's abort may block or never return.

An abort has two halves. The first stops the communicator's kernels, and is quick. The second frees
its memory, and waits for every kernel on the GPU, even one that is stuck on another dead peer.
Inside an NCCL group only the first half happens at once. So this thread keeps a group open, and
ends it when the pool says that the GPU has no NCCL work left.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from tensorway.backends.gpu.nccl.communicator import NCCL_LOCK, Communicator, load_nccl


class Aborter:
    def __init__(self, bind: Callable[[], None]) -> None:
        self._bind = bind
        self._tasks: SimpleQueue[tuple[Communicator | None, threading.Event]] = SimpleQueue()
        self._queued_at: deque[float] = deque()  # one time for each task that has not ended
        self.unfreed = 0  # communicators that have been stopped, but still hold their memory
        threading.Thread(target=self._serve, name="nccl-abort", daemon=True).start()

    def abort(self, communicator: Communicator) -> threading.Event:
        """Returns an event that is set once the communicator can launch nothing more."""
        return self._queue(communicator)

    def free(self) -> None:
        """Frees the stopped communicators. Post nothing more until `is_busy` is False."""
        self._queue(None)

    @property
    def is_busy(self) -> bool:
        return bool(self._queued_at)

    @property
    def busy_seconds(self) -> float:
        try:
            return time.monotonic() - self._queued_at[0]
        except IndexError:
            return 0.0

    def _queue(self, communicator: Communicator | None) -> threading.Event:
        self._queued_at.append(time.monotonic())
        self._tasks.put((communicator, done := threading.Event()))
        return done

    def _serve(self) -> None:
        self._bind()
        nccl = load_nccl()
        while True:
            communicator, done = self._tasks.get()
            with NCCL_LOCK:
                if communicator:
                    if not self.unfreed:
                        nccl.groupStart()
                    communicator.abort()
                    self.unfreed += 1
                elif self.unfreed:
                    # The communicators are gone whatever it reports. KeyError is how CuPy reports
                    # a status that it has no name for.
                    with contextlib.suppress(KeyError, nccl.NcclError):
                        nccl.groupEnd()
                    self.unfreed = 0
            self._queued_at.popleft()
            done.set()
