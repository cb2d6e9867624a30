"""One try at a copy: lock everywhere, measure if it quantises, run, verify if asked, and commit.

The scheduler makes an `Attempt`, and the Executor passes it the agents' reports. Each phase ends
when every node that it waits for has answered. An attempt is over only once each of its nodes has
said that its workers have stopped, or has been lost.
"""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from tensorway.coordinator.attempt.commit import Commits
from tensorway.coordinator.attempt.far_node import node_to_ask_last
from tensorway.coordinator.attempt.link_use import LinkUse
from tensorway.coordinator.attempt.scales import ScaleExchange
from tensorway.coordinator.attempt.spec import AttemptSpec
from tensorway.coordinator.attempt.verification import Verification
from tensorway.coordinator.faults import Fault, blame, cut_off, stuck_links
from tensorway.coordinator.registry.nodes import NodeRecord, Slots
from tensorway.coordinator.registry.sets import RankRecord
from tensorway.coordinator.registry.transfers import Delivery
from tensorway.core.deadlines import Deadlines
from tensorway.core.errors import CancelledError, TensorwayError
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.runs import encode_regions
from tensorway.protos.convert.values import decode_error
from tensorway.protos.runs_pb2 import Finished, RunProgress

# Measuring and hashing report no progress, so each gets a fixed time.
_SCAN_DEADLINE = 3600.0
_MOVING = RunProgress(moved=1)  # assumed of a node until it has reported


class Phase(Enum):
    PREPARING = auto()
    MEASURING = auto()
    RUNNING = auto()
    VERIFYING = auto()
    COMMITTING = auto()
    ABORTING = auto()
    COMMITTED = auto()
    ABORTED = auto()


class Refusal(NamedTuple):
    node: str
    set: str  # whose lock the node could not take; empty if the cause was another
    reason: str


