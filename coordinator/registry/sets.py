"""The registry of tensor sets: their ranks, their layouts, and the versions that they hold.

It is built only from what agents report, so a restarted coordinator gets it all back.
"""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorway.core.bounded_dict import BoundedDict
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_RANKS, check_limit
from tensorway.core.tensors.layout import RankLayout, SetLayout, digest_of
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.layouts import decode_rank_layout

_ENDED_SETS = 4096

Ties = frozenset[tuple[str, ...]]


class VersionId(NamedTuple):
    """Names a version. Two attachments of one trainer may use the same numbers."""

    origin: str
    epoch: str  # names one attachment of the origin; later ones sort higher
    number: int


class Held(NamedTuple):
    """How a set holds a version: how faithfully, and which tensors if not all."""

    fidelity: pb.Version.Fidelity
    only: frozenset[str] | None


@dataclass(eq=False)
class RankRecord:
    owner: "SetRecord"
    rank: int
    device: DeviceId
    layout: RankLayout
    state: pb.RankState
    ties: Ties = frozenset()
    snapshots: int = 0

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.owner.name}"

    def holds_any(self, names: tuple[str, ...]) -> bool:
        held = (self.layout.holding(name) for name in names if name in self.layout.catalog.index)
        return any(box.size for holding in held for box in holding.boxes)


class Departure(NamedTuple):
    """Why and when a rank left its set, and its last state."""

    reason: str
    died: bool
    at: float
    state: pb.RankState


@dataclass(eq=False)
class SetRecord:
    name: str
    world_size: int
    versioned: bool
    ranks: dict[int, RankRecord] = field(default_factory=dict)
    departed: dict[int, Departure] = field(default_factory=dict)
    refusals: dict[int, str] = field(default_factory=dict)
    # Names this attachment of the set. It stays when a rank leaves, so that replicas can go on
    # serving its versions, and changes when a new rank attaches.
    epoch: str | None = None
    _members: frozenset[int] = frozenset()
    _layout: SetLayout | None = None
    _ties: Ties | None = None
    _held: dict[VersionId, Held] | None = None

    @property
    def complete(self) -> bool:
        return len(self.ranks) == self.world_size

    @property
    def layout(self) -> SetLayout:
        if self._layout is None:
            ranks = [self.ranks[rank] for rank in range(self.world_size)]
            layouts, devices = zip(*((rank.layout, rank.device) for rank in ranks), strict=True)
            self._layout = SetLayout(self.name, layouts, devices)
        return self._layout

    @property
    def ties(self) -> Ties:
        """The groups of names that are one memory on every rank that holds a part of them."""
        if self._ties is None:
            ranks = self.ranks.values()
            claimed = frozenset[tuple[str, ...]]().union(*(rank.ties for rank in ranks))
            self._ties = frozenset(
                group
                for group in claimed
                if all(group in rank.ties or not rank.holds_any(group) for rank in ranks)
            )
        return self._ties

    @property
    def held(self) -> dict[VersionId, Held]:
        """The versions that every rank holds."""
        if self._held is None:
            self._held = self._common_versions() if self.complete else {}
        return self._held

    def absence(self) -> str | None:
        """Says why the set can take no part in a copy now. Gives None if it can."""
        if not self.complete:
            rank = next(rank for rank in range(self.world_size) if rank not in self.ranks)
            if rank in self.departed:
                return self.departed[rank].reason
            refusal = f" ({self.refusals[rank]})" if rank in self.refusals else ""
            return f"rank {rank} of {self.name} has not attached{refusal}"
        suspended = next((rank for rank in self.ranks.values() if rank.state.suspended), None)
        return None if suspended is None else f"{suspended} is suspended"

    def add(self, record: RankRecord) -> None:
        self.ranks[record.rank] = record
        self.departed.pop(record.rank, None)
        self.refusals.pop(record.rank, None)
        if record.state.attachment not in self._members:
            self.epoch, self._members = None, frozenset()
            self.departed.clear()
        if self.complete:
            self._members = frozenset(rank.state.attachment for rank in self.ranks.values())
            members = sorted(self._members)
            self.epoch = f"{members[-1]:016x}{digest_of(repr(members).encode()).hex()[:16]}"
        self._layout = self._held = self._ties = None

    def remove(self, record: RankRecord, reason: str, died: bool) -> None:
        del self.ranks[record.rank]
        self.departed[record.rank] = Departure(reason, died, time.monotonic(), record.state)
        self._layout = self._held = self._ties = None

    def update(self, record: RankRecord, state: pb.RankState) -> None:
        # protobuf frees an arena only with its message, so build a new message each time.
        record.state = pb.RankState()
        record.state.CopyFrom(state)
        self._held = None

    def _common_versions(self) -> dict[VersionId, Held]:
        common: dict[VersionId, Held] | None = None
        for rank in self.ranks.values():
            own = dict(map(self._identify, rank.state.versions))
            if common is not None:
                own = {key: _weaker(own[key], common[key]) for key in own.keys() & common.keys()}
            if not own:
                return {}
            common = own
        return common or {}

    def _identify(self, version: pb.Version) -> tuple[VersionId, Held]:
        only = frozenset(version.only.names) if version.HasField("only") else None
        key = VersionId(version.origin, version.epoch or self.epoch or "", version.number)
        return key, Held(version.fidelity, only)


