"""A port and a folder for daemons that are about to start."""

import os
import socket
import tempfile
from pathlib import Path

StrPath = str | os.PathLike[str]


def reserve_port(host: str) -> socket.socket:
    """Bound but not listening: nobody else is given the port, yet the coordinator may take it.

    So agents can start beside the coordinator, and it can come back on the same address.
    """
    holder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    return holder


def make_scratch() -> Path:
    # A socket's whole path must fit in 108 bytes.
    short = len(os.fsencode(tempfile.gettempdir())) <= 70
    return Path(tempfile.mkdtemp(prefix="tensorway-", dir=None if short else "/tmp"))
