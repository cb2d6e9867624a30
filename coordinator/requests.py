"""Carries out the requests of clients and of the command line.

The Executor passes each request here. A copy is only recorded: the scheduler starts it later.
"""

import json
from dataclasses import dataclass

from tensorway.coordinator.grants.granter import Granter
from tensorway.coordinator.peer import Peer, Requester
from tensorway.coordinator.planning.planning import Planning
from tensorway.coordinator.registry.nodes import Nodes
from tensorway.coordinator.registry.sets import SetRecord, Sets
from tensorway.coordinator.schedule.scheduler import Scheduler
from tensorway.coordinator.status import describe_cluster, summarize_set
from tensorway.core.errors import CancelledError, InputError, TensorwayError, listed
from tensorway.protos import requests_pb2 as pb
from tensorway.protos.convert.layouts import encode_set_layout
from tensorway.protos.convert.values import encode_error, encode_topology


@dataclass(frozen=True)
class Requests:
    nodes: Nodes
    sets: Sets
    planning: Planning
    scheduler: Scheduler
    granter: Granter

    def handle(self, peer: Peer, request: pb.Request) -> None:
        requester = Requester(peer, request.id)
        match request.WhichOneof("kind"):
            case "copy":
                self._copy(requester, request.copy)
            case "cancel":
                self.cancel(Requester(peer, request.cancel), CancelledError("it was cancelled"))
            case "inspect":
                requester.reply(pb.Reply(progress=self._inspect(Requester(peer, request.inspect))))
            case "ready":
                self.scheduler.deliveries.tags.mark_ready(request.ready)
                self.granter.loans.heard(peer, request)
            case "withdraw":
                self.scheduler.deliveries.tags.withdraw(request.withdraw)
                self.granter.loans.heard(peer, request)
                requester.reply()
            case "await_tag":
                self.scheduler.deliveries.tags.wait(requester, request.await_tag)
                self.granter.loans.heard(peer, request)
            case "describe":
                layout = self._whole_set(request.describe).layout
                requester.reply(pb.Reply(layout=encode_set_layout(layout)))
            case "summarize":
                asked = request.summarize
                replica = self._stand_in(asked.set) if asked.or_replica else None
                record = replica or self._whole_set(asked.set)
                requester.reply(pb.Reply(summary=summarize_set(record, asked.known_digest)))
            case "topology":
                requester.reply(pb.Reply(topology=encode_topology(self.planning.planner.topology)))
            case "status":
                parts = self.nodes, self.sets, self.scheduler.deliveries.transfers, self.planning
                status = describe_cluster(*parts) | {"grants": self.granter.describe()}
                requester.reply(pb.Reply(payload=json.dumps(status).encode()))
            case _:
                raise InputError("this coordinator does not know that request: upgrade it")

    def cancel(self, requester: Requester, error: TensorwayError) -> None:
        deliveries = self.scheduler.deliveries
        deliveries.tags.stop_waiting(requester, error)
        if (transfer := deliveries.transfers.by_requester.get(requester)) is None:
            return
        destination = self.sets.attached.get(transfer.deliveries[0].destination)
        if destination is not None and 1 < len(transfer.requesters) < destination.world_size:
            # Some ranks have not called pull yet, so only this rank's call is withdrawn.
            rank = next(rank for rank, each in transfer.requesters.items() if each == requester)
            deliveries.transfers.dismiss(transfer, rank, pb.Reply(error=encode_error(error)))
            return
        for delivery in transfer.deliveries:
            deliveries.end(delivery, error)

    def drop(self, peer: Peer, error: TensorwayError) -> None:
        """Cancels the requests of a peer that has gone, since nobody would hear the replies."""
        for requester in [
            *self.scheduler.deliveries.transfers.by_requester,
            *self.scheduler.deliveries.tags.requesters(),
        ]:
            if requester.peer is peer:
                self.cancel(requester, error)

    def _copy(self, requester: Requester, request: pb.Copy) -> None:
        deliveries = self.scheduler.deliveries
        if deliveries.transfers.is_repeat(requester):
            return
        names = [destination.set for destination in request.destinations]
        if not names or len(set(names)) < len(names):
            raise InputError(f"a copy needs each of its destinations once, not [{listed(names)}]")
        if request.HasField("pulling_rank"):
            if (destination := self.sets.attached.get(names[0])) is None or request.tag:
                raise InputError(f"{names[0]} is not attached")
            transfer, error = deliveries.pulls.add(requester, request, destination)
            if error is not None:
                deliveries.end(transfer.deliveries[0], error)
            elif len(transfer.requesters) in (1, destination.world_size) or request.resumed:
                deliveries.wake(transfer.deliveries[0])
            return
        if request.tag:
            deliveries.tags.check_free(request)
        transfer = deliveries.transfers.open(request)
        transfer.asked_from = requester.peer.node
        deliveries.transfers.join(transfer, requester, 0)
        for delivery in transfer.deliveries:
            if request.tag:
                deliveries.tags.add_delivery(delivery)
                self.granter.loans.borrow_for(delivery)
            deliveries.wake(delivery)
        # A `when_ready` copy reads only ranks that say they are ready, so it can wait for new ones.
        source = request.source.set
        gone = None if request.when_ready else self.sets.why_gone(source, transfer.started)
        for delivery in transfer.deliveries if gone else ():
            deliveries.end(delivery, TensorwayError(gone))

    def _inspect(self, requester: Requester) -> pb.Progress:
        if (
            transfer := self.scheduler.deliveries.transfers.by_requester.get(requester)
        ) is not None:
            return transfer.progress()
        return self.scheduler.deliveries.tags.explain(requester) or pb.Progress()

    def _stand_in(self, name: str) -> SetRecord | None:
        """If a set has left, gives the replica of it that has the most tensors."""
        if name in self.sets.attached:
            return None
        replicas = (each for holders in self.sets.holders(name).values() for each in holders)
        return max(replicas, key=lambda each: len(each.structure.names), default=None)

    def _whole_set(self, name: str) -> SetRecord:
        if (record := self.sets.attached.get(name)) is None:
            known = listed(sorted(self.sets.attached)) or "none"
            raise InputError(f"no set named {name!r} is attached: the sets are {known}")
        if not record.complete:
            raise InputError(record.absence())
        return record
