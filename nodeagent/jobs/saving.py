"""Saves one node's part of a set, as rank files or as a model folder.

`sets` calls it, in the loader. It writes through an `OutputFolder`, so no file appears under its
name until the job commits.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.layout import RankLayout
from tensorway.formats.boxes import blocks, overlap, within
from tensorway.formats.checkpoints import model_folder
from tensorway.formats.checkpoints.companions import MODEL, with_config_updated
from tensorway.formats.checkpoints.data_dir import DataDir
from tensorway.formats.checkpoints.folders import LocalFolder
from tensorway.formats.checkpoints.output import OutputFolder, check_output
from tensorway.formats.checkpoints.rank_files import (
    RANK_FILE,
    rank_file_name,
    rank_header,
    save_id_of,
)
from tensorway.formats.checkpoints.safetensors import TensorEntry
from tensorway.nodeagent.jobs.rank_memory import BLOCK_BYTES, JobMemory
from tensorway.protos import jobs_pb2 as pb


def check_save(spec: pb.Set, layouts: Sequence[RankLayout], data_dir: DataDir) -> None:
    if spec.save:
        rank_header(layouts[0], 0, spec.world_size, spec.save_id)
        names = [rank_file_name(rank.rank) for rank in spec.ranks]
        check_output(spec.save, data_dir, names, sum(layout.nbytes for layout in layouts))
    if spec.save_model:
        size = sum(entry.nbytes for entry in _whole_entries(layouts[0]).values())
        weights_name = spec.weights_name or MODEL
        names = [f"{weights_name}.safetensors{end}" for end in ("", ".index.json")]
        check_output(spec.save_model, data_dir, [*names, *spec.companion_names], size)
        # A command of release 0.1.0 sends no names, so only `write_model` can make this check.
        if spec.companion_names:
            model_folder.earlier_weights(
                spec.save_model, data_dir, weights_name, spec.companion_names
            )


def write_ranks(output: OutputFolder, spec: pb.Set, memories: Sequence[JobMemory]) -> None:
    for rank, memory in zip(spec.ranks, memories, strict=True):
        header, order = rank_header(memory.layout, rank.rank, spec.world_size, spec.save_id)
        values = (bits for name in order for _, bits in memory.read(name))
        output.write(rank_file_name(rank.rank), chain([header], values))


def write_model(
    output: OutputFolder,
    spec: pb.Set,
    memories: Sequence[JobMemory],
    companions: Mapping[str, bytes],
    data_dir: DataDir,
) -> None:
    name = spec.weights_name or MODEL
    output.supersede(model_folder.earlier_weights(spec.save_model, data_dir, name, companions))
    model_folder.write_model(
        output,
        name,
        _whole_entries(memories[0].layout),
        partial(_gather, memories=memories),
        with_config_updated(companions, DType(spec.cast) if spec.cast else None),
        spec.save_id,
    )


def prune_ranks(output: OutputFolder, spec: pb.Set, data_dir: DataDir) -> None:
    """Removes the rank files of earlier saves.

    It never removes a file that Tensorway did not write.
    """
    folder = LocalFolder(spec.save, data_dir)
    own = {rank_file_name(rank.rank) for rank in spec.ranks}
    for name in own:
        if save_id_of(folder.header(name)) != spec.save_id:
            raise TensorwayError(f"another set was saved over {folder.label(name)}")
    for name in folder.names():
        if RANK_FILE.fullmatch(name) and name not in own:
            with contextlib.suppress(InputError):
                if save_id_of(folder.header(name)) not in ("", spec.save_id):
                    output.remove(name)


def _whole_entries(layout: RankLayout) -> dict[str, TensorEntry]:
    return {name: TensorEntry(holding.dtype, holding.shape) for name, holding in layout.items()}


def _gather(name: str, memories: Sequence[JobMemory]) -> Iterator[NDArray[Any]]:
    holding = memories[0].layout.holding(name)
    holders = {memory.layout.holding(name).boxes[0]: memory for memory in memories}
    for block in blocks(Box.whole(holding.shape), BLOCK_BYTES // holding.dtype.itemsize):
        gathered = np.empty(block.extent, holding.dtype.bits)
        for shard, memory in holders.items():
            if wanted := overlap(shard, block):
                for held, bits in memory.read(name, wanted):
                    if common := overlap(held, block):
                        gathered[within(common, block)] = bits[within(common, held)]
        yield gathered
