"""Hand-written plans for libraries that only read and write a peer's registered memory."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.ranks import PeerRank, Scenario

CHAIN_CHUNK = 256 << 10
Wait = Callable[[], object]


class OneSidedRank(PeerRank):
    """A subclass registers `block`, and defines `address`, `connect` and `post`."""

    progress: Callable[[], object] | None = None

    def __init__(self, scenario: Scenario, rank: int, folder: Path) -> None:
        super().__init__(scenario, rank, folder)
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

    def contact_info(self) -> tuple[int, Any]:
        return self.block.ctypes.data, self.address()

    def connect_peers(self, contacts: Sequence[tuple[int, Any]]) -> list[str]:
        self._bases, addresses = zip(*contacts, strict=True)
        self.connect(addresses)
        return super().connect_peers(contacts)

    def _write(self, packed: bool, iteration: int) -> None:
        if self.is_source:
            waits = []
            for peer in self.peers:
                self._pack_if_needed(peer, packed, iteration)
                waits.append(
                    self.post(True, peer, *self._spans(self.rank, peer, packed, iteration))
                )
            for peer, wait in zip(self.peers, waits, strict=True):
                wait()
                self.signal(peer)
            return
        for _ in self.peers:
            peer = self.next_signal(self.progress)
            if packed:
                self.packers[peer](iteration)

    def _read(self, packed: bool, iteration: int) -> None:
        if self.is_source:
            for peer in self.peers:
                self._pack_if_needed(peer, packed, iteration)
                self.signal(peer)
            for _ in self.peers:
                self.next_signal(self.progress)
            return
        waits = {}
        for _ in self.peers:
            peer = self.next_signal(self.progress)
            theirs, ours, lengths = self._spans(peer, self.rank, packed, iteration)
            waits[peer] = self.post(False, peer, ours, theirs, lengths)
        for peer, wait in waits.items():
            wait()
            self.signal(peer)

    def _chain(self, iteration: int) -> None:
        after = self.rank + 1
        for start, stop in itertools.pairwise(chain_cuts(self.memory.nbytes)):
            if not self.is_source:
                self.next_signal(self.progress)
            if after in self.case.ranks:
                ends = [np.array([self._bases[rank] + start]) for rank in (self.rank, after)]
                self.post(True, after, *ends, np.array([stop - start]))()
                self.signal(after)

    def _pack_if_needed(self, peer: int, packed: bool, iteration: int) -> None:
        if packed or self.case.byte_ranges(self.rank, peer, iteration).source is None:
            self.packers[peer](iteration)

    def _spans(self, source: int, destination: int, packed: bool, iteration: int) -> tuple:
        """Returns the addresses in the source, those in the destination, and the lengths."""
        if packed:
            ours, theirs = (
                self.staging_span(source, destination),
                self.staging_span(destination, source),
            )
            read, written = np.array([2 * ours.start]), np.array([2 * theirs.start])
            lengths = np.array([2 * (ours.stop - ours.start)])
        else:
            read, written, lengths = self.case.byte_ranges(source, destination, iteration)
            if read is None:
                read = 2 * self.staging_span(source, destination).start + lengths.cumsum() - lengths
        return read + self._bases[source], written + self._bases[destination], lengths


def chain_cuts(nbytes: int) -> list[int]:
    return [*range(0, nbytes, CHAIN_CHUNK), nbytes]
