"""The real model's weights, and their shards as `torch.chunk` cuts them."""

from collections.abc import Mapping

import numpy as np

from tensorway.core.tensors.box import Box
from tensorway.formats.checkpoints.checkpoint import Checkpoint
from tensorway.formats.checkpoints.data_dir import DataDir

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"

Weights = Mapping[str, np.ndarray]


def load_weights() -> dict[str, np.ndarray]:
    checkpoint, weights = Checkpoint(MODEL, DataDir()), {}
    for name, holding in checkpoint.stored().items():
        weights[name] = np.empty(holding.shape, holding.dtype.numpy)
        checkpoint.read(name, Box.whole(holding.shape), weights[name])
    return weights


def chunk(shape: tuple[int, ...], dim: int, rank: int, ranks: int) -> Box:
    """A tensor that lacks the dimension is replicated."""
    offset, extent = [0] * len(shape), list(shape)
    if dim < len(shape):
        step = -(-shape[dim] // ranks)
        offset[dim] = min(rank * step, shape[dim])
        extent[dim] = min(step, shape[dim] - offset[dim])
    return Box(tuple(offset), tuple(extent))


def same_bits(one: np.ndarray, other: np.ndarray) -> bool:
    return np.array_equal(one.view(f"u{one.itemsize}"), other.view(f"u{other.itemsize}"))
