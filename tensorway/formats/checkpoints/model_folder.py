"""Writes a model's folder for `save_model`, over an earlier model if the folder holds one.

transformers reads `model.safetensors` if there is one, and otherwise the index. vLLM reads the
files that the index names, and without an index every safetensors file. So a save always writes an
index, and removes the earlier weights.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain
from typing import Any

from tensorway.core.errors import InputError, listed
from tensorway.formats.checkpoints.companions import (
    ADAPTER,
    CHAT_TEMPLATES,
    COMPANION,
    CONFIG_OF_WEIGHTS,
    READ_UNASKED,
)
from tensorway.formats.checkpoints.data_dir import DataDir
from tensorway.formats.checkpoints.output import OutputFolder
from tensorway.formats.checkpoints.safetensors import TensorEntry, encode_header

SHARD_BYTES = 5_000_000_000
_WEIGHTS = re.compile(
    rf"({'|'.join(CONFIG_OF_WEIGHTS)})(-.*\d-of-\d+)?\.safetensors(\.index\.json)?"
)


def earlier_weights(
    path: str, data_dir: DataDir, weights_name: str, companions: Collection[str]
) -> list[str]:
    """Returns the files in the folder that the new weights replace.

    It refuses a folder with any other file that a library would take for part of the new model.
    Such a file may be the user's only copy, so it is not removed.
    """
    names = []
    for subfolder in ("", f"{CHAT_TEMPLATES}/"):
        if os.path.isdir(data_dir.resolve(folder := os.path.join(path, subfolder))):
            names += [subfolder + name for name in data_dir.names_in(folder)]
    replaced, stale = [], []
    for name in names:
        weights = _WEIGHTS.fullmatch(name)
        if weights and weights[1] == weights_name:
            replaced.append(name)
        elif (weights or READ_UNASKED.fullmatch(name)) and name not in companions:
            stale.append(name)
    if stale:
        raise InputError(
            f"cannot save to {path}: the new model has no {listed(stale)}, so it would be loaded "
            "with the earlier model's. Remove what is left of that model, or save elsewhere"
        )
    return replaced


def write_model(
    output: OutputFolder,
    weights_name: str,
    entries: Mapping[str, TensorEntry],
    values: Callable[[str], Iterable[Any]],
    companions: Mapping[str, bytes],
    save_id: str,
) -> None:
    """`values` gives a tensor's bytes, in any number of buffers."""
    if weights_name not in CONFIG_OF_WEIGHTS:
        raise InputError(f"{weights_name!r} is not a name for a model's weights")
    # peft reads only one file, and no index.
    shards = [dict(entries)] if weights_name == ADAPTER else _split(entries)
    # Shards never take the names of an earlier save's, so that the index replaces all at once.
    tag = hashlib.sha256(save_id.encode()).hexdigest()[:8]
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        part = f"-{tag}-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file = f"{weights_name}{part}.safetensors"
        header, order = encode_header(shard, {"format": "pt"})
        output.write(file, chain([header], chain.from_iterable(map(values, order))))
        weight_map |= dict.fromkeys(shard, file)
    for name, content in companions.items():
        if not COMPANION.fullmatch(name):
            raise InputError(f"{name!r} is not a config or tokenizer file")
        output.write(name, [content])
    if weights_name != ADAPTER:
        size = sum(entry.nbytes for entry in entries.values())
        index = json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2)
        output.write(f"{weights_name}.safetensors.index.json", [index.encode(), b"\n"])


def _split(entries: Mapping[str, TensorEntry]) -> list[dict[str, TensorEntry]]:
    """Fills shards of up to `SHARD_BYTES`. A larger tensor has a shard to itself."""
    shards: list[dict[str, TensorEntry]] = [{}]
    size = 0
    for name, entry in entries.items():
        if shards[-1] and size + entry.nbytes > SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = entry
        size += entry.nbytes
    return shards
