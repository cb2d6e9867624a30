"""Tensors on disk: one file, a model folder with or without an index, or a folder of ranks."""

import json
import mmap
import threading
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorway.core.errors import InputError, TensorwayError, listed
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.layout import Holding, RankLayout
from tensorway.formats.boxes import overlap, within
from tensorway.formats.checkpoints.data_dir import DataDir
from tensorway.formats.checkpoints.folders import Folder, locate, read_small
from tensorway.formats.checkpoints.rank_files import RANK_FILE, parse_rank
from tensorway.formats.checkpoints.safetensors import MAX_HEADER_BYTES, Header, read_header

MODEL_FILE = "model.safetensors"
_INDEX = ".safetensors.index.json"


class _File(NamedTuple):
    header: Header
    memory: mmap.mmap


class Checkpoint:
    """Opening reads only headers. A file is fetched and mapped when `read` first needs it."""

    def __init__(self, path: str, data_dir: DataDir) -> None:
        self.save_id = ""
        self._folder, name = locate(path, data_dir)
        self._tensors: dict[str, Holding] = {}
        self._pieces: dict[str, dict[Box, str]] = {}
        self._headers: dict[str, Header] = {}
        self._files: dict[str, _File] = {}
        self._mapping = threading.Lock()
        for file in [name] if name else _choose(self._folder.names(), path):
            if file.endswith(".json"):
                for part, names in _read_index(self._folder, file).items():
                    self._add(part, names)
            else:
                self._add(file)
        if not self._tensors:
            raise InputError(f"{path} holds no tensors")

    def stored(self) -> RankLayout:
        """Each tensor, with the boxes of it that are in these files."""
        return RankLayout.of(
            {name: replace(x, boxes=tuple(self._pieces[name])) for name, x in self._tensors.items()}
        )

    def read(self, name: str, box: Box, out: NDArray[Any]) -> None:
        """`out` has the box's extent, and any dtype of the right width. Threads may overlap."""
        for piece, file_name in self._pieces[name].items():
            if common := overlap(piece, box):
                with self._mapping:
                    file = self._mapped(file_name)
                start = file.header.entries[name].start
                stored = np.ndarray(piece.extent, out.dtype, file.memory, start)
                out[within(common, box)] = stored[within(common, piece)]

    def _add(self, file: str, only: Collection[str] | None = None) -> None:
        label = self._folder.label(file)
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
            self._pieces.setdefault(name, {}).setdefault(holding.boxes[0], file)

    def _mapped(self, name: str) -> _File:
        if name not in self._files:
            label = self._folder.label(name)
            with self._folder.open(name) as file:
                header = read_header(file, label)
                if _described(header) != _described(self._headers[name]):
                    raise TensorwayError(f"{label} changed while the job ran: submit it again")
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._files[name] = _File(header, memory)
        return self._files[name]


def _choose(names: list[str], path: str) -> list[str]:
    """The model comes before stray files, as in transformers."""
    files = [name for name in names if name.endswith(".safetensors") and name[0] != "."]
    ranks = [name for name in files if RANK_FILE.fullmatch(name)]
    indexes = [name for name in names if name.endswith(_INDEX) and name[0] != "."]
    model = next((name for name in (MODEL_FILE, f"model{_INDEX}") if name in names), None)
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


def _described(header: Header) -> object:
    return header.metadata, {name: (x.dtype, x.shape) for name, x in header.entries.items()}
