"""Carries out the coordinator's commands about attempts: prepare, measure, start, abort, verify,
commit and release.

`Agent` passes the commands on. A prepare takes all of this node's locks or none of them, and never
waits, because holding some while waiting for others could deadlock.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping
from functools import partial

from tensorway.core.bounded_dict import BoundedDict
from tensorway.core.deadlines import Deadlines
from tensorway.core.errors import CancelledError, InputError, TensorwayError
from tensorway.nodeagent.aio.background import BackgroundTasks
from tensorway.nodeagent.coordinator_link import CoordinatorLink
from tensorway.nodeagent.ranks.memory import find_overlap
from tensorway.nodeagent.ranks.registry import RankRegistry
from tensorway.nodeagent.runs.attempt import LocalAttempt, LockedBuffer
from tensorway.nodeagent.runs.stored_plan import StoredPlan
from tensorway.nodeagent.workers.handle import Worker
from tensorway.nodeagent.workers.pool import WorkerPool
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.contents import decode_version_id
from tensorway.protos.convert.values import encode_error
from tensorway.protos.runs_pb2 import Finished, Regions
from tensorway.protos.worker_pb2 import ToWorker
from tensorway.telemetry.metrics import count_link_bytes

log = logging.getLogger(__name__)

_CHECKED_GROUPS = 1024


class _RefusedError(Exception):
    def __init__(self, reason: str, set_name: str = "") -> None:
        self.reason, self.set_name = reason, set_name


class _OverlapError(InputError):
    def __init__(self, message: str, set_name: str) -> None:
        super().__init__(message)
        self.set_name = set_name


class AttemptCommands:
    def __init__(
        self,
        node: str,
        ranks: RankRegistry,
        workers: WorkerPool,
        link: CoordinatorLink,
        deadlines: Deadlines,
    ) -> None:
        self.attempts: dict[int, LocalAttempt] = {}
        self._node, self._ranks, self._workers = node, ranks, workers
        self._link, self._deadlines = link, deadlines
        self._plans: dict[bytes, StoredPlan] = {}
        self._known_disjoint: BoundedDict[tuple[int, ...], None] = BoundedDict(_CHECKED_GROUPS)
        self._background = BackgroundTasks()
        self._granted: set[int] = set()  # the attempts that the coordinator does not know of

    def command(self, command: pb.Command) -> None:
        match command.WhichOneof("kind"):
            case "prepare":
                self._prepare(command.prepare)
            case "start" if attempt := self.attempts.get(command.start):
                self._start(attempt)
            case "measure" if attempt := self.attempts.get(command.measure.attempt):
                attempt.open_views(command.measure)
                self._background.run(self._measure(attempt))
            case "start_with" if attempt := self.attempts.get(command.start_with.attempt):
                self._background.run(self._start_with(attempt, command.start_with.scales))
            case "abort" if attempt := self.attempts.get(command.abort):
                attempt.abort(CancelledError("the coordinator ended the attempt"))
            case "verify" if attempt := self.attempts.get(command.verify.attempt):
                self._background.run(self._verify(attempt, command.verify.regions))
            case "commit" if attempt := self.attempts.get(command.commit.attempt):
                attempt.committing = True
                # At once, since the next command may lock another snapshot of these sources.
                attempt.release(keep_destinations=True)
                self._background.run(self._commit(attempt, command.commit))
            case "release" if attempt := self.attempts.get(command.release.attempt):
                attempt.release(keep_sources=command.release.keep_sources)
                if not command.release.keep_sources:
                    del self.attempts[attempt.id]

    async def abandon(self, error: TensorwayError) -> None:
        """Ends every uncommitted attempt, after the stream to the coordinator was lost.

        Returns once their workers have stopped.
        """
        uncommitted = [
            attempt
            for attempt in self.attempts.values()
            if not (attempt.committing or attempt.id in self._granted)
        ]
        for attempt in uncommitted:
            attempt.abort(error)
        while any(attempt.running for attempt in uncommitted):
            await asyncio.sleep(0.005)
        for attempt in uncommitted:
            attempt.release()
            self.attempts.pop(attempt.id, None)
        # The coordinator sends each plan again after the next onboarding.
        self._forget_plans(list(self._plans))

    def lock_granted(
        self, prepare: pb.Prepare, report: Callable[[Finished], None]
    ) -> LocalAttempt | None:
        """Takes the ranks for one run of a granted copy. Returns None if that is refused."""
        try:
            attempt = self._lock(prepare, report)
        except (_RefusedError, _OverlapError):
            return None
        self._granted.add(attempt.id)
        return attempt

    def start_granted(self, attempt: LocalAttempt, plan: StoredPlan) -> None:
        self._start(attempt, plan)

    def unload_granted(self, plan_ids: list[bytes]) -> None:
        """Another grant that has one of these plans loads it again when it needs it."""
        self._forget_plans([plan_id for plan_id in plan_ids if plan_id not in self._plans])

    def _prepare(self, prepare: pb.Prepare) -> None:
        attempt_id = prepare.run.attempt
        if prepare.plan:
            self._plans[prepare.run.plan_id], prepare.plan = StoredPlan(prepare.plan), b""
        self._forget_plans(list(prepare.forget_plans))
        try:
            attempt = self._lock(prepare, self._report)
        except _RefusedError as refused:
            refusal = pb.Prepared(
                attempt=attempt_id, refusal=refused.reason, refusing_set=refused.set_name
            )
            self._link.send(pb.Report(prepared=refusal))
            return
        except _OverlapError as error:
            failed = Finished(
                attempt=attempt_id, error=encode_error(error), broken_sets=[error.set_name]
            )
            self._link.send(pb.Report(finished=failed))
            return
        if prepare.start:
            self._start(attempt)
        else:
            self._link.send(pb.Report(prepared=pb.Prepared(attempt=attempt_id)))

    def _lock(self, prepare: pb.Prepare, report: Callable[[Finished], None]) -> LocalAttempt:
        reads = [self._buffer_for(prepare, each, writing=False) for each in prepare.sources]
        writes = [self._buffer_for(prepare, each, writing=True) for each in prepare.destinations]
        self._check_disjoint(reads, writes)
        self._workers_of(prepare)
        finished = partial(self._finished, report)
        attempt = LocalAttempt(prepare, reads, writes, self._deadlines, finished)
        self.attempts[attempt.id] = attempt
        return attempt

    def _report(self, finished: Finished) -> None:
        self._link.send(pb.Report(finished=finished))

    def _buffer_for(self, prepare: pb.Prepare, attachment: int, writing: bool) -> LockedBuffer:
        if (rank := self._ranks.get(attachment)) is None:
            raise _RefusedError(f"a rank on {self._node} has just left")
        locks = self._ranks.locks[rank]
        version = decode_version_id(prepare.version) if prepare.HasField("version") else None
        buffer = (
            locks.buffer_to_write() if writing else locks.buffer_to_read(version, prepare.retry)
        )
        if isinstance(buffer, str):
            raise _RefusedError(buffer, rank.info.set)
        assert buffer.memory is not None
        return LockedBuffer(rank, locks, buffer, buffer.memory)

    def _workers_of(self, prepare: pb.Prepare) -> set[Worker]:
        """The workers that the attempt needs. Refuses it if one of them is restarting."""
        workers = {self._workers.of[entry.device] for entry in prepare.run.slots}
        for worker in workers:
            if worker.port is None:
                raise _RefusedError(f"{worker.label} is restarting")
        return workers

    def _start(self, attempt: LocalAttempt, plan: StoredPlan | None = None) -> None:
        if attempt.finished:
            return
        try:
            workers = self._workers_of(attempt.prepare)
            plan = plan or self._plans.get(attempt.prepare.run.plan_id) or StoredPlan(b"")
            attempt.start(workers, plan)
        except _RefusedError as refused:
            attempt.abort(TensorwayError(refused.reason))
        except InputError as error:
            attempt.abort(error)

    def _check_disjoint(self, reads: list[LockedBuffer], writes: list[LockedBuffer]) -> None:
        """Refuses a copy whose destination shares memory with its source."""
        key = (*(locked.memory.id for locked in reads), 0, *(locked.memory.id for locked in writes))
        if key in self._known_disjoint:
            return
        for written in writes:
            for read in reads:
                # A copy within one set has already been checked by its page indices.
                if read.rank.info.set == written.rank.info.set:
                    continue
                if names := find_overlap(written.memory, read.memory):
                    raise _OverlapError(
                        f"the memory of tensor {names[0]!r} of {written.rank} overlaps that of "
                        f"tensor {names[1]!r} of its source, {read.rank}",
                        written.rank.info.set,
                    )
        self._known_disjoint.put(key, None)

    def _finished(
        self, report: Callable[[Finished], None], attempt: LocalAttempt, finished: Finished
    ) -> None:
        report(finished)
        if attempt.prepare.brief:
            attempt.release()
            del self.attempts[attempt.id]
            self._granted.discard(attempt.id)
        for hop in finished.traffic:
            count_link_bytes(self._node, hop.receiver, hop.network, hop.bytes)
        if finished.HasField("error"):
            fields = {"transfer": attempt.prepare.run.transfer}
            log.info("this node's part stopped: %s", finished.error.message, extra=fields)

    async def _measure(self, attempt: LocalAttempt) -> None:
        try:
            scales = await attempt.views.measure()
        except TensorwayError as error:
            attempt.abort(error)
        else:
            self._link.send(pb.Report(measured=pb.Scales(attempt=attempt.id, scales=scales)))

    async def _start_with(self, attempt: LocalAttempt, scales: Mapping[int, bytes]) -> None:
        try:
            await attempt.views.replace_partial_scales(scales)
        except TensorwayError as error:
            attempt.abort(error)
        self._start(attempt)

    async def _verify(self, attempt: LocalAttempt, regions: Mapping[int, Regions]) -> None:
        self._link.send(pb.Report(checksums=await attempt.checksums(regions)))

    async def _commit(self, attempt: LocalAttempt, commit: pb.Commit) -> None:
        async def commit_one(name: str) -> pb.Committed:
            committed = await attempt.commit(name, commit.versions.get(name))
            if commit.each:
                self._link.send(pb.Report(committed=committed))
            return committed

        try:
            answers = await asyncio.gather(*map(commit_one, attempt.destinations))
        finally:
            del self.attempts[attempt.id]
        if answers and not commit.each:  # The coordinator is of release 0.1.0.
            errors = {name: error for each in answers for name, error in each.errors.items()}
            self._link.send(pb.Report(committed=pb.Committed(attempt=attempt.id, errors=errors)))

    def _forget_plans(self, plan_ids: list[bytes]) -> None:
        for plan_id in plan_ids:
            self._plans.pop(plan_id, None)
            for worker in self._workers:
                if plan_id in worker.plans:
                    worker.plans.remove(plan_id)
                    worker.send(ToWorker(unload=plan_id))
