"""Seeded clusters on which no single tree comes near the optimum, for tests and benchmarks."""

import random

from tensorway.core.cluster.topology import Device, DeviceId, Membership, Node, Topology, Uplink
from tensorway.core.plans.problem import CopyProblem
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.layout import Holding, RankLayout, SetLayout

GBIT = 1.25e8
_ROW = 1 << 20
_NIC_GBITS = (10, 25, 40, 50, 100, 200)


def hard_case(seed: int, payload: int = 64 << 30) -> tuple[Topology, CopyProblem]:
    """Return a copy across two to four networks that unequal gateways and uplinks join."""
    rng = random.Random(seed)
    networks = [f"net{number}" for number in range(rng.randint(2, 4))]
    nodes: list[Node] = []
    uplinks: list[Uplink] = []

    def add_node(role: str, joined: list[str], gbits: tuple[int, ...]) -> DeviceId:
        members = tuple(Membership(network, rng.choice(gbits) * GBIT) for network in joined)
        nodes.append(Node(f"{role}{len(nodes)}", (Device("cpu:0"),), members))
        return DeviceId(nodes[-1].name, "cpu:0")

    def add_end(role: str, home: list[str]) -> DeviceId:
        joined = rng.sample(home, 2 if len(home) > 1 and rng.random() < 0.6 else 1)
        return add_node(role, joined, _NIC_GBITS[2:])

    for number, network in enumerate(networks[1:], 1):
        for _ in range(rng.randint(2, 4)):
            add_node("gateway", [rng.choice(networks[:number]), network], _NIC_GBITS[:3])
        if rng.random() < 0.4:
            between = (rng.choice(networks[:number]), network)
            uplinks.append(Uplink(between, rng.choice((5, 10, 25)) * GBIT))
    for _ in range(rng.randint(0, 2)):
        add_node("idle", [rng.choice(networks)], _NIC_GBITS)
    rows = payload // _ROW
    source = _row_shards(
        "source", [add_end("source", networks[:1]) for _ in range(rng.choice((1, 1, 2)))], rows
    )
    replicas = tuple(
        _row_shards(
            f"replica{number}",
            [add_end("replica", networks[1:]) for _ in range(rng.choice((1, 1, 1, 2)))],
            rows,
        )
        for number in range(rng.randint(1, 4))
    )
    return Topology(tuple(nodes), tuple(uplinks)), CopyProblem((source,), replicas)


def _row_shards(name: str, devices: list[DeviceId], rows: int) -> SetLayout:
    each = rows // len(devices)
    boxes = (Box((rank * each, 0), (each, _ROW)) for rank in range(len(devices)))
    ranks = (RankLayout.of({"w": Holding(DType.uint8, (rows, _ROW), (box,))}) for box in boxes)
    return SetLayout(name, tuple(ranks), tuple(devices))
