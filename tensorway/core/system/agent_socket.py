"""The default place of an agent's Unix socket, where it listens and `connect` looks."""

import os
import stat
import tempfile
from pathlib import Path

from tensorway.core.errors import InputError


def socket_folder() -> Path:
    """Return this user's folder of sockets.

    Another user could have made a folder of that name first, so its owner and mode are checked.
    """
    folder = Path(tempfile.gettempdir(), f"tensorway-{os.getuid()}")
    if os.path.lexists(folder):
        found = folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
            raise InputError(f"{folder} is not this user's private folder: name a socket")
    return folder


def default_socket(node: str) -> Path:
    folder = socket_folder()
    folder.mkdir(mode=0o700, exist_ok=True)
    return socket_folder() / f"{node[:64]}.sock"
