"""Rebuilds a plan's trees from its programs, by pairing each send with its receive.

The simulator and the verifier call `wire`. It reads nothing but the programs, and raises
InvalidPlanError if they do not fit together.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorway.core.cluster.topology import DeviceId, TransportKind
from tensorway.core.errors import TensorwayError
from tensorway.core.plans.program import STAGE, STEP, NodePlan, Op, Program
from tensorway.planner.arrays import Ints, distinct, starts_of


class InvalidPlanError(TensorwayError):
    """A plan would write wrong bytes, overrun its registers or hang."""


class DevicePath(NamedTuple):
    """A channel with both of its ends. With no transport, the copies from one device to another."""

    sender: DeviceId
    receiver: DeviceId
    transport: TransportKind | None = None
    network: str = ""
    peer_network: str = ""
    stripe: int = 0


@dataclass(frozen=True, eq=False)
class Wiring:
    """All the stages of a plan, and the edges between them."""

    programs: list[Program]
    paths: list[DevicePath]
    stages: NDArray[np.void]  # the stages of all programs, concatenated
    program_of: Ints  # the program of each stage
    # These columns have a row for each edge: its number within its flow, the stages at its two
    # ends, its index in `paths`, and its lanes. Lanes are numbered across all programs. A
    # copy has the same lane at both ends.
    number: Ints
    origin: Ints
    target: Ints
    path: Ints
    sending_lane: Ints
    receiving_lane: Ints

    @property
    def parent(self) -> Ints:
        """The stage that feeds each stage, or -1 for a source."""
        parent = np.full(len(self.stages), -1)
        parent[self.target] = self.origin
        return parent

    @property
    def size(self) -> Ints:
        """The bytes that cross each edge."""
        return (self.stages["stop"] - self.stages["start"])[self.target]


def require(holds: NDArray[np.bool_] | bool, reason: str) -> None:
    if holds is not True and not np.all(holds):
        raise InvalidPlanError(reason)


def wire(nodes: Mapping[str, NodePlan]) -> Wiring:
    programs = [program for plan in nodes.values() for program in plan.programs]
    stages = np.frombuffer(b"".join(program.stages.tobytes() for program in programs), STAGE)
    steps = np.frombuffer(b"".join(program.steps.tobytes() for program in programs), STEP)
    owner = np.repeat(np.arange(len(programs)), [len(program.steps) for program in programs])
    stage_counts = [len(program.stages) for program in programs]
    stage = _numbered(stage_counts, owner, steps["stage"], "stage")
    lane = _numbered([len(program.lanes) for program in programs], owner, steps["lane"], "lane")
    sends, receives, copies = (np.flatnonzero(steps["op"] == op) for op in Op)
    require(len(sends) + len(receives) + len(copies) == len(steps), "a step has an unknown op")

    flow = stages["flow"][stage]
    sends, receives = (s[np.lexsort((steps["edge"][s], flow[s]))] for s in (sends, receives))
    for column in (flow, steps["edge"]):
        require(np.array_equal(column[sends], column[receives]), "a send lacks its receive")
    paths, path = _match_channels(programs, owner, steps["channel"], lane, sends, receives)

    sizes = [len(plan.programs) for plan in nodes.values()]
    node_of = np.repeat(np.arange(len(nodes)), sizes)[owner[copies]]
    copied_from = _numbered(sizes, node_of, steps["from_program"][copies], "program")
    copy_origin = _numbered(stage_counts, copied_from, steps["from_stage"][copies], "stage")
    example, pair = distinct(copied_from, owner[copies])
    pairs = zip(copied_from[example].tolist(), owner[copies[example]].tolist(), strict=True)
    fed = np.concatenate((receives, copies))
    return Wiring(
        programs,
        paths + [DevicePath(programs[a].device, programs[b].device) for a, b in pairs],
        stages,
        np.repeat(np.arange(len(programs)), stage_counts),
        steps["edge"][fed].astype(np.int64),
        np.concatenate((stage[sends], copy_origin)),
        stage[fed],
        np.concatenate((path, len(paths) + pair)),
        np.concatenate((lane[sends], lane[copies])),
        lane[fed],
    )


def _numbered(counts: list[int], owner: Ints, local: NDArray[np.int32], what: str) -> Ints:
    """Convert indices into each owner's own table to indices into the concatenated tables."""
    limit = np.array(counts, np.int64)
    require((local >= 0) & (local < limit[owner]), f"a step refers to a {what} that is not there")
    return starts_of(limit)[owner] + local


def _match_channels(
    programs: list[Program],
    owner: Ints,
    channel: NDArray[np.int32],
    lane: Ints,
    sends: Ints,
    receives: Ints,
) -> tuple[list[DevicePath], Ints]:
    ends = [(program.device, end) for program in programs for end in program.channels]
    require(len(set(ends)) == len(ends), "a program lists a channel twice")
    counts = [len(program.channels) for program in programs]
    out, into = (_numbered(counts, owner[s], channel[s], "channel") for s in (sends, receives))
    example, path = distinct(out, into)
    paths = []
    for first, second in zip(out[example].tolist(), into[example].tolist(), strict=True):
        sender, end = ends[first]
        mirrored = (end.peer, end._replace(peer=sender, outgoing=False))
        if not end.outgoing or ends[second] != mirrored:
            raise InvalidPlanError(f"{sender} sends on a channel that {end.peer} does not read")
        paths.append(
            DevicePath(sender, end.peer, end.transport, end.network, end.peer_network, end.stripe)
        )
    for steps in (sends, receives):
        require(lane[steps] == lane[steps[example]][path], "a channel is in several lanes")
    return paths, path
