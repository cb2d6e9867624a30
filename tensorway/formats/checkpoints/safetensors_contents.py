"""The tensors in a checkpoint's safetensors files, which are a model's files or rank files.

`Checkpoint` uses it. Files that contradict each other are refused when it is created.
"""

import json
from collections.abc import Collection
from dataclasses import replace

from tensorway.core.errors import InputError
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.layout import Holding
from tensorway.formats.checkpoints.files import StoredFile, Strided
from tensorway.formats.checkpoints.folders import Folder, WatchedFiles, read_small
from tensorway.formats.checkpoints.rank_files import RANK_FILE, parse_rank
from tensorway.formats.checkpoints.safetensors import MAX_HEADER_BYTES, Header, read_header


class SafetensorsContents:
    def __init__(self, files: WatchedFiles, names: list[str]) -> None:
        self.save_id = ""
        self._files = files
        self._folder = files.folder
        self._tensors: dict[str, Holding] = {}
        self._file_of_box: dict[str, dict[Box, str]] = {}
        self._headers: dict[str, Header] = {}
        # The hub describes a file without its offsets, so each header is read again from the file.
        self._full_headers: dict[str, Header] = {}
        for file in names:
            if file.endswith(".json"):
                for part, tensors in _read_index(self._folder, file).items():
                    self._add_file(part, tensors)
            else:
                self._add_file(file)
        self.tensors = {
            name: replace(tensor, boxes=tuple(self._file_of_box[name]))
            for name, tensor in self._tensors.items()
        }

    def find(self, name: str, box: Box) -> tuple[StoredFile, Strided]:
        file_name = self._file_of_box[name][box]
        file = self._files.open(file_name)
        if file_name not in self._full_headers:
            header = read_header(file, self._folder.label(file_name))
            if _without_offsets(header) != _without_offsets(self._headers[file_name]):
                raise self._files.changed(file_name)
            self._full_headers[file_name] = header
        entry = self._full_headers[file_name].entries[name]
        return file, Strided.row_major(entry.start, entry.shape, entry.dtype.itemsize)

    def _add_file(self, file: str, only: Collection[str] | None = None) -> None:
        """Notes the tensors of one file: all of them, or `only` those that an index lists."""
        label = self._folder.label(file)
        self._files.watch(file)
        header = self._folder.header(file)
        saved = parse_rank(header, label)
        if saved is None and RANK_FILE.fullmatch(file):
            raise InputError(
                f"{label} does not say where its shards lie: Tensorway did not save it"
            )
        if saved and self._headers and saved.save_id != self.save_id:
            first = self._folder.label(next(iter(self._headers)))
            raise InputError(f"{label} and {first} are from different saves")
        self.save_id = saved.save_id if saved else ""
        self._headers[file] = header
        for name in header.entries if only is None else only:
            if name not in header.entries:
                raise InputError(f"{label} lacks tensor {name!r}, which the index says it holds")
            dtype, shape, _ = header.entries[name]
            holding = saved.holdings[name] if saved else Holding(dtype, shape, (Box.whole(shape),))
            known = self._tensors.setdefault(name, holding)
            if known is not holding and not saved:
                raise InputError(f"tensor {name!r} is in {label} and in another file too")
            if (known.dtype, known.shape) != (holding.dtype, holding.shape):
                raise InputError(f"{label} gives {name!r} another shape or dtype than other ranks")
            self._file_of_box.setdefault(name, {}).setdefault(holding.boxes[0], file)


def _read_index(folder: Folder, name: str) -> dict[str, list[str]]:
    """Maps each file that the index names to the tensors in that file."""
    files: dict[str, list[str]] = {}
    try:
        weight_map = json.loads(read_small(folder, name, MAX_HEADER_BYTES))["weight_map"]
        for tensor, file in weight_map.items():
            if file.startswith("/") or ".." in file.split("/"):
                raise InputError(f"{folder.label(name)} points outside its folder, to {file!r}")
            files.setdefault(file, []).append(tensor)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(f"{folder.label(name)} is not an index with a weight_map") from None
    return files


def _without_offsets(header: Header) -> object:
    return header.metadata, {name: (x.dtype, x.shape) for name, x in header.entries.items()}
