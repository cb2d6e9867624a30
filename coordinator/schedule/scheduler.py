"""Starts the deliveries that have been woken, and parks those that still cannot start.

The Executor calls `settle` after each task, and `schedule` after each batch of tasks. Every
delivery that has not ended is in exactly one place: woken, parked in `waits`, or in an attempt.
"""

import logging
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from functools import partial

from tensorway.coordinator.attempt.attempt import Attempt
from tensorway.coordinator.attempt.spec import AttemptSpec
from tensorway.coordinator.planning.planning import Planning
from tensorway.coordinator.registry.nodes import Nodes, SlotNeed
from tensorway.coordinator.registry.sets import SetRecord, Sets
from tensorway.coordinator.registry.transfers import Delivery, State
from tensorway.coordinator.resolve.quantizing import quantizing
from tensorway.coordinator.resolve.readiness import (
    Readiness,
    Ready,
    UnfitSourcesError,
    blaming_replicas,
    check_not_frozen,
)
from tensorway.coordinator.resolve.sources import choose_sources
from tensorway.coordinator.resolve.ties import SharedNames, for_pages, resolve_shared
from tensorway.coordinator.schedule.batches import batch_key, problem_of, speed_class
from tensorway.coordinator.schedule.coding import find_bases, with_codecs
from tensorway.coordinator.schedule.deliveries import LOCKS, REGISTERS, VERSION, Deliveries
from tensorway.coordinator.schedule.outcomes import Outcomes
from tensorway.coordinator.waits import Blocked, Event, Waits
from tensorway.core.cluster.links import Link
from tensorway.core.deadlines import Deadlines
from tensorway.core.errors import InputError, TensorwayError, listed
from tensorway.core.release import PAGE_PARTS, QUANTIZE, require_feature
from tensorway.telemetry.counters import WaitCounter

log = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self,
        nodes: Nodes,
        sets: Sets,
        planning: Planning,
        waits: Waits[Delivery],
        deadlines: Deadlines,
    ) -> None:
        self.deliveries = Deliveries(sets, waits)
        self._readiness = Readiness(sets, self.deliveries.pulls, deadlines.stall)
        self._outcomes = Outcomes(nodes, sets, planning, self.deliveries, waits, deadlines)
        self.attempts = self._outcomes.attempts
        self._usage = self.deliveries.usage
        self._nodes, self._sets, self._planning = nodes, sets, planning
        self._waits, self._deadlines = waits, deadlines
        # What the deliveries that are parked for slots need, and whether they copy pages.
        self._slot_queues: set[tuple[SlotNeed, bool]] = set()

    def settle(self) -> None:
        self._outcomes.settle()

    def schedule(self) -> None:
        while True:
            self._wake_slot_queues()
            if woken := self._waits.take_woken():
                self._start_what_can(woken)
            elif not self._outcomes.release_kept_sources():
                return

    def _wake_slot_queues(self) -> None:
        """Wakes the deliveries whose slots are now free.

        Page copies queue in their hundreds, and each that ends makes room for about one more, so
        only the oldest is woken. Other deliveries are woken together, to share a broadcast.
        """
        for need, paged in list(self._slot_queues):
            key = Event.SLOTS, need, paged
            if (first := self._waits.first(key)) is None:
                self._slot_queues.remove((need, paged))
            elif self._nodes.must_wait(need):
                self._nodes.make_room(need)
            elif paged:
                self._waits.wake_one(first)
            else:
                self._waits.wake(key)

    def _start_what_can(self, woken: list[Delivery]) -> None:
        batches: dict[Hashable, list[Ready]] = defaultdict(list)
        for delivery in sorted(woken, key=lambda each: each.transfer.started):
            try:
                if (ready := self._admit(delivery)) is not None:
                    speed = speed_class(ready.destination, self._slow_links([ready]))
                    batches[batch_key(ready), speed].append(ready)
            except Exception as error:
                self._fail(delivery, error)
        for batch in batches.values():
            try:
                self._start(batch)
            except Exception as error:
                if len(batch) == 1:
                    self._fail(batch[0].delivery, error)
                    continue
                # One bad destination must not fail the others, so each is now tried alone.
                for ready in batch:
                    ready.delivery.alone = True
                    self._waits.wake_one(ready.delivery)

    def _admit(self, delivery: Delivery) -> Ready | None:
        """Gives what the delivery would copy, or else parks it or ends it."""
        ready = self._readiness.assess(delivery)
        if isinstance(ready, Blocked):
            self._usage.drop_claim(delivery)
            self.deliveries.park(delivery, State.WAITING, ready, VERSION)
            return None
        if ready.destination.versioned and (busy := self._usage.claim(delivery, ready.destination)):
            self.deliveries.park(delivery, State.PARKED, busy, LOCKS)
            return None
        delivery.version = ready.version
        if not ready.holders:
            self.deliveries.end(delivery, None)
            return None
        if (refusing := self._sets.attached.get(delivery.refused_by)) is not None:
            check_not_frozen(refusing)
        return ready

    def _start(self, batch: list[Ready]) -> None:
        # Sorted, so that the order in which replicas asked does not change the plan.
        batch = sorted(batch, key=lambda ready: ready.destination.name)
        if (spec := self._plan(batch)) is None:
            return
        deliveries, request = spec.deliveries, spec.request
        if request.when_ready and (
            blocked := self.deliveries.tags.blocked(
                request, [rank.rank for rank in spec.read_ranks]
            )
        ):
            check_not_frozen(spec.sources[0])
            self._park(deliveries, spec.sources, State.WAITING, blocked, VERSION)
        elif blocked := self._usage.source_blocked(spec):
            self._park(deliveries, spec.sources, State.PARKED, blocked, LOCKS)
        elif isinstance(slots := spec.find_slots(self._nodes.ready), SlotNeed):
            self._park(deliveries, spec.sources, State.PARKED, self._queue(slots, spec), REGISTERS)
        else:
            self._outcomes.start(Attempt(spec, self._nodes.ready, slots, self._deadlines))
            seconds = self._planning.charge(spec.plan)
            for transfer in {delivery.transfer for delivery in deliveries}:
                transfer.planning_seconds += seconds

    def _plan(self, batch: list[Ready]) -> AttemptSpec | None:
        """Chooses the sources and gets the plan. Gives None if it has parked the batch."""
        first, deliveries = batch[0], [ready.delivery for ready in batch]
        named = first.delivery.transfer.request.source.set
        if blocked := self._usage.snapshot_blocked(first.holders[0], first.version, deliveries):
            self._park(deliveries, first.holders[:1], State.PARKED, blocked, LOCKS)
            return None
        busy = self._usage.is_read(first.holders[0])
        slow_links = self._slow_links(batch)
        sources = choose_sources(batch, named, self._usage.claims, busy, self._nodes)
        if sources[0].snapshots[0] and speed_class(first.destination, slow_links) is not None:
            # A replica that served this slow copy could not pull until it ended.
            sources = sources[:1]
        plan_for = partial(self._plan_from, batch, slow_links=slow_links)
        whole = plan_for(sources, coded=False)
        if whole is None or whole.selected is not None or not whole.plan.link_seconds:
            return whole
        bases = find_bases(whole, self._nodes)
        groups = [(base and base.number,) for base in bases]
        if len(set(groups)) > 1 and first.delivery.base_group is None:
            # Each base gets a broadcast of its own.
            for delivery, group in zip(deliveries, groups, strict=True):
                delivery.base_group = group
                self._waits.wake_one(delivery)
            return None
        return with_codecs(whole, bases, self._nodes, partial(plan_for, coded=True))

    def _plan_from(
        self,
        batch: list[Ready],
        sources: list[SetRecord],
        coded: bool,
        slow_links: dict[Link, float],
    ) -> AttemptSpec | None:
        first, deliveries = batch[0], [ready.delivery for ready in batch]
        named, structure = first.delivery.transfer.request.source.set, first.destination.structure
        with blaming_replicas(named, sources[:1], first.version):
            quantized = quantizing(sources[0].structure, structure, first.names)
            if quantized:
                nodes = (device.node for device in sources[0].layout.devices)
                releases = {name: self._nodes.ready[name].release for name in nodes}
                require_feature(releases, QUANTIZE, f"quantising {sources[0].name}")
        read = [(quantized or sources[0]).structure, *(each.structure for each in sources[1:])]
        shared = resolve_shared(tuple(read), structure, first.names)
        if shared.compared and len(sources) > 1:
            # Checksums are compared with a single set's.
            sources, read = sources[:1], read[:1]
            shared = resolve_shared(tuple(read), structure, first.names)
        if first.selected is not None:
            shared = for_pages(shared, sources[0].structure, structure)
            if first.selected.unit:
                self._check_span(shared, sources[0], first.destination)
        destinations = [ready.destination for ready in batch]
        self._nodes.check_staying([*sources, *destinations])
        with blaming_replicas(named, sources, first.version):
            problem = problem_of(batch, read, shared.copied, slow_links)
            plan = self._planning.plan(replace(problem, coded=True) if coded else problem)
        if plan is None:
            blocked = Blocked("its first plan is being made", ((Event.PLAN,),))
            self._park(deliveries, sources, State.PLANNING, blocked, None)
            return None
        return AttemptSpec(
            deliveries,
            sources,
            destinations,
            first.version,
            first.names,
            first.selected,
            plan,
            shared,
            quantized,
        )

    def _slow_links(self, batch: list[Ready]) -> dict[Link, float]:
        if not self._nodes.link_speeds.slow:
            return {}
        sets = [batch[0].holders[0], *(ready.destination for ready in batch)]
        devices = {device for record in sets for device in record.layout.devices}
        if len({device.node for device in devices}) == 1:
            return {}
        has_gpus = any(device.is_gpu for device in devices)
        return self._nodes.link_speeds.for_planning(self._planning.planner.topology, has_gpus)

    def _check_span(self, shared: SharedNames, *sets: SetRecord) -> None:
        if shared.compared:
            tie = listed(min(shared.compared))
            raise InputError(f"the destination ties the tensors {tie}: span only one of them")
        names = {device.node for record in sets for device in record.layout.devices}
        require_feature({n: self._nodes.ready[n].release for n in names}, PAGE_PARTS, "a span")

    def _queue(self, need: SlotNeed, spec: AttemptSpec) -> Blocked:
        nodes = tuple((Event.NODE, name) for name in spec.nodes)
        paged = spec.selected is not None
        self._slot_queues.add((need, paged))
        return Blocked(self._nodes.describe_wait(need), ((Event.SLOTS, need, paged), *nodes))

    def _park(
        self,
        deliveries: list[Delivery],
        sources: list[SetRecord],
        state: State,
        blocked: Blocked,
        counter: WaitCounter | None,
    ) -> None:
        """Parks deliveries whose sources were chosen, so that a change in those wakes them."""
        events = (Event.MEMBERS, Event.VERSIONS)
        keys = tuple((event, source.name) for source in sources for event in events)
        blocked = replace(blocked, keys=(*blocked.keys, *keys, (Event.BATCH, deliveries[0].number)))
        for delivery in deliveries:
            self.deliveries.park(delivery, state, blocked, counter)

    def _fail(self, delivery: Delivery, error: Exception) -> None:
        if isinstance(error, UnfitSourcesError):
            # It is tried again without them, and may share a broadcast again.
            delivery.unfit_sources |= error.causes
            delivery.alone = False
            self._waits.wake_one(delivery)
            return
        if not isinstance(error, TensorwayError):
            log.error("scheduling failed", exc_info=error, extra={"transfer": delivery.transfer.id})
            error = TensorwayError(f"the coordinator could not start this copy: {error!r}")
        elif delivery.faults and error is not delivery.faults[-1]:
            # A retry found no way forward. The user needs the fault that forced the retry.
            cause = delivery.faults[-1]
            error = TensorwayError(f"{cause}; no other way was left: {error}")
        self.deliveries.end(delivery, error)
