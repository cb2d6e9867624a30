"""Copies of real models between hundreds of GPUs, for the planning benchmark and for tests."""

from typing import NamedTuple

from rigs.planner import model_layouts as models
from rigs.planner.hard_topologies import GBIT
from tensorway.core.cluster.topology import (
    Device,
    DeviceId,
    Fabric,
    Membership,
    Node,
    Topology,
    Uplink,
)
from tensorway.core.plans.problem import CopyProblem
from tensorway.core.tensors.layout import SetLayout
from tensorway.protos import values_pb2
from tensorway.protos.convert.layouts import decode_rank_layout

GPUS = tuple(f"cuda:{number}" for number in range(8))


class Case(NamedTuple):
    """A trainer and its one-node replicas, on nodes of eight GPUs and a 400 Gbit NIC."""

    trainer: list[bytes]  # an attach message for each rank
    replica: list[bytes]
    replicas: int = 64
    has_uplink: bool = False

    def topology(self) -> Topology:
        def node(name: str, network: str) -> Node:
            nic, switch = Membership(network, 400 * GBIT), Fabric("nvswitch", GPUS, 450e9)
            return Node(name, tuple(map(Device, GPUS)), (nic,), (switch,)).on_paper()

        far = "west" if self.has_uplink else "east"
        nodes = [node(f"train{n:03}", "east") for n in range(-(-len(self.trainer) // len(GPUS)))]
        nodes += [node(f"serve{n:03}", far) for n in range(self.replicas)]
        uplinks = (Uplink(("east", "west"), 100 * GBIT),) if self.has_uplink else ()
        return Topology(tuple(nodes), uplinks)

    def problem(self) -> CopyProblem:
        def attach(name: str, messages: list[bytes], role: str, first_node: int) -> SetLayout:
            ranks = [decode_rank_layout(values_pb2.RankLayout.FromString(m)) for m in messages]
            places = (divmod(rank, len(GPUS)) for rank in range(len(ranks)))
            devices = [DeviceId(f"{role}{first_node + n:03}", GPUS[gpu]) for n, gpu in places]
            return SetLayout(name, tuple(ranks), tuple(devices))

        replicas = (attach(f"replica{n}", self.replica, "serve", n) for n in range(self.replicas))
        return CopyProblem((attach("trainer", self.trainer, "train", 0),), tuple(replicas))


def llama_case(model: models.Model, ranks: int) -> Case:
    return Case(models.fsdp_messages(model, ranks), models.parallel_messages(model, 8, 1))
