"""Seeded random copies, each verified and then run in the interpreter.

A random case may copy nothing or have no route, so each test also counts the cases that exercised
its subject, and requires a minimum. The last seed that a test prints is the one that failed.
"""

import random
from dataclasses import replace

from rigs.planner.builders import random_case
from rigs.planner.checks import check
from tensorway.core.errors import InputError
from tensorway.core.plans.problem import Hints
from tensorway.planner import plan_copy, tuning
from tensorway.planner.analysis.report import analyse


def cases(seeds):
    for seed in seeds:
        print("seed", seed)
        yield seed, *random_case(seed)


def channel_count(plan):
    return sum(len(program.channels) for own in plan.nodes.values() for program in own.programs)


def test_random_copies_match_slices_of_the_whole_tensor():
    plans = [check(cluster, problem) for _, cluster, problem in cases(range(80))]
    assert sum(bool(plan.traffic) for plan in plans) >= 50


def test_random_striped_copies_match_slices_of_the_whole_tensor(monkeypatch):
    striped = 0
    for _, cluster, problem in cases(range(80, 130)):
        unstriped = plan_copy(cluster, problem)
        with monkeypatch.context() as patch:
            patch.setattr(tuning, "SMALLEST_STRIPE", 16)
            patch.setattr(tuning, "SMALLEST_PART", 8)
            patch.setattr(tuning, "CONNECTION_BANDWIDTH", 50)
            striped += channel_count(check(cluster, problem)) > channel_count(unstriped)
    assert striped >= 20


def test_random_hints_are_kept_or_have_no_route():
    routed = with_forced_relay = with_forbidden_relay = 0
    for seed, cluster, problem in cases(range(130, 170)):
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
            routes = [route for route in analyse(cluster, problem).routes if route.hops]
        except InputError as error:
            assert "no route" in str(error)
            continue
        check(cluster, problem)
        for route in routes:
            relays = {hop.sender for hop in route.hops} - {route.source}
            assert not relays & set(hints.forbid_relays)
            assert {route.source, *(hop.receiver for hop in route.hops)} >= set(hints.force_relays)
        if routes:
            routed += 1
            with_forced_relay += bool(hints.force_relays)
            with_forbidden_relay += bool(hints.forbid_relays)
    assert routed >= 20
    assert with_forced_relay >= 8
    assert with_forbidden_relay >= 15
