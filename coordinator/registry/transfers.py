"""The registry of transfers, from the request to the reply.

A transfer has one delivery for each destination, and is answered once they have all ended.
"""

import itertools
import logging
import secrets
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import TYPE_CHECKING

from tensorway.coordinator.faults import Fault
from tensorway.coordinator.peer import Requester
from tensorway.coordinator.registry.sets import SetRecord
from tensorway.coordinator.waits import Blocked
from tensorway.core.bounded_dict import BoundedDict
from tensorway.core.errors import CancelledError, TensorwayError
from tensorway.core.limits import MAX_PENDING_REQUESTS
from tensorway.core.tensors.contents import VersionId
from tensorway.protos import requests_pb2 as pb
from tensorway.protos.convert.values import encode_error
from tensorway.protos.values_pb2 import Traffic
from tensorway.telemetry.counters import WaitCounter
from tensorway.telemetry.metrics import observe_transfer
from tensorway.telemetry.tracing import add_span, is_tracing

if TYPE_CHECKING:
    from tensorway.coordinator.attempt.attempt import Attempt

log = logging.getLogger(__name__)

_HISTORY = 64
_REPLIES = 1024


class State(StrEnum):
    """A delivery's state, as `status` shows it. A transfer's is the first that a delivery has."""

    RUNNING = auto()
    PLANNING = auto()
    PARKED = auto()  # for a lock, a snapshot or registers
    WAITING = auto()  # for a set, a version, a tag or another rank's call
    FAILED = auto()
    CANCELLED = auto()
    DONE = auto()


_ENDED = frozenset({State.FAILED, State.CANCELLED, State.DONE})


@dataclass(eq=False)
class Delivery:
    """One destination of a transfer. It succeeds or fails by itself, even in a shared attempt."""

    transfer: "Transfer"
    selection: pb.Selection
    number: int = field(default_factory=itertools.count().__next__)
    state: State = State.WAITING
    blocked: Blocked | None = None
    attempt: "Attempt | None" = None
    error: TensorwayError | None = None
    version: VersionId | None = None
    warnings: list[str] = field(default_factory=list)
    # An error that came while it was running. It ends the delivery once the attempt has stopped.
    pending_error: TensorwayError | None = None
    # How earlier attempts failed, and what the next one must avoid.
    faults: list[TensorwayError] = field(default_factory=list)
    bad_sources: frozenset[str] = frozenset()
    broken_links: frozenset[tuple[str, str]] = frozenset()
    alone: bool = False  # it shares no attempt with other deliveries
    # Once a broadcast has been divided by base: this one's, which is None for a whole copy.
    base_group: tuple[int | None] | None = None
    # Replicas that the planner could not fill it from, each with the planner's error.
    unfit_sources: dict[tuple[SetRecord, VersionId], TensorwayError] = field(default_factory=dict)
    refused_by: str = ""  # the set whose lock its last attempt could not take
    retrying: bool = False
    borrows_from: str = ""  # the node that has yet to lend its tag
    _wait: tuple[WaitCounter, int] | None = None
    _since_ns: int = field(default_factory=time.monotonic_ns)

    @property
    def destination(self) -> str:
        return self.selection.set

    @property
    def ended(self) -> bool:
        return self.state in _ENDED

    @property
    def waiting_for(self) -> str:
        return "" if self.blocked is None else str(self.blocked)

    def waits_on(self, counter: WaitCounter) -> bool:
        return self._wait is not None and self._wait[0] is counter

    def note_fault(self, fault: Fault, most_faults: int) -> TensorwayError | None:
        """Records what the next attempt must avoid. Returns an error if there should be none."""
        self.faults.append(fault.error)
        self.bad_sources |= frozenset(fault.sets)
        self.broken_links |= fault.links
        if self.destination in fault.sets:
            return fault.sets[self.destination]
        return None if fault.retry and len(self.faults) < most_faults else fault.error

    def enter(
        self, state: State, blocked: Blocked | None = None, counter: WaitCounter | None = None
    ) -> None:
        """Changes the state, and starts counting the wait on `counter`."""
        if state != self.state:
            self._trace_state()
            self.transfer.note_state(self, state)
        self.state, self.blocked = state, blocked
        if self._wait is not None and self._wait[0] is not counter:
            self._wait[0].end(self._wait[1])
            self._wait = None
        if counter is not None and self._wait is None:
            self._wait = counter, counter.begin()

    def _trace_state(self) -> None:
        since_ns, self._since_ns = self._since_ns, time.monotonic_ns()
        if not is_tracing():
            return
        add_span(
            self.state.value,
            "transfers",
            since_ns,
            self._since_ns,
            transfer=self.transfer.id,
            destination=self.destination,
            waiting_for=self.waiting_for,
        )


