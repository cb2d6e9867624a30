"""Reads tensors from a safetensors file, a model folder, or a folder of rank files.

Agents use it to load a job's source, and `plan --cluster` to learn the tensors' shapes. Files that
contradict each other are refused when the checkpoint is opened.
"""

import json
import threading
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tensorway.core.errors import InputError, TensorwayError, listed
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.layout import Holding, RankLayout
from tensorway.formats.boxes import overlap, within
from tensorway.formats.checkpoints.data_dir import DataDir
from tensorway.formats.checkpoints.files import StoredFile, Strided
from tensorway.formats.checkpoints.folders import Folder, locate, read_small
from tensorway.formats.checkpoints.rank_files import RANK_FILE, parse_rank
from tensorway.formats.checkpoints.safetensors import MAX_HEADER_BYTES, Header, read_header

_MODEL_FILE = "model.safetensors"
_INDEX = ".safetensors.index.json"


class _OpenFile(NamedTuple):
    header: Header
    file: StoredFile


class Checkpoint:
    """Reads only headers at first. A file is fetched and opened when `read` first needs it."""

    def __init__(self, path: str, data_dir: DataDir) -> None:
        self.save_id = ""
        self._folder, name = locate(path, data_dir)
        self._tensors: dict[str, Holding] = {}
        self._file_of_box: dict[str, dict[Box, str]] = {}
        self._headers: dict[str, Header] = {}
        self._files: dict[str, _OpenFile] = {}
        self._stamps: dict[str, str] = {}
        self._opening_locks: dict[str, threading.Lock] = {}
        files = [name] if name else _choose_files(self._folder.names(), path)
        # The file or index from which the load starts.
        self.first_file = files[0]
        for file in files:
            if file.endswith(".json"):
                for part, names in _read_index(self._folder, file).items():
                    self._add_file(part, names)
            else:
                self._add_file(file)
        if not self._tensors:
            raise InputError(f"{path} holds no tensors")

    def stored(self) -> RankLayout:
        """Returns every tensor, with the boxes of it that these files hold."""
        return RankLayout.of(
            {
                name: replace(x, boxes=tuple(self._file_of_box[name]))
                for name, x in self._tensors.items()
            }
        )

    def read(self, name: str, box: Box, out: NDArray[Any]) -> None:
        """Copies one box of a tensor into `out`. Several threads may call it at once.

        `out` must have the box's extent. Its dtype may be any that has the tensor's element size.
        """
        for stored_box, file_name in self._file_of_box[name].items():
            if common := overlap(stored_box, box):
                with self._opening_locks.setdefault(file_name, threading.Lock()):
                    header, file = self._opened(file_name)
                place = Strided.row_major(
                    header.entries[name].start, stored_box.extent, out.itemsize
                )
                first = tuple(span.start for span in within(common, stored_box))
                # Without the ellipsis, indexing a scalar would give a copy.
                index: Any = (*within(common, box), ...)
                file.read_array(place.moved(first), out[index])

    def check_unchanged(self) -> None:
        """Call it after the last `read`, which may have met a file while it was being written."""
        for name, stamp in self._stamps.items():
            if self._folder.stamp(name) != stamp:
                raise self._changed(name)

    def _add_file(self, file: str, only: Collection[str] | None = None) -> None:
        """Notes the tensors of one file: all of them, or `only` those that an index lists."""
        label = self._folder.label(file)
        self._stamps[file] = self._folder.stamp(file)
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

    def _opened(self, name: str) -> _OpenFile:
        if name not in self._files:
            file = self._folder.open(name)
            header = read_header(file, self._folder.label(name))
            if _without_offsets(header) != _without_offsets(self._headers[name]):
                raise self._changed(name)
            self._files[name] = _OpenFile(header, file)
        return self._files[name]

    def _changed(self, name: str) -> TensorwayError:
        label = self._folder.label(name)
        return TensorwayError(f"{label} changed while the job ran: submit it again")


def _choose_files(names: list[str], path: str) -> list[str]:
    """Picks the files to load from a folder.

    As in transformers, the model's file or index wins over any other safetensors files beside it.
    """
    files = [name for name in names if name.endswith(".safetensors") and name[0] != "."]
    ranks = [name for name in files if RANK_FILE.fullmatch(name)]
    indexes = [name for name in names if name.endswith(_INDEX) and name[0] != "."]
    model = next((name for name in (_MODEL_FILE, f"model{_INDEX}") if name in names), None)
    if ranks and model:
        raise InputError(f"{path} holds both {model} and rank files: name the file to load")
    if model or ranks:
        return [model] if model else ranks
    if len(indexes or files) > 1:
        raise InputError(
            f"{path} holds {listed(indexes or files, 4)} and no model{_INDEX}: name the one to load"
        )
    if not (indexes or files):
        raise InputError(f"{path} holds no .safetensors file")
    if not indexes and "-of-" in files[0] and "00001-of-00001" not in files[0]:
        raise InputError(f"{path} holds only {files[0]}, one part of a model, and no index")
    return indexes or files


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
