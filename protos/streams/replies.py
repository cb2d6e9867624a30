"""Lets a coroutine await the reply to a request that it sends on a stream.

The agent uses it to ask its workers, job loaders and clients, and the coordinator to ask agents.
It must be used from one event loop. A request leaves the table when its sender stops waiting,
however that happens, and a reply that arrives afterwards is ignored.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Generic, TypeVar

from tensorway.core.errors import TensorwayError
from tensorway.core.pending import PendingRequests

R = TypeVar("R")


class AwaitedReplies(Generic[R]):
    """A table that serves several streams passes `peer`, so none can answer for another."""

    def __init__(self) -> None:
        self._pending = PendingRequests[tuple[object, asyncio.Future[R]]]()

    @contextlib.contextmanager
    def expect(self, peer: object = None) -> Iterator[tuple[int, asyncio.Future[R]]]:
        """Gives the id to send with a request, and the future that receives its reply."""
        future: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        request_id = self._pending.add((peer, future))
        try:
            yield request_id, future
        finally:
            self._pending.pop(request_id)

    def answer(self, request_id: int, reply: R, peer: object = None) -> None:
        if (entry := self._pending.get(request_id)) is not None:
            asked, future = entry
            if asked is peer and not future.done():
                future.set_result(reply)

    def fail_all(self, reason: str, peer: object = None) -> None:
        """Raises a TensorwayError in every coroutine that is waiting for `peer`."""
        for asked, future in self._pending.values():
            if asked is peer and not future.done():
                future.set_exception(TensorwayError(reason))
