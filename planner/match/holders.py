"""Finds which ranks hold which boxes of each class of tensors.

`intersect` calls it. It raises InputError if the ranks of a set disagree on a tensor's shape, dtype
or dimension names, or if a source's tensor cannot be copied to a destination's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from tensorway.core.cluster.topology import DeviceId
from tensorway.core.errors import InputError
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import CASTABLE, DType, can_copy
from tensorway.core.tensors.layout import Holding, RankLayout, SetLayout
from tensorway.planner.match.tensor_classes import TensorClasses

_CODES = {DType.int8, *(dtype for dtype in DType if dtype.name.startswith("float8"))}


class CopyRank(NamedTuple):
    """A source or destination rank of a copy. Later passes use its index in `Matching.ranks`."""

    set_name: str
    number: int  # within its set
    is_destination: bool
    device: DeviceId
    layout: RankLayout


@dataclass(eq=False)
class Holders:
    """How one set holds one class: the tensors' type, and the ranks with each non-empty box."""

    first_rank: int
    tensor: Holding
    ranks_of: dict[Box, list[int]] = field(default_factory=dict)


@dataclass(eq=False)
class SetHolders:
    """How one set holds every class."""

    name: str
    by_class: dict[int, Holders]
    first_rank: int  # the number of its rank 0, counting the ranks of the sets before it


def find_holders(sets: Sequence[SetLayout], classes: TensorClasses) -> list[SetHolders]:
    first_ranks = accumulate((len(layout.ranks) for layout in sets), initial=0)
    return [
        SetHolders(layout.name, _holders(layout, classes), first_rank)
        for layout, first_rank in zip(sets, first_ranks, strict=False)
    ]


def _holders(layout: SetLayout, classes: TensorClasses) -> dict[int, Holders]:
    holders: dict[int, Holders] = {}
    for number, rank in enumerate(layout.ranks):
        for tensor_class, holding_number in classes.held[rank.catalog.digest]:
            holding = rank.holdings[holding_number]
            held_by = holders.get(tensor_class)
            if held_by is None:
                held_by = holders[tensor_class] = Holders(number, holding)
            for what in ("shape", "format", "dtype", "dims"):
                if getattr(holding, what) != getattr(held_by.tensor, what):
                    raise InputError(
                        f"the ranks of {layout.name!r} disagree on the {what} of tensor "
                        f"{classes.example[tensor_class]!r}: rank {held_by.first_rank} has "
                        f"{getattr(held_by.tensor, what)} and rank {number} has "
                        f"{getattr(holding, what)}"
                    )
            for box in holding.boxes:
                if 0 not in box.extent:
                    held_by.ranks_of.setdefault(box, []).append(number)
    return holders


def dim_order(tensor: Holding, reference: Holding) -> tuple[int, ...] | None:
    """For each dimension of `reference`, return the matching dimension of `tensor`.

    Dimensions pair by name if both have names, and by position otherwise. Returns None if the names
    differ.
    """
    if not (tensor.dims and reference.dims):
        return tuple(range(len(tensor.shape)))
    if set(tensor.dims) != set(reference.dims):
        return None
    return tuple(map(tensor.dims.index, reference.dims))


def reorder(values: tuple[int, ...], order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(values[dim] for dim in order)


def check_pair(name: str, source: str, held: Holding, destination: str, wanted: Holding) -> None:
    def refusal(what: str, theirs: object, ours: object) -> InputError:
        return InputError(
            f"tensor {name!r} has {what} {theirs} in source {source!r} "
            f"but {ours} in destination {destination!r}"
        )

    if held.format != wanted.format:
        raise refusal("the format", held.format or "none", wanted.format or "none")
    if held.format and held.dims and wanted.dims and held.dims != wanted.dims:
        raise refusal("blocks along", held.dims, wanted.dims)
    order = dim_order(wanted, held)
    if order is None:
        raise refusal("dims", held.dims, wanted.dims)
    if reorder(wanted.shape, order) != held.shape:
        raise refusal("shape", held.shape, wanted.shape)
    if not can_copy(held.dtype, wanted.dtype):
        error = refusal("dtype", held.dtype, wanted.dtype)
        if held.dtype in CASTABLE and wanted.dtype in _CODES:
            raise InputError(f"{error}. To quantise it, attach tw.Quantized(codes, scales, format)")
        raise error


def can_substitute(
    other: Holding, reference: Holding, wire: DType, wanted: Sequence[Holding]
) -> bool:
    """Return whether the source `other` would send exactly the bytes that `reference` would."""
    order = dim_order(other, reference)
    if order is None or reorder(other.shape, order) != reference.shape:
        return False
    # If the reference has no dimension names, all tensors pair by position. A source whose names
    # contradict a destination's cannot be used then.
    if other.dims and not reference.dims and any(w.dims not in ((), other.dims) for w in wanted):
        return False
    return other.dtype in (reference.dtype, wire) and other.format == reference.format
