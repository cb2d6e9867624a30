"""What the two halves of a granted copy share: their runs, and how they agree on its end.

The source's agent has the `Sender` and the destination's the `Receiver`. Either may have the client
that asked. A copy succeeds by the receiver's word. Otherwise each half says `Stop` once its own run
has stopped, and ends when it has also heard the other's. If either of those says that it declines,
the copy has not failed, and the half that was asked hands it over to the coordinator.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from tensorway.core.errors import CancelledError, LinkError, TensorwayError
from tensorway.nodeagent.coordinator_link import CoordinatorLink
from tensorway.nodeagent.grants.held import GrantedPlan, HeldGrant
from tensorway.nodeagent.grants.inline import InlineCopier
from tensorway.nodeagent.grants.links import AgentLink
from tensorway.nodeagent.grants.requests import ClientRequest, Forwarder
from tensorway.nodeagent.grants.share import Borrowing, Share
from tensorway.nodeagent.grants.tags import KeptTags
from tensorway.nodeagent.runs.attempt import LocalAttempt
from tensorway.nodeagent.runs.commands import AttemptCommands
from tensorway.protos.convert.values import decode_error, encode_error
from tensorway.protos.coordinator_pb2 import Prepare
from tensorway.protos.grants_pb2 import PeerMessage
from tensorway.protos.requests_pb2 import Progress, Reply
from tensorway.protos.runs_pb2 import Finished
from tensorway.telemetry.metrics import observe_transfer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CopyContext:
    """What all of an agent's granted copies share."""

    coordinator: CoordinatorLink
    forwarder: Forwarder
    commands: AttemptCommands
    share: Share
    inline: InlineCopier
    tags: KeptTags
    on_over: Callable[["CopyHalf"], None]


