"""The pool of one GPU's pairs.

A pair is set up when a run first needs it, and kept for later runs. Each communicator costs memory,
so idle pairs beyond a limit are closed. When a pair breaks, only the runs that use it fail.
"""

import os
import select
import time
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from threading import Thread

from tensorway.backends.gpu.device.gpu import CudaDevice
from tensorway.backends.gpu.nccl.communicator import NcclError
from tensorway.backends.gpu.nccl.control import ControlMessage, GpuPair, MessageKind
from tensorway.backends.gpu.nccl.ordering import BatchOrder, ProtocolError
from tensorway.backends.gpu.nccl.setup import PairConnector, PairHandles
from tensorway.backends.gpu.nccl.steps import NcclReceive, NcclSend, NcclStep
from tensorway.backends.transport import DataTransport
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.errors import InputError, LinkError, TensorwayError

MAX_COMMUNICATORS_VARIABLE = "TENSORWAY_MAX_COMMUNICATORS"
DEFAULT_MAX_COMMUNICATORS = 32
_BLOCKING_SHARE = 0.2  # The share of the link timeout for which a stuck batch may delay other runs.


def max_communicators() -> int:
    text = os.environ.get(MAX_COMMUNICATORS_VARIABLE, "").strip() or str(DEFAULT_MAX_COMMUNICATORS)
    if not (text.isascii() and text.isdigit()):
        raise InputError(f"{MAX_COMMUNICATORS_VARIABLE} must be a whole number, not {text!r}")
    return int(text)


