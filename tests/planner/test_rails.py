"""Nodes with a NIC for each GPU, with the best times worked out by hand.

Sizes are GB and speeds GB/s. Unless a test says otherwise, a node has 8 GPUs, 8 NICs of 50 and a
switch of 450.
"""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from rigs.planner.builders import (
    GB,
    broadcast,
    gpu_server,
    gpus_of,
    random_problem,
    rows_to_columns,
    sharded,
    topology,
)
from rigs.planner.checks import check, solved
from tensorway.core.cluster.topology import Membership, TransportKind
from tensorway.core.plans.problem import CopyProblem, Hints
from tensorway.core.plans.program import Role
from tensorway.planner import plan_copy
from tensorway.planner.analysis.report import analyse
from tensorway.planner.analysis.wiring import wire
from tensorway.planner.match import replicas


def servers(names, **details):
    return topology(*(gpu_server(name, **details) for name in names))


def gpu_pairs(analysis):
    """Return the numbers of the GPUs at the two ends of each hop between nodes."""
    paths = analysis.simulation.wiring.paths
    return {(int(p.sender.name[-1]), int(p.receiver.name[-1])) for p in paths if p.network}


SAME_RAIL = {(rail, rail) for rail in range(8)}


def test_a_reshard_is_regrouped_at_the_source_and_stays_on_its_rails():
    problem = rows_to_columns(gpus_of("a"), gpus_of("b"), 400_000)
    assert gpu_pairs(solved(servers("ab"), problem, 160 / 400)) == SAME_RAIL


def test_rails_follow_the_nics_and_not_the_numbers_of_the_gpus():
    backwards = tuple((f"cuda:{gpu}", 7 - gpu) for gpu in range(8))
    odd = gpu_server("b", networks=(Membership("ib", 50 * GB, nics=8, nic_of=backwards),))
    problem = rows_to_columns(gpus_of("a"), gpus_of("b"), 400_000)
    analysis = solved(topology(gpu_server("a"), odd), problem, 160 / 400)
    assert gpu_pairs(analysis) == {(gpu, 7 - gpu) for gpu in range(8)}


def test_replicas_on_one_node_each_take_a_share_through_their_own_nic():
    analysis = solved(servers("abc"), broadcast(gpus_of("a"), gpus_of("bc"), 400 * GB), 1)
    assert gpu_pairs(analysis) == SAME_RAIL
    # Each holder sends its own share, so the source's node needs no communicator inside it.
    inner = [p for p in analysis.simulation.wiring.paths if not p.network]
    assert {path.sender.node for path in inner} == {"b", "c"}


@pytest.mark.parametrize(("nics", "seconds"), [(8, 1), (3, 8 / 3), (2, 4), (1, 8)])
def test_idle_gpus_lend_their_nics_all_along_a_chain(nics, seconds):
    problem = broadcast(["a/cuda:0"], ["b/cuda:3", "c/cuda:5", "d/cuda:3"], 400 * GB)
    analysis = solved(servers("abcd", nics=nics), problem, seconds)
    paths = analysis.simulation.wiring.paths
    assert len({p.receiver for p in paths if p.network and p.receiver.node == "d"}) == nics


def test_gpus_lend_only_as_much_as_a_slow_fabric_carries():
    analysis = analyse(servers("ab", switch=25), broadcast(["a/cuda:0"], ["b/cuda:0"], 75 * GB))
    assert analysis.simulation.seconds == approx(75 / (50 + 25), rel=0.02)


@pytest.mark.parametrize(
    ("size", "hints"), [(10**6, {}), (GB, {"max_paths": 1}), (GB, {"forbid_relays": ("b",)})]
)
def test_no_gpu_lends_for_a_small_copy_or_against_a_hint(size, hints):
    plan = plan_copy(servers("ab"), broadcast(["a/cuda:0"], ["b/cuda:3"], size, **hints))
    assert [len(own.programs) for own in plan.nodes.values()] == [1, 1]


def test_no_gpu_lends_for_a_typical_request_of_pages():
    problem = replace(broadcast(["a/cuda:0"], ["b/cuda:3"], 1 << 16), paged=True)
    assert plan_copy(servers("ab"), problem).gpu_peers == 1


def test_no_gpu_lends_behind_a_slow_uplink():
    far = gpu_server("b", networks=(Membership("far", 50 * GB, nics=8),))
    cluster = topology(gpu_server("a"), far, uplinks=[("ib", "far", 10)])
    analysis = solved(cluster, broadcast(["a/cuda:2"], ["b/cuda:2"]), 6.4)
    assert gpu_pairs(analysis) == {(2, 2)}


@pytest.mark.parametrize("nics", [8, 1])
@pytest.mark.parametrize(("senders", "receivers"), [(40, 1), (37, 1), (1, 40)])
def test_a_node_with_many_neighbours_keeps_within_the_cap(senders, receivers, nics):
    first, second = [f"s{n}" for n in range(senders)], [f"r{n}" for n in range(receivers)]
    side = 8 * senders * receivers * 1280
    problem = rows_to_columns(gpus_of(first), gpus_of(second), side)
    plan = solved(servers(first + second, nics=nics), problem, side**2 / GB / 50 / nics).plan
    assert plan.gpu_peers <= 14 + 7 and not plan.warnings


