"""Orders a client's steps after the GPU work that its user has queued."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from tensorway.client.arrays import View
from tensorway.client.calls import DEFAULT_TIMEOUT
from tensorway.core.errors import InputError, WaitTimeoutError


def mark_queued_work(views: Iterable[View]) -> Callable[[], None] | None:
    """A function that waits for what this thread has queued so far; None on the host."""
    view = next((view for view in views if view.on_gpu and view.size), None)
    if view is None:
        return None
    from tensorway.memory import cuda

    event = cuda.record_event(cuda.device_uuid(view.address), cuda.current_stream(view.data))
    return lambda: event.wait(DEFAULT_TIMEOUT)


def finish_queued_work(views: Iterable[View]) -> None:
    if (wait := mark_queued_work(views)) is not None:
        wait()


def waiter_for(event: Any) -> Callable[[], None]:
    """For a torch or CuPy event. It polls, since their own waits have no deadline."""
    if not (hasattr(event, "query") or hasattr(event, "done")):
        raise InputError(f"event must be a torch or CuPy event, not {type(event).__name__}")

    def wait() -> None:
        until = time.monotonic() + DEFAULT_TIMEOUT
        while not (event.query() if hasattr(event, "query") else event.done):
            if time.monotonic() > until:
                raise WaitTimeoutError("a GPU event never completed")
            time.sleep(0.00005)

    return wait
