"""One plan, and a new list of pages for each run."""

import numpy as np
import pytest

from rigs.conformance.tensors import random_bits, split
from tensorway.core.errors import InputError
from tensorway.core.plans.problem import CopyProblem, Hints
from tensorway.core.plans.run import Picks
from tensorway.core.tensors.dtypes import DType

SIZES = {"page": 40, "kv": 2, "token": 4, "head": 4, "dim": 16}
LAYERS = ("layer0", "layer1", "layer2")
PATHS = {
    "one node": ("a0 a1", "a0 a1 a1 a0", {}),
    "peer access": ("a0 a1", "a0 a1 a1 a0", {"peer_access": True}),
    "two nodes": ("a0 a1", "b0 b1 b1 b0", {}),
    "a relay": ("a0 a1", "b0 b1 b1 b0", {"a": "east", "c": "east west", "b": "west"}),
}
PLAIN = tuple(SIZES)


class Caches:
    def __init__(self, cluster, path, orders=(PLAIN, PLAIN), paged=("page",), picked=None, **hints):
        """`picked` gives the sizes that a selection leaves of dimensions that ranks split."""
        self.paged, self.orders = paged, orders
        *devices, networks = PATHS[path]

        def layout(side, sizes):
            shapes = dict.fromkeys(LAYERS, tuple(sizes[dim] for dim in orders[side]))
            name, heads = ("from", "to")[side], orders[side].index("head")
            return split(cluster, name, devices[side], shapes, heads, DType.float16, orders[side])

        self.sets = {
            each.name: cluster.attach(each) for each in (layout(0, SIZES), layout(1, SIZES))
        }
        for rank in self.sets["from"]:
            rank.fill(random_bits)
        one_page = SIZES | dict.fromkeys(paged, 1) | (picked or {})
        sides = (layout(0, one_page),), (layout(1, one_page),)
        problem = CopyProblem(*sides, hints=Hints(**hints), paged=True)
        self.copy = cluster.plan(problem, cluster.topology(**networks))

    def attempt(self, reads, writes, fixed=({}, {})):
        for rank in self.sets["to"]:
            rank.fill()
        source, destination = (
            Picks(own, self.paged, np.array(pages, np.int64).reshape(-1, len(self.paged)))
            for own, pages in zip(fixed, (reads, writes), strict=True)
        )
        attempt = self.copy.attempt(self.sets, source, destination)
        attempt.start()
        return attempt

    def check(self, pairs):
        """`pairs` of (source, destination) indices, each a dict by dimension."""

        def whole(name, holding):
            values = random_bits(name, holding)
            expected = np.full(holding.shape, 0xA5A5, np.uint16).view(values.dtype)
            for pair in pairs:
                read, write = (tuple(at.get(d, slice(None)) for d in holding.dims) for at in pair)
                expected[write] = values[read]
            return expected

        for rank in self.sets["to"]:
            rank.check(whole)

    def copy_and_check(self, reads, writes):
        outcomes = self.attempt(reads, writes).succeed()
        named = [
            [dict(zip(self.paged, np.atleast_1d(page), strict=True)) for page in pages]
            for pages in (reads, writes)
        ]
        self.check(list(zip(*named, strict=True)))
        assert sum(outcome.written for outcome in outcomes) == self.copy.plan.bytes * len(reads)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "orders",
    [
        (PLAIN, PLAIN),
        (("kv", "page", "head", "token", "dim"), ("head", "dim", "kv", "token", "page")),
    ],
    ids=["same order", "other orders"],
)
def test_a_new_list_each_time(cluster, path, orders):
    caches, rng = Caches(cluster, path, orders, chunk_size=1000), np.random.default_rng(0)
    for count in (1, 7, 40, 0, 3):
        caches.copy_and_check(rng.integers(0, 40, count), rng.permutation(40)[:count])


@pytest.mark.parametrize("path", PATHS)
def test_two_paged_dimensions(cluster, path):
    caches = Caches(cluster, path, paged=("page", "token"))
    caches.copy_and_check([(39, 3), (0, 1), (5, 0)], [(2, 0), (2, 3), (39, 1)])


@pytest.mark.parametrize("path", PATHS)
def test_fixed_picks_give_real_coordinates(cluster, path):
    caches = Caches(cluster, path, picked={"token": 2})
    fixed = ({"token": np.array([2, 3])}, {"token": np.array([1, 2])})
    caches.attempt([9], [4], fixed).succeed()
    caches.check([({"page": 9, "token": slice(2, 4)}, {"page": 4, "token": slice(1, 3)})])


@pytest.mark.parametrize("bad", [40, -1, 1 << 62])
@pytest.mark.parametrize(
    ("path", "side"), [("one node", 0), ("one node", 1), ("peer access", 0), ("two nodes", 1)]
)
def test_a_page_outside_the_shard_is_refused_before_any_byte_moves(cluster, path, side, bad):
    caches, pages = Caches(cluster, path), [[0, 1], [0, 1]]
    pages[side][1] = bad
    attempt = caches.attempt(*pages)
    for outcome in attempt.wait(caches.sets["to"][0].device.node):
        assert isinstance(outcome.error, InputError) and f"index {bad} " in str(outcome.error)
    attempt.abort()
    attempt.wait()
    caches.check([])
    caches.copy_and_check([3], [5])
