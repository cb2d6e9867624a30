"""A GPU's links: made when a run first needs them, kept for the next, and bounded in number."""

import os
import select
import time
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from threading import Thread

from tensorway.backends.gpu.device.gpu import Gpu
from tensorway.backends.gpu.nccl.communicator import NcclError
from tensorway.backends.gpu.nccl.ordering import ProtocolError, Turns
from tensorway.backends.gpu.nccl.pair import Kind, Link, Message
from tensorway.backends.gpu.nccl.setup import Joined, Joiner
from tensorway.backends.gpu.nccl.steps import NcclReceive, NcclSend, NcclStep
from tensorway.backends.tcp.transport import Transport
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.errors import InputError, LinkError, TensorwayError

MAX_COMMUNICATORS_VARIABLE = "TENSORWAY_MAX_COMMUNICATORS"
DEFAULT_MAX_COMMUNICATORS = 32
_PATIENCE = 0.2  # of the link's timeout


def max_communicators() -> int:
    text = os.environ.get(MAX_COMMUNICATORS_VARIABLE, "").strip() or str(DEFAULT_MAX_COMMUNICATORS)
    if not (text.isascii() and text.isdigit()):
        raise InputError(f"{MAX_COMMUNICATORS_VARIABLE} must be a whole number, not {text!r}")
    return int(text)