class PairPool:
    """Only the engine's thread touches it. Other threads reach it through `call_soon`."""

    def __init__(
        self,
        gpu: CudaDevice,
        device: DeviceId,
        transport: DataTransport,
        timeout: float,
        poller: select.epoll,
        call_soon: Callable[[Callable[[], None]], None],
    ) -> None:
        self._gpu, self._poller, self._call_soon = gpu, poller, call_soon
        self._most = max_communicators()
        # The pair that new steps use, by peer and by whether this GPU sends.
        self._current: dict[tuple[DeviceId, bool], GpuPair] = {}
        self._connected: dict[int, GpuPair] = {}  # by descriptor; includes closing pairs
        self._aborts: list[Thread] = []
        self.order = BatchOrder(device, timeout * _BLOCKING_SHARE, self.break_pair)
        self._connector = PairConnector(gpu, device, transport, timeout)
        self._connector.serve(
            lambda peer, result: call_soon(partial(self._on_accepted, peer, result))
        )

    def attach(self, step: NcclStep) -> None:
        """Gives a step its pair. If there is none, the sending end begins to set one up."""
        assert step.channel
        peer, outgoing = step.channel.peer, step.channel.outgoing
        pair = self._current.get((peer, outgoing))
        if outgoing:
            endpoint = step.state.run.endpoints[peer, step.channel.peer_network]
            if pair and pair.port != endpoint.port:
                self.break_pair(pair, ConnectionResetError("its worker was restarted"))
                pair = None
            if not pair:
                pair = self._current[peer, True] = GpuPair(peer, True, endpoint.port)
                on_set_up = partial(self._on_set_up, pair)
                self._connector.dial(
                    pair, endpoint, lambda done: self._call_soon(partial(on_set_up, done))
                )
        pair = pair or self._current.setdefault((peer, False), GpuPair(peer, False))
        step.pair, pair.steps[step.key], pair.is_close_requested = pair, step, False
        early = pair.early_ready.get(step.key[0], {})
        step.ready_until = early.pop(step.key, step.start)

    def detach(self, step: NcclStep) -> None:
        pair, attempt = step.pair, step.key[0]
        step.end_wait()
        pair.steps.pop(step.key, None)
        pair.early_ready.pop(attempt, None)
        pair.last_served.pop(attempt, None)
        pair.used_at = time.monotonic()
        if not (pair.steps or pair.connection or pair.outgoing):
            self._forget(pair)

    def read(self, descriptor: int) -> None:
        if pair := self._connected.get(descriptor):
            try:
                for message in pair.read():
                    self._handle(pair, message)
            except (OSError, ProtocolError) as error:
                self.break_pair(pair, error)

    def write(self) -> bool:
        """Makes offers and sends the queued messages.

        Returns whether some could not yet be sent.
        """
        is_blocked = False
        for pair in list(self._connected.values()):
            if pair.outgoing and pair.steps:
                self.order.offer(pair)
            if pair.outbox:
                try:
                    pair.flush()
                except OSError as error:
                    self.break_pair(pair, error)
                is_blocked |= bool(pair.outbox)
        return is_blocked

    def check(self) -> None:
        """Asks NCCL for errors, which it reports only when asked. The engine calls it regularly."""
        for pair in list(self._connected.values()):
            if pair.communicator and any(step.in_flight for step in pair.steps.values()):
                try:
                    pair.communicator.is_idle()
                except NcclError as error:
                    self.break_pair(pair, error)
        for pair in self._current.values():
            for step in pair.steps.values() if pair.is_setting_up else ():
                # Count set-up as progress, or the coordinator would take it for a stall. It has its
                # own deadline.
                step.state.moved += 1

    def evict_idle(self) -> None:
        """Closes the pairs that have been idle longest, until the pool is within its limit."""
        for pair in list(self._connected.values()):
            if pair.is_closing and not (pair.outgoing or pair.steps):
                self._close(pair)
        kept = [e for e in self._connected.values() if not (e.is_closing or e.is_close_requested)]
        idle = sorted((pair for pair in kept if not pair.steps), key=attrgetter("used_at"))
        for pair in idle[: max(len(kept) - self._most, 0)]:
            if pair.outgoing:
                self._begin_close(pair)
            else:
                pair.is_close_requested = True
                pair.queue_message(MessageKind.REQUEST_CLOSE)

    def break_pair(self, pair: GpuPair, cause: Exception) -> None:
        """Aborts a pair's communicator, and fails the runs that still need it."""
        if not isinstance(cause, LinkError):
            cause = LinkError(
                f"the NCCL communicator with {pair.peer} broke: {cause}", pair.peer.node
            )
        for step in pair.steps.values():
            if not step.is_over:
                step.state.fail(cause)
        launching = self.order.drop(pair)
        if abort := self._close(pair):
            for batch in launching:
                batch.step.state.aborts.append(abort)

    def close(self) -> list[Thread]:
        """Breaks every pair, and returns the threads that are aborting communicators."""
        self._connector.is_closed = True
        for pair in {*self._connected.values(), *self._current.values()}:
            self.break_pair(pair, TensorwayError("the worker is stopping"))
        return self._aborts

    def _handle(self, pair: GpuPair, message: ControlMessage) -> None:
        kind, key = message.kind, message.step_key
        step = pair.steps.get(key)
        if kind == MessageKind.OFFER and not pair.outgoing:
            self.order.on_offer(pair, message)
        elif kind in (MessageKind.ACCEPT, MessageKind.REFUSE):
            self.order.on_answer(pair, message)
        elif kind == MessageKind.READY and isinstance(step, NcclSend):
            step.ready_until = message.position
        elif kind == MessageKind.READY:
            pair.early_ready.setdefault(message.attempt, {})[key] = message.position
        elif kind == MessageKind.CONFIRM:
            if isinstance(step, NcclReceive):
                step.is_confirmed = step.state.dirty = True
        elif kind == MessageKind.CANCEL:
            self._cancelled(pair, message.attempt)
        elif kind == MessageKind.REQUEST_CLOSE and pair.outgoing:
            if not (pair.steps or pair.is_closing):
                self._begin_close(pair)
        elif kind == MessageKind.CLOSING and not pair.outgoing:
            self._replace(pair)
            pair.is_closing = True
            self._call_soon(self.evict_idle)
        elif kind != MessageKind.ALIVE:
            raise ProtocolError(f"it sent a message of the unexpected kind {kind}")

    def _cancelled(self, pair: GpuPair, attempt: int) -> None:
        pair.queue_message(MessageKind.ALIVE)
        pair.early_ready.pop(attempt, None)
        for key, step in pair.steps.items():
            if key[0] == attempt and not step.is_over:
                step.state.fail(LinkError(f"{pair.peer} abandoned the transfer", pair.peer.node))

    def _begin_close(self, pair: GpuPair) -> None:
        """Tells the receiver to close an outgoing pair.

        This end keeps its communicator until then, because the last bytes may still be on their
        way.
        """
        pair.is_closing = True
        pair.queue_message(MessageKind.CLOSING)
        self._forget(pair)

    def _replace(self, pair: GpuPair) -> None:
        """Retires an incoming pair. Its steps that have not begun wait for the peer's next one."""
        self._forget(pair)
        for step in [step for step in pair.steps.values() if step.reserved == step.start]:
            del pair.steps[step.key]
            self.attach(step)

    def _on_accepted(self, peer: DeviceId, result: PairHandles | TensorwayError) -> None:
        old = self._current.get((peer, False))
        if old and old.connection:
            self._replace(old)  # the old pair ends on CLOSING, or when its socket dies
        self._on_set_up(self._current.setdefault((peer, False), GpuPair(peer, False)), result)

    def _on_set_up(self, pair: GpuPair, result: PairHandles | TensorwayError) -> None:
        pair.is_setting_up = False
        if isinstance(result, TensorwayError):
            self.break_pair(pair, result)
            return
        pair.connection, pair.communicator = result
        self._connected[pair.connection.fileno()] = pair
        self._poller.register(pair.connection, select.EPOLLIN)
        if pair.is_closed or self._connector.is_closed:
            self._close(pair)
        for step in pair.steps.values():
            step.state.dirty = True
        self.evict_idle()

    def _forget(self, pair: GpuPair) -> None:
        if self._current.get((pair.peer, pair.outgoing)) is pair:
            del self._current[pair.peer, pair.outgoing]

    def _close(self, pair: GpuPair) -> Thread | None:
        self._forget(pair)
        pair.is_closed = True
        pair.outbox.clear()
        if not (pair.connection and pair.communicator):
            return None
        del self._connected[pair.connection.fileno()]
        self._poller.unregister(pair.connection)
        pair.connection.close()
        abort = pair.communicator.abort(self._gpu.bind)
        pair.connection = pair.communicator = None
        self._aborts = [*filter(Thread.is_alive, self._aborts), abort]
        return abort
