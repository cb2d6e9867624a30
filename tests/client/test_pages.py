import time

import numpy as np
import pytest

import tensorway as tw
from rigs.caches import DIMS, Cache
from rigs.sets import WAIT, waits_for
from tensorway.client.control import CoordinatorSession
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import Address


@pytest.fixture
def client(connect):
    return connect("gateway")


@pytest.fixture
def caches(connect, unique):
    def attach(source=2, destination=4, node="serve", heads=4, dim=6, orders=(DIMS, DIMS)):
        both = {"heads": heads, "dim": dim}
        return (
            Cache(connect("trainer"), unique("prefill"), source, 12, dims=orders[0], **both),
            Cache(connect(node), unique("decode"), destination, 9, dims=orders[1], seed=1, **both),
        )

    return attach


@pytest.fixture
def plans_made(relay_cluster):
    with CoordinatorSession(
        Address.parse(relay_cluster.coordinator), Credentials.load()
    ) as control:
        yield lambda: control.status()["plan_cache"]["misses"]


@pytest.mark.parametrize("node", ["trainer", "serve"])
@pytest.mark.parametrize("seed", range(8))
def test_pages_land_where_numpy_puts_them(client, caches, node, seed):
    random = np.random.default_rng(seed)
    source, destination, heads = [(2, 4, 4), (4, 1, 2), (1, 4, 2), (3, 2, 6)][seed % 4]
    orders = [tuple(random.permutation(DIMS).tolist()) for _ in range(2)]
    prefill, decode = caches(source, destination, node, heads, orders=orders)
    for count in (1, 9, 4):
        read, written = random.integers(0, 12, count), random.permutation(9)[:count]
        client.copy(prefill.select(page=read), decode.select(page=written.tolist())).wait(WAIT)
        decode.expect(prefill, read, written)
        decode.check()
    prefill.check()


def test_slices_several_dimensions_and_layers(client, caches):
    prefill, decode = caches()
    client.copy(prefill.select(page=slice(8, 2, -2)), decode.select(page=slice(3))).wait(WAIT)
    decode.expect(prefill, slice(8, 2, -2), slice(3))
    source = prefill.select("layer.1", token=[2, 0], page=[5, 11])
    client.copy(source, decode.select(page=[8, 7]).select(token=slice(1, None))).wait(WAIT)
    every = range(4)
    decode.expect(
        prefill, np.ix_([5, 11], every, [2, 0]), np.ix_([8, 7], every, [1, 2]), ["layer.1"]
    )
    decode.check()


@pytest.mark.parametrize("node", ["trainer", "serve"])
def test_a_dimension_that_ranks_split(client, caches, node):
    prefill, decode = caches(node=node)
    for read, written in (([3, 0, 1], [0, 1, 2]), ([1, 2, 2], [3, 0, 1])):
        source, target = prefill.select(head=read, page=[4]), decode.select(head=written, page=[2])
        client.copy(source, target).wait(WAIT)
        decode.expect(prefill, (4, read), (2, written))
        decode.check()


def test_pages_move_within_one_cache(client, caches):
    cache, _ = caches()
    client.copy(cache.select(page=[0, 1]), cache.select(page=[7, 3])).wait(WAIT)
    cache.expect(cache, [0, 1], [7, 3])
    with pytest.raises(tw.InputError, match=r"page 1 of .* both read and written"):
        client.copy(cache.select(page=[0, 1]), cache.select(page=[1, 2])).wait(WAIT)
    cache.check()


@pytest.mark.parametrize("node", ["trainer", "serve"])
def test_one_plan_serves_every_list_and_many_copies_at_once(connect, caches, plans_made, node):
    client, (prefill, decode) = connect("trainer"), caches(node=node)
    client.copy(prefill.select(page=[0]), decode.select(page=[0])).wait(WAIT)
    before = plans_made()
    lists = [([11 - n], [n]) for n in range(4)] + [([1, 2, 3, 4, 5], [8, 7, 6, 5, 4])]
    copies = [client.copy(prefill.select(page=r), decode.select(page=w)) for r, w in lists * 20]
    assert {copy.wait(WAIT).planning_seconds for copy in copies} == {0}
    assert plans_made() == before
    for read, written in lists:
        decode.expect(prefill, read, written)
    decode.check()


