"""Each layout is copied on one device, inside a node in both ways, between nodes, and by relays."""

import random
from itertools import permutations

import numpy as np
import pytest

from rigs.conformance.harness import Scene, any_way, backwards, dense, every_other, transposed
from rigs.conformance.tensors import hard_floats, held, random_bits, split, torch_cast
from rigs.planner.builders import random_problem
from rigs.planner.interpreter import whole_tensor
from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.tensors.dtypes import CASTABLE, DType

CHAIN = {"a": "ac", "c": "ac cd", "d": "cd db", "b": "db"}
PATHS = {
    "one device": ("a0 a0 a0 a0", "a0 a0 a0 a0", {}),
    "one node": ("a0 a1 a0 a1", "a1 a0 a0 a1", {}),
    "peer access": ("a0 a1 a0 a1", "a1 a0 a0 a1", {"peer_access": True}),
    "two nodes": ("a0 a1 a0 a1", "b0 b1 b0 b1", {}),
    "two relays": ("a0 a1 a0 a1", "b0 b1 b0 b1", CHAIN),
}


class Path:
    def __init__(self, cluster, name):
        self.cluster = cluster
        self._sources, self._destinations, self._networks = PATHS[name]

    def sources(self, count):
        return " ".join(self._sources.split()[:count])

    def destinations(self, count):
        return " ".join(self._destinations.split()[:count])

    def split(self, shapes, ranks, dims, dtypes=(DType.float32, DType.float32)):
        return (
            split(self.cluster, "from", self.sources(ranks[0]), shapes, dims[0], dtypes[0]),
            split(self.cluster, "to", self.destinations(ranks[1]), shapes, dims[1], dtypes[1]),
        )

    def topology(self, registers=None):
        return self.cluster.topology(registers, **self._networks)

    def scene(self, source, destination, whole=random_bits, registers=None, **options):
        return Scene(
            self.cluster, source, [destination], whole, self.topology(registers), **options
        )

    def copy(self, *arguments, **options):
        return self.scene(*arguments, **options).run_and_check()


@pytest.fixture(params=PATHS)
def path(request, cluster):
    return Path(cluster, request.param)


def test_rows_to_columns_again_and_again(path):
    shapes = {"wide": (150, 4100), "narrow": (2001, 36), "bias": (77,), "scalar": ()}
    scene = path.scene(*path.split(shapes, (4, 2), (0, 1)))
    for _ in range(3):
        scene.run_and_check()


@pytest.mark.parametrize("dims", [(0, 1), (1, 0)])
def test_more_than_a_cache_holds(path, dims):
    path.copy(*path.split({"w": (2500, 1001), "bias": (77,)}, (2, 2), dims))


def test_short_runs_of_more_than_a_cache_holds(path):
    path.copy(*path.split({"w": (9000, 301), "v": (700, 288)}, (2, 2), (0, 1)))


def test_many_small_tensors(path):
    path.copy(*path.split({f"t{n:04}": (4, 6) for n in range(700)}, (2, 2), (0, 1)))


@pytest.mark.parametrize("sizes", [(64,), (64, 64), (16,), (24, 100)])
def test_a_tensor_and_a_row_larger_than_the_registers(path, sizes):
    sets = path.split({"a": (5, 8), "b": (2, 32)}, (2, 2), (0, 1))
    path.copy(*sets, registers=RegisterSet(sizes))


@pytest.mark.parametrize("ranks", [(4, 2), (2, 4)])
def test_empty_shards_and_tensors(path, ranks):
    path.copy(*path.split({"w": (6,), "nothing": (0, 3)}, ranks, (0, 0)))


def test_uneven_shards(path):
    def widths(tensor, shape, rank):
        return [((0, (0, 2, 5, 9)[rank]), (2, rank + 2))]

    shapes = {"w": (2, 14)}
    source = held(path.cluster, "from", path.sources(4), shapes, widths)
    path.copy(source, path.split(shapes, (1, 2), (0, 1))[1])


def test_a_fused_weight(path):
    def gate_and_up(tensor, shape, rank):
        return [((first + 2 * rank, 0), (2, 3)) for first in (0, 4)]

    shapes = {"w": (8, 3)}
    destination = held(path.cluster, "to", path.destinations(2), shapes, gate_and_up)
    path.copy(path.split(shapes, (1, 1), (0, 0))[0], destination)


