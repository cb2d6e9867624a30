"""Shards, topology and register sets in; one program per device out."""

from tensorway.planner.cache.compiled import CachedPlan, NodeShare, compile_plan
from tensorway.planner.cache.planner import Planner
from tensorway.planner.passes import Plan, Traffic, plan_copy

__all__ = ["CachedPlan", "NodeShare", "Plan", "Planner", "Traffic", "compile_plan", "plan_copy"]
