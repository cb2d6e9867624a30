"""Spans, parts and layers: each first through the coordinator, and then under a grant."""

import numpy as np
import pytest

import tensorway as tw
from rigs.caches import Cache, await_grant, no_coordinator
from rigs.commands import eventually
from rigs.sets import WAIT, waits_for
from tensorway.client.selection import encode_selection
from tensorway.protos.convert.page_requests import form_of
from tensorway.protos.requests_pb2 import Copy

TOKEN_FIRST = ("page", "token", "head", "dim")


@pytest.fixture
def caches(connect, unique):
    def attach(tokens=(3, 3), node="gateway", **both):
        return (
            Cache(connect("trainer"), unique("prefill"), 2, 12, tokens=tokens[0], **both),
            Cache(
                connect(node),
                unique("decode"),
                4,
                9,
                tokens=tokens[1],
                dims=TOKEN_FIRST,
                seed=1,
                **both,
            ),
        )

    return attach


def expect_tokens(prefill, read, start, decode, written, at, count):
    """The oracle moves one token at a time."""
    for key, whole in decode.whole.items():
        source = prefill.whole[key]
        for n in range(count):
            page, offset = divmod(start + n, source.shape[2])
            to_page, to_offset = divmod(at + n, whole.shape[2])
            whole[written[to_page], :, to_offset] = source[read[page], :, offset]


@pytest.mark.parametrize(
    ("tokens", "pages", "spans", "count", "options"),
    [
        ((4, 8), (3, 2), ((), None), 12, {}),  # Half of decode's last page stays as it was.
        ((8, 4), (2, 3), ((4,), ()), 12, {"dim": 1500}),  # Decode has the first 4 tokens already.
        ((6, 4), (3, 4), ((2, 12), (4, 14)), 10, {"node": "trainer"}),
        ((4, 4), (2, 2), ((1, 6), (0, 5)), 5, {}),
    ],
)
def test_a_span_joins_pages_of_different_sizes(
    caches, control, tokens, pages, spans, count, options
):
    prefill, decode = caches(tokens, **options)
    random = np.random.default_rng(0)

    def copy():
        read, written = random.permutation(12)[: pages[0]], random.permutation(9)[: pages[1]]
        source = prefill.select(page=read).span("token", *spans[0])
        destination = decode.select(page=written)
        if spans[1] is not None:
            destination = destination.span("token", *spans[1])
        decode.client.copy(source, destination).wait(WAIT)
        start, at = ((span or (0,))[0] for span in spans)
        expect_tokens(prefill, read, start, decode, written, at, count)
        decode.check()

    await_grant(control, decode.name, copy)
    copy()


def test_a_bad_span_moves_nothing(caches, control):
    prefill, decode = caches((4, 8))

    def copy(read, span, written):
        sides = prefill.select(page=read).span(*span), decode.select(page=written)
        decode.client.copy(*sides).wait(WAIT)

    await_grant(control, decode.name, lambda: copy([0, 1], ["token"], [0]))
    expect_tokens(prefill, [0, 1], 0, decode, [0], 0, 8)
    for *arguments, words in (
        ([1, 2], ["token"], [1, 2], "unequal length: 8 of .*, 16 of"),
        ([1, 2, 3], ["token", 0, 12], [1], "unequal length: 12 of .*, 8 of"),
        ([1, 2], ["token", 0, 9], [1], "0:9 of 'token' is out of range"),
        ([1, 2], ["token", -4], [1], "out of range"),
        ([1, 2, 3, 4], ["token"], [1, 1], "page 1 of .* is repeated"),
        ([1, 12], ["token"], [1], "page 12 is out of range"),
        ([1], ["head"], [1], "split 'page' or 'head'"),
        ([1], ["page"], [1], "along another"),
    ):
        with pytest.raises(tw.InputError, match=words):
            copy(*arguments)
    with pytest.raises(tw.InputError, match="select the pages"):
        prefill.select().span("token")
    decode.check()


class Hybrid:
    """Attention pages and Mamba slots that share one pool, as a hybrid model's do in vLLM."""

    def __init__(self, client, name, value):
        self.pool = client.empty((8, 24), np.int32)
        self.pool[...] = value + np.arange(8)[:, None] * 100 + np.arange(24)
        shards = {
            "attention": tw.Shard(self.pool.reshape(8, 4, 6), dims=("page", "token", "dim")),
            "mamba.conv": tw.Shard(self.pool[:, :4], dims=("slot", "channel")),
            "mamba.ssm": tw.Shard(self.pool[:, 4:20], dims=("slot", "state")),
        }
        self.handle = client.attach(name, shards, versioned=False)

    def select(self, pages, slots):
        return self.handle.select("attention", page=pages) + self.handle.select(
            "mamba.*", slot=slots
        )


