"""The TCP server behind a daemon's HTTP port and trace port.

`Instruments` starts one for each port. socketserver gives each connection its own thread. This
module adds the limits that keep a slow or broken caller from delaying others or exhausting the
daemon: the number of connections, the size of a request, and the time to send a request and to take
its answer.
"""

import contextlib
import io
import logging
import socket
import socketserver
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from tensorway.core.errors import InputError
from tensorway.core.system import linux
from tensorway.core.system.address import Address, family_of, own_addresses

MAX_CONNECTIONS = 64
MAX_REQUEST_BYTES = 32 << 10
REQUEST_SECONDS = 10.0
ANSWER_SECONDS = 60.0
_DRAIN_SECONDS = 0.5
_CLOSE_SECONDS = 1.0
_PAUSE_SECONDS = 0.1

log = logging.getLogger(__name__)


class RequestTooLargeError(InputError):
    def __init__(self) -> None:
        super().__init__(f"a request is at most {MAX_REQUEST_BYTES:,} bytes")


class LineConnection(Protocol):
    """What the trace protocol needs from a connection. Tests implement it without a socket."""

    def read_line(self) -> bytes:
        """Returns the next request, with its newline.

        At the end of the stream, the result has no newline and may be empty. Raises
        RequestTooLargeError, TimeoutError or another OSError.
        """

    def write(self, data: bytes) -> object: ...


class _RequestReader(io.RawIOBase):
    """Reads from a socket, with one deadline and one size limit for a whole request.

    A timeout on each read would not do, because a caller could send one byte at a time for ever.
    """

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self.waiting = True
        self.start_request()

    def start_request(self) -> None:
        self._deadline = time.monotonic() + REQUEST_SECONDS
        self._bytes_left = MAX_REQUEST_BYTES

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._bytes_left <= 0:
            raise RequestTooLargeError
        seconds_left = self._deadline - time.monotonic()
        if seconds_left <= 0:
            raise TimeoutError
        self._socket.settimeout(seconds_left)
        self.waiting = True
        count = self._socket.recv_into(buffer, min(len(buffer), self._bytes_left))
        self.waiting = False
        self._bytes_left -= count
        return count


class CallerConnection:
    """One caller's connection to the HTTP port or the trace port."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._request = _RequestReader(sock)
        self.reader = io.BufferedReader(self._request)

    @property
    def idle(self) -> bool:
        """Whether the server is waiting for the caller, rather than working on a request."""
        return self._request.waiting

    def read_line(self) -> bytes:
        self._request.start_request()
        return self.reader.readline()

    def write(self, data: bytes) -> None:
        self._socket.settimeout(ANSWER_SECONDS)
        self._socket.sendall(data)

    def interrupt(self) -> None:
        """Ends the connection from another thread, which wakes any read or write on it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def drain(self) -> None:
        """Discards what the caller still sends, for a short time before the socket is closed.

        Closing a socket with unread bytes resets the connection, and the caller could then lose the
        answer.
        """
        self._request.waiting = True
        deadline = time.monotonic() + _DRAIN_SECONDS
        self._socket.shutdown(socket.SHUT_WR)
        self._socket.settimeout(_DRAIN_SECONDS)
        while self._socket.recv(1 << 16) and time.monotonic() < deadline:
            pass


class BoundedServer(socketserver.ThreadingTCPServer):
    """Listens on `address` from its creation until `close`, and calls `serve` for each connection.

    `what` names the port in messages. With MAX_CONNECTIONS open, a new connection replaces the
    oldest idle one, or is closed at once if none is idle.
    """

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = linux.SOMAXCONN

    def __init__(
        self, address: Address, what: str, serve: Callable[[CallerConnection], object]
    ) -> None:
        try:
            # It listens on one address. If a name has both kinds, callers expect the IPv4 one.
            host = min(own_addresses(address.host), key=family_of)
            self.address_family = family_of(host)
            # The handler class is never used, because `finish_request` calls `serve` instead.
            super().__init__((host, address.port), socketserver.BaseRequestHandler)
        except (OSError, InputError) as error:
            cause = getattr(error, "strerror", error)
            raise InputError(f"{what} cannot listen on {address}: {cause}") from None
        self.address = Address(address.host, self.server_address[1])
        self._what = what
        self._serve = serve
        self._connections: dict[socket.socket, CallerConnection] = {}  # The oldest comes first.
        self._connections_changed = threading.Condition()
        self._closed = threading.Event()
        self._acceptor = threading.Thread(target=self._accept, name=what, daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        """Stops listening, ends every connection, and waits briefly for their threads."""
        self._closed.set()
        self.socket.shutdown(socket.SHUT_RDWR)  # This wakes the thread that waits for callers.
        self._acceptor.join(_CLOSE_SECONDS)
        self.server_close()
        with self._connections_changed:
            for connection in self._connections.values():
                connection.interrupt()
            self._connections_changed.wait_for(lambda: not self._connections, _CLOSE_SECONDS)

    def _accept(self) -> None:
        # `serve_forever` would wake twice a second to poll, and stopping it has no deadline.
        while not self._closed.is_set():
            self.handle_request()

    # socketserver calls the methods below.

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return super().get_request()
        except OSError:
            # The process is out of descriptors. Without a pause, the loop would spin until one is
            # free.
            self._closed.wait(_PAUSE_SECONDS)
            raise

    def verify_request(self, request: Any, client_address: Any) -> bool:
        with self._connections_changed:
            if len(self._connections) >= MAX_CONNECTIONS:
                idle = (sock for sock, connection in self._connections.items() if connection.idle)
                if (oldest := next(idle, None)) is None:
                    return False
                self._connections.pop(oldest).interrupt()
            self._connections[request] = CallerConnection(request)
            return True

    def finish_request(self, request: Any, client_address: Any) -> None:
        with self._connections_changed:
            connection = self._connections.get(request)
        if connection is None:
            return  # A newer connection replaced it before this thread started.
        try:
            self._serve(connection)
            connection.drain()
        except OSError:
            pass  # The caller went away, or was too slow.
        except Exception:
            log.exception("a request to %s failed", self._what)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """No thread could be started for this connection, so pause before taking the next."""
        self._closed.wait(_PAUSE_SECONDS)

    def close_request(self, request: Any) -> None:
        # The lock keeps `interrupt` away from a descriptor that is being closed and reused.
        with self._connections_changed:
            self._connections.pop(request, None)
            request.close()
            self._connections_changed.notify_all()
