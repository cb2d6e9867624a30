"""Makes a rank's arrays reachable by its worker, and describes them for the agent.

`Attachment` makes a `MappedMemory` at attach, and another whenever the tensors move. An array that
is already in shareable memory is mapped where it is. torch's host tensors are first moved into
shared memory. Any other array is staged: the worker maps a shared copy, and the client copies
between the two.
"""

import os
import secrets
import warnings
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensorway.client.memory.collect import RankShards, SnapshotDTypes, narrowed
from tensorway.client.memory.segments import Segments, in_this_process, vmm_addresses
from tensorway.client.memory.staging import Staging
from tensorway.client.view import is_torch
from tensorway.core.cluster.topology import Device
from tensorway.core.errors import InputError, TensorwayError, listed
from tensorway.core.tensors.history import History
from tensorway.memory.arena import owners_of
from tensorway.memory.memfd import SharedBuffer
from tensorway.protos import local_pb2 as pb
from tensorway.protos.convert.runs import encode_memory_map

if TYPE_CHECKING:
    from tensorway.client.memory.history import SnapshotHistory

# With the pid, this identifies the process, even among containers whose pids overlap.
_THIS_IMPORT = secrets.token_bytes(12)


@dataclass(frozen=True)
class AttachOptions:
    """The checked arguments of `Client.attach`."""

    label: str  # names the rank in messages, as in "rank 0 of policy"
    device: Device
    versioned: bool
    share: bool
    snapshots: int
    snapshot_dtypes: SnapshotDTypes
    # The rank and world size that the tensors implied, or None if the user gave both.
    place_in_mesh: tuple[int, int] | None
    deltas: bool = False
    vmm_refusal: str | None = None  # why VMM memory must be staged, if it must


