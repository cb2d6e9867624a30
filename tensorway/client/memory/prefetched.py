"""`PrefetchedCopy`, the host memory into which one rank's `prefetch` brings a version.

It is a rank of a second set, which has the same layout and ties as the user's. A prefetch is a pull
into that set, so it is locked, marked invalid, committed and read by other replicas just as any
replica is. The user's own set is not involved, which is why it may be read or suspended meanwhile.
"""

import threading
from collections.abc import Callable

from tensorway.client.memory.attachment import Attachment
from tensorway.client.memory.changes import TensorReader
from tensorway.client.memory.host_copy import allocate_host_copy
from tensorway.client.memory.mapped import AttachOptions
from tensorway.client.rpc.calls import Call
from tensorway.client.rpc.connection import AgentConnection
from tensorway.client.rpc.waiting import call_locked
from tensorway.core.errors import InputError
from tensorway.protos.coordinator_pb2 import Rank
from tensorway.protos.requests_pb2 import Copy, Request

After = Callable[[], object] | None


class PrefetchedCopy:
    """It has no memory until the first prefetch, and then keeps the same until `close`."""

    def __init__(
        self, connection: AgentConnection, owner: Attachment, identity: tuple[str, int, int]
    ) -> None:
        self._connection, self._owner = connection, owner
        name, self._rank, self._world_size = identity
        self.name = f"{name}.prefetched"
        self._lock = threading.RLock()
        self._attachment: Attachment | None = None
        self._is_closed = False
        self._last: tuple[Copy, Call, After] | None = None
        # The sources that the prefetches named whose bytes may be in the memory.
        self._sources: set[str] = set()

    def start(self, request: Copy, after: After) -> Call:
        """Send a pull into this set. `after` is kept for the pulls that will read from it."""
        return call_locked(self._lock, self._start, request, after)

    def offer_to(self, pull: Copy) -> After:
        """Let a pull of the user's set read from here, and return the `after` that is kept for it.

        Two sources may give different bytes for one version, as when one is a replica whose `after`
        has changed them. So the copy is offered only if all of it came from the pull's source.
        """
        return call_locked(self._lock, self._offer_to, pull)

    def close(self) -> None:
        call_locked(self._lock, setattr, self, "_is_closed", True)
        if self._attachment is not None:
            self._attachment.close()

    def _start(self, request: Copy, after: After) -> Call:
        if self._is_closed:
            raise InputError(f"{self._owner.options.label} is closed")
        self._attachment = self._attachment or self._attach()
        self._forget_overwritten_sources()
        self._sources.add(request.source.set)
        self._last = None  # in case an interrupt comes once the request has been sent
        call = self._connection.request(Request(copy=request))
        self._last = request, call, after
        return call

    def _offer_to(self, pull: Copy) -> After:
        self._forget_overwritten_sources()
        if self._sources == {pull.source.set}:
            pull.prefetched = self.name
        if self._last is None or self._last[0].source.set != pull.source.set:
            return None
        return self._last[2]

    def _forget_overwritten_sources(self) -> None:
        if self._last is None or len(self._sources) == 1:
            return
        request, call, _ = self._last
        ended = call.result().result.destinations if call.done() else ()
        is_whole = not request.destinations[0].HasField("tensors")
        if is_whole and any(each.HasField("version") for each in ended):
            self._sources = {request.source.set}

    def _attach(self) -> Attachment:
        node, device = self._connection.node, self._owner.options.device
        if (host := next((d for d in (device, *node.devices) if not d.is_gpu), None)) is None:
            raise InputError(
                f"prefetch fills host memory, and node {node.name!r} has no host device: "
                "add cpu:0 to its devices"
            )
        options = AttachOptions(
            label=f"rank {self._rank} of {self.name}",
            device=host,
            versioned=True,
            share=True,
            snapshots=0,
            snapshot_dtypes=(),
            place_in_mesh=None,
        )
        shards = allocate_host_copy(self._owner.layout, self._owner.ties)
        attachment = Attachment(self._connection, TensorReader({}), {}, shards, options)
        rank = Rank(
            set=self.name,
            rank=self._rank,
            world_size=self._world_size,
            device=host.name,
            versioned=True,
        )
        attachment.attach(rank, self._connection.deadlines.give_up)
        return attachment