class Links:
    """Only the engine's thread touches it. Other threads reach it through `call_soon`."""

    def __init__(
        self,
        gpu: Gpu,
        device: DeviceId,
        transport: Transport,
        timeout: float,
        poller: select.epoll,
        call_soon: Callable[[Callable[[], None]], None],
    ) -> None:
        self._gpu, self._poller, self._call_soon = gpu, poller, call_soon
        self._most = max_communicators()
        self._current: dict[tuple[DeviceId, bool], Link] = {}
        self._connected: dict[int, Link] = {}  # by descriptor; with those that are leaving
        self._aborts: list[Thread] = []
        self.turns = Turns(device, timeout * _PATIENCE, self.break_link)
        self._joiner = Joiner(gpu, device, transport, timeout)
        self._joiner.serve(lambda peer, result: call_soon(partial(self._answered, peer, result)))

    def attach(self, step: NcclStep) -> None:
        assert step.channel
        peer, outgoing = step.channel.peer, step.channel.outgoing
        link = self._current.get((peer, outgoing))
        if outgoing:
            endpoint = step.state.run.endpoints[peer, step.channel.peer_network]
            if link and link.port != endpoint.port:
                self.break_link(link, ConnectionResetError("its worker was restarted"))
                link = None
            if not link:
                link = self._current[peer, True] = Link(peer, True, endpoint.port)
                joined = partial(self._joined, link)
                self._joiner.dial(
                    link, endpoint, lambda done: self._call_soon(partial(joined, done))
                )
        link = link or self._current.setdefault((peer, False), Link(peer, False))
        step.link, link.steps[step.key], link.is_crowded = link, step, False
        early = link.early_room.get(step.key[0], {})
        step.room = early.pop(step.key, step.start)

    def detach(self, step: NcclStep) -> None:
        link, attempt = step.link, step.key[0]
        step.end_wait()
        link.steps.pop(step.key, None)
        link.early_room.pop(attempt, None)
        link.served.pop(attempt, None)
        link.used_at = time.monotonic()
        if not (link.steps or link.connection or link.outgoing):
            self._forget(link)

    def read(self, descriptor: int) -> None:
        if link := self._connected.get(descriptor):
            try:
                for message in link.read():
                    self._handle(link, message)
            except (OSError, ProtocolError) as error:
                self.break_link(link, error)

    def write(self) -> bool:
        """Make offers and send what has been said. Whether some of it has to wait."""
        is_blocked = False
        for link in list(self._connected.values()):
            if link.outgoing and link.steps:
                self.turns.offer(link)
            if link.outbox:
                try:
                    link.flush()
                except OSError as error:
                    self.break_link(link, error)
                is_blocked |= bool(link.outbox)
        return is_blocked

    def check(self) -> None:
        """Now and then: ask NCCL for errors, which it does not announce."""
        for link in list(self._connected.values()):
            if link.communicator and any(step.flights for step in link.steps.values()):
                try:
                    link.communicator.is_idle()
                except NcclError as error:
                    self.break_link(link, error)
        for link in self._current.values():
            for step in link.steps.values() if link.is_joining else ():
                step.state.moved += 1  # set-up has a deadline of its own, and is not a stall

    def shed(self) -> None:
        """Let go of the links that have been idle longest, down to the bound."""
        for link in list(self._connected.values()):
            if link.is_leaving and not (link.outgoing or link.steps):
                self._close(link)
        staying = [e for e in self._connected.values() if not (e.is_leaving or e.is_crowded)]
        idle = sorted((link for link in staying if not link.steps), key=attrgetter("used_at"))
        for link in idle[: max(len(staying) - self._most, 0)]:
            if link.outgoing:
                self._leave(link)
            else:
                link.is_crowded = True
                link.tell(Kind.CROWDED)

    def break_link(self, link: Link, cause: Exception) -> None:
        """Fail the runs that still need it, and no others."""
        if not isinstance(cause, LinkError):
            cause = LinkError(f"the NCCL link with {link.peer} broke: {cause}", link.peer.node)
        for step in link.steps.values():
            if not step.is_over:
                step.state.fail(cause)
        launching = self.turns.drop(link)
        if abort := self._close(link):
            for turn in launching:
                turn.step.state.aborts.append(abort)

    def close(self) -> list[Thread]:
        """Returns the threads that are aborting communicators."""
        self._joiner.is_closed = True
        for link in {*self._connected.values(), *self._current.values()}:
            self.break_link(link, TensorwayError("the worker is stopping"))
        return self._aborts

    def _handle(self, link: Link, message: Message) -> None:
        kind, key = message.kind, message[1:4]
        step = link.steps.get(key)
        if kind == Kind.OFFER and not link.outgoing:
            self.turns.consider(link, message)
        elif kind in (Kind.ACCEPT, Kind.REFUSE):
            self.turns.conclude(link, message)
        elif kind == Kind.READY and isinstance(step, NcclSend):
            step.room = message.position
        elif kind == Kind.READY:
            link.early_room.setdefault(message.attempt, {})[key] = message.position
        elif kind == Kind.VOUCH:
            if isinstance(step, NcclReceive):
                step.is_vouched_for = step.state.is_stirred = True
        elif kind == Kind.CANCEL:
            self._cancelled(link, message.attempt)
        elif kind == Kind.CROWDED and link.outgoing:
            if not (link.steps or link.is_leaving):
                self._leave(link)
        elif kind == Kind.LEAVE and not link.outgoing:
            self._replace(link)
            link.is_leaving = True
            self._call_soon(self.shed)
        elif kind != Kind.ALIVE:
            raise ProtocolError(f"it sent a message of the unexpected kind {kind}")

    def _cancelled(self, link: Link, attempt: int) -> None:
        link.tell(Kind.ALIVE)
        link.early_room.pop(attempt, None)
        for key, step in link.steps.items():
            if key[0] == attempt and not step.is_over:
                step.state.fail(LinkError(f"{link.peer} gave the transfer up", link.peer.node))

    def _leave(self, link: Link) -> None:
        """The communicator stays until the receiver closes: its last bytes may be on their way."""
        link.is_leaving = True
        link.tell(Kind.LEAVE)
        self._forget(link)

    def _replace(self, link: Link) -> None:
        """Steps that have not begun on an incoming link wait for the peer's next one."""
        self._forget(link)
        for step in [step for step in link.steps.values() if step.promised == step.start]:
            del link.steps[step.key]
            self.attach(step)

    def _answered(self, peer: DeviceId, result: Joined | TensorwayError) -> None:
        old = self._current.get((peer, False))
        if old and old.connection:
            self._replace(old)  # it ends by itself, with LEAVE or a dead socket
        self._joined(self._current.setdefault((peer, False), Link(peer, False)), result)

    def _joined(self, link: Link, result: Joined | TensorwayError) -> None:
        link.is_joining = False
        if isinstance(result, TensorwayError):
            self.break_link(link, result)
            return
        link.connection, link.communicator = result
        self._connected[link.connection.fileno()] = link
        self._poller.register(link.connection, select.EPOLLIN)
        if link.is_closed or self._joiner.is_closed:
            self._close(link)
        for step in link.steps.values():
            step.state.is_stirred = True
        self.shed()

    def _forget(self, link: Link) -> None:
        if self._current.get((link.peer, link.outgoing)) is link:
            del self._current[link.peer, link.outgoing]

    def _close(self, link: Link) -> Thread | None:
        self._forget(link)
        link.is_closed = True
        link.outbox.clear()
        if not (link.connection and link.communicator):
            return None
        del self._connected[link.connection.fileno()]
        self._poller.unregister(link.connection)
        link.connection.close()
        abort = link.communicator.abort(self._gpu.bind)
        link.connection = link.communicator = None
        self._aborts = [*filter(Thread.is_alive, self._aborts), abort]
        return abort