class Attempt:
    def __init__(
        self,
        spec: AttemptSpec,
        nodes: Mapping[str, NodeRecord],
        slots: dict[str, Slots],
        deadlines: Deadlines,
    ) -> None:
        self.id = secrets.randbits(64)
        self.spec = spec
        self.phase = Phase.PREPARING
        self.committing = False  # all bytes have arrived, and it can no longer be aborted
        self.traffic: Counter[tuple[str, str, str]] = Counter()
        self.link_use = LinkUse()
        self.refusal: Refusal | None = None
        self.failed: dict[str, TensorwayError] = {}  # by destination, when the rest commit
        self.verify_seconds = 0.0
        self.verified: dict[str, bool] = {}
        # The attempt's nodes that have not been lost.
        self._nodes = {name: nodes[name] for name in spec.nodes}
        self._slots = slots
        self._deadlines = deadlines
        self._running = set(self._nodes)  # those whose workers may still touch memory
        self._lost: dict[str, TensorwayError] = {}
        self._errors: dict[str, TensorwayError] = {}
        self._broken_sets: dict[str, TensorwayError] = {}
        self._first_to_fail: str | None = None
        self._diagnosis: Fault | None = None
        self._cluster_nodes = nodes
        self._progress: dict[str, RunProgress] = {}
        self._over_not_before = 0.0
        self._verification: Verification | None = None
        self._scales = ScaleExchange(self.id, spec) if spec.measured_ranks else None
        self._last_byte_at = 0.0
        self._sums: dict[RankRecord, Sequence[int]] = {}
        # Worked out now, since the sources may hold something else by the time of the commit.
        self._versions = spec.versions(nodes)
        self.warnings = spec.warnings()
        self._commits = Commits(spec)
        self._held_back: dict[str, pb.Command] = {}  # the Prepare of a node that is asked last
        self._is_first_try = not any(each.refused_by for each in spec.deliveries)
        self._on_news: Callable[[], object] = lambda: None

    def start(self, on_news: Callable[[], object]) -> None:
        """Takes the slots, and sends each node its Prepare.

        `on_news` is called when the commit begins, when a destination has committed, and when the
        attempt has been aborted.
        """
        self._on_news, spec = on_news, self.spec
        commands = spec.prepares(self.id, self._cluster_nodes, self._slots)
        at_once = next(iter(commands.values())).prepare.start
        if last := node_to_ask_last(spec, self._nodes, commands):
            self._held_back[last] = commands[last]
        asked = [name for name in self._nodes if name != last]
        self._enter(Phase.RUNNING if at_once else Phase.PREPARING, asked)
        self.link_use.begin(self._nodes)
        sets = [*spec.sources, *spec.destinations]
        for name in spec.plan.nodes:
            self._nodes[name].take(self._slots.get(name, {}))
            commands[name].prepare.forget_plans.extend(
                self._nodes[name].plans.pin(spec.plan.id, sets)
            )
        for name in asked:
            self._nodes[name].peer.send(commands[name])

    @property
    def over(self) -> bool:
        return self.phase in (Phase.COMMITTED, Phase.ABORTED)

    @property
    def written(self) -> int:
        return sum(progress.written for progress in self._progress.values())

    def fault(self) -> Fault | None:
        if self._diagnosis is not None and not (self._lost or self._broken_sets):
            return self._diagnosis
        return blame(self._lost, self._errors, self._broken_sets, self._first_to_fail)

    def waiting_for(self) -> str:
        if self.phase is not Phase.RUNNING:
            nodes = self._commits.nodes if self.committing else self._awaited
            return f"{self.phase.name.lower()} on {', '.join(sorted(nodes)[:4])}"
        waits = [
            f"{node} waits for {peer.node}/{peer.name}"
            for node, progress in self._progress.items()
            for peer in progress.waiting_for[:2]
        ]
        return ", ".join(waits[:4])

    def prepared(self, node: str, message: pb.Prepared) -> None:
        if self._is_first_try and node in self._nodes:
            self._nodes[node].refuses = bool(message.refusal)
        if message.refusal:
            self.refusal = self.refusal or Refusal(node, message.refusing_set, message.refusal)
            self._running.discard(node)
            self.abort()
            self._answered(node)
        elif self.phase is Phase.PREPARING:
            self._answered(node)

    def measured(self, node: str, message: pb.Scales) -> None:
        if self.phase is Phase.MEASURING and self._scales is not None:
            self._scales.add(message.scales)
            self._answered(node)

    def finished(self, node: str, message: Finished) -> None:
        self._running.discard(node)
        self._progress[node] = RunProgress(written=message.written)
        for hop in message.traffic:
            self.traffic[node, hop.receiver, hop.network] += hop.bytes
            # A delta's few bytes leave as they are encoded, so their time says nothing of the link.
            if self.spec.coding is None or self.spec.coding.base is None:
                self.link_use.add(node, hop)
        if message.HasField("error"):
            error = decode_error(message.error)
            if not (isinstance(error, CancelledError) and self.phase is Phase.ABORTING):
                self._errors[node] = error
                self._broken_sets |= dict.fromkeys(message.broken_sets, error)
            if self.phase is not Phase.ABORTING:
                self._first_to_fail = node
            self.abort()
        self._answered(node)

    def checksums(self, node: str, message: pb.Checksums) -> None:
        if self.phase is not Phase.VERIFYING or self._verification is None:
            return
        if message.HasField("error"):
            self._errors[node] = decode_error(message.error)
            self.abort()
            return
        for rank in self._verification.regions:
            if rank.device.node == node:
                self._sums[rank] = list(message.sums[rank.attachment].sums)
        self._answered(node)

    def committed(self, node: str, message: pb.Committed) -> None:
        if self.phase is Phase.COMMITTING:
            self.failed |= {name: decode_error(error) for name, error in message.errors.items()}
            self._commits.answered(node, message.destination)
            self._check_commits()

    def take_committed(self) -> list[Delivery]:
        """Gives the deliveries that have ended since the last call. `failed` has their errors."""
        return self._commits.take_done()

    def progress(self, node: str, message: RunProgress) -> None:
        if node in self._running:
            if message.moved != self._progress.get(node, RunProgress()).moved:
                self._moved_at = time.monotonic()
            self._progress[node] = message
        elif self.phase is Phase.COMMITTING:
            self._commits.still_working(node)

    def lose(self, record: NodeRecord, error: TensorwayError) -> None:
        """Takes note that a node has gone, and aborts if the attempt still needed it."""
        node = record.node.name
        if self._nodes.get(node) is not record:
            return
        del self._nodes[node]
        if self.committing:
            self.failed |= dict.fromkeys(self._commits.answered(node, ""), error)
            self._check_commits()
            return
        owners = [rank.owner for rank in self.spec.written_ranks if rank.device.node == node]
        self.failed |= {owner.name: error for owner in owners}
        if node in self._running and not all(owner.versioned for owner in owners):
            # No lock guards unversioned memory, and the node may not know that its stream has
            # ended. So the attempt is not over until its workers' lease has lapsed.
            lease_ends = record.peer.heard_at + self._deadlines.silence
            self._over_not_before = max(self._over_not_before, lease_ends)
        if node in self._running or self.phase is Phase.VERIFYING:
            self._lost[node] = error
            self._running.discard(node)
            self.abort()
        self._answered(node)

    def abort(self) -> None:
        """Tells the nodes to stop. It does nothing once the commit has begun."""
        if self.phase in (Phase.PREPARING, Phase.MEASURING, Phase.RUNNING, Phase.VERIFYING):
            self._running -= self._held_back.keys()
            self._enter(Phase.ABORTING, self._running)
            self._tell(self._running, pb.Command(abort=self.id))
            self._advance()

    def tick(self, now: float) -> None:
        """Checks the deadlines."""
        quiet = now - self._moved_at
        if self.phase is Phase.RUNNING and quiet > self._deadlines.stall:
            who = self.waiting_for() or f"{', '.join(sorted(self._running))} did not finish"
            error, stuck = TensorwayError(f"no byte moved for {quiet:.1f} s: {who}"), self._stuck()
            self._give_up(Fault(error, retry=bool(stuck), links=stuck))
        elif self.phase is Phase.RUNNING and now - self._entered_at > self._deadlines.reroute:
            self._check_suspects(now)
        elif self.phase in (Phase.MEASURING, Phase.VERIFYING) and quiet > _SCAN_DEADLINE:
            self._give_up(Fault(TensorwayError(f"timed out {self.waiting_for()}")))
        elif self.phase is Phase.PREPARING and quiet > self._deadlines.stall:
            self._expel(self._awaited, "take an attempt's locks")
        elif self.phase is Phase.ABORTING and quiet > self._deadlines.total:
            self._expel(self._awaited, "stop an attempt")
        elif self.phase is Phase.COMMITTING:
            self._expel(self._commits.overdue(now, self._nodes, self._deadlines), "commit a copy")
        self._advance()

    def share(self, fault: Fault) -> None:
        """Gives up at once if this attempt is stuck on a node that another found cut off."""
        if self.phase is Phase.RUNNING and any(fault.node in link for link in self._stuck()):
            self._give_up(fault)

    def free_resources(self) -> None:
        """Gives back the slots and unpins the plan, once no worker is running."""
        for name in self.spec.plan.nodes.keys() & self._nodes.keys():
            self._nodes[name].give_back(self._slots.get(name, {}))
            self._nodes[name].plans.unpin(self.spec.plan.id)

    def release(self, keep_sources: bool = False) -> None:
        """Frees the locks of an aborted attempt."""
        if not self.spec.one_phase:
            release = pb.Release(attempt=self.id, keep_sources=keep_sources)
            self._tell(self._nodes, pb.Command(release=release))

    def _enter(self, phase: Phase, awaited: Iterable[str]) -> None:
        self.phase, self._awaited = phase, set(awaited)
        self._entered_at = self._moved_at = time.monotonic()

    def _expel(self, nodes: Iterable[str], task: str) -> None:
        """Drops nodes that send heartbeats but do not answer.

        Such a node may still hold locks, or write. Losing its stream makes it stop and let go.
        """
        for name in nodes:
            self._nodes[name].peer.expelled = f"it did not {task} in time"

    def _give_up(self, fault: Fault) -> None:
        self._diagnosis = fault
        self.abort()

    def _stuck(self) -> frozenset[tuple[str, str]]:
        reports = {node: self._progress.get(node, RunProgress()) for node in self._running}
        return stuck_links({node: {p.node for p in r.waiting_for} for node, r in reports.items()})

    def _check_suspects(self, now: float) -> None:
        """Gives up early on a node whose link broke just now, if it still moves no byte.

        Trying every other way to a node that is cut off would take one timeout for each.
        """
        suspects = {name for name, record in self._nodes.items() if now < record.suspect_until}
        idle = {n for n in suspects & self._running if not self._progress.get(n, _MOVING).moved}
        for node, peer in sorted(self._stuck()) if idle else ():
            if node in idle and peer not in suspects:
                return self._give_up(cut_off(node, self._cluster_nodes))
            if node in idle:
                error = TensorwayError(f"no data passes between nodes {node} and {peer}")
                return self._give_up(Fault(error, retry=True, links=frozenset([(node, peer)])))
        return None

    def _tell(self, nodes: Iterable[str], command: pb.Command) -> None:
        for name in nodes:
            self._nodes[name].peer.send(command)

    def _tell_each(self, commands: Mapping[str, pb.Command]) -> None:
        for name, command in commands.items():
            self._nodes[name].peer.send(command)

    def _answered(self, node: str) -> None:
        self._awaited.discard(node)
        self._advance()

    def _advance(self) -> None:
        """Goes on to the next phase, if this one waits for no more nodes."""
        if self._awaited or self.over or self.committing:
            return
        if self.phase is Phase.PREPARING and self._scales is not None:
            self._enter(Phase.MEASURING, requests := self._scales.requests())
            self._tell_each(requests)
        elif self.phase is Phase.MEASURING and not (self._scales and self._scales.is_complete):
            self._give_up(Fault(TensorwayError("a source reported the wrong number of scales")))
        elif self.phase in (Phase.PREPARING, Phase.MEASURING):
            self._start_nodes()
        elif self.phase is Phase.ABORTING:
            if time.monotonic() >= self._over_not_before:
                self.phase = Phase.ABORTED
                self._on_news()
        elif self.phase is Phase.RUNNING and self.written != self.spec.bytes:
            wrong = (
                f"the workers wrote {self.written:,} bytes, but the plan has {self.spec.bytes:,}"
            )
            self._give_up(Fault(TensorwayError(wrong)))
        elif self.phase is Phase.RUNNING and self.spec.needs_checksums:
            self._verify()
        else:
            self._commit()

    def _start_nodes(self) -> None:
        self._enter(Phase.RUNNING, self._nodes)
        starts = dict.fromkeys(self._nodes.keys() - self._held_back, pb.Command(start=self.id))
        self._tell_each(starts | (self._scales.starts() if self._scales else {}))
        while self._held_back:
            name, command = self._held_back.popitem()
            command.prepare.start = True
            self._tell([name], command)

    def _verify(self) -> None:
        self._last_byte_at = time.monotonic()
        verification = self._verification = Verification(self.spec)
        asked: dict[str, pb.Verify] = {}
        for rank, regions in verification.regions.items():
            message = asked.setdefault(rank.device.node, pb.Verify(attempt=self.id))
            message.regions[rank.attachment].CopyFrom(encode_regions(regions))
        self._enter(Phase.VERIFYING, asked)
        if gone := asked.keys() - self._nodes.keys():
            error = TensorwayError(f"cannot verify: node {min(gone)} was lost")
            self._give_up(Fault(error, retry=True))
            return
        for name, message in asked.items():
            self._nodes[name].peer.send(pb.Command(verify=message))
        self._advance()

    def _commit(self) -> None:
        """Every node has finished, so all bytes were passed on, and each source held its lock."""
        if self._verification is not None:
            wrong = self._verification.mismatches(self._sums)
            self._verification = None
            self.verify_seconds = time.monotonic() - self._last_byte_at
            if self.spec.request.verify:
                self.verified = {d.name: d.name not in wrong for d in self.spec.destinations}
            self.failed |= wrong
        self.phase, self.committing = Phase.COMMITTING, True
        if not self.spec.one_phase:
            versions = {name: v for name, v in self._versions.items() if name not in self.failed}
            commit = pb.Commit(attempt=self.id, versions=versions, each=True)
            self._tell(self._nodes, pb.Command(commit=commit))
        self._commits.begin(() if self.spec.one_phase else self._nodes)
        self._check_commits()

    def _check_commits(self) -> None:
        if not self._commits.nodes:
            self.phase = Phase.COMMITTED
        self._on_news()
