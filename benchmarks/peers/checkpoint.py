"""torch.distributed.checkpoint, through a RAM disk that both sides see, with no fsync."""

import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from benchmarks.peers.cases import PagesCase
from benchmarks.peers.gloo_plans import join, tensor
from benchmarks.peers.ranks import CannotRunError, PeerRank, Scenario


class CheckpointRank(PeerRank):
    def __init__(self, scenario: Scenario, rank: int, folder: Path) -> None:
        if scenario.case.replicas:
            raise CannotRunError("needs a shared file system, and a RAM disk would skip the links")
        super().__init__(scenario, rank, folder)
        # torch warns that it overwrites the files of the last iteration.
        warnings.simplefilter("ignore")
        side = [other for other in self.case.ranks if self.case.is_source(other) == self.is_source]
        join(self, f"store-{self.is_source}", side)
        self._others = [other for other in self.case.ranks if other not in side]
        self._packs = isinstance(self.case, PagesCase)
        self._state = self._packed_state() if self._packs else self._sharded_state(len(side))
        self._planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        self.setups = {"a RAM disk, cached plans": self._save if self.is_source else self._load}

    def _packed_state(self) -> dict[str, torch.Tensor]:
        return {str(sorted((self.rank, peer))): tensor(x) for peer, x in self.staging.items()}

    def _sharded_state(self, ranks: int) -> dict[str, torch.Tensor]:
        mesh, dim, state = init_device_mesh("cpu", (ranks,)), 0 if self.is_source else 1, {}
        arrays = self.case.arrays(self.rank, self.memory)
        for (name, shape), array in zip(self.case.shapes.items(), arrays, strict=True):
            whole = torch.empty(shape, device="meta")
            placement = Shard(dim) if dim < len(shape) else Replicate()
            state[name] = DTensor.from_local(
                tensor(array), mesh, [placement], shape=whole.shape, stride=whole.stride()
            )
        return state

    def _save(self, iteration: int) -> None:
        self._pack(iteration)
        writer = dcp.FileSystemWriter(self.folder / "checkpoint", sync_files=False)
        dcp.save(self._state, storage_writer=writer, planner=self._planner)
        for other in self._others:
            self.signal(other)

    def _load(self, iteration: int) -> None:
        for _ in self._others:
            self.next_signal()
        dcp.load(self._state, checkpoint_id=self.folder / "checkpoint")
        self._pack(iteration)

    def _pack(self, iteration: int) -> None:
        for pack in self.packers.values() if self._packs else ():
            pack(iteration)
