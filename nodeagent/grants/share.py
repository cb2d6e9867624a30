"""This agent's share of its registers, from which granted runs borrow their slots.

The coordinator places no slot there until the agent has given the share back. Runs that send have
pools of their own. A run that receives starts only after its sender has, and then waits for nothing
else, so copies in opposite directions cannot hold each other's slots.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from tensorway.core.cluster.registers import Slot, place_in_ranges
from tensorway.protos.convert.shares import PoolKey, Pools, decode_pools
from tensorway.protos.grants_pb2 import Pool


@dataclass(eq=False)
class Borrowing:
    sizes: Mapping[str, list[int]]  # by device
    sends: bool
    on_placed: Callable[[], None]
    slots: dict[str, list[Slot]] = field(default_factory=dict)


class Share:
    def __init__(self) -> None:
        self.pools: Pools = {}
        self._taken: dict[PoolKey, set[Slot]] = defaultdict(set)
        self._queues: dict[bool, dict[Borrowing, None]] = {False: {}, True: {}}
        self._on_returned: Callable[[], None] | None = None
        self._is_serving = False

    def update(self, pools: Iterable[Pool]) -> None:
        self.pools = decode_pools(pools)

    def borrow(self, borrowing: Borrowing) -> None:
        """Calls its `on_placed` once it has all its slots, which may be at once."""
        if not any(borrowing.sizes.values()):
            borrowing.slots = {device: [] for device in borrowing.sizes}
            borrowing.on_placed()
            return
        self._queues[borrowing.sends][borrowing] = None
        self._serve()

    def release(self, borrowing: Borrowing) -> None:
        """Frees its slots, or stops it from waiting for them."""
        self._queues[borrowing.sends].pop(borrowing, None)
        for device, slots in borrowing.slots.items():
            self._taken[device, borrowing.sends].difference_update(slots)
        self._serve()

    def give_back(self, on_returned: Callable[[], None] | None) -> None:
        """Calls `on_returned` once no run has a slot. With None, it forgets an earlier call."""
        self._on_returned = on_returned
        self._serve()

    def _serve(self) -> None:
        if self._is_serving:  # a run that failed at its start has released its slots
            return
        self._is_serving = True
        try:
            while ready := next(filter(None, map(self._place_oldest, self._queues.values())), None):
                ready.on_placed()
        finally:
            self._is_serving = False
        if (on_returned := self._on_returned) and not any(self._taken.values()):
            self.pools, self._on_returned = {}, None
            on_returned()

    def _place_oldest(self, queue: dict[Borrowing, None]) -> Borrowing | None:
        if (oldest := next(iter(queue), None)) is None:
            return None
        found = {}
        for device, sizes in oldest.sizes.items():
            key = device, oldest.sends
            if (slots := place_in_ranges(self.pools.get(key, ()), sizes, self._taken[key])) is None:
                return None
            found[device] = slots
        del queue[oldest]
        oldest.slots = found
        for device, slots in found.items():
            self._taken[device, oldest.sends].update(slots)
        return oldest
