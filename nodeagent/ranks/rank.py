"""One attached rank: its memory, and the truth about which version that memory holds."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from tensorway.core.errors import TensorwayError
from tensorway.core.tensors.layout import RankLayout
from tensorway.nodeagent.ranks.memory import Memory
from tensorway.nodeagent.workers.handle import Worker
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.values_pb2 import Names

if TYPE_CHECKING:
    from tensorway.nodeagent.runs.attempt import LocalAttempt


class Owner(Protocol):
    """The client that attached a rank."""

    frozen: bool

    async def finalize(self, rank: "Rank", tensors: Names | None, pull: int) -> None: ...

    def announce_copy(self, rank: "Rank") -> None: ...

    def evict(self, rank: "Rank", reason: str) -> None: ...


@dataclass(eq=False)
class Bank:
    """One copy of the rank's shards: the user's own memory, or a snapshot."""

    memory: Memory | None = None
    version: pb.Version | None = None
    # Transfers are `LocalAttempt`s; a client's locks are their request ids.
    readers: set["LocalAttempt | int"] = field(default_factory=set)
    writer: "LocalAttempt | int | None" = None

    def holds(self, version: pb.Version) -> bool:
        """An origin does not know its own epoch; its attachment, which was asked for, stands in."""
        own = self.version
        return (
            own is not None
            and (own.origin, own.number) == (version.origin, version.number)
            and own.epoch in ("", version.epoch)
        )


@dataclass(eq=False)
class PendingPull:
    request: int  # the client's id for it
    hooked: bool
    started: bool = False


@dataclass(eq=False)
class Rank:
    info: pb.Rank
    layout: RankLayout
    worker: Worker
    owner: Owner
    report: Callable[[pb.Report], None]
    banks: list[Bank]
    staged: bool = False
    suspended: bool = False
    closed: bool = False
    # Its client may still be copying out of staging: one that was frozen goes on when it wakes.
    finalizing: bool = False
    attempts: set["LocalAttempt"] = field(default_factory=set)
    pulls: list[PendingPull] = field(default_factory=list)
    published: int | None = None  # the last number written whole
    latest: int | None = None  # the last number begun
    writing: bool = False
    # Tensors that a failed copy or write left half done. Copying others does not mend them.
    spoiled: set[str] = field(default_factory=set)
    # Why `read` must raise, though the memory may be whole.
    failure: TensorwayError | None = None
    # Held while its memory is mapped or unmapped, or a client that died midway would leak it.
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
            versions=[bank.version for bank in self.banks if bank.version is not None],
            latest=self.latest,
            writing=self.writing,
            suspended=self.suspended,
            frozen=self.owner.frozen,
        )

    def describe(self) -> pb.Rank:
        self.info.state.CopyFrom(self.state())
        return self.info

    def publish(self) -> None:
        self.report(pb.Report(state=self.state()))

    def notify(self) -> None:
        """A lock was let go, or a transfer has left."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()

    def invalidate(self, tensors: Names | None) -> None:
        """Before the first byte is written."""
        self.banks[0].version = None
        self.spoiled.update(self.layout.catalog.names if tensors is None else tensors.names)

    def commit(self, version: pb.Version, tensors: Names | None, before: pb.Version | None) -> None:
        """`before` is what it held until this copy began."""
        self.spoiled.difference_update(
            self.layout.catalog.names if tensors is None else tensors.names
        )
        if self.spoiled:
            raise TensorwayError(
                f"{self} is still invalid: an earlier failure left tensor "
                f"{min(self.spoiled)!r} half written, and this copy did not include it"
            )
        bank = self.banks[0]
        bank.version = pb.Version()
        bank.version.CopyFrom(version)
        if tensors is not None:
            _narrow(bank.version, tensors, before if Bank(version=before).holds(version) else None)
        self.latest = self.failure = None
        if not (self.pulls and self.pulls[0].started):
            self.owner.announce_copy(self)


def _narrow(version: pb.Version, tensors: Names, same: pb.Version | None) -> None:
    """Only the copied tensors are at this version, and those that `same` says already were."""
    if same is not None:
        version.fidelity = max(version.fidelity, same.fidelity)
        if not same.HasField("only"):
            return
    version.only.SetInParent()
    version.only.names.extend({*tensors.names, *(same.only.names if same else ())})
