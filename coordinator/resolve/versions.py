"""Works out which version a request means, and which sets can serve it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tensorway.coordinator.registry.sets import Held, SetRecord, Sets, VersionId
from tensorway.coordinator.registry.transfers import Delivery
from tensorway.coordinator.resolve.selection import Names
from tensorway.core.errors import TensorwayError
from tensorway.core.tensors.dtypes import is_lossless
from tensorway.core.tensors.layout import SetLayout
from tensorway.protos.coordinator_pb2 import RankState, Version
from tensorway.protos.requests_pb2 import Copy


class Offer(NamedTuple):
    version: VersionId
    holders: list[SetRecord]  # the best first; empty if the destination already has it


class _Casts(NamedTuple):
    none: bool
    lossless: bool


def find_version(
    sets: Sets, delivery: Delivery, destination: SetRecord, names: Names
) -> Offer | str:
    """Gives an `Offer`, or says what the delivery waits for. Raises if the version is gone."""
    request = delivery.transfer.request
    source = sets.find(request.source.set)
    holders = _holders(sets, request.source.set, source)
    fitting = {
        version: able
        for version, records in holders.items()
        if _is_wanted(request, version.number)
        and not _is_older(version, delivery.version)
        and (able := [r for r in records if _can_serve(r, source, version, destination, names)])
    }
    if not fitting:
        return _explain(request, source, holders)
    pinned = delivery.transfer.pinned
    version = pinned if pinned in fitting else max(fitting, key=lambda each: each.number)
    others = [record for record in fitting[version] if record is not destination]
    has_it = len(others) < len(fitting[version])
    insists = request.HasField("version") or request.always_move or request.verify
    if has_it and not (insists or delivery.transfer.has_after):
        writing = _writer(source) if not (others or request.HasField("min_version")) else None
        return writing or Offer(version, [])
    healthy = [record for record in others if record.name not in delivery.bad_sources]
    if available := [record for record in healthy if record.absence() is None]:
        return Offer(version, available)
    if has_it:
        return Offer(version, [])
    if not healthy:
        raise delivery.faults[-1]
    return healthy[0].absence() or ""


def fidelity_after(
    sources: Sequence[SetRecord], version: VersionId, destination: SetRecord, names: Names
) -> Version.Fidelity:
    """How faithfully the destination will hold the version, once copied from these sources."""
    worst = Version.EXACT
    for source in sources:
        casts = _casts(source.layout, destination.layout, names)
        fidelity = source.held[version].fidelity
        if fidelity == Version.EXACT:
            worst = max(worst, Version.EXACT if casts.lossless else Version.ROUNDED)
        else:
            worst = max(worst, fidelity if casts.none else Version.PRIVATE)
    return worst


def _holders(sets: Sets, name: str, source: SetRecord | None) -> dict[VersionId, list[SetRecord]]:
    """Gives the holders of each version: the source, and replicas of its current attachment."""
    found = {version: [source] for version in source.held} if source else {}
    if any(version.origin != name for version in found):
        return found
    copies = [
        (version, record)
        for record in sets.attached.values()
        for version in record.held
        if version.origin == name and record is not source
    ]
    if source is not None and (source.ranks or source.epoch):
        epoch = source.epoch
    else:
        epoch = max((version.epoch for version, _ in copies), default=None)
    for version, record in sorted(copies, key=lambda copy: copy[1].held[copy[0]].fidelity):
        if version.epoch == epoch:
            found.setdefault(version, []).append(record)
    return found


def _is_wanted(request: Copy, number: int) -> bool:
    if request.HasField("version"):
        return number == request.version
    return not request.HasField("min_version") or number >= request.min_version


def _is_older(version: VersionId, seen: VersionId | None) -> bool:
    """A request that has seen a version never falls back to an older one, even if it is lost."""
    return seen is not None and version.epoch == seen.epoch and version.number < seen.number


def _can_serve(
    holder: SetRecord,
    source: SetRecord | None,
    version: VersionId,
    destination: SetRecord,
    names: Names,
) -> bool:
    held: Held = holder.held[version]
    if held.only is not None and not held.only.issuperset(
        destination.layout.tensors if names is None else names
    ):
        return False
    if holder is source or holder is destination or held.fidelity == Version.EXACT:
        return True
    return (
        held.fidelity == Version.ROUNDED and _casts(holder.layout, destination.layout, names).none
    )


@lru_cache(1024)
def _casts(source: SetLayout, destination: SetLayout, names: Names) -> _Casts:
    pairs = {
        (source.tensors[name].dtype, holding.dtype)
        for name, holding in destination.tensors.items()
        if name in source.tensors and (names is None or name in names)
    }
    return _Casts(all(a is b for a, b in pairs), all(is_lossless(a, b) for a, b in pairs))


def _writer(source: SetRecord | None) -> str | None:
    for rank in source.ranks.values() if source else ():
        if rank.state.writing:
            return f"{rank} is still writing version {rank.state.latest}"
    return None


def _explain(
    request: Copy, source: SetRecord | None, holders: dict[VersionId, list[SetRecord]]
) -> str:
    """Says which rank has yet to write the wanted version. Raises if that version is gone."""
    name = request.source.set
    if request.HasField("version"):
        _check_not_gone(name, request.version, source, holders)
    if source is None:
        return f"no set named {name} is attached"
    if not source.complete:
        return source.absence() or ""
    numbers = {rank: _newest(rank.state) for rank in source.ranks.values()}
    known = [number for number in numbers.values() if number is not None]
    if request.HasField("version"):
        known = [request.version]
    elif request.HasField("min_version"):
        known.append(request.min_version)
    if not known:
        return f"rank 0 of {name} has not written any version"
    number = max(known)
    for rank in sorted(numbers, key=lambda each: each.rank):
        if rank.state.writing and rank.state.latest == number:
            return f"{rank} has not written version {number}: it is still inside write"
        if all(version.number != number for version in rank.state.versions):
            at = "" if numbers[rank] in (None, number) else f": it is at version {numbers[rank]}"
            return f"{rank} has not written version {number}{at}"
    return f"{name} does not hold all the wanted tensors at version {number}"


def _check_not_gone(
    name: str, number: int, source: SetRecord | None, holders: dict[VersionId, list[SetRecord]]
) -> None:
    gone = f"version {number} of {name} is gone"
    if source is None:
        if any(version.number > number for version in holders):
            raise TensorwayError(f"{gone}: {name} has left, and its replicas have moved on")
        return
    for rank in source.ranks.values():
        newest = _newest(rank.state)
        kept = any(version.number == number for version in rank.state.versions)
        if newest is not None and newest > number and not kept:
            raise TensorwayError(f"{gone}: {rank} is at version {newest}")
    for departure in source.departed.values():
        if (newest := _newest(departure.state)) is not None and newest >= number:
            raise TensorwayError(f"{gone}: {departure.reason}")


def _newest(state: RankState) -> int | None:
    if state.HasField("latest"):
        return state.latest
    return max((version.number for version in state.versions), default=None)
