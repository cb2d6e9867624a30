"""One end of one channel, for the length of one run."""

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
from tensorway.backends.kernel import _native
from tensorway.backends.kernel.stream import Stream
from tensorway.backends.tcp import sockets, wire
from tensorway.backends.tcp.arrivals import Arrivals
from tensorway.backends.tcp.dialer import Dialer
from tensorway.backends.tcp.listener import Listener
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.errors import CancelledError, LinkError
from tensorway.core.plans.program import Channel, Chunk
from tensorway.core.plans.run import Run
from tensorway.telemetry import tracing
from tensorway.telemetry.counters import wait_counter

_TICK_SECONDS = 0.2  # how often a chunk under way reports its progress
_UNTRACED = contextlib.nullcontext(0)
_SENDING = wait_counter("link.send")
_RECEIVING = wait_counter("link.receive")


class Station(NamedTuple):
    """What all the links of a worker share."""

    config: BackendConfig
    dialer: Dialer
    listener: Listener
    arrivals: Arrivals


class Link:
    """One thread sends or receives; it connects at the first chunk. Any thread may abort."""

    def __init__(self, station: Station, run: Run, device: DeviceId, channel: Channel) -> None:
        self._station, self._run, self._device = station, run, device
        self.channel = channel
        ends = (device, channel.peer) if channel.outgoing else (channel.peer, device)
        self.key = wire.channel_key(run.attempt, *ends, channel.stripe)
        self._inbox = None if channel.outgoing else station.arrivals.expect(self.key)
        self._connection: socket.socket | None = None
        self._aborted = False
        self.is_busy = False
        self.completed = 0  # payload bytes of whole chunks
        self.moved = 0  # and of the one under way

    def send(self, chunk: Chunk, address: int, size: int) -> None:
        """From the slot at `address`."""
        self._transfer(chunk, chunk.stop, (address, size), b"", False)

    def receive(self, chunk: Chunk, address: int, size: int) -> None:
        self._transfer(chunk, chunk.stop, (address, size), b"", False)

    def move(
        self, first: Chunk, stop: int, slot: tuple[int, int], stream: Stream, bypass_cache: bool
    ) -> int:
        """Send or receive a step's chunks from `first` up to byte `stop`, packing in the slot.

        Returns the bytes written to the stream's memory.
        """
        return self._transfer(first, stop, slot, stream.descriptor, bypass_cache)

    def abort(self) -> None:
        self._aborted = True
        if self._inbox is not None:
            self._inbox.put(None)
        if self._connection is not None:
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)

    def close(self, reusable: bool) -> None:
        connection, self._connection = self._connection, None
        if connection is None:
            return
        if self._aborted or not reusable:
            sockets.reset(connection)
        elif self.channel.outgoing:
            endpoint = self._run.endpoints[self.channel.peer, self.channel.peer_network]
            self._station.dialer.keep(endpoint, connection)
        else:
            with contextlib.suppress(OSError):
                connection.send(wire.FINISHED)
            self._station.listener.keep(connection)

    def _transfer(
        self, chunk: Chunk, stop: int, slot: tuple[int, int], stream: bytes, bypass_cache: bool
    ) -> int:
        outgoing = self.channel.outgoing
        counter = _SENDING if outgoing else _RECEIVING
        self.is_busy, began = True, counter.begin()
        try:
            self._check()
            if self._connection is None:
                self._connection = self._dial() if outgoing else self._claim()
            with self._spans(chunk, stop) as frame_ends:
                written = _native.transfer(
                    self._connection.fileno(),
                    outgoing,
                    wire.frame_header(self._run.attempt, chunk),
                    stream,
                    chunk.start,
                    stop,
                    *slot,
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
        """A span for each chunk, however many go in one call, so that both ends' spans pair up."""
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
        return soon if self.channel.outgoing else min(soon, self._station.config.lease.until)

    def _tick(self, moved: int) -> float:
        self.moved = self.completed + max(moved, 0)
        self._check()
        config, connection = self._station.config, self._connection
        if not self.channel.outgoing:
            config.lease.check()
        elif connection and sockets.is_unanswered(connection, config.link_timeout):
            raise TimeoutError(f"nothing was acknowledged for {config.link_timeout:g} s")
        return self._next_tick()

    def _dial(self) -> socket.socket:
        peer = self.channel.peer
        endpoint = self._run.endpoints[peer, self.channel.peer_network]
        connection = self._station.dialer.open(endpoint, peer, wire.CHANNEL, self.key, self._check)
        sockets.tune_sender(connection)
        return connection

    def _claim(self) -> socket.socket:
        """The connection on which chunks begin to come.

        A sender that tires of a pooled connection closes it unused, and soon makes another.
        """
        assert self._inbox is not None
        patience = None  # until a sender has shown itself, only an abort ends the wait
        while True:
            try:
                connection = self._inbox.get(timeout=patience)
            except Empty:
                raise ConnectionError("it was closed") from None
            if connection is not None and self._has_data(connection):
                return connection
            self._check()
            patience = self._station.config.link_timeout

    def _has_data(self, connection: socket.socket) -> bool:
        """Closes it if it never will."""
        found = False
        try:
            sockets.wait_for(connection, select.POLLIN, math.inf, self._check)
            with contextlib.suppress(ConnectionResetError):
                found = bool(connection.recv(1, socket.MSG_PEEK))
        finally:
            if not found:
                sockets.reset(connection)
        return found
