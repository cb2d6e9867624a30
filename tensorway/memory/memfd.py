"""Host memory that other processes can map. It has no name, so a crash leaves no file."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import resource
import threading
import weakref

import numpy as np
from numpy.typing import NDArray

from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.system import linux

_libc = ctypes.CDLL(None, use_errno=True)
_live: weakref.WeakSet["SharedBuffer"] = weakref.WeakSet()
_live_lock = threading.Lock()


class SharedBuffer(mmap.mmap):
    """A mapped memfd. Arrays made over it keep it alive; it goes when the last of them does."""

    fd: int
    address: int

    @classmethod
    def allocate(cls, size: int, *, sparse: bool = False) -> "SharedBuffer":
        """Zeroed. Unless `sparse`, faulted in now: a first touch is far slower than a copy."""
        size = max(size, 1)
        if size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
            raise InputError(f"{size:,} bytes of shared memory is more than this machine has")
        try:
            fd = linux.memfd_create("tensorway", linux.MFD_CLOEXEC | linux.MFD_ALLOW_SEALING)
            try:
                os.ftruncate(fd, size)
                # Were it to shrink, a worker that had mapped it would die of SIGBUS.
                fcntl.fcntl(fd, linux.F_ADD_SEALS, linux.F_SEAL_SHRINK)
                buffer = cls(fd, size)
            except BaseException:
                os.close(fd)
                raise
        except OSError as error:
            raise TensorwayError(f"cannot allocate {size:,} shared bytes: {error}") from None
        buffer.fd = fd
        buffer.address = buffer.array().ctypes.data
        weakref.finalize(buffer, os.close, fd)
        if not sparse:
            populate(buffer.address, size)
        _leave_room_above(fd)
        with _live_lock:
            _live.add(buffer)
        return buffer

    def array(self) -> NDArray[np.uint8]:
        return np.frombuffer(self, np.uint8)


def shared_buffers() -> list[SharedBuffer]:
    """This process's live buffers, by address."""
    with _live_lock:
        return sorted(_live, key=lambda buffer: buffer.address)


def populate(address: int, size: int) -> None:
    """Fault pages in, outside the GIL. Kernels before 5.14 refuse, and fault on first touch."""
    _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), linux.MADV_POPULATE_WRITE)


def _leave_room_above(fd: int) -> None:
    """A buffer takes two descriptors, and they must not be the ones that the user's code needs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if fd > soft // 2 > 0:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * soft, hard), hard))


def check_descriptor(fd: int, size: int) -> None:
    """Refuse anything but a memfd that holds `size` bytes and always will."""
    seals = 0
    with contextlib.suppress(OSError):
        seals = fcntl.fcntl(fd, linux.F_GET_SEALS)
    if not seals & linux.F_SEAL_SHRINK:
        raise InputError("shared memory must be a memfd that is sealed against shrinking")
    if not 0 < size <= os.fstat(fd).st_size:
        raise InputError(f"a segment claims {size:,} bytes but has {os.fstat(fd).st_size:,}")
