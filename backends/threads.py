"""A pool of reusable threads, on which both backends run work that may block.

`concurrent.futures.ThreadPoolExecutor` does not fit, for three reasons. When the system refuses a
new thread, its `submit` raises but leaves the task queued, so a lane could write to memory after
its run had been reported as failed. It keeps every thread until it is shut down, and one wide plan
can need hundreds. And the interpreter waits for its threads at exit, even for one that is stuck.
"""

import logging
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

MAX_IDLE_THREADS = 64
IDLE_SECONDS = 60.0

log = logging.getLogger(__name__)

Task = Callable[[], object]


class ThreadPool:
    """Starts every task at once. Lanes wait for each other, so queueing one could deadlock."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._idle: list[SimpleQueue[Task | None]] = []
        self._closed = False

    def submit(self, task: Task) -> None:
        """Raises RuntimeError, and never runs the task, if the system refuses a new thread."""
        with self._lock:
            inbox = self._idle.pop() if self._idle else None
        if inbox is None:
            inbox = SimpleQueue()
            threading.Thread(target=self._work, args=(inbox,), name=self._name, daemon=True).start()
        inbox.put(task)

    def close(self) -> None:
        """Ends the idle threads now, and each busy thread when its task ends."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().put(None)

    def _work(self, inbox: "SimpleQueue[Task | None]") -> None:
        task = inbox.get()
        while task is not None:
            try:
                task()
            except Exception:
                log.exception("a task of %s failed", self._name)
            del task  # an idle thread must not keep the task's tables or memory alive
            task = self._next(inbox)

    def _next(self, inbox: "SimpleQueue[Task | None]") -> Task | None:
        with self._lock:
            if self._closed or len(self._idle) >= MAX_IDLE_THREADS:
                return None
            self._idle.append(inbox)
        try:
            return inbox.get(timeout=IDLE_SECONDS)
        except Empty:
            with self._lock:
                if inbox in self._idle:
                    self._idle.remove(inbox)
                    return None
            return inbox.get()  # `submit` chose this thread just as its wait timed out
