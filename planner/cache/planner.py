"""The coordinator's record of the topology, with a cache of the plans that are valid for it.

The coordinator adds and removes nodes as agents come and go. Every plan that `lookup` returns can
run on the current topology.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping

from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.cluster.topology import DeviceId, Node, Topology, Uplink
from tensorway.core.plans.problem import CopyProblem
from tensorway.planner.cache.compiled import CachedPlan, problem_key
from tensorway.planner.cache.invalidation import TopologyChange


class Planner:
    """The topology and the plan cache. It makes no plans itself: `compile_plan` does.

    Only the first thread that uses it may use it again.
    """

    def __init__(self, max_plans: int = 1024, max_bytes: int = 512 << 20) -> None:
        self._max_plans = max_plans
        self._max_bytes = max_bytes
        self._owner: threading.Thread | None = None
        self._participants: dict[str, tuple[Node, tuple[Uplink, ...]]] = {}
        self._topology = Topology(())
        self._plans: OrderedDict[bytes, CachedPlan] = OrderedDict()
        self._bytes = 0

    @property
    def topology(self) -> Topology:
        """The current topology. The object is immutable, so it may be handed to any thread."""
        self._check_thread()
        return self._topology

    @property
    def register_sets(self) -> Mapping[DeviceId, RegisterSet]:
        return {
            DeviceId(node.name, device.name): device.registers
            for node in self.topology.nodes
            for device in node.devices
        }

    def add_participant(self, node: Node, uplinks: Iterable[Uplink] = ()) -> None:
        """Add or replace a node, with the uplinks that it knows of."""
        self._check_thread()
        self._participants[node.name] = (node, tuple(uplinks))
        self._update()

    def remove_participant(self, name: str) -> None:
        self._check_thread()
        if self._participants.pop(name, None):
            self._update()

    def key(self, problem: CopyProblem) -> bytes:
        self._check_thread()
        return problem_key(problem)

    def lookup(self, key: bytes) -> CachedPlan | None:
        self._check_thread()
        if key in self._plans:
            self._plans.move_to_end(key)
        return self._plans.get(key)

    def store(self, key: bytes, planned_on: Topology, plan: CachedPlan) -> bool:
        """Keep a plan, or return False if a change since `planned_on` has made it invalid."""
        if planned_on is not self.topology and TopologyChange(
            planned_on, self._topology
        ).invalidates(plan):
            return False
        self._drop(key)
        self._plans[key] = plan
        self._bytes += plan.footprint
        while len(self._plans) > 1 and (
            len(self._plans) > self._max_plans or self._bytes > self._max_bytes
        ):
            self._drop(next(iter(self._plans)))
        return True

    def _update(self) -> None:
        participants = self._participants.values()
        nodes = tuple(node for node, _ in participants)
        # Every agent reports the uplinks of its cluster file, so the same ones arrive many times.
        # For each pair of networks, the last agent's report is used, with the options of all.
        uplinks: dict[frozenset[str], list[Uplink]] = {}
        for _, known in participants:
            for pair in {frozenset(uplink.between) for uplink in known}:
                uplinks[pair] = [uplink for uplink in known if frozenset(uplink.between) == pair]
        every = {uplink for _, known in participants for uplink in known}
        joined = tuple(
            u.with_options_of(every) for pair in sorted(uplinks, key=sorted) for u in uplinks[pair]
        )
        before, self._topology = self._topology, Topology(nodes, joined)
        if self._plans:
            change = TopologyChange(before, self._topology)
            for key in [key for key, plan in self._plans.items() if change.invalidates(plan)]:
                self._drop(key)

    def _drop(self, key: bytes) -> None:
        if plan := self._plans.pop(key, None):
            self._bytes -= plan.footprint

    def _check_thread(self) -> None:
        current = threading.current_thread()
        if self._owner is None:
            self._owner = current
        elif self._owner is not current:
            raise RuntimeError(
                f"the Planner belongs to thread {self._owner.name!r}, but {current.name!r} used it"
            )
