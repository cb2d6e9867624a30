"""`Shard`, with which a user says where a local array lies in a global tensor."""

import operator
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any

from tensorway.core.errors import InputError
from tensorway.core.limits import is_text


@dataclass(frozen=True, eq=False, init=False)
class Shard:
    """A local array `data`, which is the part at `offset` of a global tensor of `shape`.

    For example, `Shard(rows, shape=(8, 4), offset=(6, 0))` says that a 2 x 4 array is the last two
    rows of an 8 x 4 tensor. `data` may have any strides. `shape` defaults to its shape, and
    `offset` to zeros. `dims` names the dimensions, which lets you `select` along them, and lets the
    two sides of a copy order them differently.
    """

    data: Any
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    dims: tuple[str, ...]

    def __init__(
        self,
        data: Any,
        shape: Sequence[int] | None = None,
        offset: Sequence[int] | None = None,
        dims: Sequence[str] | None = None,
    ) -> None:
        if not hasattr(data, "shape"):
            raise InputError(f"a shard's data must be an array, not {type(data).__name__}")
        whole = _integers("shape", data.shape if shape is None else shape)
        start = (0,) * len(whole) if offset is None else _integers("offset", offset)
        # Whether the box fits is checked at attach, where the error can name the tensor.
        self.__dict__.update(data=data, shape=whole, offset=start, dims=_names(dims))


def _integers(what: str, values: Sequence[int]) -> tuple[int, ...]:
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        raise InputError(f"a shard's {what} must be whole numbers, not {values!r}") from None
    if max(map(abs, numbers), default=0) >= 2**63:
        raise InputError(f"a shard's {what} is out of range: {numbers}")
    return numbers


def _names(dims: Sequence[str] | None) -> tuple[str, ...]:
    if dims is None:
        return ()
    if isinstance(dims, Iterable) and not isinstance(dims, str | Set):
        names = tuple(dims)
        if all(map(is_text, names)):
            return tuple(map(str, names))
    raise InputError(f"a shard's dims must be a sequence of names, not {dims!r}")
