"""Host memory that other processes can map, as memfds.

The client allocates a buffer and passes its descriptor over a Unix socket. The receiver checks it
with `check_descriptor` before mapping it. A memfd has no path, so a crash leaves no file behind.
"""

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
    """A mapped memfd. It is closed when the last array over it is collected."""

    fd: int
    address: int

    @classmethod
    def allocate(cls, size: int, *, sparse: bool = False) -> "SharedBuffer":
        """Allocate `size` bytes, filled with zeros.

        Unless `sparse`, the pages are faulted in now, because that is far slower than a copy and
        would otherwise delay the first one.
        """
        size = max(size, 1)
        if size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
            raise InputError(f"{size:,} bytes of shared memory is more than this machine has")
        try:
            fd = linux.memfd_create("tensorway", linux.MFD_CLOEXEC | linux.MFD_ALLOW_SEALING)
            try:
                os.ftruncate(fd, size)
                # Forbid shrinking, which would kill a worker that had mapped it with SIGBUS.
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
        _raise_descriptor_limit(fd)
        with _live_lock:
            _live.add(buffer)
        return buffer

    def array(self) -> NDArray[np.uint8]:
        return np.frombuffer(self, np.uint8)


def shared_buffers() -> list[SharedBuffer]:
    """Return this process's live buffers, sorted by address."""
    with _live_lock:
        return sorted(_live, key=lambda buffer: buffer.address)


def populate(address: int, size: int) -> None:
    """Fault pages in, without holding the GIL. Before Linux 5.14 this does nothing."""
    within_page = address % mmap.PAGESIZE  # madvise needs the address of a page's start
    address, size = address - within_page, size + within_page
    _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), linux.MADV_POPULATE_WRITE)


def _raise_descriptor_limit(fd: int) -> None:
    """Double the limit on open files once half is used, so that the user's code keeps enough.

    Each buffer takes two descriptors: its own, and the duplicate that mmap keeps.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if fd > soft // 2 > 0:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * soft, hard), hard))


def check_descriptor(fd: int, size: int) -> None:
    """Raise unless `fd` is a memfd that holds at least `size` bytes and cannot shrink."""
    seals = 0
    with contextlib.suppress(OSError):
        seals = fcntl.fcntl(fd, linux.F_GET_SEALS)
    if not seals & linux.F_SEAL_SHRINK:
        raise InputError("shared memory must be a memfd that is sealed against shrinking")
    if not 0 < size <= os.fstat(fd).st_size:
        raise InputError(f"a segment claims {size:,} bytes but has {os.fstat(fd).st_size:,}")
