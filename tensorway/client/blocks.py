"""`Block`, the object that `write` and `read` return, for both `with` and `async with`.

What a block does is written once, as a generator that yields each thing it must wait for. `with`
then waits by blocking the thread, and `async with` by suspending the task. However the block ends,
its lock is released.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from tensorway.client.rpc.waiting import Latch
from tensorway.core.errors import InputError

T = TypeVar("T")


class Wait(NamedTuple):
    """Resume the generator once `latch` is set, or after `timeout` seconds."""

    latch: Latch
    timeout: float | None
    # If false, a task that is cancelled meanwhile still waits, and stops only afterwards.
    cancellable: bool = True


class Body(NamedTuple):
    """Run the user's code with `value`. The generator is then sent whether that code succeeded."""

    value: Any


Actions = Generator[Wait | Body, Any, T]


class Releasable(Protocol):
    def release(self) -> None:
        """Give up whatever is held or awaited. It may be called repeatedly."""


class _WatchedExit:
    """Decorates `__exit__` or `__aexit__`, so that a block notices if it is skipped.

    An interrupt can come before the method's first line, where no `try` can catch it. But a `with`
    statement looks the method up before it enters the block, and drops it however the block ends.
    So each lookup gives a new object, and the lock is released when that object is freed.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, block: "Block[Any] | None", owner: object = None) -> Callable[..., Any]:
        if block is None:
            return self._method
        # Not a bound method, which Python frees just before it makes the call.
        bound = functools.partial(self._method, block)
        block._exit_method = weakref.ref(bound)
        return bound


class Block(Generic[T]):
    """A `write` or `read` block. Enter it once, with `with` or `async with`."""

    def __init__(self, start: Callable[[bool], tuple[Actions[None], Releasable]]) -> None:
        """`start` is told whether the block is entered by `async with`."""
        self._start = start
        self._exit_method: Callable[[], object] = lambda: None
        self._guard: weakref.finalize[..., Any] | None = None

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """As a decorator, it runs each call of the function inside a new block."""

        @functools.wraps(function)
        def inside(*arguments: Any, **keywords: Any) -> Any:
            with Block[T](self._start):
                return function(*arguments, **keywords)

        return inside

    def __enter__(self) -> T:
        self._begin(is_async=False)
        try:
            return self._run(None)
        except BaseException:
            self._end()
            raise

    @_WatchedExit
    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self._run(kind is None)
        finally:
            self._end()

    async def __aenter__(self) -> T:
        self._begin(is_async=True)
        try:
            return await self._run_async(None)
        except BaseException:
            self._end()
            raise

    @_WatchedExit
    def __aexit__(self, kind: type[BaseException] | None, *_: object) -> Coroutine[Any, Any, None]:
        try:
            # The statement drops this method before it awaits the result, so watch that instead.
            return self._release_with(self._leave_async(kind is None))
        except BaseException:
            self._end()
            raise

    async def _leave_async(self, succeeded: bool) -> None:
        try:
            await self._run_async(succeeded)
        finally:
            self._end()

    def _begin(self, is_async: bool) -> None:
        if self._guard is not None:
            raise InputError("this block has been entered before: call write or read again")
        self._actions, self._lock = self._start(is_async)
        # `ExitStack` and others look the method up on the class, and keep the block itself.
        self._release_with(self._exit_method() or self)

    def _release_with(self, watched: Any) -> Any:
        """Release the lock when `watched` is freed, and no longer when anything else is."""
        previous, self._guard = self._guard, weakref.finalize(watched, self._lock.release)
        self._guard.atexit = False
        if previous is not None:
            previous.detach()
        return watched

    def _end(self) -> None:
        self._lock.release()
        if self._guard is not None:
            self._guard.detach()

    def _advance(self, sent: bool | None) -> Wait | Body:
        try:
            return self._actions.send(sent)
        except StopIteration:
            return Body(None)

    def _run(self, sent: bool | None) -> Any:
        """Run the generator up to the user's code, or to its end."""
        while isinstance(action := self._advance(sent), Wait):
            action.latch.wait(action.timeout)
        return action.value

    async def _run_async(self, sent: bool | None) -> Any:
        import asyncio

        while isinstance(action := self._advance(sent), Wait):
            try:
                await action.latch.wait_async(action.timeout)
            except asyncio.CancelledError:
                while not (action.cancellable or action.latch.done()):
                    with contextlib.suppress(asyncio.CancelledError):
                        await action.latch.wait_async(action.timeout)
                raise
        return action.value
