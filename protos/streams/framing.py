"""Sends length-prefixed messages, with file descriptors, over a Unix stream socket.

Every local socket uses this framing: between an agent and its clients, workers and job loaders. A
message must not serialize to zero bytes, because the reader does not deliver an empty frame.
"""

import array
import contextlib
import errno
import os
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence

from google.protobuf.message import Message

from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_DESCRIPTORS, MAX_MESSAGE_BYTES, check_limit

# The header holds the body's length and the number of descriptors that belong to it. The
# descriptors are sent first, in frames that have no body.
_HEADER = struct.Struct("<II")
# Linux passes at most 253 descriptors in one call.
_BATCH = 250
_ANCILLARY_BYTES = socket.CMSG_SPACE(_BATCH * 4)
# Linux refuses to send descriptors while more are in transit from this user than the sender may
# have open. No event says when the readers have caught up, so a sender tries again after a pause.
IN_TRANSIT_PAUSE = 0.01
_IN_TRANSIT_SECONDS = 60.0

Frame = tuple[bytes, list[int]]


def packets(message: Message, fds: Sequence[int] = ()) -> Iterator[Frame]:
    """The writes that send one message, in order, each with the descriptors to pass with it."""
    body = message.SerializeToString()
    check_limit("MAX_MESSAGE_BYTES", MAX_MESSAGE_BYTES, len(body), "bytes in a message")
    check_limit("MAX_DESCRIPTORS", MAX_DESCRIPTORS, len(fds), "shared buffers")
    for start in range(0, len(fds), _BATCH):
        yield _HEADER.pack(0, 0), list(fds[start : start + _BATCH])
    yield _HEADER.pack(len(body), len(fds)) + body, []


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)


class FrameReader:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._buffer = bytearray()
        self._fds: deque[int] = deque()

    def read(self) -> list[Frame]:
        """Receives once, and returns the frames that are now complete.

        The caller owns their descriptors.
        """
        data, ancillary, flags, _ = self._socket.recvmsg(
            1 << 16, _ANCILLARY_BYTES, socket.MSG_CMSG_CLOEXEC
        )
        for level, kind, payload in ancillary:
            if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                self._fds.extend(array.array("i", payload))
        if flags & socket.MSG_CTRUNC:
            raise InputError("descriptors were dropped: raise the limit on open files")
        if not data:
            raise EOFError
        self._buffer += data
        frames: list[Frame] = []
        try:
            frames.extend(self._complete_frames())
            check_limit("MAX_DESCRIPTORS", MAX_DESCRIPTORS, len(self._fds), "shared buffers")
        except InputError:
            self._fds.extend(fd for _, fds in frames for fd in fds)
            raise
        return frames

    def read_some(self) -> list[Frame]:
        """Reads from a blocking socket until at least one frame is complete."""
        while not (frames := self.read()):
            pass
        return frames

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())

    def _complete_frames(self) -> Iterator[Frame]:
        while len(self._buffer) >= _HEADER.size:
            length, count = _HEADER.unpack_from(self._buffer)
            check_limit("MAX_MESSAGE_BYTES", MAX_MESSAGE_BYTES, length, "bytes in a message")
            if count > len(self._fds):
                raise InputError("a message counts descriptors that were not passed")
            end = _HEADER.size + length
            if len(self._buffer) < end:
                return
            body = bytes(self._buffer[_HEADER.size : end])
            del self._buffer[:end]
            if body:
                yield body, [self._fds.popleft() for _ in range(count)]


class FrameWriter:
    """Writes to a blocking socket. Any number of threads may share it."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._lock = threading.Lock()

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        writes = list(packets(message, fds))
        with self._lock:
            write_packets(self._socket, writes)


def write_packets(sock: socket.socket, writes: list[Frame]) -> None:
    """Writes one message's `packets` to a blocking socket, which the caller has to itself."""
    try:
        for data, passed in writes:
            if passed:
                _send_descriptors(sock, data, passed)
            else:
                sock.sendall(data, socket.MSG_NOSIGNAL)
    except OSError:
        # Part of a frame may have been sent, so the stream cannot be used again.
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
        raise


def _send_descriptors(sock: socket.socket, data: bytes, fds: list[int]) -> None:
    until = time.monotonic() + (sock.gettimeout() or _IN_TRANSIT_SECONDS)
    while True:
        try:
            socket.send_fds(sock, [data], fds)
            return
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS or time.monotonic() > until:
                raise
        time.sleep(IN_TRANSIT_PAUSE)
