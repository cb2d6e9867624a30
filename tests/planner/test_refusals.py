from dataclasses import replace

import pytest

from rigs.planner.builders import broadcast, device, node, sharded, topology
from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.errors import InputError
from tensorway.core.plans.problem import CopyProblem
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.layout import Holding, RankLayout, SetLayout
from tensorway.planner import plan_copy

NO_REGISTERS = RegisterSet(())
CHAIN = topology(node("a", 2, x=1), node("g", x=1, y=1), node("b", 2, y=1), node("far", z=1))
SHAPES = {"w": (4, 6)}
SOURCE = sharded("trainer", ["a/cpu:0", "a/cpu:1"], SHAPES, 0, dims=("row", "column"))


def refusal(problem, cluster=CHAIN):
    with pytest.raises(InputError) as raised:
        plan_copy(cluster, problem)
    return str(raised.value)


def copy_to(*destinations, source=SOURCE, **rest):
    return CopyProblem((source,), destinations, **rest)


@pytest.mark.parametrize(
    ("destination", "words"),
    [
        (sharded("serve", ["b"], {"w": (6, 4)}), ["'w'", "shape (4, 6)", "(6, 4)", "'serve'"]),
        (sharded("serve", ["b"], {"w": (24,)}), ["'w'", "shape"]),
        (sharded("serve", ["b"], SHAPES, dtype=DType.float32), ["'w'", "uint8", "float32"]),
        (sharded("serve", ["b"], SHAPES, dims=("row", "head")), ["'w'", "dims", "'head'"]),
        (sharded("serve", ["b"], SHAPES | {"u": (), "v": ()}), ["'trainer' lacks", "'u', 'v'"]),
        (sharded("serve", ["nowhere"], SHAPES), ["unknown node 'nowhere'"]),
        (sharded("serve", ["b/cuda:0"], SHAPES), ["unknown device 'b/cuda:0'"]),
        (sharded("serve", ["far"], SHAPES), ["no route from node 'a' to node 'far'"]),
    ],
)
def test_a_destination_that_cannot_be_filled(destination, words):
    message = refusal(copy_to(destination))
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    "change", [{"shape": (4, 7)}, {"dtype": DType.int8}, {"dims": ("column", "row")}]
)
def test_ranks_that_disagree(change):
    odd = RankLayout.of({"w": replace(SOURCE.ranks[1].holding("w"), **change)})
    source = replace(SOURCE, ranks=(SOURCE.ranks[0], odd))
    message = refusal(copy_to(sharded("serve", ["b"], SHAPES), source=source))
    assert f"'trainer' disagree on the {next(iter(change))} of tensor 'w': rank 0" in message


def test_a_region_that_no_source_holds():
    half = SetLayout("trainer", SOURCE.ranks[:1], SOURCE.devices[:1])
    message = refusal(copy_to(sharded("serve", ["b"], SHAPES), source=half))
    assert "no rank of source 'trainer' holds [2:4, 0:6] of tensor 'w'" in message


def test_a_named_tensor_that_a_destination_lacks():
    problem = copy_to(sharded("serve", ["b"], SHAPES), names=frozenset({"w", "bias"}))
    assert refusal(problem) == "destination 'serve' has no tensor 'bias'"


def test_a_destination_named_twice():
    twice = sharded("serve", ["b"], SHAPES)
    assert "'serve' is named more than once" in refusal(copy_to(twice, twice))


@pytest.mark.parametrize("bare", ["a", "g", "b"])
def test_a_node_on_the_way_with_no_registers(bare):
    networks = {"a": {"x": 1}, "g": {"x": 1, "y": 1}, "b": {"y": 1}}
    others = [each for each in CHAIN.nodes if each.name != bare]
    cluster = topology(*others, node(bare, 1, NO_REGISTERS, **networks[bare]))
    assert f"node '{bare}' has no registers" in refusal(broadcast(["a"], ["b"]), cluster)


def test_a_gpu_with_no_registers_beside_one_that_needs_its_bytes():
    cluster = topology(node("a", ["cuda:0", "cuda:1"], NO_REGISTERS))
    assert "'a/cuda:0' has no registers" in refusal(broadcast(["a/cuda:0"], ["a/cuda:1"]), cluster)


@pytest.mark.parametrize(
    ("hints", "words"),
    [
        ({"force_relays": ("nobody",)}, "cannot force the relay 'nobody'"),
        ({"forbid_relays": ("nobody",)}, "cannot forbid the relay 'nobody'"),
        ({"force_relays": ("g",), "forbid_relays": ("g",)}, "'g' is both forced and forbidden"),
        ({"force_relays": ("far",)}, "through the forced relay 'far'"),
        ({"forbid_relays": ("g",)}, "node 'g' is forbidden as a relay"),
        ({"only_networks": ("q",)}, "unknown network 'q'"),
        ({"only_networks": ("x",)}, "no route from node 'a' to node 'b'"),
        ({"max_paths": 0}, "max_paths must be at least 1"),
        ({"chunk_size": 4}, "chunk_size must be at least 8"),
        ({"chunk_size": 16 << 20}, "too small for chunk_size 16,777,216"),
    ],
)
def test_hints_that_cannot_be_met(hints, words):
    assert words in refusal(broadcast(["a"], ["b"], **hints))


def test_too_many_ranks():
    huge = SetLayout("huge", SOURCE.ranks[:1] * 16_385, SOURCE.devices[:1] * 16_385)
    assert "MAX_RANKS" in refusal(copy_to(huge))
    sets = [SetLayout(f"s{n}", huge.ranks[1:], huge.devices[1:]) for n in range(4)]
    assert "MAX_PLAN_RANKS" in refusal(copy_to(*sets))


def test_too_many_pieces():
    def strips(name, where, boxes):
        rank = RankLayout.of({"w": Holding(DType.uint8, (2000, 2000), tuple(boxes))})
        return SetLayout(name, (rank,), (device(where),))

    rows = strips("rows", "a", (Box((n, 0), (1, 2000)) for n in range(2000)))
    columns = strips("columns", "b", (Box((0, n), (2000, 1)) for n in range(2000)))
    assert "MAX_PIECES" in refusal(copy_to(columns, source=rows))


def test_too_many_bytes():
    shapes = {"w": (1 << 40, 1 << 40)}
    problem = CopyProblem((sharded("x", ["a"], shapes),), (sharded("y", ["b"], shapes),))
    assert "MAX_COPY_BYTES" in refusal(problem)
