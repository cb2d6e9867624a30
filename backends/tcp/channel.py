"""One end of one channel over TCP, for the length of one run.

`TcpRunChannels` makes the ends, and the backends call them as `transport.ChannelEnd`. This module
looks after the connection, progress, tracing and errors. `lane` drives several ends at once.
"""

import contextlib
import math
import select
import socket
import time
from queue import Empty
from typing import Any, NamedTuple, NoReturn

from tensorway.backends.interface import BackendConfig
from tensorway.backends.kernel import _native
from tensorway.backends.tcp import sockets, wire
from tensorway.backends.tcp.dialer import Dialer, Way
from tensorway.backends.tcp.incoming import IncomingConnections
from tensorway.backends.tcp.listener import DataListener
from tensorway.backends.tcp.meter import SendMeter
from tensorway.backends.tcp.tls import TlsSocket
from tensorway.core.cluster.topology import DeviceId, HopOptions
from tensorway.core.errors import CancelledError, LinkError
from tensorway.core.plans.program import Channel, Chunk
from tensorway.core.plans.run import Run
from tensorway.telemetry import tracing
from tensorway.telemetry.counters import wait_counter

TICK_SECONDS = 0.2  # how often a call in progress reports its bytes and checks for an abort
SENDING = wait_counter("link.send")
RECEIVING = wait_counter("link.receive")


class TransportContext(NamedTuple):
    """What all the channel ends of a worker share."""

    config: BackendConfig
    dialer: Dialer
    listener: DataListener
    incoming: IncomingConnections


