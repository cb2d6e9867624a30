"""Measures how fast the network takes a connection's bytes, from the kernel's own counters.

The kernel counts the time in which a connection has bytes outstanding, and the part of it in which
the receiver was not reading. The rest is the network's. So a sender that waits for its own input,
or a receiver that is short of CPU, does not make a link look slow.
"""

import socket
import struct
from typing import NamedTuple

_TCP_INFO = struct.Struct("120xQ20xI8xQQQ")
_CLOCK_TICK = 0.004  # the kernel counts that time in ticks of about this many seconds
# TCP starts slowly, so a copy that lasts fewer round trips says nothing about the link.
_LEAST_ROUND_TRIPS = 20
# A trickle of small sends also keeps bytes outstanding, but each is delivered this much faster.
_TRICKLE = 8


class _Counters(NamedTuple):
    acknowledged: int
    round_trip_us: int
    latest_speed: int
    outstanding_us: int
    unread_us: int


class SendMeter:
    """Measures from when it is made, since a connection is reused by later runs."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._start = self._read()

    def speed(self) -> float | None:
        """Gives the bytes a second, or None if too little was sent to tell."""
        start, now = self._start, self._read()
        waited_us = (now.outstanding_us - start.outstanding_us) - (now.unread_us - start.unread_us)
        seconds = max(waited_us / 1e6, _CLOCK_TICK)
        if seconds < _LEAST_ROUND_TRIPS * now.round_trip_us / 1e6:
            return None
        speed = (now.acknowledged - start.acknowledged) / seconds
        return (now.latest_speed if now.latest_speed > _TRICKLE * speed else speed) or None

    def _read(self) -> _Counters:
        info = self._connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        # A kernel without these counters returns a shorter record.
        return _Counters(*_TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0")))
