"""Reserves a TCP port and makes a temporary folder for daemons that are about to start."""

import os
import socket
import tempfile
from pathlib import Path

from tensorway.core.system.address import family_of

StrPath = str | os.PathLike[str]


def reserve_port(host: str) -> socket.socket:
    """Returns a socket that holds a free port by being bound to it, without listening.

    The kernel gives that port to nobody else, but the coordinator can still listen on it. Its
    address is therefore known before it starts, so agents can start at the same time, and it stays
    the same across a restart.
    """
    holder = socket.socket(family_of(host))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    return holder


def make_scratch() -> Path:
    # The folder will hold Unix sockets, and the whole path of one must fit in 108 bytes.
    short = len(os.fsencode(tempfile.gettempdir())) <= 70
    return Path(tempfile.mkdtemp(prefix="tensorway-", dir=None if short else "/tmp"))
