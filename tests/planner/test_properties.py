import random
from dataclasses import replace

import pytest

from rigs.planner.builders import random_case
from rigs.planner.interpreter import check_copy
from tensorway.core.errors import InputError
from tensorway.core.plans.problem import Hints
from tensorway.planner import plan_copy, tuning
from tensorway.planner.analysis.lower_bound import lower_bound
from tensorway.planner.analysis.report import analyse
from tensorway.planner.analysis.simulator import simulate
from tensorway.planner.verifier import verify
from tensorway.protos.convert.plans import decode_node_plan, encode_node_plan


@pytest.mark.parametrize("seed", range(80))
def test_random_copies_match_slices_of_the_whole_tensor(seed):
    check(*random_case(seed))


@pytest.mark.parametrize("seed", range(80, 130))
def test_so_do_they_when_even_these_few_bytes_are_striped(seed, monkeypatch):
    for name, value in (("SMALLEST_STRIPE", 16), ("SMALLEST_PART", 8), ("STREAM_BANDWIDTH", 50)):
        monkeypatch.setattr(tuning, name, value)
    check(*random_case(seed))


@pytest.mark.parametrize("seed", range(130, 170))
def test_random_hints_are_kept_or_have_no_route(seed):
    cluster, problem = random_case(seed)
    rng = random.Random(seed)
    forced, forbidden = rng.choices(cluster.nodes, k=2)
    hints = Hints(
        force_relays=(forced.name,) * (seed % 2),
        forbid_relays=(forbidden.name,) * (forbidden is not forced),
        max_paths=rng.choice([None, 1, 2]),
    )
    broken = tuple(node.name for node in rng.choices(cluster.nodes, k=2))
    problem = replace(problem, hints=hints, broken_links=frozenset({broken}))
    try:
        routes = analyse(cluster, problem).routes
    except InputError as error:
        assert "no route" in str(error)
        return
    check(cluster, problem)
    for route in (route for route in routes if route.hops):
        assert not {hop.sender for hop in route.hops} & (set(hints.forbid_relays) - {route.source})
        assert {route.source, *(hop.receiver for hop in route.hops)} >= set(hints.force_relays)


def check(cluster, problem):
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
