"""Lets a daemon tell its parent that it is ready, and stops the daemon when the parent dies.

`Daemon` passes one end of a socket pair to its child. The `coordinator` and `agent` commands create
a `ParentWatch` on it before they do anything else. Linux's PR_SET_PDEATHSIG would not do, because
it fires when the *thread* that started the child ends.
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


class ParentWatch:
    """Watches the parent from a background thread. In a daemon started by hand, it does nothing."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        if VARIABLE in os.environ:
            settings = json.loads(os.environ.pop(VARIABLE))
            self._socket = socket.socket(fileno=settings["fd"])
            self._socket.set_inheritable(False)
            arguments = (settings["parent"], settings["scratch"])
            threading.Thread(target=self._watch, args=arguments, daemon=True).start()

    def ready(self, address: object) -> None:
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.sendall(os.fsencode(f"{address}\n"))

    def _watch(self, parent: int, scratch: str | None) -> None:
        assert self._socket is not None
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        # Processes that the parent forked keep its end of the socket open after it dies, so the
        # parent's pid is watched too.
        while not poller.poll(250) and os.getppid() == parent:
            pass
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        os.killpg(os.getpid(), signal.SIGKILL)
