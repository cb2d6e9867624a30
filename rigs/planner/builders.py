"""Short ways for tests to write topologies and layouts, and seeded random ones."""

import random
from dataclasses import replace

from tensorway.core.cluster.registers import DEFAULT_REGISTERS, RegisterSet, registers_for
from tensorway.core.cluster.topology import (
    Device,
    DeviceId,
    Fabric,
    Membership,
    Node,
    Topology,
    Uplink,
)
from tensorway.core.plans.problem import CopyProblem, Hints
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.layout import Holding, RankLayout, SetLayout

GB = 10**9


def node(name, devices=1, registers=DEFAULT_REGISTERS, fabrics=(), **networks):
    """Build a node. Bandwidths are in GB/s. `devices` is a count of host devices, or a list of
    names.
    """
    names = [f"cpu:{n}" for n in range(devices)] if isinstance(devices, int) else devices
    members = [Membership(net, speed and speed * GB) for net, speed in networks.items()]
    return Node(
        name,
        tuple(Device(each, registers) for each in names),
        tuple(members) or (Membership("default"),),
        fabrics,
    )


def gpu_server(name, gpus=8, nics=8, nic=50, switch=450, **reported):
    """Build a node whose GPUs are on one switch and have peer access. Speeds are in GB/s."""
    names = tuple(f"cuda:{number}" for number in range(gpus))
    devices = tuple(Device(each, registers_for(each)) for each in ("cpu:0", *names))
    member, fabric = Membership("ib", nic * GB, nics=nics), Fabric("switch", names, switch * GB)
    return replace(Node(name, devices, (member,), (fabric,)).on_paper(), **reported)


def gpus_of(nodes, numbers=range(8)):
    return [f"{name}/cuda:{number}" for name in nodes for number in numbers]


def topology(*nodes, uplinks=()):
    return Topology(nodes, tuple(Uplink((a, b), speed * GB) for a, b, speed in uplinks))


def device(text):
    name, _, rest = text.partition("/")
    return DeviceId(name, rest or "cpu:0")


