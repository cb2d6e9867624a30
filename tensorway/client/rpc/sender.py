"""Writes a client's messages to its agent's socket, each either whole or not at all.

`AgentConnection` calls it from any thread. Half a message would make the rest of the stream
unreadable, so Ctrl-C must never stop one midway.
"""

import contextlib
import socket
import threading
from collections.abc import Sequence

from google.protobuf.message import Message

from tensorway.client.rpc.waiting import Background, call_locked
from tensorway.protos.streams.framing import Frame, packets, write_packets

# Linux puts a write of up to 32 KiB on a Unix socket into one buffer, so a signal cannot split it.
_UNSPLIT_BYTES = 16 << 10


class Sender:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._lock = threading.RLock()

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        """It raises nothing if the socket is broken: the thread that reads it will report that."""
        writes = list(packets(message, fds))
        is_one_write = not fds and len(writes[0][0]) <= _UNSPLIT_BYTES
        if is_one_write or threading.current_thread() is not threading.main_thread():
            call_locked(self._lock, self._write, writes)
            return
        try:
            # The socket's own timeout bounds this wait.
            Background(lambda: call_locked(self._lock, self._write, writes)).wait(None)
        except BaseException:
            # Drop the message, or let it finish if it has begun, so that no later one overtakes it.
            call_locked(self._lock, writes.clear)
            raise

    def _write(self, writes: list[Frame]) -> None:
        with contextlib.suppress(OSError):
            write_packets(self._socket, writes)
