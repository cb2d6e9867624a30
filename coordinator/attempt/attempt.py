"""One try at a copy: lock everywhere, run, verify if asked, and commit.

The scheduler makes an `Attempt`, and the Executor passes it the agents' reports. Each phase ends
when every node that it waits for has answered. An attempt is over only once each of its nodes has
said that its workers have stopped, or has been lost.
"""

import secrets
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto

from tensorway.coordinator.attempt.spec import AttemptSpec
from tensorway.coordinator.attempt.verification import Verification
from tensorway.coordinator.faults import Fault, blame, cut_off, stuck_links
from tensorway.coordinator.registry.nodes import NodeRecord, Slots
from tensorway.coordinator.registry.sets import RankRecord
from tensorway.coordinator.resolve.versions import fidelity_after
from tensorway.core.deadlines import Deadlines
from tensorway.core.errors import CancelledError, TensorwayError
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.runs import encode_regions
from tensorway.protos.convert.values import decode_error
from tensorway.protos.runs_pb2 import Finished, RunProgress

# Hashing reports no progress, so it gets a fixed time.
_VERIFY_DEADLINE = 3600.0
_MOVING = RunProgress(moved=1)  # assumed of a node until it has reported


class Phase(Enum):
    PREPARING = auto()
    RUNNING = auto()
    VERIFYING = auto()
    COMMITTING = auto()
    ABORTING = auto()
    COMMITTED = auto()
    ABORTED = auto()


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
        self.bytes = spec.bytes
        self.traffic: Counter[tuple[str, str, str]] = Counter()
        self.refusal: pb.Prepared | None = None
        self.failed: dict[str, TensorwayError] = {}  # by destination, when the rest commit
        self.verify_seconds = 0.0
        self.verified: dict[str, bool] = {}
        self._nodes = {name: nodes[name] for name in spec.nodes}
        self._slots = slots
        self._deadlines = deadlines
        self._running = set(self._nodes)
        self._lost: dict[str, TensorwayError] = {}
        self._errors: dict[str, TensorwayError] = {}
        self._broken_sets: dict[str, TensorwayError] = {}
        self._first_to_fail: str | None = None
        self._diagnosis: Fault | None = None
        self._every_node = nodes
        self._progress: dict[str, RunProgress] = {}
        self._not_before = 0.0
        self._verification: Verification | None = None
        self._last_byte_at = 0.0
        self._sums: dict[RankRecord, Sequence[int]] = {}
        self._versions = self._versions_to_commit()
        commands = spec.prepares(self.id, nodes, slots)
        at_once = next(iter(commands.values())).prepare.start
        self._enter(Phase.RUNNING if at_once else Phase.PREPARING, self._nodes)
        for name, some in slots.items():
            nodes[name].take(some)
        for name, command in commands.items():
            nodes[name].peer.send(command)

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
            return f"{self.phase.name.lower()} on {', '.join(sorted(self._awaited)[:4])}"
        waits = [
            f"{node} waits for {peer.node}/{peer.name}"
            for node, progress in self._progress.items()
            for peer in progress.waiting_for[:2]
        ]
        return ", ".join(waits[:4])

    def prepared(self, node: str, message: pb.Prepared) -> None:
        if message.refusal:
            self.refusal = self.refusal or message
            self._running.discard(node)
            self.abort()
            self._answered(node)
        elif self.phase is Phase.PREPARING:
            self._answered(node)

    def finished(self, node: str, message: Finished) -> None:
        self._running.discard(node)
        self._progress[node] = RunProgress(written=message.written)
        for hop in message.traffic:
            self.traffic[node, hop.receiver, hop.network] += hop.bytes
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
                self._sums[rank] = list(message.sums[rank.state.attachment].sums)
        self._answered(node)

    def committed(self, node: str, message: pb.Committed) -> None:
        self.failed |= {name: decode_error(error) for name, error in message.errors.items()}
        self._answered(node)

    def progress(self, node: str, message: RunProgress) -> None:
        if node in self._running:
            if message.moved != self._progress.get(node, RunProgress()).moved:
                self._moved_at = time.monotonic()
            self._progress[node] = message

    def lose(self, record: NodeRecord, error: TensorwayError) -> None:
        """Takes note that a node has gone, and aborts if the attempt still needed it."""
        node = record.node.name
        if self._nodes.get(node) is not record:
            return
        del self._nodes[node]
        owners = [rank.owner for rank in self.spec.written if rank.device.node == node]
        if self.phase is not Phase.COMMITTING or node in self._awaited:
            self.failed |= {owner.name: error for owner in owners}
        if node in self._running and not all(owner.versioned for owner in owners):
            # No lock guards unversioned memory, and the node may not know that its stream has
            # ended. So the attempt is not over until its workers' lease has lapsed.
            lease_ends = record.peer.heard_at + self._deadlines.silence
            self._not_before = max(self._not_before, lease_ends)
        if node in self._running or self.phase is Phase.VERIFYING:
            self._lost[node] = error
            self._running.discard(node)
            self.abort()
        self._answered(node)

    def abort(self) -> None:
        """Tells the nodes to stop. It does nothing once the commit has begun."""
        if self.phase in (Phase.PREPARING, Phase.RUNNING, Phase.VERIFYING):
            self._enter(Phase.ABORTING, self._running)
            self._tell(self._running, pb.Command(abort=self.id))
            self._answered("")

    def tick(self, now: float) -> None:
        """Checks the deadlines."""
        quiet = now - self._moved_at
        if self.phase is Phase.RUNNING and quiet > self._deadlines.stall:
            who = self.waiting_for() or f"{', '.join(sorted(self._running))} did not finish"
            error, stuck = TensorwayError(f"no byte moved for {quiet:.1f} s: {who}"), self._stuck()
            self._give_up(Fault(error, retry=bool(stuck), links=stuck))
        elif self.phase is Phase.RUNNING and now - self._entered_at > self._deadlines.reroute:
            self._check_suspects(now)
        elif self.phase is Phase.VERIFYING and quiet > _VERIFY_DEADLINE:
            self._give_up(Fault(TensorwayError(f"timed out {self.waiting_for()}")))
        self._answered("")

    def share(self, fault: Fault) -> None:
        """Gives up at once if this attempt is stuck on a node that another found cut off."""
        if self.phase is Phase.RUNNING and any(fault.node in link for link in self._stuck()):
            self._give_up(fault)

    def free_slots(self) -> None:
        for name, slots in self._slots.items():
            if name in self._nodes:
                self._nodes[name].give_back(slots)

    def release(self, keep_sources: bool = False) -> None:
        """Frees the locks of an aborted attempt."""
        if not self.spec.one_phase:
            release = pb.Release(attempt=self.id, keep_sources=keep_sources)
            self._tell(self._nodes, pb.Command(release=release))

    def _enter(self, phase: Phase, awaited: Iterable[str]) -> None:
        self.phase, self._awaited = phase, set(awaited)
        self._entered_at = self._moved_at = time.monotonic()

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
                return self._give_up(cut_off(node, self._every_node))
            if node in idle:
                error = TensorwayError(f"no data passes between nodes {node} and {peer}")
                return self._give_up(Fault(error, retry=True, links=frozenset([(node, peer)])))
        return None

    def _tell(self, nodes: Iterable[str], command: pb.Command) -> None:
        for name in nodes:
            self._nodes[name].peer.send(command)

    def _answered(self, node: str) -> None:
        """Stops waiting for this node, and goes on to the next phase if it was the last."""
        self._awaited.discard(node)
        if self._awaited or self.over:
            return
        if self.phase is Phase.PREPARING:
            self._enter(Phase.RUNNING, self._nodes)
            self._tell(self._nodes, pb.Command(start=self.id))
        elif self.phase is Phase.ABORTING:
            if time.monotonic() >= self._not_before:
                self.phase = Phase.ABORTED
        elif self.phase is Phase.RUNNING and self.spec.verify:
            self._verify()
        elif self.phase is Phase.COMMITTING or self.spec.one_phase:
            self.phase = Phase.COMMITTED
        else:
            self._commit()

    def _verify(self) -> None:
        self._last_byte_at, spec = time.monotonic(), self.spec
        verification = self._verification = Verification(spec.read, spec.written, spec.copied)
        asked: dict[str, pb.Verify] = {}
        for rank, regions in verification.regions.items():
            message = asked.setdefault(rank.device.node, pb.Verify(attempt=self.id))
            message.regions[rank.state.attachment].CopyFrom(encode_regions(regions))
        self._enter(Phase.VERIFYING, asked)
        if gone := asked.keys() - self._nodes.keys():
            error = TensorwayError(f"cannot verify: node {min(gone)} was lost")
            self._give_up(Fault(error, retry=True))
            return
        for name, message in asked.items():
            self._nodes[name].peer.send(pb.Command(verify=message))
        self._answered("")

    def _commit(self) -> None:
        if self._verification is not None:
            wrong = self._verification.mismatches(self._sums)
            self._verification = None
            self.verify_seconds = time.monotonic() - self._last_byte_at
            self.verified = {d.name: d.name not in wrong for d in self.spec.destinations}
            self.failed |= wrong
        versions = {name: v for name, v in self._versions.items() if name not in self.failed}
        self._tell(self._nodes, pb.Command(commit=pb.Commit(attempt=self.id, versions=versions)))
        # Only destinations must answer, so that a frozen source or relay delays nobody.
        written = {rank.device.node for rank in self.spec.written}
        self._enter(Phase.COMMITTING, written & self._nodes.keys())
        self._answered("")

    def _versions_to_commit(self) -> dict[str, pb.Version]:
        spec, version = self.spec, self.spec.version
        if version is None:
            return {}
        return {
            each.name: pb.Version(
                origin=version.origin,
                epoch=version.epoch,
                number=version.number,
                fidelity=fidelity_after(spec.read_sets, version, each, spec.names),
            )
            for each in spec.destinations
            if each.versioned
        }
