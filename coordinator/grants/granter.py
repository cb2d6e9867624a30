"""Gives a grant for each form of page copy that has succeeded once, and keeps the record of them.

A grant is between two caches that are each on one node, for requests from those nodes. The agents
end it themselves when a cache changes. The coordinator then only tells the other one, and takes a
node's share of its registers back once its last grant has ended.
"""

import logging
import secrets
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from tensorway.coordinator.grants.draft import Draft, NotGrantableError, node_of
from tensorway.coordinator.grants.loans import Loans
from tensorway.coordinator.planning.planning import Planning
from tensorway.coordinator.registry.nodes import NodeRecord, Nodes
from tensorway.coordinator.registry.sets import RankRecord, Sets
from tensorway.coordinator.registry.transfers import Delivery
from tensorway.coordinator.schedule.deliveries import Deliveries
from tensorway.core.bounded_dict import BoundedDict
from tensorway.core.cluster.topology import Uplink
from tensorway.core.errors import TensorwayError
from tensorway.core.release import GRANTS
from tensorway.protos import grants_pb2 as pb
from tensorway.protos.convert.page_requests import form_of
from tensorway.protos.convert.shares import decode_pools, encode_pools
from tensorway.protos.coordinator_pb2 import Command, OnboardNodeAgentRequest
from tensorway.telemetry.metrics import count_link_bytes

log = logging.getLogger(__name__)

MAX_GRANTS = 1024  # of one node
_REFUSALS = 4096
# Drafts are planned in slices of this length, with other tasks in between.
_SLICE_SECONDS = 0.02


@dataclass(eq=False)
class GrantRecord:
    key: Hashable
    source: str
    destination: str
    nodes: tuple[str, str]
    done: int = 0
    failed: int = 0
    pending: int = 0
    bytes: int = 0