def test_a_chain_is_preferred_to_sends_from_every_node_to_every_node():
    first, second = [f"s{n}" for n in range(6)], [f"r{n}" for n in range(6)]
    shapes = {"w": (48_000, 10**6)}
    copies = tuple(sharded(name, gpus_of([name]), shapes, 1) for name in second)
    problem = CopyProblem((sharded("from", gpus_of(first), shapes, 0),), copies)
    analysis = analyse(servers(first + second), problem)
    assert len(analysis.plan.traffic) == 6 + 5
    assert analysis.simulation.seconds <= 1.03 * 48 / 400


def test_one_gpu_does_not_send_even_a_small_copy_to_more_nodes_than_its_cap():
    names = [f"n{n}" for n in range(41)]
    problem = broadcast(["n0/cuda:0"], gpus_of(names[1:], [0]), 1000)
    plan = check(servers(names, gpus=1, nics=1), problem)
    assert plan.gpu_peers <= 32 and not plan.warnings


def test_a_source_with_bandwidth_to_spare_still_keeps_within_its_cap():
    names = [f"n{n}" for n in range(13)]
    first, *rest = (gpu_server(name, 1, 1, max_communicators=8) for name in names)
    fast = replace(first, networks=(Membership("ib", 5000 * GB),))
    plan = plan_copy(topology(fast, *rest), broadcast(["n0/cuda:0"], gpus_of(names[1:], [0])))
    assert plan.gpu_peers <= 8


def test_every_rail_carries_both_of_a_pair_of_binary_trees():
    names = [f"n{n}" for n in range(33)]
    shapes = {"w": (8000, 10**6)}
    copies = tuple(sharded(name, gpus_of([name], [0, 1]), shapes) for name in names[1:])
    problem = CopyProblem((sharded("from", gpus_of(["n0"], [0, 1]), shapes, 0),), copies)
    analysis = analyse(servers(names, gpus=2, nics=2), problem)
    assert len(analysis.routes) == 2
    assert max(size / link.bandwidth for link, size in analysis.simulation.loads.items()) == approx(
        8 / 100, rel=0.01
    )


def test_equal_replicas_in_a_new_combination_reuse_the_matching(monkeypatch):
    cluster, calls, intersect = servers("abcd", gpus=2, nics=2), [], replicas.intersect
    monkeypatch.setattr(replicas, "intersect", lambda copy: calls.append(copy) or intersect(copy))
    shapes = {"reused": (6, 10), "other": (4,)}
    source = sharded("from", gpus_of("a", [0, 1]), shapes, 0)
    for names in ("bc", "d", "dcb"):
        copies = tuple(sharded(name, gpus_of(name, [1, 0]), shapes, 1) for name in names)
        check(cluster, CopyProblem((source,), copies))
    assert len(calls) == 1
    only = CopyProblem((source,), copies, frozenset({"other"}))
    assert plan_copy(cluster, only).bytes == 3 * 2 * 4


def random_gpu_case(seed):
    """Return a copy between unlike GPU nodes, with NICs so slow that tiny tensors use rails."""
    rng = random.Random(seed)

    def random_server(name):
        server = gpu_server(
            name,
            gpus=rng.choice([1, 2, 3, 4, 4]),
            nics=rng.choice([1, 2, 4, 4]),
            nic=rng.choice([1e-7, 2e-7]),
            nccl=rng.choice(["2.28"] * 9 + ["2.30"]),
            max_communicators=rng.choice([32, 32, 6]),
        )
        server = replace(server, peer_access=rng.choice([(), server.peer_access]))
        return replace(server, devices=server.devices[rng.random() < 0.7 :])

    cluster = topology(*map(random_server, "abcde"[: rng.randint(2, 5)]))
    hints = rng.choice([Hints()] * 4 + [Hints(force_relays="a"), Hints(forbid_relays="b")])
    return cluster, replace(random_problem(rng, cluster), hints=hints)


def test_random_copies_on_rails_match_slices_of_the_whole_tensor():
    kinds = Counter()
    for seed in range(50):
        print("seed", seed)
        cluster, problem = random_gpu_case(seed)
        wiring = wire(check(cluster, problem).nodes)
        relays = wiring.stages["role"] == Role.RELAY
        inner = np.array([not path.network for path in wiring.paths], bool)[wiring.path]
        pairs = [p for p in wiring.paths if p.sender.is_gpu and p.receiver.is_gpu]
        kinds["regrouped at the source"] += (inner & relays[wiring.target]).any()
        kinds["regrouped at the destination"] += (inner & relays[wiring.origin]).any()
        kinds["peer copy"] += any(p.transport is None and p.sender != p.receiver for p in pairs)
        kinds["other version"] += any(p.transport is TransportKind.TCP for p in pairs)
    assert min(kinds.values()) >= 8, kinds
