"""Works out whether a delivery could start now, and from which holders.

The scheduler calls it. It reads the registries and changes nothing.
"""

import time
from dataclasses import dataclass
from typing import NamedTuple

from tensorway.coordinator.registry.pulls import Pulls
from tensorway.coordinator.registry.sets import SetRecord, Sets, VersionId
from tensorway.coordinator.registry.transfers import Delivery
from tensorway.coordinator.resolve.selection import Names, Selected, select, selected_names
from tensorway.coordinator.resolve.versions import find_version
from tensorway.core.errors import InputError, TensorwayError


class Ready(NamedTuple):
    """A delivery that can start, with what it would copy."""

    delivery: Delivery
    destination: SetRecord
    holders: list[SetRecord]  # empty if there is nothing to move
    version: VersionId | None
    names: Names
    selected: Selected | None


@dataclass(frozen=True)
class Readiness:
    sets: Sets
    pulls: Pulls
    # How long a new request waits for a dead rank to be replaced.
    patience: float

    def assess(self, delivery: Delivery) -> Ready | str:
        """Gives a `Ready`, or says what the delivery waits for. Raises if it can never start."""
        request = delivery.transfer.request
        destination = self.sets.find(delivery.destination)
        if destination is None:
            return f"no set named {delivery.destination} is attached"
        if reason := self._destination_blocked_reason(delivery, destination):
            self._check_alive(destination, delivery, patient=delivery.transfer.is_pull)
            return reason
        source = self.sets.find(request.source.set)
        _check_kinds(delivery, source, destination)
        names = selected_names(request.source, delivery.selection, destination.layout)
        found = self._find_holders(delivery, source, destination, names)
        if isinstance(found, str):
            self._check_alive(source, delivery, patient=True)
            return found
        version, holders = found
        selected = None
        if holders and (request.source.dims or delivery.selection.dims):
            holders = holders[:1]
            sides = holders[0].layout, request.source, destination.layout, delivery.selection
            selected = select(*sides, names)
            holders = holders if selected is not None else []
        if names is not None and not names:
            return Ready(delivery, destination, [], None, names, None)
        return Ready(delivery, destination, holders, version, names, selected)

    def _destination_blocked_reason(self, delivery: Delivery, destination: SetRecord) -> str | None:
        reason = destination.absence()
        if reason is None and delivery.transfer.is_pull:
            reason = self.pulls.blocked_reason(delivery.transfer, destination)
        transfer = delivery.transfer
        unpaired = transfer.request.resumed and len(transfer.requesters) < destination.world_size
        if unpaired and time.monotonic() - transfer.started > self.patience:
            raise TensorwayError(f"the coordinator was out of reach, and since then {reason}")
        return reason

    def _find_holders(
        self, delivery: Delivery, source: SetRecord | None, destination: SetRecord, names: Names
    ) -> tuple[VersionId | None, list[SetRecord]] | str:
        if source is None or source.versioned:
            return find_version(self.sets, delivery, destination, names)
        if source.name in delivery.bad_sources:
            raise delivery.faults[-1]
        return source.absence() or (None, [source])

    def _check_alive(self, record: SetRecord | None, delivery: Delivery, patient: bool) -> None:
        """Raises if the delivery waits for a set whose rank is frozen or has left.

        A request that was waiting when the rank left fails at once. If it is `patient`, a request
        that came later waits a while for a new process to take the rank's place.
        """
        if record is None:
            return
        check_not_frozen(record)
        asked = delivery.transfer.started
        needed_as_is = record.name == delivery.destination or not record.versioned
        for departure in record.departed.values():
            meanwhile = departure.at >= asked
            given_up = not patient or time.monotonic() - asked > self.patience
            if (departure.died or needed_as_is) and (meanwhile or given_up):
                raise TensorwayError(departure.reason)


def check_not_frozen(record: SetRecord) -> None:
    for rank in record.ranks.values():
        if rank.state.frozen:
            raise TensorwayError(f"the process of {rank}, on {rank.device.node}, is frozen")


def _check_kinds(delivery: Delivery, source: SetRecord | None, destination: SetRecord) -> None:
    request, name = delivery.transfer.request, destination.name
    by_index = bool(request.source.dims or delivery.selection.dims)
    if any(rank.snapshots for rank in destination.ranks.values()):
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
