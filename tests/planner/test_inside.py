"""Links inside a node, with the best times worked out by hand. Sizes are GB and speeds GB/s."""

import random
from dataclasses import replace
from itertools import combinations, product

import pytest
from pytest import approx

from rigs.planner.builders import GB, broadcast, crossings, node, random_case, sharded, topology
from rigs.planner.checks import check, solved
from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.cluster.topology import Fabric, Topology
from tensorway.core.plans.problem import CopyProblem
from tensorway.planner import plan_copy
from tensorway.planner.place.intranode import choose
from tensorway.planner.place.intranode.arborescence import cheapest_arborescence

GPUS = [f"cuda:{number}" for number in range(8)]
LARGE_REGISTERS = RegisterSet.uniform(4, 64 << 20)
MESH = list(combinations(range(4), 2))


def server(name, gpus, pcie=None, nvlinks=(), nvlink=50, host=(), **networks):
    fabrics = [Fabric(f"nvlink {a} {b}", (GPUS[a], GPUS[b]), nvlink * GB) for a, b in nvlinks]
    fabrics += [Fabric("pcie", tuple(GPUS[:gpus]), pcie * GB)] if pcie else []
    return node(name, [*host, *GPUS[:gpus]], LARGE_REGISTERS, tuple(fabrics), **networks)


def on(name, numbers):
    return [f"{name}/{GPUS[number]}" for number in numbers]


@pytest.mark.parametrize("gpus", [2, 8])
def test_gpus_take_turns_at_a_network_that_is_faster_than_their_links(gpus):
    cluster = topology(server("a", 1, lan=50), server("b", gpus, 16, lan=50))
    # Each GPU takes its own share from the network, and the rest over PCIe.
    seconds = 64 * (gpus - 1) / gpus / 16
    plan = solved(cluster, broadcast(on("a", [0]), on("b", range(gpus))), seconds).plan
    assert crossings(plan) == {("a", "b"): 64 * GB}


def test_sharded_replicas_take_turns_on_each_node_of_a_chain():
    cluster = topology(*(server(name, 8, 16, lan=50) for name in "abc"))
    shapes = {"w": (8000, 8 * 10**6)}
    pairs = [on(name, [n, n + 1]) for name in "bc" for n in range(0, 8, 2)]
    replicas = tuple(sharded(f"to-{n}", pair, shapes, 1) for n, pair in enumerate(pairs))
    problem = CopyProblem((sharded("from", on("a", range(8)), shapes, 0),), replicas)
    solved(cluster, problem, 32 * 3 / 4 / 16)


def test_a_mesh_of_nvlinks_uses_every_link_of_the_source():
    cluster = topology(server("a", 4, nvlinks=MESH))
    solved(cluster, broadcast(on("a", [0]), on("a", [1, 2, 3])), 64 / 150)


def test_idle_gpus_relay_unless_the_node_may_not():
    cluster = topology(server("a", 4, nvlinks=MESH))
    solved(cluster, broadcast(on("a", [0]), on("a", [1])), 64 / 150)
    for hints in ({"forbid_relays": ("a",)}, {"max_paths": 1}):
        plan = plan_copy(cluster, broadcast(on("a", [0]), on("a", [1]), **hints))
        assert [program.device.name for program in plan.nodes["a"].programs] == GPUS[:2]


def test_bridged_pairs_cross_pcie_on_both_their_gpus():
    cluster = topology(server("a", 4, 16, [(0, 1), (2, 3)]))
    solved(cluster, broadcast(on("a", [0]), on("a", [1, 2, 3])), 64 / 32)


def test_each_gpu_draws_on_the_holder_that_it_is_bridged_to():
    cluster = topology(server("a", 4, 16, [(0, 1), (2, 3)], 100))
    solved(cluster, broadcast(on("a", [0, 2]), on("a", [1, 3])), 64 / (100 + 16))


def test_every_gpu_s_host_link_carries_a_share():
    cluster = topology(server("a", 8, 100, host=["cpu:0"]))
    solved(cluster, broadcast(["a/cpu:0"], on("a", range(8))), 64 / (8 * 3))
    solved(cluster, broadcast(on("a", range(8)), ["a/cpu:0"]), 64 / (8 * 3))


def test_small_copies_and_slow_networks_keep_to_one_tree():
    for size, speed in ((10**6, 50), (64 * GB, 1)):
        cluster = topology(server("a", 1, lan=speed), server("b", 8, 16, lan=speed))
        plan = plan_copy(cluster, broadcast(on("a", [0]), on("b", range(8)), size))
        assert len(plan.nodes["a"].programs[0].channels) == 1


def test_random_copies_over_slow_fabrics_match_slices_of_the_whole_tensor(monkeypatch):
    monkeypatch.setattr(choose, "LEAST_GAIN_SECONDS", 0)
    with_several_trees = set()

    def choose_and_record(*arguments):
        if trees := choose.choose_intranode_trees(*arguments):
            with_several_trees.add(seed)
        return trees

    monkeypatch.setattr("tensorway.planner.place.choose.choose_intranode_trees", choose_and_record)
    for seed in range(25):
        print("seed", seed)
        check(*case_with_slow_fabrics(seed))
    assert len(with_several_trees) >= 15


def case_with_slow_fabrics(seed):
    cluster, problem = random_case(seed)
    rng = random.Random(seed)

    def rebuilt(old):
        names = list(dict.fromkeys([*(device.name for device in old.devices), *GPUS[:4]]))
        links = [(GPUS[a], GPUS[b]) for a, b in rng.sample(MESH, 3)]
        fabrics = [Fabric(str(pair), pair, rng.choice([2, 5])) for pair in links]
        new = node(old.name, names, fabrics=(*fabrics, Fabric("pcie", tuple(GPUS[:4]), 1)))
        return replace(new, networks=old.networks)

    def moved(layout):
        places = [rng.choice([d.name, *GPUS[:4]]) for d in layout.devices]
        devices = [d._replace(name=name) for d, name in zip(layout.devices, places, strict=True)]
        return replace(layout, devices=tuple(devices))

    cluster = Topology(tuple(map(rebuilt, cluster.nodes)), cluster.uplinks)
    sides = (tuple(map(moved, side)) for side in (problem.sources, problem.destinations))
    return cluster, CopyProblem(*sides)


@pytest.mark.parametrize("seed", range(10))
def test_the_cheapest_arborescence_is_the_cheapest_of_all(seed):
    rng = random.Random(seed)
    costs = {(a, b): rng.random() + (a == 0) for a in range(5) for b in range(1, 5) if a != b}

    def cost(parent):
        ends = set(parent)
        for _ in parent:
            ends = {parent[vertex] for vertex in ends} - {0}
        return 99 if ends else sum(costs[a, b] for b, a in parent.items())

    every = (dict(enumerate(parents, 1)) for parents in product(range(5), repeat=4))
    assert cost(cheapest_arborescence(costs)) == approx(min(map(cost, every)))
