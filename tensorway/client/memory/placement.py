"""Makes a rank's arrays reachable by its worker: where they are if it can, staged if not."""

import os
import secrets
import warnings
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from tensorway.client.memory.collect import Collected
from tensorway.client.memory.segments import Segments, in_this_process
from tensorway.client.memory.staging import Staging
from tensorway.client.view import is_torch
from tensorway.core.cluster.topology import Device
from tensorway.core.errors import InputError
from tensorway.core.tensors.dtypes import DType
from tensorway.memory.arena import owners_of
from tensorway.memory.memfd import SharedBuffer
from tensorway.protos import local_pb2 as pb
from tensorway.protos.convert.runs import encode_memory_map

_THIS_IMPORT = secrets.token_bytes(12)


@dataclass(frozen=True)
class Policy:
    who: str
    device: Device
    versioned: bool
    share: bool
    snapshots: int
    snapshot_dtype: DType | None


class Placement:
    """Keeps alive all that the worker has mapped."""

    def __init__(
        self, collected: Collected, policy: Policy, previous: "Placement | None" = None
    ) -> None:
        self._policy = policy
        self.collected = collected
        self._stagings: list[Staging] = []
        try:
            self._move_torch_tensors()  # for snapshots too: side by side, they copy faster
            if policy.snapshots:
                self._stagings = previous._stagings if previous else self._make_snapshots()
            else:
                self._share_or_stage(previous)
        except InputError as error:
            raise InputError(f"{policy.who}: {error}") from None
        self._lease, self._gathered = None, None
        if tensors := self.collected.torch_tensors:
            from tensorway.client.pytorch.modules import GatheredCopies
            from tensorway.client.pytorch.sharing import Lease

            self._gathered = GatheredCopies(tensors)
            self._lease = None if policy.snapshots else Lease(self._host_tensors())
        self._buffers: list[SharedBuffer] = []
        # A torch tensor can drop its storage while the worker still serves the version in it.
        self._owners = owners_of(view.address for view in self.collected.views)
        self.message = pb.Memory()
        segments, views = Segments(policy.device), self.collected.views
        for twins in [staging.twins for staging in self._stagings] or [{}]:
            memory, buffers = segments.describe(
                [twins.get(n, view) for n, view in enumerate(views)]
            )
            self.message.banks.append(encode_memory_map(memory))
            self._buffers += buffers
        self.was_reallocated = segments.were_replaced if policy.device.is_gpu else lambda: False
        # With originals, the agent has the client finish each copy into it.
        if (self._stagings or self._gathered) and not policy.snapshots:
            self.message.originals.CopyFrom(encode_memory_map(in_this_process(views)))
            self.message.process = _THIS_IMPORT + os.getpid().to_bytes(4, "little")

    @property
    def fds(self) -> list[int]:
        return [buffer.fd for buffer in self._buffers]

    @property
    def is_staged(self) -> bool:
        return bool(self._stagings)

    def stage_in(self, bank: int = 0) -> None:
        if self._stagings:
            self._stagings[bank].fill(self.collected)

    def stage_out(self, names: Container[str] | None) -> None:
        if self._stagings:
            self._stagings[0].deliver(self.collected, names)

    def drop_gathered_copies(self) -> None:
        if self._gathered is not None:
            self._gathered.drop()

    def release(self, offloading: bool = False) -> None:
        """The worker has unmapped it. For `offloading`, torch gets its storages back."""
        if self._lease is not None:
            self._lease.end()
        if offloading and (tensors := self._host_tensors()):
            from tensorway.client.pytorch.sharing import move_to_private

            move_to_private(tensors)

    def _host_tensors(self) -> list[Any]:
        return [
            v.data for v in self.collected.views if is_torch(v.data) and v.size and not v.on_gpu
        ]

    def _make_snapshots(self) -> list[Staging]:
        policy, layout = self._policy, self.collected.narrowed(self._policy.snapshot_dtype)
        every = [holding.dtype for _, holding in layout.items() for _ in holding.boxes]
        dtypes = {n: dtype for n, dtype in enumerate(every) if self.collected.views[n].size}
        return [Staging(self.collected, dtypes, policy.device) for _ in range(policy.snapshots)]

    def _move_torch_tensors(self) -> None:
        policy = self._policy
        if policy.device.is_gpu or not policy.share or not self.collected.can_move:
            return
        views = [self.collected.views[number] for number in self._obstacles()]
        if movable := [view.data for view in views if is_torch(view.data) and not view.on_gpu]:
            from tensorway.client.pytorch.sharing import move_to_shared

            move_to_shared(movable, must=not policy.versioned)
            self.collected = self.collected.reread()

    def _share_or_stage(self, previous: "Placement | None") -> None:
        policy, obstacles = self._policy, self._obstacles()
        if not obstacles:
            return
        number, reason = next(iter(obstacles.items()))
        name = self.collected.name_of(number)
        if not policy.versioned:
            raise InputError(
                f"versioned=False needs memory that can be shared, "
                f"and tensor {name!r} cannot be: {reason}"
            )
        if (
            previous
            and previous._stagings
            and previous._stagings[0].fits(self.collected, obstacles)
        ):
            self._stagings = previous._stagings
            return
        dtypes = {number: self.collected.views[number].dtype for number in obstacles}
        self._stagings = [Staging(self.collected, dtypes, policy.device)]
        if policy.device.is_gpu and policy.share:
            warnings.warn(
                f"{len(obstacles)} shards of {policy.who}, such as {name!r}, are staged, "
                f"at the cost of one more copy in GPU memory: {reason}",
                stacklevel=2,
            )

    def _obstacles(self) -> dict[int, str]:
        if self._policy.device.is_gpu and not self._policy.share:
            return {n: "share=False" for n, view in enumerate(self.collected.views) if view.size}
        segments = Segments(self._policy.device)
        found = enumerate(map(segments.obstacle, self.collected.views))
        # A worker writes whatever it maps, whoever asks for the copy.
        read_only = dict.fromkeys(self.collected.read_only(), "it is read-only")
        return read_only | {number: reason for number, reason in found if reason is not None}
