"""The registry of tensor sets: their ranks, their layouts, and the versions that they hold.

It is built only from what agents report, so a restarted coordinator gets it all back. A rank's
report costs the same however large its set is, and wakes deliveries only if it changes something
about the set as a whole.
"""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from tensorway.coordinator.registry.structure import Groups, Structure
from tensorway.coordinator.waits import Event
from tensorway.core.bounded_dict import BoundedDict
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_RANKS, check_limit
from tensorway.core.tensors.contents import Contents, Mark, Marks, VersionId
from tensorway.core.tensors.history import History
from tensorway.core.tensors.layout import RankLayout, SetLayout, digest_of
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.contents import decode_contents, decode_history
from tensorway.protos.convert.layouts import decode_rank_layout

_ENDED_SETS = 4096


class RankState(NamedTuple):
    contents: frozenset[Contents]  # one for each buffer that holds a version
    newest: int | None  # the number that it last began to write, or else the highest that it holds
    writing: bool
    suspended: bool
    frozen: bool
    overlaps: Groups
    history: History = History()

    @classmethod
    def of(cls, message: pb.RankState) -> "RankState":
        contents = frozenset(map(decode_contents, message.versions))
        highest = max((each.version.number for each in contents), default=None)
        newest = message.latest if message.HasField("latest") else highest
        overlaps = frozenset(tuple(group.names) for group in message.overlaps)
        flags = message.writing, message.suspended, message.frozen
        return cls(contents, newest, *flags, overlaps, decode_history(message.history))

    def holds(self, number: int) -> bool:
        return any(each.version.number == number for each in self.contents)


@dataclass(eq=False)
class RankRecord:
    owner: "SetRecord"
    rank: int
    attachment: int
    device: DeviceId
    layout: RankLayout
    state: RankState
    ties: Groups = frozenset()
    snapshots: int = 0
    narrowed: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.owner.name}"


