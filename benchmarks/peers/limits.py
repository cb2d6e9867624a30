"""The machine's limits for bytes that have no layout: memcpy and raw TCP."""

import contextlib
import ctypes
import functools
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tensorway.backends.host.copiers import MAX_COPIERS
from tensorway.backends.tcp.sockets import tune_loopback
from tensorway.memory.memfd import SharedBuffer

THREADS = min(len(os.sched_getaffinity(0)), MAX_COPIERS)
_STREAM_COUNTS = (1, 2, 4, 8)


def _memory(size: int) -> np.ndarray:
    """Returns shared memory whose pages are already touched, as Tensorway's are."""
    array = SharedBuffer.allocate(size).array()
    array[:] = 1
    return array


@contextlib.contextmanager
def memcpy(sizes: Sequence[int]) -> Iterator[Callable[[], object]]:
    """Yields a function that does one memcpy a size, on as many threads as Tensorway uses."""
    source, destination = _memory(sum(sizes)), _memory(sum(sizes))
    shares: list[list[tuple[int, int, int]]] = [[] for _ in range(THREADS)]
    loads, offset = [0] * THREADS, 0
    for size in sorted(sizes, reverse=True):
        least = loads.index(min(loads))
        shares[least].append((destination.ctypes.data + offset, source.ctypes.data + offset, size))
        loads[least] += size
        offset += size

    def copy(share: list[tuple[int, int, int]]) -> None:
        for arguments in share:
            ctypes.memmove(*arguments)

    with ThreadPoolExecutor(THREADS) as pool:
        yield lambda: list(pool.map(copy, shares))


@contextlib.contextmanager
def raw_tcp(size: int) -> Iterator[dict[str, Callable[[], None]]]:
    """Yields functions that send one buffer over loopback, with one system call at each end.

    There are two for each number of streams: one with the system's socket options, and one with
    Tensorway's.
    """
    source, destination = _memory(size), _memory(size)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        pool = stack.enter_context(ThreadPoolExecutor(2 * max(_STREAM_COUNTS)))
        senders, receivers = [], []
        most = max(_STREAM_COUNTS)
        for _ in range(2 * most):
            senders.append(stack.enter_context(socket.create_connection(server.getsockname())))
            senders[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            receivers.append(stack.enter_context(server.accept()[0]))
        for connection in senders[most:] + receivers[most:]:
            tune_loopback(connection)

        def receive(connection: socket.socket, part: np.ndarray) -> None:
            while len(part):
                part = part[connection.recv_into(part, 0, socket.MSG_WAITALL) :]

        def transfer(streams: int, first: int) -> None:
            sent = pool.map(socket.socket.sendall, senders[first:], np.array_split(source, streams))
            list(pool.map(receive, receivers[first:], np.array_split(destination, streams)))
            list(sent)

        yield {
            f"{count} streams{options}": functools.partial(transfer, count, first)
            for count in _STREAM_COUNTS
            for options, first in (("", 0), (", our options", most))
        }
