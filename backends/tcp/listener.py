"""Accepts data connections and runs their handshakes.

`TcpTransport` starts one listener. Its single thread never blocks on a connection, so a slow or
silent caller delays nobody else.
"""

import contextlib
import errno
import logging
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass

from tensorway.backends.interface import BackendConfig
from tensorway.backends.tcp import ports, sockets, wire
from tensorway.backends.tcp.nics import Nics
from tensorway.backends.tcp.tls import Tls, TlsSocket

# Beyond either limit, the oldest connection is closed. If it was a worker's, that worker connects
# again.
MAX_HANDSHAKES = 256
MAX_IDLE = 4096
_SWEEP_SECONDS = 0.25

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _WatchedConnection:
    """A connection that is in its handshake, or idle and waiting for its next open request."""

    connection: socket.socket
    protocol: Generator[wire.ListenerStep, bytes, wire.OpenRequest | None]
    since: float
    wanted: int = 0
    received: bytes = b""
    is_starting_tls: bool = False


class DataListener:
    """Gives `opened` each connection that has proved the token and sent an open request.

    Its thread also calls `sweep` a few times a second, for the transport's own housekeeping.
    """

    def __init__(
        self,
        config: BackendConfig,
        nics: Nics,
        tls: Tls | None,
        opened: Callable[[socket.socket, wire.OpenRequest], None],
        sweep: Callable[[], None],
    ) -> None:
        self._config, self._timeout, self._tls = config, config.link_timeout, tls
        self._opened, self._sweep = opened, sweep
        servers = ports.listen(config.listen_hosts, config.data_ports, nics)
        self.port: int = servers[0].getsockname()[1]
        self._servers = {server.fileno(): server for server in servers}
        self._handshaking: dict[int, _WatchedConnection] = {}
        self._idle: dict[int, _WatchedConnection] = {}
        self._lock = threading.RLock()
        self._closed = False
        self._poller = select.epoll()
        for server in servers:
            self._poller.register(server, select.EPOLLIN)
        self._thread = threading.Thread(target=self._serve, name="listener", daemon=True)
        self._thread.start()

    def keep(self, connection: socket.socket) -> None:
        """Takes back an authenticated connection, and waits for its next open request."""
        with self._lock:
            if self._closed:
                connection.close()
            else:
                self._watch(connection, wire.read_open_request(), self._idle, MAX_IDLE)

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            for server in self._servers.values():
                with contextlib.suppress(OSError):
                    server.shutdown(socket.SHUT_RDWR)  # wakes the thread
        self._thread.join()
        for caller in [*self._handshaking.values(), *self._idle.values()]:
            self._release(caller).close()
        for server in self._servers.values():
            server.close()
        self._poller.close()

    def _serve(self) -> None:
        next_sweep = 0.0
        while not self._closed:
            try:
                for fd, _ in self._poller.poll(_SWEEP_SECONDS):
                    self._handle(fd)
                if time.monotonic() >= next_sweep:
                    next_sweep = time.monotonic() + _SWEEP_SECONDS
                    self._drop_silent()
                    self._sweep()
            except Exception:
                log.exception("the data listener met an error, and goes on")

    def _handle(self, fd: int) -> None:
        if fd in self._servers:
            self._accept(self._servers[fd])
            return
        with self._lock:
            if caller := self._handshaking.get(fd) or self._idle.get(fd):
                (self._continue_tls if caller.is_starting_tls else self._read)(caller)

    def _accept(self, server: socket.socket) -> None:
        try:
            connection, peer = server.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                log.warning("cannot accept a data connection: %s", error)
                time.sleep(_SWEEP_SECONDS)
            return
        with self._lock:
            sockets.tune(connection, self._timeout, peer[0])
            protocol = wire.listener_handshake(
                self._config.token, self._config.node.name, self.port
            )
            self._watch(connection, protocol, self._handshaking, MAX_HANDSHAKES)

    def _watch(
        self,
        connection: socket.socket,
        protocol: Generator[wire.ListenerStep, bytes, wire.OpenRequest | None],
        table: dict[int, _WatchedConnection],
        most: int,
    ) -> None:
        if len(table) >= most:
            self._release(next(iter(table.values()))).close()
        caller = table[connection.fileno()] = _WatchedConnection(
            connection, protocol, time.monotonic()
        )
        self._poller.register(connection, select.EPOLLIN)
        self._advance(caller, None)

    def _read(self, caller: _WatchedConnection) -> None:
        while caller.wanted:
            try:
                more = caller.connection.recv(caller.wanted - len(caller.received))
            except BlockingIOError:
                return
            except OSError:
                more = b""
            caller.received += more
            if not more:
                self._release(caller).close()
            elif len(caller.received) == caller.wanted:
                self._advance(caller, caller.received)

    def _start_tls(self, caller: _WatchedConnection) -> None:
        if self._tls is None:
            raise wire.RefusedError("the caller asks for TLS, but this worker has no certificate")
        # The wrapper gets a copy of the descriptor, since it closes what it cannot wrap.
        wrapped = self._tls.wrap(caller.connection.dup())
        self._release(caller).close()
        caller.connection, caller.is_starting_tls = wrapped, True
        self._handshaking[wrapped.fileno()] = caller
        self._poller.register(wrapped, select.EPOLLIN)

    def _continue_tls(self, caller: _WatchedConnection) -> None:
        connection = caller.connection
        assert isinstance(connection, TlsSocket)
        try:
            self._poller.modify(connection, select.EPOLLIN)
            connection.do_handshake()
            binding = connection.session_binding()
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLWantWriteError:
            self._poller.modify(connection, select.EPOLLOUT)
        except OSError as error:
            log.debug("dropped a data connection: %s", error)
            self._release(caller).close()
        else:
            caller.is_starting_tls = False
            self._advance(caller, binding)

    def _advance(self, caller: _WatchedConnection, received: bytes | None) -> None:
        """Runs a connection's protocol until it needs more bytes or ends."""
        caller.wanted, caller.received = 0, b""
        try:
            while not caller.wanted:
                reply = (
                    next(caller.protocol) if received is None else caller.protocol.send(received)
                )
                if reply.start_tls:
                    self._start_tls(caller)
                    return
                caller.wanted, received = reply.read, None
                if reply.send:
                    caller.connection.sendall(reply.send)
        except StopIteration as end:
            if end.value is None:
                self.keep(self._release(caller))
            else:
                self._opened(self._release(caller), end.value)
        except OSError as error:
            log.debug("dropped a data connection: %s", error)
            self._release(caller).close()

    def _release(self, caller: _WatchedConnection) -> socket.socket:
        fd, caller.wanted = caller.connection.fileno(), 0
        self._handshaking.pop(fd, None)
        self._idle.pop(fd, None)
        self._poller.unregister(fd)
        return caller.connection

    def _drop_silent(self) -> None:
        with self._lock:
            for caller in list(self._handshaking.values()):
                if time.monotonic() - caller.since > self._timeout:
                    self._release(caller).close()
