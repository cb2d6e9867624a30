"""Ways for threads and tasks to wait for each other that Ctrl-C cannot break.

Python can raise `KeyboardInterrupt` almost anywhere in the main thread. `threading.Event` and
`concurrent.futures.Future` take their locks in Python code, so an interrupt can leave one locked,
and the thread that reads the agent's replies would then stop for good.
"""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Latch:
    """Something that happens once. It has no lock, and `set` may be repeated."""

    def __init__(self) -> None:
        self._is_set = False
        self._waiters: set[Callable[[None], object]] = set()

    def done(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        for wake in self._waiters.copy():
            wake(None)

    def wait(self, timeout: float | None) -> bool:
        """Return whether it has happened, after waiting up to `timeout` seconds."""
        if not self._is_set:
            woken: queue.SimpleQueue[None] = queue.SimpleQueue()
            self._waiters.add(wake := woken.put)
            try:
                if not self._is_set:
                    woken.get(timeout=timeout)
            except queue.Empty:
                pass
            finally:
                self._waiters.discard(wake)
        return self._is_set

    async def wait_async(self, timeout: float | None) -> bool:
        import asyncio

        def wake(_: None) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(woken.set)

        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        self._waiters.add(wake)
        try:
            if not self._is_set:
                async with asyncio.timeout(timeout):
                    await woken.wait()
        except TimeoutError:
            pass
        finally:
            self._waiters.discard(wake)
        return self._is_set


class Background(Latch, Generic[T]):
    """Runs a function on a new thread, which no signal interrupts. It is done when that ends."""

    def __init__(self, function: Callable[[], T]) -> None:
        super().__init__()
        self._error: BaseException | None = None
        threading.Thread(target=self._run, args=(function,), daemon=True).start()

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._value

    def _run(self, function: Callable[[], T]) -> None:
        try:
            self._value = function()
        except BaseException as error:
            self._error = error
        self.set()


def call_locked(lock: "threading.RLock", function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` with the lock held. The calling thread must not hold it already.

    `with lock:` is not enough under a debugger or any other trace function, because an interrupt
    can then also come between the block's last statement and the release.
    """
    try:
        lock.acquire()
        result = function(*arguments)
        lock.release()
    except BaseException:
        with contextlib.suppress(RuntimeError):  # this thread does not hold it
            lock.release()
        raise
    return result
