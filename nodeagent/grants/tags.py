"""The tags of this node's granted caches: which ranks are ready, and which wait for an arrival.

A tag has one owner at a time. From a cache's first grant on, that is this agent, and `ready`,
`withdraw` and `arrival` go no further. When a copy with the tag goes through the coordinator, the
coordinator borrows it: the agent passes on what it has of the tag, and every later call, until the
coordinator has no more use for it and gives it back. `coordinator.grants.loans` is the other half.
"""

from collections.abc import Callable, Iterable
from typing import Protocol

from tensorway.core.bounded_dict import BoundedDict
from tensorway.core.errors import CancelledError, TensorwayError
from tensorway.core.limits import MAX_PENDING_REQUESTS, MAX_TAGS, check_limit
from tensorway.nodeagent.grants.requests import ClientRequest, RequestKey
from tensorway.protos.convert.values import encode_error
from tensorway.protos.grants_pb2 import Loan
from tensorway.protos.requests_pb2 import Progress, Reply, Request, Tag

TagKey = tuple[str, str]  # set, tag
ALL_LAYERS = 1 << 32


class Watcher(Protocol):
    """A copy that waits for a source's ranks."""

    def on_ready(self, ready: dict[int, int]) -> bool:
        """Takes each rank's count of ready layers, and returns whether that is all it needs."""

    def on_withdraw(self) -> None: ...

    def decline(self) -> None: ...


class Arriving(Protocol):
    def inspect(self, reply: Callable[[Progress], None]) -> None: ...


