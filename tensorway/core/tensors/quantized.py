"""The quantised formats, and `Quantized`, with which a user says that a tensor is held in one.

A format cuts a matrix into blocks. Each block has one *scale*, and each element one *code*, whose
product is close to the element. In a layout, the codes and the scales are two tensors.

To add a format, give it a row in `FORMATS`, and its arithmetic in backends/kernel/formats.h.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorway.core.errors import InputError
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.shard import Shard

# A side of a block that is longer than any tensor's, so that the block is a whole row.
WHOLE = 1 << 62
_SCALES_SUFFIX = " (scales)"


class Format(NamedTuple):
    number: int  # Never change one: peers and the kernel rely on it.
    name: str
    block: tuple[int, int]  # rows and columns, both powers of two
    codes: DType
    scales: tuple[DType, ...]  # the dtypes in which scales may be held; the first is the usual one

    @classmethod
    def named(cls, name: object) -> "Format":
        for each in FORMATS.values():
            if each.name == name:
                return each
        known = ", ".join(each.name for each in FORMATS.values())
        raise InputError(f"unknown format {name!r}; the formats are {known}")

    def blocks_of(self, box: Box) -> Box:
        """The blocks that a box touches, as a box of the tensor of scales."""
        if not box.size:
            return Box((0, 0), (0, 0))
        first = tuple(at // side for at, side in zip(box.offset, self.block, strict=True))
        stops = (-(-span.stop // side) for span, side in zip(box.slices, self.block, strict=True))
        return Box(first, tuple(stop - at for at, stop in zip(first, stops, strict=True)))

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(-(-size // side) for size, side in zip(shape, self.block, strict=True))

    def check_aligned(self, shape: tuple[int, ...], box: Box) -> None:
        """Refuses a destination's shard that cuts a block. A row's scale serves any part of it."""
        if len(shape) != 2:
            raise InputError(
                f"{self} is for matrices, and its shape is {shape}"
                + (": describe a stack of them with `stacked`" if len(shape) == 3 else "")
            )
        for span, size, side in zip(box.slices, shape, self.block, strict=True):
            cuts = span.start % side or (span.stop % side and span.stop != size)
            if cuts and box.size and side != WHOLE:
                raise InputError(
                    f"its shard {box} of {shape} is not aligned to the blocks of {self}, "
                    f"which are {self.block[0]} x {self.block[1]}"
                )

    def __str__(self) -> str:
        return self.name


_FP8, _EXPONENTS = DType.float8_e4m3fn, (DType.uint8, DType.float8_e8m0fnu)
FORMATS = {
    each.number: each
    for each in (
        Format(1, "fp8-block", (128, 128), _FP8, (DType.float32,)),
        Format(2, "fp8-block-ue8m0", (128, 128), _FP8, (DType.float32, *_EXPONENTS)),
        Format(3, "fp8-channel", (1, WHOLE), _FP8, (DType.float32,)),
        Format(4, "int8-channel", (1, WHOLE), DType.int8, (DType.float32,)),
        Format(5, "mxfp8", (1, 32), _FP8, _EXPONENTS),
    )
}


def scales_name(name: str) -> str:
    """The name under which a layout has the scales of the tensor `name`."""
    return name + _SCALES_SUFFIX


def codes_name(name: str) -> str:
    """The inverse of `scales_name`. It leaves any other name as it is."""
    return name.removesuffix(_SCALES_SUFFIX)


@dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix that is held as `codes` and `scales`. Attach it under the source tensor's name.

    A copy from a floating-point tensor then gives what quantising that whole tensor would.

    - `codes` is an array, a DTensor, a `Shard`, or a list of those. Each shard must begin and end
      at the edges of the format's blocks.
    - `scales` holds the scales of just those codes, in one array for each shard.
    - `format` is "fp8-block", "fp8-block-ue8m0", "fp8-channel", "int8-channel" or "mxfp8".
    """

    # They are checked at attach, where the error can name the tensor.
    codes: Any
    scales: Any
    format: str


class QuantizedShard(Shard):
    """A shard whose `data` is codes, with the array of their scales."""

    scales: Any
    format: Format

    def __init__(self, codes: Shard, scales: Any, format: Format) -> None:
        self.__dict__.update(codes.__dict__, scales=scales, format=format)
