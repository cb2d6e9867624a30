"""The TCP implementation of `backends.transport`, which documents the public methods.

A worker has one `TcpTransport`: one listening port, and one pool of outgoing connections. Each
channel of a run has a connection to itself, which the sender opens unless the receiver only dials
out.
"""

import contextlib
import socket
import threading
from collections import Counter
from collections.abc import Sequence

from tensorway.backends.interface import BackendConfig
from tensorway.backends.kernel.lane import HostLane
from tensorway.backends.tcp import sockets, wire
from tensorway.backends.tcp.channel import TcpChannelEnd, TransportContext
from tensorway.backends.tcp.dialer import Dialer, Way
from tensorway.backends.tcp.incoming import IncomingConnections
from tensorway.backends.tcp.lane import TcpLane
from tensorway.backends.tcp.listener import DataListener
from tensorway.backends.tcp.nics import Nics
from tensorway.backends.tcp.tls import Tls, TlsSocket
from tensorway.backends.transport import ConnectionHandler
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.plans.program import Channel
from tensorway.core.plans.run import Endpoint, Run

# A connection waits this many link timeouts for its run to start. By then the coordinator has long
# since given up on the attempt.
_EARLY_TIMEOUTS = 10


class TcpRunChannels:
    """The channel ends of one run."""

    def __init__(self, context: TransportContext, run: Run) -> None:
        self._context, self._run = context, run
        self._lock = threading.Lock()
        self._ends: dict[tuple[DeviceId, Channel], TcpChannelEnd] = {}
        self._aborted = False

    def end(self, device: DeviceId, channel: Channel) -> TcpChannelEnd:
        with self._lock:
            if (device, channel) not in self._ends:
                self._ends[device, channel] = TcpChannelEnd(
                    self._context, self._run, device, channel
                )
            end = self._ends[device, channel]
            if self._aborted:
                end.abort()
        return end

    def run_lane(self, device: DeviceId, channels: Sequence[Channel], lane: HostLane) -> None:
        ends = [self.end(device, channel) for channel in channels]
        TcpLane(self._context.config.lease, self._run, device, ends, lane).run()

    def abort(self) -> None:
        """Makes every send and receive, now or later, raise CancelledError soon."""
        with self._lock:
            self._aborted = True
            for end in self._ends.values():
                end.abort()

    def close(self, ok: bool) -> None:
        """Keeps the connections for later runs if every chunk has moved, and else resets them."""
        with self._lock:
            for end in self._ends.values():
                end.close(ok)
            keys = [end.inbox_key for end in self._ends.values() if not end.dials]
            self._context.incoming.end(self._run.attempt, keys)

    @property
    def moved(self) -> int:
        return sum(end.moved for end in self._all_ends())

    @property
    def waiting_for(self) -> tuple[DeviceId, ...]:
        return tuple(dict.fromkeys(end.channel.peer for end in self._all_ends() if end.is_busy))

    @property
    def sent(self) -> dict[tuple[str, str], int]:
        """The payload bytes sent to other nodes, by the peer's node and the network."""
        sent: Counter[tuple[str, str]] = Counter()
        for end in self._all_ends():
            channel, own_node = end.channel, self._context.config.node.name
            if channel.outgoing and end.completed and channel.peer.node != own_node:
                sent[channel.peer.node, channel.network] += end.completed
        return dict(sent)

    @property
    def send_seconds(self) -> dict[tuple[str, str], float]:
        seconds: dict[tuple[str, str], float] = {}
        for end in self._all_ends():
            if end.speed:
                hop = end.channel.peer.node, end.channel.network
                seconds[hop] = max(seconds.get(hop, 0), end.completed / end.speed)
        return seconds

    def _all_ends(self) -> list[TcpChannelEnd]:
        with self._lock:
            return list(self._ends.values())


class TcpTransport:
    def __init__(self, config: BackendConfig) -> None:
        nics, tls = Nics(config.node), Tls(config.tls) if config.tls else None
        self._incoming = IncomingConnections(config.link_timeout * _EARLY_TIMEOUTS)
        self._dialer = Dialer(config, nics, tls)
        self._handlers: dict[str, ConnectionHandler] = {wire.CHANNEL: self._deliver}
        self._listener = DataListener(config, nics, tls, self._opened, self._sweep)
        self._context = TransportContext(config, self._dialer, self._listener, self._incoming)
        self.port = self._listener.port

    def channels(self, run: Run) -> TcpRunChannels:
        return TcpRunChannels(self._context, run)

    def refuse(self, attempt: int) -> None:
        """Drops the connections of an attempt that will not run here."""
        self._incoming.end(attempt, [])

    def serve(self, kind: str, callback: ConnectionHandler) -> None:
        """Hands `callback` each connection of this kind, on the listener's thread."""

        def blocking(connection: socket.socket, key: bytes) -> None:
            connection.setblocking(True)
            callback(connection, key)

        self._handlers[kind] = blocking

    def dial(self, endpoint: Endpoint, peer: DeviceId, kind: str, key: bytes) -> socket.socket:
        """Returns a new blocking connection, which is never taken from the pool."""
        connection = self._dialer.open(Way(endpoint, peer.node), peer, kind, key, lambda: None)
        connection.setblocking(True)
        return connection

    def close(self) -> None:
        self._listener.close()
        self._dialer.close()
        self._incoming.close()

    def _opened(self, connection: socket.socket, request: wire.OpenRequest) -> None:
        if request.kind not in self._handlers:
            sockets.reset(connection)
            return
        with contextlib.suppress(OSError):
            connection.send(wire.OPENED)
        self._handlers[request.kind](connection, request.key)

    def _deliver(self, connection: socket.socket, key: bytes) -> None:
        self._incoming.deliver(connection, wire.inbox_key(key, isinstance(connection, TlsSocket)))

    def _sweep(self) -> None:
        self._dialer.sweep()
        self._incoming.sweep()
