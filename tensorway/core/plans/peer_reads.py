"""Finds what a GPU's program reads from the other GPUs of its node.

Such a peer read is a COPY step whose source is a stage of another program. The agent uses this to
see whose memory a worker must map, and the GPU backend to run the step like any other COPY.
"""

from dataclasses import replace

import numpy as np

from tensorway.core.errors import InputError
from tensorway.core.plans.program import STAGE, NodePlan, Op, Program, Role


def with_peer_sources(plan: NodePlan, number: int) -> Program:
    """Return program `number`, with the stages that it reads from other programs added to its own.

    Its bindings then name every rank that it touches, and each `from_stage` is one of its stages.
    """
    program, steps = plan.programs[number], plan.programs[number].steps.copy()
    is_copy = steps["op"] == Op.COPY
    stages, bindings = [program.stages], list(program.bindings)
    for peer in sorted(set(steps["from_program"][is_copy].tolist()) - {number}):
        other, reading = plan.programs[peer], is_copy & (steps["from_program"] == peer)
        read, places = np.unique(steps["from_stage"][reading], return_inverse=True)
        added = other.stages[read]
        # Nothing tells this worker when another has filled a stage, so it must be full already.
        if (added["role"] != Role.SOURCE).any():
            raise InputError(f"the plan has {program.device} read what {other.device} receives")
        bound, renumbered = np.unique(added["binding"], return_inverse=True)
        added["binding"] = len(bindings) + renumbered
        bindings += [other.bindings[each] for each in bound]
        steps["from_stage"][reading] = sum(map(len, stages)) + places
        stages.append(added)
    # Copies are launched in the order of their steps. Each GPU starts with the next one's memory,
    # because if all started with the first GPU's they would share that GPU's link.
    turn = np.where(is_copy, (steps["from_program"] - number) % len(plan.programs), 0)
    steps["from_program"][is_copy] = number
    return replace(
        program,
        bindings=tuple(bindings),
        stages=np.concatenate(stages, dtype=STAGE),
        steps=steps[np.argsort(turn, kind="stable")],
    )
