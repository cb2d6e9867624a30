"""Works out which version a request means, and which sets can serve it."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from tensorway.coordinator.registry.sets import SetRecord, Sets
from tensorway.coordinator.registry.transfers import Delivery, Transfer
from tensorway.coordinator.resolve.selection import Names
from tensorway.coordinator.resolve.serving import has_tensors, is_faithful
from tensorway.coordinator.waits import Blocked, Event
from tensorway.core.errors import TensorwayError
from tensorway.core.tensors.contents import VersionId
from tensorway.protos.requests_pb2 import Copy

Holders = Mapping[VersionId, Collection[SetRecord]]


class Offer(NamedTuple):
    version: VersionId
    holders: list[SetRecord]  # the best first; empty if the destination already has it


def find_version(
    sets: Sets, delivery: Delivery, destination: SetRecord, names: Names
) -> Offer | Blocked:
    """Gives an `Offer`, or says what the delivery waits for. Raises if the version is gone."""
    request = delivery.transfer.request
    source = sets.find(request.source.set)
    holders = _holders(sets, request.source.set, source)
    if (prefetched := sets.attached.get(request.prefetched)) is not None:
        holders = _with_prefetched(sets, holders, prefetched, request)
    pinned = delivery.transfer.pinned
    wanted = [
        v for v in holders if _is_wanted(request, v.number) and not _is_older(v, delivery.version)
    ]
    for version in sorted(wanted, key=lambda each: (each != pinned, -each.number)):
        fits = partial(_can_serve, delivery, source, destination, names, version)
        # Lazy, since a pull with nothing to move must not cost a look at every replica.
        others = (each for each in holders[version] if each is not destination and fits(each))
        holds = destination in holders[version]
        # `after` must run on bytes that have just arrived, so a pull that has one never has them.
        has_it = holds and fits(destination) and not delivery.transfer.has_after
        if (offer := _offer(delivery, source, version, has_it, others)) is not None:
            return offer
        if holds and has_tensors(destination, version, destination, names):
            # It needs this version's bytes again, and must not be given an older version's.
            _check_can_come_again(delivery, source, destination, version)
            break
    if request.HasField("version"):
        _check_not_gone(request.source.set, request.version, source, holders)
    if delivery.unfit_sources and (source is None or not source.ranks):
        raise next(iter(delivery.unfit_sources.values()))
    return _blocked(request, lambda: _explain(sets, request, destination))


def _can_serve(
    delivery: Delivery,
    source: SetRecord | None,
    destination: SetRecord,
    names: Names,
    version: VersionId,
    holder: SetRecord,
) -> bool:
    return (
        has_tensors(holder, version, destination, names)
        and (holder, version) not in delivery.unfit_sources
        and not _is_superseded(delivery.transfer, holder, version)
        and (
            holder is source
            or _was_prefetched_from_replica(delivery.transfer.request, holder, version)
            or is_faithful(holder, version, destination, names)
        )
    )


def _was_prefetched_from_replica(request: Copy, holder: SetRecord, version: VersionId) -> bool:
    """If so, the holder has what the named replica gave it, even if that is not the origin's."""
    return holder.name == request.prefetched and version.origin != request.source.set


def _offer(
    delivery: Delivery,
    source: SetRecord | None,
    version: VersionId,
    has_it: bool,
    able: Iterator[SetRecord],
) -> Offer | Blocked | None:
    """`able` are the other sets that could serve the version. Gives None if nobody can."""
    request = delivery.transfer.request
    if has_it and not (request.HasField("version") or request.always_move or request.verify):
        if (
            source is not None
            and source.writing
            and not request.HasField("min_version")
            and not any(able)
        ):
            return _blocked(request, lambda: _describe_writer(source))
        return Offer(version, [])
    others = sorted(able, key=lambda each: (each is not source, each.held[version].marks.combined))
    healthy = [record for record in others if record.name not in delivery.bad_sources]
    if available := [record for record in healthy if record.available]:
        local = [record for record in available if record.name == request.prefetched]
        return Offer(version, local or available)
    if has_it:
        return Offer(version, [])
    if healthy:
        return _blocked(request, healthy[0].absence)
    if others:
        raise delivery.faults[-1]
    return None


def _blocked(request: Copy, reason: Callable[[], str]) -> Blocked:
    name = request.source.set
    least = -math.inf
    if request.HasField("version") or request.HasField("min_version"):
        least = request.version if request.HasField("version") else request.min_version
    return Blocked(reason, ((Event.VERSIONS, name), (Event.COPIES, name)), min_version=least)


