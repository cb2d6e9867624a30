"""The header of `rank-<i>.safetensors`, the file in which `save` stores one rank's shards.

Its metadata says where each shard lies in the whole tensor, so the files can be loaded into any
layout. Files that one release saves must open in every later release.
"""

import json
import re
from typing import NamedTuple

from tensorway.core.errors import InputError
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.layout import Holding, RankLayout
from tensorway.formats.checkpoints.safetensors import (
    Header,
    TensorEntry,
    check_tensor,
    encode_header,
)

FORMAT_VERSION = "1"
RANK_FILE = re.compile(r"rank-[0-9]+\.safetensors")


class SavedRank(NamedTuple):
    save_id: str  # All the files of one save have the same id.
    holdings: dict[str, Holding]


def rank_file_name(rank: int) -> str:
    return f"rank-{rank}.safetensors"


def rank_header(
    layout: RankLayout, rank: int, world_size: int, save_id: str
) -> tuple[bytes, list[str]]:
    """Returns the file's first bytes, and the order in which the tensors must follow."""
    holdings = dict(layout.items())
    shards = {name: {"shape": h.shape, "offset": h.boxes[0].offset} for name, h in holdings.items()}
    metadata = {
        "format": "pt",
        "tensorway.format": FORMAT_VERSION,
        "tensorway.save_id": save_id,
        "tensorway.rank": str(rank),
        "tensorway.world_size": str(world_size),
        "tensorway.shards": json.dumps(shards, separators=(",", ":")),
    }
    entries = {name: TensorEntry(h.dtype, h.boxes[0].extent) for name, h in holdings.items()}
    return encode_header(entries, metadata)


def save_id_of(header: Header) -> str:
    """Returns the id of the file's save, or "" if Tensorway did not save the file."""
    return header.metadata.get("tensorway.save_id", "")


def parse_rank(header: Header, label: str) -> SavedRank | None:
    """Returns the shards that a rank file holds, or None for any other safetensors file."""
    version = header.metadata.get("tensorway.format")
    if version is None:
        return None
    if version != FORMAT_VERSION:
        raise InputError(
            f"{label} has format version {version!r}, and this Tensorway reads {FORMAT_VERSION}"
        )
    holdings = {}
    try:
        shards = json.loads(header.metadata["tensorway.shards"])
        for name, entry in header.entries.items():
            shape, offset = tuple(shards[name]["shape"]), tuple(shards[name]["offset"])
            if not all(type(number) is int and 0 <= number < 1 << 62 for number in shape + offset):
                raise ValueError(f"the shape or offset of {name!r}")
            check_tensor(name, entry.dtype, shape)
            holdings[name] = Holding(entry.dtype, shape, (Box(offset, entry.shape),))
    except (InputError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{label} has corrupt shard metadata: {error}") from None
    return SavedRank(save_id_of(header), holdings)