@dataclass(eq=False)
class Transfer:
    """One `copy`, or one `pull` by all the ranks of a set."""

    request: pb.Copy  # of the part that is being copied
    requesters: dict[int, Requester] = field(default_factory=dict)  # by pulling rank
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    started: float = field(default_factory=time.monotonic)
    seconds: float | None = None
    deliveries: list[Delivery] = field(default_factory=list)
    has_after: bool = False
    asked_from: str = ""  # the node of a copy's requester
    part: int = 0
    bytes: int = 0
    traffic: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    planning_seconds: float = 0.0
    verify_seconds: float = 0.0
    verified: bool | None = None
    # The deliveries that are running or done, and how many have ended.
    _served: dict[Delivery, None] = field(default_factory=dict)
    _ended: int = 0

    def __post_init__(self) -> None:
        self.asked = self.request
        self.started -= self.request.age

    def next_part(self) -> bool:
        """Goes on to the next part of a page copy. Returns False if there is none."""
        if self.part == len(self.asked.more_parts):
            return False
        part, self.request = self.asked.more_parts[self.part], pb.Copy()
        self.part += 1
        self.request.CopyFrom(self.asked)
        self.request.source.CopyFrom(part.source)
        self.deliveries[0].selection = part.destination
        return True

    @property
    def is_pull(self) -> bool:
        return self.request.HasField("pulling_rank")

    @property
    def pinned(self) -> VersionId | None:
        """The version that a destination already gets, so that later ones get the same."""
        return next((delivery.version for delivery in self._served), None)

    @property
    def ended(self) -> bool:
        return self._ended == len(self.deliveries)

    @property
    def state(self) -> State:
        states = {delivery.state for delivery in self.deliveries}
        return next(state for state in State if state in states)

    def note_state(self, delivery: Delivery, state: State) -> None:
        self._ended += state in _ENDED
        if state in (State.RUNNING, State.DONE):
            self._served[delivery] = None
        else:
            self._served.pop(delivery, None)

    def progress(self) -> pb.Progress:
        attempts = {d.attempt for d in self.deliveries if d.attempt is not None}
        reasons = [d.waiting_for for d in self.deliveries] + [a.waiting_for() for a in attempts]
        # An attempt's bytes are added to `bytes` when its commit begins.
        moving = [attempt for attempt in attempts if not attempt.committing]
        return pb.Progress(
            written=self.bytes + sum(attempt.written for attempt in moving),
            total=self.bytes + sum(attempt.spec.bytes for attempt in moving),
            waiting_for="; ".join([*dict.fromkeys(filter(None, reasons))][:4]),
        )

    def result(self) -> pb.CopyResult:
        result = pb.CopyResult(
            destinations=[
                pb.CopyResult.Destination(
                    name=d.destination,
                    error=encode_error(d.error) if d.error else None,
                    version=d.version.number if d.version and d.error is None else None,
                    warnings=d.warnings,
                )
                for d in self.deliveries
            ],
            bytes=self.bytes,
            traffic=[
                Traffic(sender=sender, receiver=receiver, network=network, bytes=count)
                for (sender, receiver, network), count in sorted(self.traffic.items())
            ],
            planning_seconds=self.planning_seconds,
            verify_seconds=self.verify_seconds,
        )
        if self.verified is not None:
            result.verified = self.verified
        return result


class Transfers:
    def __init__(self) -> None:
        self.live: dict[Transfer, None] = {}  # in order of arrival
        self.history: deque[Transfer] = deque(maxlen=_HISTORY)
        self.by_requester: dict[Requester, Transfer] = {}
        self._replies: BoundedDict[tuple[int, int], pb.Reply] = BoundedDict(_REPLIES)

    def is_repeat(self, requester: Requester) -> bool:
        """Whether this request has been seen. One that has ended is answered again."""
        if (reply := self._replies.get((requester.peer.link, requester.id))) is not None:
            requester.reply(reply)
        return reply is not None or requester in self.by_requester

    def open(self, request: pb.Copy) -> Transfer:
        if len(self.live) >= MAX_PENDING_REQUESTS:
            raise TensorwayError(
                f"the coordinator is at its limit MAX_PENDING_REQUESTS of {MAX_PENDING_REQUESTS:,}"
            )
        transfer = Transfer(request)
        transfer.deliveries = [Delivery(transfer, wanted) for wanted in request.destinations]
        self.live[transfer] = None
        return transfer

    def join(self, transfer: Transfer, requester: Requester, rank: int) -> None:
        transfer.requesters[rank] = requester
        self.by_requester[requester] = transfer

    def dismiss(self, transfer: Transfer, rank: int, reply: pb.Reply) -> None:
        requester = transfer.requesters.pop(rank)
        del self.by_requester[requester]
        self._replies.put((requester.peer.link, requester.id), reply)
        requester.reply(reply)

    def end(self, delivery: Delivery, error: TensorwayError | None) -> None:
        delivery.error = error
        cancelled = isinstance(error, CancelledError)
        delivery.enter(
            State.DONE if error is None else State.CANCELLED if cancelled else State.FAILED
        )
        transfer = delivery.transfer
        if error is not None and not cancelled:
            fields = {"transfer": transfer.id, "destination": delivery.destination}
            log.warning("transfer failed: %s", error, extra=fields)
        if transfer.ended:
            self._close(transfer)

    def _close(self, transfer: Transfer) -> None:
        reply = pb.Reply(result=transfer.result())
        for rank in list(transfer.requesters):
            self.dismiss(transfer, rank, reply)
        del self.live[transfer]
        transfer.seconds = time.monotonic() - transfer.started
        self.history.append(transfer)
        observe_transfer(transfer.seconds, transfer.state.value)
        # Page copies, which have no version, are too many to log by default.
        level = logging.INFO if transfer.pinned else logging.DEBUG
        fields = {"transfer": transfer.id, "bytes": transfer.bytes}
        log.log(level, "transfer %s", transfer.state, extra=fields)
