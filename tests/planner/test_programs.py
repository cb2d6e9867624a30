"""What the programs look like: pieces, flows, chunks, lanes and slots."""

from dataclasses import replace

import numpy as np
import pytest

from rigs.planner import model_layouts
from rigs.planner.builders import GB, broadcast, crossings, device, node, sharded, topology
from rigs.planner.interpreter import check_copy
from rigs.planner.large_cases import llama_case
from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.plans.problem import CopyProblem
from tensorway.core.plans.program import Op, chunk_order
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.layout import Holding, RankLayout, SetLayout
from tensorway.planner import plan_copy
from tensorway.planner.analysis.simulator import simulate
from tensorway.planner.verifier import verify

MIB = 1 << 20
PAIR = topology(node("a", 4, lan=0.1), node("b", 4, lan=0.1))


def devices(name, count):
    return [f"{name}/cpu:{number}" for number in range(count)]


def through_relay(registers, speed=1):
    return topology(
        node("a", 4, x=speed), node("g", 1, registers, x=speed, y=speed), node("b", 4, y=speed)
    )


def run(cluster, problem):
    plan = plan_copy(cluster, problem)
    verify(cluster, problem, plan.nodes)
    check_copy(problem, plan.nodes)
    return plan


def chunks(plan):
    return {int(n) for own in plan.nodes.values() for p in own.programs for n in p.stages["chunk"]}


def test_rows_to_columns_gives_exactly_the_overlaps():
    shapes = {"w": (5, 4)}
    source = sharded("rows", devices("a", 2), shapes, 0)
    plan = run(PAIR, CopyProblem((source,), (sharded("columns", devices("a", 2), shapes, 1),)))
    table = plan.nodes["a"].pieces
    boxes = np.hstack((table.offset[:, :2], table.extent[:, :2])).tolist()
    assert sorted(boxes) == [[0, 0, 3, 2], [0, 2, 3, 2], [3, 0, 2, 2], [3, 2, 2, 2]]


def test_thousands_of_small_tensors_are_one_flow():
    shapes = {f"t{number}": (1 + number % 7, 64) for number in range(10_000)}
    plan = plan_copy(
        PAIR, CopyProblem((sharded("x", ["a"], shapes),), (sharded("y", ["b"], shapes),))
    )
    assert len(plan.nodes["b"].programs[0].steps) == 1
    assert len(plan.nodes["b"].pieces.wire) == 7


def test_a_node_gets_only_its_own_programs_and_pieces():
    cluster = topology(node("a", x=1), node("g", x=1, y=1), node("b", y=1), node("c", y=1))
    shapes = {"w": (8,)}
    plan = run(
        cluster, CopyProblem((sharded("x", ["a"], shapes),), (sharded("y", "bc", shapes, 0),))
    )
    offsets = {name: own.pieces.offset[:, 0].tolist() for name, own in plan.nodes.items()}
    assert offsets == {"a": [0, 4], "g": [], "b": [0], "c": [4]}


def test_a_rank_with_nothing_to_receive_has_no_program():
    shapes = {"w": (2,)}
    problem = CopyProblem(
        (sharded("x", ["a"], shapes),), (sharded("y", devices("b", 4), shapes, 0),)
    )
    assert [p.device.name for p in run(PAIR, problem).nodes["b"].programs] == ["cpu:0", "cpu:1"]


def test_only_the_named_tensors_move():
    shapes = {"p": (8,), "q": (8,), "r": (3,)}
    problem = CopyProblem((sharded("x", ["a"], shapes),), (sharded("y", ["b"], shapes),))
    assert run(PAIR, replace(problem, names=frozenset("qr"))).bytes == 11


def test_the_narrower_dtype_travels():
    def traffic(source, destination):
        sets = (
            sharded(n, [n], {"w": (10,)}, dtype=t) for n, t in (("a", source), ("b", destination))
        )
        plan = run(PAIR, CopyProblem(*((each,) for each in sets)))
        return plan.traffic[0].bytes, plan.bytes

    assert traffic(DType.float32, DType.bfloat16) == (20, 20)
    assert traffic(DType.bfloat16, DType.float32) == (20, 40)


def test_a_lossy_replica_serves_only_its_own_dtype():
    def held(name, where, dtype):
        return sharded(name, [where], {"w": (10,)}, dtype=dtype)

    sources = (held("origin", "a", DType.float32), held("replica", "b", DType.bfloat16))
    assert run(PAIR, CopyProblem(sources, (held("y", "b/cpu:1", DType.bfloat16),))).traffic == ()
    for dtype, size in ((DType.float32, 40), (DType.float16, 20)):
        plan = run(PAIR, CopyProblem(sources, (held("y", "b/cpu:1", dtype),)))
        assert crossings(plan) == {("a", "b"): size}


def test_a_set_can_be_both_source_and_destination():
    cache = sharded("cache", devices("a", 2), {"k": (1, 4, 8)}, 1, dims=("page", "head", "dim"))
    plan = run(PAIR, CopyProblem((cache,), (cache,), paged=True))
    assert len(plan.nodes["a"].programs) == 2
    for number, program in enumerate(plan.nodes["a"].programs):
        assert program.steps[["op", "from_program"]].tolist() == [(Op.COPY, number)]


def test_overlapping_shards_of_one_rank_are_both_written():
    holding = Holding(DType.uint8, (9,), (Box((0,), (6,)), Box((4,), (5,))))
    destination = SetLayout("y", (RankLayout.of({"w": holding}),), (device("b"),))
    plan = run(PAIR, CopyProblem((sharded("x", ["a"], {"w": (9,)}),), (destination,)))
    assert (plan.bytes, crossings(plan)) == (11, {("a", "b"): 9})


