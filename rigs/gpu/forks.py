"""Starts processes on the doubles quickly, by forking a parent that has imported everything.

Importing CuPy and the backend takes over a second, and the tests start dozens of workers. The
parent must never touch a GPU.
"""

import atexit
import contextlib
import ctypes
import functools
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle

import psutil

from rigs import doubles

_IMPORTED = (
    "cuda.bindings.driver",
    "cupy.cuda.nccl",
    "tensorway.client",
    "tensorway.backends.gpu.backend",
    "rigs.gpu.platforms",
)
_TIMEOUT = 120
_lock = threading.Lock()


class Forked:
    """A child that calls the function named `entry` with a copy of `descriptor`.

    It has the few methods of `subprocess.Popen` that the tests use.
    """

    def __init__(self, entry, descriptor, environment):
        with _lock:
            parent = _parent()
            parent.send((entry, environment))
            send_handle(parent, descriptor, None)
            assert parent.poll(_TIMEOUT)
            self._process = psutil.Process(parent.recv())

    def send_signal(self, number):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.send_signal(number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def wait(self):
        self._process.wait(_TIMEOUT)

    def poll(self):
        """Returns None while it runs. It is not our own child, so its exit status is unknown."""
        return None if self._process.is_running() else "ended"


@functools.cache
def _parent():
    ours, theirs = socket.socketpair()
    with theirs:
        code = f"from rigs.gpu.forks import _serve; _serve({theirs.fileno()})"
        process = subprocess.Popen(
            [sys.executable, "-c", code],
            cwd=doubles.ROOT,
            env=os.environ | doubles.environment(),
            pass_fds=[theirs.fileno()],
        )
    atexit.register(lambda: (process.kill(), process.wait()))
    return Connection(ours.detach())


def _serve(descriptor):
    for name in _IMPORTED:
        __import__(name)
    assert not ctypes.CDLL(None).double_is_initialised()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    connection = Connection(descriptor)
    while True:
        try:
            entry, environment = connection.recv()
        except EOFError:
            os._exit(0)
        given = recv_handle(connection)
        if not (pid := os.fork()):
            connection.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.environ.clear()
            os.environ.update(environment)
            return pkgutil.resolve_name(entry)(given)
        os.close(given)
        connection.send(pid)
