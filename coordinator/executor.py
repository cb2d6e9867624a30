"""The Executor: the one thread that touches the Planner and the registries.

The Handler posts tasks from its event loop. The Executor runs them in order, and then lets the
scheduler start what has become possible. It never waits on the network, so nothing that it owns
needs a lock.
"""

import contextlib
import logging
import queue
import threading

from tensorway.coordinator.state import CoordinatorState
from tensorway.coordinator.tasks import (
    ExecutorTask,
    Stop,
)
from tensorway.core.cluster.topology import Uplink
from tensorway.core.deadlines import Deadlines
from tensorway.telemetry.counters import wait_counter

log = logging.getLogger(__name__)

_QUEUE = wait_counter("executor.queue")
_TASKS_PER_PASS = 1024


class Executor:
    def __init__(self, deadlines: Deadlines, uplinks: tuple[Uplink, ...] = ()) -> None:
        self._deadlines = deadlines
        self._uplinks = uplinks
        self._tasks: queue.SimpleQueue[tuple[ExecutorTask, int]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="executor", daemon=True)

    @property
    def backlog(self) -> int:
        return self._tasks.qsize()

    def start(self) -> None:
        self._thread.start()

    def post(self, task: ExecutorTask) -> None:
        """Queues a task. Any thread may call this."""
        self._tasks.put((task, _QUEUE.begin()))

    def stop(self) -> None:
        self.post(Stop())
        self._thread.join(self._deadlines.total)

    def _run(self) -> None:
        # Made here, so that no other thread ever holds a reference.
        state = CoordinatorState(self._deadlines, self._uplinks, self.post)
        with contextlib.closing(state):
            while self._work_through_queue(state):
                try:
                    state.schedule()
                except Exception:
                    log.exception("scheduling failed")

    def _work_through_queue(self, state: CoordinatorState) -> bool:
        """Runs every queued task, so that pulls which arrive together are planned together.

        Returns False once it is told to stop.
        """
        for _ in range(_TASKS_PER_PASS):
            task, queued_at = self._tasks.get()
            _QUEUE.end(queued_at)
            if isinstance(task, Stop):
                return False
            try:
                state.execute(task)
            except Exception:
                log.exception("a task failed", extra={"task": type(task).__name__})
            if self._tasks.empty():
                break
        return True