class TcpChannelEnd:
    """One thread sends or receives, and connects at the first chunk. Any thread may abort."""

    def __init__(
        self, context: TransportContext, run: Run, device: DeviceId, channel: Channel
    ) -> None:
        self._context, self._run, self._device = context, run, device
        self.channel = channel
        ends = (device, channel.peer) if channel.outgoing else (channel.peer, device)
        self._encrypts = HopOptions.ENCRYPT in channel.options
        self.dials = channel.outgoing != (HopOptions.RECEIVER_DIALS in channel.options)
        self._key = wire.channel_key(run.attempt, *ends, channel.stripe)
        self.inbox_key = wire.inbox_key(self._key, self._encrypts)
        self._inbox = None if self.dials else context.incoming.expect(self.inbox_key)
        self.connection: socket.socket | None = None
        self.unconfirmed_since: float | None = None  # when its unanswered open request was sent
        self._aborted = False
        self._meter: SendMeter | None = None
        self.speed: float | None = None  # how fast the network took its bytes, once it is closed
        self.is_busy = False
        self.completed = 0  # the payload bytes of the calls that have returned
        self.moved = 0  # the same, plus what the call in progress has moved

    def send(self, chunk: Chunk, address: int, size: int) -> None:
        """Sends a chunk from the buffer at `address`."""
        self._transfer(chunk, address, size)

    def receive(self, chunk: Chunk, address: int, size: int) -> None:
        self._transfer(chunk, address, size)

    def abort(self) -> None:
        self._aborted = True
        if self._inbox is not None:
            self._inbox.put(None)
        if (connection := self.connection) is not None:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self, reusable: bool) -> None:
        """Keeps the connection for a later run if it is reusable, and otherwise resets it."""
        connection, self.connection = self.connection, None
        self.unconfirmed_since = None
        if connection is None:
            return
        self.speed = self._meter.speed() if self._meter else None
        if self._aborted or not reusable:
            sockets.reset(connection)
        elif self.dials:
            self._context.dialer.keep(self._way(), connection)
        else:
            try:
                connection.send(wire.FINISHED)
            except OSError:  # The last chunks may have filled its buffer. They are still sent.
                connection.close()
            else:
                self._context.listener.keep(connection)

    def connect(self, at_once: bool = False) -> socket.socket:
        """With `at_once`, a sender may get a connection that the peer has yet to `confirm`."""
        self._check()
        if self.connection is None:
            self.connection = self._dial(at_once) if self.dials else self._accept()
            if self.channel.outgoing:
                sockets.tune_sender(self.connection)
                self._meter = SendMeter(self.connection)
        return self.connection

    def confirm(self, wait: bool) -> None:
        """Reads the peer's reply to the open request, if it is still due.

        Raises OSError if the pooled connection turns out to be dead.
        """
        connection, timeout = self.connection, self._context.config.link_timeout
        stale = self._context.dialer.pooled_timeout
        while connection and self.unconfirmed_since is not None:
            try:
                reply = sockets.read_exactly(
                    connection, 1, time.monotonic() + wait * TICK_SECONDS, self._check
                )
            except TimeoutError:
                # A peer whose machine acknowledges is only slow, and may already have some chunks.
                waited = time.monotonic() - self.unconfirmed_since
                if waited > timeout or (
                    waited > stale and sockets.is_unanswered(connection, stale)
                ):
                    raise
                if not wait:
                    return
            else:
                if reply != wire.OPENED:
                    raise ConnectionError("it did not accept the connection")
                self.unconfirmed_since = None

    def check_peer(self) -> None:
        """Raises if the run was aborted, or if the machine that this end sends to is silent."""
        self._check()
        connection, timeout = self.connection, self._context.config.link_timeout
        if self.channel.outgoing and connection and sockets.is_unanswered(connection, timeout):
            raise TimeoutError(f"nothing was acknowledged for {timeout:g} s")

    def fail(self, error: OSError) -> NoReturn:
        self._check()
        peer, way = self.channel.peer, "to" if self.channel.outgoing else "from"
        message = f"{self._device} lost its connection {way} {peer}: {error.strerror or error}"
        raise LinkError(message, peer.node) from None

    def describe(self, flow: int, edge: int, number: int, size: int) -> tuple[str, dict[str, Any]]:
        """Gives the name and keywords of a chunk's span, with which the two ends' spans pair up."""
        name, end = ("send", "hop_out") if self.channel.outgoing else ("receive", "hop_in")
        args = {"transfer": self._run.transfer, "peer": self.channel.peer, "bytes": size}
        return name, args | {end: (self._run.attempt, flow, edge, number)}

    def _transfer(self, chunk: Chunk, address: int, size: int) -> None:
        counter = SENDING if self.channel.outgoing else RECEIVING
        self.is_busy, began = True, counter.begin()
        try:
            connection = self.connect()
            name, args = self.describe(
                chunk.flow, chunk.edge, chunk.number, chunk.stop - chunk.start
            )
            with tracing.span(name, self._device.name, **args):
                _native.transfer(
                    connection if isinstance(connection, TlsSocket) else connection.fileno(),
                    self.channel.outgoing,
                    wire.frame_header(self._run.attempt, chunk),
                    address,
                    size,
                    chunk.stop - chunk.start,
                    self._next_tick(),
                    self._tick,
                )
        except OSError as error:
            self.fail(error)
        finally:
            self.is_busy = False
            counter.end(began)
        self.moved = self.completed = self.completed + chunk.stop - chunk.start

    def _check(self) -> None:
        if self._aborted:
            raise CancelledError("the run was aborted")

    def _next_tick(self) -> float:
        soon = time.monotonic() + TICK_SECONDS
        return soon if self.channel.outgoing else min(soon, self._context.config.lease.until)

    def _tick(self, moved: int) -> float:
        """The copy kernel calls this while it works. It raises, or says when to call it next."""
        self.moved = self.completed + max(moved, 0)
        self.check_peer()
        if not self.channel.outgoing:
            self._context.config.lease.check()
        return self._next_tick()

    def _way(self) -> Way:
        channel = self.channel
        own, far = channel.network, channel.peer_network
        if not channel.outgoing:
            own, far = far, own
        endpoint = self._run.endpoints[channel.peer, far]
        return Way(endpoint, channel.peer.node, own, self._encrypts, not channel.outgoing)

    def _dial(self, at_once: bool) -> socket.socket:
        dialer, way = self._context.dialer, self._way()
        if at_once and (connection := dialer.open_at_once(way, self._key)):
            self.unconfirmed_since = time.monotonic()
            return connection
        return dialer.open(way, self.channel.peer, wire.CHANNEL, self._key, self._check)

    def _accept(self) -> socket.socket:
        """Waits for the connection that the peer will use.

        Several may be opened for one channel: when a pooled connection answers too slowly, the
        caller closes it unused and makes another.
        """
        assert self._inbox is not None
        timeout = None  # until the peer has connected once, only an abort ends the wait
        while True:
            try:
                connection = self._inbox.get(timeout=timeout)
            except Empty:
                raise ConnectionError("the peer closed it") from None
            if connection is not None and self._is_in_use(connection):
                return connection
            self._check()
            timeout = self._context.config.link_timeout

    def _is_in_use(self, connection: socket.socket) -> bool:
        """Returns False if the caller has given the connection up. A receiver waits for a byte."""
        found = False
        try:
            if self.channel.outgoing:
                found = not sockets.has_ended(connection)
            else:
                sockets.wait_for(connection, select.POLLIN, math.inf, self._check)
                with contextlib.suppress(ConnectionResetError):
                    # This looks beneath TLS, which cannot peek.
                    found = bool(socket.socket.recv(connection, 1, socket.MSG_PEEK))
        finally:
            if not found:
                sockets.reset(connection)
        return found
