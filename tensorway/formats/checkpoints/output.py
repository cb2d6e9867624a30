"""Writes files into a folder so that a failure leaves the earlier files whole.

Agents save jobs through it, and `plan --html` writes its page through it.
"""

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
    """Raises now if writing `size` bytes to these files would fail later. It creates nothing."""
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
    # A file system that does not track its free space reports a total of zero.
    if usage.total and usage.free < size:
        raise TensorwayError(
            f"cannot save to {path}: no space left on its disk, which has "
            f"{format_size(usage.free)} free for {format_size(size)}"
        )


class OutputFolder:
    """A folder's new files, which replace the earlier ones only at `commit`.

    Until then they have no names (O_TMPFILE), so even a killed process leaves nothing behind. On a
    file system without that feature they have hidden names. Always call `close`, which removes
    whatever was not committed.
    """

    def __init__(self, path: str, data_dir: DataDir) -> None:
        self._path = path
        self._data_dir = data_dir
        self._subfolders: dict[str, OutputFolder] = {}
        self._superseded: set[str] = set()
        self._unnamed_fds: dict[str, int] = {}
        self._hidden_names: dict[str, str] = {}
        real = data_dir.resolve(path)
        self._created_folders = list(
            takewhile(lambda f: not os.path.lexists(f), (real, *real.parents))
        )
        with self._translating_errors(""):
            real.mkdir(parents=True, exist_ok=True)
        self._folder = data_dir.open_folder(path)

    def write(self, name: str, parts: Iterable[Any]) -> None:
        """Writes a file from `parts`, which are buffers of bytes, and syncs it to disk."""
        subfolder, _, inside = name.rpartition("/")
        if subfolder:
            if subfolder not in self._subfolders:
                path = os.path.join(self._path, subfolder)
                self._subfolders[subfolder] = OutputFolder(path, self._data_dir)
            self._subfolders[subfolder].write(inside, parts)
            return
        with self._translating_errors(name), open(self._create(name), "wb") as file:
            for part in parts:
                file.write(part)
            file.flush()
            os.fsync(file.fileno())

    def supersede(self, names: Iterable[str]) -> None:
        """Has `commit` remove these earlier files, except those that a new file replaces."""
        self._superseded.update(names)

    def commit(self) -> None:
        """Names the files: those in subfolders, then the others in the order of their writing."""
        # Giving a file a name can fail on a full disk, so every file gets a hidden name before any
        # earlier file is replaced.
        outputs = (*self._subfolders.values(), self)
        for output in outputs:
            output._link_under_hidden_names()
        for output in outputs:
            output._replace_earlier_files()

    def remove(self, name: str) -> None:
        with self._translating_errors(name), contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._folder)

    def close(self) -> None:
        while self._subfolders:
            self._subfolders.popitem()[1].close()
        for hidden in self._hidden_names.values():
            with contextlib.suppress(OSError):
                os.unlink(hidden, dir_fd=self._folder)
        for fd in (*self._unnamed_fds.values(), self._folder):
            os.close(fd)
        for folder in self._created_folders:
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _link_under_hidden_names(self) -> None:
        for name, fd in self._unnamed_fds.items():
            with self._translating_errors(name):
                hidden = self._new_hidden_name(name)
                os.link(f"/proc/self/fd/{fd}", hidden, dst_dir_fd=self._folder)

    def _replace_earlier_files(self) -> None:
        folder = self._folder
        for name, hidden in self._hidden_names.items():
            with self._translating_errors(name):
                os.replace(hidden, name, src_dir_fd=folder, dst_dir_fd=folder)
        for name in self._superseded - self._hidden_names.keys():
            self.remove(name)
        self._hidden_names.clear()
        with contextlib.suppress(OSError):
            os.fsync(folder)

    def _create(self, name: str) -> int:
        try:
            fd = os.open(".", linux.O_TMPFILE | os.O_WRONLY, 0o666, dir_fd=self._folder)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL):
                raise
            flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY
            return os.open(self._new_hidden_name(name), flags, 0o666, dir_fd=self._folder)
        self._unnamed_fds[name] = fd
        return os.dup(fd)

    def _new_hidden_name(self, name: str) -> str:
        self._hidden_names[name] = f".{name}.{secrets.token_hex(6)}.partial"
        return self._hidden_names[name]

    @contextlib.contextmanager
    def _translating_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            target = os.path.join(self._path, name)
            raise TensorwayError(f"cannot write {target}: {error.strerror}") from None
