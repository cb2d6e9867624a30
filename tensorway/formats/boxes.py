"""Box arithmetic for code that reads or writes a shard one part at a time."""

from collections.abc import Iterable, Iterator
from itertools import product
from math import prod

from tensorway.core.tensors.box import Box


def overlap(first: Box, second: Box) -> Box | None:
    start = tuple(map(max, first.offset, second.offset))
    stop = (min(a.stop, b.stop) for a, b in zip(first.slices, second.slices, strict=True))
    extent = tuple(end - at for at, end in zip(start, stop, strict=True))
    return Box(start, extent) if all(n > 0 for n in extent) else None


def within(inner: Box, outer: Box) -> tuple[slice, ...]:
    """Returns the slices that select `inner` from an array that holds `outer`."""
    start = tuple(at - base for at, base in zip(inner.offset, outer.offset, strict=True))
    return Box(start, inner.extent).slices


def uncovered(box: Box, covers: Iterable[Box]) -> Box | None:
    """Returns some part of `box` that none of `covers` holds, or None if they cover it all."""
    left = [box] if box.size else []
    for cover in covers:
        left = [rest for part in left for rest in subtract(part, cover)]
    return left[0] if left else None


def blocks(box: Box, most: int) -> Iterator[Box]:
    """Cuts `box` into boxes of at most `most` elements.

    Their elements, one box after another, are those of `box` in row-major order.
    """
    if box.size <= most:
        if box.size:
            yield box
        return
    dim = next(dim for dim in range(len(box.extent)) if prod(box.extent[dim + 1 :]) <= most)
    step = most // prod(box.extent[dim + 1 :])
    span = box.slices[dim]
    for outer in product(*(range(rows.start, rows.stop) for rows in box.slices[:dim])):
        for at in range(span.start, span.stop, step):
            extent = (*(1,) * dim, min(step, span.stop - at), *box.extent[dim + 1 :])
            yield Box((*outer, at, *box.offset[dim + 1 :]), extent)


def subtract(box: Box, cover: Box) -> Iterator[Box]:
    """Yields disjoint boxes that together are the part of `box` outside `cover`."""
    common = overlap(box, cover)
    if common is None:
        yield box
        return
    for dim, (whole, taken) in enumerate(zip(box.slices, common.slices, strict=True)):
        for start, stop in ((whole.start, taken.start), (taken.stop, whole.stop)):
            if start < stop:
                yield Box(
                    (*common.offset[:dim], start, *box.offset[dim + 1 :]),
                    (*common.extent[:dim], stop - start, *box.extent[dim + 1 :]),
                )
