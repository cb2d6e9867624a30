"""The client's requests that are waiting for replies, and the rule for its timeouts.

The connections to the agent and to the coordinator each keep a `Calls`. Users' threads open calls,
and the connection's reading thread answers them. Each call gets exactly one reply: if the
connection ends, that reply carries the error.
"""

from collections import deque
from collections.abc import Callable
from numbers import Real
from typing import Protocol

from tensorway.client.rpc.waiting import Latch
from tensorway.core.errors import InputError, TensorwayError, WaitTimeoutError
from tensorway.core.pending import PendingRequests
from tensorway.protos.convert.values import decode_error, encode_error
from tensorway.protos.requests_pb2 import Reply, Request

DEFAULT_TIMEOUT = 600.0
_LONGEST_TIMEOUT = 365 * 86_400.0


def seconds(timeout: float | None) -> float:
    """Checks a user's timeout. None means the default, because every wait has a deadline."""
    if timeout is None:
        return DEFAULT_TIMEOUT
    if not isinstance(timeout, int | float | Real) or timeout != timeout:  # NaN
        raise InputError(f"a timeout is a number of seconds, not {timeout!r}")
    return float(min(max(timeout, 0.0), _LONGEST_TIMEOUT))


class Call(Latch):
    """One request. It is done once it has a reply, even if that reply carries an error."""

    def __init__(self) -> None:
        super().__init__()
        self.id = 0
        self._callbacks: deque[Callable[[Call], object]] = deque()

    def finish(self, reply: Reply) -> None:
        self._reply = reply
        self.set()
        self._run_callbacks()

    def add_done_callback(self, callback: Callable[["Call"], object]) -> None:
        self._callbacks.append(callback)
        if self.done():
            self._run_callbacks()

    def result(self) -> Reply:
        """The reply of a call that is done."""
        return self._reply

    def reply(self, timeout: float, what: str) -> Reply:
        """Wait for the reply, and raise its error if it has one."""
        self.wait(timeout)
        return self.checked_reply(timeout, what)

    def checked_reply(self, waited: float, what: str) -> Reply:
        if not self.done():
            raise WaitTimeoutError(f"no answer to {what} within {waited:g} s")
        if self._reply.HasField("error"):
            raise decode_error(self._reply.error)
        return self._reply

    def _run_callbacks(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.popleft()
            except IndexError:  # another thread took the last one
                return
            callback(self)


class Requester(Protocol):
    """Sends requests to the coordinator, either directly or through an agent."""

    def request(self, request: Request) -> Call: ...

    def notify(self, request: Request) -> None:
        """Sends a request that has no reply."""


class Calls:
    """It has no lock, which an interrupt could leave held."""

    def __init__(self) -> None:
        self._pending = PendingRequests[Call]()
        self.ended: TensorwayError | None = None

    def open(self) -> Call:
        call = Call()
        call.id = self._pending.add(call)
        # Test this second. Either we see the end here, or whoever ends it sees this call.
        if self.ended is not None:
            self._pending.pop(call.id)
            raise type(self.ended)(str(self.ended))
        return call

    def answer(self, reply: Reply) -> None:
        if (call := self._pending.pop(reply.id)) is not None:
            call.finish(reply)

    def pending(self) -> list[Call]:
        return self._pending.values()

    def refuse_more(self, error: TensorwayError) -> None:
        """Makes every later `open` raise. The first error that is given is kept."""
        self.ended = self.ended or error

    def fail(self, calls: list[Call], error: TensorwayError) -> None:
        for call in calls:
            self.answer(Reply(id=call.id, error=encode_error(error)))
