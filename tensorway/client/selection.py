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

    def __repr__(self) -> str:
        return f"<Selection of {self.name!r}>"

    def select(self, tensors: str | Iterable[str] | None = None, **dims: Any) -> "Selection":
        """Return a narrower selection, such as `select("layer.*", page=[3, 9])`.

        `tensors` is a name, a glob, or a list of them. Each keyword is a dimension named in
        `Shard(dims=...)`, and takes a list, a slice or one index. A copy writes the source's n-th
        selected index to the destination's n-th.
        """
        narrowed = Selection(self.name)
        message = narrowed._message
        message.CopyFrom(self._message)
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