class Granter:
    def __init__(
        self,
        nodes: Nodes,
        sets: Sets,
        planning: Planning,
        deliveries: Deliveries,
        call_again: Callable[[], None],
    ) -> None:
        """`call_again` makes the Executor call `advance` once more."""
        self.loans = Loans(deliveries)
        self._nodes, self._sets, self._planning = nodes, sets, planning
        self._call_again = call_again
        self._grants: dict[int, GrantRecord] = {}
        self._given: set[Hashable] = set()
        self._of_node: dict[str, set[int]] = {}
        self._drafts: dict[Hashable, Draft] = {}
        self._refused: BoundedDict[Hashable, None] = BoundedDict(_REFUSALS)
        deliveries.on_end = self._delivery_ended

    def advance(self) -> None:
        """Goes on planning the drafts, and gives those that are complete."""
        until = time.monotonic() + _SLICE_SECONDS
        while (draft := next(iter(self._drafts.values()), None)) is not None:
            if time.monotonic() > until:
                self._call_again()
                return
            try:
                if draft.is_current and all(map(self._can_hold, draft.nodes)):
                    is_complete = draft.plan_next(self._planning, self._nodes.link_speeds)
                    if is_complete is None:
                        return
                    if not is_complete:
                        continue
                    self._give(draft)
            except Exception as error:
                if not isinstance(error, NotGrantableError | TensorwayError):
                    log.exception("a grant could not be made")
                self._refused.put(draft.key, None)
            del self._drafts[draft.key]

    def onboard(self, record: NodeRecord, request: OnboardNodeAgentRequest) -> None:
        """Runs of an earlier coordinator's grants may still be using the node's share."""
        record.share.pools = decode_pools(request.share)
        record.recall_share()
        for name in request.kept_sets:
            ranks = self._sets.ranks_on(record.node.name)
            if own := [rank.attachment for rank in ranks if rank.owner.name == name]:
                self.loans.let_keep(name, record.peer, own)

    def leave(self, record: NodeRecord) -> None:
        self.loans.lose(record.peer)
        for grant_id in list(self._of_node.get(record.node.name, ())):
            self._end(grant_id)

    def end_across(self, uplink: Uplink) -> None:
        """Ends the grants that may cross an uplink, whose hops are now to be planned otherwise."""
        self._drafts.clear()
        for grant_id, grant in list(self._grants.items()):
            nodes = [self._nodes.ready[name].node for name in set(grant.nodes)]
            networks = {member.network for node in nodes for member in node.networks}
            if len(nodes) > 1 and networks.issuperset(uplink.between):
                self._end(grant_id)

    def detached(self, rank: RankRecord) -> None:
        node = rank.device.node
        if all(other.device.node != node for other in rank.owner.ranks.values()):
            self.loans.stop_keeping(rank.owner.name, node)

    def report(self, record: NodeRecord, report: pb.GrantReport) -> None:
        for usage in report.usage:
            if (grant := self._grants.get(usage.grant)) is not None:
                grant.done += usage.done
                grant.failed += usage.failed
                grant.bytes += usage.bytes
                grant.pending = usage.pending
        for hop in report.traffic:
            count_link_bytes(hop.sender, hop.receiver, hop.network, hop.bytes)
        for grant_id in report.ended:
            self._end(grant_id)
        if report.share_returned:
            record.share.clear()
        if report.loan:
            self.loans.answered(report.loan, report.tag_is_busy)

    def describe(self) -> list[dict[str, Any]]:
        """What `tensorway status` shows."""
        shown = "source", "destination", "nodes", "done", "failed", "pending", "bytes"
        return [
            {"id": f"{grant_id >> 16:012x}", **{name: getattr(grant, name) for name in shown}}
            for grant_id, grant in self._grants.items()
        ]

    def _delivery_ended(self, delivery: Delivery) -> None:
        request = delivery.transfer.asked
        if request.tag:
            self.loans.delivery_ended(delivery)
        if delivery.error is not None or (form := form_of(request)) is None:
            return
        source, destination = map(
            self._sets.attached.get, (request.source.set, delivery.destination)
        )
        if source is None or destination is None or source is destination or source.versioned:
            return
        if not (source.available and destination.available):
            return
        nodes = {node_of(source), node_of(destination)}
        if delivery.transfer.asked_from not in nodes or not all(map(self._can_hold, nodes)):
            return
        try:
            draft = Draft(form, request, source, destination)
        except (NotGrantableError, TensorwayError):
            return
        if draft.key not in self._given and draft.key not in self._refused:
            self._drafts.setdefault(draft.key, draft)

    def _can_hold(self, node: str | None) -> bool:
        if (record := self._nodes.ready.get(node or "")) is None:
            return False
        is_whole = len(record.ports) == len(record.node.devices)
        return (
            GRANTS in record.release.features
            and is_whole
            and not (record.draining or record.share.is_recalled)
            and len(self._of_node.get(record.node.name, ())) < MAX_GRANTS
        )

    def _give(self, draft: Draft) -> None:
        nodes, (source_node, destination_node) = self._nodes.ready, draft.nodes
        # Work out both shares before changing either, since the second may not fit.
        shares = {}
        for name in set(draft.nodes):
            sends = name == source_node != destination_node
            if (share := nodes[name].grown_share(draft.slot_needs(name), sends)) is None:
                return
            shares[name] = share
        grant_id = secrets.randbits(64)
        messages = {name: draft.message(grant_id, name, nodes) for name in shares}
        for cache in (messages[source_node].source, messages[source_node].destination):
            self.loans.let_keep(cache.set, nodes[cache.node].peer, cache.attachments)
        for name, message in messages.items():
            nodes[name].share = shares[name]
            message.share.extend(encode_pools(shares[name].pools))
            nodes[name].peer.send(Command(grants=pb.GrantCommand(grant=message)))
            self._of_node.setdefault(name, set()).add(grant_id)
        self._given.add(draft.key)
        self._grants[grant_id] = GrantRecord(
            draft.key, draft.source.name, draft.destination.name, draft.nodes
        )

    def _end(self, grant_id: int) -> None:
        if (grant := self._grants.pop(grant_id, None)) is None:
            return
        self._given.remove(grant.key)
        for name in set(grant.nodes):
            self._of_node[name].remove(grant_id)
            if is_last := not self._of_node[name]:
                del self._of_node[name]
            if (record := self._nodes.ready.get(name)) is not None:
                record.peer.send(Command(grants=pb.GrantCommand(revoke=grant_id)))
                if is_last:
                    record.recall_share()
