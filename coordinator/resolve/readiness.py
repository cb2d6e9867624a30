"""Works out whether a delivery could start now, and from which holders.

The scheduler calls it for each delivery that has been woken. It reads the registries and changes
nothing.
"""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorway.coordinator.registry.pulls import Pulls
from tensorway.coordinator.registry.sets import SetRecord, Sets
from tensorway.coordinator.registry.transfers import Delivery
from tensorway.coordinator.resolve.parts import check_parts
from tensorway.coordinator.resolve.selection import Names, Selected, select, selected_names
from tensorway.coordinator.resolve.versions import find_version
from tensorway.coordinator.waits import Blocked
from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.tensors.contents import VersionId


class Ready(NamedTuple):
    """A delivery that can start, with what it would copy."""

    delivery: Delivery
    destination: SetRecord
    holders: list[SetRecord]  # empty if there is nothing to move
    version: VersionId | None
    names: Names
    selected: Selected | None


class UnfitSourcesError(Exception):
    """Replicas that stand in for an origin lack something, which the origin may well have."""

    def __init__(self, sources: list[SetRecord], version: VersionId, cause: InputError) -> None:
        self.causes = {(source, version): cause for source in sources}


@contextlib.contextmanager
def blaming_replicas(
    named: str, sources: list[SetRecord], version: VersionId | None
) -> Iterator[None]:
    """Turns an `InputError` into an `UnfitSourcesError`, unless the set `named` is a source."""
    try:
        yield
    except InputError as error:
        if version is None or sources[0].name == named:
            raise
        raise UnfitSourcesError(sources, version, error) from None


@dataclass(frozen=True)
class Readiness:
    sets: Sets
    pulls: Pulls
    # How long a new request waits for a dead rank to be replaced.
    patience: float

    def assess(self, delivery: Delivery) -> Ready | Blocked:
        """Gives a `Ready`, or says what the delivery waits for. Raises if it can never start.

        A `Blocked` leaves out the MEMBERS events of the two sets, which wake every delivery.
        """
        request = delivery.transfer.request
        destination = self.sets.find(delivery.destination)
        source = self.sets.find(request.source.set)
        self._check_same_memory(delivery, source)
        if delivery.borrows_from:
            return Blocked(f"node {delivery.borrows_from} has yet to pass its tag on")
        if destination is None:
            return Blocked(f"no set named {delivery.destination} is attached")
        if (blocked := self._destination_blocked(delivery, destination)) is not None:
            return self._unless_dead(blocked, destination, delivery, delivery.transfer.is_pull)
        _check_kinds(delivery, source, destination)
        names = selected_names(request.source, delivery.selection, destination.layout)
        found = self._find_holders(delivery, source, destination, names)
        if isinstance(found, Blocked):
            return self._unless_dead(found, source, delivery, patient=True)
        version, holders = found
        selected = None
        if (request.more_parts or request.layers) and source and not delivery.transfer.part:
            check_parts(request, source, destination)
        if holders and (request.source.dims or delivery.selection.dims):
            holders = holders[:1]
            sides = holders[0].layout, request.source, destination.layout, delivery.selection
            with blaming_replicas(request.source.set, holders, version):
                selected = select(*sides, names)
            holders = holders if selected is not None else []
        if names is not None and not names:
            return Ready(delivery, destination, [], None, names, None)
        return Ready(delivery, destination, holders, version, names, selected)

    def _check_same_memory(self, delivery: Delivery, source: SetRecord | None) -> None:
        """Raises if a rank has left since the request, even if another has taken its place."""
        names = [delivery.destination]
        if source is not None and not source.versioned:
            names.append(source.name)
        for name in names:
            departure = self.sets.last_departure.get(name)
            if departure is not None and departure.at >= delivery.transfer.started:
                raise TensorwayError(departure.reason)

    def _destination_blocked(self, delivery: Delivery, destination: SetRecord) -> Blocked | None:
        transfer = delivery.transfer
        if not destination.available:
            blocked = Blocked(destination.absence)
        elif transfer.is_pull and not self.pulls.can_start(transfer, destination):
            blocked = Blocked(lambda: self.pulls.blocked_reason(transfer, destination))
        else:
            return None
        if transfer.request.resumed and len(transfer.requesters) < destination.world_size:
            if time.monotonic() >= (until := transfer.started + self.patience):
                raise TensorwayError(f"the coordinator was out of reach, and since then {blocked}")
            return replace(blocked, until=until)
        return blocked

    def _find_holders(
        self, delivery: Delivery, source: SetRecord | None, destination: SetRecord, names: Names
    ) -> tuple[VersionId | None, list[SetRecord]] | Blocked:
        if source is None or source.versioned:
            return find_version(self.sets, delivery, destination, names)
        if source.name in delivery.bad_sources:
            raise delivery.faults[-1]
        return (None, [source]) if source.available else Blocked(source.absence)

    def _unless_dead(
        self, blocked: Blocked, record: SetRecord | None, delivery: Delivery, patient: bool
    ) -> Blocked:
        """Gives `blocked`, or raises if it waits for a set whose rank is frozen or has left.

        A request that was waiting when the rank left fails at once. If it is `patient`, a request
        that came later waits a while for a new process to take the rank's place.
        """
        if record is None:
            return blocked
        check_not_frozen(record)
        asked = delivery.transfer.started
        needed_as_is = record.name == delivery.destination or not record.versioned
        for departure in record.departed.values():
            if departure.died or needed_as_is:
                until = asked + self.patience
                if departure.at >= asked or not patient or time.monotonic() >= until:
                    raise TensorwayError(departure.reason)
                blocked = replace(blocked, until=until)
        return blocked


def check_not_frozen(record: SetRecord) -> None:
    if record.frozen:
        rank = record.ranks[min(record.frozen)]
        raise TensorwayError(f"the process of {rank}, on {rank.device.node}, is frozen")


def _check_kinds(delivery: Delivery, source: SetRecord | None, destination: SetRecord) -> None:
    request, name = delivery.transfer.request, destination.name
    by_index = bool(request.source.dims or delivery.selection.dims)
    if any(destination.snapshots):
        raise InputError(f"{name} keeps snapshots, so it can only be a source")
    if by_index and destination.versioned:
        raise InputError(
            f"{name} has versions, so it is copied whole: select needs versioned=False"
        )
    if by_index and request.verify:
        raise InputError("a copy of selected indices cannot be verified")
    if source is destination and not by_index:
        raise InputError(f"{name} cannot be copied onto itself: its memory overlaps the source's")
    if source is not None and not source.versioned:
        if destination.versioned:
            raise InputError(f"{source.name} has no versions, so it cannot fill {name}, which has")
        if request.HasField("version") or request.HasField("min_version"):
            raise InputError(f"{source.name} was attached with versioned=False: it has no versions")
