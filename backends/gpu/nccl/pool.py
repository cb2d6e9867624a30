"""The pool of one GPU's pairs.

A pair is set up when a run first needs it, and kept for later runs of any plan. Each communicator
costs memory, so idle pairs beyond a limit are closed. When a pair breaks, only the runs that use it
fail.
"""

import select
import time
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from threading import Event

from tensorway.backends.gpu.device.gpu import CudaDevice
from tensorway.backends.gpu.nccl.aborts import Aborter
from tensorway.backends.gpu.nccl.communicator import NCCL_LOCK, NcclError
from tensorway.backends.gpu.nccl.control import ControlMessage, GpuPair, MessageKind
from tensorway.backends.gpu.nccl.ordering import BatchOrder, ProtocolError
from tensorway.backends.gpu.nccl.settings import max_communicators
from tensorway.backends.gpu.nccl.setup import SET_UP_TIMEOUTS, PairConnector, SetUpResult
from tensorway.backends.gpu.nccl.steps import NcclReceive, NcclSend, NcclStep
from tensorway.backends.transport import DataTransport
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.errors import LinkError, TensorwayError

# Freeing communicators holds up all posting, so it waits until no run uses NCCL, or until more than
# this many are waiting to be freed.
_MOST_UNFREED = 4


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
        self._most, self._timeout = max_communicators(), timeout
        # The pair that new steps use, by peer and by whether this GPU sends.
        self._current: dict[tuple[DeviceId, bool], GpuPair] = {}
        self._connected: dict[int, GpuPair] = {}  # by descriptor; includes closing pairs
        self._connecting: set[GpuPair] = set()  # those that NCCL has yet to connect
        self._aborter = Aborter(gpu.bind)
        self.order = BatchOrder(gpu, device, self.break_pair)
        self._connector = PairConnector(gpu, device, transport, timeout, self._aborter)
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
                pair.dialling = self._connector.dial(
                    peer, endpoint, lambda done: self._call_soon(partial(on_set_up, done))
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
        # An outgoing set-up that has begun goes on, because the next run will probably need it.
        if not (pair.steps or pair.connection) and (not pair.dialling or pair.dialling.cancel()):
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
            if pair.outgoing and pair.steps and not pair.set_up:
                self.order.offer(pair)
            if pair.outbox:
                try:
                    pair.flush()
                except OSError as error:
                    self.break_pair(pair, error)
                is_blocked |= bool(pair.outbox)
        return is_blocked

    def post(self) -> None:
        """Posts the batches whose turn has come, or frees the communicators that were aborted."""
        for pair in [pair for pair in self._connecting if pair.set_up and pair.set_up.is_connected]:
            self._end_set_up(pair)
            for step in pair.steps.values():
                step.state.dirty = True
            self.evict_idle()
        if self._aborter.is_busy:
            return
        unfreed = self._aborter.unfreed
        if unfreed and self._should_free(unfreed):
            self._aborter.free()
        # The engine must never wait for NCCL. If another thread is calling it, try again later.
        elif self.order.pending and NCCL_LOCK.acquire(blocking=False):
            try:
                self.order.post(may_begin=unfreed <= _MOST_UNFREED)
            finally:
                NCCL_LOCK.release()

    @property
    def is_busy(self) -> bool:
        """Whether a set-up or an abort needs `post` and `check` to be called, even with no run."""
        aborter = self._aborter
        return bool(
            self._connector.is_busy or self._connecting or aborter.is_busy or aborter.unfreed
        )

    @property
    def in_the_way(self) -> set[GpuPair]:
        """The pairs whose work NCCL has been given and has not ended. Later kernels may wait."""
        posting = {batch.pair for batch in self.order.pending if batch.posting}
        return posting | {pair for pair in self._connected.values() if pair.is_in_flight}

    def check(self) -> None:
        """Looks for errors and missed deadlines. The engine calls it regularly.

        Raises NcclError if an abort has hung, because this process can then never use NCCL again.
        """
        if self._aborter.busy_seconds > (limit := self._timeout * SET_UP_TIMEOUTS):
            raise NcclError(f"NCCL did not abort a communicator in {limit:g} s")
        self._excuse_queued_pairs()
        for pair in list(self._connecting):
            self._check_connecting(pair)
        if self._connector.is_busy or self._connecting:
            self._count_set_up_as_progress()
        if NCCL_LOCK.acquire(blocking=False):
            try:
                self._check_communicators()
            finally:
                NCCL_LOCK.release()

    def evict_idle(self) -> None:
        """Closes the pairs that have been idle longest, until the pool is within its limit."""
        for pair in list(self._connected.values()):
            if pair.is_closing and not (pair.outgoing or pair.steps or pair.set_up):
                self._close(pair)
        kept = [e for e in self._connected.values() if not (e.is_closing or e.is_close_requested)]
        idle = [pair for pair in kept if not (pair.steps or pair.set_up)]
        idle.sort(key=attrgetter("used_at"))
        for pair in idle[: max(len(kept) - self._most, 0)]:
            if pair.outgoing:
                self._begin_close(pair)
            else:
                pair.is_close_requested = True
                pair.queue_message(MessageKind.REQUEST_CLOSE)

    def break_pair(self, pair: GpuPair, cause: Exception) -> None:
        """Aborts a pair's communicator, and fails the runs that still need it."""
        if pair.set_up:
            cause = pair.set_up.record_failure(cause)
        elif not isinstance(cause, LinkError):
            cause = LinkError(
                f"the NCCL communicator with {pair.peer} broke: {cause}", pair.peer.node
            )
        for step in pair.steps.values():
            if not step.is_over:
                step.state.fail(cause)
        launching = self.order.drop(pair)
        if abort := self._close(pair):
            for batch in launching:
                if batch.step:
                    batch.step.state.aborts.append(abort)

    def close(self) -> None:
        """Breaks every pair. Their communicators are gone once `is_busy` is False."""
        self._connector.is_closed = True
        for pair in {*self._connected.values(), *self._current.values()}:
            self.break_pair(pair, TensorwayError("the worker is stopping"))

    def _should_free(self, unfreed: int) -> bool:
        pairs = self._connected.values()
        if unfreed <= _MOST_UNFREED and any(pair.steps for pair in pairs):
            return False
        return not self.in_the_way

    def _check_communicators(self) -> None:
        """Asks NCCL for errors, which it reports only when asked."""
        for pair in list(self._connected.values()):
            if pair.communicator and pair.is_in_flight:
                try:
                    pair.communicator.is_idle()
                except NcclError as error:
                    self.break_pair(pair, error)

    def _excuse_queued_pairs(self) -> None:
        """Restarts the deadlines of the pairs that wait for another to connect, at both their ends.

        Each waits for one that is earlier in the order, so the earliest always has a deadline.
        """
        queued = {p: p.set_up for p in self._connecting if p.set_up and not p.set_up.has_begun}
        if len(queued) < len(self._connecting):
            for pair, set_up in queued.items():
                set_up.restart_deadline()
                pair.queue_message(MessageKind.QUEUED)

    def _check_connecting(self, pair: GpuPair) -> None:
        """Later batches wait while a pair connects, so a frozen peer must be noticed early."""
        assert pair.connection
        self.read(pair.connection.fileno())  # this thread may be the one that was held up
        if not pair.set_up:
            return
        pair.queue_message(MessageKind.PING)
        try:
            pair.set_up.check_deadline()
            if time.monotonic() - pair.heard_at > self._timeout:
                raise TimeoutError(f"it was silent for {self._timeout:g} s while NCCL connected")
        except TimeoutError as error:
            self.break_pair(pair, error)

    def _count_set_up_as_progress(self) -> None:
        """Otherwise the coordinator would take a set-up for a stall. It has its own deadline."""
        unready = (p for p in self._current.values() if p.set_up or (p.outgoing and not p.is_ready))
        waiting = [step for pair in unready for step in pair.steps.values()]
        if self._connecting:
            waiting += [batch.step for batch in self.order.pending if batch.step]
        for step in waiting:
            step.state.moved += 1

    def _handle(self, pair: GpuPair, message: ControlMessage) -> None:
        kind, key = message.kind, message.step_key
        step = pair.steps.get(key)
        if kind == MessageKind.OFFER and not pair.outgoing:
            self.order.on_offer(pair, message)
        elif kind == MessageKind.CONNECT and not pair.outgoing:
            self.order.on_connect(pair, message)
        elif kind == MessageKind.PING:
            pair.queue_message(MessageKind.ALIVE)
        elif kind == MessageKind.QUEUED:
            if pair.set_up:
                pair.set_up.restart_deadline()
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
            if not (pair.steps or pair.is_closing or pair.set_up):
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

    def _on_accepted(self, peer: DeviceId, result: SetUpResult) -> None:
        old = self._current.get((peer, False))
        if old and old.connection:
            self._replace(old)  # the old pair ends on CLOSING, or when its socket dies
        self._on_set_up(self._current.setdefault((peer, False), GpuPair(peer, False)), result)

    def _on_set_up(self, pair: GpuPair, result: SetUpResult) -> None:
        """Takes over a pair whose communicator is initialised, and has NCCL connect it."""
        if isinstance(result, TensorwayError):
            self.break_pair(pair, result)
            return
        pair.set_up, pair.heard_at = result, time.monotonic()
        pair.connection, pair.communicator = result.connection, result.communicator
        self._connected[pair.connection.fileno()] = pair
        self._connecting.add(pair)
        self._poller.register(pair.connection, select.EPOLLIN)
        if pair.is_closed or self._connector.is_closed:
            self._close(pair)
        elif pair.outgoing:
            self.order.offer_to_connect(pair)

    def _end_set_up(self, pair: GpuPair) -> None:
        if pair.set_up:
            pair.set_up.end(self._gpu)
            pair.set_up = None
            self._connecting.remove(pair)

    def _forget(self, pair: GpuPair) -> None:
        if self._current.get((pair.peer, pair.outgoing)) is pair:
            del self._current[pair.peer, pair.outgoing]

    def _close(self, pair: GpuPair) -> Event | None:
        self._forget(pair)
        self._end_set_up(pair)
        if pair.dialling:
            pair.dialling.cancel()
        pair.is_closed = True
        pair.outbox.clear()
        if not (pair.connection and pair.communicator):
            return None
        del self._connected[pair.connection.fileno()]
        self._poller.unregister(pair.connection)
        pair.connection.close()
        abort = self._aborter.abort(pair.communicator)
        pair.connection = pair.communicator = None
        return abort
