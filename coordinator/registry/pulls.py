"""Joins the calls of `pull` that a set's ranks make separately into one transfer."""

from tensorway.coordinator.peer import Requester
from tensorway.coordinator.registry.sets import SetRecord
from tensorway.coordinator.registry.transfers import Transfer, Transfers
from tensorway.core.errors import InputError, listed
from tensorway.core.limits import MAX_PENDING_PULLS, check_limit
from tensorway.protos import requests_pb2 as pb


class Pulls:
    """Pairs each rank's n-th pending pull with every other rank's n-th, and keeps them in order.

    A prefetch is a pull into a set of its own, which the pulls that may read it name as
    `prefetched`. It waits for those that were called before it, or it would overwrite their
    version. Such a pull waits for an earlier prefetch only if that is bringing its exact version.
    """

    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self._queues: dict[str, list[Transfer]] = {}
        # For each prefetched set, the pending pulls that may read it.
        self._readers: dict[str, list[Transfer]] = {}
        # For each set whose ranks disagreed about a pull: the ranks that have been told, and the
        # error that the others get when they call.
        self._disagreements: dict[str, tuple[set[int], InputError]] = {}

    def add(
        self, requester: Requester, request: pb.Copy, destination: SetRecord
    ) -> tuple[Transfer, InputError | None]:
        """Gives the transfer that this call joined, and an error if the caller must end it."""
        rank = request.pulling_rank
        self._check_disagreement(destination, rank)
        queue = self._queues.get(destination.name, [])
        transfer = next((each for each in queue if rank not in each.requesters), None)
        if transfer is None:
            what = f"pending pulls of {destination.name}"
            check_limit("MAX_PENDING_PULLS", MAX_PENDING_PULLS, len(queue) + 1, what)
            transfer = self._transfers.open(request)
            self._queues.setdefault(destination.name, queue).append(transfer)
            if request.prefetched:
                self._readers.setdefault(request.prefetched, []).append(transfer)
        first = next(iter(transfer.requesters), None)
        self._transfers.join(transfer, requester, rank)
        transfer.has_after |= request.hooked
        transfer.request.resumed |= request.resumed
        if first is None or _describe(request) == _describe(transfer.request):
            return transfer, None
        error = InputError(
            f"rank {rank} of {destination.name} pulls {_shown(request)}, "
            f"but rank {first} pulls {_shown(transfer.request)}"
        )
        self._disagreements[destination.name] = set(transfer.requesters), error
        return transfer, error

    def can_start(self, transfer: Transfer, destination: SetRecord) -> bool:
        called = len(transfer.requesters) == destination.world_size
        is_first = called and self._queues[destination.name][0] is transfer
        return is_first and not self._earlier_in_the_way(transfer, destination)

    def blocked_reason(self, transfer: Transfer, destination: SetRecord) -> str:
        for rank in range(destination.world_size):
            if rank not in transfer.requesters:
                return f"rank {rank} of {destination.name} has not called pull"
        earlier = self._earlier_in_the_way(transfer, destination) or transfer
        return f"an earlier pull of {earlier.deliveries[0].destination} has not ended"

    def remove(self, transfer: Transfer) -> list[Transfer]:
        """Forgets a pull that has ended. Gives the pulls whose turn may now have come."""
        name, prefetched = transfer.deliveries[0].destination, transfer.request.prefetched
        was_first = self._queues.get(name, [])[:1] == [transfer]
        _discard(self._queues, name, transfer)
        _discard(self._readers, prefetched, transfer)
        queues = self._queues.get(name) if was_first else None, self._queues.get(prefetched)
        return [queue[0] for queue in (*queues, self._readers.get(name)) if queue]

    def abandon(self, name: str) -> list[Transfer]:
        """Forgets a set's pending pulls and returns them: a rank left, so they cannot pair up."""
        self._disagreements.pop(name, None)
        return self._queues.pop(name, [])

    def _earlier_in_the_way(self, transfer: Transfer, destination: SetRecord) -> Transfer | None:
        request = transfer.request
        others = self._readers.get(destination.name, [])[:1]
        for prefetch in self._queues.get(request.prefetched, [])[:1]:
            version = prefetch.deliveries[0].version
            if request.HasField("version") and version and version.number == request.version:
                others.append(prefetch)
        return next((each for each in others if each.started < transfer.started), None)

    def _check_disagreement(self, destination: SetRecord, rank: int) -> None:
        if destination.name in self._disagreements:
            told, error = self._disagreements[destination.name]
            if rank not in told:
                told.add(rank)
                raise error.with_traceback(None)
            del self._disagreements[destination.name]


def _discard(lists: dict[str, list[Transfer]], name: str, transfer: Transfer) -> None:
    if transfer in lists.get(name, ()):
        lists[name].remove(transfer)
        if not lists[name]:
            del lists[name]


def _describe(request: pb.Copy) -> tuple[object, ...]:
    return _shown(request), sorted(request.destinations[0].tensors.names), request.hints


def _shown(request: pb.Copy) -> str:
    if request.HasField("version"):
        version = f"version {request.version}"
    elif request.HasField("min_version"):
        version = f"version {request.min_version} or later"
    else:
        version = "the newest version"
    wanted = request.destinations[0]
    tensors = f", tensors {listed(sorted(wanted.tensors.names))}"
    subset = tensors if wanted.HasField("tensors") else ""
    return f"{version} of {request.source.set}{subset}{', verified' if request.verify else ''}"
