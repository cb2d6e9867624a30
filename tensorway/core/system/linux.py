"""The Linux calls and constants that some builds of Python leave out.

Python offers only what was in the headers of the machine that built it, and conda and uv build
theirs on old systems. So we take these from here on every Python, even one that has its own.
The numbers belong to the kernel's interface, and are the same on x86-64 and aarch64.
"""

import ctypes
import os

MFD_CLOEXEC = 1
MFD_ALLOW_SEALING = 2

F_ADD_SEALS = 1033
F_GET_SEALS = 1034
F_SEAL_SHRINK = 2
F_SEAL_WRITE = 8

MADV_HUGEPAGE = 14
MADV_POPULATE_READ = 22
MADV_POPULATE_WRITE = 23
MAP_NORESERVE = 0x4000

# It includes O_DIRECTORY, whose number does differ between processors.
O_TMPFILE = 0o20000000 | os.O_DIRECTORY

TCP_USER_TIMEOUT = 18
TCP_NOTSENT_LOWAT = 25
# Every Python has a SOMAXCONN, but one that was built with old headers says 128.
SOMAXCONN = 4096

_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str, flags: int) -> int:
    """Like `os.memfd_create`. The C library that we run on must have it: glibc 2.27 or later."""
    fd: int = _libc.memfd_create(os.fsencode(name), ctypes.c_uint(flags))
    if fd < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return fd
