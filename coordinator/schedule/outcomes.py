"""Keeps the running attempts, and ends or retries their deliveries as the attempts report."""

import logging
import time
from dataclasses import replace

from tensorway.coordinator.attempt.attempt import Attempt, Phase
from tensorway.coordinator.faults import Fault
from tensorway.coordinator.planning.planning import Planning
from tensorway.coordinator.registry.nodes import Nodes
from tensorway.coordinator.registry.sets import Sets
from tensorway.coordinator.registry.transfers import Delivery, State
from tensorway.coordinator.schedule.deliveries import LOCKS, REGISTERS, Deliveries
from tensorway.coordinator.waits import Blocked, Event, Key, Waits
from tensorway.core.deadlines import Deadlines
from tensorway.telemetry.metrics import count_link_bytes

log = logging.getLogger(__name__)

_MAX_FAULTS = 5


class Outcomes:
    def __init__(
        self,
        nodes: Nodes,
        sets: Sets,
        planning: Planning,
        deliveries: Deliveries,
        waits: Waits[Delivery],
        deadlines: Deadlines,
    ) -> None:
        self.attempts: dict[int, Attempt] = {}
        self._nodes, self._sets, self._deliveries = nodes, sets, deliveries
        self._planning = planning
        self._waits, self._deadlines, self._usage = waits, deadlines, deliveries.usage
        # The attempts that are still moving bytes, each with `Waits.clock` at its start.
        self._moving: dict[Attempt, int] = {}
        self._with_news: dict[Attempt, None] = {}
        # Aborted attempts that keep their sources locked, so that a retry finds the same version.
        self._keeping_sources: list[Attempt] = []

    def start(self, attempt: Attempt) -> None:
        attempt.start(lambda: self._with_news.setdefault(attempt))
        self.attempts[attempt.id] = attempt
        self._moving[attempt] = self._waits.clock
        self._usage.start_reading(attempt.spec)
        for delivery in attempt.spec.deliveries:
            delivery.attempt, delivery.retrying, delivery.refused_by = attempt, False, ""
            delivery.enter(State.RUNNING)

    def settle(self) -> None:
        while self._with_news:
            attempt, _ = self._with_news.popitem()
            if attempt.over:
                del self.attempts[attempt.id]
            if (started_at := self._moving.pop(attempt, None)) is not None:
                attempt.free_resources()
                attempt.link_use.end(self._nodes.link_speeds, self._planning.planner.topology)
                self._usage.stop_reading(attempt.spec)
                if attempt.phase is Phase.ABORTED:
                    self._settle_aborted(attempt, started_at)
                    continue
                self._usage.unlock_sources(attempt.spec)
                self._count_traffic(attempt)
            for delivery in attempt.take_committed():
                self._settle_committed(attempt, delivery)

    def release_kept_sources(self) -> bool:
        """Unlocks the sources that no retry is still being planned for. Says if there were any."""
        done = [
            attempt
            for attempt in self._keeping_sources
            if not any(each.state is State.PLANNING for each in attempt.spec.deliveries)
        ]
        for attempt in done:
            self._keeping_sources.remove(attempt)
            attempt.release()
            self._usage.unlock_sources(attempt.spec)
        return bool(done)

    def _count_traffic(self, attempt: Attempt) -> None:
        for (sender, receiver, network), count in attempt.traffic.items():
            count_link_bytes(sender, receiver, network, count)
        for transfer in {delivery.transfer for delivery in attempt.spec.deliveries}:
            transfer.bytes += attempt.spec.bytes
            transfer.traffic += attempt.traffic
            transfer.verify_seconds += attempt.verify_seconds

    def _settle_committed(self, attempt: Attempt, delivery: Delivery) -> None:
        name, transfer = delivery.destination, delivery.transfer
        delivery.attempt = None
        if (destination := self._sets.attached.get(name)) is not None:
            destination.filled_from = transfer.request.source.set
        if (verified := attempt.verified.get(name)) is not None:
            transfer.verified = verified and transfer.verified is not False
        if name not in attempt.failed:
            delivery.warnings = attempt.warnings.get(name, [])
        self._deliveries.end(delivery, attempt.failed.get(name))

    def _settle_aborted(self, attempt: Attempt, started_at: int) -> None:
        fault, refusal = attempt.fault(), attempt.refusal
        if fault is not None and fault.links:
            fault = self._share_fault(fault)
        attempt.release(keep_sources=refusal is None)
        if refusal is None:
            self._keeping_sources.append(attempt)
        else:
            self._usage.unlock_sources(attempt.spec)
        destinations = {delivery.destination for delivery in attempt.spec.deliveries}
        for delivery in attempt.spec.deliveries:
            name = delivery.destination
            delivery.attempt, delivery.retrying = None, refusal is None
            delivery.enter(State.WAITING)
            # Transfers that would read this destination have waited for the attempt.
            self._waits.wake((Event.USE, name))
            error = delivery.pending_error or attempt.failed.get(name)
            if error is None and fault is not None:
                error = delivery.note_fault(fault, _MAX_FAULTS)
            if error is not None:
                self._deliveries.end(delivery, error)
            elif fault is None and refusal and refusal.set not in destinations - {name}:
                # If another destination was the one refused, this one is tried again without it.
                self._park_refused(attempt, delivery, started_at)
            else:
                self._waits.wake_one(delivery)
                if fault is not None:
                    fields = {"transfer": delivery.transfer.id}
                    log.warning("trying again: %s", fault.error, extra=fields)

    def _park_refused(self, attempt: Attempt, delivery: Delivery, started_at: int) -> None:
        assert attempt.refusal is not None
        node, refusing, reason = attempt.refusal
        names = {each.name for each in (*attempt.spec.sources, *attempt.spec.destinations)}
        keys: list[Key] = [(Event.NODE, node), (Event.LOCKS, refusing)]
        keys += [(Event.MEMBERS, name) for name in names]
        keys += [(Event.VERSIONS, each.name) for each in attempt.spec.sources]
        delivery.refused_by = refusing
        self._deliveries.park(delivery, State.PARKED, Blocked(reason, tuple(keys)), LOCKS)
        # The lock may have been freed while the attempt's other nodes were still answering.
        record = self._sets.attached.get(refusing)
        if self._waits.happened_since(keys, started_at) or (record and record.frozen):
            self._waits.wake_one(delivery)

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
        for transfer in list(self._deliveries.transfers.live):
            for delivery in transfer.deliveries:
                if delivery.waits_on(REGISTERS) and fault.links - delivery.broken_links:
                    if error := delivery.note_fault(fault, _MAX_FAULTS):
                        self._deliveries.end(delivery, error)
                    self._deliveries.wake(delivery)
        return fault
