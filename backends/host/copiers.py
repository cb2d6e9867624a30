"""Shares the machine's cores among the local copies of all runs.

`HostRun` cuts a large local copy into slices and hands them to the pool. A slice must never wait
for anything, because the number of threads is limited.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tensorway.backends.threads import Task, ThreadPool
from tensorway.core.system.cgroups import usable_cpus

# On a large machine, memory bandwidth runs out long before the cores do.
MAX_COPIERS = 32


@dataclass(eq=False)
class _SlicedCopy:
    slices: Iterator[Task]
    finished: Callable[[], None]
    running: int = 0
    is_drained: bool = False


class CopierPool:
    """Takes a slice from each copy in turn, so a small copy never waits behind a large one."""

    def __init__(self, threads: ThreadPool) -> None:
        self.count = min(usable_cpus(), MAX_COPIERS)
        self._threads = threads
        self._lock = threading.Lock()
        self._copies: deque[_SlicedCopy] = deque()
        self._working = 0

    def share(self, slices: Iterator[Task], most: int, finished: Callable[[], None]) -> None:
        """Runs the slices on up to `most` threads, the calling one included. No slice may raise.

        It may return before they have all run. `finished` is called after the last.
        """
        with self._lock:
            self._copies.appendleft(_SlicedCopy(slices, finished))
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
                if not self._copies:
                    self._working -= 1
                    return
                copy = self._copies.popleft()
                copy.running += 1
                if task := next(copy.slices, None):
                    self._copies.append(copy)
                else:
                    copy.is_drained = True
            if task:
                task()
            with self._lock:
                copy.running -= 1
                is_last = copy.is_drained and not copy.running
            if is_last:
                copy.finished()
