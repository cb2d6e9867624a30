"""Writing a folder's files whole or not at all."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.system import linux
from tensorway.core.units import format_size
from tensorway.formats.checkpoints.data_dir import DataDir


def check_output(path: str, data_dir: DataDir, names: Iterable[str], size: int) -> None:
    """Refuses now what `Output` would refuse later, and creates nothing."""
    real = data_dir.resolve(path)
    nearest = next(folder for folder in (real, *real.parents) if os.path.lexists(folder))
    if not os.path.isdir(nearest):
        raise InputError(f"cannot save to {path}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot save to {path}: {nearest} is not writable")
    if any(len(os.fsencode(part)) > 255 for part in real.parts):
        raise InputError(f"cannot save to {path}: a name in it is too long")
    for name in names:
        if os.path.isdir(real / name) and not os.path.islink(real / name):
            raise InputError(f"cannot save to {path}: {name} there is a folder")
    usage = shutil.disk_usage(nearest)
    # File systems that keep no count report a total of zero.
    if usage.total and usage.free < size:
        raise TensorwayError(
            f"cannot save to {path}: no space left on its disk, which has "
            f"{format_size(usage.free)} free for {format_size(size)}"
        )


class Output:
    """Files are written with no name, and replace earlier ones only at `commit`.

    Where the file system has no nameless files they have hidden names, which `close` removes.
    """

    def __init__(self, path: str, data_dir: DataDir) -> None:
        self._path = path
        self._nameless: dict[str, int] = {}
        self._hidden: dict[str, str] = {}
        real = data_dir.resolve(path)
        self._made = list(takewhile(lambda f: not os.path.lexists(f), (real, *real.parents)))
        with self._explained(""):
            real.mkdir(parents=True, exist_ok=True)
        self._folder = data_dir.open_folder(path)

    def write(self, name: str, parts: Iterable[Any]) -> None:
        """`parts` are buffers of bytes."""
        with self._explained(name), open(self._create(name), "wb") as file:
            for part in parts:
                file.write(part)
            file.flush()
            os.fsync(file.fileno())

    def commit(self) -> None:
        folder = self._folder
        # Linking can still find the disk full, so all are linked before any is renamed.
        for name, fd in self._nameless.items():
            with self._explained(name):
                os.link(f"/proc/self/fd/{fd}", self._hide(name), dst_dir_fd=folder)
        for name, hidden in self._hidden.items():
            with self._explained(name):
                os.replace(hidden, name, src_dir_fd=folder, dst_dir_fd=folder)
        self._hidden.clear()
        with contextlib.suppress(OSError):
            os.fsync(folder)

    def remove(self, name: str) -> None:
        with self._explained(name), contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._folder)

    def close(self) -> None:
        for hidden in self._hidden.values():
            with contextlib.suppress(OSError):
                os.unlink(hidden, dir_fd=self._folder)
        for fd in (*self._nameless.values(), self._folder):
            os.close(fd)
        for folder in self._made:
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _create(self, name: str) -> int:
        try:
            fd = os.open(".", linux.O_TMPFILE | os.O_WRONLY, 0o666, dir_fd=self._folder)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL):
                raise
            flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY
            return os.open(self._hide(name), flags, 0o666, dir_fd=self._folder)
        self._nameless[name] = fd
        return os.dup(fd)

    def _hide(self, name: str) -> str:
        self._hidden[name] = f".{name}.{secrets.token_hex(6)}.partial"
        return self._hidden[name]

    @contextlib.contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            target = os.path.join(self._path, name)
            raise TensorwayError(f"cannot write {target}: {error.strerror}") from None
