"""The tables of the small plan in docs/planner.md are what the planner gives for its two files."""

import numpy as np
import pytest

from rigs.manual import ROOT, block
from tensorway.cli.jobs.problem import plan_offline
from tensorway.core.plans.program import Op, Role, chunk_order
from tensorway.core.tensors.box import Box
from tensorway.formats.config.cluster import load_cluster
from tensorway.formats.config.job import load_job

PAGE = "docs/planner.md"


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    job, cluster = folder / "job.yaml", folder / "cluster.yaml"
    job.write_text(block(PAGE, "yaml", "source:"))
    cluster.write_text(block(PAGE, "yaml", "nodes:"))
    _, report = plan_offline(load_job(str(job)), load_cluster(str(cluster)))
    return report.analysis.plan


def table(heading):
    """Return the cells of the table under a heading, without its header."""
    section = (ROOT / PAGE).read_text().split(f"### {heading}\n")[1].split("\n#")[0]
    rows = [line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("| ")]
    return rows[1:]


def programs(plan):
    return [p for name in ("trainer", "gateway", "serve") for p in plan.nodes[name].programs]


def flows(plan):
    """Return each flow's (program, stage) by role, in the order of the flows' numbers."""
    found = {}
    for program in programs(plan):
        for stage in program.stage_rows:
            found.setdefault(stage.flow, {})[stage.role] = program, stage
    return [found[number] for number in range(len(found))]


def lanes(plan):
    for program in programs(plan):
        for number in range(len(program.lanes)):
            yield program, number, np.flatnonzero(program.steps["lane"] == number).tolist()


def test_the_pieces(plan):
    def rank(program, stage):
        binding = program.bindings[stage.binding]
        return f"{binding.set_name}, rank {binding.rank}"

    pieces, rows = plan.nodes["trainer"].pieces, []
    for flow in flows(plan):
        _, stage = flow[Role.SOURCE]
        row = stage.first_piece
        box = Box(tuple(pieces.offset[row, :2].tolist()), tuple(pieces.extent[row, :2].tolist()))
        ranks = rank(*flow[Role.SOURCE]), rank(*flow[Role.SINK])
        rows.append([str(row), f"`{box}`", f"{stage.stop - stage.start:,}", *ranks])
    assert table("Pass 1: match") == sorted(rows)


def test_the_route(plan):
    rows = [[hop.sender, hop.receiver, hop.network, f"{hop.bytes:,}"] for hop in plan.traffic]
    assert sorted(table("Pass 2: route")) == sorted(rows)


def test_the_flows(plan):
    rows = []
    for number, flow in enumerate(flows(plan)):
        _, source = flow[Role.SOURCE]
        devices = [str(flow[role][0].device) for role in (Role.SOURCE, Role.RELAY, Role.SINK)]
        rows.append([str(number), str(source.first_piece), *devices])
    assert table("Pass 3: place") == rows


def test_the_lanes_and_slots(plan):
    rows = []
    for program, number, steps in lanes(plan):
        (channel,) = {program.channels[program.step_rows[step].channel] for step in steps}
        peer = f"{'to' if channel.outgoing else 'from'} {channel.peer}"
        lane = program.lanes[number]
        slots = str(lane.slot_count), f"{lane.slot_size:,}"
        rows.append([str(program.device), str(number), peer, *slots])
    assert table("Pass 4: allocate") == rows
    assert {stage.chunk for program in programs(plan) for stage in program.stage_rows} == {2048}


def test_the_steps_and_the_order_of_chunks(plan):
    rows = []
    for program, number, steps in lanes(plan):
        described = ", ".join(
            f"{Op(step.op).name.lower()} flow {program.stage_rows[step.stage].flow}"
            for step in (program.step_rows[index] for index in steps)
        )
        order = ", ".join(f"{chunk.flow}.{chunk.number}" for chunk in chunk_order(program, steps))
        rows.append([str(program.device), str(number), described, order])
    assert table("Pass 5: emit") == rows
    assert len(plan.nodes["gateway"].pieces.wire) == 0