@pytest.mark.parametrize("node", ["trainer", "serve"])
@pytest.mark.parametrize(
    ("read", "written", "words"),
    [
        ({"page": [1, 2]}, {"page": [1]}, "unequal length: 2 of .*, 1 of"),
        ({"page": []}, {"page": [1]}, "unequal length"),
        ({"page": [1, 2]}, {"page": [4, 4]}, "page 4 of decode.* is repeated"),
        ({"page": [1, 2]}, {"page": [0, 9]}, "page 9 is out of range: decode.* has 9"),
        ({"page": [12]}, {"page": [0]}, "page 12 is out of range: prefill"),
        ({"page": [1]}, {"page": [-1]}, "page -1 is out of range"),
        ({"page": slice(2)}, {"page": slice(8, 10)}, "out of range"),
        ({"block": [1]}, {"block": [1]}, "unknown dimension 'block'"),
        ({"pages": [1]}, {"page": [1]}, "unknown dimension 'pages'"),
        ({"page": [1.5]}, {"page": [1]}, "whole numbers"),
        ({"page": [True]}, {"page": [1]}, "whole numbers"),
        ({"page": [1], "tensors": "layer.7"}, {"page": [1]}, "no tensor 'layer.7'"),
        ({"page": [1], "tensors": "layer.0"}, {"page": [1], "tensors": "layer.1"}, "different"),
    ],
)
def test_a_bad_selection_moves_nothing(connect, caches, node, read, written, words):
    client, (prefill, decode) = connect("trainer"), caches(1, 1, node)
    client.copy(prefill.select(page=[0]), decode.select(page=[0])).wait(WAIT)
    decode.expect(prefill, 0, 0)
    with pytest.raises(tw.InputError, match=words):
        client.copy(prefill.select(**read), decode.select(**written)).wait(WAIT)
    decode.check()


def test_an_empty_list_is_done_at_once(client, caches):
    prefill, decode = caches()
    copy = client.copy(prefill.select(page=[]), decode.select(page=[]))
    assert copy.done()
    assert copy.wait(0).bytes == 0
    client.copy(prefill.select(page=[]), decode.select(page=[]), tag="none")
    decode.handles[0].arrival("none").wait(WAIT)
    decode.check()


def test_a_tagged_copy_waits_for_each_source_rank_and_tells_each_destination_rank(client, caches):
    prefill, decode = caches()
    early = decode.handles[0].arrival("request-1")
    waits_for(early, "nobody has asked for a copy tagged 'request-1'")
    sides = prefill.select(page=[3]), decode.select(page=[5])
    copy = client.copy(*sides, tag="request-1", when_ready=True)
    prefill.handles[0].ready("request-1")
    waits_for(early, f"rank 1 of {prefill.name} has not said 'request-1' is ready")
    with pytest.raises(tw.InputError, match="already on its way"):
        client.copy(*sides, tag="request-1").wait(WAIT)
    decode.check()
    prefill.whole["layer.1"][3, 2:] = 77
    prefill.store()
    prefill.handles[1].ready("request-1")
    early.wait(WAIT)
    decode.expect(prefill, 3, 5)
    decode.check()
    copy.wait(WAIT)
    decode.handles[3].arrival("request-1").wait(WAIT)
    waits_for(client.copy(*sides, tag="request-1", when_ready=True), "has not said")


def test_an_event_that_fails_is_logged_and_starts_no_copy(client, caches, caplog):
    class BrokenEvent:
        def query(self):
            raise RuntimeError("an illegal memory access")

    prefill, decode = caches()
    copy = client.copy(prefill.select(page=[3]), decode.select(page=[5]), tag="t", when_ready=True)
    prefill.handles[0].ready("t")
    prefill.handles[1].ready("t", BrokenEvent())
    prefill.handles[1]._ready_executor.submit(int).result(WAIT)
    assert "cannot say that 't' is ready: an illegal memory access" in caplog.text
    waits_for(copy, f"rank 1 of {prefill.name} has not said")
    decode.check()


def test_a_waiting_rank_hears_that_its_copy_failed(client, caches):
    prefill, decode = caches()
    arrival = decode.handles[1].arrival("bad")
    client.copy(prefill.select(page=[3]), decode.select(page=[50]), tag="bad")
    with pytest.raises(tw.InputError, match="page 50"):
        arrival.wait(WAIT)


@pytest.mark.parametrize("node", ["trainer", "serve"])
def test_pages_refilled_after_a_cancel_stay_as_they_are(connect, caches, node):
    client, (prefill, decode) = connect("trainer"), caches(1, 1, node, dim=100_000)
    sides = prefill.select(page=slice(9)), decode.select(page=slice(9))
    client.copy(*sides).wait(WAIT)
    cancelled = 0
    for pause in (0, 0.001, 0.002, 0.004, 0.008, 0.016):
        copy = client.copy(*sides)
        time.sleep(pause)
        copy.cancel()
        try:
            copy.wait(WAIT)
        except tw.CancelledError:
            cancelled += 1
        decode.store()
        time.sleep(0.05)
        decode.check()
    assert cancelled


def test_an_unversioned_set_has_no_locks_or_versions(client, caches):
    prefill, decode = caches()
    with pytest.raises(tw.InputError, match="versioned=False"), prefill.handles[0].write(1):
        pass
    with pytest.raises(tw.InputError, match="versioned=False"):
        client.copy(prefill.select(page=[0]), decode.select(page=[0]), version=1).wait(WAIT)
