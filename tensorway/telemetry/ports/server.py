"""A TCP port whose callers cannot hold each other up."""

import contextlib
import io
import logging
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from tensorway.core.errors import InputError
from tensorway.core.system import linux
from tensorway.core.system.address import Address

MAX_CONNECTIONS = 64
MAX_REQUEST_BYTES = 32 << 10
REQUEST_SECONDS = 10.0
ANSWER_SECONDS = 60.0
_LINGER_SECONDS = 0.5

log = logging.getLogger(__name__)


class RequestTooLargeError(InputError):
    def __init__(self) -> None:
        super().__init__(f"a request is at most {MAX_REQUEST_BYTES:,} bytes")


class Connection(Protocol):
    """All that a line protocol needs of a socket."""

    def read_line(self) -> bytes:
        """The next request with its newline; without one, or empty, at the end of the stream.

        Raises RequestTooLargeError, TimeoutError or another OSError.
        """

    def write(self, data: bytes) -> object: ...


class _Inbound(io.RawIOBase):
    """Limits a whole request, in time and bytes: a limit per read lets a trickle go on for ever."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self.waiting = True
        self.renew()

    def renew(self) -> None:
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


class SocketConnection:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._inbound = _Inbound(sock)
        self.reader = io.BufferedReader(self._inbound)

    @property
    def idle(self) -> bool:
        """It is the caller's turn to send."""
        return self._inbound.waiting

    def read_line(self) -> bytes:
        self._inbound.renew()
        return self.reader.readline()

    def write(self, data: bytes) -> None:
        self._socket.settimeout(ANSWER_SECONDS)
        self._socket.sendall(data)

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def linger(self) -> None:
        """Closing with bytes unread resets the connection, which could discard the answer."""
        self._inbound.waiting = True
        deadline = time.monotonic() + _LINGER_SECONDS
        self._socket.shutdown(socket.SHUT_WR)
        self._socket.settimeout(_LINGER_SECONDS)
        while self._socket.recv(1 << 16) and time.monotonic() < deadline:
            pass

    def close(self) -> None:
        self._socket.close()


class Port:
    """Serves each connection on its own thread. When full, it drops the oldest idle one."""

    def __init__(
        self, address: Address, what: str, serve: Callable[[SocketConnection], object]
    ) -> None:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self._listener = socket.socket(family)
        try:
            self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._listener.bind(address)
            self._listener.listen(linux.SOMAXCONN)
        except (OSError, TypeError) as error:
            self._listener.close()
            cause = getattr(error, "strerror", error)
            raise InputError(f"{what} cannot listen on {address}: {cause}") from None
        self.address = Address(address.host, self._listener.getsockname()[1])
        self._what = what
        self._serve = serve
        self._lock = threading.Lock()
        self._connections: dict[SocketConnection, threading.Thread] = {}
        self._closed = threading.Event()
        self._acceptor = threading.Thread(target=self._accept, name=what, daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        self._closed.set()
        self._listener.shutdown(socket.SHUT_RDWR)  # wakes accept()
        self._acceptor.join(1.0)
        self._listener.close()
        with self._lock:
            threads = list(self._connections.values())
            for connection in self._connections:
                connection.interrupt()
        deadline = time.monotonic() + 1.0
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                self._admit(SocketConnection(self._listener.accept()[0]))
            except (OSError, RuntimeError):
                self._closed.wait(0.1)  # out of descriptors or threads, for now

    def _admit(self, connection: SocketConnection) -> None:
        with self._lock:
            if len(self._connections) >= MAX_CONNECTIONS:
                oldest = next((other for other in self._connections if other.idle), None)
                if oldest is None:
                    connection.close()
                    return
                oldest.interrupt()
                del self._connections[oldest]
            thread = threading.Thread(
                target=self._run, args=(connection,), name=self._what, daemon=True
            )
            thread.start()
            self._connections[connection] = thread

    def _run(self, connection: SocketConnection) -> None:
        try:
            self._serve(connection)
            connection.linger()
        except OSError:
            pass  # the caller went away, or was too slow
        except Exception:
            log.exception("a request to %s failed", self._what)
        finally:
            with self._lock:
                self._connections.pop(connection, None)
                connection.close()
