"""One interface to a checkpoint's folder, whether it is on this node or on a model hub."""

import os
from typing import Protocol

from tensorway.core.errors import InputError
from tensorway.formats.checkpoints.data_dir import DataDir
from tensorway.formats.checkpoints.files import DiskFile, StoredFile
from tensorway.formats.checkpoints.hub import SCHEME, HubFolder
from tensorway.formats.checkpoints.safetensors import Header, read_header


class Folder(Protocol):
    def label(self, name: str) -> str:
        """Returns what error messages call this file."""

    def names(self, subfolder: str = "") -> list[str]: ...

    def open(self, name: str) -> StoredFile: ...

    def stamp(self, name: str) -> str:
        """Returns text that changes whenever the file is written or replaced."""

    def header(self, name: str) -> Header:
        """Reads a safetensors file's header, without fetching the rest of the file."""


class LocalFolder:
    def __init__(self, path: str, data_dir: DataDir) -> None:
        self._path = path
        self._data_dir = data_dir

    def label(self, name: str) -> str:
        return os.path.join(self._path, name)

    def names(self, subfolder: str = "") -> list[str]:
        return self._data_dir.names_in(self.label(subfolder).rstrip("/") or self._path or ".")

    def open(self, name: str) -> DiskFile:
        return DiskFile(self._data_dir.open_file(self.label(name)), self.label(name))

    def stamp(self, name: str) -> str:
        with self._data_dir.open_file(self.label(name)) as file:
            status = os.fstat(file.fileno())
        return f"{status.st_size} {status.st_mtime_ns}"

    def header(self, name: str) -> Header:
        return read_header(self.open(name), self.label(name))


def locate(path: str, data_dir: DataDir) -> tuple[Folder, str | None]:
    """Returns the folder, with the file's name if `path` names a file and otherwise None."""
    if path.startswith(SCHEME):
        return HubFolder.locate(path)
    if os.path.isdir(data_dir.resolve(path)):
        return LocalFolder(path, data_dir), None
    data_dir.open_file(path).close()
    parent, name = os.path.split(path)
    return LocalFolder(parent, data_dir), name


def read_small(folder: Folder, name: str, most: int) -> bytes:
    """Reads a whole file, and refuses one of more than `most` bytes."""
    file = folder.open(name)
    if file.size > most:
        raise InputError(f"{folder.label(name)} is past the limit of {most:,} bytes")
    return file.read(0, file.size)