class KeptTags:
    def __init__(self, hand_over: Callable[[ClientRequest], None]) -> None:
        self.sets: set[str] = set()
        self._hand_over = hand_over
        # The tags that the coordinator has, as a source's and as a destination's. Each has the id
        # of the last request about it that was passed on.
        self._lent = tuple(BoundedDict[TagKey, int](2 * MAX_TAGS) for _ in range(2))
        self._ready: BoundedDict[TagKey, dict[int, int]] = BoundedDict(MAX_TAGS)
        self._watchers: dict[TagKey, dict[Watcher, None]] = {}
        self._arriving: dict[TagKey, Arriving] = {}
        # How a copy ended, and the ranks that have yet to hear it.
        self._arrived: BoundedDict[TagKey, tuple[TensorwayError | None, set[int]]] = BoundedDict(
            MAX_TAGS
        )
        self._waiting: dict[TagKey, dict[RequestKey, ClientRequest]] = {}
        self._awaited: dict[RequestKey, TagKey] = {}

    def keeps(self, key: TagKey, arrival: bool) -> bool:
        return key[0] in self.sets and key not in self._lent[arrival]

    # What clients ask. Each of these three returns False if it is for the coordinator.

    def mark_ready(self, tag: Tag) -> bool:
        if not self.keeps(key := (tag.set, tag.tag), arrival=False):
            return False
        ready = self._ready.get(key, {})
        ready[tag.rank] = max(ready.get(tag.rank, 0), tag.layers or ALL_LAYERS)
        self._ready.put(key, ready)
        self._tell_watchers(key, self._watchers.get(key, ()))
        return True

    def withdraw(self, tag: Tag) -> bool:
        key = tag.set, tag.tag
        if (ready := self._ready.get(key)) is not None:
            ready.pop(tag.rank, None)
            if not ready:
                del self._ready[key]
            for watcher in list(self._watchers.get(key, ())):
                watcher.on_withdraw()
        self._take_arrival(key, tag.rank)
        return self.keeps(key, arrival=False) and self.keeps(key, arrival=True)

    def await_arrival(self, asked: ClientRequest) -> bool:
        tag = asked.request.await_tag
        if not self.keeps(key := (tag.set, tag.tag), arrival=True):
            return False
        if (arrived := self._take_arrival(key, tag.rank)) is not None:
            asked.answer(arrived)
            return True
        check_limit(
            "MAX_PENDING_REQUESTS", MAX_PENDING_REQUESTS, len(self._awaited), "awaited tags"
        )
        self._waiting.setdefault(key, {})[asked.key] = asked
        self._awaited[asked.key] = key
        return True

    @property
    def requests(self) -> list[RequestKey]:
        return list(self._awaited)

    def cancel(self, request: RequestKey) -> None:
        if (key := self._awaited.pop(request, None)) is not None:
            asked = self._waiting[key].pop(request)
            if not self._waiting[key]:
                del self._waiting[key]
            asked.answer(_reply(CancelledError("it was cancelled")))

    def inspect(self, request: RequestKey, reply: Callable[[Progress], None]) -> bool:
        if (key := self._awaited.get(request)) is None:
            return False
        if key in self._arriving:
            self._arriving[key].inspect(reply)
        else:
            reply(
                Progress(waiting_for=f"nobody has asked for a copy tagged {key[1]!r} to {key[0]}")
            )
        return True

    def fail_waiting(self, error: TensorwayError) -> None:
        """Fails the waits for tags that no copy has."""
        for key in self._waiting.keys() - self._arriving.keys():
            for asked in self._take_waiting(key):
                asked.answer(_reply(error))

    # What copies do.

    def watch(self, key: TagKey, watcher: Watcher) -> None:
        self._watchers.setdefault(key, {})[watcher] = None
        self._tell_watchers(key, [watcher])

    def unwatch(self, key: TagKey, watcher: Watcher) -> None:
        if (watchers := self._watchers.get(key)) is not None:
            watchers.pop(watcher, None)
            if not watchers:
                del self._watchers[key]

    def drop_ready(self, key: TagKey) -> None:
        """Forgets who is ready, unless another copy waits for the same tag."""
        if key not in self._watchers:
            self._ready.pop(key, None)

    def ready_layers(self, key: TagKey) -> dict[int, int]:
        return self._ready.get(key, {})

    def can_expect(self, key: TagKey) -> bool:
        return self.keeps(key, arrival=True) and key not in self._arriving

    def expect(self, key: TagKey, copy: Arriving) -> None:
        self._arriving[key] = copy
        self._arrived.pop(key, None)

    def stop_expecting(self, key: TagKey, copy: Arriving) -> None:
        if self._arriving.get(key) is copy:
            del self._arriving[key]
            if key[0] not in self.sets:
                self._lend(key, arrival=True)

    def arrive(self, key: TagKey, error: TensorwayError | None, ranks: Iterable[int]) -> None:
        del self._arriving[key]
        untold = set(ranks)
        for asked in self._take_waiting(key):
            untold.discard(asked.request.await_tag.rank)
            asked.answer(_reply(error))
        if untold:
            self._arrived.put(key, (error, untold))

    # Who owns a tag.

    def passed_on(self, request: Request) -> None:
        """Notes a request that has gone to the coordinator, under its id there."""
        if (arrival := request.HasField("await_tag")) or request.HasField("ready"):
            tag = request.await_tag if arrival else request.ready
            self._lent[arrival].put((tag.set, tag.tag), request.id)

    def apply(self, loan: Loan, keep: bool) -> bool:
        """Returns False if a tag could not be lent, because a granted copy is using it."""
        for item in loan.give_back:
            lent, key = self._lent[item.arrival], (loan.set, item.tag)
            if lent.get(key, loan.heard + 1) <= loan.heard:
                del lent[key]
        if keep and loan.set not in self.sets:
            self.sets.add(loan.set)
            for lent in self._lent:
                for key in [
                    k for k, last in lent.items() if k[0] == loan.set and last <= loan.heard
                ]:
                    del lent[key]
        is_lent = [self._lend((loan.set, item.tag), item.arrival) for item in loan.borrow]
        return all(is_lent)

    def forget_loans(self) -> None:
        """The coordinator forgets a node's tags when its stream ends."""
        for lent in self._lent:
            lent.clear()

    def forget_rank(self, name: str, rank: int) -> None:
        """Drops the tags of a rank that has left, so that the next in its place starts clean."""
        for tag in {tag for of, tag in (*self._ready, *self._arrived) if of == name}:
            self.withdraw(Tag(set=name, rank=rank, tag=tag))

    def stop_keeping(self, name: str) -> None:
        self.sets.discard(name)
        for arrival, keys in enumerate(([*self._ready], [*self._waiting, *self._arrived])):
            for key in keys:
                if key[0] == name:
                    self._lend(key, bool(arrival))

    def _lend(self, key: TagKey, arrival: bool) -> bool:
        if arrival and key in self._arriving:
            return False
        self._lent[arrival].put(key, self._lent[arrival].get(key, 0))
        if arrival:
            self._arrived.pop(key, None)
            for asked in self._take_waiting(key):
                self._hand_over(asked)
            return True
        for rank, layers in self._ready.pop(key, {}).items():
            tag = Tag(set=key[0], tag=key[1], rank=rank, layers=layers % ALL_LAYERS)
            self._hand_over(ClientRequest(RequestKey(object(), 0), Request(ready=tag), _ignore))
        for watcher in list(self._watchers.get(key, ())):
            watcher.decline()
        return True

    def _tell_watchers(self, key: TagKey, watchers: Iterable[Watcher]) -> None:
        ready = self._ready.get(key, {})
        if satisfied := [watcher for watcher in list(watchers) if watcher.on_ready(ready)]:
            for watcher in satisfied:
                self.unwatch(key, watcher)
            self.drop_ready(key)

    def _take_arrival(self, key: TagKey, rank: int) -> Reply | None:
        error, untold = self._arrived.get(key, (None, set()))
        if rank not in untold:
            return None
        untold.remove(rank)
        if not untold:
            del self._arrived[key]
        return _reply(error)

    def _take_waiting(self, key: TagKey) -> list[ClientRequest]:
        waiting = self._waiting.pop(key, {})
        for request in waiting:
            del self._awaited[request]
        return list(waiting.values())


def _reply(error: TensorwayError | None) -> Reply:
    return Reply() if error is None else Reply(error=encode_error(error))


def _ignore(_: Reply) -> None:
    pass
