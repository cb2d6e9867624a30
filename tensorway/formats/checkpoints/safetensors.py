"""Reads, checks and encodes the header of a safetensors file.

The safetensors library is not used here: without torch it has no bfloat16 or fp8, it cannot read
into memory that we own, and it writes only from whole tensors on the host.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_DIMS, MAX_TENSORS, check_limit
from tensorway.core.tensors.dtypes import DType
from tensorway.formats.checkpoints.files import StoredFile

MAX_HEADER_BYTES = 100_000_000
MAX_TENSOR_BYTES = 1 << 50

PICKLED = (
    "a pickled checkpoint, which could run code if it were loaded. If you trust it, convert it "
    "with `python -m torch.distributed.checkpoint.format_utils torch_to_dcp FILE FOLDER`, or with "
    "transformers' `from_pretrained` and `save_pretrained`, and load the new folder"
)
# How a file of `torch.save` starts: as a zip archive, or in the format before torch 1.6.
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")

DTYPES = {
    "BOOL": DType.bool,
    "U8": DType.uint8,
    "I8": DType.int8,
    "U16": DType.uint16,
    "I16": DType.int16,
    "U32": DType.uint32,
    "I32": DType.int32,
    "U64": DType.uint64,
    "I64": DType.int64,
    "F16": DType.float16,
    "BF16": DType.bfloat16,
    "F32": DType.float32,
    "F64": DType.float64,
    "C64": DType.complex64,
    "F8_E4M3": DType.float8_e4m3fn,
    "F8_E5M2": DType.float8_e5m2,
    "F8_E4M3FNUZ": DType.float8_e4m3fnuz,
    "F8_E5M2FNUZ": DType.float8_e5m2fnuz,
    "F8_E8M0": DType.float8_e8m0fnu,
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_METADATA = "__metadata__"


class TensorEntry(NamedTuple):
    """One tensor in a header."""

    dtype: DType
    shape: tuple[int, ...]
    start: int = 0  # The offset of the tensor's first byte from the start of the file.

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Header:
    entries: dict[str, TensorEntry]
    metadata: dict[str, str]


def read_header(file: StoredFile, label: str) -> Header:
    """Reads and checks the header. The file is refused unless its tensors fill it exactly."""
    size = file.size
    first = file.read(0, 8)
    if first.startswith(b"version "):
        raise InputError(f"{label} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    if first.startswith(_PICKLE_STARTS):
        raise InputError(f"{label} is not a safetensors file. It is {PICKLED}")
    length = int.from_bytes(first, "little")
    if len(first) < 8 or not 2 <= length <= MAX_HEADER_BYTES:
        raise InputError(f"{label} is not a safetensors file")
    if 8 + length > size:
        raise InputError(f"{label} is truncated: it ends inside its header")
    try:
        described = json.loads(file.read(8, length).decode(), object_pairs_hook=_without_repeats)
        metadata = described.pop(_METADATA, None) or {}
        if not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("its metadata is not all text")
        check_limit("MAX_TENSORS", MAX_TENSORS, len(described), "tensors")
        entries = {name: parse_entry(name, x, 8 + length) for name, x in described.items()}
    except InputError as error:
        raise InputError(f"{label}: {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(f"{label} has a corrupt header: {error}") from None
    _check_filled(entries, 8 + length, size, label)
    return Header(entries, metadata)


def parse_entry(name: str, described: Mapping[str, Any], data_start: int) -> TensorEntry:
    code, shape = described["dtype"], tuple(described["shape"])
    begin, end = described["data_offsets"]
    if code not in DTYPES:
        raise InputError(f"tensor {name!r} has dtype {code!r}; only whole-byte dtypes are copied")
    if not all(type(number) is int and number >= 0 for number in (*shape, begin, end)):
        raise InputError(f"tensor {name!r} has a corrupt shape or offset")
    check_tensor(name, DTYPES[code], shape)
    entry = TensorEntry(DTYPES[code], shape, data_start + begin)
    if entry.nbytes != end - begin:
        raise InputError(f"tensor {name!r} of shape {shape} is corrupt: it has {end - begin} bytes")
    return entry


def check_tensor(name: str, dtype: DType, shape: tuple[int, ...]) -> None:
    if name in ("", _METADATA) or "\0" in name or name.encode(errors="replace").decode() != name:
        raise InputError(f"{name!r} is not a tensor name")
    check_limit("MAX_DIMS", MAX_DIMS, len(shape), f"dimensions of {name!r}")
    span = prod(extent or 1 for extent in shape) * dtype.itemsize
    check_limit("MAX_TENSOR_BYTES", MAX_TENSOR_BYTES, span, f"bytes of {name!r}")


def encode_header(
    entries: Mapping[str, TensorEntry], metadata: Mapping[str, str]
) -> tuple[bytes, list[str]]:
    """Returns the file's first bytes, and the order in which the tensors must follow."""
    # The widest dtypes come first, so that every tensor is aligned.
    order = sorted(entries, key=lambda name: (-entries[name].dtype.itemsize, name))
    described: dict[str, Any] = {_METADATA: dict(metadata)}
    end = 0
    for name in order:
        entry = entries[name]
        check_tensor(name, entry.dtype, entry.shape)
        offsets = [end, end := end + entry.nbytes]
        code = _CODES[entry.dtype]
        described[name] = {"dtype": code, "shape": entry.shape, "data_offsets": offsets}
    text = json.dumps(described, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    check_limit("MAX_HEADER_BYTES", MAX_HEADER_BYTES, len(text), "bytes of a safetensors header")
    return len(text).to_bytes(8, "little") + text, order


def _check_filled(entries: Mapping[str, TensorEntry], end: int, size: int, label: str) -> None:
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].start, item[1].nbytes)):
        if entry.start != end:
            raise InputError(
                f"{label} is corrupt: tensor {name!r} overlaps another or follows a gap"
            )
        end += entry.nbytes
    if end != size:
        fault = "truncated" if end > size else "corrupt"
        raise InputError(f"{label} is {fault}: it has {size:,} bytes, and its header says {end:,}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("a key appears twice")
    return found
