"""The planner: shards, a topology and register sets go in, and one program per device comes out.

`passes` runs the five passes in order: `match`, `route`, `place`, `allocate` and `emit`. `cache`
keeps plans for the coordinator, and `analysis` and `verifier` examine finished ones.
docs/planner.md follows one small plan through every pass.

Nothing here does I/O, and no plan depends on an address or a version. It may import `core` and
`protos`.
"""

from tensorway.planner.cache.compiled import CachedPlan, NodeShare, compile_plan
from tensorway.planner.cache.planner import Planner
from tensorway.planner.passes import Plan, Traffic, plan_copy

__all__ = ["CachedPlan", "NodeShare", "Plan", "Planner", "Traffic", "compile_plan", "plan_copy"]
