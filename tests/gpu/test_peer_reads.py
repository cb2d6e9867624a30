"""How a GPU's program takes in the stages that it reads on its peers. No process is started."""

from dataclasses import replace

import pytest

from rigs.conformance.harness import Cluster, HostPlatform
from rigs.conformance.tensors import split
from tensorway.core.errors import InputError
from tensorway.core.plans.peer_reads import with_peer_sources
from tensorway.core.plans.problem import CopyProblem
from tensorway.core.plans.program import Role
from tensorway.planner import plan_copy


class FourGpus(HostPlatform):
    device_counts = {"a": 4}  # noqa: RUF012 - it is never changed

    def device(self, node, number):
        return f"cuda:{number}"


@pytest.fixture(scope="module")
def rows_to_columns():
    cluster = Cluster(FourGpus())
    rows, columns = (
        split(cluster, name, "a0 a1 a2 a3", {"w": (64, 64)}, dim)
        for dim, name in enumerate(("rows", "columns"))
    )
    problem = CopyProblem((rows,), (columns,))
    return plan_copy(cluster.topology(peer_access=True), problem).nodes["a"]


@pytest.mark.parametrize("gpu", range(4))
def test_each_gpu_reads_its_peers_in_another_order_and_needs_no_channel(rows_to_columns, gpu):
    program = with_peer_sources(rows_to_columns, gpu)
    stages = [program.stage_rows[step.from_stage] for step in program.step_rows]
    read = [program.bindings[stage.binding] for stage in stages]
    assert [(each.set_name, each.rank) for each in read] == [
        ("rows", (gpu + turn) % 4) for turn in range(4)
    ]
    assert not program.channels


def test_what_a_peer_is_still_receiving_cannot_be_read(rows_to_columns):
    first, second, *others = rows_to_columns.programs
    stages = second.stages.copy()
    stages["role"] = Role.SINK
    plan = replace(rows_to_columns, programs=(first, replace(second, stages=stages), *others))
    with pytest.raises(InputError, match="a/cuda:0 read what a/cuda:1 receives"):
        with_peer_sources(plan, 0)
