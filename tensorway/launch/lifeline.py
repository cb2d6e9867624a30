"""A daemon's tie to the process that started it: it reports ready, and never outlives it.

PR_SET_PDEATHSIG would not do: it fires when the starting *thread* ends.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import threading
import time

VARIABLE = "TENSORWAY_LIFELINE"
_GRACE_SECONDS = 3.0


class Lifeline:
    """Does nothing in a daemon that was started by hand."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        if VARIABLE in os.environ:
            terms = json.loads(os.environ.pop(VARIABLE))
            self._socket = socket.socket(fileno=terms["fd"])
            self._socket.set_inheritable(False)
            arguments = (terms["parent"], terms["scratch"])
            threading.Thread(target=self._watch, args=arguments, daemon=True).start()

    def ready(self, where: object) -> None:
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.sendall(os.fsencode(f"{where}\n"))

    def _watch(self, parent: int, scratch: str | None) -> None:
        assert self._socket is not None
        hung_up = select.poll()
        hung_up.register(self._socket, select.POLLIN)
        # The parent's forked children keep its end open, so its pid is watched too.
        while not hung_up.poll(250) and os.getppid() == parent:
            pass
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        os.killpg(os.getpid(), signal.SIGKILL)