@pytest.mark.parametrize("ranks", [(1, 4), (4, 1)])
def test_more_ranks_than_heads(path, ranks):
    def heads(count):
        return lambda _, shape, rank: [((rank // 2, 0), (1, 8)) if count == 4 else ((0, 0), shape)]

    shapes = {"k": (2, 8)}
    path.copy(
        held(path.cluster, "from", path.sources(ranks[0]), shapes, heads(ranks[0])),
        held(path.cluster, "to", path.destinations(ranks[1]), shapes, heads(ranks[1])),
    )


def test_one_expert_on_each_rank(path):
    def own(tensor, shape, rank):
        return [((0, 0), shape)] if tensor == f"expert{rank}" else []

    shapes = {"expert0": (3, 4), "expert1": (3, 4)}
    source = held(path.cluster, "from", path.sources(2), shapes, own)
    path.copy(source, path.split(shapes, (1, 2), (0, 1))[1])


def test_shards_of_one_rank_that_repeat_and_overlap(path):
    def repeated(tensor, shape, rank):
        return [((0, 0), (4, 4)), ((0, 0), (4, 4)), ((2, 1), (4, 5))]

    shapes = {"w": (6, 6)}
    destination = held(path.cluster, "to", path.destinations(1), shapes, repeated)
    path.copy(path.split(shapes, (2, 1), (0, 0))[0], destination)


@pytest.mark.parametrize(
    "stores",
    [(transposed, every_other), (dense, transposed), (backwards, dense), (every_other, backwards)],
    ids=lambda stores: " to ".join(store.__name__ for store in stores),
)
def test_strided_memory(path, stores):
    shapes = {"w": (261, 75), "deep": (2, 3, 2, 3, 2, 3, 2, 3)}
    path.copy(*path.split(shapes, (2, 2), (0, 1)), stores=stores)


@pytest.mark.parametrize("seed", range(6))
def test_neighbours_columns_in_any_memory(path, seed):
    rng = random.Random(seed)
    dim, floats = rng.choice([1, 1, 2]), sorted(CASTABLE)
    shapes = {
        f"t{n}": tuple(rng.randint(2, 11) for _ in range(rng.randint(2, 4))) for n in range(5)
    }
    dtypes = [{name: rng.choice(floats) for name in shapes} for _ in range(2)]
    source = split(path.cluster, "from", path.sources(2), shapes, 0, dtypes[0])
    replicas = [
        split(path.cluster, f"to-{n}", path.destinations(4), shapes, dim, dtypes[1]) for n in (0, 1)
    ]
    stores = (any_way(rng), any_way(rng) if seed % 3 else dense)
    options = {"stores": stores, "chunk_size": rng.choice([None, 24, 200])}
    Scene(path.cluster, source, replicas, whole_tensor, path.topology(), **options).run_and_check()


def test_dimensions_pair_by_name(path):
    cluster = path.cluster
    path.copy(
        split(cluster, "from", path.sources(2), {"w": (4, 5, 6)}, 0, dims=("x", "y", "z")),
        split(cluster, "to", path.destinations(2), {"w": (6, 4, 5)}, 0, dims=("z", "x", "y")),
    )


def test_every_dtype_in_one_stream(path):
    dtypes = {dtype.name: dtype for dtype in DType}
    sets = path.split(dict.fromkeys(dtypes, (7, 9)), (2, 3), (0, 1), (dtypes, dtypes))
    path.copy(*sets, chunk_size=40)


def test_every_cast_rounds_as_torch_does(path):
    pairs = {f"{a} to {b}": (a, b) for a, b in permutations(sorted(CASTABLE), 2)}
    values = {dtype: hard_floats(dtype)[::3] for dtype in CASTABLE}
    shapes = {name: values[pair[0]].shape for name, pair in pairs.items()}
    dtypes = [{name: pair[side] for name, pair in pairs.items()} for side in (0, 1)]

    def whole(name, holding):
        return torch_cast(values[pairs[name][0]], holding.dtype)

    path.copy(*path.split(shapes, (2, 3), (0, 0), dtypes), whole=whole)


def test_a_nan_keeps_its_sign_and_payload_and_is_never_an_infinity(path):
    bits = {
        DType.float32: [0x7FC00000, 0xFFC00001, 0x7F800001, 0x7F810000, 0xFF800000, 0x3F800000],
        DType.bfloat16: [0x7FC0, 0xFFC0, 0x7FC0, 0x7F81, 0xFF80, 0x3F80],
    }

    def whole(name, holding):
        return np.array(bits[holding.dtype] * 8, f"u{holding.dtype.itemsize}")

    path.copy(*path.split({"w": (48,)}, (1, 1), (0, 0), list(bits)), whole=whole)


@pytest.mark.parametrize("seed", range(50))
def test_random_layouts(cluster, seed):
    rng = random.Random(seed)
    registers = RegisterSet(rng.choice([(16,), (64,), (24, 100), (40, 40, 40), (1 << 20,) * 2]))
    networks = rng.choice([{}, CHAIN, {"a": "x y", "b": "z", "c": "x z", "d": "y z"}])
    # On very slow links even these few bytes are worth relays and several paths.
    topology = cluster.topology(
        registers, rng.choice([None, 100]), peer_access=seed >= 40, **networks
    )
    problem = random_problem(rng, topology)
    layouts = problem.sources + problem.destinations
    sets = {layout.name: cluster.attach(layout, any_way(rng)) for layout in layouts}
    for rank in (rank for layout in problem.sources for rank in sets[layout.name]):
        rank.fill(whole_tensor)
    copy = cluster.plan(problem, topology)
    outcomes = copy.run(sets)
    for rank in (rank for ranks in sets.values() for rank in ranks):
        rank.check(whole_tensor)
    assert sum(outcome.written for outcome in outcomes) == copy.plan.bytes
    assert sum(sum(outcome.sent.values()) for outcome in outcomes) == sum(
        row.bytes for row in copy.plan.traffic
    )
