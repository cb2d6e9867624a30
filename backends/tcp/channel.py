"""One end of one channel over TCP, for the length of one run.

`TcpRunChannels` makes the ends, and the backends call them as `transport.ChannelEnd`. This module
looks after the connection, progress, tracing and errors. `frames` decides what the bytes look like.
"""

import array
import contextlib
import math
import select
import socket
import time
from collections.abc import Iterator
from queue import Empty
from typing import Any, NamedTuple

from tensorway.backends.interface import BackendConfig
from tensorway.backends.kernel.stream import HostStream
from tensorway.backends.tcp import sockets, wire
from tensorway.backends.tcp.dialer import Dialer
from tensorway.backends.tcp.frames import PlainFrames
from tensorway.backends.tcp.incoming import IncomingConnections
from tensorway.backends.tcp.listener import DataListener
from tensorway.backends.tcp.meter import SendMeter
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.errors import CancelledError, LinkError
from tensorway.core.plans.program import Channel, Chunk
from tensorway.core.plans.run import Run
from tensorway.telemetry import tracing
from tensorway.telemetry.counters import wait_counter

_TICK_SECONDS = 0.2  # how often a call in progress reports its bytes and checks for an abort
_UNTRACED = contextlib.nullcontext(0)
_SENDING = wait_counter("link.send")
_RECEIVING = wait_counter("link.receive")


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
        self.key = wire.channel_key(run.attempt, *ends, channel.stripe)
        self._inbox = None if channel.outgoing else context.incoming.expect(self.key)
        self._connection: socket.socket | None = None
        self._frames = PlainFrames(run.attempt, channel.outgoing)
        self._aborted = False
        self._meter: SendMeter | None = None
        self.speed: float | None = None  # how fast the network took its bytes, once it is closed
        self.is_busy = False
        self.completed = 0  # the payload bytes of the calls that have returned
        self.moved = 0  # the same, plus what the call in progress has moved

    def send(self, chunk: Chunk, address: int, size: int) -> None:
        """Sends a chunk from the buffer at `address`."""
        self._transfer(chunk, chunk.stop, (address, size), b"", False)

    def receive(self, chunk: Chunk, address: int, size: int) -> None:
        self._transfer(chunk, chunk.stop, (address, size), b"", False)

    def move(
        self, first: Chunk, stop: int, slot: tuple[int, int], stream: HostStream, bypass_cache: bool
    ) -> int:
        """Sends or receives a range of a rank's stream, and returns the bytes written to it."""
        return self._transfer(first, stop, slot, stream.descriptor, bypass_cache)

    def abort(self) -> None:
        self._aborted = True
        if self._inbox is not None:
            self._inbox.put(None)
        if self._connection is not None:
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)

    def close(self, reusable: bool) -> None:
        """Keeps the connection for a later run if it is reusable, and otherwise resets it."""
        connection, self._connection = self._connection, None
        if connection is None:
            return
        self.speed = self._meter.speed() if self._meter else None
        if self._aborted or not reusable:
            sockets.reset(connection)
        elif self.channel.outgoing:
            endpoint = self._run.endpoints[self.channel.peer, self.channel.peer_network]
            self._context.dialer.keep(endpoint, connection)
        else:
            with contextlib.suppress(OSError):
                connection.send(wire.FINISHED)
            self._context.listener.keep(connection)

    def _transfer(
        self, chunk: Chunk, stop: int, slot: tuple[int, int], stream: bytes, bypass_cache: bool
    ) -> int:
        outgoing = self.channel.outgoing
        counter = _SENDING if outgoing else _RECEIVING
        self.is_busy, began = True, counter.begin()
        try:
            self._check()
            if self._connection is None:
                self._connection = self._dial() if outgoing else self._accept()
            with self._spans(chunk, stop) as frame_ends:
                written = self._frames.transfer(
                    self._connection.fileno(),
                    chunk,
                    stop,
                    slot,
                    stream,
                    bypass_cache,
                    self._next_tick(),
                    self._tick,
                    frame_ends,
                )
        except OSError as error:
            self._check()
            peer, way = self.channel.peer, "to" if outgoing else "from"
            message = f"{self._device} lost its connection {way} {peer}: {error.strerror or error}"
            raise LinkError(message, peer.node) from None
        finally:
            self.is_busy = False
            counter.end(began)
        self.moved = self.completed = self.completed + stop - chunk.start
        return written

    def _spans(self, first: Chunk, stop: int) -> contextlib.AbstractContextManager[int]:
        """Traces each chunk as a span of its own, so that the spans of the two ends pair up.

        One call may move many chunks. The context's value is then the address at which the copy
        kernel records when each one ended, and otherwise 0.
        """
        return self._traced(first, stop) if tracing.is_tracing() else _UNTRACED

    @contextlib.contextmanager
    def _traced(self, first: Chunk, stop: int) -> Iterator[int]:
        name, end = ("send", "hop_out") if self.channel.outgoing else ("receive", "hop_in")
        track, size = self._device.name, first.stop - first.start
        flow = self._run.attempt, first.flow, first.edge
        args: dict[str, Any] = {"transfer": self._run.transfer, "peer": self.channel.peer}
        if stop == first.stop:
            args[end] = (*flow, first.number)
            with tracing.span(name, track, bytes=size, **args):
                yield 0
            return
        starts, began = range(first.start, stop, size), time.monotonic_ns()
        ends = array.array("d", bytes(8 * len(starts)))
        yield ends.buffer_info()[0]
        for number, (start, seconds) in enumerate(zip(starts, ends, strict=True), first.number):
            args[end], ended = (*flow, number), int(seconds * 1e9)
            tracing.add_span(name, track, began, ended, bytes=min(size, stop - start), **args)
            began = ended

    def _check(self) -> None:
        if self._aborted:
            raise CancelledError("the run was aborted")

    def _next_tick(self) -> float:
        soon = time.monotonic() + _TICK_SECONDS
        return soon if self.channel.outgoing else min(soon, self._context.config.lease.until)

    def _tick(self, moved: int) -> float:
        """The copy kernel calls this while it works. It raises, or says when to call it next."""
        self.moved = self.completed + max(moved, 0)
        self._check()
        config, connection = self._context.config, self._connection
        if not self.channel.outgoing:
            config.lease.check()
        elif connection and sockets.is_unanswered(connection, config.link_timeout):
            raise TimeoutError(f"nothing was acknowledged for {config.link_timeout:g} s")
        return self._next_tick()

    def _dial(self) -> socket.socket:
        peer = self.channel.peer
        endpoint = self._run.endpoints[peer, self.channel.peer_network]
        connection = self._context.dialer.open(endpoint, peer, wire.CHANNEL, self.key, self._check)
        sockets.tune_sender(connection)
        self._meter = SendMeter(connection)
        return connection

    def _accept(self) -> socket.socket:
        """Waits for the connection on which the first chunk arrives.

        Several may be opened for one channel: when a pooled connection answers too slowly, the
        sender closes it unused and makes another.
        """
        assert self._inbox is not None
        timeout = None  # until the sender has connected once, only an abort ends the wait
        while True:
            try:
                connection = self._inbox.get(timeout=timeout)
            except Empty:
                raise ConnectionError("the peer closed it") from None
            if connection is not None and self._has_data(connection):
                return connection
            self._check()
            timeout = self._context.config.link_timeout

    def _has_data(self, connection: socket.socket) -> bool:
        """Waits for the connection's first byte. If it closes instead, returns False."""
        found = False
        try:
            sockets.wait_for(connection, select.POLLIN, math.inf, self._check)
            with contextlib.suppress(ConnectionResetError):
                found = bool(connection.recv(1, socket.MSG_PEEK))
        finally:
            if not found:
                sockets.reset(connection)
        return found
