"""The matrices that are copied: the linear layers of a transformer that is 1,024 wide."""

import numpy as np

from rigs.quantized import BFLOAT16

SOURCES, DESTINATIONS = 4, 2
# A quarter of 2,816 rows is five and a half blocks, so the trainer's shards cut some.
_WIDTH, _INNER = 1024, 2816
_SHAPES = dict.fromkeys("qkvo", (_WIDTH, _WIDTH)) | {
    "gate": (_INNER, _WIDTH),
    "up": (_INNER, _WIDTH),
    "down": (_WIDTH, _INNER),
}

Weights = dict[str, np.ndarray]


def weights(layers: int) -> Weights:
    random = np.random.default_rng(0)
    drawn = {name: random.standard_normal(shape, np.float32) for name, shape in _SHAPES.items()}
    return {
        f"{layer}.{name}": (values * np.float32(0.02 + 0.003 * layer)).astype(BFLOAT16)
        for layer in range(layers)
        for name, values in drawn.items()
    }
