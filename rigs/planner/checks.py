"""Assertions about whole plans, which several of the planner's test modules share."""

from pytest import approx

from rigs.planner.interpreter import check_copy
from tensorway.planner import plan_copy
from tensorway.planner.analysis.lower_bound import lower_bound
from tensorway.planner.analysis.report import analyse
from tensorway.planner.analysis.simulator import simulate
from tensorway.planner.verifier import verify
from tensorway.protos.convert.plans import decode_node_plan, encode_node_plan


def check(cluster, problem):
    """Plan a copy, verify the plan, and run it in the interpreter. Returns the plan."""
    plan = plan_copy(cluster, problem)
    shipped = {name: decode_node_plan(encode_node_plan(own)) for name, own in plan.nodes.items()}

    verify(cluster, problem, shipped)
    traffic = check_copy(problem, shipped)

    assert traffic == {(row.sender, row.receiver, row.network): row.bytes for row in plan.traffic}
    holdings = [h for each in problem.destinations for rank in each.ranks for _, h in rank.items()]
    assert plan.bytes == sum(box.size * h.dtype.itemsize for h in holdings for box in h.boxes)
    for program in (program for own in shipped.values() for program in own.programs):
        assert cluster.device(program.device).registers.place(program.slot_sizes) is not None
    assert lower_bound(cluster, problem).seconds <= simulate(cluster, shipped).seconds
    return plan


def solved(cluster, problem, seconds):
    """Check a copy whose best time is known: the bound is `seconds`, and the plan is within 2%."""
    analysis = analyse(cluster, problem)
    verify(cluster, problem, analysis.plan.nodes)
    assert analysis.bound.seconds == approx(seconds, rel=1e-4), analysis.bound
    assert seconds <= analysis.simulation.seconds <= 1.02 * seconds, analysis.simulation.seconds
    return analysis
