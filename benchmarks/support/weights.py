"""The real model's weights, and their shards as `torch.chunk` cuts them."""

import numpy as np

from benchmarks.support.resharding import chunk_slices
from tensorway.core.tensors.box import Box
from tensorway.formats.checkpoints.checkpoint import Checkpoint
from tensorway.formats.checkpoints.data_dir import DataDir

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"


def load_weights() -> dict[str, np.ndarray]:
    checkpoint, weights = Checkpoint(MODEL, DataDir()), {}
    for name, holding in checkpoint.stored().items():
        weights[name] = np.empty(holding.shape, holding.dtype.numpy)
        checkpoint.read(name, Box.whole(holding.shape), weights[name])
    return weights


def chunk(shape: tuple[int, ...], dim: int, rank: int, ranks: int) -> Box:
    slices = chunk_slices(shape, dim, rank, ranks)
    return Box(tuple(s.start for s in slices), tuple(s.stop - s.start for s in slices))