class CopyHalf(ABC):
    def __init__(
        self,
        context: CopyContext,
        grant: HeldGrant,
        link: AgentLink,
        copy_id: int,
        opened: PeerMessage.Open,
        asked: ClientRequest | None,
    ) -> None:
        self.grant, self.link, self.id, self.asked = grant, link, copy_id, asked
        self.traffic: Counter[str] = Counter()  # by network
        self.error: TensorwayError | None = None
        self.written = 0
        self.is_done = self.is_declined = False
        self._context, self._opened = context, opened
        self._pages = [
            len(pages) // (8 * len(part.dims))
            for part, pages in zip(grant.parts, opened.source_pages, strict=True)
        ]
        self._total = sum(
            part.page_bytes * n for part, n in zip(grant.parts, self._pages, strict=True)
        )
        self._asked_at = time.monotonic()
        self._peer_knows = asked is None
        self._borrowing: Borrowing | None = None  # from asking for slots to the end of the run
        self._attempt: LocalAttempt | None = None
        self._has_started = self._was_ready = self._is_cancelled = False
        self._is_stopping = self._said_stop = self._heard_stop = self._is_over = False
        self._inspectors: list[Callable[[Progress], None]] = []

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def advance(self) -> None:
        """Starts whatever can start now. It declines if that is needed and the grant has ended."""

    @abstractmethod
    def _progress(self) -> Progress:
        """What this half knows."""

    @abstractmethod
    def _run_succeeded(self, plan: GrantedPlan, written: int) -> None: ...

    @abstractmethod
    def _release_tag(self) -> None:
        """Is called when this half has stopped, and again when the copy's end is known."""

    def receive(self, message: PeerMessage) -> None:
        match message.WhichOneof("kind"):
            case "stop":
                self._on_stop(message.stop)
            case "inspect":
                self._send(PeerMessage(progress=self._progress()))
            case "progress":
                self._answer_inspectors(message.progress)

    def inspect(self, reply: Callable[[Progress], None]) -> None:
        self._inspectors.append(reply)
        if len(self._inspectors) == 1:
            self._send(PeerMessage(inspect=True))

    def cancel(self) -> None:
        self._is_cancelled = True
        self.fail(CancelledError("it was cancelled"))

    def fail(self, error: TensorwayError) -> None:
        self._note(error)
        self._stop()

    def decline(self) -> None:
        if not self._is_stopping:
            self.is_declined = True
            self._stop()

    def lose_peer(self, error: TensorwayError) -> None:
        self._heard_stop = True
        self.fail(error)

    def _send(self, message: PeerMessage) -> None:
        message.copy = self.id
        if not self._peer_knows:
            self._peer_knows = True
            message.open.CopyFrom(self._opened)
        self.link.send(message)

    def _may_start(self) -> bool:
        """Stops the copy, and returns False, if the grant or the lease has ended."""
        if not self._context.coordinator.has_lease:
            self.fail(TensorwayError(self._context.coordinator.unreachable()))
        elif self.grant.has_ended:
            self.decline()
        return not self._is_stopping

    def _count_traffic(self, plan: GrantedPlan) -> None:
        for network, count in plan.traffic.items():
            self.traffic[network] += count * self._pages[plan.part]

    def _run(self, plan: GrantedPlan, attempt: int, on_start: Callable[[], None]) -> None:
        """Runs this node's part of a plan in its workers, once there are slots for it."""

        def start() -> None:
            prepare = self._prepare(plan, attempt, borrowing)
            self._attempt = commands.lock_granted(prepare, lambda end: self._finished(plan, end))
            if self._attempt is None:
                self.decline()
                return
            self._has_started = True
            on_start()
            commands.start_granted(self._attempt, plan.stored)

        commands = self._context.commands
        borrowing = self._borrowing = Borrowing(plan.slot_sizes, self.link.sends, start)
        self.grant.running += 1
        self._context.share.borrow(borrowing)

    def _prepare(self, plan: GrantedPlan, attempt: int, borrowing: Borrowing) -> Prepare:
        grant, opened = self.grant, self._opened
        prepare = Prepare(
            run=plan.run,
            brief=True,
            sources=[grant.sources[n].attachment for n in grant.read_ranks if grant.sources],
            destinations=[rank.attachment for rank in grant.destinations],
        )
        run = prepare.run
        run.attempt, run.transfer = attempt, f"{self.id >> 16:012x}"
        run.source.pages = opened.source_pages[plan.part]
        run.destination.pages = opened.destination_pages[plan.part]
        for device, slots in borrowing.slots.items():
            run.slots.add(device=device, slots=[number for slot in slots for number in slot])
        return prepare

    def _finished(self, plan: GrantedPlan, finished: Finished) -> None:
        self._attempt = None
        self._give_slots_back()
        if self._is_stopping and finished.error.kind == finished.error.CANCELLED:
            self._settle()
        elif finished.HasField("error"):
            self.fail(decode_error(finished.error))
        elif self._is_stopping:
            self._settle()
        else:
            self._run_succeeded(plan, finished.written)

    def _give_slots_back(self) -> None:
        borrowing, self._borrowing = self._borrowing, None
        if borrowing is not None:
            self._context.share.release(borrowing)
            self.grant.run_ended()

    def _note(self, error: TensorwayError) -> None:
        # A run that stops closes its connections, so a broken link is most likely only an effect.
        if self.error is None or (type(self.error) is LinkError and type(error) is not LinkError):
            self.error = error

    def _on_stop(self, stop: PeerMessage.Stop) -> None:
        self._heard_stop = True
        self._was_ready |= stop.was_ready
        self.is_declined |= stop.declined
        if stop.done:
            # A run that is still ending has sent all its bytes, so it needs no abort.
            self.is_done = self._is_stopping = self._said_stop = True
            self._settle()
            return
        if stop.HasField("error"):
            self._note(decode_error(stop.error))
        self._stop()

    def _stop(self) -> None:
        self._is_stopping = True
        if self._attempt is not None:
            self._attempt.abort(CancelledError("the copy has been stopped"))
        self._settle()

    def _settle(self) -> None:
        if self._attempt is not None or self._is_over:
            return
        self._give_slots_back()
        if not self._said_stop:
            self._said_stop = True
            self._release_tag()
            stop = PeerMessage.Stop(
                error=encode_error(self.error) if self.error else None,
                declined=self.is_declined,
                was_ready=self._was_ready,
                is_answer=self._heard_stop,
            )
            self._send(PeerMessage(stop=stop))
        if self._heard_stop:
            self._end()

    def _end(self) -> None:
        if self._is_over:
            return
        self._is_over = self._is_stopping = True
        if self.is_done:
            self.error, self.is_declined = None, False
        elif not self.is_declined:
            self.error = self.error or TensorwayError(f"node {self.link.peer} has ended the copy")
        self._release_tag()
        self._context.on_over(self)
        if self.asked is not None:
            (self._hand_over if self.is_declined else self._reply)(self.asked)
        self._answer_inspectors(Progress())

    def _hand_over(self, asked: ClientRequest) -> None:
        copy = asked.request.copy
        copy.age = time.monotonic() - self._asked_at
        copy.when_ready &= not self._was_ready
        self._context.forwarder.hand_over(asked)
        if self._is_cancelled:
            self._context.forwarder.cancel(asked.key)

    def _reply(self, asked: ClientRequest) -> None:
        grant, reply, state = self.grant, Reply(), "done"
        result = reply.result
        destination = result.destinations.add(name=grant.destination)
        if self.error is None:
            result.bytes = self._total
            destination.warnings.extend(grant.warnings)
            for network, count in sorted(self.traffic.items()):
                hop = result.traffic.add(network=network, bytes=count)
                hop.sender, hop.receiver = grant.source_node, grant.destination_node
        else:
            destination.error.CopyFrom(encode_error(self.error))
            state = "cancelled" if isinstance(self.error, CancelledError) else "failed"
        asked.answer(reply)
        observe_transfer(time.monotonic() - self._asked_at, state)
        if state == "failed":
            fields = {"transfer": f"{self.id >> 16:012x}", "destination": grant.destination}
            log.warning("transfer failed: %s", self.error, extra=fields)

    def _answer_inspectors(self, theirs: Progress) -> None:
        while self._inspectors:
            own = self._progress()
            self._inspectors.pop()(
                Progress(
                    written=max(own.written, theirs.written),
                    total=max(own.total, theirs.total),
                    waiting_for="; ".join(filter(None, (own.waiting_for, theirs.waiting_for))),
                )
            )

    def _slot_wait(self) -> str:
        if self._borrowing is None or self._attempt is not None:
            return ""
        node = self.grant.source_node if self.link.sends else self.grant.destination_node
        return f"the registers of {node} are in use by other page copies"
