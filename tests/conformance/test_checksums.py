"""A checksum depends on the values and their places in the tensor, and on nothing else."""

from concurrent.futures import Future

import numpy as np
import pytest

from rigs.conformance.harness import TIMEOUT, backwards, dense, every_other, transposed
from rigs.conformance.tensors import random_bits, split, torch_cast
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.region import Region

SHAPES = {"w": (37, 1100)}


def checksums(cluster, rank, regions):
    future = Future()
    cluster.backend(rank.device).checksum(rank.id, regions, future.set_result)
    return future.result(TIMEOUT)


def total(cluster, layout, whole=random_bits, store=dense, dtype=None, dims=()):
    found = 0
    for rank in cluster.attach(layout, store):
        rank.fill(whole)
        holding = rank.layout.holding("w")
        region = Region("w", 0, holding.boxes[0], dtype or holding.dtype, dims)
        found += checksums(cluster, rank, [region])[0]
    return found % 2**64


def reference(values):
    """The sum that docs/backends.md defines."""
    bits = np.ascontiguousarray(values).view(f"u{values.itemsize}").astype(np.uint64).ravel()
    key = np.arange(1, bits.size + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (key ^ bits) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0x94D049BB133111EB)
    return int((mixed ^ mixed >> np.uint64(32)).sum())


@pytest.mark.parametrize("dtype", [DType.uint8, DType.bfloat16, DType.float32, DType.int64])
def test_shards_add_up_however_they_are_cut_and_stored(cluster, dtype):
    for dim, store in enumerate((dense, transposed, every_other, backwards)):
        layout = split(cluster, "set", "a0 a1 a0", SHAPES, dim % 2, dtype)
        assert total(cluster, layout, store=store) == reference(
            random_bits("w", layout.tensors["w"])
        )


def test_scalars_and_empty_shards(cluster):
    for shape, devices in (((), "a0"), ((2,), "a0 a0 a0")):
        layout = split(cluster, "set", devices, {"w": shape}, 0)
        assert total(cluster, layout) == reference(random_bits("w", layout.tensors["w"]))


@pytest.mark.parametrize("store", [dense, every_other])
def test_values_are_cast_first(cluster, store):
    values = np.random.default_rng(0).normal(size=SHAPES["w"]).astype(np.float32)
    found = total(
        cluster, split(cluster, "set", "a0", SHAPES), lambda *_: values, store, DType.bfloat16
    )
    assert found == reference(torch_cast(values, DType.bfloat16))


def test_the_index_follows_the_named_order(cluster):
    layout = split(cluster, "set", "a0 a1", {"w": (6, 4, 5)}, 0, dims=("z", "x", "y"))
    expected = reference(random_bits("w", layout.tensors["w"]).transpose(1, 2, 0))
    assert total(cluster, layout, dims=("x", "y", "z")) == expected


def test_one_flipped_bit_or_two_swapped_values_change_it(cluster):
    layout = split(cluster, "set", "a0", SHAPES, dtype=DType.int32)
    values = random_bits("w", layout.tensors["w"])
    flipped, swapped = values.copy(), values.copy()
    flipped[20, 7] ^= 1 << 30
    swapped[0, :2] = values[0, 1::-1]
    assert len({total(cluster, layout, lambda *_, v=v: v) for v in (values, flipped, swapped)}) == 3


@pytest.mark.parametrize(
    ("tensor", "shard", "rows"), [("other", 0, 1), ("w", 1, 1), ("w", -1, 1), ("w", 0, 38)]
)
def test_a_region_that_the_rank_lacks_is_an_error(cluster, tensor, shard, rows):
    (rank,) = cluster.attach(split(cluster, "set", "a0", SHAPES))
    region = Region(tensor, shard, Box((0, 0), (rows, 1)), DType.float32)
    error = checksums(cluster, rank, [region])
    assert isinstance(error, Exception) and repr(tensor) in str(error)
