"""Page copies and tags under a grant, from either end, and where they meet the coordinator's."""

import numpy as np
import pytest

import tensorway as tw
from rigs.caches import DIMS, Cache, await_grant, grants_into, no_coordinator
from rigs.commands import eventually
from rigs.sets import WAIT, waits_for

# With this many numbers in a head, a page is too large for a message, so workers move it.
LARGE = 3000


@pytest.mark.parametrize("node", ["gateway", "trainer"])
@pytest.mark.parametrize(("ranks", "heads", "dim"), [((2, 4), 2, 6), ((3, 2), 6, LARGE)])
def test_pages_arrive_with_no_coordinator_on_their_path(granted, control, node, ranks, heads, dim):
    order = {"dims": tuple(np.roll(DIMS, 1).tolist())}
    prefill, decode = granted(ranks, node, order, heads=heads, dim=dim)
    random, page_bytes = np.random.default_rng(0), 2 * 3 * dim * 4 * max(heads, ranks[1])
    with no_coordinator(control, decode.name):
        for count, client in zip((1, 9, 4, 2), (prefill.client, decode.client) * 2, strict=True):
            read, written = random.integers(0, 12, count), random.permutation(9)[:count]
            result = client.copy(prefill.select(page=read), decode.select(page=written)).wait(WAIT)
            decode.expect(prefill, read, written)
            decode.check()
            assert result.bytes == count * page_bytes
            hop = ("trainer", "gateway", "east", count * 2 * 3 * dim * 4 * heads)
            assert result.traffic == [hop] * (node == "gateway")
    prefill.check()
    eventually(lambda: grants_into(control, decode.name)[0]["bytes"] >= 16 * page_bytes)


def test_more_copies_than_the_share_holds_go_both_ways_at_once(granted, control):
    prefill, decode = granted(dim=LARGE)
    back = decode.select(page=[8]), prefill.select(page=[11])
    await_grant(control, prefill.name, lambda: prefill.client.copy(*back).wait(WAIT))
    there = [(prefill.select(page=[n]), decode.select(page=[n])) for n in range(8)]
    with no_coordinator(control, decode.name), no_coordinator(control, prefill.name):
        clients = prefill.client, decode.client
        copies = [c.copy(*sides) for sides in (*there, *[back] * 8) * 2 for c in clients]
        for copy in copies:
            copy.wait(WAIT)
    decode.expect(prefill, slice(8), slice(8))
    prefill.expect(decode, 8, 11)
    decode.check()
    prefill.check()


@pytest.mark.parametrize("asker", [0, 1])
def test_a_tag_waits_for_each_rank_is_used_once_and_can_be_withdrawn(granted, control, asker):
    prefill, decode = caches = granted()
    client, sides = caches[asker].client, (prefill.select(page=[3]), decode.select(page=[5]))
    with no_coordinator(control, decode.name):
        early = decode.handles[0].arrival("t")
        waits_for(early, "nobody has asked for a copy tagged 't'")
        prefill.ready("t")
        prefill.handles[1].withdraw("t")
        copy = client.copy(*sides, tag="t", when_ready=True)
        for each in (copy, early):
            waits_for(each, f"rank 1 of {prefill.name} has not said 't' is ready")
        decode.check()
        prefill.handles[1].ready("t")
        early.wait(WAIT)
        decode.expect(prefill, 3, 5)
        decode.check()
        copy.wait(WAIT)
        decode.handles[1].arrival("t").wait(WAIT)
        waits_for(again := decode.handles[1].arrival("t"), "nobody has asked")
        waits_for(copy := client.copy(*sides, tag="t", when_ready=True), "rank 0 of")
        copy.cancel()
        for each in (copy, again):
            with pytest.raises(tw.CancelledError):
                each.wait(WAIT)


def test_a_third_node_borrows_a_tag_and_gives_it_back(granted, control, connect):
    (prefill, decode), third = granted(), connect("serve")
    prefill.handles[0].ready("t")
    early = decode.handles[0].arrival("t")
    waits_for(early, "nobody has asked")
    copy = third.copy(prefill.select(page=[3]), decode.select(page=[5]), tag="t", when_ready=True)
    waits_for(early, f"rank 1 of {prefill.name} has not said")
    sides = prefill.select(page=[4]), decode.select(page=[6])
    with pytest.raises(tw.InputError, match="already on its way"):
        decode.client.copy(*sides, tag="t").wait(WAIT)
    prefill.handles[1].ready("t")
    for each in (early, copy, decode.handles[1].arrival("t")):
        each.wait(WAIT)
    decode.expect(prefill, 3, 5)
    # A request to the coordinator comes back after whatever it has sent to that agent before.
    for cache in (prefill, decode):
        cache.client.describe(cache.name)
    with no_coordinator(control, decode.name):
        waits_for(copy := decode.client.copy(*sides, tag="t", when_ready=True), "rank 0 of")
    prefill.handles[0].ready("t")
    for client in (third, prefill.client, decode.client):
        with pytest.raises(tw.InputError, match="already on its way"):
            client.copy(*sides, tag="t").wait(WAIT)
    decode.check()
    prefill.handles[1].ready("t")
    for each in (copy, decode.handles[0].arrival("t")):
        each.wait(WAIT)
    decode.expect(prefill, 4, 6)
    decode.check()


