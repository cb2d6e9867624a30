"""The plans that one agent has been sent, so that each is sent only once."""

from collections import Counter, OrderedDict
from collections.abc import Collection

from tensorway.coordinator.registry.sets import SetRecord

_PLANS_PER_NODE = 256


class SentPlans:
    def __init__(self) -> None:
        # Each plan's id and sets, with the least recently used first.
        self._plans: OrderedDict[bytes, Collection[SetRecord]] = OrderedDict()
        self._pins: Counter[bytes] = Counter()

    def __contains__(self, plan_id: bytes) -> bool:
        return plan_id in self._plans

    def pin(self, plan_id: bytes, sets: Collection[SetRecord]) -> list[bytes]:
        """Keeps a plan until `unpin`. Gives the ids of the plans that the agent must now forget.

        A new plan displaces those whose sets have gone, and then the least recently used.
        """
        is_new = plan_id not in self._plans
        self._plans[plan_id] = sets
        self._plans.move_to_end(plan_id)
        self._pins[plan_id] += 1
        forgotten = []
        for other, its_sets in list(self._plans.items()) if is_new else ():
            unwanted = len(self._plans) > _PLANS_PER_NODE or not all(s.ranks for s in its_sets)
            if unwanted and other not in self._pins:
                del self._plans[other]
                forgotten.append(other)
        return forgotten

    def unpin(self, plan_id: bytes) -> None:
        self._pins[plan_id] -= 1
        if not self._pins[plan_id]:
            del self._pins[plan_id]
