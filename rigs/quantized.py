"""Quantises whole matrices in NumPy, as the oracle for every quantised copy.

It shares no code with Tensorway. tests/engines checks it against vLLM's own functions.
"""

import ml_dtypes
import numpy as np

FP8, BFLOAT16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
# A block's rows and columns. None is the whole row.
BLOCKS = {
    "fp8-block": (128, 128),
    "fp8-block-ue8m0": (128, 128),
    "fp8-channel": (1, None),
    "int8-channel": (1, None),
    "mxfp8": (1, 32),
}


def quantize(whole, format, scales_dtype=None):
    """Returns the codes and the scales. Scales of one byte are exponents."""
    height, width = BLOCKS[format][0], BLOCKS[format][1] or whole.shape[1]
    with np.errstate(all="ignore"):
        if whole.dtype != np.float16:
            whole = (whole if whole.itemsize < 8 else whole.astype(np.float32)).astype(BFLOAT16)
        values = np.pad(
            whole.astype(np.float32), [(0, -whole.shape[0] % height), (0, -whole.shape[1] % width)]
        )
        blocks = values.reshape(len(values) // height, height, -1, width)
        largest = np.abs(blocks).max(axis=(1, 3), keepdims=True)
        scales = _scales(largest, format)
        scaled = blocks * (1 / scales) if format == "fp8-block" else blocks / scales
        finite = np.isfinite(largest)
        if format == "int8-channel":
            codes = np.where(finite, np.rint(scaled), 0).astype(np.int8)
        else:
            codes = np.where(finite, scaled.clip(-448, 448), np.nan).astype(FP8)
        scales = np.where(finite, scales, np.float32("nan"))[:, 0, :, 0]
        dtype = np.dtype(scales_dtype or (np.uint8 if format == "mxfp8" else np.float32))
        if dtype.itemsize == 1:
            scales = np.nan_to_num(np.log2(scales.astype(np.float64)) + 127, nan=255)
            scales = scales.astype(np.uint8).view(dtype)
    return codes.reshape(values.shape)[: whole.shape[0], : whole.shape[1]], scales


def _scales(largest, format):
    def power_of_two(scales):
        return np.exp2(np.ceil(np.log2(scales.astype(np.float64))).clip(-127)).astype(np.float32)

    if format == "fp8-channel":
        return np.maximum(largest / np.float32(448), np.float32(1) / np.float32(448 * 512))
    if format == "int8-channel":
        return np.maximum(largest / np.float32(127), np.finfo(np.float32).tiny)
    if format == "mxfp8":
        return power_of_two(largest / np.float32(448))
    scales = np.maximum(largest, np.float32(1e-4)) / np.float32(448)
    return scales if format == "fp8-block" else power_of_two(scales)


def scales_at(slices, format):
    """The slices of the scales that go with these slices of the codes."""
    return tuple(
        slice(0, 1) if side is None else slice(span.start // side, -(-span.stop // side))
        for span, side in zip(slices, BLOCKS[format], strict=True)
    )


def varied(seed, shape, dtype=BFLOAT16):
    """Values whose size differs by row and by column, so that a wrong scale is never right."""
    random = np.random.default_rng(seed)
    sizes = [np.exp2(random.uniform(-5, 2, n)) for n in shape]
    return (random.standard_normal(shape) * sizes[0][:, None] * sizes[1]).astype(dtype)


def same_bits(found, expected):
    return found.shape == expected.shape and found.tobytes() == expected.tobytes()
