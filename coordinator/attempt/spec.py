"""What one attempt will do, and the Prepare messages that tell its nodes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tensorway.coordinator.registry.nodes import NodeRecord, Slots
from tensorway.coordinator.registry.sets import RankRecord, SetRecord, VersionId
from tensorway.coordinator.registry.transfers import Delivery
from tensorway.coordinator.resolve.selection import Names, Selected
from tensorway.core.errors import TensorwayError
from tensorway.planner import CachedPlan
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.page_requests import split_page_request
from tensorway.protos.convert.runs import encode_picks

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
    copied: Names  # `names` without the aliases of tied tensors

    @property
    def bytes(self) -> int:
        return self.plan.bytes * (self.selected.pages if self.selected else 1)

    @property
    def verify(self) -> bool:
        return self.deliveries[0].transfer.request.verify

    @property
    def one_phase(self) -> bool:
        """Whether it has no locks to take and nothing to commit: one message each way is all."""
        return self.version is None and not self.verify

    @cached_property
    def read(self) -> list[RankRecord]:
        """The ranks that are read. To verify, that is every rank of the source."""
        if self.verify:
            return list(self.sources[0].ranks.values())
        by_name = {source.name: source for source in self.sources}
        used = (used for share in self.plan.nodes.values() for used in share.sources)
        return [by_name[name].ranks[rank] for name, rank in dict.fromkeys(used)]

    @cached_property
    def read_sets(self) -> list[SetRecord]:
        return list(dict.fromkeys(rank.owner for rank in self.read))

    @cached_property
    def written(self) -> list[RankRecord]:
        """Every rank of the destinations: one with only empty shards takes the version too."""
        return [rank for each in self.destinations for rank in each.ranks.values()]

    @cached_property
    def nodes(self) -> list[str]:
        holding = (rank.device.node for rank in self.read + self.written)
        return list(dict.fromkeys((*self.plan.nodes, *holding)))

    def find_slots(self, nodes: Mapping[str, NodeRecord]) -> dict[str, Slots] | str:
        """Finds all the slots that the attempt needs, or says why it must wait."""
        if stopping := [name for name in self.nodes if nodes[name].draining]:
            raise TensorwayError(f"node {stopping[0]} is shutting down")
        found: dict[str, Slots] = {}
        for name, share in self.plan.nodes.items():
            for device, sizes in share.slot_sizes.items():
                if device not in nodes[name].ports:
                    return f"the worker of {name}/{device} is restarting"
                if (slots := nodes[name].find_slots(device, sizes, self.bytes > _SMALL)) is None:
                    return f"the registers of {name}/{device} are in use by other transfers"
                found.setdefault(name, {})[device] = slots
        return found

    def prepares(
        self, attempt: int, nodes: Mapping[str, NodeRecord], slots: Mapping[str, Slots]
    ) -> dict[str, pb.Command]:
        shared = pb.Command()
        self._fill_shared(shared.prepare, attempt)
        commands = {name: pb.Command(prepare=shared.prepare) for name in self.nodes}
        for rank in self.read:
            commands[rank.device.node].prepare.sources.append(rank.state.attachment)
        for rank in self.written:
            commands[rank.device.node].prepare.destinations.append(rank.state.attachment)
        for name, share in self.plan.nodes.items():
            prepare, record = commands[name].prepare, nodes[name]
            if self.plan.id not in record.plans:
                prepare.plan = share.payload
            prepare.forget_plans.extend(record.plans.put(self.plan.id, None))
            for device, some in slots[name].items():
                prepare.run.slots.add(device=device, slots=[n for slot in some for n in slot])
            for peer, network in share.peers:
                host, port = nodes[peer.node].endpoint(peer.name, network)
                endpoint = prepare.run.endpoints.add(network=network, host=host, port=port)
                endpoint.device.node, endpoint.device.name = peer
        return commands

    def _shortcut(self) -> pb.Shortcut | None:
        """Lets the agent repeat this copy with other pages, if no other copy could conflict.

        That holds for a page copy inside one node that needs no registers.
        """
        selected = self.selected
        if selected is None or selected.source_picks.fixed or not self.one_phase:
            return None
        if len(self.nodes) > 1 or self.sources == self.destinations:
            return None
        if any(any(share.slot_sizes.values()) for share in self.plan.nodes.values()):
            return None
        if (pages := split_page_request(self.deliveries[0].transfer.request)) is None:
            return None
        held, room = zip(
            *(selected.sizes[dim] for dim in selected.source_picks.paged_dims), strict=True
        )
        return pb.Shortcut(form=pages.form, source_sizes=held, destination_sizes=room)

    def _fill_shared(self, prepare: pb.Prepare, attempt: int) -> None:
        prepare.run.attempt = attempt
        prepare.run.transfer = self.deliveries[0].transfer.id
        prepare.run.plan_id = self.plan.id
        prepare.brief = self.one_phase
        prepare.start = self.one_phase or len(self.nodes) == 1
        prepare.retry = any(delivery.retrying for delivery in self.deliveries)
        if self.selected is not None:
            prepare.run.source.CopyFrom(encode_picks(self.selected.source_picks))
            prepare.run.destination.CopyFrom(encode_picks(self.selected.destination_picks))
        if (shortcut := self._shortcut()) is not None:
            prepare.shortcut.CopyFrom(shortcut)
        if self.version is not None:
            prepare.version.origin, prepare.version.epoch, prepare.version.number = self.version
            if self.names is not None:
                prepare.tensors.SetInParent()
                prepare.tensors.names.extend(self.names)
        for delivery in self.deliveries:
            if delivery.transfer.is_pull:
                prepare.pulls.append(delivery.destination)
