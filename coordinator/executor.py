"""The Executor: the one thread that touches the Planner and the registries.

The Handler posts tasks from its event loop. The Executor runs them in order, and then lets the
scheduler start what has become possible. It never waits on the network, so nothing that it owns
needs a lock.
"""

import contextlib
import logging
import queue
import threading
import time
from concurrent.futures import Future

from tensorway.coordinator.peer import Peer, Requester
from tensorway.coordinator.planning.planning import Planning
from tensorway.coordinator.registry.nodes import NodeRecord, Nodes
from tensorway.coordinator.registry.sets import RankRecord, Sets
from tensorway.coordinator.requests import Requests
from tensorway.coordinator.scheduler import Scheduler
from tensorway.coordinator.tasks import (
    Drain,
    ExecutorTask,
    Leave,
    Onboard,
    PlanMade,
    Reports,
    Stop,
    Tick,
)
from tensorway.core.cluster.topology import Uplink
from tensorway.core.deadlines import LONGEST_RETRY_PAUSE, Deadlines
from tensorway.core.errors import CancelledError, TensorwayError
from tensorway.core.release import FIRST_RELEASE, PLAN_TABLES, RELEASE, Release, require_feature
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.values import decode_node, decode_uplink
from tensorway.telemetry.counters import wait_counter

log = logging.getLogger(__name__)

_QUEUE = wait_counter("executor.queue")
_TASKS_PER_PASS = 1024
# A restarted coordinator starts no copy for this long. Until every agent has onboarded again, a
# stale replica could look like the holder of the newest version.
_REJOIN_SECONDS = LONGEST_RETRY_PAUSE + 0.75


