"""What some memory holds: a version, and for each tensor how it differs from the origin's.

An agent keeps a `Contents` for each buffer of each rank (`nodeagent.ranks.ledger`). The coordinator
reads them to decide who may serve a pull, and derives the destination's from what it copies
(`coordinator.resolve.serving`). `mark_of_copy` is the one rule behind both.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntFlag
from functools import cached_property, reduce
from operator import and_, or_
from typing import NamedTuple

from tensorway.core.tensors.dtypes import DType, is_lossless
from tensorway.core.tensors.layout import Holding


class VersionId(NamedTuple):
    """Names a version. Two attachments of one trainer may use the same numbers."""

    origin: str
    # Changes when any rank of the origin attaches anew, and later ones sort higher. The origin's
    # own agents do not know it, and leave it empty.
    epoch: str
    number: int


class Mark(IntFlag):
    """How one tensor differs from the origin's. Never change a number: peers rely on it."""

    EXACT = 0
    # The tensor is what a copy from the origin gives this holder, but perhaps not another reader.
    ROUNDED = 1  # it was cast to a dtype that cannot hold all of the origin's values
    TRANSPOSED = 2  # its named dimensions are in another order
    RELABELLED = 4  # only one of the two names its dimensions, so they were paired by position
    ALIASED = 8  # the origin has no such tensor: it is filled only by being tied to another
    # The tensor is not what a copy from the origin gives, for example because `after` has run.
    CHANGED = 16
    # The user may need a warning, but the tensor can serve as usual.
    NARROWED = 32  # the origin's snapshot rounded it
    COARSE = 64  # it was rounded on the way, though its dtype here could hold more
    QUANTIZED = 128  # it is codes or scales, which only a reader with the same format can use
    # It was cast from float16, which unlike other dtypes is quantised without rounding to bfloat16.
    FROM_FLOAT16 = 256


def mark_of_copy(mark: Mark, held: Holding, wanted: Holding) -> Mark:
    """The mark of a tensor held as `wanted`, once copied from one that has `mark` and is `held`.

    It has CHANGED unless the copy gives the very bytes that a copy from the origin would.
    """
    if mark & Mark.ALIASED:
        mark = mark & ~Mark.ALIASED | Mark.CHANGED
    if held.format or wanted.format:
        return _mark_of_quantized(mark, held, wanted)
    if wanted.dtype is not held.dtype:
        if held.dtype is DType.float16:
            mark |= Mark.FROM_FLOAT16
        if mark & Mark.ROUNDED:
            mark |= Mark.CHANGED
        if wanted.dtype.itemsize < held.dtype.itemsize:
            mark &= ~Mark.COARSE
        elif mark & (Mark.ROUNDED | Mark.NARROWED):
            mark |= Mark.COARSE
        if not is_lossless(held.dtype, wanted.dtype):
            mark |= Mark.ROUNDED
    return _with_dims(mark, held, wanted)


def _mark_of_quantized(mark: Mark, held: Holding, wanted: Holding) -> Mark:
    if held.format:
        alike = (held.format, held.dtype, held.dims) == (wanted.format, wanted.dtype, wanted.dims)
        return mark if alike else mark | Mark.CHANGED
    # Quantising begins by rounding to bfloat16, so it does no harm if a holder has done that.
    if mark & Mark.FROM_FLOAT16 or (mark & Mark.ROUNDED and held.dtype is DType.float16):
        mark |= Mark.CHANGED
    return _with_dims(mark & ~Mark.COARSE | Mark.ROUNDED | Mark.QUANTIZED, held, wanted)


def _with_dims(mark: Mark, held: Holding, wanted: Holding) -> Mark:
    if wanted.dims != held.dims and len(held.shape) > 1:
        by_name = bool(held.dims and wanted.dims)
        if (mark & Mark.TRANSPOSED and not by_name) or (mark & Mark.RELABELLED and wanted.dims):
            mark |= Mark.CHANGED
        mark |= Mark.TRANSPOSED if by_name else Mark.RELABELLED
    return mark


@dataclass(frozen=True)
class Marks:
    """The mark of every tensor, kept as the usual one and the exceptions, which are few."""

    usual: Mark = Mark.EXACT
    others: frozenset[tuple[str, Mark]] = frozenset()

    @classmethod
    def of(cls, marks: Mapping[str, Mark], usual: Mark | None = None) -> "Marks":
        if usual is None:
            usual = Counter(marks.values()).most_common(1)[0][0] if marks else Mark.EXACT
        return cls(usual, frozenset(item for item in marks.items() if item[1] != usual))

    @cached_property
    def by_name(self) -> dict[str, Mark]:
        return dict(self.others)

    @cached_property
    def combined(self) -> Mark:
        """Every bit that some tensor has."""
        return reduce(or_, set(self.by_name.values()), self.usual)

    @cached_property
    def common(self) -> Mark:
        """The bits that every tensor has."""
        return reduce(and_, set(self.by_name.values()), self.usual)

    def __getitem__(self, name: str) -> Mark:
        return self.by_name.get(name, self.usual)

    def __or__(self, other: "Marks") -> "Marks":
        if self == other:
            return self
        names = self.by_name.keys() | other.by_name.keys()
        return Marks.of({n: self[n] | other[n] for n in names}, self.usual | other.usual)

    def replacing(self, marks: Mapping[str, Mark]) -> "Marks":
        return Marks.of({**self.by_name, **marks}, self.usual)


@dataclass(frozen=True)
class Contents:
    version: VersionId
    marks: Marks = field(default_factory=Marks)
    # The tensors that are at this version, or None for all. The rest are from an earlier copy.
    only: frozenset[str] | None = None

    def covers(self, names: Iterable[str]) -> bool:
        return self.only is None or self.only.issuperset(names)

    def shared_with(self, other: "Contents") -> "Contents":
        """What a set holds, given what two of its ranks hold of one version."""
        limits = [only for only in (self.only, other.only) if only is not None]
        only = frozenset.intersection(*limits) if limits else None
        return Contents(self.version, self.marks | other.marks, only)
