"""The kernel's table of strided pieces. `ROW` must match `tw_row` in pieces.h byte for byte."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_DIMS, MAX_SELECTED_DIMS
from tensorway.core.plans.run import Picks

# The headers that the GPU's kernel shares with the host's.
HEADERS = tuple(Path(__file__).with_name(name) for name in ("pieces.h", "formats.h"))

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
        ("quantizes", np.uint8),
        ("dims", DIM, (MAX_DIMS,)),
        ("source_page", np.int64, (MAX_SELECTED_DIMS,)),
        ("destination_page", np.int64, (MAX_SELECTED_DIMS,)),
    ]
)
_BLOCKS = ("format", "scales", "pitch", "itemsize", "top", "left", "log2_height", "log2_width")
_ROW_AS_BLOCKS = np.dtype(
    {
        "names": _BLOCKS,
        "formats": [np.int64] * len(_BLOCKS),
        "offsets": range(ROW.itemsize - 8 * len(_BLOCKS), ROW.itemsize, 8),
        "itemsize": ROW.itemsize,
    }
)


def blocks_of(rows: NDArray[np.void]) -> NDArray[np.void]:
    """A view of the `tw_blocks` of rows that quantise, which take the place of the pages."""
    return rows.view(_ROW_AS_BLOCKS)


class SeamParts(NamedTuple):
    """The two halves of a table whose boxes are each split at a seam between two ranks.

    A line is one stretch of a box on one side of its seam. In the stream, a row's lines alternate:
    one from that row of `lower`, then one from that row of `upper`.
    """

    lower: NDArray[np.void]
    upper: NDArray[np.void]
    lines: NDArray[np.int64]  # [row]: the bytes of a lower and of an upper line


@dataclass(frozen=True, eq=False)
class CopyTable:
    """Says where each element of a stage's stream lies, on the side read and the side written.

    A table of one stage has that stage's memory on both sides, so it can both pack and unpack.
    """

    rows: NDArray[np.void]  # of ROW
    # For each paged dimension, the smallest extent among that side's shards. Page indices must be
    # below it.
    source_limits: tuple[int, ...]
    destination_limits: tuple[int, ...]
    # Only the host backend uses seams. With them, `rows` gives only sizes and dtypes.
    seams: SeamParts | None = None

    @property
    def size(self) -> int:
        """The length of the stream in bytes, for one page."""
        return int(self.rows["start"][-1] + self.rows["size"][-1]) if len(self.rows) else 0

    def written(self, start: int, stop: int, pages: int = 1) -> int:
        """The bytes that a range of the stream takes in the destination's dtypes."""
        begins = self.rows["start"] * pages
        ends = begins + self.rows["size"] * pages
        elements = (ends.clip(start, stop) - begins.clip(start, stop)) // self.rows["wire_itemsize"]
        return int(elements @ self.rows["destination_itemsize"])


def checked_pages(picks: Picks, limits: tuple[int, ...], count: int) -> NDArray[np.int64]:
    """Checks a run's page indices against `limits`, and returns them as the kernel reads them.

    The kernel does not check them again, so every page list must pass through here.
    """
    pages = np.ascontiguousarray(picks.pages, np.int64)
    if pages.shape != (count, len(limits)):
        raise InputError(f"expected {count} pages of {len(limits)} indices, not {pages.shape}")
    for column, (dim, limit) in enumerate(zip(picks.paged_dims, limits, strict=True)):
        # Viewed as unsigned, a negative index is huge, so one comparison checks both bounds.
        if count and pages[:, column].view(np.uint64).max() >= limit:
            index = next(index for index in pages[:, column].tolist() if not 0 <= index < limit)
            raise InputError(f"index {index} is outside dimension {dim!r}, whose size is {limit}")
    return pages
