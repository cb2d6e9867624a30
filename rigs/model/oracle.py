"""Says what each set may hold, which transfers must end, and which of them may fail.

It follows docs/weight-sync.md and docs/python-api.md, and knows only the calls that were made. A
pending transfer may run at any moment, so `Model.look` must be called after every change.
"""

from dataclasses import dataclass, field

from rigs.model.contents import Contents, Spec, deliver

ORIGIN = "policy"
# What follows a replica's name in the name of the set that its prefetches fill.
PREFETCHED = ".prefetched"


@dataclass(eq=False)
class ModelSet:
    spec: Spec
    may_hold: list[Contents]
    readable: bool | None = False  # None if `read` may either raise or succeed
    serves: int | None = None  # the version that it certainly has for others
    last_begun: int = 0  # the number of its last `write`, finished or not
    written: list[Contents] = field(default_factory=list)
    restored: list[Contents] = field(default_factory=list)  # what a trainer pulled from a replica
    maybe_half_written: bool = False
    suspended: bool = False
    inside: str | None = None  # "read", "write" or "after", while that is left open
    # For a prefetched copy: the sources that were named, and the trainer at the last prefetch.
    sources: set[str] = field(default_factory=set)
    origin: "ModelSet | None" = None


@dataclass(eq=False)
class ModelDelivery:
    source: str
    destination: ModelSet
    names: tuple[str, ...]
    version: int | None
    min_version: int | None
    after: str | None
    before: list[Contents]
    at_least: int = 0  # the newest version when it was asked for, while that is still to be had
    may_fail: bool = False
    may_have_seen_newer: bool = False  # than the version that the trainer was restored to
    # The pull or prefetch of the same replica that was pending, and that this one may wait for.
    behind: "ModelDelivery | None" = None
    # Set while a pull must come from the prefetched copy, to the trainer whose version that holds.
    prefetched_from: ModelSet | None = None
    sources_seen: set[Contents] = field(default_factory=set)
    outcomes: list[Contents] = field(default_factory=list)

    def wants(self, number: int | None) -> bool:
        if number is None or self.version is not None:
            return number is not None and number == self.version
        return number >= (self.min_version or 0)


class Model:
    def __init__(self) -> None:
        self.sets: dict[str, ModelSet] = {}
        self.origins: list[ModelSet] = []  # every attachment of the trainer, oldest first
        self.pending: dict[str, ModelDelivery] = {}  # by destination, which has one at a time

    def look(self) -> None:
        """Adds what each pending delivery would do if it ran now."""
        # A replica is named only by replicas that sort after it, so one pass reaches them all.
        # A prefetch sorts after the pull that may read what it brings, so that needs a second.
        for name, delivery in sorted(self.pending.items()) * 2:
            if delivery.prefetched_from not in self.origins[-1:]:
                delivery.prefetched_from = None
            for source in self._offers(delivery.source) + self._prefetched(name, delivery.source):
                if delivery.wants(source.version) and source not in delivery.sources_seen:
                    self._add_outcomes(delivery, source)
            delivery.may_fail |= self._has_reason_to_fail(delivery)
            if not self._source_can_serve(delivery):
                delivery.at_least = 0

    def must_end(self, delivery: ModelDelivery) -> bool:
        if delivery.destination.suspended or delivery.destination.inside:
            return False
        if delivery.behind in self.pending.values():
            return False
        if delivery.may_have_seen_newer and not self.origins[-1].written:
            return False
        return (
            delivery.prefetched_from is not None
            or self._source_can_serve(delivery)
            or self._replica_can_serve(delivery)
            or self._is_too_late(delivery)
        )

    def is_holder(self, name: str, names: tuple[str, ...]) -> bool:
        """Whether this set certainly has these tensors at one version, and can serve them."""
        holder = self.sets[name]
        return (
            holder.serves is not None
            and not (holder.suspended or name in self.pending)
            and all(contents.fresh.issuperset(names) for contents in holder.may_hold)
        )

    def trainer_prefetched(self, name: str, delivery: ModelDelivery) -> ModelSet | None:
        """The trainer from which this replica has certainly prefetched just what it pulls."""
        copy = self.sets.get(name + PREFETCHED)
        if copy is None or copy.sources | {delivery.source} != {ORIGIN}:
            return None
        is_there = (
            delivery.version == copy.serves
            and self.is_holder(name + PREFETCHED, delivery.names)
            and all(contents.fresh == set(delivery.names) for contents in copy.may_hold)
        )
        return copy.origin if is_there and copy.origin and not copy.origin.restored else None

    def _prefetched(self, name: str, source: str) -> list[Contents]:
        """What a replica has prefetched from another stays on offer when that one moves on."""
        copy = self.sets.get(name + PREFETCHED)
        return list(copy.may_hold) if copy and source in copy.sources - {ORIGIN} else []

    def _offers(self, name: str) -> list[Contents]:
        if name != ORIGIN:
            return self.sets[name].may_hold if name in self.sets else []
        # Once a trainer has attached again, the versions of the earlier ones no longer count.
        if origin := self.sets.get(ORIGIN):
            return origin.restored + origin.written
        return [contents for origin in self.origins for contents in origin.written]

    def _add_outcomes(self, delivery: ModelDelivery, source: Contents) -> None:
        delivery.sources_seen.add(source)
        is_whole = delivery.names == delivery.destination.spec.names
        for before in delivery.before[:1] if is_whole else delivery.before:
            if outcome := deliver(source, before, delivery.names, delivery.after):
                delivery.outcomes.append(outcome)
                delivery.destination.may_hold.append(outcome)
            else:
                delivery.may_fail = True

    def _has_reason_to_fail(self, delivery: ModelDelivery) -> bool:
        source, destination = self.sets.get(delivery.source), delivery.destination
        if delivery.after == "raises":
            return True
        if destination.maybe_half_written and delivery.names != destination.spec.names:
            return True
        if delivery.prefetched_from is not None:
            return False
        if source is None:
            return not self._replica_can_serve(delivery)
        lacked = source.spec.lacks
        is_filled_by_tie = lacked == "head" and destination.spec.tied and "embed" in delivery.names
        if lacked in delivery.names and not is_filled_by_tie:
            return True
        if delivery.source != ORIGIN:
            return not self._source_can_serve(delivery)
        if delivery.version == source.last_begun:
            return source.serves != delivery.version and source.inside != "write"
        return delivery.version is not None and delivery.version < source.last_begun

    def _source_can_serve(self, delivery: ModelDelivery) -> bool:
        source = self.sets.get(delivery.source)
        if source is None or source.suspended or not delivery.wants(source.serves):
            return False
        return delivery.source == ORIGIN or self.is_holder(delivery.source, delivery.names)

    def _replica_can_serve(self, delivery: ModelDelivery) -> bool:
        """Whether a replica plainly has the newest version that the trainer ever wrote."""
        written = self.origins[-1].written if self.origins else []
        if delivery.source != ORIGIN or not written or not delivery.wants(written[-1].version):
            return False
        return any(
            self.is_holder(name, delivery.names)
            and all(c.equals is written[-1] for c in each.may_hold)
            for name, each in self.sets.items()
        )

    def _is_too_late(self, delivery: ModelDelivery) -> bool:
        """Whether the trainer has passed the version, and no holder of it can be busy."""
        origin = self.sets.get(ORIGIN)
        return (
            delivery.source == ORIGIN
            and origin is not None
            and delivery.version is not None
            and delivery.version < (origin.serves or 0)
            and not any(each.suspended or each.inside for each in self.sets.values())
        )
