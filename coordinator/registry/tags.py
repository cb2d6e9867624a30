"""Tags, which let the two ends of a page copy meet without talking to each other.

Source ranks say that their pages are ready under a tag, and destination ranks wait to hear that the
copy with that tag has arrived. Each may come before or after the copy is asked for. The
tags of a cache that has a grant are here only while they are borrowed: see `grants.loans`.
"""

from collections.abc import Callable, Collection, Iterator
from math import inf

from tensorway.coordinator.peer import Requester
from tensorway.coordinator.registry.transfers import Delivery
from tensorway.coordinator.waits import Blocked, Event
from tensorway.core.bounded_dict import BoundedDict
from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.limits import MAX_PENDING_REQUESTS, MAX_TAGS, check_limit
from tensorway.protos import requests_pb2 as pb

TagKey = tuple[str, str]  # set, tag


class Tags:
    def __init__(self, wake: Callable[..., None]) -> None:
        """`wake` is `Waits.wake`."""
        self._wake = wake
        # For each rank that is ready, how many layers are.
        self._ready: BoundedDict[TagKey, dict[int, float]] = BoundedDict(MAX_TAGS)
        self._in_flight: dict[TagKey, Delivery] = {}
        # How a copy ended, and the ranks that have yet to hear it.
        self._arrived: BoundedDict[TagKey, tuple[TensorwayError | None, set[int]]] = BoundedDict(
            MAX_TAGS
        )
        # The sets that have used a tag, so that other sets' ranks can leave without a search.
        self._tagged_sets: BoundedDict[str, None] = BoundedDict(2 * MAX_TAGS)
        self._waiting: dict[TagKey, dict[Requester, int]] = {}
        self._keys: dict[Requester, TagKey] = {}

    def check_free(self, request: pb.Copy) -> None:
        for destination in request.destinations:
            if (destination.set, request.tag) in self._in_flight:
                raise InputError(
                    f"a copy tagged {request.tag!r} is already on its way to {destination.set}"
                )

    def add_delivery(self, delivery: Delivery) -> None:
        key = delivery.destination, delivery.transfer.request.tag
        self._in_flight[key] = delivery
        self._arrived.pop(key, None)

    def arrive(self, delivery: Delivery, world_size: int) -> None:
        request = delivery.transfer.request
        key = delivery.destination, request.tag
        del self._in_flight[key]
        if delivery.transfer.ended:
            self._ready.pop((request.source.set, request.tag), None)
        untold = set(range(world_size))
        for requester, rank in self._waiting.pop(key, {}).items():
            del self._keys[requester]
            untold.discard(rank)
            _tell(requester, delivery.error)
        if untold:
            self._arrived.put(key, (delivery.error, untold))
            self._tagged_sets.put(delivery.destination, None)

    def mark_ready(self, tag: pb.Tag) -> None:
        key = tag.set, tag.tag
        ready = self._ready.get(key, {})
        ready[tag.rank] = max(ready.get(tag.rank, 0), tag.layers or inf)
        self._ready.put(key, ready)
        self._tagged_sets.put(tag.set, None)
        self._wake((Event.TAG, *key))

    def withdraw(self, tag: pb.Tag) -> None:
        """Forgets that this rank is ready, and any arrival that it has not yet asked about."""
        key = tag.set, tag.tag
        ready, (_, untold) = self._ready.get(key, {}), self._arrived.get(key, (None, set()))
        ready.pop(tag.rank, None)
        untold.discard(tag.rank)
        if not ready:
            self._ready.pop(key, None)
        if not untold:
            self.forget_arrival(key)

    def forget_arrival(self, key: TagKey) -> None:
        self._arrived.pop(key, None)

    def holds(self, key: TagKey, arrival: bool) -> bool:
        """Whether a rank of a destination, or else of a source, has left something here."""
        return key in self._arrived or key in self._waiting if arrival else key in self._ready

    def held_of(self, name: str) -> Iterator[tuple[str, bool]]:
        """Each tag and side of this set for which `holds` is true."""
        for table in (self._ready, self._arrived, self._waiting):
            yield from ((tag, table is not self._ready) for of, tag in table if of == name)

    def blocked(self, request: pb.Copy, ranks: Collection[int]) -> Blocked | None:
        """Says which of these source ranks a `when_ready` copy still waits for, if any."""
        key = request.source.set, request.tag

        def late() -> set[int]:
            ready = self._ready.get(key, {})
            return {rank for rank in ranks if ready.get(rank, 0) < (len(request.layers) or inf)}

        def describe() -> str:
            return f"rank {min(late(), default=0)} of {key[0]} has not said {key[1]!r} is ready"

        return Blocked(describe, ((Event.TAG, *key),)) if late() else None

    def wait(self, requester: Requester, tag: pb.Tag) -> None:
        key = tag.set, tag.tag
        error, untold = self._arrived.get(key, (None, set()))
        if tag.rank in untold:
            untold.remove(tag.rank)
            if not untold:
                del self._arrived[key]
            _tell(requester, error)
            return
        check_limit("MAX_PENDING_REQUESTS", MAX_PENDING_REQUESTS, len(self._keys), "awaited tags")
        self._waiting.setdefault(key, {})[requester] = tag.rank
        self._keys[requester] = key

    def explain(self, requester: Requester) -> pb.Progress | None:
        if (key := self._keys.get(requester)) is None:
            return None
        if key in self._in_flight:
            return self._in_flight[key].transfer.progress()
        return pb.Progress(waiting_for=f"nobody has asked for a copy tagged {key[1]!r} to {key[0]}")

    def requesters(self) -> list[Requester]:
        return list(self._keys)

    def stop_waiting(self, requester: Requester, error: TensorwayError) -> None:
        if (key := self._keys.pop(requester, None)) is not None:
            del self._waiting[key][requester]
            if not self._waiting[key]:
                del self._waiting[key]
            requester.fail(error)

    def forget(self, name: str, rank: int) -> None:
        """Drops the tags of a rank that has left, so that the next in its place starts clean."""
        if name not in self._tagged_sets:
            return
        for tag in {
            tag for table in (self._ready, self._arrived) for of, tag in table if of == name
        }:
            self.withdraw(pb.Tag(set=name, rank=rank, tag=tag))


def _tell(requester: Requester, error: TensorwayError | None) -> None:
    if error is None:
        requester.reply()
    else:
        requester.fail(error)
