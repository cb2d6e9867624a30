"""Makes outgoing connections, and pools them between runs.

Any thread may open one. A pooled connection may have died unnoticed, so when one does not answer,
the dialer makes a new one and the run does not fail.
"""

import contextlib
import hmac
import logging
import os
import select
import socket
import ssl
import threading
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorway.backends.interface import BackendConfig
from tensorway.backends.tcp import sockets, wire
from tensorway.backends.tcp.nics import Nics, Source, bind_to_nic
from tensorway.backends.tcp.tls import Tls, TlsSocket, explain
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.errors import LinkError
from tensorway.core.plans.run import Endpoint
from tensorway.core.system.address import Address
from tensorway.telemetry.connection_log import record_failure
from tensorway.telemetry.counters import wait_counter

MAX_POOLED = 1024
POOLED_SECONDS = 300.0
RETRIES = 2
_RETRY_SECONDS = 0.05
# A pooled connection must answer within this share of the link timeout.
_POOLED_TIMEOUT_SHARE = 0.25

_WRONG_NIC = (
    "cannot reach %s by the planned NIC %s (%s), so the system's routes will choose. Where NICs "
    "share a subnet, every node needs net.ipv4.conf.all.arp_ignore=1, and Linux 5.7 or later."
)

_CONNECTING = wait_counter("link.connect")

log = logging.getLogger(__name__)


class Way(NamedTuple):
    """Where a connection goes, and how. A pooled one is reused only for an equal way."""

    endpoint: Endpoint
    node: str
    network: str = ""  # the caller's own
    encrypt: bool = False
    receives: bool = False  # whether the chunks come to the caller


@dataclass(frozen=True)
class _PooledConnection:
    connection: socket.socket
    since: float


