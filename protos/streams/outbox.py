"""Queues the messages for a gRPC stream, so that they can be sent in batches.

The agent and the coordinator keep one for each stream. Messages leave in the order they were put.
"""

import asyncio
import contextlib
from collections import deque
from typing import Generic, TypeVar

from google.protobuf.message import Message

M = TypeVar("M", bound=Message)

_BATCH_BYTES = 1 << 20


class Outbox(Generic[M]):
    """Any thread may `put`. Only the loop that created the outbox may `take`."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._messages: deque[M] = deque()
        self._filled = asyncio.Event()
        self._signalled = False

    @property
    def backlog(self) -> int:
        return len(self._messages)

    def put(self, message: M) -> None:
        self._messages.append(message)
        if self._signalled:
            return
        self._signalled = True
        if asyncio._get_running_loop() is self._loop:
            self._filled.set()
        else:
            with contextlib.suppress(RuntimeError):  # the loop has ended
                self._loop.call_soon_threadsafe(self._filled.set)

    async def take(self) -> list[M]:
        while not self._messages:
            self._filled.clear()
            self._signalled = False
            if not self._messages:
                await self._filled.wait()
        batch, size = [], 0
        while self._messages and size < _BATCH_BYTES:
            batch.append(self._messages.popleft())
            size += batch[-1].ByteSize()
        return batch
