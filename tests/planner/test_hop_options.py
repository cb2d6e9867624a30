"""Routes between nodes that only dial out, and over hops that must be encrypted."""

import random
from dataclasses import replace

import pytest

from rigs.planner.builders import GB, broadcast, crossings, gpu_server, node, random_topology
from rigs.planner.checks import check
from tensorway.core.cluster.topology import HopOptions, Topology, TransportKind, Uplink
from tensorway.core.errors import InputError
from tensorway.planner import Planner, compile_plan, plan_copy

NO_CERTIFICATE = "has no --tls-cert"


def asking(plain, **options):
    return replace(plain, networks=tuple(replace(each, **options) for each in plain.networks))


def channels(plan):
    """Gives each hop's transport and options, by its sender and receiver."""
    return {
        (name, channel.peer.node): (channel.transport, channel.options)
        for name, own in plan.nodes.items()
        for program in own.programs
        for channel in program.channels
        if channel.outgoing
    }


def test_two_nodes_that_only_dial_out_meet_through_a_third():
    a, b = (asking(node(name, wan=1), inbound=False) for name in "ab")
    problem = broadcast(["a"], ["b"], 4096)
    plan = check(Topology((a, b, node("hub", wan=1))), problem)
    assert crossings(plan) == {("a", "hub"): 4096, ("hub", "b"): 4096}
    assert HopOptions.RECEIVER_DIALS in channels(plan)["hub", "b"][1]
    assert HopOptions.RECEIVER_DIALS not in channels(plan)["a", "hub"][1]
    with pytest.raises(InputError, match=r"a and b both only dial out \(inbound: false\)"):
        plan_copy(Topology((a, b)), problem)


def test_a_node_that_only_dials_out_relays():
    gateway = asking(node("gateway", east=1, west=1), inbound=False)
    cluster = Topology((node("a", east=1), gateway, node("b", west=1)))
    plan = check(cluster, broadcast(["a"], ["b"], 4096))
    assert crossings(plan) == {("a", "gateway"): 4096, ("gateway", "b"): 4096}


@pytest.mark.parametrize("option", ["encrypt", "compress"])
@pytest.mark.parametrize("asker", ["a", "b", "uplink", "nobody"])
def test_either_end_or_the_uplink_may_ask(asker, option):
    nodes = node("a", east=1), node("b", west=1), node("near", east=1)
    nodes = tuple(asking(each, **{option: each.name == asker}) for each in nodes)
    cluster = Topology(nodes, (Uplink(("west", "east"), GB, **{option: asker == "uplink"}),))
    for receiver, askers in (("b", ("a", "b", "uplink")), ("near", ("a",))):
        plan = check(cluster, broadcast(["a"], [receiver], 4096))
        expected = HopOptions[option.upper()] if asker in askers else HopOptions.NONE
        assert channels(plan) == {("a", receiver): (TransportKind.TCP, expected)}


def test_a_node_without_a_certificate_is_avoided_or_named():
    ends = asking(node("a", east=1), encrypt=True), node("b", west=1)
    fast = replace(node("fast", east=9, west=9), no_tls=NO_CERTIFICATE)
    problem = broadcast(["a"], ["b"], 4096)
    plan = check(Topology((*ends, fast, node("slow", east=0.1, west=0.1))), problem)
    assert set(crossings(plan)) == {("a", "slow"), ("slow", "b")}
    with pytest.raises(InputError, match=f"must be encrypted, but node fast {NO_CERTIFICATE}"):
        plan_copy(Topology((*ends, fast)), problem)


@pytest.mark.parametrize("asker", ["encrypt", "inbound", "uplink", "nobody"])
def test_a_restricted_hop_between_gpus_never_uses_nccl(asker):
    a = asking(gpu_server("a", 2, 1), encrypt=asker == "encrypt", inbound=asker != "inbound")
    b = asking(gpu_server("b", 2, 1), network="far")
    cluster = Topology((a, b), (Uplink(("ib", "far"), GB, encrypt=asker == "uplink"),))
    plan = check(cluster, broadcast(["a/cuda:0"], ["b/cuda:0"], 4096))
    expected = TransportKind.NCCL if asker == "nobody" else TransportKind.TCP
    assert channels(plan)["a", "b"][0] is expected
    assert not plan.warnings


def test_one_report_of_encryption_holds_and_drops_the_plain_plan():
    planner, plain = Planner(), Uplink(("east", "west"), GB)
    planner.add_participant(node("a", east=1), [plain])
    planner.add_participant(node("b", west=1), [plain])
    problem = broadcast(["a"], ["b"], 4096)
    key = planner.key(problem)
    assert planner.store(key, planner.topology, compile_plan(planner.topology, problem))
    planner.add_participant(node("c", west=1), [replace(plain, encrypt=True)])
    planner.add_participant(node("d", west=1), [plain])
    assert planner.lookup(key) is None
    assert compile_plan(planner.topology, problem).is_restricted


def test_random_options_are_kept_or_named():
    planned = 0
    for seed in range(30):
        rng = random.Random(seed)
        cluster = random_topology(rng)
        nodes = tuple(
            replace(
                asking(each, inbound=rng.random() < 0.6, encrypt=rng.random() < 0.3),
                no_tls=NO_CERTIFICATE * (rng.random() < 0.1),
            )
            for each in cluster.nodes
        )
        source, *others = (f"{each.name}/{each.devices[0].name}" for each in nodes)
        try:
            plan = check(replace(cluster, nodes=nodes), broadcast([source], others or [source], 64))
        except InputError as error:
            assert "only dial out" in str(error) or NO_CERTIFICATE in str(error)
        else:
            planned += any(options for _, options in channels(plan).values())
    assert planned >= 10
