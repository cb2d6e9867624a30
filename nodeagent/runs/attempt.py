"""This node's part in one attempt: the locks that it holds, its workers' runs, and the commit.

`commands` creates and drives it. It reports `Finished` exactly once, and only after each of its
workers has stopped or been killed, so no memory is touched after that report.
"""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from tensorway.core.deadlines import Deadlines
from tensorway.core.errors import CancelledError, TensorwayError
from tensorway.core.tensors.contents import VersionId
from tensorway.nodeagent.ranks.locks import Locks
from tensorway.nodeagent.ranks.memory import ClientMemory
from tensorway.nodeagent.ranks.rank import Rank, RankBuffer
from tensorway.nodeagent.runs.stored_plan import StoredPlan
from tensorway.nodeagent.runs.views import Views
from tensorway.nodeagent.workers.handle import Worker
from tensorway.nodeagent.workers.mappings import MapResult
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.contents import decode_contents, decode_version_id
from tensorway.protos.convert.values import decode_error, encode_error
from tensorway.protos.runs_pb2 import Finished, Regions, RunProgress
from tensorway.protos.worker_pb2 import ToWorker


class LockedBuffer(NamedTuple):
    """A buffer that an attempt reads or writes. `memory` is what it held when it was locked."""

    rank: Rank
    locks: Locks
    buffer: RankBuffer
    memory: ClientMemory


