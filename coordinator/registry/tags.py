"""Tags, which let the two ends of a page copy meet without talking to each other.

Source ranks say that their pages are ready under a tag, and destination ranks wait to hear that the
copy with that tag has arrived. Each may come before or after the copy is asked for.
"""

from collections.abc import Iterable

from tensorway.coordinator.peer import Requester
from tensorway.coordinator.registry.transfers import Delivery
from tensorway.core.bounded_dict import BoundedDict
from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.limits import MAX_PENDING_REQUESTS, MAX_TAGS, check_limit
from tensorway.protos import requests_pb2 as pb

Key = tuple[str, str]  # set, tag


class Tags:
    def __init__(self) -> None:
        self._ready: BoundedDict[Key, set[int]] = BoundedDict(MAX_TAGS)
        self._in_flight: dict[Key, Delivery] = {}
        # How a copy ended, and the ranks that have yet to hear it.
        self._arrived: BoundedDict[Key, tuple[TensorwayError | None, set[int]]] = BoundedDict(
            MAX_TAGS
        )
        self._waiting: dict[Key, dict[Requester, int]] = {}
        self._keys: dict[Requester, Key] = {}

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
        if all(each.ended for each in delivery.transfer.deliveries):
            self._ready.pop((request.source.set, request.tag), None)
        untold = set(range(world_size))
        for requester, rank in self._waiting.pop(key, {}).items():
            del self._keys[requester]
            untold.discard(rank)
            _tell(requester, delivery.error)
        if untold:
            self._arrived.put(key, (delivery.error, untold))

    def mark_ready(self, tag: pb.Tag) -> None:
        key = tag.set, tag.tag
        self._ready.put(key, self._ready.get(key, set()) | {tag.rank})

    def blocked_reason(self, request: pb.Copy, ranks: Iterable[int]) -> str | None:
        late = set(ranks) - self._ready.get((request.source.set, request.tag), set())
        if not late:
            return None
        return f"rank {min(late)} of {request.source.set} has not said {request.tag!r} is ready"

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

    def forget(self, name: str) -> None:
        """Drops the tags of a set that has gone, so that a later set of its name starts clean."""
        for table in (self._ready, self._arrived):
            for key in [key for key in table if key[0] == name]:
                del table[key]


def _tell(requester: Requester, error: TensorwayError | None) -> None:
    if error is None:
        requester.reply()
    else:
        requester.fail(error)
