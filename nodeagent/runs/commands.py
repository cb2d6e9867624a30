"""Carries out the coordinator's commands about attempts."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from functools import partial

from tensorway.core.deadlines import Deadlines
from tensorway.core.errors import CancelledError, InputError, TensorwayError
from tensorway.core.recent import Recent
from tensorway.nodeagent.aio.background import Background
from tensorway.nodeagent.coordinator_link import Link
from tensorway.nodeagent.ranks.memory import find_overlap
from tensorway.nodeagent.ranks.registry import Ranks
from tensorway.nodeagent.runs.attempt import LocalAttempt, Use
from tensorway.nodeagent.runs.local_pages import Shortcuts
from tensorway.nodeagent.workers.handle import Worker
from tensorway.nodeagent.workers.pool import Workers
from tensorway.protos import coordinator_pb2 as pb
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


class Transfers:
    def __init__(
        self, node: str, ranks: Ranks, workers: Workers, link: Link, deadlines: Deadlines
    ) -> None:
        self.attempts: dict[int, LocalAttempt] = {}
        self._node, self._ranks, self._workers = node, ranks, workers
        self._link, self._deadlines = link, deadlines
        self._plans: dict[bytes, bytes] = {}
        self._apart: Recent[tuple[int, ...], None] = Recent(_CHECKED_GROUPS)
        self._background = Background()
        self.shortcuts = Shortcuts(self._run_alone)

    def command(self, command: pb.Command) -> None:
        match command.WhichOneof("kind"):
            case "prepare":
                self._prepare(command.prepare)
            case "start" if attempt := self.attempts.get(command.start):
                self._start(attempt)
            case "abort" if attempt := self.attempts.get(command.abort):
                attempt.abort(CancelledError("the coordinator ended the attempt"))
            case "verify" if attempt := self.attempts.get(command.verify.attempt):
                self._background.run(self._verify(attempt, command.verify.regions))
            case "commit" if attempt := self.attempts.get(command.commit.attempt):
                attempt.committing = True
                self._background.run(self._commit(attempt, command.commit.versions))
            case "release" if attempt := self.attempts.get(command.release.attempt):
                attempt.release(keep_sources=command.release.keep_sources)
                if not command.release.keep_sources:
                    del self.attempts[attempt.id]

    async def abandon(self, error: TensorwayError) -> None:
        """The stream is lost: end all that is uncommitted. Returns once no worker moves a byte."""
        uncommitted = [attempt for attempt in self.attempts.values() if not attempt.committing]
        for attempt in uncommitted:
            attempt.abort(error)
        while any(attempt.running for attempt in uncommitted):
            await asyncio.sleep(0.005)
        for attempt in uncommitted:
            attempt.release()
            self.attempts.pop(attempt.id, None)
        # After onboarding, the coordinator sends each plan anew.
        self._forget_plans(list(self._plans))

    def _prepare(self, prepare: pb.Prepare) -> None:
        attempt_id = prepare.run.attempt
        if prepare.plan:
            self._plans[prepare.run.plan_id], prepare.plan = prepare.plan, b""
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
        if prepare.HasField("shortcut"):
            self.shortcuts.grant(prepare)
        if prepare.start:
            self._start(attempt)
        else:
            self._link.send(pb.Report(prepared=pb.Prepared(attempt=attempt_id)))

    def _run_alone(
        self, prepare: pb.Prepare, report: Callable[[Finished], None]
    ) -> LocalAttempt | None:
        """None if its plan or a rank has gone, or anything else stands in its way."""
        if prepare.run.plan_id not in self._plans:
            return None
        try:
            attempt = self._lock(prepare, report)
        except (_RefusedError, _OverlapError):
            return None
        self._start(attempt)
        return attempt

    def _lock(self, prepare: pb.Prepare, report: Callable[[Finished], None]) -> LocalAttempt:
        reads = [self._use(prepare, each, writing=False) for each in prepare.sources]
        writes = [self._use(prepare, each, writing=True) for each in prepare.destinations]
        self._check_apart(reads, writes)
        self._workers_of(prepare)
        finished = partial(self._finished, report)
        attempt = LocalAttempt(prepare, reads, writes, self._deadlines, finished)
        self.attempts[attempt.id] = attempt
        return attempt

    def _report(self, finished: Finished) -> None:
        self._link.send(pb.Report(finished=finished))

    def _use(self, prepare: pb.Prepare, attachment: int, writing: bool) -> Use:
        if (rank := self._ranks.get(attachment)) is None:
            raise _RefusedError(f"a rank on {self._node} has just left")
        locks = self._ranks.locks[rank]
        version = prepare.version if prepare.HasField("version") else None
        bank = locks.bank_to_write() if writing else locks.bank_to_read(version, prepare.retry)
        if isinstance(bank, str):
            raise _RefusedError(bank, rank.info.set)
        assert bank.memory is not None
        return Use(rank, locks, bank, bank.memory)

    def _workers_of(self, prepare: pb.Prepare) -> set[Worker]:
        workers = {self._workers.of[entry.device] for entry in prepare.run.slots}
        for worker in workers:
            if worker.port is None:
                raise _RefusedError(f"{worker.label} is restarting")
        return workers

    def _start(self, attempt: LocalAttempt) -> None:
        if attempt.finished:
            return
        try:
            workers = self._workers_of(attempt.prepare)
        except _RefusedError as refused:
            attempt.abort(TensorwayError(refused.reason))
        else:
            attempt.start(workers, self._plans.get(attempt.prepare.run.plan_id, b""))

    def _check_apart(self, reads: list[Use], writes: list[Use]) -> None:
        key = (*(use.memory.id for use in reads), 0, *(use.memory.id for use in writes))
        if key in self._apart:
            return
        for written in writes:
            for read in reads:
                # Pages of one set have been checked by their indices.
                if read.rank.info.set == written.rank.info.set:
                    continue
                if names := find_overlap(written.memory, read.memory):
                    raise _OverlapError(
                        f"the memory of tensor {names[0]!r} of {written.rank} overlaps that of "
                        f"tensor {names[1]!r} of its source, {read.rank}",
                        written.rank.info.set,
                    )
        self._apart.put(key, None)

    def _finished(
        self, report: Callable[[Finished], None], attempt: LocalAttempt, finished: Finished
    ) -> None:
        report(finished)
        if attempt.prepare.brief:
            attempt.release()
            del self.attempts[attempt.id]
        for hop in finished.traffic:
            count_link_bytes(self._node, hop.receiver, hop.network, hop.bytes)
        if finished.HasField("error"):
            fields = {"transfer": attempt.prepare.run.transfer}
            log.info("this node's part stopped: %s", finished.error.message, extra=fields)

    async def _verify(self, attempt: LocalAttempt, regions: Mapping[int, Regions]) -> None:
        self._link.send(pb.Report(checksums=await attempt.checksums(regions)))

    async def _commit(self, attempt: LocalAttempt, versions: Mapping[str, pb.Version]) -> None:
        try:
            committed = await attempt.commit(versions)
        finally:
            del self.attempts[attempt.id]
        if attempt.prepare.destinations:
            self._link.send(pb.Report(committed=committed))

    def _forget_plans(self, plan_ids: list[bytes]) -> None:
        for plan_id in plan_ids:
            self._plans.pop(plan_id, None)
            for worker in self._workers:
                if plan_id in worker.plans:
                    worker.plans.remove(plan_id)
                    worker.send(ToWorker(unload=plan_id))
