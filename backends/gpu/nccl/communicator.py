"""A non-blocking NCCL communicator of two ranks, through CuPy. Rank 0 sends and rank 1 receives.

Each GPU pair has one. NCCL runs a communicator's groups one after another, so one communicator for
both directions would carry only one of them at a time. No call may wait for the peer, because the
peer may be dead.
"""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from tensorway.backends.gpu.nccl.settings import FORCED_SETTINGS
from tensorway.core.errors import TensorwayError
from tensorway.memory.cuda_driver import INSTALL_HINT

UNIQUE_ID_BYTES = 128
OLDEST_NCCL = 21801
# Older versions keep unfinished work in the calling thread's own storage, which has room for only
# one operation.
RECOMMENDED_NCCL = 22703
_IN_PROGRESS = 7
# NCCL forbids parallel calls on one GPU's communicators. A worker's threads hold this to call it.
NCCL_LOCK = threading.Lock()


class NcclError(TensorwayError):
    """NCCL has failed, and the communicator cannot be used again."""


@functools.cache
def load_nccl() -> Any:
    """Returns `cupy.cuda.nccl`, with the settings that every worker must have."""
    os.environ.update(FORCED_SETTINGS)
    # An inherited NCCL_COMM_ID would make every pair meet at the same address.
    os.environ.pop("NCCL_COMM_ID", None)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from cupy.cuda import nccl
    except ImportError as error:
        raise NcclError(f"cannot import CuPy ({error}): {INSTALL_HINT}") from None
    if not nccl.available:
        raise NcclError(f"CuPy cannot load NCCL: {INSTALL_HINT}")
    if (version := nccl.get_version()) < OLDEST_NCCL:
        raise NcclError(f"NCCL {version} is older than {OLDEST_NCCL}: {INSTALL_HINT}")
    return nccl


def make_unique_id() -> bytes:
    nccl = load_nccl()
    try:
        unique_id: bytes = nccl.get_unique_id()
    except nccl.NcclError as error:
        raise NcclError(f"{error}; NCCL_DEBUG=WARN shows why") from None
    return unique_id


class Communicator:
    """After `join` or `post`, call only `is_idle` or `abort` until `is_idle` returns True.

    Always end it with `abort`. If it is left to the garbage collector, CuPy waits for the peer.
    """

    def __init__(self, is_sender: bool) -> None:
        self._nccl = load_nccl()
        self._rank = 0 if is_sender else 1
        # Creation and `__init__` are split, because NCCL's "in progress" makes `__init__` raise,
        # and a normal construction would then destroy the communicator.
        self._handle = self._nccl.NcclCommunicator.__new__(self._nccl.NcclCommunicator)
        self._operation = self._handle.send if is_sender else self._handle.recv

    def join(self, unique_id: bytes) -> None:
        self._succeeds(self._handle.__init__, 2, unique_id, self._rank)

    def post(self, buffers: Sequence[tuple[int, int]], stream: int) -> None:
        """Posts one group of sends or receives, with an (address, size) for each.

        The group is on the CUDA stream only once `is_idle` returns True.
        """
        self._succeeds(self._post, buffers, stream)

    def _post(self, buffers: Sequence[tuple[int, int]], stream: int) -> None:
        nccl, peer = self._nccl, 1 - self._rank
        nccl.groupStart()
        try:
            for address, size in buffers:
                self._operation(address, size, nccl.NCCL_UINT8, peer, stream)
        except BaseException:
            with contextlib.suppress(KeyError, nccl.NcclError):
                nccl.groupEnd()
            raise
        nccl.groupEnd()

    def is_idle(self) -> bool:
        """Whether the last call has taken effect. Raises NcclError if it failed meanwhile."""
        return self._succeeds(self._handle.check_async_error)

    def _succeeds(self, function: Callable[..., object], *arguments: object) -> bool:
        """Calls NCCL, and returns False if it answers "in progress"."""
        try:
            function(*arguments)
        except KeyError as error:  # how CuPy reports a status that it has no name for
            if error.args != (_IN_PROGRESS,):
                raise NcclError(f"NCCL failed with status {error}") from None
            return False
        except self._nccl.NcclError as error:
            if error.status != _IN_PROGRESS:
                raise NcclError(f"{error}; NCCL_DEBUG=WARN shows why") from None
            return False
        return True

    def abort(self) -> None:
        """It may block, or never return, so a worker leaves it to the `Aborter`."""
        self._handle.abort()