class Executor:
    def __init__(self, deadlines: Deadlines, uplinks: tuple[Uplink, ...] = ()) -> None:
        self._deadlines = deadlines
        self._uplinks = uplinks
        self._tasks: queue.SimpleQueue[tuple[ExecutorTask, int]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="executor", daemon=True)
        self._started_at = time.monotonic()
        self._paused_until = 0.0
        self._draining: Future[None] | None = None
        self._acknowledge: list[Requester] = []

    @property
    def backlog(self) -> int:
        return self._tasks.qsize()

    def start(self) -> None:
        self._thread.start()

    def post(self, task: ExecutorTask) -> None:
        """Queues a task. Any thread may call this."""
        self._tasks.put((task, _QUEUE.begin()))

    def stop(self) -> None:
        self.post(Stop())
        self._thread.join(self._deadlines.total)

    def _run(self) -> None:
        # Made here, so that no other thread ever holds a reference.
        self._nodes, self._sets, self._planning = Nodes(), Sets(), Planning(self.post)
        self._scheduler = Scheduler(self._nodes, self._sets, self._planning, self._deadlines)
        self._requests = Requests(self._nodes, self._sets, self._planning, self._scheduler)
        with contextlib.closing(self._planning):
            while self._work_through_queue():
                try:
                    self._after_tasks()
                except Exception:
                    log.exception("scheduling failed")

    def _work_through_queue(self) -> bool:
        """Runs every queued task, so that pulls which arrive together are planned together.

        Returns False once it is told to stop.
        """
        for _ in range(_TASKS_PER_PASS):
            task, queued_at = self._tasks.get()
            _QUEUE.end(queued_at)
            if isinstance(task, Stop):
                return False
            try:
                self._execute(task)
                self._scheduler.settle()
            except Exception:
                log.exception("a task failed", extra={"task": type(task).__name__})
            if self._tasks.empty():
                break
        return True

    def _after_tasks(self) -> None:
        if self._draining is None:
            if time.monotonic() >= self._paused_until:
                self._scheduler.schedule()
        elif not self._scheduler.attempts and not self._draining.done():
            self._draining.set_result(None)
        # A write is acknowledged only after scheduling, so that the pulls which waited for its
        # version lock it before the writer can begin the next one.
        while self._acknowledge:
            self._acknowledge.pop().reply()

    def _execute(self, task: ExecutorTask) -> None:
        match task:
            case Reports(peer, reports):
                for report in reports:
                    self._report(peer, report)
            case Onboard(peer, request, done):
                try:
                    self._onboard(peer, request)
                    done.set_result(None)
                except Exception as error:
                    done.set_exception(error)
            case Leave(peer, reason):
                self._leave(peer, reason)
            case PlanMade():
                self._planning.finish(task)
            case Tick():
                for attempt in self._scheduler.attempts.values():
                    attempt.tick(time.monotonic())
            case Drain(done):
                self._draining = done

    def _onboard(self, peer: Peer, request: pb.OnboardNodeAgentRequest) -> None:
        node, release = decode_node(request.node), FIRST_RELEASE
        if request.release:
            # Release 0.1.0 reads these tables without saying so. Any other agent must say that
            # it does, or it would look ready and then fail every copy.
            release = Release(request.release, frozenset(request.features))
            require_feature({node.name: release}, PLAN_TABLES, f"a coordinator of {RELEASE}")
        uplinks = self._uplinks or tuple(map(decode_uplink, request.uplinks))
        self._planning.planner.add_participant(node, uplinks)
        self._nodes.add(NodeRecord(node, peer, dict(request.ports.ports), release))
        for rank in request.ranks:
            try:
                self._sets.attach(node.name, rank)
            except TensorwayError as error:
                # Another process attached as this rank while its node was out of touch.
                evict = pb.Evict(attachment=rank.state.attachment, reason=str(error))
                peer.send(pb.Command(evict=evict))
        if request.ranks:
            self._paused_until = self._started_at + _REJOIN_SECONDS
        self._scheduler.changes += 1
        log.info("node onboarded", extra={"node": node.name, "devices": len(node.devices)})

    def _leave(self, peer: Peer, reason: str) -> None:
        if (record := self._nodes.of(peer)) is None:
            self._requests.drop(peer, CancelledError("the command that asked for it has ended"))
            return
        error = TensorwayError(f"node {peer.node} was lost: {reason}")
        log.log(logging.INFO if record.draining else logging.WARNING, "%s", error)
        self._nodes.remove(record)
        self._planning.planner.remove_participant(peer.node)
        for attempt in self._scheduler.attempts.values():
            attempt.lose(record, error)
        for rank in self._sets.ranks_on(peer.node):
            self._detach(rank, f"{rank} is gone, as {error}", died=True)
        self._requests.drop(peer, error)

    def _detach(self, rank: RankRecord, reason: str, died: bool) -> None:
        self._sets.detach(rank, reason, died)
        self._scheduler.changes += 1
        for pull in self._scheduler.pulls.abandon(rank.owner.name):
            self._scheduler.end(pull.deliveries[0], TensorwayError(reason))
        if not rank.owner.ranks:
            self._scheduler.tags.forget(rank.owner.name)

    def _report(self, peer: Peer, report: pb.Report) -> None:
        requester = Requester(peer, report.id or report.request.id)
        try:
            record = self._nodes.of(peer)
            if report.HasField("request") and (record is not None or not peer.node):
                self._requests.handle(peer, report.request)
            elif record is not None:
                self._node_report(record, report)
                if report.id:
                    self._acknowledge.append(requester)
        except Exception as error:
            if not isinstance(error, TensorwayError):
                log.exception("a report could not be handled", extra={"node": peer.node})
            requester.fail(error)

    def _node_report(self, record: NodeRecord, report: pb.Report) -> None:
        node, attempts = record.node.name, self._scheduler.attempts
        match kind := report.WhichOneof("kind"):
            case "prepared" | "finished" | "checksums" | "committed":
                message = getattr(report, kind)
                if (attempt := attempts.get(message.attempt)) is not None:
                    getattr(attempt, kind)(node, message)
                return
            case "heartbeat":
                for progress in report.heartbeat.runs:
                    if (attempt := attempts.get(progress.attempt)) is not None:
                        attempt.progress(node, progress)
                return
            case "attach":
                record.node.device(report.attach.device)
                self._sets.attach(node, report.attach)
            case "state" if rank := self._sets.rank(node, report.state.attachment):
                rank.owner.update(rank, report.state)
            case "detach" if rank := self._sets.rank(node, report.detach.attachment):
                how = "died" if report.detach.died else "has detached"
                self._detach(rank, f"{rank}, on {node}, {how}", report.detach.died)
            case "ports":
                record.ports = dict(report.ports.ports)
            case "draining":
                record.draining = True
                self._planning.planner.remove_participant(node)
        self._scheduler.changes += 1
