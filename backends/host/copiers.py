"""Shares the cores among the copies that wait for nothing."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tensorway.backends.threads import Task, ThreadPool

# Memory is saturated long before a large machine's cores are.
MAX_COPIERS = 32


@dataclass(eq=False)
class _Job:
    slices: Iterator[Task]
    finished: Callable[[], None]
    running: int = 0
    is_drained: bool = False


class Copiers:
    """Runs take turns slice by slice, so a small one never waits behind a large one."""

    def __init__(self, threads: ThreadPool) -> None:
        self.count = min(len(os.sched_getaffinity(0)), MAX_COPIERS)
        self._threads = threads
        self._lock = threading.Lock()
        self._jobs: deque[_Job] = deque()
        self._working = 0

    def share(self, slices: Iterator[Task], most: int, finished: Callable[[], None]) -> None:
        """Work on the slices here, with up to `most` threads in all. No slice may raise."""
        with self._lock:
            self._jobs.appendleft(_Job(slices, finished))
            wanted = min(most, self.count - self._working)
            self._working += wanted
        for _ in range(wanted - 1):
            try:
                self._threads.submit(self._work)
            except RuntimeError:
                with self._lock:
                    self._working -= 1
        if wanted:
            self._work()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._working -= 1
                    return
                job = self._jobs.popleft()
                job.running += 1
                if task := next(job.slices, None):
                    self._jobs.append(job)
                else:
                    job.is_drained = True
            if task:
                task()
            with self._lock:
                job.running -= 1
                is_last = job.is_drained and not job.running
            if is_last:
                job.finished()
