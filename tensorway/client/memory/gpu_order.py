"""Waits for the GPU work that the user has queued on their arrays.

A worker is another process, and knows nothing of the user's CUDA streams. So before the client lets
a worker read or write GPU memory, it waits here until the user's kernels have finished.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

from tensorway.client.rpc.calls import DEFAULT_TIMEOUT
from tensorway.client.view import View, is_cupy, is_torch
from tensorway.core.errors import InputError, WaitTimeoutError
from tensorway.memory.cuda import device_uuid
from tensorway.memory.cuda_driver import (
    DEFAULT_STREAM,
    CudaError,
    Event,
    is_idle,
    on_device,
    poll,
    relaxed_capture_mode,
)


def current_stream(array: Any) -> int:
    """Return the CUDA stream on which this thread queues work for `array`."""
    if is_torch(array):
        return int(sys.modules["torch"].cuda.current_stream(array.device).cuda_stream)
    if is_cupy(array):
        return int(sys.modules["cupy"].cuda.get_current_stream(array.device.id).ptr)
    return int(array.__cuda_array_interface__.get("stream") or DEFAULT_STREAM)


def mark_queued_work(views: Iterable[View]) -> Callable[[], None] | None:
    """Return a function that waits for the work queued so far, or None if there is none."""
    on_gpu = [view for view in views if view.on_gpu and 0 not in view.extent]
    if not on_gpu:
        return None
    uuid, streams = device_uuid(on_gpu[0].address), _streams_of([view.data for view in on_gpu])
    with on_device(uuid):
        # Skip idle streams, because an event costs a round trip to the GPU even on those.
        events = [Event(uuid, stream) for stream in streams if not is_idle(stream)]

    def wait() -> None:
        for event in events:
            event.wait(DEFAULT_TIMEOUT)

    return wait if events else None


def _streams_of(arrays: list[Any]) -> set[int]:
    """Return the current streams of the arrays.

    torch and CuPy each have one current stream, so one array of each type is enough to ask. Any
    other array may name a stream of its own.
    """
    samples = {type(array): array for array in arrays}
    others = {kind for kind, array in samples.items() if not (is_torch(array) or is_cupy(array))}
    asked = [*samples.values(), *(array for array in arrays if type(array) in others)]
    return set(map(current_stream, asked))


def finish_queued_work(views: Iterable[View]) -> None:
    if (wait := mark_queued_work(views)) is not None:
        wait()


def waiter_for(event: Any, stop: Callable[[], bool] = lambda: False) -> Callable[[], None]:
    """Return a function that waits for a torch or CuPy event, or until `stop` returns true.

    It polls, because the events' own waits have no timeout.
    """
    # CuPy's `done` is a bool. Refuse a future, whose `done` is a method and so always true.
    if not (hasattr(event, "query") or isinstance(getattr(event, "done", None), bool)):
        raise InputError(f"event must be a torch or CuPy event, not {type(event).__name__}")

    query = getattr(event, "query", lambda: event.done)

    def wait() -> None:
        with contextlib.ExitStack() as stack:
            # A set on the host may be in a process that has no CUDA driver.
            with contextlib.suppress(CudaError):
                stack.enter_context(relaxed_capture_mode())
            if not poll(lambda: stop() or query(), DEFAULT_TIMEOUT):
                raise WaitTimeoutError("a GPU event never completed")

    return wait
