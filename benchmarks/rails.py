"""Plans copies between nodes that have a NIC for each GPU, from 8 GPUs to 2,048.

No data moves and no GPU is used: copy times are simulated, and communicators are counted. Planning
is measured in CPU seconds, each case in a fresh process.
"""

import time
from itertools import product

from benchmarks.support.fresh_process import in_fresh_process, peak_mib
from benchmarks.support.report import Result, show
from rigs.planner import model_layouts as models
from rigs.planner.large_cases import GPUS, Case, rows_to_columns_case
from tensorway.core.cluster.topology import DEFAULT_MAX_COMMUNICATORS
from tensorway.planner import compile_plan
from tensorway.planner.analysis.lower_bound import lower_bound
from tensorway.planner.analysis.simulator import simulate
from tensorway.planner.passes import plan_copy


def main() -> list[Result]:
    llama, deepseek = models.llama_405b(), models.deepseek_v3()
    trainers = {ranks: models.fsdp_messages(llama, ranks) for ranks in (8, 64, 512)}
    cases = {}
    for tp, ranks, nodes in product((8, 2, 1), trainers, (1, 8, 64)):
        replica, replicas = models.parallel_messages(llama, tp, 1), nodes * len(GPUS) // tp
        name = f"Llama-405B, FSDP {ranks} to {replicas} x TP {tp}"
        cases[name] = Case(trainers[ranks], replica, replicas)
    cases["DeepSeek-V3, FSDP 512 with EP 64 to 64 x EP 8"] = Case(
        models.fsdp_with_experts_messages(deepseek, 512, 64),
        models.parallel_messages(deepseek, 8, 8),
    )
    cases["DeepSeek-V3, FSDP 512 to 8 x EP 64"] = Case(
        models.fsdp_messages(deepseek, 512), models.parallel_messages(deepseek, 64, 64), 8
    )
    results = []
    for name, case in cases.items():
        results += in_fresh_process(on_rails, name, case._replace(nics=len(GPUS)))
    return results + in_fresh_process(all_to_all, 1024)


def on_rails(name: str, case: Case) -> list[Result]:
    topology, started = case.topology(), time.process_time()
    compile_plan(topology, problem := case.problem())
    seconds = time.process_time() - started
    plan = plan_copy(topology, problem)
    predicted, bound = (
        simulate(topology, plan.nodes).seconds,
        lower_bound(topology, problem).seconds,
    )
    return [
        Result(
            f"{name}: communicators on one GPU",
            plan.gpu_peers,
            "",
            at_most=DEFAULT_MAX_COMMUNICATORS,
            detail=f"an estimated {plan.gpu_peer_bytes / (1 << 30):.1f} GiB",
        ),
        Result(
            f"{name}: simulated over bound",
            predicted / bound,
            at_most=1.05,
            detail=f"{predicted:.3f} s against {bound:.3f} s",
        ),
        Result(f"{name}: planning", seconds, "CPU s", at_most=10),
    ]


def all_to_all(ranks: int) -> list[Result]:
    case = rows_to_columns_case(ranks)._replace(nics=len(GPUS))
    topology, started = case.topology(), time.process_time()
    plan = compile_plan(topology, case.problem())
    seconds, name = time.process_time() - started, f"{ranks:,} row shards to column shards"
    return [
        Result(f"{name}: planning", seconds, "CPU s", at_most=15),
        Result(f"{name}: peak memory", peak_mib(), "MiB", at_most=2048),
        Result(f"{name}: warnings of GPUs over their cap", len(plan.warnings), "", at_most=0),
    ]


if __name__ == "__main__":
    show(main())
