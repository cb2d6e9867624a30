"""Threads that are reused, for work that may block."""

import logging
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

MAX_IDLE_THREADS = 64
IDLE_SECONDS = 60.0

log = logging.getLogger(__name__)

Task = Callable[[], object]


class ThreadPool:
    """Every task starts at once. Lanes wait for each other, so one left in a queue would hang."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._idle: list[SimpleQueue[Task | None]] = []
        self._closed = False

    def submit(self, task: Task) -> None:
        """Raises RuntimeError if the system has no thread to give."""
        with self._lock:
            inbox = self._idle.pop() if self._idle else None
        if inbox is None:
            inbox = SimpleQueue()
            threading.Thread(target=self._work, args=(inbox,), name=self._name, daemon=True).start()
        inbox.put(task)

    def close(self) -> None:
        """Threads end as they fall idle."""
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
            del task  # an idle thread must keep no table or memory alive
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
            return inbox.get()  # it was chosen just as its time ran out
