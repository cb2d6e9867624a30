"""The agent's record of the memory that one worker process has mapped.

`handle.Worker` makes a new one for each process. The process maps and unmaps on a thread of its
own, and goes on answering pings meanwhile, so this module gives that work a deadline of its own.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from tensorway.core.deadlines import Deadlines
from tensorway.core.errors import TensorwayError
from tensorway.core.limits import DESCRIPTOR_BATCH
from tensorway.protos.worker_pb2 import ToWorker

# A memory may take this many of the cluster's deadlines to map or unmap, and this much longer for
# each of its allocations.
_DEADLINES = 3
_SECONDS_PER_ALLOCATION = 0.01

MapResult = asyncio.Task[TensorwayError | None]


class _Mapping(NamedTuple):
    result: MapResult
    allocations: int


class Mappings:
    def __init__(
        self,
        ask: Callable[[ToWorker, Sequence[int]], Awaitable[object]],
        kill: Callable[[str], None],
        deadlines: Deadlines,
    ) -> None:
        self._ask, self._kill, self._deadlines = ask, kill, deadlines
        self._mappings: dict[int, _Mapping] = {}
        # One memory at a time, so that its deadline does not count the time of those before it.
        self._turn = asyncio.Lock()
        self._seconds_left = math.inf
        self._exited = asyncio.Event()

    def __contains__(self, memory: int) -> bool:
        return memory in self._mappings and self._mappings[memory].result.done()

    def map(self, message: ToWorker.Map, fds: Sequence[int]) -> MapResult:
        """Starts to map a memory, unless that was done before. The result is an error, or None.

        The caller keeps `fds` open until `unmap` has returned.
        """
        if message.memory not in self._mappings:
            allocations = max(len(message.map.segments), len(fds))
            result = asyncio.create_task(self._map(message, fds, allocations))
            self._mappings[message.memory] = _Mapping(result, allocations)
        return self._mappings[message.memory].result

    async def unmap(self, memory: int) -> None:
        """Returns once the process has unmapped the memory, or has exited."""
        if (mapping := self._mappings.get(memory)) and not await asyncio.shield(mapping.result):
            del self._mappings[memory]
            async with self._turn:
                await self._unmap(memory, mapping.allocations)

    def count_heartbeat(self) -> None:
        """Counts time in heartbeats, so that an agent that was itself paused blames no worker."""
        self._seconds_left -= self._deadlines.heartbeat
        if self._seconds_left < 0:
            self._kill("it did not finish mapping or unmapping memory")

    def process_exited(self) -> None:
        self._exited.set()

    async def _map(
        self, message: ToWorker.Map, fds: Sequence[int], allocations: int
    ) -> TensorwayError | None:
        async with self._turn:
            try:
                for start in range(0, len(fds), DESCRIPTOR_BATCH):
                    batch = fds[start : start + DESCRIPTOR_BATCH]
                    await self._command(ToWorker(descriptors=message.memory), 0, batch)
                await self._command(ToWorker(map=message), allocations)
            except (TensorwayError, OSError) as error:
                await self._unmap(message.memory, 0)  # which closes the batches that it was sent
                del self._mappings[message.memory]
                return error if isinstance(error, TensorwayError) else TensorwayError(str(error))
        return None

    async def _unmap(self, memory: int, allocations: int) -> None:
        try:
            await self._command(ToWorker(unmap=memory), allocations)
        except TensorwayError as error:
            if not self._exited.is_set():
                self._kill(f"it could not unmap memory: {error}")
                await self._exited.wait()

    async def _command(self, message: ToWorker, allocations: int, fds: Sequence[int] = ()) -> None:
        if self._exited.is_set():  # `ask` would reach the next process
            raise TensorwayError("the worker has died")
        self._seconds_left = (
            _DEADLINES * self._deadlines.total + allocations * _SECONDS_PER_ALLOCATION
        )
        try:
            await self._ask(message, fds)
        finally:
            self._seconds_left = math.inf
