"""When NCCL's operations are posted: by both ends, once both are ready, in one order everywhere.

A **turn** is some chunks of one step. The sender offers it when it has the bytes and the receiver
has room, and once the receiver accepts, both post it, even if its run fails meanwhile. So no NCCL
kernel waits for a peer that is busy with something else, runs take turns on a communicator, and
cancelling one costs no communicator.

NCCL needs all ranks to use one order across communicators. Here it is the order of agreed logical
times (Skeen's algorithm): an offer proposes a time, the answer may only raise it, and a turn is
posted when no other on its GPU, agreed or not, has an earlier one.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from tensorway.backends.gpu.nccl.pair import Kind, Link, Message
from tensorway.backends.gpu.nccl.steps import NcclReceive, NcclSend, NcclStep
from tensorway.backends.gpu.steps.base import SLICES_AT_ONCE
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.errors import TensorwayError
from tensorway.memory.cuda_driver import CudaError

_MOST_TURNS_AT_ONCE = 16  # on one link, when they are small
_SPIN_SECONDS = 300e-6  # NCCL launches a group on a thread of its own, usually within this


class ProtocolError(TensorwayError):
    """The peer said something that does not fit this end's plan."""


@dataclass(eq=False)
class Turn:
    link: Link
    step: NcclStep
    size: int
    stop: int
    place: tuple[int, DeviceId, int]  # the time, then the sender and its proposal to break ties
    is_agreed: bool
    since: float = field(default_factory=time.monotonic)
    posting: Iterator[None] | None = None


class Turns:
    """One GPU's turns that are not yet on its streams."""

    def __init__(
        self, device: DeviceId, patience: float, break_link: Callable[[Link, Exception], None]
    ) -> None:
        """After `patience`, a peer that holds up a turn no longer holds up other runs' turns."""
        self._device, self._patience, self._break_link = device, patience, break_link
        self._clock = 0
        self.pending: list[Turn] = []

    def offer(self, link: Link) -> None:
        """Fill the link's window. The run that has waited longest goes first."""
        while link.turns_under_way < SLICES_AT_ONCE or (
            link.turns_under_way < _MOST_TURNS_AT_ONCE and link.bytes_under_way < link.pace.size
        ):
            ready = [
                (link.served.get(key[0], 0), step.promised / step.stop, key, stop)
                for key, step in link.steps.items()
                if isinstance(step, NcclSend)
                and (stop := step.next_offer(link.pace.size)) > step.promised
            ]
            if not ready:
                return
            *_, key, stop = min(ready)
            self._clock = link.served[key[0]] = self._clock + 1
            turn = self._add(link, link.steps[key], stop, self._device, self._clock)
            link.offers.append(turn)
            link.turns_under_way += 1
            link.bytes_under_way += turn.size
            link.tell(Kind.OFFER, key, stop, self._clock)

    def consider(self, link: Link, offer: Message) -> None:
        step = link.steps.get(offer[1:4])
        if not isinstance(step, NcclReceive) or step.state.error:
            link.tell(Kind.REFUSE)
            return
        if not step.can_accept(offer.position):
            raise ProtocolError("it offered bytes that this end's plan does not expect")
        self._clock = max(self._clock + 1, offer.time)
        self._add(link, step, offer.position, link.peer, offer.time).is_agreed = True
        link.tell(Kind.ACCEPT, time=self._clock)

    def conclude(self, link: Link, answer: Message) -> None:
        if not link.offers:
            raise ProtocolError("it answered an offer that was not made")
        turn = link.offers.popleft()
        if answer.kind == Kind.ACCEPT:
            self._clock = max(self._clock, answer.time)
            turn.place, turn.is_agreed = (answer.time, *turn.place[1:]), True
            return
        link.turns_under_way -= 1
        link.bytes_under_way -= turn.size
        self._remove(turn)

    def drop(self, link: Link) -> list[Turn]:
        """Forget a broken link's turns, and return those that NCCL may yet launch a part of."""
        dropped = [turn for turn in self.pending if turn.link is link]
        for turn in dropped:
            self._remove(turn)
        return [turn for turn in dropped if turn.posting]

    def post(self) -> None:
        held: set[object] = set()
        for turn in sorted(self.pending, key=attrgetter("place")):
            needs = {turn.link, turn.step.state}
            if turn.link.is_closed:
                continue
            if needs.isdisjoint(held):
                if turn.is_agreed and self._post(turn):
                    continue
                if time.monotonic() - turn.since < self._patience:
                    return
            held |= needs

    def _post(self, turn: Turn) -> bool:
        """Whether it is out of the way."""
        if turn.posting is None:
            assert turn.link.communicator
            turn.posting = turn.step.post(turn.link.communicator, turn.stop)
            turn.since = time.monotonic()
        until = time.monotonic() + _SPIN_SECONDS
        try:
            for _ in turn.posting:
                if time.monotonic() > until:
                    return False
        except CudaError:
            raise
        except TensorwayError as error:  # the peer has posted its half, which nothing will match
            self._break_link(turn.link, error)
            return True
        self._remove(turn)
        return True

    def _add(self, link: Link, step: NcclStep, stop: int, sender: DeviceId, proposed: int) -> Turn:
        turn = Turn(link, step, stop - step.promised, stop, (self._clock, sender, proposed), False)
        step.promise(stop)
        step.state.turns += 1
        self.pending.append(turn)
        return turn

    def _remove(self, turn: Turn) -> None:
        self.pending.remove(turn)
        turn.step.state.turns -= 1
        turn.step.state.is_stirred = True
