"""Reads tensors from safetensors files, or from a folder of torch's distributed checkpoint.

Agents use it to load a job's source, and `plan --cluster` to learn the tensors' shapes.
"""

import hashlib
from typing import Any, Protocol

from numpy.typing import NDArray

from tensorway.core.errors import InputError, listed
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.layout import Holding, RankLayout
from tensorway.formats.boxes import overlap, within
from tensorway.formats.checkpoints.data_dir import DataDir
from tensorway.formats.checkpoints.distributed.contents import METADATA_FILE, DistributedContents
from tensorway.formats.checkpoints.files import StoredFile, Strided, short_spans
from tensorway.formats.checkpoints.folders import WatchedFiles, locate
from tensorway.formats.checkpoints.rank_files import RANK_FILE
from tensorway.formats.checkpoints.safetensors import PICKLED
from tensorway.formats.checkpoints.safetensors_contents import SafetensorsContents

_MODEL_FILE = "model.safetensors"
_INDEX = ".safetensors.index.json"
_PICKLED = (".bin", ".pt", ".pth", ".ckpt")


class Contents(Protocol):
    """What the files of one format hold."""

    # Each tensor, with the boxes of it that are stored.
    tensors: dict[str, Holding]
    # It is the same in all the files of one save, and empty if the files have none.
    save_id: str

    def find(self, name: str, box: Box) -> tuple[StoredFile, Strided]:
        """Returns where one of the stored boxes lies. Several threads may call it at once."""


class Checkpoint:
    """Reads only headers at first. A file is fetched and opened when `read` first needs it.

    `timeout` is the longest that the whole load may take, if the caller limits it.
    """

    def __init__(self, path: str, data_dir: DataDir, timeout: float | None = None) -> None:
        folder, name = locate(path, data_dir, timeout)
        names = [name] if name else _choose_files(folder.names(), path)
        # The file or index from which the load starts.
        self.first_file = names[0]
        self._files = WatchedFiles(folder)
        self._contents: Contents = (
            DistributedContents(self._files)
            if names == [METADATA_FILE]
            else SafetensorsContents(self._files, names)
        )
        if not self._contents.tensors:
            raise InputError(f"{path} holds no tensors")
        # Nodes that load one checkpoint together must agree on it.
        self.save_id = self._contents.save_id
        if folder.has_shared_stamps:
            self.save_id = hashlib.sha256(repr(self._files.stamps).encode()).hexdigest()

    def stored(self) -> RankLayout:
        """Returns every tensor, with the boxes of it that these files hold."""
        return RankLayout.of(self._contents.tensors)

    def read(self, name: str, box: Box, out: NDArray[Any]) -> None:
        """Copies one box of a tensor into `out`. Several threads may call it at once.

        `out` must have the box's extent. Its dtype may be any that has the tensor's element size.
        """
        for stored_box in self._contents.tensors[name].boxes:
            if common := overlap(stored_box, box):
                file, place = self._contents.find(name, stored_box)
                first = tuple(span.start for span in within(common, stored_box))
                # Without the ellipsis, indexing a scalar would give a copy.
                index: Any = (*within(common, box), ...)
                for part in short_spans(place.moved(first), out[index]):
                    file.read_array(*part)

    def check_unchanged(self) -> None:
        """Call it after the last `read`, which may have met a file while it was being written."""
        self._files.check_unchanged()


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
    if any(name.endswith(".distcp") for name in names):
        if METADATA_FILE not in names:
            raise InputError(f"{path} has no {METADATA_FILE}: torch has not finished saving it")
        return [METADATA_FILE]
    if len(indexes or files) > 1:
        raise InputError(
            f"{path} holds {listed(indexes or files, 4)} and no model{_INDEX}: name the one to load"
        )
    if not (indexes or files):
        if pickled := [name for name in (path, *names) if name.endswith(_PICKLED)]:
            raise InputError(f"{path} holds no .safetensors file, and {pickled[0]} is {PICKLED}")
        raise InputError(f"{path} holds no .safetensors file")
    if not indexes and "-of-" in files[0] and "00001-of-00001" not in files[0]:
        raise InputError(f"{path} holds only {files[0]}, one part of a model, and no index")
    return indexes or files
