"""The registry of nodes: their streams, their data ports, and the slots that attempts hold."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorway.coordinator.peer import Peer
from tensorway.coordinator.registry.link_speeds import LinkSpeeds
from tensorway.coordinator.registry.sent_plans import SentPlans
from tensorway.coordinator.registry.sets import SetRecord
from tensorway.coordinator.registry.share import Share
from tensorway.core.bounded_dict import BoundedDict
from tensorway.core.cluster.registers import Slot
from tensorway.core.cluster.topology import Node
from tensorway.core.errors import TensorwayError
from tensorway.core.plans.run import Endpoint
from tensorway.core.release import BOUND_PROOF, FIRST_RELEASE, Release
from tensorway.core.system.address import LOOPBACK
from tensorway.protos.coordinator_pb2 import Command
from tensorway.protos.grants_pb2 import GrantCommand
from tensorway.protos.runs_pb2 import Run
from tensorway.protos.values_pb2 import DeviceId
from tensorway.telemetry.metrics import forget_node, set_register_use

_LOST_NODES = 1024
# The share of a device's registers that large transfers may hold. A plan usually takes a third,
# so two of them fit.
_LARGE_SHARE = 2 / 3

Slots = dict[str, list[Slot]]


class SlotNeed(NamedTuple):
    """The slots that an attempt needs on one device."""

    node: str
    device: str
    sizes: tuple[int, ...]
    large: bool


@dataclass(eq=False)
class NodeRecord:
    node: Node
    peer: Peer
    ports: dict[str, int]  # a device has none while its worker restarts
    release: Release = FIRST_RELEASE
    draining: bool = False
    # Until then the node may be cut off altogether, since one of its links has just broken.
    suspect_until: float = 0.0
    # How many attempts have begun and ended here, which tells whether one had the links to itself.
    attempts_begun: int = 0
    attempts_ended: int = 0
    round_trip: float = 0.0  # to its agent, in seconds
    refuses: bool = False  # whether it refused the first try of its latest copy
    plans: SentPlans = field(default_factory=SentPlans)
    share: Share = field(default_factory=Share)
    _taken: dict[str, set[Slot]] = field(default_factory=dict)

    def endpoint(self, device: str, network: str) -> Endpoint:
        addresses = (member.address for member in self.node.networks if member.network == network)
        binds_proof = BOUND_PROOF in self.release.features
        return Endpoint(next(addresses, None) or LOOPBACK, self.ports[device], binds_proof)

    def describe_endpoint(self, device: str, network: str) -> Run.Endpoint:
        at = self.endpoint(device, network)
        named = DeviceId(node=self.node.name, name=device)
        return Run.Endpoint(device=named, network=network, **at._asdict())

    def find_slots(self, device: str, sizes: list[int], large: bool) -> list[Slot] | None:
        """Finds free slots of these sizes, without taking them. Gives None if there is no room.

        Large transfers together leave room for a small one. A single one may take everything.
        """
        if not sizes:
            return []
        registers, taken = self.node.device(device).registers, self._taken.get(device, ())
        in_use = sum(slot.size for slot in taken) if large else 0
        if in_use and in_use + sum(sizes) > registers.total * _LARGE_SHARE:
            return None
        return registers.place(sizes, [*taken, *self.share.ranges(device)])

    def grown_share(self, needs: Iterable[tuple[str, list[int]]], sends: bool) -> Share | None:
        """Gives a share in which each of these runs would fit, or None if there is no room."""
        share = Share(self.share.pools)
        for device, sizes in needs:
            registers, taken = self.node.device(device).registers, self._taken.get(device, ())
            if not share.grow(device, sends, sizes, registers, taken):
                return None
        return share

    def recall_share(self) -> None:
        if self.share.pools and not self.share.is_recalled:
            self.share.is_recalled = True
            self.peer.send(Command(grants=GrantCommand(recall_share=True)))

    def take(self, slots: Slots) -> None:
        for device, some in slots.items():
            if some:
                self._taken.setdefault(device, set()).update(some)
                self._report_use(device)

    def give_back(self, slots: Slots) -> None:
        for device, some in slots.items():
            if some:
                self._taken[device].difference_update(some)
                self._report_use(device)

    def _report_use(self, device: str) -> None:
        used = sum(slot.size for slot in self._taken[device])
        total = self.node.device(device).registers.total
        set_register_use(f"{self.node.name}/{device}", used, total)


class Nodes:
    def __init__(self) -> None:
        self.ready: dict[str, NodeRecord] = {}
        self.lost: BoundedDict[str, tuple[Node, Release]] = BoundedDict(_LOST_NODES)
        self.link_speeds = LinkSpeeds()

    def check_staying(self, sets: Iterable[SetRecord]) -> None:
        """Raises if a set is on a node that is shutting down, which the planner no longer knows."""
        for name in {device.node for record in sets for device in record.layout.devices}:
            if self.ready[name].draining:
                raise TensorwayError(f"node {name} is shutting down")

    def must_wait(self, need: SlotNeed) -> bool:
        """False if there is room now, or if the node has gone."""
        if (record := self.ready.get(need.node)) is None:
            return False
        if need.device not in record.ports:
            return True
        return record.find_slots(need.device, list(need.sizes), need.large) is None

    def make_room(self, need: SlotNeed) -> None:
        """Recalls an agent's share if these slots would never fit beside it."""
        record = self.ready[need.node]
        registers, share = record.node.device(need.device).registers, record.share
        if share.pools and registers.place(need.sizes, share.ranges(need.device)) is None:
            record.recall_share()

    def describe_wait(self, need: SlotNeed) -> str:
        if need.device not in self.ready[need.node].ports:
            return f"the worker of {need.node}/{need.device} is restarting"
        return f"the registers of {need.node}/{need.device} are in use by other transfers"

    def add(self, record: NodeRecord) -> None:
        self.ready[record.node.name] = record
        self.lost.pop(record.node.name, None)

    def remove(self, record: NodeRecord) -> None:
        del self.ready[record.node.name]
        self.lost.put(record.node.name, (record.node, record.release))
        self.link_speeds.forget_node(record.node.name)
        forget_node(record.node.name, [device.name for device in record.node.devices])

    def of(self, peer: Peer) -> NodeRecord | None:
        """Gives None for a stream that was replaced, so that its late messages change nothing."""
        record = self.ready.get(peer.node)
        return record if record is not None and record.peer is peer else None
