"""What agents report of their GPUs: peer access, NCCL's version and the cap on communicators."""

from dataclasses import replace

import pytest

from rigs.planner.builders import GB, broadcast, gpu_server, gpus_of, rows_to_columns, topology
from rigs.planner.checks import check, solved
from tensorway.cli.views.plan_html import render_html
from tensorway.cli.views.plan_report import build_report
from tensorway.core.cluster.topology import TransportKind
from tensorway.planner import CachedPlan, Planner, compile_plan, plan_copy
from tensorway.planner.analysis.wiring import InvalidPlanError
from tensorway.planner.verifier import verify
from tensorway.protos.convert.values import decode_node, encode_node


def channels(plan):
    programs = [program for own in plan.nodes.values() for program in own.programs]
    return [(p.device, channel) for p in programs for channel in p.channels if channel.outgoing]


def test_gpus_with_peer_access_copy_with_no_channel_slot_or_communicator():
    cluster = topology(gpu_server("a"))
    plan = check(cluster, rows_to_columns(gpus_of("a"), gpus_of("a")))
    assert (channels(plan), plan.gpu_peers) == ([], 0)
    assert not any(program.slot_sizes for program in plan.nodes["a"].programs)
    # Each GPU reads 7 of the 64 blocks over its link to the switch.
    report = build_report(cluster, rows_to_columns(gpus_of("a"), gpus_of("a"), 800_000)).json()
    assert report["predicted_seconds"] == pytest.approx(70 / 450, rel=0.01)


def test_gpus_in_different_groups_use_nccl():
    halves = (("cuda:0", "cuda:1"), ("cuda:2", "cuda:3"))
    cluster, gpus = topology(gpu_server("a", 4, peer_access=halves)), gpus_of("a", range(4))
    plan = check(cluster, rows_to_columns(gpus, gpus))
    pairs = {device.name[-1] + channel.peer.name[-1] for device, channel in channels(plan)}
    assert pairs == {"02", "03", "12", "13", "20", "21", "30", "31"}
    assert (plan.gpu_peers, plan.gpu_peer_bytes) == (4, 2 * 390 << 20)
    fan_in = check(cluster, rows_to_columns(gpus[:2], gpus[2:3]))
    assert (fan_in.gpu_peers, fan_in.gpu_peer_bytes) == (2, 2 * 260 << 20)


def test_a_sink_passes_bytes_on_by_nccl_even_to_a_peer():
    cluster = topology(gpu_server("a", 3))
    plan = check(cluster, broadcast(["a/cuda:0"], gpus_of("a", [1, 2]), 64))
    assert [(str(d), str(c.peer)) for d, c in channels(plan)] == [("a/cuda:1", "a/cuda:2")]


def test_the_verifier_refuses_a_copy_without_peer_access_or_from_a_peer_s_sink():
    cluster = topology(gpu_server("a", 2))
    problem = broadcast(["a/cuda:0"], ["a/cuda:1"], 64)
    with pytest.raises(InvalidPlanError, match="no such link"):
        verify(
            topology(gpu_server("a", 2, peer_access=())), problem, plan_copy(cluster, problem).nodes
        )
    # A chain that is planned for host devices, with the same programs then given to GPUs.
    hosts = replace(gpu_server("b"), fabrics=(), peer_access=())
    hosts = replace(
        hosts, devices=tuple(replace(hosts.devices[0], name=f"cpu:{n}") for n in (0, 1))
    )
    chain = broadcast(["a/cpu:0"], ["b/cpu:0", "b/cpu:1"], 64)
    nodes = dict(plan_copy(topology(gpu_server("a"), hosts), chain).nodes)
    first, second = nodes["b"].programs
    moved = replace(second, device=second.device._replace(name="cuda:1"))
    nodes["b"] = replace(nodes["b"], programs=(first, moved))
    with pytest.raises(InvalidPlanError, match="a peer's sink"):
        verify(topology(gpu_server("a"), gpu_server("b")), chain, nodes)


@pytest.mark.parametrize(
    ("theirs", "words"),
    [("2.30.1", "NCCL 2.30.1 on 'b'"), ("", "unreported version of NCCL on 'b'")],
)
def test_nodes_with_different_versions_of_nccl_use_tcp_and_say_so(theirs, words):
    ours = gpu_server("a", nccl="2.28.9")
    cluster = topology(ours, gpu_server("b", nccl=theirs))
    problem = rows_to_columns(gpus_of("a", [0, 1]), gpus_of("b", [0, 1]))
    plan = check(cluster, problem)
    assert {channel.transport for _, channel in channels(plan)} == {TransportKind.TCP}
    (warning,) = CachedPlan.from_bytes(compile_plan(cluster, problem).to_bytes()).warnings
    assert "NCCL 2.28.9 on 'a'" in warning and words in warning

    alike = check(topology(ours, replace(ours, name="b")), problem)
    assert {channel.transport for _, channel in channels(alike)} == {TransportKind.NCCL}
    assert not alike.warnings
    with pytest.raises(InvalidPlanError, match="no such link"):
        verify(cluster, problem, alike.nodes)


def test_tcp_uses_one_nic_of_eight():
    cluster = topology(gpu_server("a", nic=1), gpu_server("b", nic=1))
    solved(cluster, broadcast(["a/cpu:0"], ["b/cpu:0"]), 64)
    mixed = topology(gpu_server("a", nic=1, nccl="2.28.9"), gpu_server("b", nic=1))
    report = build_report(mixed, rows_to_columns(gpus_of("a"), gpus_of("b"), 80_000)).json()
    loads = {load["resource"]: load["bytes"] for load in report["loads"]}
    assert loads == {"out of a on NIC 0 of ib": 6.4 * GB, "into b on NIC 0 of ib": 6.4 * GB}


def test_a_copy_that_cannot_keep_within_the_cap_is_reported():
    nodes = [gpu_server(name, 1, 1, max_communicators=2) for name in "abcd"]
    problem = rows_to_columns(gpus_of("abc", [0]), ["d/cuda:0"])
    report = build_report(topology(*nodes), problem)
    (warning,) = report.json()["warnings"]
    assert warning.startswith("d/cuda:0 needs 3 NCCL communicators") and "only 2" in warning
    assert report.json()["gpu_peers"] == 3
    assert "d/cuda:0 needs 3" in render_html(report)
    roomy = topology(*(replace(each, max_communicators=3) for each in nodes))
    assert not plan_copy(roomy, problem).warnings


@pytest.mark.parametrize(
    "change",
    [
        {"nccl": "2.30.1"},
        {"peer_access": ()},
        {"max_communicators": 0},
        {"networks": gpu_server("b", nics=4).networks},
        {"networks": (replace(gpu_server("b").networks[0], nic_of=(("cuda:0", 7),)),)},
    ],
)
def test_what_an_agent_reports_survives_the_wire_and_drops_its_plans(change):
    planner, problem = Planner(), broadcast(["a/cuda:0"], ["b/cuda:0"], 64)
    for name in "ab":
        planner.add_participant(gpu_server(name))
    planner.store(b"key", planner.topology, compile_plan(planner.topology, problem))
    planner.add_participant(decode_node(encode_node(gpu_server("b"))))
    assert planner.lookup(b"key")
    changed = replace(gpu_server("b"), **change)
    assert decode_node(encode_node(changed)) == changed
    planner.add_participant(changed)
    assert not planner.lookup(b"key")
