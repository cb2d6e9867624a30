"""What one attempt will do, and the Prepare messages that tell its nodes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tensorway.coordinator.registry.nodes import NodeRecord, SlotNeed, Slots
from tensorway.coordinator.registry.sets import RankRecord, SetRecord
from tensorway.coordinator.registry.transfers import Delivery
from tensorway.coordinator.resolve.bases import cast_warnings
from tensorway.coordinator.resolve.quantizing import Quantizing
from tensorway.coordinator.resolve.selection import Names, Selected
from tensorway.coordinator.resolve.serving import contents_of_copy, rounding_warnings
from tensorway.coordinator.resolve.ties import SharedNames
from tensorway.core.cluster.topology import HopOptions
from tensorway.core.errors import TensorwayError
from tensorway.core.plans.run import Coding
from tensorway.core.release import HOP_OPTIONS, TENSOR_MARKS, common_features, require_feature
from tensorway.core.tensors.contents import Contents, Mark, Marks, VersionId
from tensorway.core.tensors.layout import RankLayout
from tensorway.planner import CachedPlan
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.contents import encode_contents
from tensorway.protos.convert.runs import encode_picks
from tensorway.protos.requests_pb2 import Copy
from tensorway.protos.runs_pb2 import Run

# Up to this many bytes, a copy may use the slots that large ones must leave free.
_SMALL = 16 << 20


@dataclass(frozen=True)
class AttemptSpec:
    deliveries: list[Delivery]
    sources: list[SetRecord]
    destinations: list[SetRecord]
    version: VersionId | None
    names: Names
    selected: Selected | None
    plan: CachedPlan
    shared: SharedNames
    quantizing: Quantizing | None = None  # of the first source
    coding: Coding | None = None

    @property
    def request(self) -> Copy:
        """The first delivery's. Those that share an attempt agree on how to copy."""
        return self.deliveries[0].transfer.request

    @property
    def bytes(self) -> int:
        return self.plan.bytes * (self.selected.pages if self.selected else 1)

    @property
    def needs_checksums(self) -> bool:
        return self.request.verify or bool(self.shared.compared)

    @property
    def one_phase(self) -> bool:
        """Whether it has no locks to take and nothing to commit: one message each way is all."""
        return self.version is None and not (self.needs_checksums or self.quantizing)

    @cached_property
    def read_ranks(self) -> list[RankRecord]:
        """The ranks that are read. For checksums, that is every rank of the source."""
        if self.needs_checksums:
            return list(self.sources[0].ranks.values())
        by_name = {source.name: source for source in self.sources}
        used = (used for share in self.plan.nodes.values() for used in share.sources)
        ranks = [by_name[name].ranks[rank] for name, rank in dict.fromkeys(used)]
        if self.quantizing and any(rank.owner is self.sources[0] for rank in ranks):
            # A scale may depend on a shard that is not sent, so one rank of each kind is measured.
            kinds = {rank.layout.digest for rank in ranks if rank.owner is self.sources[0]}
            ranks += {
                rank.layout.digest: rank
                for rank in self.sources[0].ranks.values()
                if rank.layout.digest not in kinds
            }.values()
        return ranks

    @cached_property
    def measured_ranks(self) -> list[RankRecord]:
        """The ranks that are read through a quantised view."""
        read = self.read_ranks if self.quantizing else ()
        return [rank for rank in read if rank.owner is self.sources[0]]

    def layout_of(self, rank: RankRecord) -> RankLayout:
        """The rank's layout, or its view if it is quantised."""
        if self.quantizing and rank.owner is self.sources[0]:
            return self.quantizing.structure.layout.ranks[rank.rank]
        return rank.layout

    @cached_property
    def read_sets(self) -> list[SetRecord]:
        return list(dict.fromkeys(rank.owner for rank in self.read_ranks))

    @cached_property
    def written_ranks(self) -> list[RankRecord]:
        """Every rank of the destinations: one with only empty shards takes the version too."""
        return [rank for each in self.destinations for rank in each.ranks.values()]

    @cached_property
    def nodes(self) -> list[str]:
        holding = (rank.device.node for rank in self.read_ranks + self.written_ranks)
        return list(dict.fromkeys((*self.plan.nodes, *holding)))

    @cached_property
    def contents(self) -> dict[SetRecord, Contents]:
        """What each destination will hold of the copied tensors."""
        if self.version is None:
            return {}
        return {
            each: contents_of_copy(self.read_sets, self.version, each, self.names)
            for each in self.destinations
        }

    def warnings(self) -> dict[str, list[str]]:
        found = {destination.name: list(self.plan.warnings) for destination in self.destinations}
        for destination, contents in self.contents.items():
            found[destination.name] += rounding_warnings(contents, destination, self.names)
            if self.plan.link_seconds:
                casts = cast_warnings(self.sources[0], contents.version, destination, self.names)
                found[destination.name] += casts
        return found

    def versions(self, nodes: Mapping[str, NodeRecord]) -> dict[str, pb.Version]:
        """The `versions` of the Commit message."""
        features = common_features({name: nodes[name].release for name in self.nodes})
        versions = {}
        for destination, contents in self.contents.items():
            before = destination.held.get(contents.version)
            if before and self.names is not None and TENSOR_MARKS not in features:
                # An agent of release 0.1.0 would forget the marks of the tensors that stay.
                marks = contents.marks | before.marks
                if any(
                    0 < len(self.names & set(tie)) < len(tie) for tie in destination.structure.ties
                ):
                    marks |= Marks(Mark.CHANGED)  # Nor would it notice that a tie has changed one.
                contents = Contents(contents.version, marks)
            if destination.versioned:
                versions[destination.name] = encode_contents(contents)
        return versions

    def find_slots(self, nodes: Mapping[str, NodeRecord]) -> dict[str, Slots] | SlotNeed:
        """Finds all the slots that the attempt needs, or gives those that it must wait for."""
        if stopping := [name for name in self.nodes if nodes[name].draining]:
            raise TensorwayError(f"node {stopping[0]} is shutting down")
        if self.plan.is_restricted:
            self._require_hop_options(nodes)
        found: dict[str, Slots] = {}
        large = self.bytes > _SMALL
        for name, share in self.plan.nodes.items():
            for device, sizes in share.slot_sizes.items():
                slots = nodes[name].find_slots(device, sizes, large)
                if slots is None or device not in nodes[name].ports:
                    return SlotNeed(name, device, tuple(sizes), large)
                found.setdefault(name, {})[device] = slots
        return found

    def prepares(
        self, attempt: int, nodes: Mapping[str, NodeRecord], slots: Mapping[str, Slots]
    ) -> dict[str, pb.Command]:
        shared = pb.Command()
        self._fill_shared(shared.prepare, attempt)
        commands = {name: pb.Command(prepare=shared.prepare) for name in self.nodes}
        for rank in self.read_ranks:
            commands[rank.device.node].prepare.sources.append(rank.attachment)
        for rank in self.written_ranks:
            commands[rank.device.node].prepare.destinations.append(rank.attachment)
        for name, share in self.plan.nodes.items():
            prepare, record = commands[name].prepare, nodes[name]
            if self.plan.id not in record.plans:
                prepare.plan = share.payload
            for device, some in slots[name].items():
                prepare.run.slots.add(device=device, slots=[n for slot in some for n in slot])
            for peer, network in share.peers:
                prepare.run.endpoints.append(nodes[peer.node].describe_endpoint(peer.name, network))
        return commands

    def _require_hop_options(self, nodes: Mapping[str, NodeRecord]) -> None:
        """A sender that only dials out needs nothing new of its receiver."""
        for name, share in self.plan.nodes.items():
            if share.options & (HopOptions.ENCRYPT | HopOptions.RECEIVER_DIALS):
                needed_by = "a hop with encrypt: true, or into a node with inbound: false,"
                require_feature({name: nodes[name].release}, HOP_OPTIONS, needed_by)

    def _fill_shared(self, prepare: pb.Prepare, attempt: int) -> None:
        prepare.run.attempt = attempt
        prepare.run.transfer = self.deliveries[0].transfer.id
        prepare.run.plan_id = self.plan.id
        if self.coding is not None:
            prepare.run.coding.CopyFrom(Run.Coding(base=self.coding.base))
        prepare.brief = self.one_phase
        prepare.start = self.one_phase or (len(self.nodes) == 1 and not self.measured_ranks)
        prepare.retry = any(delivery.retrying for delivery in self.deliveries)
        if self.selected is not None:
            prepare.run.source.CopyFrom(encode_picks(self.selected.source_picks))
            prepare.run.destination.CopyFrom(encode_picks(self.selected.destination_picks))
        if self.version is not None:
            prepare.version.origin, prepare.version.epoch, prepare.version.number = self.version
            if self.names is not None:
                prepare.tensors.SetInParent()
                prepare.tensors.names.extend(self.names)
        for delivery in self.deliveries:
            if delivery.transfer.is_pull:
                prepare.pulls.append(delivery.destination)