class Dialer:
    def __init__(self, config: BackendConfig, nics: Nics, tls: Tls | None) -> None:
        self._local, self._token, self._timeout = (
            config.node.name,
            config.token,
            config.link_timeout,
        )
        self._nics, self._tls = nics, tls
        self.pooled_timeout = config.link_timeout * _POOLED_TIMEOUT_SHARE
        self._lock = threading.Lock()
        self._pool: dict[Way, list[_PooledConnection]] = {}
        self._count = 0
        self._closed = False

    def open(
        self, way: Way, peer: DeviceId, kind: str, key: bytes, check: sockets.AbortCheck
    ) -> socket.socket:
        """Returns a non-blocking connection that the peer has accepted, or raises LinkError."""
        request = wire.open_request(kind, key)
        with _CONNECTING.waiting():
            if kind == wire.CHANNEL and (pooled := self._reuse(way, request, check)):
                return pooled
            return self._connect(way, peer, request, check)

    def open_at_once(self, way: Way, key: bytes) -> socket.socket | None:
        """Sends a channel's open request on a pooled connection, and does not await the reply."""
        if (connection := self._take(way)) is None:
            return None
        try:
            connection.sendall(wire.open_request(wire.CHANNEL, key))
        except OSError:
            sockets.reset(connection)
            return None
        return connection

    def keep(self, way: Way, connection: socket.socket) -> None:
        """Pools a connection. It is reused only after the peer says that it has read everything."""
        with self._lock:
            if self._closed or self._count >= MAX_POOLED:
                connection.close()
                return
            self._pool.setdefault(way, []).append(_PooledConnection(connection, time.monotonic()))
            self._count += 1

    def sweep(self) -> None:
        """Closes the pooled connections that are broken or have long been unused."""
        oldest = time.monotonic() - POOLED_SECONDS
        poller = select.poll()
        with self._lock:
            every = [(way, pooled) for way, kept in self._pool.items() for pooled in kept]
            for _, pooled in every:
                poller.register(pooled.connection, select.POLLRDHUP)
            broken = {fd for fd, _ in poller.poll(0)}
            for way, pooled in every:
                if self._closed or pooled.since < oldest or pooled.connection.fileno() in broken:
                    self._remove(way, pooled).close()

    def close(self) -> None:
        self._closed = True
        self.sweep()

    def _remove(self, way: Way, pooled: _PooledConnection) -> socket.socket:
        self._pool[way].remove(pooled)
        self._count -= 1
        if not self._pool[way]:
            del self._pool[way]
        return pooled.connection

    def _take(self, way: Way) -> socket.socket | None:
        """Takes from the pool the newest connection on which the peer has sent FINISHED."""
        with self._lock:
            for pooled in self._pool.get(way, [])[::-1]:
                try:
                    received = pooled.connection.recv(1)
                except BlockingIOError:
                    continue
                except OSError:
                    received = b""
                if received == wire.FINISHED:
                    return self._remove(way, pooled)
                self._remove(way, pooled).close()
        return None

    def _reuse(self, way: Way, request: bytes, check: sockets.AbortCheck) -> socket.socket | None:
        if (connection := self._take(way)) is None:
            return None
        try:
            _request(connection, request, time.monotonic() + self.pooled_timeout, check)
        except OSError:
            return None
        return connection

    def _connect(
        self, way: Way, peer: DeviceId, request: bytes, check: sockets.AbortCheck
    ) -> socket.socket:
        deadline, retry = time.monotonic() + self._timeout, 0
        while True:
            try:
                connection = self._handshake(way, deadline, check)
                _request(connection, request, deadline, check)
                return connection
            except OSError as error:
                is_final = isinstance(error, wire.RefusedError) or time.monotonic() >= deadline
                record = record_failure(
                    self._local,
                    f"{peer} at {Address(way.endpoint.host, way.endpoint.port)}",
                    error.strerror or error,
                    retry_count=retry,
                    retry_limit=RETRIES,
                    will_retry=retry < RETRIES and not is_final,
                )
                if not record.will_retry:
                    raise LinkError(str(record), peer.node) from None
            retry += 1
            time.sleep(_RETRY_SECONDS * retry)
            check()

    def _handshake(self, way: Way, deadline: float, check: sockets.AbortCheck) -> socket.socket:
        endpoint, session = way.endpoint, b""
        connection = self._reach(way, deadline, check)
        try:
            challenge = sockets.read_exactly(connection, wire.CHALLENGE_SIZE, deadline, check)
            if way.encrypt:
                wire.check_challenge(challenge)
                if self._tls is None:
                    raise wire.RefusedError(
                        "the hop must be encrypted, but there is no certificate"
                    )
                connection.sendall(wire.START_TLS)
                connection = secure = self._tls.wrap(connection, endpoint.host)
                session = _start_tls(secure, deadline, check)
                challenge = sockets.read_exactly(connection, wire.CHALLENGE_SIZE, deadline, check)
            is_bound = way.encrypt or endpoint.binds_proof
            binding = wire.binding_of(way.node, endpoint.port, session) if is_bound else b""
            answer, expected = wire.answer(self._token, challenge, binding)
            connection.sendall(answer)
            proof = sockets.read_exactly(connection, wire.PROOF_SIZE, deadline, check)
            if not hmac.compare_digest(proof, expected):
                other = ", or another worker has answered" if is_bound else ""
                raise wire.RefusedError(f"the two ends do not have the same token{other}")
        except BaseException as error:
            connection.close()
            if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
                raise wire.RefusedError(f"TLS refused a certificate: {explain(error)}") from None
            raise
        return connection

    def _reach(self, way: Way, deadline: float, check: sockets.AbortCheck) -> socket.socket:
        """Connects to the first address of the endpoint's host that answers."""
        answers = socket.getaddrinfo(way.endpoint.host, way.endpoint.port, type=socket.SOCK_STREAM)
        tries = []
        for family, *_, address in answers:
            source = self._nics.source(way.network, str(address[0]))
            tries.append((family, address, source))
            if source.nic:
                tries.append((family, address, Source(source.address)))
        while True:
            (family, address, source), now = tries.pop(0), time.monotonic()
            until = now + (deadline - now) / (len(tries) + 1)
            try:
                return self._connect_socket(family, address, source, until, check)
            except OSError as error:
                if source.nic:
                    log.warning(_WRONG_NIC, way.node, source.nic, error.strerror or error)
                if not tries:
                    raise

    def _connect_socket(
        self,
        family: socket.AddressFamily,
        address: tuple[Any, ...],
        source: Source,
        deadline: float,
        check: sockets.AbortCheck,
    ) -> socket.socket:
        with contextlib.ExitStack() as undo:
            connection = undo.enter_context(socket.socket(family))
            sockets.tune(connection, self._timeout, address[0])
            if source.nic:
                bind_to_nic(connection, source.nic)
            if source.address:
                connection.bind((source.address, 0))
            try:
                connection.connect(address)
            except BlockingIOError:
                sockets.wait_for(connection, select.POLLOUT, deadline, check)
                if code := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    raise OSError(code, os.strerror(code)) from None
            undo.pop_all()
        return connection


def _start_tls(connection: TlsSocket, deadline: float, check: sockets.AbortCheck) -> bytes:
    """Runs the caller's half of the TLS handshake, and returns the session's binding."""
    while True:
        try:
            connection.do_handshake()
            return connection.session_binding()
        except ssl.SSLWantReadError:
            sockets.wait_for(connection, select.POLLIN, deadline, check)
        except ssl.SSLWantWriteError:
            sockets.wait_for(connection, select.POLLOUT, deadline, check)


def _request(
    connection: socket.socket, request: bytes, deadline: float, check: sockets.AbortCheck
) -> None:
    """Sends an open request, and closes the connection unless the peer accepts it."""
    try:
        connection.sendall(request)
        if sockets.read_exactly(connection, 1, deadline, check) != wire.OPENED:
            raise ConnectionError("it did not accept the connection")
    except BaseException:
        sockets.reset(connection)
        raise
