"""Measures how near the planner's plans come to the lower bound, and what planning costs.

No data moves: copy times are simulated. Planning times and memory are measured, each in a fresh
process.
"""

import statistics
import time
import tracemalloc
from dataclasses import replace

from benchmarks.support.fresh_process import in_fresh_process, peak_mib
from benchmarks.support.report import Result, show
from rigs.planner import model_layouts as models
from rigs.planner.hard_topologies import hard_case
from rigs.planner.large_cases import Case, llama_case
from tensorway.core.cluster.topology import (
    Topology,
)
from tensorway.core.plans.problem import Hints
from tensorway.planner import CachedPlan, Planner, compile_plan, plan_copy
from tensorway.planner.analysis.lower_bound import lower_bound
from tensorway.planner.analysis.simulator import simulate
from tensorway.planner.match.replicas import remembered_intersection
from tensorway.protos.convert.plans import decode_node_plan

TOPOLOGIES = 200
MIB = 1 << 20


def main() -> list[Result]:
    llama, deepseek = models.llama_405b(), models.deepseek_v3()
    base = llama_case(llama, 512)
    experts = models.parallel_messages(deepseek, 8, 8)
    cases = {
        "Llama-405B, 512 ranks": base,
        "Llama-405B, 64 ranks": llama_case(llama, 64),
        "Llama-405B, one uplink": base._replace(has_uplink=True),
        "DeepSeek-V3, 512 ranks": Case(models.fsdp_messages(deepseek, 512), experts),
        "DeepSeek-V3, 64 ranks": Case(models.fsdp_messages(deepseek, 64), experts),
        "DeepSeek-V3, EP 64, one uplink": Case(
            models.fsdp_with_experts_messages(deepseek, 512, 64), experts, has_uplink=True
        ),
    }
    results = hard_topologies()
    for name, case in cases.items():
        results += in_fresh_process(at_scale, name, case)
    sixty = base._replace(replicas=60)
    pairs = {
        "tensors": (base, llama_case(models.llama_405b(1263), 512)),
        "source ranks": (llama_case(llama, 48), llama_case(llama, 480)),
        "destination ranks": (base._replace(replicas=6), sixty),
    }
    for what, pair in pairs.items():
        small, large = (in_fresh_process(cost, case) for case in pair)
        for measure, unit, before, after in zip(
            ("time", "memory"), ("s", "MiB"), small, large, strict=True
        ):
            detail = f"{before:.3g} {unit} to {after:.3g} {unit}"
            name = f"Ten times the {what}: {measure}"
            results.append(Result(name, after / before, at_most=12, detail=detail))
    return results


def hard_topologies() -> list[Result]:
    ours, one_tree = [], []
    for seed in range(TOPOLOGIES):
        topology, problem = hard_case(seed)
        bound = lower_bound(topology, problem, max_variables=10**7).seconds
        for ratios, hints in ((ours, Hints()), (one_tree, Hints(max_paths=1))):
            plan = plan_copy(topology, replace(problem, hints=hints))
            ratios.append(simulate(topology, plan.nodes).seconds / bound)
    name, detail = "Simulated time over the flow LP", f"{TOPOLOGIES} topologies, 64 GiB"
    return [
        Result(f"{name}: median", statistics.median(ours), at_most=1.02, detail=detail),
        Result(f"{name}: worst", max(ours), at_most=1.10),
        Result(f"{name}: median with one tree", statistics.median(one_tree), at_least=1.5),
    ]


def at_scale(name: str, case: Case) -> list[Result]:
    planner = Planner()
    for node in (topology := case.topology()).nodes:
        planner.add_participant(node, topology.uplinks)
    started = time.perf_counter()
    problem = case.problem()
    plan = compile_plan(planner.topology, problem)
    planner.store(planner.key(problem), planner.topology, plan)
    seconds = time.perf_counter() - started
    peak = peak_mib()

    started = time.perf_counter()
    if planner.lookup(planner.key(replace(problem))) is not plan:
        raise RuntimeError("the plan was not cached")
    again = time.perf_counter() - started

    predicted, bound = _predicted(topology, plan), lower_bound(topology, problem).seconds
    size = sum(len(share.payload) for share in plan.nodes.values()) / MIB
    detail = f"{predicted:.2f} s against {bound:.2f} s"
    return [
        Result(f"{name}: simulated over bound", predicted / bound, at_most=1.05, detail=detail),
        Result(f"{name}: planning", seconds, "s", at_most=10),
        Result(f"{name}: peak memory", peak, "MiB", at_most=2048),
        Result(f"{name}: programs", size, "MiB", at_most=64),
        Result(f"{name}: the same copy again", again * 1e3, "ms", at_most=10),
    ]


def cost(case: Case) -> tuple[float, float]:
    """Return the seconds that planning takes, and the MiB that it allocates at its peak."""
    topology = case.topology()
    times = []
    for _ in range(2):
        remembered_intersection.cache_clear()
        started = time.perf_counter()
        compile_plan(topology, case.problem())
        times.append(time.perf_counter() - started)
    remembered_intersection.cache_clear()
    tracemalloc.start()
    compile_plan(topology, case.problem())
    return min(times), tracemalloc.get_traced_memory()[1] / MIB


def _predicted(topology: Topology, plan: CachedPlan) -> float:
    nodes = {name: decode_node_plan(share.payload) for name, share in plan.nodes.items()}
    return simulate(topology, nodes).seconds


if __name__ == "__main__":
    show(main())
