"""Copies of real models between hundreds of GPUs, for the planning benchmark and for tests."""

from typing import NamedTuple

from rigs.planner import model_layouts as models
from rigs.planner.hard_topologies import GBIT
from tensorway.core.cluster.registers import DEFAULT_GPU_REGISTERS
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
_NVSWITCH = Fabric("nvswitch", GPUS, 450e9)


class Case(NamedTuple):
    """A trainer and its replicas, on nodes of eight GPUs, an NVSwitch and NICs of 400 Gbit."""

    trainer: list[bytes]  # an attach message for each rank
    replica: list[bytes]
    replicas: int = 64
    has_uplink: bool = False
    nics: int = 1

    def topology(self) -> Topology:
        def nodes(role: str, ranks: int, network: str) -> list[Node]:
            member = Membership(network, 400 * GBIT, nics=self.nics)
            devices = tuple(Device(gpu, DEFAULT_GPU_REGISTERS) for gpu in GPUS)
            return [
                Node(f"{role}{n:03}", devices, (member,), (_NVSWITCH,)).on_paper()
                for n in range(-(-ranks // len(GPUS)))
            ]

        far = "west" if self.has_uplink else "east"
        train = nodes("train", len(self.trainer), "east")
        serve = nodes("serve", len(self.replica) * self.replicas, far)
        uplinks = (Uplink(("east", "west"), 100 * GBIT),) if self.has_uplink else ()
        return Topology((*train, *serve), uplinks)

    def problem(self) -> CopyProblem:
        def attach(name: str, messages: list[bytes], role: str, first_gpu: int) -> SetLayout:
            ranks = [decode_rank_layout(values_pb2.RankLayout.FromString(m)) for m in messages]
            places = (divmod(first_gpu + rank, len(GPUS)) for rank in range(len(ranks)))
            devices = [DeviceId(f"{role}{n:03}", GPUS[gpu]) for n, gpu in places]
            return SetLayout(name, tuple(ranks), tuple(devices))

        replicas = (
            attach(f"replica{n}", self.replica, "serve", n * len(self.replica))
            for n in range(self.replicas)
        )
        return CopyProblem((attach("trainer", self.trainer, "train", 0),), tuple(replicas))


def rows_to_columns_case(ranks: int) -> Case:
    """Return a copy of one tensor of 128 GiB, in which every rank needs a part of every other's."""
    model = {"w": models.Weight((1 << 18, 1 << 18), 1)}
    return Case(models.fsdp_messages(model, ranks), models.parallel_messages(model, ranks, 1), 1)


def llama_case(model: models.Model, ranks: int) -> Case:
    return Case(models.fsdp_messages(model, ranks), models.parallel_messages(model, 8, 1))
