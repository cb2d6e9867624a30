"""The client's requests that are waiting for replies, and the rule for its timeouts.

The connections to the agent and to the coordinator each keep a `Calls`. Users' threads open calls,
and the connection's reading thread answers them. Each call gets exactly one reply: if the
connection ends, that reply carries the error.
"""

import threading
from concurrent.futures import Future
from numbers import Real
from typing import Protocol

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


class Call(Future[Reply]):
    """The future of one request. Its result is the reply, even if that reply carries an error."""

    def __init__(self, request_id: int) -> None:
        super().__init__()
        self.id = request_id
        # A running future cannot be cancelled, not even by a cancelled `await`.
        self.set_running_or_notify_cancel()

    def reply(self, timeout: float, what: str) -> Reply:
        try:
            reply = self.result(timeout)
        except TimeoutError:
            raise WaitTimeoutError(f"no answer to {what} within {timeout:g} s") from None
        if reply.HasField("error"):
            raise decode_error(reply.error)
        return reply


class Requester(Protocol):
    """Sends requests to the coordinator, either directly or through an agent."""

    def request(self, request: Request) -> Call: ...

    def notify(self, request: Request) -> None:
        """Sends a request that has no reply."""


class Calls:
    def __init__(self) -> None:
        self._pending = PendingRequests[Call]()
        self._lock = threading.Lock()
        self.ended: TensorwayError | None = None

    def open(self) -> Call:
        with self._lock:
            if self.ended is not None:
                raise type(self.ended)(str(self.ended))
            call = Call(0)
            call.id = self._pending.add(call)
        return call

    def answer(self, reply: Reply) -> None:
        if (call := self._pending.pop(reply.id)) is not None:
            call.set_result(reply)

    def pending(self) -> list[Call]:
        with self._lock:
            return self._pending.values()

    def refuse_more(self, error: TensorwayError) -> None:
        """Makes every later `open` raise. The first error that is given is kept."""
        with self._lock:
            self.ended = self.ended or error

    def fail(self, calls: list[Call], error: TensorwayError) -> None:
        for call in calls:
            self.answer(Reply(id=call.id, error=encode_error(error)))
