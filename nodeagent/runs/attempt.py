"""This node's part in one attempt: its locks, its workers' runs, and the commit."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from tensorway.core.deadlines import Deadlines
from tensorway.core.errors import TensorwayError
from tensorway.nodeagent.ranks.locks import Locks
from tensorway.nodeagent.ranks.memory import Memory
from tensorway.nodeagent.ranks.rank import Bank, Rank
from tensorway.nodeagent.workers.handle import Worker
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.values import decode_error, encode_error
from tensorway.protos.runs_pb2 import Finished, Regions, RunProgress
from tensorway.protos.worker_pb2 import ToWorker


class Use(NamedTuple):
    rank: Rank
    locks: Locks
    bank: Bank
    memory: Memory


class LocalAttempt:
    def __init__(
        self,
        prepare: pb.Prepare,
        reads: list[Use],
        writes: list[Use],
        deadlines: Deadlines,
        on_finished: Callable[["LocalAttempt", Finished], None],
    ) -> None:
        self.id = prepare.run.attempt
        self.prepare = prepare
        self.running: dict[Worker, RunProgress] = {}
        self.finished = False
        self.committing = False
        self._reads, self._writes = reads, writes
        self._deadlines, self._on_finished = deadlines, on_finished
        self._tensors = prepare.tensors if prepare.HasField("tensors") else None
        self._report = Finished(attempt=self.id)
        self._moved = 0
        self._error: TensorwayError | None = None
        self._before: dict[Rank, pb.Version | None] = {}
        self._kill_timer: asyncio.TimerHandle | None = None
        for use in reads + writes:
            use.rank.attempts.add(self)
        for use in reads:
            if use.rank.info.versioned:
                use.bank.readers.add(self)
        for use in writes:
            if use.rank.info.versioned:
                use.bank.writer = self

    def __str__(self) -> str:
        return f"transfer {self.prepare.run.transfer}"

    def start(self, workers: Iterable[Worker], plan: bytes) -> None:
        for rank, locks, bank, _ in self._writes:
            if rank.info.versioned:
                self._before[rank] = bank.version
                rank.invalidate(self._tensors)
                rank.publish()
                locks.copy_started()
            if rank.pulls and rank.info.set in self.prepare.pulls:
                rank.pulls[0].started = True
        start = ToWorker()
        start.start.run.CopyFrom(self.prepare.run)
        for rank, _, _, memory in self._reads + self._writes:
            start.start.memories.add(set=rank.info.set, rank=rank.info.rank, memory=memory.id)
        plan_id = self.prepare.run.plan_id
        for worker in workers:
            if plan_id not in worker.plans:
                worker.plans.add(plan_id)
                worker.send(ToWorker(load=ToWorker.Load(plan_id=plan_id, plan=plan)))
            self.running[worker] = RunProgress()
            worker.send(start)
        self._finish_if_drained()

    def abort(self, error: TensorwayError, broken_sets: Iterable[str] = ()) -> None:
        broken_sets = list(broken_sets)
        if self._error is None or broken_sets:
            self._error = error
        self._report.broken_sets.extend(broken_sets)
        if self.running and self._kill_timer is None:
            for worker in self.running:
                worker.send(ToWorker(abort=self.id))
            loop = asyncio.get_running_loop()
            self._kill_timer = loop.call_later(self._deadlines.drain, self._kill_stragglers)
        self._finish_if_drained()

    def worker_finished(self, worker: Worker, finished: Finished) -> None:
        if (progress := self.running.pop(worker, None)) is None:
            return
        self._moved += progress.moved + 1
        self._report.written += finished.written
        self._report.traffic.extend(finished.traffic)
        if finished.HasField("error"):
            self.abort(decode_error(finished.error))
        self._finish_if_drained()

    def worker_lost(self, worker: Worker, error: TensorwayError) -> None:
        if self.running.pop(worker, None) is not None:
            uses = self._reads + self._writes
            self.abort(error, {use.rank.info.set for use in uses if use.rank.worker is worker})

    def progress(self) -> RunProgress:
        parts = self.running.values()
        return RunProgress(
            attempt=self.id,
            written=self._report.written + sum(part.written for part in parts),
            moved=self._moved + sum(part.moved for part in parts),
            waiting_for=[peer for part in parts for peer in part.waiting_for],
        )

    async def checksums(self, regions: Mapping[int, Regions]) -> pb.Checksums:
        async def ask(rank: Rank, memory: Memory) -> None:
            question = ToWorker.Checksum(memory=memory.id, regions=regions[rank.attachment])
            answer = await rank.worker.ask(ToWorker(checksum=question))
            result.sums[rank.attachment].sums.extend(answer.numbers)

        result = pb.Checksums(attempt=self.id)
        uses = [use for use in self._reads + self._writes if use.rank.attachment in regions]
        try:
            await asyncio.gather(*(ask(use.rank, use.memory) for use in uses))
        except TensorwayError as error:
            self._error = self._error or error
        if self._error is not None:
            return pb.Checksums(attempt=self.id, error=encode_error(self._error))
        return result

    async def commit(self, versions: Mapping[str, pb.Version]) -> pb.Committed:
        async def settle(use: Use) -> None:
            name = use.rank.info.set
            try:
                if name in versions:
                    await self._commit_rank(use, versions[name])
            except TensorwayError as error:
                result.errors[name].CopyFrom(encode_error(error))

        result = pb.Committed(attempt=self.id)
        self.release(keep_destinations=True)
        await asyncio.gather(*map(settle, self._writes))
        self.release()
        return result

    def release(self, *, keep_sources: bool = False, keep_destinations: bool = False) -> None:
        freed = []
        if not keep_sources:
            freed, self._reads = self._reads, []
        if not keep_destinations:
            freed, self._writes = freed + self._writes, []
        for rank, locks, bank, _ in freed:
            bank.readers.discard(self)
            if bank.writer is self:
                bank.writer = None
            rank.attempts.discard(self)
            locks.released()

    async def _commit_rank(self, use: Use, version: pb.Version) -> None:
        rank = use.rank
        pull = rank.pulls[0] if rank.pulls and rank.info.set in self.prepare.pulls else None
        hook = pull.request if pull is not None and pull.hooked else 0
        if (rank.staged or hook) and use.bank.memory is use.memory:
            await rank.owner.finalize(rank, self._tensors, hook)
        if use.bank.memory is not use.memory:
            raise self._error or TensorwayError(f"{rank} has left")
        rank.commit(version, self._tensors, self._before.get(rank))
        if hook and use.bank.version is not None:
            use.bank.version.fidelity = pb.Version.PRIVATE
        rank.publish()

    def _kill_stragglers(self) -> None:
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
        for use in self._reads + self._writes:
            use.rank.notify()
        self._on_finished(self, self._report)
