"""A non-blocking NCCL communicator of two ranks, through CuPy. Rank 0 sends and rank 1 receives."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from tensorway.core.errors import TensorwayError
from tensorway.memory.cuda_driver import INSTALL_HINT

UNIQUE_ID_BYTES = 128
OLDEST_NCCL = 21801
# Before it, work in progress lives in its calling thread's own storage, one piece to a thread.
RECOMMENDED_NCCL = 22703
_IN_PROGRESS = 7


class NcclError(TensorwayError):
    """The communicator is of no more use."""


@functools.cache
def load_nccl() -> Any:
    """`cupy.cuda.nccl`, set up so that no call waits for a peer."""
    # CuPy has no argument for this. And an inherited id would send every pair to one address.
    os.environ["NCCL_COMM_BLOCKING"] = "0"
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
    """After `join` or `post`, nothing else may be asked of it until `is_idle`.

    It must end with `abort`: left to the collector, CuPy would wait for the peer.
    """

    def __init__(self, is_sender: bool) -> None:
        self._nccl = load_nccl()
        self.rank = 0 if is_sender else 1
        # The plain constructor would destroy it on being told "in progress".
        self._handle = self._nccl.NcclCommunicator.__new__(self._nccl.NcclCommunicator)
        self._operation = self._handle.send if is_sender else self._handle.recv

    def join(self, unique_id: bytes) -> None:
        self._succeeds(self._handle.__init__, 2, unique_id, self.rank)

    def post(self, buffers: Sequence[tuple[int, int]], stream: int) -> None:
        """One group of sends or receives, each (address, size). It is on the stream once idle."""
        self._succeeds(self._post, buffers, stream)

    def _post(self, buffers: Sequence[tuple[int, int]], stream: int) -> None:
        nccl, peer = self._nccl, 1 - self.rank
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
        """Raises what went wrong in the background, if anything did."""
        return self._succeeds(self._handle.check_async_error)

    def _succeeds(self, function: Callable[..., object], *arguments: object) -> bool:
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

    def abort(self, bind: Callable[[], None]) -> threading.Thread:
        """The last call. It has its own thread, because NCCL's abort may never return."""

        def run() -> None:
            bind()
            self._handle.abort()

        thread = threading.Thread(target=run, name="nccl-abort", daemon=True)
        thread.start()
        return thread
