"""Gets the plan for a problem: from the cache, by planning at once, or from a child process.

Only small problems are planned on the Executor's thread, so that a long plan delays no other copy.
"""

import time
from collections.abc import Callable

from tensorway.coordinator.planning.process import PlanProcess
from tensorway.coordinator.tasks import PlanMade
from tensorway.core.bounded_dict import BoundedDict
from tensorway.core.errors import TensorwayError
from tensorway.core.plans.problem import CopyProblem
from tensorway.planner import CachedPlan, Planner, compile_plan
from tensorway.telemetry.counters import wait_counter
from tensorway.telemetry.metrics import count_plan_cache
from tensorway.telemetry.tracing import span

_PLANNING = wait_counter("executor.planning")

# Within these sizes a plan takes milliseconds, which is less than a child needs to start.
_QUICK_NODES = 4
_QUICK_RANKS = 32
_QUICK_TENSORS = 20_000


class Planning:
    def __init__(self, post: Callable[[PlanMade], None]) -> None:
        self.planner = Planner()
        self.hits = self.misses = 0
        self._process = PlanProcess(post)
        self._child_started: int | None = None
        self._errors: BoundedDict[bytes, TensorwayError] = BoundedDict(16)
        self._unused: BoundedDict[bytes, float] = BoundedDict(256)

    def plan(self, problem: CopyProblem) -> CachedPlan | None:
        """Gives None while the plan is being made. A `PlanMade` task follows."""
        key = self.planner.key(problem)
        if (plan := self.planner.lookup(key)) is not None:
            return plan
        if key in self._errors:
            raise self._errors.pop(key)
        topology = self.planner.topology
        if self._is_quick(problem):
            started = time.perf_counter()
            with _PLANNING.waiting(), span("plan", "executor"):
                plan = compile_plan(topology, problem)
            self.planner.store(key, topology, plan)
            self._unused.put(plan.id, time.perf_counter() - started)
            return plan
        if self._child_started is None:
            self._child_started = _PLANNING.begin()
            self._process.submit(key, topology, problem)
        return None

    def finish(self, made: PlanMade) -> None:
        if self._child_started is not None:
            _PLANNING.end(self._child_started)
        self._child_started = None
        if isinstance(made.plan, TensorwayError):
            if made.topology == self.planner.topology:
                self._errors.put(made.key, made.plan)
        elif self.planner.store(made.key, made.topology, made.plan):
            self._unused.put(made.plan.id, made.plan.seconds)

    def charge(self, plan: CachedPlan) -> float:
        """Gives the seconds of planning to report for an attempt: zero but for a plan's first."""
        seconds = self._unused.pop(plan.id, None)
        count_plan_cache(hit=seconds is None)
        self.hits += seconds is None
        self.misses += seconds is not None
        return seconds or 0.0

    def close(self) -> None:
        self._process.close()

    def _is_quick(self, problem: CopyProblem) -> bool:
        ranks = [rank for each in problem.sources + problem.destinations for rank in each.ranks]
        return (
            len(self.planner.topology.nodes) <= _QUICK_NODES
            and len(ranks) <= _QUICK_RANKS
            and all(len(rank.catalog.names) <= _QUICK_TENSORS for rank in ranks)
        )