def _holders(sets: Sets, name: str, source: SetRecord | None) -> Holders:
    """Gives the holders of each version: the source, and replicas of its current attachment."""
    if source is not None and not all(map(source.wrote, source.held)):
        # A replica that is asked by name serves what it holds, and nobody stands in for it.
        return dict.fromkeys(source.held, (source,))
    copies = sets.holders(name)
    if source is not None and (source.ranks or source.epoch):
        epoch = source.epoch
    else:
        epoch = max((version.epoch for version in copies), default=None)
    return {version: records for version, records in copies.items() if version.epoch == epoch}


def _with_prefetched(sets: Sets, holders: Holders, prefetched: SetRecord, request: Copy) -> Holders:
    """Adds what the destination has prefetched from a replica, which `_holders` leaves out.

    A version that the replica no longer holds counts only if it is asked for by its number, and its
    origin has not restarted. One that the named trainer wrote in an earlier run never does, even if
    it was restored from that.
    """
    if prefetched.filled_from not in (None, request.source.set):
        return holders
    found = dict(holders)
    for version in prefetched.held:
        is_asked_for = request.HasField("version") and request.version == version.number
        is_current = version in _holders(sets, version.origin, sets.find(version.origin))
        counts = version in holders or (is_asked_for and is_current)
        if version.origin != request.source.set and counts:
            found[version] = (*holders.get(version, ()), prefetched)
    return found


def _is_wanted(request: Copy, number: int) -> bool:
    if request.HasField("version"):
        return number == request.version
    return not request.HasField("min_version") or number >= request.min_version


def _is_superseded(transfer: Transfer, holder: SetRecord, version: VersionId) -> bool:
    """Whether an origin has this version only because a slow reader has kept its snapshot.

    While a write fills the snapshot that had the newest version, the old one is all that the origin
    holds. A pull of the newest must wait for that write, and not keep the old snapshot locked.
    """
    is_old = holder.published is not None and version.number < holder.published
    insists = transfer.request.HasField("version") or version == transfer.pinned
    return is_old and holder.wrote(version) and not insists


def _is_older(version: VersionId, seen: VersionId | None) -> bool:
    """A request that has seen a version never falls back to an older one, even if it is lost."""
    return seen is not None and version.epoch == seen.epoch and version.number < seen.number


def _check_can_come_again(
    delivery: Delivery, source: SetRecord | None, destination: SetRecord, version: VersionId
) -> None:
    if source is not None and source.complete:
        return
    need = "`after` needs its bytes as they arrive"
    if not delivery.transfer.has_after:
        need = f"what {destination.name} holds of it has been changed, or rounded twice"
    raise TensorwayError(
        f"version {version.number} of {version.origin} is gone: no other set holds it, and {need}"
    )


def _check_not_gone(name: str, number: int, source: SetRecord | None, holders: Holders) -> None:
    gone = f"version {number} of {name} is gone"
    if source is None:
        if any(version.number > number for version in holders):
            raise TensorwayError(f"{gone}: {name} has left, and its replicas have moved on")
        return
    if source.newest is not None and source.newest > number:
        for rank in source.ranks.values():
            newest = rank.state.newest
            if newest is not None and newest > number and not rank.state.holds(number):
                raise TensorwayError(f"{gone}: {rank} is at version {newest}")
    for departure in source.departed.values():
        if departure.newest is not None and departure.newest >= number:
            raise TensorwayError(f"{gone}: {departure.reason}")


def _describe_writer(source: SetRecord) -> str:
    if not source.writing:
        return ""
    rank = source.ranks[min(source.writing)]
    return f"{rank} is still writing version {rank.state.newest}"


def _explain(sets: Sets, request: Copy, destination: SetRecord) -> str:
    """Says which rank has yet to write the wanted version."""
    name = request.source.set
    if (source := sets.find(name)) is None:
        return f"no set named {name} is attached"
    if not source.complete:
        return source.absence()
    reason = _describe_laggard(request, source)
    for version in destination.held:
        if version.origin == name and version.epoch != source.epoch:
            return (
                f"{reason}. {name} has been restarted since {destination.name} got its version "
                f"{version.number}, so its numbers may have gone back"
            )
    return reason


def _describe_laggard(request: Copy, source: SetRecord) -> str:
    known = [] if source.newest is None else [source.newest]
    if request.HasField("version"):
        known = [request.version]
    elif request.HasField("min_version"):
        known.append(request.min_version)
    if not known:
        return f"rank 0 of {source.name} has not written any version"
    number = max(known)
    for _, rank in sorted(source.ranks.items()):
        newest = rank.state.newest
        if rank.state.writing and newest == number:
            return f"{rank} has not written version {number}: it is still inside write"
        if not rank.state.holds(number):
            at = "" if newest in (None, number) else f": it is at version {newest}"
            return f"{rank} has not written version {number}{at}"
    return f"{source.name} does not hold all the wanted tensors at version {number}"
