"""Topologies whose best time is worked out by hand. Sizes are GB and speeds GB/s."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from pytest import approx

from rigs.planner.builders import GB, broadcast, crossings, node, sharded, topology
from rigs.planner.checks import solved
from rigs.planner.hard_topologies import hard_case
from tensorway.core.cluster.links import Link
from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.cluster.topology import Fabric, TransportKind
from tensorway.core.plans.problem import CopyProblem
from tensorway.core.plans.program import Op
from tensorway.planner import plan_copy
from tensorway.planner.analysis.lower_bound import lower_bound
from tensorway.planner.analysis.report import analyse
from tensorway.planner.analysis.simulator import simulate
from tensorway.planner.verifier import verify

REPLICAS = [f"r{number}" for number in range(8)]
GPUS = [f"cuda:{number}" for number in range(4)]
TWO_GATEWAYS = topology(
    node("a", east=10), node("wide", east=3, west=3), node("narrow", east=1, west=1),
    node("b", west=10),
)  # fmt: skip
ONE_SWITCH = topology(*(node(name, lan=1) for name in ["a", *REPLICAS]))
ONE_UPLINK = topology(
    node("a", east=10), *(node(name, west=10) for name in REPLICAS), uplinks=[("east", "west", 1)]
)


def test_a_chain_of_relays_runs_at_its_slowest_link():
    cluster = topology(
        node("a", w=4),
        node("p", w=4, x=2),
        node("q", x=2, y=8),
        node("r", y=8, z=8),
        node("b", z=8),
    )
    plan = solved(cluster, broadcast(["a"], ["b"]), 64 / 2).plan
    assert crossings(plan) == dict.fromkeys(zip("apqr", "pqrb", strict=True), 64 * GB)


def test_two_gateways_add_up():
    crossed = crossings(solved(TWO_GATEWAYS, broadcast(["a"], ["b"]), 64 / 4).plan)
    assert (crossed["wide", "b"], crossed["narrow", "b"]) == approx((48 * GB, 16 * GB))


def test_a_learned_speed_lowers_a_declared_one_and_never_raises_it():
    learned = {Link("wide", "east", "in"): 1 * GB, Link("narrow", "east", "in"): 9 * GB}
    problem = replace(broadcast(["a"], ["b"]), slow_links=learned)
    crossed = crossings(plan_copy(TWO_GATEWAYS, problem))
    assert (crossed["wide", "b"], crossed["narrow", "b"]) == approx((32 * GB, 32 * GB))


def test_two_nics_add_up():
    cluster = topology(node("a", x=3, y=1), node("b", x=3, y=1))
    plan = solved(cluster, broadcast(["a"], ["b"]), 64 / 4).plan
    assert {row.network: row.bytes for row in plan.traffic} == approx({"x": 48 * GB, "y": 16 * GB})


def test_eight_replicas_cost_one_copy():
    assert solved(ONE_SWITCH, broadcast(["a"], REPLICAS), 64).direct_seconds == approx(8 * 64)


def test_an_uplink_carries_the_bytes_once():
    analysis = solved(ONE_UPLINK, broadcast(["a"], REPLICAS), 64)
    assert [n for r, n in analysis.simulation.loads.items() if r.kind == "uplink"] == [64 * GB]


def test_replicas_that_are_sharded_differently_pass_pieces_on():
    shapes = {"w": (8000, 8 * 10**6)}
    replicas = (
        sharded("rows", ["r0", "r1"], shapes, 0),
        sharded("columns", ["r2", "r3", "r4"], shapes, 1),
        sharded("whole", ["r5"], shapes),
    )
    plan = solved(ONE_UPLINK, CopyProblem((sharded("from", ["a"], shapes),), replicas), 64).plan
    assert sum(row.bytes for row in plan.traffic if row.sender == "a") == 64 * GB


def test_slow_holders_each_send_a_part():
    cluster = topology(node("a", lan=1), node("c", lan=3), node("b", lan=10))
    plan = solved(cluster, broadcast(["a", "c"], ["b"]), 64 / 4).plan
    assert crossings(plan) == approx({("a", "b"): 16 * GB, ("c", "b"): 48 * GB})


def test_the_first_of_equally_good_sources_serves_and_a_nearer_one_beats_it():
    shapes = {"w": (GB,)}
    sources = (sharded("first", ["r7"], shapes), sharded("second", ["r1"], shapes))
    problem = CopyProblem(sources, (sharded("to", ["r0"], shapes),))
    assert crossings(plan_copy(ONE_UPLINK, problem)) == {("r7", "r0"): GB}
    problem = replace(problem, sources=(sharded("first", ["a"], shapes), sources[1]))
    assert crossings(plan_copy(ONE_UPLINK, problem)) == {("r1", "r0"): GB}


def test_replicas_swap_halves_that_came_over_different_links():
    # Each replica has its own 1 GB/s line to the source, and they share a fast switch.
    cluster = topology(node("a", x=1, y=1), node("b", x=1, lan=9), node("c", y=1, lan=9))
    plan = solved(cluster, broadcast(["a"], ["b", "c"]), 64 / 2).plan
    assert crossings(plan) == approx(dict.fromkeys(map(tuple, ["ab", "ac", "bc", "cb"]), 32 * GB))


def test_an_idle_node_multiplies_what_receivers_may_not_pass_on():
    cluster = topology(node("a", lan=1), node("hub", lan=8), *ONE_SWITCH.nodes[1:5])
    problem = broadcast(["a"], REPLICAS[:4], forbid_relays=tuple(REPLICAS[:4]))
    assert crossings(solved(cluster, problem, 64).plan)["a", "hub"] == 64 * GB


def test_a_piece_enters_a_node_once_and_spreads_inside_it():
    switch = (Fabric("nvswitch", tuple(GPUS), 100 * GB),)
    cluster = topology(node("a", GPUS, lan=1), node("b", GPUS, fabrics=switch, lan=1))
    plan = solved(cluster, broadcast(["a/cuda:0"], [f"b/{gpu}" for gpu in GPUS]), 64).plan
    assert crossings(plan) == {("a", "b"): 64 * GB}
    kinds = {channel.transport for p in plan.nodes["b"].programs for channel in p.channels}
    assert kinds == {TransportKind.NCCL}


def test_gpus_of_one_node_pass_a_piece_along_their_fabric():
    cluster = topology(node("a", GPUS, fabrics=(Fabric("pcie", tuple(GPUS), 8 * GB),)))
    solved(cluster, broadcast(["a/cuda:0"], [f"a/{gpu}" for gpu in GPUS[1:]]), 64 / 8)


def test_host_devices_of_one_node_copy_without_registers():
    cluster = topology(node("a", 3, RegisterSet(())))
    plan = plan_copy(cluster, broadcast(["a/cpu:0"], ["a/cpu:1", "a/cpu:2"]))
    assert [op for p in plan.nodes["a"].programs for op in p.steps["op"]] == [Op.COPY] * 2


def test_no_relay_is_used_that_does_not_pay():
    cluster = topology(node("a", lan=1), node("idle", lan=100), node("b", lan=1))
    assert set(plan_copy(cluster, broadcast(["a"], ["b"])).nodes) == {"a", "b"}


def test_small_copies_go_directly():
    plan = plan_copy(ONE_SWITCH, broadcast(["a"], REPLICAS, 4096))
    assert crossings(plan) == {("a", name): 4096 for name in REPLICAS}
    assert len(plan_copy(TWO_GATEWAYS, broadcast(["a"], ["b"], 4096)).nodes) == 3


def test_a_middling_copy_to_many_takes_a_bushy_tree():
    names = [f"r{number}" for number in range(64)]
    cluster = topology(*(node(name, lan=1) for name in ["a", *names]))
    analysis = analyse(cluster, broadcast(["a"], names, 10**6))
    # One copy takes 1 ms: direct sends take 64, and a chain more than 64 hops of 0.15 ms.
    assert analysis.simulation.seconds < 0.009


@pytest.mark.parametrize(("count", "size"), [(16, GB // 4), (33, GB // 2), (1000, GB)])
def test_a_long_chain_is_folded_into_two_trees_that_load_no_nic_more(count, size):
    names = [f"r{number}" for number in range(count)]
    cluster = topology(*(node(name, lan=1) for name in ["a", *names]))
    analysis = solved(cluster, broadcast(["a"], names, size), size / GB)
    assert [route.size for route in analysis.routes] == [size // 2] * 2
    assert max(analysis.simulation.loads.values()) == size


def test_one_path_stays_one_path_however_long():
    names = [f"r{number}" for number in range(40)]
    cluster = topology(*(node(name, lan=1) for name in ["a", *names]))
    assert len(analyse(cluster, broadcast(["a"], names, GB // 4, max_paths=1)).routes) == 1


def test_two_rails_to_many_replicas_take_few_trees():
    names = [f"r{number}" for number in range(64)]
    cluster = topology(*(node(name, x=1, y=1) for name in ["a", *names]))
    assert len(solved(cluster, broadcast(["a"], names, GB), 1 / 2).routes) <= 4


def test_a_gateway_with_tiny_registers_is_passed_over_for_a_roomy_one():
    cramped = node("cramped", 1, RegisterSet((4096,)), east=2, west=2)
    cluster = topology(node("a", east=1), cramped, node("roomy", east=1, west=1), node("b", west=1))
    assert set(solved(cluster, broadcast(["a"], ["b"]), 64).plan.nodes) == {"a", "roomy", "b"}


def test_a_broken_link_is_routed_around():
    problem = replace(broadcast(["a"], ["r0"]), broken_links=frozenset({("r0", "a")}))
    first, second = solved(ONE_SWITCH, problem, 64).routes[0].hops
    assert (first.sender, second.receiver) == ("a", "r0")


@pytest.mark.parametrize(
    ("hints", "relays", "seconds"),
    [
        ({"forbid_relays": ("wide",)}, {"narrow"}, 64),
        ({"max_paths": 1}, {"wide"}, 64 / 3),
        ({"force_relays": ("narrow",)}, {"narrow"}, 64),
        ({"force_relays": ("narrow", "wide")}, {"narrow", "wide"}, 16),
    ],
)
def test_hints_choose_the_gateways(hints, relays, seconds):
    plan = plan_copy(TWO_GATEWAYS, broadcast(["a"], ["b"], **hints))
    assert set(plan.nodes) == {"a", "b", *relays}
    assert simulate(TWO_GATEWAYS, plan.nodes).seconds == approx(seconds, rel=0.01)


def test_a_forced_relay_is_used_where_it_does_not_pay():
    plan = plan_copy(ONE_SWITCH, broadcast(["a"], ["r0"], 64, force_relays=("r5",)))
    assert crossings(plan) == {("a", "r5"): 64, ("r5", "r0"): 64}


def test_max_paths_keeps_the_widest():
    gateways = [node(f"g{speed}", east=speed, west=speed) for speed in (1, 2, 3, 4)]
    cluster = topology(node("a", east=20), node("b", west=20), *gateways)
    assert set(plan_copy(cluster, broadcast(["a"], ["b"], max_paths=2)).nodes) == {
        *"ab",
        "g3",
        "g4",
    }


def test_only_networks_leaves_the_others_alone():
    cluster = topology(node("a", x=3, y=1), node("b", x=3, y=1))
    plan = solved(cluster, broadcast(["a"], ["b"], only_networks=("y",)), 64).plan
    assert [row.network for row in plan.traffic] == ["y"]


# In the last two, a path is planned to carry more than one TCP connection can.
@pytest.mark.parametrize("seed", [*range(20), 24, 133])
def test_hard_topologies_come_close_to_the_flow_lp_and_cuts_never_pass_it(seed):
    cluster, problem = hard_case(seed)
    plan = plan_copy(cluster, problem)
    verify(cluster, problem, plan.nodes)
    bound = lower_bound(cluster, problem, 10**7).seconds
    assert bound <= simulate(cluster, plan.nodes).seconds <= 1.1 * bound
    assert lower_bound(cluster, problem, 300).seconds <= bound * (1 + 1e-5)


def test_cuts_find_an_uplink_between_many_nodes():
    east, west = ([f"{side}{number}" for number in range(40)] for side in "ew")
    nodes = [*(node(name, east=10) for name in east), *(node(name, west=10) for name in west)]
    cluster = topology(*nodes, uplinks=[("east", "west", 2)])
    assert solved(cluster, broadcast(east, west), 64 / 2).bound.method == "cuts"


def test_a_plan_with_one_sensible_route_needs_no_solver():
    script = """
import sys
from tensorway.planner import compile_plan
from rigs.planner.builders import *
cluster = topology(node("a", x=3), node("g", x=3, y=1), node("b", y=2), node("c", y=2))
compile_plan(cluster, broadcast(["a"], ["b", "c"]))
assert "highspy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
