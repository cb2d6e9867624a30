"""Runs functions in another process, which has an environment of its own.

The doubles, CUDA_VISIBLE_DEVICES and NCCL's settings all hold for a whole process, and CUDA IPC
works only between two. So pytest's own process never touches a GPU.
"""

import copyreg
import itertools
import os
import socket
import subprocess
import sys
import threading
import traceback
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import NamedTuple

from rigs.doubles import ROOT
from rigs.gpu.forks import Forked
from tensorway.core.errors import LinkError

TIMEOUT = 120

copyreg.pickle(LinkError, lambda error: (LinkError, (str(error), error.node)))


class _Reply(NamedTuple):
    number: int


class Remote:
    """A `Future` among the arguments arrives as a function that completes it."""

    def __init__(self, environment):
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = _start(theirs.fileno(), environment)
        self._connection = Connection(ours.detach())
        self._futures, self._numbers, self._lock = {}, itertools.count(), threading.Lock()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def start(self, function, *arguments):
        result = Future()
        sent = [self._reply(each) if isinstance(each, Future) else each for each in arguments]
        with self._lock:
            self._connection.send((self._reply(result), function, sent))
        return result

    def call(self, function, *arguments):
        return self.start(function, *arguments).result(TIMEOUT)

    def close(self):
        self.process.kill()
        self.process.wait()
        self._reader.join()
        self._connection.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _reply(self, future):
        number = next(self._numbers)
        self._futures[number] = future
        return _Reply(number)

    def _read(self):
        try:
            while True:
                number, value, error = self._connection.recv()
                future = self._futures.pop(number)
                future.set_exception(error) if error else future.set_result(value)
        except (EOFError, OSError):
            for future in list(self._futures.values()):
                future.set_exception(ChildProcessError("the process has ended"))


def _start(descriptor, environment):
    whole = os.environ | environment
    if "LD_PRELOAD" in environment:  # the doubles
        return Forked(f"{__name__}:_serve", descriptor, whole)
    code = f"from {__name__} import _serve; _serve({descriptor})"
    return subprocess.Popen(
        [sys.executable, "-c", code], cwd=ROOT, env=whole, pass_fds=[descriptor]
    )


def _serve(descriptor):
    connection, lock = Connection(descriptor), threading.Lock()

    def answer(reply, value=None, error=None):
        with lock:
            connection.send((reply.number, value, error))

    def received(argument):
        if isinstance(argument, _Reply):
            return lambda value: answer(argument, value)
        return argument

    while True:
        try:
            reply, function, arguments = connection.recv()
        except EOFError:
            os._exit(0)
        try:
            answer(reply, function(*map(received, arguments)))
        except Exception as error:
            error.add_note(traceback.format_exc())
            answer(reply, error=error)
        except BaseException:  # pytest's own failures cannot be pickled
            answer(reply, error=AssertionError(traceback.format_exc()))
