"""Borrows tags from the agents that keep them, for copies that go through the coordinator.

An agent keeps the tags of its granted caches (see `nodeagent.grants.tags`). A tagged copy waits
here until the keepers of its sets have passed on what they have of its tag. The coordinator's own
`Tags` then decide, and the tag goes back once they hold nothing of it.
"""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tensorway.coordinator.peer import Peer
from tensorway.coordinator.registry.transfers import Delivery
from tensorway.coordinator.schedule.deliveries import Deliveries
from tensorway.core.errors import InputError
from tensorway.protos.coordinator_pb2 import Command
from tensorway.protos.grants_pb2 import GrantCommand, Loan
from tensorway.protos.requests_pb2 import Request


class _Key(NamedTuple):
    set: str
    tag: str
    arrival: bool


class Loans:
    def __init__(self, deliveries: Deliveries) -> None:
        self._deliveries, self._tags = deliveries, deliveries.tags
        self._keepers: dict[str, Peer] = {}  # by set
        self._heard: dict[Peer, int] = {}  # the id of each agent's last request about a tag
        self._in_use: Counter[_Key] = Counter()  # by deliveries that have not ended
        self._ids = itertools.count(1)
        self._asked: dict[int, tuple[Peer, Delivery, _Key]] = {}

    def let_keep(self, name: str, peer: Peer, attachments: Iterable[int]) -> None:
        self._keepers[name] = peer
        held = {_Key(name, *each) for each in self._tags.held_of(name)}
        held.update(key for key in self._in_use if key.set == name)
        self._send(peer, Loan(set=name, keep=attachments, borrow=map(_item, held)))

    def stop_keeping(self, name: str, node: str) -> None:
        if name in self._keepers and self._keepers[name].node == node:
            del self._keepers[name]

    def lose(self, peer: Peer) -> None:
        self._heard.pop(peer, None)
        for loan in [loan for loan, (asked, *_) in self._asked.items() if asked is peer]:
            self.answered(loan, is_busy=False)

    def heard(self, peer: Peer, request: Request) -> None:
        """Is called after each `ready`, `withdraw` and `await_tag`."""
        kind = request.WhichOneof("kind") or ""
        tag = getattr(request, kind)
        if peer.node:
            self._heard[peer] = request.id
        for arrival in {"ready": [False], "await_tag": [True]}.get(kind, [False, True]):
            self._review(_Key(tag.set, tag.tag, arrival))

    def borrow_for(self, delivery: Delivery) -> None:
        """The destination is asked first, so that a tag that is taken disturbs no source."""
        keys = _keys(delivery)
        self._in_use.update(keys)
        self._borrow(delivery, keys)

    def answered(self, loan: int, is_busy: bool) -> None:
        if (asked := self._asked.pop(loan, None)) is None:
            return
        _, delivery, key = asked
        if is_busy:
            taken = InputError(f"a copy tagged {key.tag!r} is already on its way to {key.set}")
            self._deliveries.end(delivery, taken)
            self._tags.forget_arrival((key.set, key.tag))
        elif not delivery.ended:
            self._borrow(delivery, _keys(delivery)[1:] if key.arrival else [])
            self._deliveries.wake(delivery)

    def delivery_ended(self, delivery: Delivery) -> None:
        for key in _keys(delivery):
            self._in_use[key] -= 1
            if not self._in_use[key]:
                del self._in_use[key]
            self._review(key)

    def _borrow(self, delivery: Delivery, keys: list[_Key]) -> None:
        key = next((key for key in keys if key.set in self._keepers), None)
        delivery.borrows_from = "" if key is None else self._keepers[key.set].node
        if key is not None:
            loan, peer = next(self._ids), self._keepers[key.set]
            self._asked[loan] = peer, delivery, key
            self._send(peer, Loan(id=loan, set=key.set, borrow=[_item(key)]))

    def _review(self, key: _Key) -> None:
        if key.set not in self._keepers or key in self._in_use:
            return
        if not self._tags.holds((key.set, key.tag), key.arrival):
            self._send(self._keepers[key.set], Loan(set=key.set, give_back=[_item(key)]))

    def _send(self, peer: Peer, loan: Loan) -> None:
        loan.heard = self._heard.get(peer, 0)
        peer.send(Command(grants=GrantCommand(loan=loan)))


def _keys(delivery: Delivery) -> list[_Key]:
    request = delivery.transfer.request
    return [
        _Key(delivery.destination, request.tag, True),
        _Key(request.source.set, request.tag, False),
    ]


def _item(key: _Key) -> Loan.Item:
    return Loan.Item(tag=key.tag, arrival=key.arrival)
