"""The lock that one `write` or `read` block holds on its rank.

`TensorSet` makes one for each block. The agent locks the memory that it maps. With snapshots it
does not map the user's own tensors, so blocks also exclude each other within this process.

Each thing is recorded before it is taken, so that `release` is right wherever an interrupt comes.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from tensorway.client.blocks import Actions, Wait
from tensorway.client.memory.attachment import Attachment
from tensorway.client.rpc.calls import DEFAULT_TIMEOUT, Call
from tensorway.client.rpc.connection import AgentConnection
from tensorway.client.rpc.waiting import Background, Latch, call_locked
from tensorway.core.errors import InputError, TensorwayError, WaitTimeoutError
from tensorway.core.tensors.history import History
from tensorway.protos import local_pb2 as pb
from tensorway.protos.convert.contents import encode_history

T = TypeVar("T")

# The blocks of one rank that have claimed its tensors in this process, oldest first. Each is stored
# under a latch that is set when it gives its claim up.
Claims = dict[Latch, "BlockLock"]


class BlockLock:
    def __init__(
        self,
        connection: AgentConnection,
        attachment: Attachment,
        claims: Claims,
        writes: bool,
        is_async: bool,
    ) -> None:
        self.is_async = is_async
        self._connection, self._attachment, self._claims = connection, attachment, claims
        self._writes = writes
        self._thread, self._task = threading.get_ident(), _current_task()
        self._claim = Latch()
        self._request: Call | None = None  # for the agent's lock, until that is given back
        self._running = threading.RLock()  # held while another thread works for this block
        self._is_released = False

    def check_not_inside_write(self) -> None:
        """Refuse to wait for a write that cannot end while this block waits."""
        for other in self._claims.copy().values():
            if other._writes and other._thread == self._thread:
                label = self._attachment.options.label
                if not self.is_async or other._task is None:
                    raise InputError(f"{label} is already inside write, on this thread")
                if other._task is self._task:
                    raise InputError(f"{label} is already inside write, in this task")

    def take_in_process(self, timeout: float) -> Actions[None]:
        """Wait until no other block writes, nor reads if this one writes."""
        until = time.monotonic() + timeout
        while (rival := self._try_claim()) is not None:
            yield Wait(rival, max(until - time.monotonic(), 0))
            if not rival.done():
                verb = "write" if self._writes else "read"
                raise WaitTimeoutError(
                    f"{self._attachment.options.label} could not {verb} within {timeout:g} s: "
                    "another write or read holds it"
                )

    def take_at_agent(self, version: int | None, timeout: float) -> Actions[int]:
        """Take the agent's lock: to write `version`, or to read if that is None.

        A write returns the number of the buffer to fill (see `MappedMemory`). A read returns the
        version.
        """
        lock = pb.Lock(attachment=self._attachment.id, write=version, timeout=timeout)
        self._request = self._connection.open_call()
        self._connection.start(self._request, pb.ToAgent(lock=lock))
        # The agent enforces `timeout`, so that it never grants a lock to a client that has stopped
        # waiting. The longer wait here only guards against a silent agent.
        number = yield from _answer(
            self._request, timeout + self._connection.deadlines.total, "a lock"
        )
        if self._writes:
            self._claims[self._claim] = self
        return number

    def run(self, function: Callable[[], T]) -> Actions[T]:
        """Call a function that may be slow. Under `async with` it gets a thread of its own."""
        if not self.is_async:
            return function()
        background = Background(lambda: self._run_unless_released(function))
        # The function uses the locked memory, so the lock must be held until it has ended.
        yield Wait(background, None, cancellable=False)
        return background.result()

    def unlock(self, history: History | None = None) -> Actions[None]:
        """Give the agent's lock back. For a write, that publishes the version."""
        assert self._request is not None
        encoded = history and encode_history(history)
        message = pb.ToAgent(
            unlock=pb.Unlock(attachment=self._attachment.id, lock=self._request.id, history=encoded)
        )
        if self._writes:
            yield from _answer(
                self._connection.call(message), DEFAULT_TIMEOUT, "the end of a write"
            )
        else:
            self._connection.send(message)
        self._request = None

    def abandon(self) -> Actions[None]:
        """Give up a write, and wait until the cluster knows that it left no version."""
        if self._request is not None and self._request.done():
            with contextlib.suppress(TensorwayError):
                call = self._connection.call(pb.ToAgent(abandon=self._request.id))
                yield Wait(call, self._connection.deadlines.total)
            self._request = None

    def release(self) -> None:
        if self.is_async:
            # This waits only if Ctrl-C has cut the wait in `run` short.
            call_locked(self._running, setattr, self, "_is_released", True)
        if self._request is not None:
            self._connection.abandon(self._request)
            self._request = None
        self._drop_claim()

    def _run_unless_released(self, function: Callable[[], T]) -> T:
        with self._running:
            if self._is_released:
                raise TensorwayError("the block has ended")
            return function()

    def _try_claim(self) -> Latch | None:
        """Claim the tensors, or return the claim of a block that is in the way.

        Of two blocks that try at the same time, only the later one sees the other, so this needs
        no mutex.
        """
        self._claim = Latch()
        self._claims[self._claim] = self
        for claim, other in self._claims.copy().items():
            if other is self:
                break
            # A write inside this thread's or task's own read is deliberate, and could never wait.
            is_own_read = not other._writes and (other._thread, other._task) == (
                self._thread,
                self._task,
            )
            if (self._writes or other._writes) and not is_own_read:
                self._drop_claim()
                return claim
        return None

    def _drop_claim(self) -> None:
        self._claims.pop(self._claim, None)
        self._claim.set()


def _answer(call: Call, timeout: float, what: str) -> Actions[int]:
    yield Wait(call, timeout)
    return call.checked_reply(timeout, what).number


def _current_task() -> object:
    asyncio = sys.modules.get("asyncio")
    return asyncio.current_task() if asyncio and asyncio._get_running_loop() else None
