"""Makes outgoing connections, and pools them between runs.

Any thread may open one. A pooled connection may have died unnoticed, so when one does not answer,
the dialer makes a new one and the run does not fail.
"""

import hmac
import os
import select
import socket
import threading
import time
from dataclasses import dataclass

from tensorway.backends.tcp import sockets, wire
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

_CONNECTING = wait_counter("link.connect")


@dataclass(frozen=True)
class _PooledConnection:
    connection: socket.socket
    since: float


class Dialer:
    def __init__(self, local: str, token: str | None, timeout: float) -> None:
        self._local, self._token, self._timeout = local, token, timeout
        self._lock = threading.Lock()
        self._pool: dict[Endpoint, list[_PooledConnection]] = {}
        self._count = 0
        self._closed = False

    def open(
        self, endpoint: Endpoint, peer: DeviceId, kind: str, key: bytes, check: sockets.AbortCheck
    ) -> socket.socket:
        """Returns a non-blocking connection that the peer has accepted, or raises LinkError."""
        request = wire.open_request(kind, key)
        with _CONNECTING.waiting():
            if kind == wire.CHANNEL and (pooled := self._reuse(endpoint, request, check)):
                return pooled
            return self._connect(endpoint, peer, request, check)

    def keep(self, endpoint: Endpoint, connection: socket.socket) -> None:
        """Pools a connection. It is reused only after the peer says that it has read everything."""
        with self._lock:
            if self._closed or self._count >= MAX_POOLED:
                connection.close()
                return
            self._pool.setdefault(endpoint, []).append(
                _PooledConnection(connection, time.monotonic())
            )
            self._count += 1

    def sweep(self) -> None:
        """Closes the pooled connections that are broken or have long been unused."""
        oldest = time.monotonic() - POOLED_SECONDS
        poller = select.poll()
        with self._lock:
            every = [(end, pooled) for end, kept in self._pool.items() for pooled in kept]
            for _, pooled in every:
                poller.register(pooled.connection, select.POLLRDHUP)
            broken = {fd for fd, _ in poller.poll(0)}
            for endpoint, pooled in every:
                if self._closed or pooled.since < oldest or pooled.connection.fileno() in broken:
                    self._remove(endpoint, pooled).close()

    def close(self) -> None:
        self._closed = True
        self.sweep()

    def _remove(self, endpoint: Endpoint, pooled: _PooledConnection) -> socket.socket:
        self._pool[endpoint].remove(pooled)
        self._count -= 1
        if not self._pool[endpoint]:
            del self._pool[endpoint]
        return pooled.connection

    def _take(self, endpoint: Endpoint) -> socket.socket | None:
        """Takes from the pool the newest connection on which the peer has sent FINISHED."""
        with self._lock:
            for pooled in self._pool.get(endpoint, [])[::-1]:
                try:
                    received = pooled.connection.recv(1)
                except BlockingIOError:
                    continue
                except OSError:
                    received = b""
                if received == wire.FINISHED:
                    return self._remove(endpoint, pooled)
                self._remove(endpoint, pooled).close()
        return None

    def _reuse(
        self, endpoint: Endpoint, request: bytes, check: sockets.AbortCheck
    ) -> socket.socket | None:
        if (connection := self._take(endpoint)) is None:
            return None
        try:
            _request(
                connection, request, time.monotonic() + self._timeout * _POOLED_TIMEOUT_SHARE, check
            )
        except OSError:
            return None
        return connection

    def _connect(
        self, endpoint: Endpoint, peer: DeviceId, request: bytes, check: sockets.AbortCheck
    ) -> socket.socket:
        deadline, retry = time.monotonic() + self._timeout, 0
        while True:
            try:
                connection = self._handshake(endpoint, deadline, check)
                _request(connection, request, deadline, check)
                return connection
            except OSError as error:
                is_final = isinstance(error, wire.RefusedError) or time.monotonic() >= deadline
                record = record_failure(
                    self._local,
                    f"{peer} at {Address(*endpoint)}",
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

    def _handshake(
        self, endpoint: Endpoint, deadline: float, check: sockets.AbortCheck
    ) -> socket.socket:
        family, *_, address = socket.getaddrinfo(*endpoint, type=socket.SOCK_STREAM)[0]
        connection = socket.socket(family)
        try:
            sockets.tune(connection, self._timeout, str(address[0]))
            try:
                connection.connect(address)
            except BlockingIOError:
                sockets.wait_for(connection, select.POLLOUT, deadline, check)
                if code := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    raise OSError(code, os.strerror(code)) from None
            challenge = sockets.read_exactly(connection, wire.CHALLENGE_SIZE, deadline, check)
            answer, expected = wire.answer(self._token, challenge)
            connection.sendall(answer)
            proof = sockets.read_exactly(connection, wire.PROOF_SIZE, deadline, check)
            if not hmac.compare_digest(proof, expected):
                raise wire.RefusedError("the two ends do not have the same token")
        except BaseException:
            connection.close()
            raise
        return connection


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
