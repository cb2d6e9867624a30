"""One attached rank: its buffers, the holders of their locks, and its pending pulls.

`registry` creates it, and `locks` and the attempts change it. Its `ledger` records what the buffers
hold.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from tensorway.core.tensors.layout import RankLayout
from tensorway.nodeagent.ranks.ledger import Ledger
from tensorway.nodeagent.ranks.memory import ClientMemory
from tensorway.nodeagent.workers.handle import Worker
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.contents import encode_contents, encode_history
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
    # A lock's holder is either an attempt, or the id of a client's lock request.
    readers: set["LocalAttempt | int"] = field(default_factory=set)
    writer: "LocalAttempt | int | None" = None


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
    # Groups of tensors that share memory without being tied.
    overlaps: list[tuple[str, ...]] = field(default_factory=list)
    # Held while the memory is being mapped or unmapped. Without it, a client that died during a
    # remap would leak the new mapping.
    mapping: asyncio.Lock = field(default_factory=asyncio.Lock)
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        self.ledger = Ledger(self.info.set, str(self), self.layout.catalog.names, len(self.buffers))

    def __str__(self) -> str:
        return f"rank {self.info.rank} of {self.info.set}"

    @property
    def attachment(self) -> int:
        return self.info.state.attachment

    def state(self) -> pb.RankState:
        return pb.RankState(
            attachment=self.attachment,
            versions=map(encode_contents, self.ledger.held),
            latest=self.ledger.latest,
            writing=self.ledger.writing,
            overlaps=[Names(names=group) for group in self.overlaps],
            suspended=self.suspended,
            frozen=self.owner.frozen,
            history=encode_history(self.ledger.history),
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

    def sharing_memory_with(self, names: frozenset[str]) -> set[str]:
        """Gives the tensors outside `names` that change when those are written."""
        groups = [*self.overlaps, *(tie.names for tie in self.info.ties)]
        return {name for group in groups if not names.isdisjoint(group) for name in group} - names
