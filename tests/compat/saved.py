"""The tensors in the frozen folders, and a reader of rank files that uses no Tensorway code."""

import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import deserialize, safe_open

RELEASED = Path(__file__).with_name("released")
BFLOAT16 = ml_dtypes.bfloat16

_KINDS = {
    "attn.c_proj.weight": ((5, 6), np.float16),
    "attn.o_proj.weight": ((6, 5), np.float32),
    "embed.weight": ((7, 6), np.float32),
    "final_norm.weight": ((2, 3), np.float32),
    "mlp.down_proj.weight": ((3, 10), BFLOAT16),
    "norm.bias": ((6,), np.float64),
    "positions": ((1, 9), np.int64),
    "scale": ((), np.float32),
}
_DTYPES = {
    "F16": np.float16,
    "BF16": BFLOAT16,
    "F32": np.float32,
    "F64": np.float64,
    "I64": np.int64,
}

# Release 0.1.0 was given these to save.
TENSORS = {
    name: ((np.arange(math.prod(shape)) * 37 + len(name)) / 7).reshape(shape).astype(dtype)
    for name, (shape, dtype) in _KINDS.items()
}
AS_BFLOAT16 = {
    name: tensor if name == "positions" else tensor.astype(BFLOAT16)
    for name, tensor in TENSORS.items()
}


def check_rank_files(folder, wholes, split_dims):
    """Two ranks hold `wholes`. Each is split along its `split_dims` entry, or replicated."""
    for rank in range(2):
        path = folder / f"rank-{rank}.safetensors"
        stored = dict(deserialize(path.read_bytes()))
        with safe_open(path, "numpy") as file:
            places = json.loads(file.metadata()["tensorway.shards"])
        assert stored.keys() == wholes.keys()
        for name, whole in wholes.items():
            shard, offset = whole, [0] * whole.ndim
            if (dim := split_dims.get(name)) is not None:
                half = math.ceil(whole.shape[dim] / 2)
                shard, offset[dim] = np.split(whole, [half], dim)[rank], half * rank
            entry = stored[name]
            assert (_DTYPES[entry["dtype"]], tuple(entry["shape"])) == (shard.dtype, shard.shape)
            assert bytes(entry["data"]) == shard.tobytes(), (name, rank)
            assert places[name] == {"shape": list(whole.shape), "offset": offset}
