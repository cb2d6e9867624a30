"""Which pieces are joined for neighbouring host ranks, and what the verifier makes of them."""

from dataclasses import replace

import pytest

from rigs.planner.builders import crossings, device, node, sharded, topology
from rigs.planner.interpreter import check_copy
from tensorway.core.plans.problem import CopyProblem
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.layout import Holding, RankLayout, SetLayout
from tensorway.planner import plan_copy
from tensorway.planner.analysis.wiring import InvalidPlanError
from tensorway.planner.verifier import verify
from tensorway.protos.convert.plans import decode_node_plan, encode_node_plan

CLUSTER = topology(
    node("a", 2, lan=1),
    node("b", ["cpu:0", "cpu:1", "cpu:2", "cpu:3", "cuda:0", "cuda:1"], lan=1),
    node("c", 2, lan=1),
)
PAIR = ["b/cpu:0", "b/cpu:1"]


def columns(*replicas, shape=(6, 7), dim=1, **options):
    source = sharded("rows", ["a/cpu:0", "a/cpu:1"], {"w": shape}, 0)
    sets = (sharded(f"to-{n}", each, {"w": shape}, dim) for n, each in enumerate(replicas))
    return CopyProblem((source,), tuple(sets), **options)


def checked(problem):
    nodes = plan_copy(CLUSTER, problem).nodes
    nodes = {name: decode_node_plan(encode_node_plan(plan)) for name, plan in nodes.items()}
    verify(CLUSTER, problem, nodes)
    check_copy(problem, nodes)
    return nodes


def pieces(problem):
    """The first two dimensions' offset and extent, and the seam, of each piece that `a` sends."""
    table = checked(problem)["a"].pieces
    rows = zip(table.offset[:, :2], table.extent[:, :2], table.seam, strict=True)
    return sorted(tuple(tuple(part.tolist()) for part in row) for row in rows)


def test_uneven_column_shards_travel_as_whole_rows():
    assert pieces(columns(PAIR)) == [((0, 0), (3, 7), (1, 4)), ((3, 0), (3, 7), (1, 4))]


def test_four_ranks_make_two_pairs():
    found = pieces(columns([f"b/cpu:{n}" for n in range(4)], shape=(4, 8)))
    assert found == [((row, column), (2, 4), (1, 2)) for row in (0, 2) for column in (0, 4)]


def test_a_later_dimension_can_have_the_seam():
    assert [seam for *_, seam in pieces(columns(PAIR, shape=(4, 3, 10), dim=2))] == [(2, 5)] * 2


def test_replicas_get_joined_pieces_once_a_node():
    problem = columns(PAIR, ["b/cpu:2", "b/cpu:3"], ["c/cpu:0", "c/cpu:1"])
    assert [seam for *_, seam in pieces(problem)] == [(1, 4)] * 2
    assert sum(crossings(plan_copy(CLUSTER, problem)).values()) == 2 * 6 * 7


def _two_shards_in_one_rank():
    halves = Holding(DType.uint8, (6, 8), (Box((0, 0), (6, 4)), Box((0, 4), (6, 4))))
    source = SetLayout("halves", (RankLayout.of({"w": halves}),), (device("a"),))
    return replace(columns(PAIR, shape=(6, 8)), sources=(source,))


@pytest.mark.parametrize(
    "problem",
    [
        pytest.param(columns(PAIR, shape=(4, 4096)), id="long runs"),
        pytest.param(columns(["b/cuda:0", "b/cuda:1"]), id="GPUs"),
        pytest.param(columns(["b/cpu:0", "b/cuda:0"]), id="one GPU"),
        pytest.param(columns(["b/cpu:0", "c/cpu:0"]), id="two nodes"),
        pytest.param(columns(PAIR, ["a/cpu:0", "a/cpu:1"]), id="a replica beside the source"),
        pytest.param(columns(PAIR, variant=b"picked"), id="a selection"),
        pytest.param(_two_shards_in_one_rank(), id="two source shards"),
    ],
)
def test_what_is_left_apart(problem):
    assert {seam for *_, seam in pieces(problem)} == {(0, 0)}


@pytest.mark.parametrize(
    ("seam", "complaint"),
    [((1, 3), "does not hold|twice or never"), ((1, 7), "lies outside"), ((0, 0), "does not hold")],
)
def test_the_verifier_refuses_a_wrong_seam(seam, complaint):
    nodes = checked(problem := columns(PAIR))
    for plan in nodes.values():
        plan.pieces.seam[:] = seam
    with pytest.raises(InvalidPlanError, match=complaint):
        verify(CLUSTER, problem, nodes)


def test_a_copy_of_very_many_stages_is_left_apart(monkeypatch):
    monkeypatch.setattr("tensorway.planner.match.seams._MOST_STAGES", 7)  # it has 4 groups of 2
    assert {seam for *_, seam in pieces(columns(PAIR))} == {(0, 0)}


def test_the_verifier_refuses_a_seam_between_two_workers():
    with pytest.raises(InvalidPlanError, match="different workers"):
        verify(CLUSTER, columns(["b/cpu:0", "b/cuda:0"]), checked(columns(PAIR)))