def test_bad_pages_move_nothing_and_fail_the_arrival(granted):
    prefill, decode = granted()
    for read, written, words in (
        ([1], [9], "page 9"),
        ([-1], [1], "page -1"),
        ([1, 2], [4, 4], "repeated"),
    ):
        arrival = decode.handles[1].arrival("bad")
        sides = prefill.select(page=read), decode.select(page=written)
        for each in (decode.client.copy(*sides, tag="bad"), arrival):
            with pytest.raises(tw.InputError, match=words):
                each.wait(WAIT)
    decode.check()


@pytest.mark.parametrize("asker", [0, 1])
def test_a_later_cache_of_the_same_name_is_never_taken_for_the_granted_one(granted, control, asker):
    prefill, decode = caches = granted()
    client, sides = caches[asker].client, (prefill.select(page=[3]), decode.select(page=[5]))
    prefill.ready("unused")
    waits_for(waiting := client.copy(*sides, tag="t", when_ready=True), "has not said")
    prefill.close()
    with pytest.raises(tw.TensorwayError, match=f"of {prefill.name}, on trainer, has detached"):
        client.copy(*sides).wait(WAIT)
    later = Cache(prefill.client, prefill.name, 2, 12, seed=7)
    later.ready("t")
    for each in (waiting, decode.handles[0].arrival("t")):
        with pytest.raises(tw.TensorwayError, match=f"rank 0 of {prefill.name}, on trainer"):
            each.wait(WAIT)
    waits_for(client.copy(*sides, tag="unused", when_ready=True), "has not said")
    decode.check()
    await_grant(control, decode.name, lambda: client.copy(*sides).wait(WAIT))
    decode.expect(later, 3, 5)
    decode.check()


@pytest.mark.parametrize("sleeper", [0, 1])
def test_a_waiting_copy_uses_the_memory_that_a_cache_has_after_resume(
    connect, unique, control, sleeper
):
    clients, arrays = (connect("trainer"), connect("gateway")), [None, None]

    def allocate(side, value):
        arrays[side] = clients[side].empty((4, 8), np.int32)
        arrays[side][...] = value

    def attach(side):
        allocate(side, 1 - side)
        tensors = lambda: {"kv": tw.Shard(arrays[side], dims=("page", "x"))}  # noqa: E731
        return clients[side].attach(unique(f"cache{side}"), tensors, versioned=False)

    caches = attach(0), attach(1)
    sides = caches[0].select(page=[0]), caches[1].select(page=[2])
    await_grant(control, caches[1].name, lambda: clients[1].copy(*sides).wait(WAIT))
    waits_for(copy := clients[1].copy(*sides, tag="t", when_ready=True), "has not said")
    caches[sleeper].suspend()
    allocate(sleeper, 5)
    caches[sleeper].resume()
    arrays[0][0] = 9
    caches[0].ready("t")
    caches[1].arrival("t").wait(WAIT)
    copy.wait(WAIT)
    assert arrays[1][:, 0].tolist() == [5 * sleeper, 5 * sleeper, 9, 5 * sleeper]


def test_a_copy_that_needs_all_the_registers_gets_the_share_back(granted, control, unique):
    prefill, decode = granted(dim=LARGE)
    waiting = decode.client.copy(
        prefill.select(page=[3]), decode.select(page=[5]), tag="t", when_ready=True
    )
    # A slot of a whole register, for each of four ranks on one device, takes them all.
    rows = [client.empty((4, 2 << 20), np.int32) for client in (prefill.client, decode.client)]
    rows[0][:, ::1024] = 3
    for cache, array in zip((prefill, decode), rows, strict=True):
        cache.client.attach(unique(f"all-{cache.name}"), {"w": array}, versioned=False)
    names = (unique(f"all-{cache.name}") for cache in (prefill, decode))
    prefill.client.copy(*names, hints=tw.Hints(chunk_size=8 << 20)).wait(WAIT)
    assert np.array_equal(*rows)
    assert grants_into(control, decode.name) == []
    prefill.ready("t")
    waiting.wait(WAIT)
    decode.expect(prefill, 3, 5)
    decode.check()


def test_copies_through_a_relay_get_no_grant(connect, unique, control):
    prefill = Cache(connect("trainer"), unique("prefill"), 1, 2)
    decode = Cache(connect("serve"), unique("decode"), 1, 2, seed=1)
    for _ in range(2):
        decode.client.copy(prefill.select(page=[0]), decode.select(page=[1])).wait(WAIT)
    assert grants_into(control, decode.name) == []
