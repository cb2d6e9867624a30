"""Starts a daemon's child processes, such as an agent's workers and the coordinator's planner.

The parent calls `start_child`, and the child calls `connect_to_parent`. They then share a socket
pair, and the kernel kills the child if the parent dies.
"""

import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

_PR_SET_PDEATHSIG = 1


def start_child(
    module: str, environment: Mapping[str, str] | None = None
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Run `python -m module`, and return the process and our end of its socket.

    The child is killed when the calling thread ends, so call this from a long-lived thread.
    """
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            # No child does linear algebra, and BLAS's threads would burn CPU time as they start.
            env={"OPENBLAS_NUM_THREADS": "1", **os.environ, **(environment or {})},
        )
    return process, ours


def connect_to_parent(argv: Sequence[str]) -> socket.socket:
    """Set up a process that `start_child` started, and return its end of the socket.

    The child ignores SIGINT and SIGTERM. Those may be sent to the whole process group, and the
    parent decides when its children stop.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # The parent may have died before the call above took effect.
    if os.getppid() != int(argv[2]):
        sys.exit()
    return socket.socket(fileno=int(argv[1]))
