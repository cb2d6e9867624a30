"""A daemon's child processes: joined to it by a socket, and never outliving it."""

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
    """The child is killed when the calling thread ends, so call from one that lasts."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            # No child does linear algebra, and a BLAS pool spins as it starts.
            env={"OPENBLAS_NUM_THREADS": "1", **os.environ, **(environment or {})},
        )
    return process, ours


def this_child(argv: Sequence[str]) -> socket.socket:
    """The other half of `start_child`. Signals to the process group are the parent's to act on."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(argv[2]):
        sys.exit()
    return socket.socket(fileno=int(argv[1]))
