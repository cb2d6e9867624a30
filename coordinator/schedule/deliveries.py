"""The one way to park or end a delivery, so that every record of it is kept in step."""

from collections.abc import Callable
from dataclasses import replace

from tensorway.coordinator.registry.pulls import Pulls
from tensorway.coordinator.registry.sets import Sets
from tensorway.coordinator.registry.tags import Tags
from tensorway.coordinator.registry.transfers import Delivery, State, Transfers
from tensorway.coordinator.schedule.usage import Usage
from tensorway.coordinator.waits import Blocked, Event, Waits
from tensorway.core.errors import TensorwayError
from tensorway.telemetry.counters import WaitCounter, wait_counter

VERSION = wait_counter("transfer.version")
LOCKS = wait_counter("transfer.locks")
REGISTERS = wait_counter("transfer.registers")


class Deliveries:
    def __init__(self, sets: Sets, waits: Waits[Delivery]) -> None:
        self.transfers = Transfers()
        self.pulls = Pulls(self.transfers)
        self.tags = Tags(waits.wake)
        self.usage = Usage(waits)
        self.on_end: Callable[[Delivery], None] = lambda _: None
        self._sets, self._waits = sets, waits

    def wake(self, delivery: Delivery) -> None:
        if delivery.attempt is None and not delivery.ended:
            self._waits.wake_one(delivery)

    def park(
        self, delivery: Delivery, state: State, blocked: Blocked, counter: WaitCounter | None
    ) -> None:
        """Parks it under its own keys, and under any change in the ranks of its two sets."""
        names = delivery.transfer.request.source.set, delivery.destination
        keys = (*blocked.keys, *((Event.MEMBERS, name) for name in names))
        delivery.enter(state, blocked, counter)
        self._waits.park(delivery, replace(blocked, keys=keys))

    def end(self, delivery: Delivery, error: TensorwayError | None) -> None:
        """Ends a delivery. If it is running, it ends once its attempt has been aborted."""
        if delivery.ended:
            return
        if delivery.attempt is not None:
            delivery.pending_error = delivery.pending_error or error
            delivery.attempt.abort()
            return
        has_more = error is None and delivery.transfer.next_part()
        if has_more and (error := delivery.pending_error) is None:
            delivery.enter(State.WAITING)
            self._waits.wake_one(delivery)
            return
        self._waits.forget(delivery)
        for key in delivery.blocked.keys if delivery.blocked else ():
            if key[0] is Event.BATCH:
                self._waits.wake(key)
        self.usage.drop_claim(delivery)
        transfer = delivery.transfer
        self.transfers.end(delivery, error)
        for following in self.pulls.remove(transfer) if transfer.is_pull else ():
            self.wake(following.deliveries[0])
        if transfer.request.tag:
            destination = self._sets.attached.get(delivery.destination)
            self.tags.arrive(delivery, destination.world_size if destination else 0)
        self.on_end(delivery)
