"""A worker's data connections: one port, a pool, and each run's links."""

import contextlib
import socket
import threading
from collections import Counter
from collections.abc import Callable

from tensorway.backends.interface import BackendConfig
from tensorway.backends.tcp import sockets, wire
from tensorway.backends.tcp.arrivals import Arrivals
from tensorway.backends.tcp.dialer import Dialer
from tensorway.backends.tcp.link import Link, Station
from tensorway.backends.tcp.listener import Listener
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.plans.program import Channel
from tensorway.core.plans.run import Endpoint, Run

# In link timeouts: by then the coordinator has long given up a run that did not start.
_EARLY_PATIENCE = 10

Service = Callable[[socket.socket, bytes], None]


class Links:
    """The links of one run."""

    def __init__(self, station: Station, run: Run) -> None:
        self._station, self._run = station, run
        self._lock = threading.Lock()
        self._links: dict[tuple[DeviceId, Channel], Link] = {}
        self._aborted = False

    def link(self, device: DeviceId, channel: Channel) -> Link:
        with self._lock:
            if (device, channel) not in self._links:
                self._links[device, channel] = Link(self._station, self._run, device, channel)
            link = self._links[device, channel]
            if self._aborted:
                link.abort()
        return link

    def abort(self) -> None:
        """Every send and receive, now or later, soon raises CancelledError."""
        with self._lock:
            self._aborted = True
            for link in self._links.values():
                link.abort()

    def close(self, ok: bool) -> None:
        """Call once, when no link is in use. Connections are kept if every chunk has moved."""
        with self._lock:
            for link in self._links.values():
                link.close(ok)
            incoming = [link.key for link in self._links.values() if not link.channel.outgoing]
            self._station.arrivals.end(self._run.attempt, incoming)

    @property
    def moved(self) -> int:
        return sum(link.moved for link in self._every())

    @property
    def waiting_for(self) -> tuple[DeviceId, ...]:
        return tuple(dict.fromkeys(link.channel.peer for link in self._every() if link.is_busy))

    @property
    def sent(self) -> dict[tuple[str, str], int]:
        """As in `Outcome`."""
        sent: Counter[tuple[str, str]] = Counter()
        for link in self._every():
            peer, outgoing, _, network, *_ = link.channel
            if outgoing and link.completed and peer.node != self._station.config.node.name:
                sent[peer.node, network] += link.completed
        return dict(sent)

    def _every(self) -> list[Link]:
        with self._lock:
            return list(self._links.values())


class Transport:
    def __init__(self, config: BackendConfig) -> None:
        token, timeout = config.token, config.link_timeout
        self._arrivals = Arrivals(timeout * _EARLY_PATIENCE)
        self._dialer = Dialer(config.node.name, token, timeout)
        self._services: dict[str, Service] = {wire.CHANNEL: self._arrivals.deliver}
        self._listener = Listener(config.listen_hosts, token, timeout, self._opened, self._sweep)
        self._station = Station(config, self._dialer, self._listener, self._arrivals)
        self.port = self._listener.port

    def links(self, run: Run) -> Links:
        return Links(self._station, run)

    def refuse(self, attempt: int) -> None:
        """Drop the connections of an attempt that will not run here."""
        self._arrivals.end(attempt, [])

    def serve(self, kind: str, callback: Service) -> None:
        """Hand `callback` each connection of this kind, and its key. It must not block."""

        def blocking(connection: socket.socket, key: bytes) -> None:
            connection.setblocking(True)
            callback(connection, key)

        self._services[kind] = blocking

    def dial(self, endpoint: Endpoint, peer: DeviceId, kind: str, key: bytes) -> socket.socket:
        """A new, proven, blocking connection to what the peer serves as `kind`; or LinkError."""
        connection = self._dialer.open(endpoint, peer, kind, key, lambda: None)
        connection.setblocking(True)
        return connection

    def close(self) -> None:
        self._listener.close()
        self._dialer.close()
        self._arrivals.close()

    def _opened(self, connection: socket.socket, opening: wire.Opening) -> None:
        if opening.kind not in self._services:
            sockets.reset(connection)
            return
        with contextlib.suppress(OSError):
            connection.send(wire.OPENED)
        self._services[opening.kind](connection, opening.key)

    def _sweep(self) -> None:
        self._dialer.sweep()
        self._arrivals.sweep()
