"""Socket options, and how a dead peer is told from a slow one."""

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
# Bytes that queue in a socket go cold in the cache. This does not limit those in flight.
_UNSENT_BYTES = 1 << 20
_LOOPBACK_BUFFER = 256 << 10
_TCP_INFO = struct.Struct("2xBB52xI")  # retransmits, probes, milliseconds since the last ack

Check = Callable[[], object]  # called during a wait; raises to end it


def tune(connection: socket.socket, timeout: float, peer_host: str) -> None:
    """A peer's machine that acknowledges nothing for `timeout` breaks the connection."""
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
    """Inside a machine nothing is in flight: pacing only costs time, and big buffers go cold."""
    for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
        connection.setsockopt(socket.SOL_SOCKET, option, _LOOPBACK_BUFFER)
    with contextlib.suppress(OSError):  # the system may allow no other algorithm
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def tune_sender(connection: socket.socket) -> None:
    """TCP_USER_TIMEOUT also ends a connection whose reader is alive but has not yet come to it.

    So the sender of chunks goes without, and asks `is_unanswered` instead.
    """
    connection.setsockopt(socket.IPPROTO_TCP, linux.TCP_USER_TIMEOUT, 0)
    connection.setsockopt(socket.IPPROTO_TCP, linux.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)


def is_unanswered(connection: socket.socket, timeout: float) -> bool:
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    retransmits, probes, silence = _TCP_INFO.unpack(info)
    return bool((retransmits > 0 or probes > 1) and silence > timeout * 1000)


def reset(connection: socket.socket) -> None:
    """Close, and drop whatever has not been sent."""
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def wait_for(connection: socket.socket, event: int, deadline: float, check: Check) -> None:
    poller = select.poll()
    poller.register(connection, event)
    while not poller.poll(1000 * max(0.0, min(_CHECK_SECONDS, deadline - time.monotonic()))):
        check()
        if time.monotonic() >= deadline:
            raise TimeoutError("no answer in time")


def read_exactly(connection: socket.socket, size: int, deadline: float, check: Check) -> bytes:
    data = b""
    while len(data) < size:
        wait_for(connection, select.POLLIN, deadline, check)
        if not (more := connection.recv(size - len(data))):
            raise ConnectionError("it closed the connection")
        data += more
    return data