def test_attention_pages_and_mamba_slots_go_in_one_request(connect, unique, control):
    client = connect("gateway")
    prefill, decode = Hybrid(connect("trainer"), unique("p"), 1000), Hybrid(client, unique("d"), 0)
    expected = decode.pool.copy()

    def copy(read, written):
        prefill.pool += 1
        sides = prefill.select(*read), decode.select(*written)
        transfer = client.copy(*sides, tag="t", when_ready=True)
        prefill.handle.ready("t")
        decode.handle.arrival("t").wait(WAIT)
        expected[written[0]] = prefill.pool[read[0]]
        expected[written[1], :20] = prefill.pool[read[1], :20]
        assert np.array_equal(decode.pool, expected)
        assert transfer.wait(WAIT).bytes == 4 * (24 * len(read[0]) + 20 * len(read[1]))

    await_grant(control, decode.handle.name, lambda: copy(([], [5]), ([], [0])))
    with no_coordinator(control, decode.handle.name):
        copy(([1, 2], [3]), ([7, 6], [4]))
        copy(([4], []), ([1], []))
    with pytest.raises(tw.InputError, match="slot 8 is out of range"):
        client.copy(prefill.select([0], [1]), decode.select([2], [8])).wait(WAIT)
    with pytest.raises(tw.InputError, match="equally many parts, not 2 and 1"):
        client.copy(prefill.select([0], [1]), decode.handle.select(page=[2]))
    assert np.array_equal(decode.pool, expected)


@pytest.mark.parametrize(("asker", "dim"), [(0, 6), (1, 3000)])
def test_each_layer_goes_once_every_rank_has_it_ready(caches, control, asker, dim):
    prefill, decode = both = caches(layers=5, dim=dim)
    layers = ["layer.4", ["layer.0", "layer.3"], "layer.[1]", "layer.2"]

    def ask(read, written, layers=layers):
        sides = prefill.select(page=read), decode.select(page=written)
        return both[asker].client.copy(*sides, tag="t", when_ready=True, layers=layers)

    def whole():
        copy = ask([0], [0])
        prefill.ready("t")
        for each in (copy, *(handle.arrival("t") for handle in decode.handles)):
            each.wait(WAIT)

    # Through the coordinator, the layers wait for each other.
    copy = ask([1], [1])
    prefill.ready("t", layer=2)
    waits_for(copy, "has not said")
    decode.check()
    prefill.ready("t", layer=3)
    copy.wait(WAIT)
    await_grant(control, decode.name, whole)
    decode.expect(prefill, [0, 1], [0, 1])
    with no_coordinator(control, decode.name):
        copy, layer_bytes = ask([7, 3], [2, 8]), 2 * 4 * 3 * dim * 4
        prefill.handles[0].ready("t", layer=3)
        for layer, names in ((0, ["layer.4"]), (2, ["layer.0", "layer.3", "layer.1"])):
            written = copy.progress()[0] + layer_bytes * len(names)
            prefill.handles[1].ready("t", layer=layer)
            eventually(lambda written=written: copy.progress() == (written, 5 * layer_bytes))
            waits_for(copy, f"rank 1 of {prefill.name} has not said layer {layer + 1} of 't'")
            decode.expect(prefill, [7, 3], [2, 8], names)
            decode.check()
        prefill.handles[1].ready("t", layer=3)
        decode.handles[2].arrival("t").wait(WAIT)
        assert copy.wait(WAIT).bytes == 5 * layer_bytes
    decode.expect(prefill, [7, 3], [2, 8])
    for bad, words in (
        (layers[1:], "'layer.4' are selected, but in no"),
        (["layer.1", "*"], "more than"),
    ):
        with pytest.raises(tw.InputError, match=words):
            ask([5], [5], bad).wait(WAIT)
    decode.check()


def test_a_copy_is_not_done_until_its_empty_last_layer_is_ready(connect, unique, control):
    client = connect("trainer")
    prefill, decode = Hybrid(client, unique("p"), 1000), Hybrid(connect("gateway"), unique("d"), 0)

    def ask(pages, slots):
        sides = prefill.select(pages, slots), decode.select(pages, slots)
        return client.copy(*sides, tag="t", when_ready=True, layers=["attention", "mamba.*"])

    def finish(copy):
        prefill.handle.ready("t", layer=1)
        for each in (copy, decode.handle.arrival("t")):
            each.wait(WAIT)

    await_grant(control, decode.handle.name, lambda: finish(ask([0], [1])))
    with no_coordinator(control, decode.handle.name):
        copy = ask([2], [])
        prefill.handle.ready("t", layer=0)
        with pytest.raises(tw.WaitTimeoutError, match="has not said layer 1"):
            copy.wait(0.1)
        finish(copy)
        assert np.array_equal(decode.pool[2], prefill.pool[2])
        waits_for(ask([3], [4]), "has not said layer 0")


def test_layers_that_were_withdrawn_are_sent_again(caches, control):
    prefill, decode = caches()

    def ask():
        sides = prefill.select(page=[1]), decode.select(page=[2])
        return decode.client.copy(*sides, tag="t", when_ready=True, layers=list(decode.whole))

    def finish(copy):
        prefill.ready("t")
        for each in (copy, *(handle.arrival("t") for handle in decode.handles)):
            each.wait(WAIT)

    await_grant(control, decode.name, lambda: finish(ask()))
    copy = ask()
    prefill.ready("t", layer=0)
    eventually(lambda: copy.progress()[0] > 0)
    for handle in prefill.handles:
        handle.withdraw("t")
    prefill.whole["layer.0"][1] //= 2
    prefill.store()
    finish(copy)
    decode.expect(prefill, 1, 2)
    decode.check()


def test_sides_that_select_different_dimensions_have_no_form():
    source, destination = tw.Selection("p").select(page=[3, 1]), tw.Selection("d")

    def form(**dims):
        written = encode_selection(destination.select(**dims))
        return form_of(Copy(source=encode_selection(source), destinations=[written]))

    assert form(page=[0, 2]) is not None
    assert form(head=[0, 2]) is None
