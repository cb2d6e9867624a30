import pytest

from tensorway.planner import plan_copy
from tensorway.planner.bound import lower_bound
from tensorway.planner.simulator import simulate
from tensorway.planner.verifier import verify
from tensorway.protos.plans import decode_node_plan, encode_node_plan
from tests.planner.builders import random_case
from tests.planner.interpreter import check_copy


@pytest.mark.parametrize("seed", range(120))
def test_random_copies_match_slices_of_the_whole_tensor(seed):
    cluster, problem = random_case(seed)
    plan = plan_copy(cluster, problem)
    shipped = {name: decode_node_plan(encode_node_plan(own)) for name, own in plan.nodes.items()}

    verify(cluster, problem, shipped)
    traffic = check_copy(problem, shipped)

    assert traffic == {row[:3]: row.bytes for row in plan.traffic}
    holdings = [h for each in problem.destinations for rank in each.ranks for _, h in rank.items()]
    assert plan.bytes == sum(box.size * h.dtype.itemsize for h in holdings for box in h.boxes)
    for program in (program for own in shipped.values() for program in own.programs):
        assert cluster.device(program.device).registers.place(program.slot_sizes) is not None
    assert lower_bound(cluster, problem).seconds <= simulate(cluster, shipped).seconds