class Departure(NamedTuple):
    """Why and when a rank left its set, and the newest version that it had come to."""

    reason: str
    died: bool
    at: float
    newest: int | None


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
    held: dict[VersionId, Contents] = field(default_factory=dict)  # what every rank holds
    # The highest number that all ranks have held at once in this epoch, even if it is gone now.
    published: int | None = None
    # The ranks that are in each of these states.
    writing: set[int] = field(default_factory=set)
    suspended: set[int] = field(default_factory=set)
    frozen: set[int] = field(default_factory=set)
    filled_from: str | None = None  # the source that the last copy into it named, if it is known
    whole_at: float = 0.0  # when its last missing rank attached
    _members: frozenset[int] = frozenset()
    # How many ranks have each of these. Ranks mostly agree, so there are few keys.
    _contents: Counter[Contents] = field(default_factory=Counter)
    _newest: Counter[int] = field(default_factory=Counter)

    @property
    def complete(self) -> bool:
        return len(self.ranks) == self.world_size

    @property
    def available(self) -> bool:
        return self.complete and not self.suspended

    @property
    def newest(self) -> int | None:
        """The highest version number that any rank holds or has begun to write."""
        return max(self._newest, default=None)

    @cached_property
    def layout(self) -> SetLayout:
        ranks = [self.ranks[rank] for rank in range(self.world_size)]
        layouts, devices = zip(*((rank.layout, rank.device) for rank in ranks), strict=True)
        return SetLayout(self.name, layouts, devices)

    @cached_property
    def structure(self) -> Structure:
        ranks = [self.ranks[rank] for rank in range(self.world_size)]
        return Structure.of(self.layout, [r.ties for r in ranks], {r.state.overlaps for r in ranks})

    @cached_property
    def snapshots(self) -> list[int]:
        """The numbers of snapshots that its ranks keep, rising, without repeats."""
        return sorted({rank.snapshots for rank in self.ranks.values()})

    @cached_property
    def _own_marks(self) -> Marks:
        """The marks of a version that this set wrote."""
        narrowed = frozenset[str]().union(*{rank.narrowed for rank in self.ranks.values()})
        tensors = self.layout.tensors if narrowed else ()
        return Marks.of({n: Mark.NARROWED if n in narrowed else Mark.EXACT for n in tensors})

    @property
    def keeps_history(self) -> bool:
        """Whether it was attached with `deltas`, and has written. Its ranks are taken to agree."""
        return any(rank.state.history.capacity for rank in islice(self.ranks.values(), 1))

    def wrote(self, version: VersionId) -> bool:
        """False if it only pulled the version, even from an earlier attachment of its own name."""
        return (version.origin, version.epoch) == (self.name, self.epoch)

    def absence(self) -> str:
        """Says why the set can take no part in a copy now. It is empty if the set is available."""
        if not self.complete:
            rank = next(rank for rank in range(self.world_size) if rank not in self.ranks)
            if rank in self.departed:
                return self.departed[rank].reason
            refusal = f" ({self.refusals[rank]})" if rank in self.refusals else ""
            return f"rank {rank} of {self.name} has not attached{refusal}"
        return f"{self.ranks[min(self.suspended)]} is suspended" if self.suspended else ""

    def add(self, record: RankRecord) -> None:
        self.ranks[record.rank] = record
        self.departed.pop(record.rank, None)
        self.refusals.pop(record.rank, None)
        if record.attachment not in self._members:
            self.epoch, self.published, self._members = None, None, frozenset()
            self.departed.clear()
        if self.complete:
            self.whole_at = time.monotonic()
            self._members = frozenset(rank.attachment for rank in self.ranks.values())
            members = sorted(self._members)
            self.epoch = f"{members[-1]:016x}{digest_of(repr(members).encode()).hex()[:16]}"
        self._uncache("layout", "structure", "snapshots", "_own_marks")
        self._count(record)
        self._find_held()

    def remove(self, record: RankRecord, departure: Departure) -> None:
        del self.ranks[record.rank]
        self.departed[record.rank] = departure
        self._uncache("layout", "structure", "snapshots", "_own_marks")
        self._uncount(record)
        self._find_held()

    def update(self, record: RankRecord, state: RankState) -> None:
        if state.overlaps != record.state.overlaps:
            self._uncache("structure")
        self._uncount(record)
        record.state = state
        self._count(record)
        self._find_held()

    def _uncache(self, *names: str) -> None:
        for name in names:
            self.__dict__.pop(name, None)

    def _count(self, record: RankRecord) -> None:
        state = record.state
        self._contents.update(state.contents)
        if state.newest is not None:
            self._newest[state.newest] += 1
        flags = state.writing, state.suspended, state.frozen
        for ranks, flag in zip((self.writing, self.suspended, self.frozen), flags, strict=True):
            if flag:
                ranks.add(record.rank)

    def _uncount(self, record: RankRecord) -> None:
        self._contents -= Counter(record.state.contents)
        if record.state.newest is not None:
            self._newest -= Counter([record.state.newest])
        for ranks in (self.writing, self.suspended, self.frozen):
            ranks.discard(record.rank)

    def _find_held(self) -> None:
        holders: Counter[VersionId] = Counter()
        for contents, count in self._contents.items():
            holders[contents.version] += count
        self.held = {}
        for contents in self._contents:
            if holders[version := contents.version] < self.world_size:
                continue
            if not version.epoch:
                version = version._replace(epoch=self.epoch or "")
                contents = Contents(version, self._own_marks)
                if self.published is None or version.number > self.published:
                    self.published = version.number
            other = self.held.get(version)
            self.held[version] = contents if other is None else contents.shared_with(other)


class _Summary(NamedTuple):
    """All about a set that a waiting delivery can depend on."""

    members: tuple[object, ...]
    versions: tuple[object, ...]
    held: dict[VersionId, Contents]

    @classmethod
    def of(cls, record: SetRecord) -> "_Summary":
        states = bool(record.suspended), bool(record.frozen), bool(record.ranks)
        members = record.complete, record.epoch, len(record.departed), *states
        return cls(members, (record.newest, bool(record.writing)), record.held)


