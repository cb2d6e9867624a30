"""Hand-written plans for a library that only moves bytes between registered buffers."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.ranks import Rank, Scene

CHAIN_CHUNK = 256 << 10
Wait = Callable[[], object]


class Mover(Rank):
    """A subclass registers `block`, and gives `address`, `connect` and `post`."""

    progress: Callable[[], object] | None = None

    def __init__(self, scene: Scene, rank: int, folder: Path) -> None:
        super().__init__(scene, rank, folder)
        if self.case.replicas:
            direct = functools.partial(self._write, False)
            self.setups = {"the source writes to each": direct, "a hand-written chain": self._chain}
        else:
            self.setups = {
                "write, a descriptor a piece": functools.partial(self._write, False),
                "read, a descriptor a piece": functools.partial(self._read, False),
                "write, packed at both ends": functools.partial(self._write, True),
            }

    def address(self) -> Any:
        raise NotImplementedError

    def connect(self, addresses: Sequence[Any]) -> None:
        raise NotImplementedError

    def post(self, write: bool, peer: int, local: Any, remote: Any, lengths: Any) -> Wait:
        raise NotImplementedError

    def card(self) -> tuple[int, Any]:
        return self.block.ctypes.data, self.address()

    def meet(self, cards: Sequence[tuple[int, Any]]) -> list[str]:
        self._bases, addresses = zip(*cards, strict=True)
        self.connect(addresses)
        return super().meet(cards)

    def _write(self, packed: bool, turn: int) -> None:
        if self.is_source:
            waits = []
            for peer in self.peers:
                self._pack_if_needed(peer, packed, turn)
                waits.append(self.post(True, peer, *self._spans(self.rank, peer, packed, turn)))
            for peer, wait in zip(self.peers, waits, strict=True):
                wait()
                self.signal(peer)
            return
        for _ in self.peers:
            peer = self.next_signal(self.progress)
            if packed:
                self.packers[peer](turn)

    def _read(self, packed: bool, turn: int) -> None:
        if self.is_source:
            for peer in self.peers:
                self._pack_if_needed(peer, packed, turn)
                self.signal(peer)
            for _ in self.peers:
                self.next_signal(self.progress)
            return
        waits = {}
        for _ in self.peers:
            peer = self.next_signal(self.progress)
            theirs, ours, lengths = self._spans(peer, self.rank, packed, turn)
            waits[peer] = self.post(False, peer, ours, theirs, lengths)
        for peer, wait in waits.items():
            wait()
            self.signal(peer)

    def _chain(self, turn: int) -> None:
        after = self.rank + 1
        for start, stop in itertools.pairwise(chain_cuts(self.memory.nbytes)):
            if not self.is_source:
                self.next_signal(self.progress)
            if after in self.case.ranks:
                ends = [np.array([self._bases[rank] + start]) for rank in (self.rank, after)]
                self.post(True, after, *ends, np.array([stop - start]))()
                self.signal(after)

    def _pack_if_needed(self, peer: int, packed: bool, turn: int) -> None:
        if packed or self.case.runs(self.rank, peer, turn).source is None:
            self.packers[peer](turn)

    def _spans(self, source: int, destination: int, packed: bool, turn: int) -> tuple:
        """Addresses in the source and in the destination, and lengths."""
        if packed:
            ours, theirs = (
                self.staging_span(source, destination),
                self.staging_span(destination, source),
            )
            read, written = np.array([2 * ours.start]), np.array([2 * theirs.start])
            lengths = np.array([2 * (ours.stop - ours.start)])
        else:
            read, written, lengths = self.case.runs(source, destination, turn)
            if read is None:
                read = 2 * self.staging_span(source, destination).start + lengths.cumsum() - lengths
        return read + self._bases[source], written + self._bases[destination], lengths


def chain_cuts(nbytes: int) -> list[int]:
    return [*range(0, nbytes, CHAIN_CHUNK), nbytes]
