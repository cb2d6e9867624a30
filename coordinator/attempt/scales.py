"""The measuring phase of an attempt that quantises its source.

While the attempt holds its locks, each source rank finds the scales of its blocks. It reports those
of the blocks that its shards cut. The largest of each block's goes back with the command to start.
"""

from collections.abc import Mapping
from functools import lru_cache
from math import prod

import numpy as np
from numpy.typing import NDArray

from tensorway.coordinator.attempt.spec import AttemptSpec
from tensorway.coordinator.resolve.quantizing import Quantizing
from tensorway.core.tensors.layout import RankLayout
from tensorway.core.tensors.quantizing.cut_blocks import cut_blocks
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.layouts import encode_rank_layout


class ScaleExchange:
    def __init__(self, attempt: int, spec: AttemptSpec) -> None:
        assert spec.quantizing is not None
        self._attempt, self._quantizing, self._ranks = attempt, spec.quantizing, spec.measured_ranks
        self._merger = _merger(spec.quantizing, tuple(rank.rank for rank in self._ranks))
        self._partial: dict[int, bytes] = {}

    def requests(self) -> dict[str, pb.Command]:
        """The command to measure, for each node of the source."""
        recipe, commands = _encoded(self._quantizing.recipe), dict[str, pb.Command]()
        for rank in self._ranks:
            if (node := rank.device.node) not in commands:
                commands[node] = pb.Command(
                    measure=pb.Measure(attempt=self._attempt, recipe=recipe)
                )
            commands[node].measure.attachments.append(rank.attachment)
        return commands

    def add(self, partial_scales: Mapping[int, bytes]) -> None:
        self._partial.update(partial_scales)

    @property
    def is_complete(self) -> bool:
        """Whether every rank has reported as many scales as its shards cut blocks."""
        sizes = [len(self._partial.get(rank.attachment, b"")) for rank in self._ranks]
        return sizes == [4 * wide + narrow for wide, narrow in self._merger.counts]

    def starts(self) -> dict[str, pb.Command]:
        """The command to start, for each node whose ranks cut a block."""
        partial = [self._partial.get(rank.attachment, b"") for rank in self._ranks]
        commands: dict[str, pb.Command] = {}
        for rank, scales in zip(self._ranks, self._merger.merge(partial), strict=True):
            if scales:
                message = commands.setdefault(rank.device.node, pb.Command()).start_with
                message.attempt, message.scales[rank.attachment] = self._attempt, scales
        return commands


class ScaleMerger:
    """Knows which block each of the ranks' partial scales belongs to."""

    def __init__(self, quantizing: Quantizing, ranks: tuple[int, ...]) -> None:
        layout, recipe = quantizing.structure.layout, quantizing.recipe
        names = [name for name, wanted in recipe.items() if wanted.is_scales]
        sizes = [prod(layout.tensors[name].shape) for name in names]
        first_blocks = dict(zip(names, np.cumsum([0, *sizes]).tolist(), strict=False))
        firsts = lru_cache(None)(
            lambda catalog: np.array([first_blocks.get(name, -1) for name in catalog.names])
        )
        views = (layout.ranks[rank] for rank in ranks)
        found = [_blocks(view, recipe, firsts(view.catalog)) for view in views]
        # For each rank, how many of its scales have four bytes, and how many have one.
        self.counts = [(len(wide), len(narrow)) for wide, narrow in found]
        blocks = np.concatenate([part for both in found for part in both])
        distinct, self._places = np.unique(blocks, return_inverse=True)
        self._size = len(distinct)

    def merge(self, partial: list[bytes]) -> list[bytes]:
        parts: list[NDArray[np.unsignedinteger]] = []
        for scales, (wide, _) in zip(partial, self.counts, strict=True):
            parts += np.frombuffer(scales, "<u4", wide), np.frombuffer(scales[4 * wide :], "u1")
        largest = np.zeros(self._size, "<u4")
        np.maximum.at(largest, self._places, np.concatenate(parts))
        merged = np.split(largest[self._places], np.cumsum(self.counts)[:-1])
        pairs = zip(merged[::2], merged[1::2], strict=True)
        return [wide.tobytes() + narrow.astype("u1").tobytes() for wide, narrow in pairs]


_merger = lru_cache(16)(ScaleMerger)


@lru_cache(64)
def _encoded(recipe: RankLayout) -> bytes:
    return encode_rank_layout(recipe).SerializeToString()


def _blocks(
    view: RankLayout, recipe: RankLayout, firsts: NDArray[np.int64]
) -> list[NDArray[np.int64]]:
    """Numbers a view's cut blocks: those with scales of four bytes, and those with one.

    `firsts` has the number of each tensor's first block, or -1 if it is not measured scales.
    """
    found: dict[int, list[NDArray[np.int64]]] = {n: [np.zeros(0, np.int64)] for n in (4, 1)}
    for tensors, holding, _, box in cut_blocks(view, recipe, np.flatnonzero(firsts >= 0)):
        down, across = (np.arange(span.start, span.stop) for span in box.slices)
        inside = (down[:, None] * holding.shape[1] + across).ravel()
        found[holding.dtype.itemsize].append((firsts[tensors, None] + inside).ravel())
    return [np.concatenate(parts) for parts in found.values()]
