from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from rigs.planner.builders import GB, broadcast, device, node, random_case, topology
from tensorway.core.cluster.links import Link
from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.cluster.topology import Uplink
from tensorway.core.errors import InputError
from tensorway.core.plans.problem import Hints
from tensorway.planner import CachedPlan, Planner, compile_plan
from tensorway.protos.convert.plans import decode_node_plan, decode_problem, encode_problem

NODES = (node("a", east=10), node("g", east=1, west=1), node("b", west=10), node("c", west=10))
THROUGH_GATEWAY = broadcast(["a"], ["b"])
NEXT_DOOR = broadcast(["b"], ["c"])


def planner_with(*problems, **limits):
    planner = Planner(**limits)
    for each in NODES:
        planner.add_participant(each)
    for problem in problems:
        assert store(planner, problem, planner.topology)
    return planner


def store(planner, problem, cluster):
    return planner.store(planner.key(problem), cluster, compile_plan(cluster, problem))


def kept(planner, *problems):
    return [planner.lookup(planner.key(problem)) is not None for problem in problems]


@pytest.mark.parametrize(
    ("new_node", "uplinks", "expected"),
    [
        (node("island", north=10), [], [True, True]),
        (node("bystander", east=10), [], [True, True]),
        (node("gateway", east=1, west=1), [], [False, True]),
        (node("bare", 1, RegisterSet(()), east=1, west=1), [], [True, True]),
        (node("bystander", east=10), [Uplink(("east", "west"), GB)], [False, True]),
        (node("g", 1, RegisterSet((4096,)), east=1, west=1), [], [False, True]),
        (node("c", west=5), [], [True, False]),
        (node("g", east=1, west=1), [], [True, True]),
    ],
)
def test_a_new_node_drops_only_the_plans_that_it_changes(new_node, uplinks, expected):
    planner = planner_with(THROUGH_GATEWAY, NEXT_DOOR)
    planner.add_participant(new_node, uplinks)
    assert kept(planner, THROUGH_GATEWAY, NEXT_DOOR) == expected


def test_the_new_node_that_completes_a_second_path_drops_the_plan():
    planner = planner_with(THROUGH_GATEWAY)
    planner.add_participant(node("first", east=5, middle=5))
    assert kept(planner, THROUGH_GATEWAY) == [True]
    planner.add_participant(node("second", middle=5, west=5))
    assert kept(planner, THROUGH_GATEWAY) == [False]


@pytest.mark.parametrize(("leaver", "expected"), [("g", [False, True]), ("c", [True, False])])
def test_a_node_that_leaves_drops_only_the_plans_that_use_it(leaver, expected):
    planner = planner_with(THROUGH_GATEWAY, NEXT_DOOR)
    planner.remove_participant(leaver)
    assert kept(planner, THROUGH_GATEWAY, NEXT_DOOR) == expected


def test_a_plan_from_a_snapshot_is_stored_only_if_it_is_still_good():
    planner = planner_with()
    snapshot = planner.topology
    planner.remove_participant("g")
    assert [store(planner, each, snapshot) for each in (THROUGH_GATEWAY, NEXT_DOOR)] == [
        False,
        True,
    ]


def test_an_uplink_that_every_agent_reports_counts_once():
    planner, uplink = Planner(), Uplink(("east", "west"), GB)
    for each in NODES:
        planner.add_participant(each, [uplink])
    assert planner.topology.uplinks == (uplink,)


def test_register_sets_are_kept_for_each_participant():
    planner = Planner()
    planner.add_participant(node("n", 2, RegisterSet((64, 128))))
    assert planner.register_sets == {device(f"n/cpu:{n}"): RegisterSet((64, 128)) for n in (0, 1)}


def test_the_least_recently_used_plan_goes_first():
    first, second, third = (broadcast(["b"], ["c"], size) for size in (8, 16, 24))
    planner = planner_with(first, second, max_plans=2)
    kept(planner, first)
    store(planner, third, planner.topology)
    assert kept(planner, first, second, third) == [True, False, True]
    assert kept(planner_with(first, second, max_bytes=1), first, second) == [False, True]


def test_a_second_thread_is_refused():
    planner = planner_with()
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="belongs to thread"):
        pool.submit(planner.lookup, b"").result()


def test_every_part_of_a_problem_is_in_its_key_and_id():
    changes = [
        {},
        {"names": frozenset({"w"})},
        {"names": frozenset()},
        {"hints": Hints(max_paths=3)},
        {"broken_links": frozenset({("a", "c")})},
        {"paged": True},
        {"variant": b"x"},
        {"destinations": broadcast(["a"], ["c"]).destinations},
    ]
    planner, problems = planner_with(), [replace(THROUGH_GATEWAY, **each) for each in changes]
    assert len({planner.key(problem) for problem in problems}) == len(changes)
    assert len({compile_plan(planner.topology, problem).id for problem in problems}) == len(changes)
    assert planner.key(broadcast(["a"], ["b"])) == planner.key(THROUGH_GATEWAY)


def test_a_share_names_its_slots_sources_and_peers():
    cluster = topology(node("a", 2, east=1), node("b", west=1), uplinks=[("east", "west", 1)])
    shares = compile_plan(cluster, broadcast(["a/cpu:1"], ["b"], 64)).nodes
    assert (shares["a"].slot_sizes, shares["a"].sources) == ({"cpu:1": [64]}, (("from", 0),))
    assert shares["a"].peers == ((device("b"), "west"),)
    assert shares["b"].peers == ((device("a/cpu:1"), "east"),)


@pytest.mark.parametrize("seed", range(10))
def test_a_plan_made_from_a_shipped_problem_is_the_same_plan(seed):
    cluster, problem = random_case(seed)
    problem = replace(problem, hints=Hints(max_paths=2), paged=seed % 2 == 0, variant=b"v")
    here = compile_plan(cluster, problem)
    there = compile_plan(*decode_problem(encode_problem(cluster, problem)))
    assert CachedPlan.from_bytes(there.to_bytes()) == replace(here, seconds=there.seconds)


def test_every_field_of_a_problem_is_shipped():
    settings = {
        "names": frozenset({"w"}),
        "hints": Hints(max_paths=2),
        "broken_links": frozenset({("a", "b")}),
        "paged": True,
        "variant": b"v",
        "slow_links": {Link("b", "east", "in"): 1e6},
        "coded": True,
    }
    assert settings.keys() == vars(NEXT_DOOR).keys() - {"sources", "destinations"}
    _, shipped = decode_problem(encode_problem(topology(*NODES), replace(NEXT_DOOR, **settings)))
    assert {name: getattr(shipped, name) for name in settings} == settings


def test_a_damaged_payload_is_refused():
    payload = compile_plan(topology(*NODES), NEXT_DOOR).nodes["b"].payload
    for damaged in (b"", payload[: len(payload) // 2], payload.replace(b"\x78\x01", b"\x78\x02")):
        with pytest.raises(InputError, match="malformed plan"):
            decode_node_plan(damaged)
