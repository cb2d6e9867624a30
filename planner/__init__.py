"""Shards, topology and register sets in; one program per device out."""

from tensorway.planner.cached import CachedPlan, NodeShare, compile_plan
from tensorway.planner.passes import Plan, Traffic, plan_copy
from tensorway.planner.state import Planner

__all__ = ["CachedPlan", "NodeShare", "Plan", "Planner", "Traffic", "compile_plan", "plan_copy"]
