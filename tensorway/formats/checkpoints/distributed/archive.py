"""Finds a tensor's values inside the zip archive that `torch.save` wrote for it.

The archive's `data.pkl` gives the tensor's shape and strides, and `data/KEY` holds its storage,
uncompressed. So the values can be read straight from the file, a slice at a time.
"""

import io
import struct
import zipfile
from typing import Any

from tensorway.core.errors import InputError
from tensorway.core.tensors.dtypes import DType
from tensorway.formats.checkpoints.distributed.pickles import integers, read_pickle
from tensorway.formats.checkpoints.files import StoredFile, Strided

# All but the storage lies this close to the archive's two ends, so two reads fetch it.
_END_BYTES = 1024
_MOST_PICKLE_BYTES = 1 << 16
# The header before each member ends with the lengths of the name and the padding that follow it.
_MEMBER_HEADER = struct.Struct("<26xHH")
# These dtypes have a class of storage. A tensor of any other names its dtype.
_DTYPE_OF_STORAGE = {
    "torch.BoolStorage": DType.bool,
    "torch.ByteStorage": DType.uint8,
    "torch.CharStorage": DType.int8,
    "torch.ShortStorage": DType.int16,
    "torch.IntStorage": DType.int32,
    "torch.LongStorage": DType.int64,
    "torch.HalfStorage": DType.float16,
    "torch.BFloat16Storage": DType.bfloat16,
    "torch.FloatStorage": DType.float32,
    "torch.DoubleStorage": DType.float64,
    "torch.ComplexFloatStorage": DType.complex64,
}


def find_values(
    file: StoredFile, start: int, size: int, dtype: DType, shape: tuple[int, ...]
) -> Strided:
    """Returns where the values lie, once it has checked that they are the expected tensor's."""
    window = _Window(file, start, size)
    with zipfile.ZipFile(window) as archive:
        # Every member lies in one folder, whose name varies.
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
            raise ValueError("its archive is compressed")
        if "byteorder" in members and archive.open(members["byteorder"]).read(8) != b"little":
            raise InputError("it was saved on a big-endian machine")
        tensor = read_pickle(archive.open(members["data.pkl"]).read(_MOST_PICKLE_BYTES))
    (_, _, key, *_), offset, saved_shape, strides, *_ = _checked_arguments(tensor, dtype)
    storage = members[f"data/{key}"]
    window.seek(storage.header_offset)
    lengths = _MEMBER_HEADER.unpack(window.read(_MEMBER_HEADER.size))
    storage_start = window.tell() + sum(lengths)
    skipped, *byte_strides = (n * dtype.itemsize for n in integers((offset, *strides)))
    place = Strided(start + storage_start + skipped, tuple(byte_strides))
    used = skipped + place.span(shape, dtype.itemsize)
    if integers(saved_shape) != shape or used > min(storage.file_size, size - storage_start):
        raise ValueError("its size is not the one in .metadata")
    return place


def _checked_arguments(tensor: Any, dtype: DType) -> tuple[Any, ...]:
    """Returns the arguments from which torch would rebuild the tensor."""
    arguments = tensor.arguments
    if tensor.name == "torch._utils._rebuild_tensor_v2":
        saved_dtype, flags = _DTYPE_OF_STORAGE[arguments[0][1].name], arguments[6:]
    elif tensor.name == "torch._utils._rebuild_tensor_v3":
        saved_dtype, flags = DType.named(arguments[6].name), arguments[7:]
    else:
        raise InputError(f"it is not a plain tensor, but is built by {tensor.name}")
    if any(flags):
        raise InputError("it is a negated or conjugated view")
    if saved_dtype is not dtype:
        raise ValueError(f"it is {saved_dtype}, and .metadata says {dtype}")
    return arguments


class _Window(io.RawIOBase):
    """A range of a file, as a file of its own for `zipfile` to read."""

    def __init__(self, file: StoredFile, start: int, size: int) -> None:
        self._file, self._start, self._size = file, start, size
        self._position = 0
        self._head = file.read(start, size if size <= 2 * _END_BYTES else _END_BYTES)
        self._tail_start = max(len(self._head), size - _END_BYTES)
        self._tail = file.read(start + self._tail_start, size - self._tail_start)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        base = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        self._position = min(max(base + offset, 0), self._size)
        return self._position

    def read(self, size: int = -1) -> bytes:
        first = self._position
        self._position = end = self._size if size < 0 else min(first + size, self._size)
        if end <= len(self._head):
            return self._head[first:end]
        if first >= self._tail_start:
            return self._tail[first - self._tail_start : end - self._tail_start]
        return self._file.read(self._start + first, end - first)
