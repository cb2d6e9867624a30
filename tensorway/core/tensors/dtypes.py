"""The element types, and the rules for casting between them.

There is one for each safetensors dtype whose size is a whole number of bytes.
"""

import re
from enum import IntEnum
from typing import Any

import numpy as np

from tensorway.core.errors import InputError

_STANDS_FOR = "tensorway.dtype"


class DType(IntEnum):
    """An element type, named as in NumPy and torch. Never change a number: peers rely on it."""

    bool = 1
    uint8 = 2
    int8 = 3
    uint16 = 4
    int16 = 5
    uint32 = 6
    int32 = 7
    uint64 = 8
    int64 = 9
    float16 = 10
    bfloat16 = 11
    float32 = 12
    float64 = 13
    complex64 = 14
    float8_e4m3fn = 15
    float8_e5m2 = 16
    float8_e4m3fnuz = 17
    float8_e5m2fnuz = 18
    float8_e8m0fnu = 19

    @classmethod
    def named(cls, name: str) -> "DType":
        try:
            return cls[name.removeprefix("torch.")]
        except KeyError:
            known = ", ".join(cls.__members__)
            raise InputError(f"unknown dtype {name!r}; the dtypes are {known}") from None

    @classmethod
    def of(cls, dtype: Any) -> "DType":
        """Convert a name, or a NumPy, CuPy or torch dtype. A `DType` is returned as it is."""
        if isinstance(dtype, DType):
            return dtype
        if type(dtype).__module__ == "torch" or (isinstance(dtype, str) and not _is_code(dtype)):
            return cls.named(str(dtype))
        try:
            described = np.dtype(dtype)
        except (TypeError, ValueError):
            raise InputError(f"{dtype!r} is not a dtype") from None
        if not described.isnative:
            raise InputError(f"dtype {described} is not in this machine's byte order")
        return cls.named((described.metadata or {}).get(_STANDS_FOR, described.name))

    @property
    def itemsize(self) -> int:
        return _ITEMSIZE[self]

    @property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.bfloat16 or self.name.startswith("float8"):
            import ml_dtypes

            return np.dtype(getattr(ml_dtypes, self.name))
        return np.dtype(self.name)

    @property
    def bits(self) -> np.dtype[Any]:
        """An unsigned dtype of the same size, which `of` takes for this one.

        It is for arrays whose values NumPy never reads. `numpy` may import ml_dtypes, which can
        take most of a second.
        """
        return np.dtype(f"u{self.itemsize}", metadata={_STANDS_FOR: self.name})

    def __str__(self) -> str:
        return self.name


_ITEMSIZE = dict.fromkeys(DType, 1) | {
    **dict.fromkeys((DType.uint16, DType.int16, DType.float16, DType.bfloat16), 2),
    **dict.fromkeys((DType.uint32, DType.int32, DType.float32), 4),
    **dict.fromkeys((DType.uint64, DType.int64, DType.float64, DType.complex64), 8),
}

CASTABLE = frozenset({DType.float16, DType.bfloat16, DType.float32, DType.float64})


def _is_code(text: str) -> bool:
    """Return whether `text` is a NumPy type code, such as `f4` or `<i8`.

    NumPy's other aliases are refused, because torch reads some differently: `float` is 64 bits in
    one and 32 in the other.
    """
    return re.fullmatch(r"[<>=|]?[biufc][0-9]+", text) is not None


def can_copy(source: DType, destination: DType) -> bool:
    return source is destination or (source in CASTABLE and destination in CASTABLE)


def is_lossless(source: DType, destination: DType) -> bool:
    return source is destination or destination.itemsize > source.itemsize


def wire_dtype(source: DType, destination: DType) -> DType:
    """Return the dtype to send: the narrower of the two, or the destination's if they tie.

    A destination can then pass on exactly the bytes that it received.
    """
    return source if is_lossless(source, destination) else destination
