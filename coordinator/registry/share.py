"""The ranges of a node's registers that its agent hands out itself, to the runs of its grants."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from tensorway.core.cluster.registers import RegisterSet, Slot, place_in_ranges
from tensorway.protos.convert.shares import Pools

# A pool is given room for this many runs at once, if that takes at most this part of a device's
# registers. It always has room for one, since the share is recalled if another copy needs that.
_RUNS, _POOL_PART = 8, 1 / 4


@dataclass(eq=False)
class Share:
    pools: Pools = field(default_factory=dict)
    is_recalled: bool = False  # the agent has been asked to give it back

    def ranges(self, device: str) -> list[Slot]:
        return [*self.pools.get((device, False), ()), *self.pools.get((device, True), ())]

    def clear(self) -> None:
        self.pools, self.is_recalled = {}, False

    def grow(
        self,
        device: str,
        sends: bool,
        sizes: list[int],
        registers: RegisterSet,
        taken: Iterable[Slot],
    ) -> bool:
        """Makes sure that a run with these slots fits. Returns False if there is no room."""
        pool = self.pools.get((device, sends), [])
        if place_in_ranges(pool, sizes) is not None:
            return True
        room = int(registers.total * _POOL_PART) - sum(each.size for each in pool)
        for runs in range(min(max(room // sum(sizes), 1), _RUNS), 0, -1):
            if (added := registers.place(sizes * runs, [*self.ranges(device), *taken])) is not None:
                self.pools = {**self.pools, (device, sends): _joined([*pool, *added])}
                return place_in_ranges(self.pools[device, sends], sizes) is not None
        return False


def _joined(ranges: list[Slot]) -> list[Slot]:
    """Joins each range to the one before it if they touch, so that other sizes fit too."""
    joined: list[Slot] = []
    for each in ranges:
        last = joined[-1] if joined else None
        if last and (last.register, last.offset + last.size) == each[:2]:
            joined[-1] = last._replace(size=last.size + each.size)
        else:
            joined.append(each)
    return joined
