"""`Selection`, which names a set or a part of one as a side of a copy.

Only the form of the arguments is checked here. The coordinator checks them against the set's
tensors when the copy is requested.
"""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from tensorway.core.arguments import whole_number
from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_SELECTED_INDICES, check_limit, check_name
from tensorway.core.tensors.quantized import codes_name
from tensorway.protos import requests_pb2 as pb
from tensorway.protos.values_pb2 import Names


class Selection:
    """A set, or a part of one, to pass to `Client.copy`. `Client.tensors` returns one.

    It is only a description, so the set need not exist yet.
    """

    def __init__(self, name: str) -> None:
        check_name(name, "a set's name")
        self.name = name
        self._message = pb.Selection(set=name)
        self._more_parts: list[pb.Selection] = []

    def __repr__(self) -> str:
        return f"<Selection of {self.name!r}>"

    def select(self, tensors: str | Iterable[str] | None = None, **dims: Any) -> "Selection":
        """Return a narrower selection, such as `select("layer.*", page=[3, 9])`.

        `tensors` is a name, a glob, or a list of them. Each keyword is a dimension named in
        `Shard(dims=...)`, and takes a list, a slice or one index. A copy writes the source's n-th
        selected index to the destination's n-th.
        """
        narrowed = self._copy_to_narrow()
        message = narrowed._message
        if tensors is not None:
            if message.HasField("tensors"):
                raise InputError(f"the tensors of {self.name} are already selected")
            message.tensors.CopyFrom(encode_names(tensors))
        for dim, index in dims.items():
            check_name(dim, "a dimension's name")
            if any(each.dim == dim for each in message.dims):
                raise InputError(f"dimension {dim!r} of {self.name} is already selected")
            message.dims.append(_encode_index(dim, index))
        return narrowed

    def span(self, dim: str, start: int = 0, stop: int | None = None) -> "Selection":
        """Lay the selected pages end to end along `dim`, and return the range `start:stop` of that.

        Use it between caches whose pages differ in size, as in `select(page=[3, 9]).span("token")`.
        The two sides' ranges must be equally long, except that one without a `stop` may leave a
        part of its last page unused.
        """
        check_name(dim, "a dimension's name")
        narrowed = self._copy_to_narrow()
        if len(self._message.dims) != 1 or self._message.HasField("span"):
            raise InputError(
                f"select the pages of {self.name} in one dimension, and span them once"
            )
        start = whole_number(start, "the start of a span")
        stop = None if stop is None else whole_number(stop, "the stop of a span")
        narrowed._message.span.CopyFrom(pb.Span(dim=dim, start=start, stop=stop))
        return narrowed

    def __add__(self, other: "Selection") -> "Selection":
        """Join two selections of one cache, such as its attention pages and its Mamba slots.

        One copy then writes the source's n-th part to the destination's n-th.
        """
        if not isinstance(other, Selection):
            return NotImplemented
        if other.name != self.name:
            raise InputError(f"a selection is of one set, not of {self.name} and {other.name}")
        joined = Selection(self.name)
        joined._message = self._message
        joined._more_parts = [*self._more_parts, other._message, *other._more_parts]
        return joined

    def _copy_to_narrow(self) -> "Selection":
        if self._more_parts:
            raise InputError(f"narrow each part of {self.name} before you add them")
        narrowed = Selection(self.name)
        narrowed._message.CopyFrom(self._message)
        return narrowed


def selects(selection: Selection, tensor: str) -> bool:
    """Return whether the selection includes the tensor with this name."""
    message, tensor = selection._message, codes_name(tensor)
    named = (tensor == each or fnmatchcase(tensor, each) for each in message.tensors.names)
    return not message.HasField("tensors") or any(named)


def encode_selection(selection: Any) -> pb.Selection:
    """Return the message for a `Selection`, a `TensorSet` or a set's name."""
    if isinstance(selection, Selection):
        return selection._message
    return Selection(getattr(selection, "name", selection))._message


def encode_more_parts(source: Any, destinations: list[Any]) -> list[pb.Part]:
    """Return the parts of a copy that follow its first."""
    read, *written = (
        each._more_parts if isinstance(each, Selection) else [] for each in (source, *destinations)
    )
    if not (read or any(written)):
        return []
    if len(written) != 1:
        raise InputError("a copy with several parts has one destination")
    if len(read) != len(written[0]):
        counts = f"{len(read) + 1} and {len(written[0]) + 1}"
        raise InputError(f"the two sides of a copy need equally many parts, not {counts}")
    return [pb.Part(source=a, destination=b) for a, b in zip(read, written[0], strict=True)]


def encode_names(tensors: str | Iterable[str]) -> Names:
    try:
        return Names(names=[tensors] if isinstance(tensors, str) else list(tensors))
    except (TypeError, ValueError):
        raise InputError(f"tensors must be a list of names, not {tensors!r}") from None


def _encode_index(dim: str, index: Any) -> pb.DimSelection:
    if isinstance(index, slice):
        start, stop, step = (
            None if bound is None else whole_number(bound, f"a bound of {dim!r}")
            for bound in (index.start, index.stop, index.step)
        )
        return pb.DimSelection(dim=dim, slice=pb.Slice(start=start, stop=stop, step=step))
    if isinstance(index, range):
        count = (index[-1] - index[0]) // index.step + 1 if index else 0  # `len` can overflow
        check_limit("MAX_SELECTED_INDICES", MAX_SELECTED_INDICES, count, "selected indices")
    # A torch or CuPy array may be on a GPU, where NumPy cannot read it, so go through a list.
    plain = (
        index if isinstance(index, np.ndarray) or not hasattr(index, "tolist") else index.tolist()
    )
    try:
        indices = np.atleast_1d(plain)
    except ValueError:
        indices = np.array([None])
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise InputError(
            f"select {dim!r} with a slice or a list of whole numbers, not {index!r:.80}"
        )
    check_limit("MAX_SELECTED_INDICES", MAX_SELECTED_INDICES, len(indices), "selected indices")
    return pb.DimSelection(dim=dim, indices=indices.astype(np.int64).tobytes())
