"""The tensors in a distributed checkpoint, as its `.metadata` describes them.

`Checkpoint` uses it. Entries that are not tensors, such as a step count, are pickled objects, and
are left out.
"""

from typing import Any, NamedTuple

from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_TENSORS, check_limit
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.layout import Holding
from tensorway.formats.checkpoints.distributed.archive import find_values
from tensorway.formats.checkpoints.distributed.pickles import integers, read_pickle, refusing_damage
from tensorway.formats.checkpoints.files import StoredFile, Strided
from tensorway.formats.checkpoints.folders import WatchedFiles, read_small
from tensorway.formats.checkpoints.safetensors import check_tensor

METADATA_FILE = ".metadata"
MAX_METADATA_BYTES = 1 << 30


class _Archive(NamedTuple):
    """The range of a file that holds one box of a tensor."""

    file: str
    start: int
    size: int


class DistributedContents:
    def __init__(self, files: WatchedFiles) -> None:
        self.tensors: dict[str, Holding] = {}
        self._files = files
        self._archives: dict[tuple[str, Box], _Archive] = {}
        self._places: dict[_Archive, Strided] = {}
        files.watch(METADATA_FILE)
        content = read_small(files.folder, METADATA_FILE, MAX_METADATA_BYTES)
        with refusing_damage(files.folder.label(METADATA_FILE)):
            metadata = read_pickle(content).state
            self._add_tensors(metadata["state_dict_metadata"], metadata["storage_data"])
            storage = metadata.get("storage_meta")
            self.save_id = ascii(storage.state["save_id"]) if storage else ""
        self._check_files()

    def find(self, name: str, box: Box) -> tuple[StoredFile, Strided]:
        archive = self._archives[name, box]
        file = self._files.open(archive.file)
        if archive not in self._places:
            dtype, label = self.tensors[name].dtype, self._files.folder.label(archive.file)
            with refusing_damage(f"{box} of tensor {name!r} in {label}"):
                place = find_values(file, archive.start, archive.size, dtype, box.extent)
            self._places[archive] = place
        return file, self._places[archive]

    def _add_tensors(self, entries: dict[str, Any], storage: dict[Any, Any]) -> None:
        check_limit("MAX_TENSORS", MAX_TENSORS, len(entries), "tensors")
        stored = {
            (index.state["fqn"], integers(index.state["offset"])): where.state
            for index, where in storage.items()
            if index.state.get("offset") is not None
        }
        for name, entry in entries.items():
            if entry.name.endswith(".BytesStorageMetadata"):
                continue
            dtype, shape = _dtype_of(name, entry.state["properties"]), integers(entry.state["size"])
            check_tensor(name, dtype, shape)
            chunks = (chunk.state for chunk in entry.state["chunks"])
            boxes = [Box(integers(x["offsets"]), integers(x["sizes"])) for x in chunks]
            # A rank whose shard is empty saves it too, at the same offset as another's.
            boxes = [box for box in boxes if box.size]
            self.tensors[name] = Holding(dtype, shape, tuple(boxes))
            for box in boxes:
                self._archives[name, box] = _archive(stored[name, box.offset])

    def _check_files(self) -> None:
        """Refuses a missing or truncated file now, before anything is loaded."""
        ends: dict[str, int] = {}
        for file, start, size in self._archives.values():
            ends[file] = max(ends.get(file, 0), start + size)
        for file, end in ends.items():
            found = self._files.watch(file).size
            if found is not None and found < end:
                raise InputError(
                    f"{self._files.folder.label(file)} is truncated: it has {found:,} bytes, and "
                    f"{METADATA_FILE} says at least {end:,}"
                )


def _dtype_of(name: str, properties: Any) -> DType:
    # Early versions of torch kept the properties by name, and later ones as a tuple.
    state = properties.state
    try:
        return DType.named((state["dtype"] if isinstance(state, dict) else state[0]).name)
    except InputError as error:
        raise InputError(f"tensor {name!r} has an {error}") from None


def _archive(where: dict[str, Any]) -> _Archive:
    file = where["relative_path"]
    if file.startswith("/") or ".." in file.split("/") or not file.isprintable():
        raise InputError(f"it points outside its folder, to {file!r}")
    if where.get("transform_descriptors"):
        raise InputError("its tensors are compressed or encrypted: save it with no extensions")
    return _Archive(file, *integers((where["offset"], where["length"])))