def _weaker(a: Held, b: Held) -> Held:
    only = a.only if b.only is None else b.only if a.only is None else a.only & b.only
    return Held(max(a.fidelity, b.fidelity), only)


class Sets:
    def __init__(self) -> None:
        self.attached: dict[str, SetRecord] = {}
        # Sets whose last rank has left, kept to say what became of them.
        self._ended: BoundedDict[str, SetRecord] = BoundedDict(_ENDED_SETS)
        # By node and attachment id, since an id is unique only on its own node.
        self._ranks: dict[tuple[str, int], RankRecord] = {}

    def find(self, name: str) -> SetRecord | None:
        return self.attached.get(name) or self._ended.get(name)

    def rank(self, node: str, attachment: int) -> RankRecord | None:
        return self._ranks.get((node, attachment))

    def ranks_on(self, node: str) -> list[RankRecord]:
        return [record for record in self._ranks.values() if record.device.node == node]

    def attach(self, node: str, message: pb.Rank) -> None:
        if (known := self.rank(node, message.state.attachment)) is not None:
            known.owner.update(known, message.state)
            return
        check_limit("MAX_RANKS", MAX_RANKS, message.world_size, f"ranks of {message.set}")
        if message.rank >= message.world_size:
            raise InputError(f"{message.set} has no rank {message.rank}")
        owner = self.attached.get(message.set)
        if owner is None:
            owner = SetRecord(message.set, message.world_size, message.versioned)
        _check_fits(owner, message)
        layout = decode_rank_layout(message.layout)
        device = DeviceId(node, message.device)
        state = pb.RankState()
        state.CopyFrom(message.state)  # a reference would keep the whole report alive
        ties = frozenset(tuple(group.names) for group in message.ties)
        record = self._ranks[node, state.attachment] = RankRecord(
            owner, message.rank, device, layout, state, ties, message.snapshots
        )
        owner.add(record)
        self.attached[owner.name] = owner
        self._ended.pop(owner.name, None)

    def detach(self, record: RankRecord, reason: str, died: bool) -> None:
        del self._ranks[record.device.node, record.state.attachment]
        owner = record.owner
        owner.remove(record, reason, died)
        if not owner.ranks:
            self._ended.put(owner.name, self.attached.pop(owner.name))


def _check_fits(owner: SetRecord, message: pb.Rank) -> None:
    who = f"rank {message.rank} of {owner.name}"
    if message.rank in owner.ranks:
        raise InputError(f"{who} is already attached, on {owner.ranks[message.rank].device}")
    for what in ("world_size", "versioned"):
        theirs, mine = getattr(owner, what), getattr(message, what)
        if theirs != mine:
            refusal = f"{who} says {what}={mine}, but rank {min(owner.ranks)} says {theirs}"
            owner.refusals[message.rank] = refusal
            raise InputError(refusal)