class MappedMemory:
    """The memory that the worker maps for one rank. This object keeps all of it alive.

    `message` describes it to the agent as a list of buffers. A buffer is one complete copy of the
    rank's shards: a set with snapshots has one for each snapshot, and any other set has one.

    `has_temporaries` says that some tensors must never be copied into: see `Attachment`.
    """

    def __init__(
        self,
        shards: RankShards,
        options: AttachOptions,
        previous: "MappedMemory | None" = None,
        has_temporaries: bool = False,
    ) -> None:
        self._policy = options
        self.shards, self.has_temporaries = shards, has_temporaries
        self._stagings: list[Staging] = []
        self._history: SnapshotHistory | None = None
        self._read_only = set(shards.read_only())
        try:
            # Move them even for snapshots: tensors that lie side by side are copied faster.
            self._move_torch_tensors()
            if options.snapshots and previous:
                self._stagings, self._history = previous._stagings, previous._history
                self.follow(self.shards)
            elif options.snapshots:
                self._stagings = self._make_snapshots()
                self._history = self._make_history() if options.deltas else None
            else:
                self._share_or_stage(previous)
        except InputError as error:
            raise InputError(f"{options.label}: {error}") from None
        self._reservation, self._gathered = None, None
        if tensors := self.shards.torch_tensors:
            from tensorway.client.pytorch.modules import GatheredCopies
            from tensorway.client.pytorch.sharing import BlockReservation

            self._gathered = GatheredCopies(tensors)
            self._reservation = (
                None if options.snapshots else BlockReservation(self._host_tensors())
            )
        self._buffers: list[SharedBuffer] = []
        # Hold the memory's owners, because a torch tensor can drop its storage while the worker is
        # still serving a version from it.
        self._owners = owners_of(view.address for view in self.shards.views)
        self.message = pb.Memory(process=_THIS_IMPORT + os.getpid().to_bytes(4, "little"))
        self.vmm_addresses: list[int] = []
        segments, views = Segments(options.device), self.shards.views
        for staged in [staging.staged for staging in self._stagings] or [{}]:
            memory, buffers = segments.describe(
                [staged.get(n, view) for n, view in enumerate(views)]
            )
            self.message.banks.append(encode_memory_map(memory))
            self._buffers += buffers
            self.vmm_addresses += vmm_addresses(memory)
        if self._history is not None:
            self.message.history_size = len(self._history.ring)
            self._buffers += [self._history.ring] * options.snapshots
        self.was_reallocated = segments.were_replaced if options.device.is_gpu else lambda: False
        self.has_slept = segments.has_slept if self.vmm_addresses else lambda: False
        # `originals` tells the agent that this client has a last step to do after each copy into
        # the rank: filling staged arrays, dropping FSDP2's gathered copies, or refusing the copy.
        if (self._stagings or self._gathered or has_temporaries) and not options.snapshots:
            self.message.originals.CopyFrom(encode_memory_map(in_this_process(views)))

    @property
    def fds(self) -> list[int]:
        return [buffer.fd for buffer in self._buffers]

    @property
    def is_staged(self) -> bool:
        return bool(self._stagings)

    def maps_read_only(self, shards: RankShards) -> bool:
        """Return whether an array that was writable when this was made is read-only now."""
        return not self._read_only.issuperset(shards.read_only())

    def follow(self, shards: RankShards) -> None:
        """Use other arrays, which need no other mapped memory, in place of the present ones."""
        for staging in self._stagings:
            staging.follow(shards)
        self.shards = shards

    def stage_in(self, buffer: int = 0) -> None:
        """Copy the user's arrays into their staged copies in `buffer`."""
        if self._stagings:
            self._stagings[buffer].fill(self.shards)

    def publish(self, buffer: int, version: int) -> History | None:
        """Like `stage_in`, at the end of a write. With deltas, it returns the new history."""
        if self._history is None:
            self.stage_in(buffer)
            return None
        self._history.fill(buffer, self.shards, version)
        return self._history.history

    def stage_out(self, names: Container[str] | None, overlapping: Iterable[str]) -> None:
        """Copy the staged tensors `names`, or all of them, back into the user's arrays.

        It raises if one of those that are `overlapping` has then been overwritten by another.
        """
        if not self._stagings:
            return
        self._stagings[0].deliver(self.shards, names)
        written = [name for name in overlapping if names is None or name in names]
        if spoiled := self._stagings[0].differing(self.shards, written):
            raise TensorwayError(
                f"tensors {listed(spoiled)} were overwritten, because the source has different "
                f"values for memory that is shared among {listed(written)}"
            )

    def drop_gathered_copies(self) -> None:
        if self._gathered is not None:
            self._gathered.drop()

    def release(self, offloading: bool = False) -> None:
        """Let go of the memory, once the worker has unmapped it.

        With `offloading`, torch's storages also move back to private memory, where the user can
        resize and free them.
        """
        if self._reservation is not None:
            self._reservation.release()
        if offloading and (tensors := self._host_tensors()):
            from tensorway.client.pytorch.sharing import move_to_private

            move_to_private(tensors)

    def _host_tensors(self) -> list[Any]:
        return [v.data for v in self.shards.views if is_torch(v.data) and v.size and not v.on_gpu]

    def _make_snapshots(self) -> list[Staging]:
        options, layout = self._policy, self.shards.layout
        casts = narrowed(layout, options.snapshot_dtypes)
        every = [casts.get(name, each.dtype) for name, each in layout.items() for _ in each.boxes]
        dtypes = {n: dtype for n, dtype in enumerate(every) if self.shards.views[n].size}
        return [Staging(self.shards, dtypes, options.device) for _ in range(options.snapshots)]

    def _make_history(self) -> "SnapshotHistory":
        from tensorway.client.memory.history import SnapshotHistory

        return SnapshotHistory(self._stagings)

    def _move_torch_tensors(self) -> None:
        options = self._policy
        if options.device.is_gpu or not options.share or not self.shards.can_move:
            return
        views = [self.shards.views[number] for number in self._unmappable()]
        if movable := [view.data for view in views if is_torch(view.data) and not view.on_gpu]:
            from tensorway.client.pytorch.sharing import move_to_shared

            move_to_shared(movable, force=not options.versioned)
            self.shards = self.shards.with_new_addresses()

    def _share_or_stage(self, previous: "MappedMemory | None") -> None:
        options, unmappable = self._policy, self._unmappable()
        if not unmappable:
            return
        number, reason = next(iter(unmappable.items()))
        name = self.shards.name_of(number)
        if not options.versioned:
            raise InputError(
                f"versioned=False needs memory that can be shared, "
                f"and tensor {name!r} cannot be: {reason}"
            )
        dtypes = {number: self.shards.views[number].dtype for number in unmappable}
        if previous and previous._stagings and previous._stagings[0].fits(self.shards, dtypes):
            self._stagings = previous._stagings
            self.follow(self.shards)
            return
        self._stagings = [Staging(self.shards, dtypes, options.device)]
        if options.device.is_gpu and options.share:
            warnings.warn(
                f"{len(unmappable)} shards of {options.label}, such as {name!r}, are staged, "
                f"at the cost of one more copy in GPU memory: {reason}",
                stacklevel=2,
            )

    def _unmappable(self) -> dict[int, str]:
        """Return the number of each shard that the worker cannot map in place, with the reason."""
        if self._policy.device.is_gpu and not self._policy.share:
            return {n: "share=False" for n, view in enumerate(self.shards.views) if view.size}
        segments = Segments(self._policy.device, self._policy.vmm_refusal)
        found = enumerate(map(segments.unmappable_reason, self.shards.views))
        # A read-only array is never mapped, because any process could then request a copy into it.
        read_only = dict.fromkeys(self.shards.read_only(), "it is read-only")
        # Nor is an array that is tied to one, since tied names must share their mapped memory too.
        if identities := {self.shards.views[number].identity for number in read_only}:
            for number, view in enumerate(self.shards.views):
                if view.identity in identities:
                    read_only.setdefault(number, "it is tied to a read-only array")
        return read_only | {number: reason for number, reason in found if reason is not None}
