"""Attaches, remaps, suspends and detaches the ranks of this node.

Clients' connections call it. A rank's memory is mapped in its worker before the coordinator hears
of the rank, and is unmapped only after every run that uses it has stopped. It is then unmapped in
every worker, since those of other GPUs may have mapped it to read it.
"""

import asyncio
from collections.abc import Callable, Iterator

from tensorway.core.cluster.topology import Node
from tensorway.core.errors import InputError, TensorwayError, WaitTimeoutError
from tensorway.core.limits import MAX_SNAPSHOTS, check_limit, check_name
from tensorway.nodeagent.coordinator_link import CoordinatorLink
from tensorway.nodeagent.ranks.locks import Locks
from tensorway.nodeagent.ranks.memory import accept_memory, overlapping_names
from tensorway.nodeagent.ranks.rank import Rank, RankBuffer, RankOwner
from tensorway.nodeagent.workers.pool import WorkerPool
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos import local_pb2
from tensorway.protos.convert.layouts import decode_rank_layout
from tensorway.protos.streams.framing import close_all


class RankRegistry:
    """A method that takes `fds` empties the list once it owns them.

    The caller closes what is left.
    """

    def __init__(self, node: Node, workers: WorkerPool, link: CoordinatorLink) -> None:
        self._node, self._workers, self._link = node, workers, link
        self._ranks: dict[int, Rank] = {}
        self.locks: dict[Rank, Locks] = {}
        # Is called before a rank's memory is unmapped, with the reason if the rank has left.
        self.on_unmap: Callable[[Rank, TensorwayError | None], None] = lambda *_: None

    def __iter__(self) -> Iterator[Rank]:
        return iter(list(self._ranks.values()))

    def get(self, attachment: int) -> Rank | None:
        return self._ranks.get(attachment)

    async def attach(self, owner: RankOwner, message: local_pb2.Attach, fds: list[int]) -> Rank:
        info = pb.Rank()
        info.CopyFrom(message.rank)
        check_name(info.set, "a set's name")
        check_limit("MAX_SNAPSHOTS", MAX_SNAPSHOTS, info.snapshots, "snapshots")
        worker = self._workers.of[self._node.device(info.device).name]
        buffers = [RankBuffer() for _ in range(info.snapshots or 1)]
        rank = Rank(info, decode_rank_layout(info.layout), worker, owner, self._link.send, buffers)
        await self._link.wait_connected(message.timeout)
        await self._map(rank, message.memory, fds)
        if self._ranks.setdefault(rank.attachment, rank) is not rank:
            await self._unmap(rank)
            raise InputError(f"{rank} is already attached")
        self.locks[rank] = Locks(rank)
        try:
            await self._link.confirm(pb.Report(attach=rank.describe()))
        except TensorwayError:
            await self.detach(rank, "was refused")
            raise
        return rank

    async def remap(self, rank: Rank, message: local_pb2.Remap, fds: list[int]) -> None:
        async with rank.mapping:
            if rank.closed:
                raise InputError(f"{rank} is closed")
            await self._replace_memory(rank, message, fds)

    async def _replace_memory(self, rank: Rank, message: local_pb2.Remap, fds: list[int]) -> None:
        self.on_unmap(rank, None)
        await self._unmap(rank, TensorwayError(f"the memory of {rank} was replaced"))
        try:
            await self._map(rank, message.memory, fds)
            rank.suspended = False
        finally:
            if not message.keep_version:
                rank.ledger.forget()
            rank.publish()
            self.locks[rank].released()

    async def suspend(self, rank: Rank, timeout: float) -> None:
        if self.locks[rank].held_by_client:
            raise InputError(f"{rank} cannot be suspended inside write or read")
        was_suspended, rank.suspended = rank.suspended, True
        rank.publish()
        self.on_unmap(rank, None)
        try:
            await asyncio.wait_for(rank.until(lambda: not rank.attempts), timeout)
        except TimeoutError:
            rank.suspended = was_suspended
            rank.publish()
            raise WaitTimeoutError(f"{rank} was still being copied after {timeout:g} s") from None
        async with rank.mapping:
            await self._unmap(rank)

    async def detach(self, rank: Rank, how: str = "has detached") -> None:
        """Returns once no worker can touch the rank's memory. `how` ends the error message."""
        if self._ranks.get(rank.attachment) is not rank:
            return
        del self._ranks[rank.attachment]
        rank.closed = True
        rank.notify()
        detach = pb.Detach(attachment=rank.attachment, died=how == "died")
        confirmed = self._link.confirm(pb.Report(detach=detach))
        error = TensorwayError(f"{rank}, on {self._node.name}, {how}")
        self.on_unmap(rank, error)
        async with rank.mapping:
            await self._unmap(rank, error, broken=True)
        del self.locks[rank]
        await confirmed

    async def _map(self, rank: Rank, message: local_pb2.Memory, fds: list[int]) -> None:
        if len(message.banks) != len(rank.buffers):
            raise InputError(f"{rank} needs {len(rank.buffers)} buffers")
        gpu = self._node.device(rank.info.device).is_gpu
        try:
            memories = accept_memory(message, fds, rank.layout, gpu)
        except InputError as error:
            raise InputError(f"{rank}: {error}") from None
        if not rank.info.snapshots:  # A set with snapshots is never a destination.
            ties = [tie.names for tie in rank.info.ties]
            # On a thread, since many interleaved shards take long to tell apart.
            rank.overlaps = await asyncio.to_thread(overlapping_names, memories[0], ties)
        try:
            for memory in memories:
                await rank.worker.map(memory.map_command(rank.info.layout), memory.fds)
        except BaseException:
            for memory in memories:
                await rank.worker.unmap(memory.id)
            raise
        fds.clear()
        rank.staged = message.HasField("originals") and not rank.info.snapshots
        for buffer, memory in zip(rank.buffers, memories, strict=True):
            buffer.memory = memory

    async def _unmap(
        self, rank: Rank, error: TensorwayError | None = None, broken: bool = False
    ) -> None:
        memories = [buffer.memory for buffer in rank.buffers if buffer.memory is not None]
        for buffer in rank.buffers:
            buffer.memory = None
        if error is not None:
            for attempt in list(rank.attempts):
                attempt.abort(error, [rank.info.set] if broken else [])
        await rank.until(lambda: not any(attempt.running for attempt in rank.attempts))
        for memory in memories:
            await self._workers.unmap(memory.id)
            close_all(memory.fds)
