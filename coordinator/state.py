"""All that the coordinator knows, and how each task changes it.

Only the Executor's thread may touch it. It has no thread or socket of its own, so a test can drive
it task by task.
"""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

from tensorway.coordinator.grants.granter import Granter
from tensorway.coordinator.peer import Peer, Requester
from tensorway.coordinator.planning.planning import Planning
from tensorway.coordinator.registry.nodes import NodeRecord, Nodes
from tensorway.coordinator.registry.sets import RankRecord, Sets
from tensorway.coordinator.registry.transfers import Delivery
from tensorway.coordinator.requests import Requests
from tensorway.coordinator.schedule.scheduler import Scheduler
from tensorway.coordinator.tasks import (
    Drain,
    ExecutorTask,
    Leave,
    Onboard,
    PlanMade,
    Reports,
    Tick,
)
from tensorway.coordinator.waits import Event, Waits
from tensorway.core.cluster.topology import Uplink
from tensorway.core.deadlines import LONGEST_RETRY_PAUSE, Deadlines
from tensorway.core.errors import CancelledError, TensorwayError
from tensorway.core.release import (
    FIRST_RELEASE,
    HOP_OPTIONS,
    PLAN_TABLES,
    RELEASE,
    Release,
    require_feature,
)
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.values import decode_node, decode_uplink

log = logging.getLogger(__name__)

# A restarted coordinator starts no copy for this long. Until every agent has onboarded again, a
# stale replica could look like the holder of the newest version.
_REJOIN_SECONDS = LONGEST_RETRY_PAUSE + 0.75


class CoordinatorState:
    def __init__(
        self,
        deadlines: Deadlines,
        uplinks: tuple[Uplink, ...],
        post: Callable[[ExecutorTask], None],
    ) -> None:
        self._uplinks = uplinks
        self._started_at = time.monotonic()
        self._paused_until = 0.0
        self._draining: Future[None] | None = None
        self._acknowledge: list[Requester] = []
        self._waits = Waits[Delivery]()
        parts = Nodes(), Sets(self._waits.wake), Planning(post)
        self._nodes, self._sets, self._planning = parts
        self._scheduler = Scheduler(*parts, self._waits, deadlines)
        self._granter = Granter(*parts, self._scheduler.deliveries, lambda: post(Tick()))
        self._requests = Requests(*parts, self._scheduler, self._granter)

    def schedule(self) -> None:
        """Starts what the tasks since the last call have made possible."""
        if self._draining is None:
            if time.monotonic() >= self._paused_until:
                self._scheduler.schedule()
                self._granter.advance()
        elif not self._scheduler.attempts and not self._draining.done():
            self._draining.set_result(None)
        # A write is acknowledged only after scheduling, so that the pulls which waited for its
        # version lock it before the writer can begin the next one.
        while self._acknowledge:
            self._acknowledge.pop().reply()

    def execute(self, task: ExecutorTask) -> None:
        self._execute(task)
        self._scheduler.settle()

    def close(self) -> None:
        self._planning.close()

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
                self._waits.wake((Event.PLAN,))
            case Tick(now):
                self._waits.wake_due(now)
                self._nodes.link_speeds.forget_old(now)
                for attempt in self._scheduler.attempts.values():
                    attempt.tick(now)
            case Drain(done):
                self._draining = done

    def _onboard(self, peer: Peer, request: pb.OnboardNodeAgentRequest) -> None:
        node, release = decode_node(request.node), FIRST_RELEASE
        if request.release:
            # Release 0.1.0 reads these tables without saying so. Any other agent must say that
            # it does, or it would look ready and then fail every copy.
            release = Release(request.release, frozenset(request.features))
            require_feature({node.name: release}, PLAN_TABLES, f"a coordinator of {RELEASE}")
        if HOP_OPTIONS not in release.features:
            node = replace(node, no_tls=f"runs release {release.number}, which cannot encrypt")
        reported = tuple(map(decode_uplink, request.uplinks))
        uplinks = [uplink.with_options_of(reported) for uplink in self._uplinks] or reported
        known = self._planning.planner.topology.uplinks
        self._planning.planner.add_participant(node, uplinks)
        for uplink in self._planning.planner.topology.uplinks:
            # A grant sends in the clear, so it must not outlast this agent's wish for encryption.
            if uplink.encrypt and uplink not in known:
                self._granter.end_across(uplink)
        self._nodes.add(NodeRecord(node, peer, dict(request.ports.ports), release))
        for rank in request.ranks:
            try:
                self._sets.attach(node.name, rank)
            except TensorwayError as error:
                # Another process attached as this rank while its node was out of touch.
                evict = pb.Evict(attachment=rank.state.attachment, reason=str(error))
                peer.send(pb.Command(evict=evict))
        self._granter.onboard(self._nodes.ready[node.name], request)
        if request.ranks:
            self._paused_until = self._started_at + _REJOIN_SECONDS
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
        self._granter.leave(record)
        self._waits.wake((Event.NODE, peer.node))

    def _detach(self, rank: RankRecord, reason: str, died: bool) -> None:
        self._sets.detach(rank, reason, died)
        deliveries = self._scheduler.deliveries
        for pull in deliveries.pulls.abandon(rank.owner.name):
            deliveries.end(pull.deliveries[0], TensorwayError(reason))
        deliveries.tags.forget(rank.owner.name, rank.rank)
        self._granter.detached(rank)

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
        match report.WhichOneof("kind"):
            case "prepared" if attempt := attempts.get(report.prepared.attempt):
                attempt.prepared(node, report.prepared)
            case "finished" if attempt := attempts.get(report.finished.attempt):
                attempt.finished(node, report.finished)
            case "measured" if attempt := attempts.get(report.measured.attempt):
                attempt.measured(node, report.measured)
            case "checksums" if attempt := attempts.get(report.checksums.attempt):
                attempt.checksums(node, report.checksums)
            case "committed" if attempt := attempts.get(report.committed.attempt):
                attempt.committed(node, report.committed)
            case "heartbeat":
                for progress in report.heartbeat.runs:
                    if (attempt := attempts.get(progress.attempt)) is not None:
                        attempt.progress(node, progress)
            case "attach":
                record.node.device(report.attach.device)
                self._sets.attach(node, report.attach)
            case "state" if rank := self._sets.rank(node, report.state.attachment):
                self._sets.update(rank, report.state)
            case "detach" if rank := self._sets.rank(node, report.detach.attachment):
                how = "died" if report.detach.died else "has detached"
                self._detach(rank, f"{rank}, on {node}, {how}", report.detach.died)
            case "unlocked" if report.unlocked_set:
                self._waits.wake((Event.LOCKS, report.unlocked_set))
            case "unlocked":
                self._waits.wake((Event.NODE, node))
            case "grants":
                self._granter.report(record, report.grants)
            case "ports":
                record.ports = dict(report.ports.ports)
                self._waits.wake((Event.NODE, node))
            case "round_trip":
                record.round_trip = report.round_trip
            case "draining":
                record.draining = True
                self._nodes.link_speeds.forget_node(node)
                self._planning.planner.remove_participant(node)
                self._waits.wake((Event.NODE, node))
