"""The leases under which prefill keeps pages, and the ways in which decode renews and checks them.

They live in a small unversioned set beside prefill's scheduler, so they travel as pages do, and
need no port of their own. A lease is a slot of two arrays:

- `held` has the lease's random token, from before its pages are named until before they are freed.
  Decode reads it after it has copied the pages. If the token is still there, so were the pages.
- `signal` is written by decode: the token renews the lease, and its negative ends it. A late signal
  for a slot that has been used again has another token, and so does nothing.
"""

import contextlib
import queue
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from tensorway.client import Client, Transfer
from tensorway.core.errors import TensorwayError
from tensorway.core.tensors.shard import Shard

SLOTS = 1 << 16
_SIGNAL_SECONDS = 10.0


class Lease(NamedTuple):
    table: str  # the name of the set
    slot: int
    token: int


def _attach_slots(client: Client, name: str, tensors: Iterable[str], slots: int) -> dict[str, Any]:
    arrays = {tensor: client.empty(slots, "int64") for tensor in tensors}
    for array in arrays.values():
        array[:] = 0
    shards = {tensor: Shard(array, dims=("slot",)) for tensor, array in arrays.items()}
    client.attach(name, shards, versioned=False)
    return arrays


class LeaseTable:
    """Prefill's leases, by request. One lapses `seconds` after it was granted or last renewed."""

    def __init__(self, client: Client, name: str, seconds: float) -> None:
        arrays = _attach_slots(client, name, ("held", "signal"), SLOTS)
        self._name, self._seconds = name, seconds
        self._held, self._signal = arrays["held"], arrays["signal"]
        self._free = deque(range(SLOTS))
        self._leases: dict[str, tuple[Lease, float]] = {}

    def grant(self, request: str) -> Lease | None:
        if not self._free:
            return None
        # A router may read JSON's numbers as doubles, which hold 53 bits.
        lease = Lease(self._name, self._free.popleft(), 1 + secrets.randbits(52))
        self._held[lease.slot] = lease.token
        self._leases[request] = lease, time.monotonic() + self._seconds
        return lease

    def take_ended(self) -> list[str]:
        """Return the requests whose pages may now be freed."""
        ended, now = [], time.monotonic()
        for request, (lease, until) in list(self._leases.items()):
            signal = self._signal[lease.slot]
            if signal == lease.token:
                # If this erases an ending that has just arrived, the lease lapses instead.
                self._signal[lease.slot] = 0
                self._leases[request] = lease, now + self._seconds
            elif signal == -lease.token or now > until:
                self._held[lease.slot] = 0
                self._free.append(lease.slot)
                del self._leases[request]
                ended.append(request)
        return ended


class LeaseSignals:
    """Renews and ends leases for decode's scheduler. A lost signal is harmless.

    It waits for no signal to arrive. It waits only briefly, to cancel one that is overdue.
    """

    def __init__(self, client: Client, name: str) -> None:
        self._client, self._name = client, name
        self._outbox = _attach_slots(client, name, ("signal",), SLOTS)["signal"]
        self._next = 0
        self._sent: deque[tuple[float, Transfer]] = deque()

    def renew(self, leases: Iterable[Lease]) -> None:
        self._send(leases, 1)

    def end(self, lease: Lease) -> None:
        self._send([lease], -1)

    def _send(self, leases: Iterable[Lease], sign: int) -> None:
        now = time.monotonic()
        while self._sent and (self._sent[0][1].done() or self._sent[0][0] < now):
            self._sent.popleft()[1].cancel()
        places: dict[str, dict[int, int]] = defaultdict(dict)
        for lease in leases:
            self._next = (self._next + 1) % SLOTS
            self._outbox[self._next] = sign * lease.token
            places[lease.table][lease.slot] = self._next
        for table, place in places.items():
            with contextlib.suppress(TensorwayError):
                source = self._client.tensors(self._name).select("signal", slot=[*place.values()])
                destination = self._client.tensors(table).select("signal", slot=[*place])
                self._sent.append((now + _SIGNAL_SECONDS, self._client.copy(source, destination)))


class LeaseChecker:
    """Reads leases for one of decode's workers, on up to `threads` threads at once."""

    def __init__(self, client: Client, name: str, threads: int) -> None:
        self._client, self._name = client, name
        self._inbox = _attach_slots(client, name, ("held",), threads)["held"]
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(threads):
            self._free.put(slot)

    def is_held(self, lease: Lease, timeout: float) -> bool:
        slot = self._free.get(timeout=timeout)
        try:
            self._inbox[slot] = 0
            source = self._client.tensors(lease.table).select(slot=[lease.slot])
            destination = self._client.tensors(self._name).select(slot=[slot])
            wait_until_over(self._client.copy(source, destination), timeout)
            return bool(self._inbox[slot] == lease.token)
        finally:
            self._free.put(slot)


def wait_until_over(transfer: Transfer, timeout: float) -> None:
    """Wait as `Transfer.wait` does, but raise only once no more bytes can arrive."""
    try:
        transfer.wait(timeout)
    finally:
        while not transfer.done():  # a cancelled copy ends within the cluster's deadline
            transfer.cancel()
