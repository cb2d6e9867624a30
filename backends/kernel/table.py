"""The kernel's table, as pieces.h reads it."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_DIMS, MAX_SELECTED_DIMS
from tensorway.core.plans.run import Picks

HEADER = Path(__file__).with_name("pieces.h")

DIM = np.dtype([("extent", np.int64), ("source", np.int64), ("destination", np.int64)])
ROW = np.dtype(
    [
        ("start", np.int64),
        ("size", np.int64),
        ("source", np.int64),
        ("destination", np.int64),
        ("source_type", np.uint8),
        ("wire_type", np.uint8),
        ("destination_type", np.uint8),
        ("source_itemsize", np.uint8),
        ("wire_itemsize", np.uint8),
        ("destination_itemsize", np.uint8),
        ("ndim", np.uint8),
        ("unused", np.uint8),
        ("dims", DIM, (MAX_DIMS,)),
        ("source_page", np.int64, (MAX_SELECTED_DIMS,)),
        ("destination_page", np.int64, (MAX_SELECTED_DIMS,)),
    ]
)


class Seams(NamedTuple):
    """Each row of a stream is lines, which come in turn from that row of these two tables."""

    lower: NDArray[np.void]
    upper: NDArray[np.void]
    lines: NDArray[np.int64]  # [row]: the bytes of a lower and of an upper line


@dataclass(frozen=True, eq=False)
class Table:
    """A stage's stream, with an address for every element on each side.

    A table of one stage has that stage's memory on both sides, so it can both pack and unpack.
    """

    rows: NDArray[np.void]  # of ROW
    # For each paged dimension, the least extent that any of the side's shards has.
    source_limits: tuple[int, ...]
    destination_limits: tuple[int, ...]
    seams: Seams | None = None  # only on the host; `rows` then give only sizes and types

    @property
    def size(self) -> int:
        """Bytes of the stream, for one page."""
        return int(self.rows["start"][-1] + self.rows["size"][-1]) if len(self.rows) else 0

    def written(self, start: int, stop: int, pages: int = 1) -> int:
        """The bytes that a range of the stream takes in the destination's dtypes."""
        begins = self.rows["start"] * pages
        ends = begins + self.rows["size"] * pages
        elements = (ends.clip(start, stop) - begins.clip(start, stop)) // self.rows["wire_itemsize"]
        return int(elements @ self.rows["destination_itemsize"])


def checked_pages(picks: Picks, limits: tuple[int, ...], count: int) -> NDArray[np.int64]:
    """The page indices as the kernel reads them. It trusts them, so all must come through here."""
    pages = np.ascontiguousarray(picks.pages, np.int64)
    if pages.shape != (count, len(limits)):
        raise InputError(f"expected {count} pages of {len(limits)} indices, not {pages.shape}")
    for column, (dim, limit) in enumerate(zip(picks.paged_dims, limits, strict=True)):
        # Seen as unsigned, a negative index is the largest of all.
        if count and pages[:, column].view(np.uint64).max() >= limit:
            index = next(index for index in pages[:, column].tolist() if not 0 <= index < limit)
            raise InputError(f"index {index} is outside dimension {dim!r}, whose size is {limit}")
    return pages
