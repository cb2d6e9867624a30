"""Matches each incoming connection with the run that it belongs to.

The listener's thread delivers connections, and each run says which ones it expects. Workers start
their runs at different times, so either may come first.
"""

import socket
import threading
import time
from queue import SimpleQueue

from tensorway.backends.tcp import sockets, wire

MAX_EARLY = 1024
REMEMBERED_ATTEMPTS = 4096

# The connections for one channel. None is put in to wake a reader whose run was aborted.
Inbox = SimpleQueue[socket.socket | None]


class IncomingConnections:
    """Holds an early connection until its run starts, and drops one whose run has ended."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._lock = threading.Lock()
        self._inboxes: dict[bytes, Inbox] = {}
        self._early: dict[socket.socket, tuple[bytes, float]] = {}
        self._ended: dict[int, None] = {}

    def deliver(self, connection: socket.socket, key: bytes) -> None:
        with self._lock:
            if key in self._inboxes:
                self._inboxes[key].put(connection)
            elif wire.attempt_of(key) in self._ended:
                sockets.reset(connection)
            else:
                if len(self._early) >= MAX_EARLY:
                    self._drop([next(iter(self._early))])
                self._early[connection] = (key, time.monotonic())

    def expect(self, key: bytes) -> Inbox:
        """Returns the queue of a channel, with any connection that came early already in it."""
        with self._lock:
            inbox = self._inboxes[key] = SimpleQueue()
            for connection in [each for each, (own, _) in self._early.items() if own == key]:
                del self._early[connection]
                inbox.put(connection)
        return inbox

    def end(self, attempt: int, keys: list[bytes]) -> None:
        """Drops an attempt's connections, now and later. Nobody may still be reading its queues."""
        with self._lock:
            self._ended[attempt] = None
            if len(self._ended) > REMEMBERED_ATTEMPTS:
                del self._ended[next(iter(self._ended))]
            for inbox in map(self._inboxes.pop, keys):
                while not inbox.empty():
                    if connection := inbox.get():
                        sockets.reset(connection)
            early = self._early.items()
            self._drop([each for each, (key, _) in early if wire.attempt_of(key) == attempt])

    def sweep(self) -> None:
        """Drops the connections whose runs did not start in time."""
        oldest = time.monotonic() - self._timeout
        with self._lock:
            self._drop([each for each, (_, since) in self._early.items() if since < oldest])

    def close(self) -> None:
        with self._lock:
            self._drop(list(self._early))

    def _drop(self, connections: list[socket.socket]) -> None:
        for connection in connections:
            del self._early[connection]
            sockets.reset(connection)
