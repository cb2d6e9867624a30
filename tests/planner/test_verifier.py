"""Each mutation of a good plan is a real fault, and the verifier must name it."""

from dataclasses import replace

import numpy as np
import pytest

from rigs.planner.builders import node, sharded, topology
from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.plans.problem import CopyProblem
from tensorway.core.plans.program import Lane, Op
from tensorway.core.tensors.dtypes import DType
from tensorway.planner import plan_copy
from tensorway.planner.analysis.wiring import InvalidPlanError
from tensorway.planner.verifier import verify
from tensorway.protos.convert.plans import decode_node_plan, encode_node_plan

CLUSTER = topology(
    node("a", 2, x=1), node("g", 1, RegisterSet((256,)), x=1, y=1), node("b", 3, y=1)
)
SHAPES = {"p": (8, 12), "q": (8, 12), "r": (4, 12)}
PROBLEM = CopyProblem(
    (sharded("from", ["a/cpu:0", "a/cpu:1"], SHAPES, 0, DType.float32),),
    (
        sharded("columns", ["b/cpu:0", "b/cpu:1"], SHAPES, 1, DType.float32),
        sharded("whole", ["b/cpu:2"], SHAPES, None, DType.float32),
    ),
)
MUTATIONS = []


def mutation(complaint):
    def register(function):
        MUTATIONS.append(pytest.param(function, complaint, id=function.__name__))
        return function

    return register


def programs(nodes):
    return [program for plan in nodes.values() for program in plan.programs]


def rewrite(nodes, name, **changes):
    first, *rest = nodes[name].programs
    nodes[name] = replace(nodes[name], programs=(replace(first, **changes), *rest))


def set_for_flow_0(nodes, column, change):
    for program in programs(nodes):
        own = program.stages["flow"] == 0
        program.stages[column][own] = change(program.stages[column][own])


@mutation("lacks its receive")
def drop_a_send(nodes):
    rewrite(nodes, "a", steps=nodes["a"].programs[0].steps[1:])


@mutation("not fed exactly once")
def drop_a_copy(nodes):
    kept = (replace(p, steps=p.steps[p.steps["op"] != Op.COPY]) for p in nodes["b"].programs)
    nodes["b"] = replace(nodes["b"], programs=tuple(kept))


@mutation("twice or never")
def end_a_flow_early(nodes):
    set_for_flow_0(nodes, "stop", lambda stop: stop - 8)


@mutation("runs past its pieces")
def end_a_flow_late(nodes):
    set_for_flow_0(nodes, "stop", lambda stop: stop + 8)


@mutation("disagree on its chunk")
def change_the_chunk_at_one_end(nodes):
    nodes["a"].programs[0].stages["chunk"][0] += 8


@mutation("cut an element in two")
def misalign_a_chunk(nodes):
    set_for_flow_0(nodes, "chunk", lambda chunk: chunk - 2)


@mutation("overruns its slot")
def enlarge_a_chunk(nodes):
    set_for_flow_0(nodes, "chunk", lambda chunk: chunk * 8)


@mutation("do not fit")
def take_too_many_slots(nodes):
    lanes = nodes["g"].programs[0].lanes
    rewrite(nodes, "g", lanes=tuple(Lane(lane.slot_count * 9, lane.slot_size) for lane in lanes))


@mutation("has none")
def take_no_slots(nodes):
    rewrite(
        nodes, "g", lanes=tuple(Lane(0, lane.slot_size) for lane in nodes["g"].programs[0].lanes)
    )


@mutation("deadlock")
def number_children_first(nodes):
    for program in programs(nodes):
        program.steps["edge"] = 9 - program.steps["edge"]


@mutation("in several lanes")
def split_a_channel_over_lanes(nodes):
    relay = nodes["g"].programs[0]
    relay.steps["lane"][0] = len(relay.lanes)
    rewrite(nodes, "g", lanes=(*relay.lanes, Lane(0, 0)))


@mutation("does not read")
def send_on_another_stripe(nodes):
    first, *rest = nodes["a"].programs[0].channels
    rewrite(nodes, "a", channels=(first._replace(stripe=7), *rest))


@mutation("no such link")
def use_a_network_that_a_node_is_not_on(nodes):
    for name, plan in nodes.items():
        moved = (
            replace(
                p, channels=tuple(c._replace(network="x", peer_network="x") for c in p.channels)
            )
            for p in plan.programs
        )
        nodes[name] = replace(plan, programs=tuple(moved))


@mutation("disagree on its pieces")
def read_from_the_wrong_place(nodes):
    nodes["a"].pieces.offset[0, 1] += 1


@mutation("twice or never")
def shrink_a_piece_everywhere(nodes):
    for name in "ab":
        table = nodes[name].pieces
        table.extent[0, 0] -= 1
    for program in programs(nodes):
        narrowed = program.stages["flow"] == flow_of_first_piece(nodes)
        table = nodes["a"].pieces
        program.stages["stop"][narrowed] -= 6 * 4 * table.class_size[table.tensor_class[0]]


def flow_of_first_piece(nodes):
    stages = np.concatenate([program.stages for program in nodes["a"].programs])
    return stages["flow"][stages["first_piece"] == 0][0]


@mutation("other tensors in a class|in different ways")
def swap_tensors_at_the_source(nodes):
    class_of = nodes["a"].programs[0].bindings[0].class_of
    class_of[[1, 2]] = class_of[[2, 1]]


@mutation("wrong dtype")
def carry_another_dtype(nodes):
    for plan in nodes.values():
        plan.pieces.wire[:] = DType.int32


@mutation("elsewhere or already bound")
def bind_another_rank(nodes):
    rewrite(nodes, "a", bindings=(replace(nodes["a"].programs[0].bindings[0], rank=1),))


def fresh_plan():
    nodes = plan_copy(CLUSTER, PROBLEM).nodes
    return {name: decode_node_plan(encode_node_plan(plan)) for name, plan in nodes.items()}


@pytest.mark.parametrize(("mutate", "complaint"), MUTATIONS)
def test_a_mutated_plan_is_refused(mutate, complaint):
    nodes = fresh_plan()
    verify(CLUSTER, PROBLEM, nodes)
    mutate(nodes)
    with pytest.raises(InvalidPlanError, match=complaint):
        verify(CLUSTER, PROBLEM, nodes)


def test_a_plan_that_leaves_a_destination_out_is_refused():
    extra = sharded("late", ["b/cpu:0"], SHAPES, dtype=DType.float32)
    problem = replace(PROBLEM, destinations=(*PROBLEM.destinations, extra))
    with pytest.raises(InvalidPlanError, match="rank 0 of 'late' never gets 'p'"):
        verify(CLUSTER, problem, fresh_plan())
