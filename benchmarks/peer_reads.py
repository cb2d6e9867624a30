"""FSDP 8 to TP 8 inside one node, counted on the test doubles. No GPU runs, and nothing is timed.

The model has Llama's proportions and about 1 GiB of weights. It is made once from few large
tensors, and again from many small ones.
"""

from dataclasses import replace
from typing import NamedTuple

from benchmarks.support.report import Result, show
from rigs.conformance.harness import Cluster
from rigs.conformance.tensors import held
from rigs.gpu.machines import on_doubles
from rigs.gpu.platforms import DryPlatform
from rigs.planner.builders import chunk_box
from rigs.planner.model_layouts import llama_405b
from tensorway.core.cluster.topology import Fabric
from tensorway.core.plans.problem import CopyProblem
from tensorway.core.tensors.dtypes import DType

GIB = 1 << 30
GPUS = 8
NVSWITCH = 450e9
# How many times smaller each dimension is than Llama-405B's, and the number of layers.
MODELS = ((8, 9), (16, 40), (64, 640))


class Counts(NamedTuple):
    tensors: int
    communicators: int
    launches_per_gib: float


class OneNode(DryPlatform):
    device_counts = {"a": GPUS}  # noqa: RUF012 - it is never changed


def count(cluster, smaller, layers):
    model = llama_405b(layers)
    shapes = {name: tuple(n // smaller for n in weight.shape) for name, weight in model.items()}
    devices = " ".join(f"a{gpu}" for gpu in range(GPUS))

    def layout(name, dim_of):
        def boxes(tensor, shape, rank):
            return [chunk_box(shape, dim_of(tensor), rank, GPUS)]

        return held(cluster, name, devices, shapes, boxes, DType.bfloat16)

    layouts = layout("fsdp", lambda _: 0), layout("tp", lambda tensor: model[tensor].tp_dim)
    sets = {each.name: cluster.attach(each) for each in layouts}
    topology = cluster.topology(peer_access=True)
    (node,) = topology.nodes
    node = replace(node, fabrics=(Fabric("nvswitch", node.peer_access[0], NVSWITCH),))
    copy = cluster.plan(CopyProblem(layouts[:1], layouts[1:]), replace(topology, nodes=(node,)))

    def counted(name):
        return sum(worker.counters()[name] for worker in copy.workers.values())

    before = counted("launches")
    copy.run(sets)
    launches = counted("launches") - before
    cluster.clear()
    return Counts(len(model), counted("communicators_made"), launches * GIB / copy.plan.bytes)


def main() -> list[Result]:
    platform = OneNode(on_doubles(gpus=GPUS, dry=1))
    cluster = Cluster(platform)
    try:
        counts = [count(cluster, *model) for model in MODELS]
    finally:
        cluster.close()
        platform.close()
    growth = max(each.launches_per_gib for each in counts) / counts[0].launches_per_gib
    detail = ", ".join(
        f"{each.launches_per_gib:.0f} for {each.tensors:,} tensors" for each in counts
    )
    return [
        Result("On doubles: communicators made", counts[-1].communicators, "", at_most=0),
        # The models differ in size by a few percent.
        Result("On doubles: growth of launches per GiB", growth, at_most=1.05, detail=detail),
    ]


if __name__ == "__main__":
    show(main())
