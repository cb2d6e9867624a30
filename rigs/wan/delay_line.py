"""A cable with delay: `delay_line.py FIRST SECOND SECONDS` joins two new tap devices.

Not every kernel has netem, and a TCP proxy would hide the limits of TCP's windows. It prints a line
once the devices exist. Each line of its input is a new delay, and it ends when its input does.
"""

import contextlib
import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

_TUNSETIFF, _IFF_TAP, _IFF_NO_PI = 0x400454CA, 0x2, 0x1000


def open_tap(name):
    fd = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(fd, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TAP | _IFF_NO_PI))
    return fd


def carry(first, second, delay):
    other, in_flight = {first: second, second: first}, deque()
    while True:
        wait = max(in_flight[0][0] - time.monotonic(), 0) if in_flight else None
        for fd in select.select([first, second, sys.stdin], [], [], wait)[0]:
            if fd is sys.stdin:
                if not (line := sys.stdin.readline()):
                    return
                delay = float(line)
                continue
            with contextlib.suppress(BlockingIOError):
                for _ in range(64):
                    in_flight.append((time.monotonic() + delay, other[fd], os.read(fd, 65536)))
        while in_flight and in_flight[0][0] <= time.monotonic():
            with contextlib.suppress(OSError):  # A device that is down loses its frames.
                os.write(*in_flight.popleft()[1:])


if __name__ == "__main__":
    taps = list(map(open_tap, sys.argv[1:3]))
    print(flush=True)
    carry(*taps, float(sys.argv[3]))
