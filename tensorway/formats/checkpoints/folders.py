"""One interface to a checkpoint's folder, whether it is on this node, the hub or a store."""

import os
import threading
from typing import Protocol

from tensorway.core.errors import InputError, TensorwayError
from tensorway.formats.checkpoints.data_dir import DataDir, is_url
from tensorway.formats.checkpoints.files import DiskFile, Stamp, StoredFile
from tensorway.formats.checkpoints.hub import SCHEME, HubFolder
from tensorway.formats.checkpoints.safetensors import Header, read_header
from tensorway.formats.checkpoints.stores import StoreFolder


class Folder(Protocol):
    # Whether every node sees the same stamp on a file. Copies on several disks differ in theirs.
    has_shared_stamps: bool

    def label(self, name: str) -> str:
        """Returns what error messages call this file."""

    def names(self, subfolder: str = "") -> list[str]: ...

    def open(self, name: str) -> StoredFile: ...

    def stamp(self, name: str) -> Stamp: ...

    def header(self, name: str) -> Header:
        """Reads a safetensors file's header, without fetching the rest of the file."""


class LocalFolder:
    has_shared_stamps = False

    def __init__(self, path: str, data_dir: DataDir) -> None:
        self._path = path
        self._data_dir = data_dir

    def label(self, name: str) -> str:
        return os.path.join(self._path, name)

    def names(self, subfolder: str = "") -> list[str]:
        return self._data_dir.names_in(self.label(subfolder).rstrip("/") or self._path or ".")

    def open(self, name: str) -> DiskFile:
        return DiskFile(self._data_dir.open_file(self.label(name)), self.label(name))

    def stamp(self, name: str) -> Stamp:
        with self._data_dir.open_file(self.label(name)) as file:
            status = os.fstat(file.fileno())
        return Stamp(status.st_size, str(status.st_mtime_ns))

    def header(self, name: str) -> Header:
        return read_header(self.open(name), self.label(name))


class WatchedFiles:
    """The files of one load. It opens each only once, and notices if any changes."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.stamps: dict[str, Stamp] = {}
        self._locks: dict[str, threading.Lock] = {}
        self._open: dict[str, StoredFile] = {}

    def watch(self, name: str) -> Stamp:
        """Call it before anything is read from the file."""
        self._locks[name] = threading.Lock()
        return self.stamps.setdefault(name, self.folder.stamp(name))

    def open(self, name: str) -> StoredFile:
        with self._locks[name]:
            if name not in self._open:
                file = self.folder.open(name)
                if self.stamps[name].size not in (None, file.size):
                    raise self.changed(name)
                self._open[name] = file
            return self._open[name]

    def check_unchanged(self) -> None:
        for name, stamp in self.stamps.items():
            if self.folder.stamp(name) != stamp:
                raise self.changed(name)

    def changed(self, name: str) -> TensorwayError:
        label = self.folder.label(name)
        return TensorwayError(f"{label} changed while the job ran: submit it again")


def locate(path: str, data_dir: DataDir, timeout: float | None) -> tuple[Folder, str | None]:
    """Returns the folder, with the file's name if `path` names a file and otherwise None."""
    if path.startswith(SCHEME):
        return HubFolder.locate(path, data_dir)
    if is_url(path):
        return StoreFolder.locate(path, data_dir, timeout)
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
