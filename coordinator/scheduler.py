"""Decides which deliveries start now, and what becomes of them when their attempt ends.

The Executor calls `schedule` after each batch of tasks, and `settle` after each task. Deliveries
that are ready and want the same bytes share one attempt, so one broadcast serves them all.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from tensorway.coordinator.attempt.attempt import Attempt, Phase
from tensorway.coordinator.attempt.spec import AttemptSpec
from tensorway.coordinator.faults import Fault
from tensorway.coordinator.planning.planning import Planning
from tensorway.coordinator.registry.nodes import Nodes
from tensorway.coordinator.registry.pulls import Pulls
from tensorway.coordinator.registry.sets import SetRecord, Sets
from tensorway.coordinator.registry.tags import Tags
from tensorway.coordinator.registry.transfers import Delivery, Transfers
from tensorway.coordinator.resolve.readiness import Readiness, Ready, check_not_frozen
from tensorway.coordinator.resolve.selection import Names
from tensorway.coordinator.resolve.sources import choose_sources
from tensorway.coordinator.resolve.ties import names_to_copy
from tensorway.core.deadlines import Deadlines
from tensorway.core.errors import TensorwayError
from tensorway.core.plans.problem import CopyProblem
from tensorway.protos.convert.values import decode_hints
from tensorway.telemetry.counters import WaitCounter, wait_counter
from tensorway.telemetry.metrics import count_link_bytes

log = logging.getLogger(__name__)

_VERSION = wait_counter("transfer.version")
_LOCKS = wait_counter("transfer.locks")
_REGISTERS = wait_counter("transfer.registers")

_MAX_FAULTS = 5


class Scheduler:
    def __init__(self, nodes: Nodes, sets: Sets, planning: Planning, deadlines: Deadlines) -> None:
        self.transfers = Transfers()
        self.pulls = Pulls(self.transfers)
        self.tags = Tags()
        self.attempts: dict[int, Attempt] = {}
        # Counts the events after which an agent may grant a lock that it refused. A refused
        # delivery tries again once this has risen.
        self.changes = 0
        self._nodes = nodes
        self._sets = sets
        self._planning = planning
        self._deadlines = deadlines
        self._readiness = Readiness(sets, self.pulls, deadlines.stall)
        self._changes_at_start: dict[Attempt, int] = {}
        # Aborted attempts that keep their sources locked, so that a retry finds the same version.
        self._holding_sources: list[Attempt] = []

    def end(self, delivery: Delivery, error: TensorwayError | None) -> None:
        """Ends a delivery. If it is running, it ends once its attempt has been aborted."""
        if delivery.ended:
            return
        if delivery.attempt is not None:
            delivery.pending_error = delivery.pending_error or error
            delivery.attempt.abort()
            return
        self.transfers.end(delivery, error)
        if delivery.transfer.request.tag:
            destination = self._sets.attached.get(delivery.destination)
            self.tags.arrive(delivery, destination.world_size if destination else 0)

    def settle(self) -> None:
        """Takes the outcome of each attempt that is over."""
        for attempt in [attempt for attempt in self.attempts.values() if attempt.over]:
            del self.attempts[attempt.id]
            attempt.free_slots()
            for delivery in attempt.spec.deliveries:
                delivery.attempt = None
            if attempt.phase is Phase.COMMITTED:
                self._settle_committed(attempt)
            else:
                self._settle_aborted(attempt)
            del self._changes_at_start[attempt]

    def schedule(self) -> None:
        while self._start_what_can():
            pass
        for attempt in list(self._holding_sources):
            if not any(each.state == "planning" for each in attempt.spec.deliveries):
                self._holding_sources.remove(attempt)
                attempt.release()

    def _start_what_can(self) -> bool:
        """Starts what can start. Returns True if that changed what else could."""
        waiting = [
            delivery
            for transfer in self.transfers.live
            for delivery in transfer.deliveries
            if delivery.attempt is None and not delivery.ended
        ]
        batches: dict[Hashable, list[Ready]] = defaultdict(list)
        claimed: set[SetRecord] = set()
        for delivery in waiting:
            try:
                if (ready := self._admit(delivery, claimed)) is not None:
                    batches[_batch_key(ready)].append(ready)
            except Exception as error:
                self._fail(delivery, error)
        regroup = False
        for batch in batches.values():
            try:
                self._start(batch, claimed)
            except Exception as error:
                # One bad destination must not fail the others, so each is now tried alone.
                regroup = len(batch) > 1 or regroup
                for ready in batch:
                    ready.delivery.alone = True
                if len(batch) == 1:
                    self._fail(batch[0].delivery, error)
        return regroup or any(each.ended and each.transfer.is_pull for each in waiting)

    def _admit(self, delivery: Delivery, claimed: set[SetRecord]) -> Ready | None:
        """Gives the delivery's sources if it can start now, and otherwise records why not.

        `claimed` holds the versioned destinations that earlier deliveries of this round want.
        """
        ready = self._readiness.assess(delivery)
        if isinstance(ready, str):
            delivery.enter("waiting", ready, _VERSION)
            return None
        destination = ready.destination
        if destination.versioned:
            if destination in claimed or self._is_in_use(destination):
                delivery.enter("parked", f"{destination.name} is part of another transfer", _LOCKS)
                claimed.add(destination)
                return None
            claimed.add(destination)
        delivery.version = ready.version
        if not ready.holders:
            self.end(delivery, None)
            return None
        if (refusing := self._sets.attached.get(delivery.refused_by)) is not None:
            check_not_frozen(refusing)
        return None if delivery.refused_at == self.changes else ready

    def _is_in_use(self, record: SetRecord) -> bool:
        return any(
            record in attempt.spec.destinations or record in attempt.spec.read_sets
            for attempt in self.attempts.values()
        )

    def _start(self, batch: list[Ready], claimed: set[SetRecord]) -> None:
        # Sorted, so that the order in which replicas asked does not change the plan.
        batch = sorted(batch, key=lambda ready: ready.destination.name)
        first, deliveries = batch[0], [ready.delivery for ready in batch]
        request = first.delivery.transfer.request
        busy = self._is_in_use(first.holders[0])
        sources = choose_sources(batch, request.source.set, claimed, busy, self._nodes)
        self._nodes.check_staying([*sources, *(ready.destination for ready in batch)])
        destinations = [ready.destination for ready in batch]
        copied = names_to_copy(sources, destinations, first.names, request.verify)
        plan = self._planning.plan(_problem(batch, sources, copied))
        if plan is None:
            return _enter(deliveries, "planning", "its first plan is being made")
        spec = AttemptSpec(
            deliveries,
            sources,
            destinations,
            first.version,
            first.names,
            first.selected,
            plan,
            copied,
        )
        ranks = (rank.rank for rank in spec.read)
        if request.when_ready and (reason := self.tags.blocked_reason(request, ranks)):
            check_not_frozen(sources[0])
            return _enter(deliveries, "waiting", reason, _VERSION)
        if reason := self._being_written(spec):
            return _enter(deliveries, "parked", reason, _LOCKS)
        if isinstance(slots := spec.find_slots(self._nodes.ready), str):
            return _enter(deliveries, "parked", slots, _REGISTERS)
        attempt = Attempt(spec, self._nodes.ready, slots, self._deadlines)
        self.attempts[attempt.id] = attempt
        self._changes_at_start[attempt] = self.changes
        seconds = self._planning.charge(plan)
        for transfer in {delivery.transfer for delivery in deliveries}:
            transfer.planning_seconds += seconds
        for delivery in deliveries:
            delivery.attempt, delivery.retrying, delivery.refused_by = attempt, False, ""
        return _enter(deliveries, "running", "")

    def _being_written(self, spec: AttemptSpec) -> str | None:
        for attempt in self.attempts.values():
            for record in attempt.spec.destinations:
                if record.versioned and record in spec.read_sets:
                    return f"{record.name} is being written by another transfer"
        return None

    def _settle_committed(self, attempt: Attempt) -> None:
        deliveries = attempt.spec.deliveries
        for (sender, receiver, network), count in attempt.traffic.items():
            count_link_bytes(sender, receiver, network, count)
        for transfer in {delivery.transfer for delivery in deliveries}:
            transfer.bytes += attempt.bytes
            transfer.traffic += attempt.traffic
            transfer.verify_seconds += attempt.verify_seconds
        for delivery in deliveries:
            if (verified := attempt.verified.get(delivery.destination)) is not None:
                delivery.transfer.verified = verified and delivery.transfer.verified is not False
            self.end(delivery, attempt.failed.get(delivery.destination))

    def _settle_aborted(self, attempt: Attempt) -> None:
        fault, refusal = attempt.fault(), attempt.refusal
        if fault is not None and fault.links:
            fault = self._share_fault(fault)
        attempt.release(keep_sources=refusal is None)
        if refusal is None:
            self._holding_sources.append(attempt)
        destinations = {delivery.destination for delivery in attempt.spec.deliveries}
        for delivery in attempt.spec.deliveries:
            name = delivery.destination
            delivery.enter("waiting")
            delivery.retrying = refusal is None
            error = delivery.pending_error or attempt.failed.get(name)
            if error is None and fault is not None:
                error = delivery.note_fault(fault, _MAX_FAULTS)
            if error is not None:
                self.end(delivery, error)
            elif fault is not None:
                log.warning(
                    "trying again: %s", fault.error, extra={"transfer": delivery.transfer.id}
                )
            elif refusal is not None and refusal.refusing_set not in destinations - {name}:
                delivery.refused_at = self._changes_at_start[attempt]
                delivery.refused_by = refusal.refusing_set
                delivery.enter("parked", refusal.refusal, _LOCKS)

    def _share_fault(self, fault: Fault) -> Fault:
        """Tells other transfers of broken links, so that each need not time out to find them."""
        if not fault.node:
            until = time.monotonic() + self._deadlines.total
            for name in {name for link in fault.links for name in link} & self._nodes.ready.keys():
                self._nodes.ready[name].suspect_until = until
            return fault
        sets = {rank.owner.name: fault.error for rank in self._sets.ranks_on(fault.node)}
        for attempt in self.attempts.values():
            attempt.share(fault)
        fault = replace(fault, sets=sets)
        for transfer in list(self.transfers.live):
            for delivery in transfer.deliveries:
                is_news = delivery.waits_on(_REGISTERS) and fault.links - delivery.broken_links
                if is_news and (error := delivery.note_fault(fault, _MAX_FAULTS)):
                    self.end(delivery, error)
        return fault

    def _fail(self, delivery: Delivery, error: Exception) -> None:
        if not isinstance(error, TensorwayError):
            log.error("scheduling failed", exc_info=error, extra={"transfer": delivery.transfer.id})
            error = TensorwayError(f"the coordinator could not start this copy: {error!r}")
        elif delivery.faults and error is not delivery.faults[-1]:
            # A retry found no way forward. The user needs the fault that forced the retry.
            cause = delivery.faults[-1]
            error = TensorwayError(f"{cause}; no other way was left: {error}")
        self.end(delivery, error)


def _batch_key(ready: Ready) -> Hashable:
    """Deliveries with equal keys share one plan, so one broadcast serves them all."""
    delivery, request = ready.delivery, ready.delivery.transfer.request
    if delivery.alone or ready.selected is not None:
        return delivery
    return (
        delivery.transfer if request.when_ready else None,
        ready.holders[0].name,
        ready.version,
        ready.names,
        request.hints.SerializeToString(),
        request.verify,
        delivery.broken_links,
        # The same unversioned set may be wanted twice, and one plan can fill it only once.
        None if ready.destination.versioned else delivery.transfer,
    )


def _problem(batch: list[Ready], sources: list[SetRecord], names: Names) -> CopyProblem:
    first = batch[0]
    problem = CopyProblem(
        tuple(source.layout for source in sources),
        tuple(ready.destination.layout for ready in batch),
        names,
        decode_hints(first.delivery.transfer.request.hints),
        first.delivery.broken_links,
    )
    if (selected := first.selected) is None:
        return problem
    return replace(
        problem,
        sources=(selected.source,),
        destinations=(selected.destination,),
        paged=bool(selected.source_picks.paged_dims),
        variant=selected.variant,
    )


def _enter(
    deliveries: list[Delivery], state: str, reason: str, counter: WaitCounter | None = None
) -> None:
    for delivery in deliveries:
        delivery.enter(state, reason, counter)