def chunk_box(shape, dim, rank, ranks):
    if dim is None or dim >= len(shape):
        return Box.whole(shape)
    step = -(-shape[dim] // ranks)
    start = min(rank * step, shape[dim])
    offset = tuple(start if d == dim else 0 for d in range(len(shape)))
    return Box(offset, tuple(min(step, n - start) if d == dim else n for d, n in enumerate(shape)))


def sharded(name, devices, shapes, dim=None, dtype=DType.uint8, dims=()):
    ranks = [
        RankLayout.of(
            {
                tensor: Holding(dtype, shape, (chunk_box(shape, dim, rank, len(devices)),), dims)
                for tensor, shape in shapes.items()
            }
        )
        for rank in range(len(devices))
    ]
    return SetLayout(name, tuple(ranks), tuple(map(device, devices)))


def broadcast(sources, destinations, size=64 * GB, **hints):
    """Return a copy of one tensor that every source holds and every destination needs."""
    shapes = {"w": (size,)}
    replicas = tuple(sharded(f"to-{n}", [each], shapes) for n, each in enumerate(destinations))
    return CopyProblem((sharded("from", sources, shapes),), replicas, hints=Hints(**hints))


def rows_to_columns(sources, destinations, side=16):
    shapes = {"w": (side, side)}
    rows, columns = sharded("rows", sources, shapes, 0), sharded("columns", destinations, shapes, 1)
    return CopyProblem((rows,), (columns,))


def crossings(plan):
    return {(row.sender, row.receiver): row.bytes for row in plan.traffic}


def random_topology(rng: random.Random):
    """Return a connected topology with gateways, uplinks, GPUs, and registers down to 16 bytes."""
    networks = [f"net{n}" for n in range(rng.randint(1, 4))]
    uplinks, memberships = [], []
    for number in range(1, len(networks)):
        pair = (rng.choice(networks[:number]), networks[number])
        if rng.random() < 0.3:
            uplinks.append((*pair, rng.choice([1e-7, 1e-6, 1])))
        else:
            memberships += [pair] * rng.randint(1, 2)
    memberships += [(each,) for each in networks]
    memberships += [(rng.choice(networks),) for _ in range(rng.randint(0, 3))]
    # Some links are very slow, so that relays and several paths help even with tiny tensors.
    speeds = rng.choice([[1, 3, None], [1e-7, 2e-7, 5e-7]])
    nodes = []
    for number, joined in enumerate(memberships):
        names = [f"{rng.choice(['cpu', 'cpu', 'cuda'])}:{n}" for n in range(rng.randint(1, 4))]
        gpus = tuple(name for name in names if name.startswith("cuda"))
        sizes = rng.choice([(16,), (64,), (24, 100), (40, 40, 40), (1000,), (1 << 20,) * 2])
        fabrics = (Fabric("nvlink", gpus[:2], 100 * GB),) if len(gpus) > 1 else ()
        joins = {each: rng.choice(speeds) for each in joined}
        nodes.append(node(f"n{number}", names, RegisterSet(sizes), fabrics, **joins))
    return topology(*nodes, uplinks=uplinks)


def random_problem(rng: random.Random, cluster):
    devices = [DeviceId(each.name, d.name) for each in cluster.nodes for d in each.devices]
    floats = [DType.float16, DType.bfloat16, DType.float32, DType.float64]
    kinds = [
        (
            tuple(rng.choice([0, 1, 2, 3, 5, 8, 9, 12]) for _ in range(rng.randint(0, 3))),
            rng.choice([*floats, DType.uint8, DType.int16, DType.int64]),
            rng.random() < 0.3,
        )
        for _ in range(rng.randint(1, 4))
    ]
    kind_of = {f"t{n}": rng.randrange(len(kinds)) for n in range(rng.randint(1, 7))}

    def random_set(name, is_first_source):
        count = rng.randint(1, 4)
        held = []
        for shape, dtype, named in kinds:
            dims = tuple("abc"[: len(shape)]) if named else ()
            if not is_first_source:
                order = rng.sample(range(len(dims)), len(dims))
                shape = tuple(shape[d] for d in order) if named else shape
                dims = tuple(dims[d] for d in order)
                dtype = rng.choice(floats) if dtype in floats and rng.random() < 0.4 else dtype
            dim = rng.choice([None, 0, 1, 2])
            boxes = [[chunk_box(shape, dim, rank, count)] for rank in range(count)]
            for _ in range(rng.choice([0, 0, 1, 3])):
                rng.choice(boxes).append(random_box(rng, shape))
            held.append([Holding(dtype, shape, tuple(own), dims) for own in boxes])
        ranks = [
            {
                tensor: held[kind][rank]
                for tensor, kind in kind_of.items()
                if is_first_source or rng.random() < 0.9
            }
            for rank in range(count)
        ]
        return SetLayout(
            name, tuple(map(RankLayout.of, ranks)), tuple(rng.choices(devices, k=count))
        )

    sources = [random_set(f"from-{n}", n == 0) for n in range(rng.choice([1, 1, 2]))]
    destinations = [random_set(f"to-{n}", False) for n in range(rng.randint(1, 4))]
    if rng.random() < 0.5:
        original = destinations[0]
        elsewhere = tuple(rng.choices(devices, k=len(original.ranks)))
        destinations.append(SetLayout("twin", original.ranks, elsewhere))
    return CopyProblem(tuple(sources), tuple(destinations))


def random_box(rng, shape):
    offset = tuple(rng.randint(0, max(n - 1, 0)) for n in shape)
    return Box(offset, tuple(rng.randint(0, n - at) for n, at in zip(shape, offset, strict=True)))


def random_case(seed):
    rng = random.Random(seed)
    cluster = random_topology(rng)
    return cluster, random_problem(rng, cluster)
