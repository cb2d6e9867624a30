"""One attached rank: its buffers, and the authoritative record of the version that each holds.

`registry` creates it, and `locks` and the attempts change it. A buffer's version is cleared before
its first byte is overwritten, and is set again only when the write or the copy has completed.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from tensorway.core.errors import TensorwayError
from tensorway.core.tensors.layout import RankLayout
from tensorway.nodeagent.ranks.memory import ClientMemory
from tensorway.nodeagent.workers.handle import Worker
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.values_pb2 import Names

if TYPE_CHECKING:
    from tensorway.nodeagent.runs.attempt import LocalAttempt


class RankOwner(Protocol):
    """The client that attached a rank."""

    frozen: bool

    async def finalize(self, rank: "Rank", tensors: Names | None, pull: int) -> None: ...

    def announce_copy(self, rank: "Rank") -> None: ...

    def evict(self, rank: "Rank", reason: str) -> None: ...


@dataclass(eq=False)
class RankBuffer:
    """One copy of the rank's shards: the user's own memory, or a snapshot."""

    memory: ClientMemory | None = None
    version: pb.Version | None = None
    # A lock's holder is either an attempt, or the id of a client's lock request.
    readers: set["LocalAttempt | int"] = field(default_factory=set)
    writer: "LocalAttempt | int | None" = None

    def holds(self, version: pb.Version) -> bool:
        """Whether this buffer holds `version`.

        At a version's origin the epoch is empty, and matches any. That is safe because the
        coordinator names the rank by its attachment, which already identifies the epoch.
        """
        own = self.version
        return (
            own is not None
            and (own.origin, own.number) == (version.origin, version.number)
            and own.epoch in ("", version.epoch)
        )


@dataclass(eq=False)
class PendingPull:
    request: int  # the client's id for the request
    has_after: bool
    started: bool = False


@dataclass(eq=False)
class Rank:
    info: pb.Rank
    layout: RankLayout
    worker: Worker
    owner: RankOwner
    report: Callable[[pb.Report], None]
    buffers: list[RankBuffer]
    staged: bool = False
    suspended: bool = False
    closed: bool = False
    # True until the client answers a `Finalize`, even after the attempt has failed, because a
    # frozen client resumes copying out its staged arrays when it wakes.
    finalizing: bool = False
    attempts: set["LocalAttempt"] = field(default_factory=set)
    pulls: list[PendingPull] = field(default_factory=list)
    published: int | None = None  # the last version that the client finished writing
    latest: int | None = None  # the last version that the client began to write
    writing: bool = False
    # The tensors that an unfinished copy or write has partly overwritten. The rank stays invalid
    # until all of them have been written again.
    half_written: set[str] = field(default_factory=set)
    # The error of the last pull. `read` raises it, even if the memory is intact.
    failure: TensorwayError | None = None
    # Held while the memory is being mapped or unmapped. Without it, a client that died during a
    # remap would leak the new mapping.
    mapping: asyncio.Lock = field(default_factory=asyncio.Lock)
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    def __str__(self) -> str:
        return f"rank {self.info.rank} of {self.info.set}"

    @property
    def attachment(self) -> int:
        return self.info.state.attachment

    def state(self) -> pb.RankState:
        return pb.RankState(
            attachment=self.attachment,
            versions=[buffer.version for buffer in self.buffers if buffer.version is not None],
            latest=self.latest,
            writing=self.writing,
            suspended=self.suspended,
            frozen=self.owner.frozen,
        )

    def describe(self) -> pb.Rank:
        self.info.state.CopyFrom(self.state())
        return self.info

    def publish(self) -> None:
        """Reports this rank's state to the coordinator."""
        self.report(pb.Report(state=self.state()))

    def notify(self) -> None:
        """Wakes the callers of `until`, after a lock was released or an attempt has finished."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()

    def invalidate(self, tensors: Names | None) -> None:
        """Clears the version. A copy must call this before it writes its first byte."""
        self.buffers[0].version = None
        self.half_written.update(self.layout.catalog.names if tensors is None else tensors.names)

    def commit(self, version: pb.Version, tensors: Names | None, before: pb.Version | None) -> None:
        """Records that a copy has completed. `before` is the version held when it began."""
        self.half_written.difference_update(
            self.layout.catalog.names if tensors is None else tensors.names
        )
        if self.half_written:
            raise TensorwayError(
                f"{self} is still invalid: an earlier failure left tensor "
                f"{min(self.half_written)!r} half written, and this copy did not include it"
            )
        buffer = self.buffers[0]
        buffer.version = pb.Version()
        buffer.version.CopyFrom(version)
        if tensors is not None:
            _limit_to_tensors(
                buffer.version,
                tensors,
                before if RankBuffer(version=before).holds(version) else None,
            )
        self.latest = self.failure = None
        if not (self.pulls and self.pulls[0].started):
            self.owner.announce_copy(self)


def _limit_to_tensors(version: pb.Version, tensors: Names, same: pb.Version | None) -> None:
    """Limits `version` to the tensors that are at that version after a partial copy.

    Those are the copied tensors, and the ones that `same` covers. `same` is what the rank held
    before, if that was this same version.
    """
    if same is not None:
        version.fidelity = max(version.fidelity, same.fidelity)
        if not same.HasField("only"):
            return
    version.only.SetInParent()
    version.only.names.extend({*tensors.names, *(same.only.names if same else ())})
