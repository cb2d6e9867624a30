"""Listens on the Unix socket that local clients connect to.

`server` creates it. Only the user who runs the agent may connect, and the members of a group if one
is named.
"""

import asyncio
import contextlib
import errno
import grp
import logging
import os
import socket
import stat
import struct
from collections.abc import Callable
from pathlib import Path

from tensorway.core.errors import InputError

log = logging.getLogger(__name__)

_BACKLOG = 1024


class ClientListener:
    """Binds at once, so that a bad path is refused early. Clients wait until `accept` runs."""

    def __init__(self, path: Path, group: str | None) -> None:
        self.path = path
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            group_id = -1 if group is None else _group_id(group)
            _clear_stale(path)
            # Linux creates the file with the socket's mode, so setting the mode before binding
            # means that other users never have access.
            os.fchmod(self._socket.fileno(), 0o600)
            self._socket.bind(str(path))
            if group is not None:
                os.chown(path, -1, group_id)
                path.chmod(0o660)
            self._inode = path.stat().st_ino
        except OSError as error:
            self._socket.close()
            raise InputError(f"cannot listen on {path}: {error.strerror or error}") from None
        self._socket.listen(_BACKLOG)
        self._socket.setblocking(False)

    async def accept(self, admit: Callable[[socket.socket, int], None]) -> None:
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(self._socket)
            except OSError as error:
                log.warning("cannot accept a client: %s", error)
                await asyncio.sleep(0.1)
                continue
            credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            admit(sock, struct.unpack("3i", credentials)[0])

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self.path.stat().st_ino == self._inode:
                self.path.unlink()
        self._socket.close()


def _group_id(group: str) -> int:
    try:
        return int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise InputError(f"there is no group named {group!r}") from None


def _clear_stale(path: Path) -> None:
    """Removes a socket that a killed agent left behind. Refuses a live one, or any other file."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        return
    if not stat.S_ISSOCK(path.stat().st_mode):
        raise InputError(f"cannot listen on {path}: it exists, and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(str(path)) != errno.ECONNREFUSED:
            raise InputError(f"an agent is already running on the socket {path}")
    path.unlink()