class LocalAttempt:
    def __init__(
        self,
        prepare: pb.Prepare,
        reads: list[LockedBuffer],
        writes: list[LockedBuffer],
        deadlines: Deadlines,
        on_finished: Callable[["LocalAttempt", Finished], None],
    ) -> None:
        self.id = prepare.run.attempt
        self.prepare = prepare
        self.running: dict[Worker, RunProgress] = {}
        self.finished = False
        self.committing = False
        self.views = Views()
        self._reads, self._writes = reads, writes
        self._deadlines, self._on_finished = deadlines, on_finished
        self._tensors = prepare.tensors if prepare.HasField("tensors") else None
        self._names = None if self._tensors is None else frozenset(self._tensors.names)
        self._base: VersionId | None = None  # the version that deltas start from
        if (coding := prepare.run.coding).HasField("base"):
            self._base = decode_version_id(prepare.version)._replace(number=coding.base)
        self._report = Finished(attempt=self.id)
        self._moved = 0
        self._error: TensorwayError | None = None
        self._kill_timer: asyncio.TimerHandle | None = None
        # Those of `running` that must map other GPUs' memory before they can start.
        self._mapping: dict[Worker, asyncio.Task[None]] = {}
        for locked in reads + writes:
            locked.rank.attempts.add(self)
        for locked in reads:
            if locked.rank.info.versioned:
                locked.buffer.readers.add(self)
        for locked in writes:
            if locked.rank.info.versioned:
                locked.buffer.writer = self

    def __str__(self) -> str:
        return f"transfer {self.prepare.run.transfer}"

    def open_views(self, measure: pb.Measure) -> None:
        for rank, _, _, memory in self._reads:
            if rank.attachment in measure.attachments:
                self.views.open(rank, memory, measure.recipe)

    def start(self, workers: Collection[Worker], plan: StoredPlan) -> None:
        if (error := self._missing_base()) is not None:
            self.abort(error)
            return
        # Most attempts cannot have a peer read, and for those the plan need not be decoded.
        peer_sources = (
            plan.peer_sources if len(workers) > 1 and self._reads and self._writes else {}
        )
        for rank, locks, _, _ in self._writes:
            if rank.info.versioned:
                rank.ledger.begin_copy(self._names)
                rank.publish()
                locks.copy_started()
            if rank.pulls and rank.info.set in self.prepare.pulls:
                rank.pulls[0].started = True
        start = ToWorker()
        start.start.run.CopyFrom(self.prepare.run)
        for rank, _, _, memory in self._reads + self._writes:
            bound = start.start.memories.add(set=rank.info.set, rank=rank.info.rank)
            bound.memory = self.views.memory_id(rank, memory)
            if self._base is not None:
                history, version = rank.ledger.history, self.prepare.version.number
                records = history.between(self._base.number, version)
                bound.records.extend(position for extent in records for position in extent)
        plan_id = self.prepare.run.plan_id
        for worker in workers:
            if plan_id not in worker.plans:
                worker.plans.add(plan_id)
                worker.send(ToWorker(load=ToWorker.Load(plan_id=plan_id, plan=plan.payload)))
            self.running[worker] = RunProgress()
            if maps := self._map_peers(worker, peer_sources.get(worker.devices[0], ())):
                self._mapping[worker] = asyncio.create_task(self._start_after(maps, worker, start))
            else:
                worker.send(start)
        self._finish_if_drained()

    def abort(self, error: TensorwayError, broken_sets: Iterable[str] = ()) -> None:
        """Tells the workers to stop, and kills those that do not stop in time.

        `broken_sets` are the sets that caused the error, which the next attempt must leave out.
        """
        broken_sets = list(broken_sets)
        if self._error is None or broken_sets:
            self._error = error
        self._report.broken_sets.extend(broken_sets)
        if self.running and self._kill_timer is None:
            for worker in self.running:
                worker.send(ToWorker(abort=self.id))
            loop = asyncio.get_running_loop()
            self._kill_timer = loop.call_later(self._deadlines.drain, self._kill_running_workers)
        while self._mapping:
            worker, starting = self._mapping.popitem()
            starting.cancel()
            self.running.pop(worker, None)
        self._finish_if_drained()

    def worker_finished(self, worker: Worker, finished: Finished) -> None:
        if (progress := self.running.pop(worker, None)) is None:
            return
        self._moved += progress.moved + 1  # Finishing counts as progress too.
        self._report.written += finished.written
        self._report.traffic.extend(finished.traffic)
        if finished.HasField("error"):
            self.abort(decode_error(finished.error))
        self._finish_if_drained()

    def worker_lost(self, worker: Worker, error: TensorwayError) -> None:
        if self.running.pop(worker, None) is not None:
            # Its peers see their connections break before it is reaped, so the coordinator's abort
            # may have come first. Reporting that instead would get a healthy link blamed.
            if isinstance(self._error, CancelledError):
                self._error = error
            buffers = self._reads + self._writes
            self.abort(
                error, {locked.rank.info.set for locked in buffers if locked.rank.worker is worker}
            )

    def progress(self) -> RunProgress:
        # Mapping may take longer than an attempt may stall, and has a deadline of its own.
        self._moved += len(self._mapping)
        parts = self.running.values()
        return RunProgress(
            attempt=self.id,
            written=self._report.written + sum(part.written for part in parts),
            moved=self._moved + sum(part.moved for part in parts),
            waiting_for=[peer for part in parts for peer in part.waiting_for],
        )

    async def checksums(self, regions: Mapping[int, Regions]) -> pb.Checksums:
        async def ask(rank: Rank, memory: ClientMemory) -> None:
            memory_id = self.views.memory_id(rank, memory)
            question = ToWorker.Checksum(memory=memory_id, regions=regions[rank.attachment])
            answer = await rank.worker.ask(ToWorker(checksum=question))
            result.sums[rank.attachment].sums.extend(answer.numbers)

        result = pb.Checksums(attempt=self.id)
        buffers = [
            locked for locked in self._reads + self._writes if locked.rank.attachment in regions
        ]
        try:
            await asyncio.gather(*(ask(locked.rank, locked.memory) for locked in buffers))
        except TensorwayError as error:
            self._error = self._error or error
        if self._error is not None:
            return pb.Checksums(attempt=self.id, error=encode_error(self._error))
        return result

    @property
    def destinations(self) -> set[str]:
        return {locked.rank.info.set for locked in self._writes}

    async def commit(self, destination: str, version: pb.Version | None) -> pb.Committed:
        """Gives one destination's ranks their version, and releases them.

        With no version they are only released, and a versioned one stays invalid.
        """

        async def settle(locked: LockedBuffer, version: pb.Version) -> None:
            try:
                await self._commit_rank(locked, version)
            except TensorwayError as error:
                result.errors[destination].CopyFrom(encode_error(error))

        result = pb.Committed(attempt=self.id, destination=destination)
        own = [locked for locked in self._writes if locked.rank.info.set == destination]
        try:
            if version is not None:
                await asyncio.gather(*(settle(locked, version) for locked in own))
        finally:
            self._writes = [each for each in self._writes if each.rank.info.set != destination]
            self._unlock(own)
        return result

    def release(self, *, keep_sources: bool = False, keep_destinations: bool = False) -> None:
        freed = []
        if not keep_sources:
            freed, self._reads = self._reads, []
            self.views.release()
        if not keep_destinations:
            freed, self._writes = freed + self._writes, []
        self._unlock(freed)

    def _missing_base(self) -> TensorwayError | None:
        """A destination may have changed since the coordinator chose its base."""
        for rank, _, _, _ in self._writes:
            if self._base is not None and not rank.ledger.holds_base(self._base, self._names):
                return TensorwayError(f"{rank} no longer holds version {self._base.number}")
        return None

    def _map_peers(
        self, worker: Worker, sources: Collection[tuple[str, int]]
    ) -> dict[Rank, MapResult]:
        """Has the worker map those of `sources` that it has not mapped for an earlier run."""
        return {
            rank: worker.mappings.map(memory.map_command(rank.info.layout), memory.fds)
            for rank, _, _, memory in self._reads
            if (rank.info.set, rank.info.rank) in sources and memory.id not in worker.mappings
        }

    async def _start_after(
        self, maps: Mapping[Rank, MapResult], worker: Worker, start: ToWorker
    ) -> None:
        await asyncio.wait(maps.values())
        del self._mapping[worker]
        if (rank := next((each for each in maps if maps[each].result()), None)) is None:
            worker.send(start)
            return
        del self.running[worker]
        reason = f"{worker.label} cannot read {rank} on its peer {rank.info.device}"
        readers = {each.rank.info.set for each in self._writes if each.rank.worker is worker}
        self.abort(TensorwayError(f"{reason}: {maps[rank].result()}"), readers)

    def _unlock(self, freed: list[LockedBuffer]) -> None:
        for rank, locks, buffer, _ in freed:
            buffer.readers.discard(self)
            if buffer.writer is self:
                buffer.writer = None
            rank.attempts.discard(self)
            locks.released()

    async def _commit_rank(self, locked: LockedBuffer, version: pb.Version) -> None:
        rank = locked.rank
        pull = rank.pulls[0] if rank.pulls and rank.info.set in self.prepare.pulls else None
        after_request = pull.request if pull is not None and pull.has_after else 0
        if (rank.staged or after_request) and locked.buffer.memory is locked.memory:
            await rank.owner.finalize(rank, self._tensors, after_request)
        if locked.buffer.memory is not locked.memory:
            raise self._error or TensorwayError(f"{rank} has left")
        disturbed = () if self._names is None else rank.sharing_memory_with(self._names)
        rank.ledger.commit_copy(
            decode_contents(version), self._names, disturbed, bool(after_request)
        )
        if not (rank.pulls and rank.pulls[0].started):
            rank.owner.announce_copy(rank)
        rank.publish()

    def _kill_running_workers(self) -> None:
        for worker in self.running:
            worker.kill(f"it did not stop {self}")

    def _finish_if_drained(self) -> None:
        if self.running or self.finished:
            return
        self.finished = True
        if self._kill_timer is not None:
            self._kill_timer.cancel()
        if self._error is not None:
            self._report.error.CopyFrom(encode_error(self._error))
        for locked in self._reads + self._writes:
            locked.rank.notify()
        self._on_finished(self, self._report)
