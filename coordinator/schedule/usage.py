"""Which sets and snapshots the coordinator's attempts are using.

Agents' locks are what keeps memory safe. This record only spares attempts that would be refused,
keeps a destination's deliveries in order, and leaves a trainer a snapshot to write.
"""

from collections import Counter

from tensorway.coordinator.attempt.spec import AttemptSpec
from tensorway.coordinator.registry.sets import SetRecord
from tensorway.coordinator.registry.transfers import Delivery
from tensorway.coordinator.waits import Blocked, Event, Waits
from tensorway.core.tensors.contents import VersionId


class Usage:
    def __init__(self, waits: Waits[Delivery]) -> None:
        self._waits = waits
        self._readers: Counter[SetRecord] = Counter()
        # The versions of each set that attempts have locked, and how many attempts have each.
        self._locked: dict[SetRecord, Counter[VersionId | None]] = {}
        # A versioned destination belongs to one delivery, from when that could start until it ends
        # or has to wait for a version again.
        self.claims: dict[SetRecord, Delivery] = {}
        self._claimed_by: dict[Delivery, SetRecord] = {}

    def is_read(self, record: SetRecord) -> bool:
        return record in self._readers

    def claim(self, delivery: Delivery, destination: SetRecord) -> Blocked | None:
        if self.claims.setdefault(destination, delivery) is delivery:
            self._claimed_by[delivery] = destination
            if not self.is_read(destination):
                return None
        name = destination.name
        return Blocked(f"{name} is part of another transfer", ((Event.USE, name),))

    def drop_claim(self, delivery: Delivery) -> None:
        if (destination := self._claimed_by.pop(delivery, None)) is not None:
            del self.claims[destination]
            self._waits.wake((Event.USE, destination.name))

    def source_blocked(self, spec: AttemptSpec) -> Blocked | None:
        for record in spec.read_sets:
            if (writer := self.claims.get(record)) is not None and writer.attempt is not None:
                reason = f"{record.name} is being written by another transfer"
                return Blocked(reason, ((Event.USE, record.name),))
        return None

    def start_reading(self, spec: AttemptSpec) -> None:
        self._readers.update(spec.read_sets)
        for record in spec.read_sets:
            self._locked.setdefault(record, Counter())[spec.version] += 1

    def stop_reading(self, spec: AttemptSpec) -> None:
        for record in spec.read_sets:
            self._readers[record] -= 1
            if not self._readers[record]:
                del self._readers[record]
                self._waits.wake((Event.USE, record.name))

    def unlock_sources(self, spec: AttemptSpec) -> None:
        """Comes with `stop_reading`, or later if the sources are kept locked for a retry."""
        for record in spec.read_sets:
            versions = self._locked[record]
            versions[spec.version] -= 1
            if not versions[spec.version]:
                del versions[spec.version]
                self._waits.wake((Event.SNAPSHOTS, record.name))
            if not versions:
                del self._locked[record]

    def snapshot_blocked(
        self, source: SetRecord, version: VersionId | None, deliveries: list[Delivery]
    ) -> Blocked | None:
        """Readers may lock all but one of a set's snapshots, so that a write aborts no copy.

        It is counted for the whole set, or its ranks would keep different versions.
        """
        spare, key = source.snapshots[0] - 1, (Event.SNAPSHOTS, source.name)
        if spare < 1 or not (locked := self._locked.get(source)):
            return None
        if version in locked:
            # Readers that keep joining a locked version would starve those that wait for another.
            insists = any(d.retrying or d.transfer.request.HasField("version") for d in deliveries)
            may_lock = insists or self._waits.first(key) is None
        else:
            may_lock = len(locked) < spare
        reason = f"other transfers are reading all the snapshots that {source.name} can spare"
        return None if may_lock else Blocked(reason, (key,))
