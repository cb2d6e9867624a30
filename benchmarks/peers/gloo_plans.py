"""gloo for KV pages and for replicas. gloo.py has it for resharding weights."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.peers.gloo import GATHER
from benchmarks.peers.one_sided import chain_cuts
from benchmarks.peers.ranks import PeerRank, Scenario


def join(rank: PeerRank, name: str, members: Sequence[int]) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = rank.host.interface
    place = {"rank": members.index(rank.rank), "world_size": len(members)}
    dist.init_process_group("gloo", f"file://{rank.folder}/{name}", **place)


def tensor(array: np.ndarray) -> torch.Tensor:
    """gloo moves any 16 bits as float16."""
    return torch.from_numpy(array.view(np.float16))


class ByHandRank(PeerRank):
    def __init__(self, scenario: Scenario, rank: int, folder: Path) -> None:
        super().__init__(scenario, rank, folder)
        join(self, "store", self.case.ranks)
        if self.case.replicas:
            self.setups = {"a hand-written chain": self._chain}
        else:
            self.setups = {"a message a pair": self._pairs}

    def _pairs(self, iteration: int) -> None:
        works = {}
        for peer, flat in self.staging.items():
            if self.is_source:
                self.packers[peer](iteration)
            works[peer] = (dist.isend if self.is_source else dist.irecv)(tensor(flat), peer)
        for peer, work in works.items():
            work.wait()
            if not self.is_source:
                self.packers[peer](iteration)

    def _chain(self, iteration: int) -> None:
        cuts = itertools.pairwise(chain_cuts(self.memory.nbytes))
        chunks = [tensor(self.memory[start // 2 : stop // 2]) for start, stop in cuts]
        numbered, sends = list(enumerate(chunks)), []
        receives = [dist.irecv(x, self.rank - 1, tag=n) for n, x in numbered if not self.is_source]
        for n, chunk in numbered:
            if receives:
                receives[n].wait()
            if self.rank + 1 in self.case.ranks:
                sends.append(dist.isend(chunk, self.rank + 1, tag=n))
        for work in sends:
            work.wait()


class CollectivesRank(PeerRank):
    def __init__(self, scenario: Scenario, rank: int, folder: Path) -> None:
        super().__init__(scenario, rank, folder)
        join(self, "store", self.case.ranks)
        if self.case.replicas:
            self.setups = {"broadcast": lambda iteration: dist.broadcast(tensor(self.memory), 0)}
            return
        self.setups = {GATHER: self._gather}
        sources = self.case.sources
        self._sources = dist.new_group(range(sources))
        self._broadcast_group = dist.new_group([0, *self.case.ranks[sources:]])
        self._whole: Any = None
        if rank == 0 or not self.is_source:
            self._whole = np.full((sources, self.case.nbytes // 2 // sources), 0, np.uint16)
        if not self.is_source:
            (source,) = self.peers
            theirs = self.case.peers(source)
            ours = self._whole[source].reshape(len(theirs), -1)[theirs.index(rank)]
            self._unpack = self.case.packer(rank, self.memory, source, ours)

    def _gather(self, iteration: int) -> None:
        if self.is_source:
            for pack in self.packers.values():
                pack(iteration)
            parts = list(tensor(self._whole)) if self.rank == 0 else None
            dist.gather(tensor(self.block[len(self.memory) :]), parts, 0, self._sources)
        if self._whole is not None:
            dist.broadcast(tensor(self._whole), 0, self._broadcast_group)
        if not self.is_source:
            self._unpack(iteration)