class Sets:
    def __init__(self, wake: Callable[..., None]) -> None:
        """`wake` is `Waits.wake`."""
        self.attached: dict[str, SetRecord] = {}
        # When a rank last left a set of each name. It outlasts the set, and the rank's replacement.
        self.last_departure: BoundedDict[str, Departure] = BoundedDict(_ENDED_SETS)
        self._wake = wake
        # Sets whose last rank has left, kept to say what became of them.
        self._ended: BoundedDict[str, SetRecord] = BoundedDict(_ENDED_SETS)
        # By node and attachment id, since an id is unique only on its own node.
        self._ranks: dict[str, dict[int, RankRecord]] = {}
        self._holders: dict[str, dict[VersionId, dict[SetRecord, None]]] = {}

    def find(self, name: str) -> SetRecord | None:
        return self.attached.get(name) or self._ended.get(name)

    def why_gone(self, name: str, asked_at: float) -> str | None:
        """Says how an unversioned set lost a rank, if it was not whole again by `asked_at`.

        A copy that is asked for meanwhile means memory that no longer exists. It must not wait,
        since nothing would tell the next set of that name from the old one.
        """
        record, departure = self.find(name), self.last_departure.get(name)
        if record is None or departure is None or record.versioned:
            return None
        return None if record.complete and record.whole_at <= asked_at else departure.reason

    def rank(self, node: str, attachment: int) -> RankRecord | None:
        return self._ranks.get(node, {}).get(attachment)

    def ranks_on(self, node: str) -> list[RankRecord]:
        return list(self._ranks.get(node, {}).values())

    def holders(self, origin: str) -> dict[VersionId, dict[SetRecord, None]]:
        """The sets that hold each version written by a set of this name, in any epoch."""
        return self._holders.get(origin, {})

    def attach(self, node: str, message: pb.Rank) -> None:
        if (known := self.rank(node, message.state.attachment)) is not None:
            self.update(known, message.state)
            return
        check_limit("MAX_RANKS", MAX_RANKS, message.world_size, f"ranks of {message.set}")
        if message.rank >= message.world_size:
            raise InputError(f"{message.set} has no rank {message.rank}")
        owner = self.attached.get(message.set)
        if owner is None:
            owner = SetRecord(message.set, message.world_size, message.versioned)
        _check_fits(owner, message)
        record = RankRecord(
            owner,
            message.rank,
            message.state.attachment,
            DeviceId(node, message.device),
            decode_rank_layout(message.layout),
            RankState.of(message.state),
            frozenset(tuple(group.names) for group in message.ties),
            message.snapshots,
            frozenset(message.narrowed.names),
        )
        self._ranks.setdefault(node, {})[record.attachment] = record
        before = _Summary.of(owner)
        owner.add(record)
        self.attached[owner.name] = owner
        self._ended.pop(owner.name, None)
        self._announce(owner, before)

    def update(self, record: RankRecord, state: pb.RankState) -> None:
        before = _Summary.of(record.owner)
        record.owner.update(record, RankState.of(state))
        self._announce(record.owner, before)

    def detach(self, record: RankRecord, reason: str, died: bool) -> None:
        owner, node = record.owner, record.device.node
        del self._ranks[node][record.attachment]
        if not self._ranks[node]:
            del self._ranks[node]
        before = _Summary.of(owner)
        departure = Departure(reason, died, time.monotonic(), record.state.newest)
        owner.remove(record, departure)
        self.last_departure.put(owner.name, departure)
        if not owner.ranks:
            self._ended.put(owner.name, self.attached.pop(owner.name))
        self._announce(owner, before)

    def _announce(self, record: SetRecord, before: _Summary) -> None:
        """Updates the index of holders, and wakes what the change since `before` concerns."""
        now = _Summary.of(record)
        if now == before:
            return
        for version in before.held.keys() - now.held.keys():
            versions = self._holders[version.origin]
            del versions[version][record]
            if not versions[version]:
                del versions[version]
            if not versions:
                del self._holders[version.origin]
        for version in now.held.keys() - before.held.keys():
            self._holders.setdefault(version.origin, {}).setdefault(version, {})[record] = None
        numbers = [version.number for version in (*before.held, *now.held)]
        if record.newest is not None:
            numbers.append(record.newest)
        if now.members != before.members:
            self._wake((Event.MEMBERS, record.name))
        if numbers:
            self._wake((Event.VERSIONS, record.name), max(numbers))
        for version, contents in (*before.held.items(), *now.held.items()):
            # A replica whose tensors have all been changed can serve nobody. It matters only once
            # the origin has gone, as a sign that earlier versions will not come.
            is_news = (
                not contents.marks.common & Mark.CHANGED or version.origin not in self.attached
            )
            if is_news and version.origin != record.name:
                self._wake((Event.COPIES, version.origin), version.number)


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
