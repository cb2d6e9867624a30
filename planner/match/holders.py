"""Which ranks hold which boxes of each class, with every disagreement between them refused."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorway.core.cluster.topology import DeviceId
from tensorway.core.errors import InputError
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType, can_copy
from tensorway.core.tensors.layout import Holding, RankLayout, SetLayout
from tensorway.planner.match.tensor_classes import Classes


class Party(NamedTuple):
    """A rank on one side of a copy."""

    set_name: str
    rank: int
    is_destination: bool
    device: DeviceId
    layout: RankLayout


@dataclass(eq=False)
class Holders:
    """One class in one set: its type, and the ranks that hold each box that is not empty."""

    first_rank: int
    tensor: Holding
    ranks_of: dict[Box, list[int]] = field(default_factory=dict)


@dataclass(eq=False)
class Twins:
    """Sets on one side of a copy whose ranks hold the same boxes, such as equal replicas."""

    name: str  # of the first
    by_class: dict[int, Holders]
    first_parties: list[int] = field(default_factory=list)  # each set's rank 0


def find_twins(
    sets: Sequence[SetLayout], is_destination: bool, classes: Classes, parties: list[Party]
) -> list[Twins]:
    """Also appends the sets' ranks to `parties`."""
    found: dict[tuple[bytes, ...], Twins] = {}
    for layout in sets:
        key = tuple(rank.digest for rank in layout.ranks)
        if key not in found:
            found[key] = Twins(layout.name, _holders(layout, classes))
        found[key].first_parties.append(len(parties))
        parties += [
            Party(layout.name, number, is_destination, device, rank)
            for number, (rank, device) in enumerate(zip(layout.ranks, layout.devices, strict=True))
        ]
    return list(found.values())


def _holders(layout: SetLayout, classes: Classes) -> dict[int, Holders]:
    holders: dict[int, Holders] = {}
    for number, rank in enumerate(layout.ranks):
        for tensor_class, holding_number in classes.held[rank.catalog.digest]:
            holding = rank.holdings[holding_number]
            held_by = holders.get(tensor_class)
            if held_by is None:
                held_by = holders[tensor_class] = Holders(number, holding)
            for what in ("shape", "dtype", "dims"):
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
    """The tensor's dimension for each of the reference's; None if they cannot be paired."""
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

    order = dim_order(wanted, held)
    if order is None:
        raise refusal("dims", held.dims, wanted.dims)
    if reorder(wanted.shape, order) != held.shape:
        raise refusal("shape", held.shape, wanted.shape)
    if not can_copy(held.dtype, wanted.dtype):
        raise refusal("dtype", held.dtype, wanted.dtype)


def can_stand_in(
    other: Holding, reference: Holding, wire: DType, wanted: Sequence[Holding]
) -> bool:
    """Whether another source gives the very bytes that the reference would."""
    order = dim_order(other, reference)
    if order is None or reorder(other.shape, order) != reference.shape:
        return False
    # With an unnamed reference everything pairs by position, which names must not contradict.
    if other.dims and not reference.dims and any(w.dims not in ((), other.dims) for w in wanted):
        return False
    return other.dtype in (reference.dtype, wire)