@pytest.mark.parametrize("size", [8, 16, 64])
def test_any_number_of_flows_streams_through_one_tiny_register(size):
    shapes = {"w": (20, 24)}
    source = sharded("x", devices("a", 4), shapes, 0, DType.float32)
    destination = sharded("y", devices("b", 4), shapes, 1, DType.float32)
    plan = run(through_relay(RegisterSet((size,))), CopyProblem((source,), (destination,)))
    slots = plan.nodes["g"].programs[0].slot_sizes
    assert sum(slots) <= size
    assert len(slots) >= min(2, size // 8)


def test_hops_overlap_even_with_one_register():
    cluster = through_relay(RegisterSet((MIB,)))
    plan = plan_copy(cluster, broadcast(["a"], ["b"], GB))
    assert 1 < simulate(cluster, plan.nodes).seconds < 1.01


def test_a_plan_leaves_most_of_large_registers_to_others():
    registers = RegisterSet.uniform(4, 8 * MIB)
    shapes = {"w": (1 << 15, 1 << 15)}
    sets = (sharded("x", devices("a", 4), shapes, 0),), (sharded("y", devices("b", 4), shapes, 1),)
    plan = plan_copy(through_relay(registers), CopyProblem(*sets))
    programs = [program for own in plan.nodes.values() for program in own.programs]
    assert len(programs) == 9
    for program in programs:
        assert 0 < sum(program.slot_sizes) <= registers.total / 3


def test_each_device_starts_with_a_different_peer():
    shapes = {"w": (64, 8192)}
    sets = (sharded("x", devices("a", 4), shapes, 0),), (sharded("y", devices("b", 4), shapes, 1),)
    first = [
        p.channels[p.steps["channel"][next(chunk_order(p, range(len(p.steps)))).step]].peer
        for p in plan_copy(PAIR, CopyProblem(*sets)).nodes["a"].programs
    ]
    assert len(set(first)) == 4


def test_a_large_copy_on_a_fast_link_is_striped():
    def stripes(speed, size):
        plan = plan_copy(
            topology(node("a", x=speed), node("b", x=speed)), broadcast("a", "b", size)
        )
        return sorted(channel.stripe for channel in plan.nodes["a"].programs[0].channels)

    assert stripes(5, GB) == [0, 1, 2, 3]
    assert stripes(12.5, GB) == [0, 1, 2, 3, 4, 5, 6]
    assert stripes(12.5, MIB) == stripes(0.1, GB) == [0]


def test_a_paged_plan_has_chunks_for_many_pages():
    problem = broadcast(["a"], ["b"], 4096)
    assert chunks(plan_copy(PAIR, problem)) == {4096}
    assert min(chunks(plan_copy(PAIR, replace(problem, paged=True)))) >= 256 << 10


@pytest.mark.parametrize(
    ("ends", "chunk"),
    [("cpu:0 cpu:0", MIB // 2), ("cpu:0 cuda:0", 4 * MIB), ("cuda:0 cpu:0", 4 * MIB)],
)
def test_tcp_has_larger_chunks_to_and_from_a_gpu(ends, chunk):
    one, other = ends.split()
    registers = RegisterSet.uniform(4, 64 * MIB)
    cluster = topology(node("a", [one], registers, lan=25), node("b", [other], registers, lan=25))
    assert chunks(plan_copy(cluster, broadcast([f"a/{one}"], [f"b/{other}"], GB))) == {chunk}


def test_filling_the_pipeline_counts():
    """Eight replicas of a 269 MB model: each of seven hops adds a chunk's time."""
    replicas = [f"r{number}" for number in range(8)]
    registers = RegisterSet.uniform(4, 8 * MIB)
    cluster = topology(*(node(name, 1, registers, lan=0.125) for name in ["a", *replicas]))

    def copies(**hints):
        plan = plan_copy(cluster, broadcast(["a"], replicas, 269 * 10**6, **hints))
        return simulate(cluster, plan.nodes).seconds / (0.269 / 0.125)

    assert copies(chunk_size=8 * MIB) == pytest.approx(1.22, abs=0.005)
    assert copies(chunk_size=MIB) == pytest.approx(1.03, abs=0.005)
    assert copies() < 1.02


def test_a_slow_receiver_holds_up_no_one_else():
    cluster = topology(node("a", lan=10), node("fast", lan=5), node("slow", lan=0.1))
    shapes = {"w": (2 * GB,)}
    sets = (sharded("x", ["a"], shapes),), (sharded("y", ["fast", "slow"], shapes, 0),)
    simulation = simulate(cluster, plan_copy(cluster, CopyProblem(*sets)).nodes)
    ends = zip(simulation.wiring.paths, simulation.stop, strict=True)
    stop = {connection.receiver.node: seconds for connection, seconds in ends}
    assert stop == pytest.approx({"fast": 1 / 5, "slow": 1 / 0.1}, rel=0.01)


def test_a_large_model_on_hundreds_of_gpus_verifies():
    case = llama_case(model_layouts.llama_405b(), 128)._replace(replicas=24)
    cluster, problem = case.topology(), case.problem()
    plan = plan_copy(cluster, problem)
    verify(cluster, problem, plan.nodes)
    model = 2 * 405_853_388_800
    assert sum(row.bytes for row in plan.traffic if row.receiver == "serve007") == model
    assert simulate(cluster, plan.nodes).seconds == pytest.approx(model / 50e9, rel=0.02)
