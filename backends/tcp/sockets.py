"""Socket options and waits for data connections, and how to tell a dead peer from a slow one."""

import contextlib
import math
import select
import socket
import struct
import time
from collections.abc import Callable

from tensorway.core.system import linux
from tensorway.core.system.address import is_loopback

_CHECK_SECONDS = 0.05
# The limit on bytes that wait in a socket to be sent. A longer queue would fall out of the
# processor's cache. It does not limit the bytes in flight on the network.
_UNSENT_BYTES = 1 << 20
_LOOPBACK_BUFFER = 512 << 10
_TCP_INFO = struct.Struct("2xBB52xI")  # retransmits, probes, milliseconds since the last ack

AbortCheck = Callable[[], object]  # is called during a wait, and raises to end it


def tune(connection: socket.socket, timeout: float, peer_host: str) -> None:
    """Sets a connection to break when the peer's machine acknowledges nothing for `timeout`."""
    half = min(max(1, math.floor(timeout / 2)), 127)
    connection.setblocking(False)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, half),
        (socket.TCP_KEEPINTVL, 1),
        (socket.TCP_KEEPCNT, max(half, 2)),
        (linux.TCP_USER_TIMEOUT, math.ceil(timeout * 1000)),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    if is_loopback(peer_host):
        tune_loopback(connection)


def tune_loopback(connection: socket.socket) -> None:
    """Tunes a connection inside one machine, where there is no network delay to cover.

    Small buffers stay in the processor's cache. Reno is chosen because it does not pace its
    packets, which would only cost time here.
    """
    for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
        connection.setsockopt(socket.SOL_SOCKET, option, _LOOPBACK_BUFFER)
    with contextlib.suppress(OSError):  # the system may allow no other algorithm
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def tune_sender(connection: socket.socket) -> None:
    """Tunes a connection that sends chunks, and turns TCP_USER_TIMEOUT off.

    That timeout also breaks a connection whose peer is alive but has not yet begun to read, which
    is normal here. The sender calls `is_unanswered` instead.
    """
    connection.setsockopt(socket.IPPROTO_TCP, linux.TCP_USER_TIMEOUT, 0)
    connection.setsockopt(socket.IPPROTO_TCP, linux.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)


def is_unanswered(connection: socket.socket, timeout: float) -> bool:
    """Whether the system is retrying and the peer's machine has been silent for `timeout`."""
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    retransmits, probes, silence = _TCP_INFO.unpack(info)
    return bool((retransmits > 0 or probes > 1) and silence > timeout * 1000)


def has_ended(connection: socket.socket) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLRDHUP)
    return bool(poller.poll(0))


def reset(connection: socket.socket) -> None:
    """Closes a connection at once, and drops whatever has not been sent."""
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def wait_for(connection: socket.socket, event: int, deadline: float, check: AbortCheck) -> None:
    poller = select.poll()
    poller.register(connection, event)
    while not poller.poll(1000 * max(0.0, min(_CHECK_SECONDS, deadline - time.monotonic()))):
        check()
        if time.monotonic() >= deadline:
            raise TimeoutError("no answer in time")


def read_exactly(connection: socket.socket, size: int, deadline: float, check: AbortCheck) -> bytes:
    data = b""
    while len(data) < size:
        try:
            more = connection.recv(size - len(data))
        except BlockingIOError:
            wait_for(connection, select.POLLIN, deadline, check)
            continue
        if not more:
            raise ConnectionError("it closed the connection")
        data += more
    return data
