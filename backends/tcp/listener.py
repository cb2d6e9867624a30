"""Accepts data connections and runs their handshakes.

`TcpTransport` starts one listener. Its single thread never blocks on a connection, so a slow or
silent caller delays nobody else.
"""

import contextlib
import errno
import logging
import select
import socket
import threading
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

from tensorway.backends.tcp import sockets, wire
from tensorway.core.errors import TensorwayError

# Beyond either limit, the oldest connection is closed. If it was a worker's, that worker connects
# again.
MAX_HANDSHAKES = 256
MAX_IDLE = 4096
_SWEEP_SECONDS = 0.25
_PORT_TRIES = 20

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _WatchedConnection:
    """A connection that is in its handshake, or idle and waiting for its next open request."""

    connection: socket.socket
    protocol: Generator[wire.ListenerStep, bytes, wire.OpenRequest | None]
    since: float
    wanted: int = 0
    received: bytes = b""


class DataListener:
    """Gives `opened` each connection that has proved the token and sent an open request.

    Its thread also calls `sweep` a few times a second, for the transport's own housekeeping.
    """

    def __init__(
        self,
        hosts: Sequence[str],
        token: str | None,
        timeout: float,
        opened: Callable[[socket.socket, wire.OpenRequest], None],
        sweep: Callable[[], None],
    ) -> None:
        self._token, self._timeout, self._opened, self._sweep = token, timeout, opened, sweep
        servers = _bind(hosts)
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
                self._read(caller)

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
            self._watch(
                connection, wire.listener_handshake(self._token), self._handshaking, MAX_HANDSHAKES
            )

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

    def _advance(self, caller: _WatchedConnection, received: bytes | None) -> None:
        """Runs a connection's protocol until it needs more bytes or ends."""
        caller.wanted, caller.received = 0, b""
        try:
            while not caller.wanted:
                reply = (
                    next(caller.protocol) if received is None else caller.protocol.send(received)
                )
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


def _bind(hosts: Sequence[str]) -> list[socket.socket]:
    """Returns a listening socket for each host and for loopback, all on one free port."""
    wanted = dict.fromkeys(_resolve(host) for host in (*hosts, "127.0.0.1"))
    everywhere = {family for family, host in wanted if host in ("0.0.0.0", "::")}
    chosen = [(f, host) for f, host in wanted if f not in everywhere or host in ("0.0.0.0", "::")]
    for _ in range(_PORT_TRIES):
        with contextlib.ExitStack() as undo:
            servers, port = [], 0
            for family, host in chosen:
                try:
                    server = socket.create_server((host, port), family=family, backlog=1024)
                except OSError as error:
                    if error.errno == errno.EADDRINUSE:
                        break
                    raise TensorwayError(f"cannot listen for data on {host}: {error}") from None
                servers.append(undo.enter_context(server))
                server.setblocking(False)
                port = server.getsockname()[1]
            else:
                undo.pop_all()
                return servers
    raise TensorwayError(f"no port is free on all of {', '.join(hosts)}")


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    try:
        family, *_, address = socket.getaddrinfo(host or "0.0.0.0", 0, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise TensorwayError(f"cannot listen for data on {host}: {error}") from None
    return family, str(address[0])
