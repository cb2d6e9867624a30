"""The helpers for fused buffers and other names, against slices worked out by hand."""

import numpy as np
import pytest
import torch

import tensorway as tw
from tensorway.adapters import fused, fused_qkv, padded, rename, split, stacked


@pytest.fixture(params=["numpy", "torch"])
def zeros(request):
    if request.param == "numpy":
        return lambda *shape: np.zeros(shape, np.float32)
    return lambda *shape: torch.nn.Parameter(torch.zeros(shape))


@pytest.fixture
def reshard(connect, unique):
    """Copies between two sets, each given as a list of its ranks' tensors."""
    client, numbers = connect("trainer"), iter(range(100))

    def attach(ranks):
        name = unique(f"set{next(numbers)}")
        return [
            client.attach(name, tensors, rank=rank, world_size=len(ranks))
            for rank, tensors in enumerate(ranks)
        ]

    def reshard(sources, destinations):
        writers, readers = attach(sources), attach(destinations)
        for writer in writers:
            with writer.write(1):
                pass
        client.copy(writers[0], readers[0]).wait(30)
        for each in writers + readers:
            each.close()

    return reshard


def counting(first, *shape):
    return np.arange(first, first + np.prod(shape), dtype=np.float32).reshape(shape)


def values(buffers):
    return [buffer.flatten().tolist() for buffer in buffers]


def test_gate_and_up_are_split_apart_not_as_one(reshard, zeros):
    sizes, buffers = {"gate": 4, "up": 4}, [zeros(4, 1), zeros(4, 1)]
    halves = [fused(each, sizes, rank=rank, world_size=2) for rank, each in enumerate(buffers)]
    reshard([fused(counting(0, 8, 1), sizes)], halves)
    assert values(buffers) == [[0, 1, 4, 5], [2, 3, 6, 7]]


@pytest.mark.parametrize(
    ("kv_heads", "interleaved", "expected"),
    [
        (2, False, [[0, 1, 2, 3, 10, 11, 20, 21], [4, 5, 6, 7, 12, 13, 22, 23]]),
        (2, True, [[0, 1, 2, 3, 10, 11, 20, 21, 4, 5, 6, 7, 12, 13, 22, 23]]),
        (2, False, [[0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12, 13, 20, 21, 22, 23]]),
        (1, True, [[0, 1, 2, 3, 10, 11, 20, 21], [4, 5, 6, 7, 10, 11, 20, 21]]),
        (
            2,
            False,
            [
                [0, 1, 10, 11, 20, 21],
                [2, 3, 10, 11, 20, 21],
                [4, 5, 12, 13, 22, 23],
                [6, 7, 12, 13, 22, 23],
            ],
        ),
    ],
)
def test_grouped_heads_there_and_back(reshard, zeros, kv_heads, interleaved, expected):
    rows = 2 * kv_heads
    plain = {"q": counting(0, 1, 8), "k": counting(10, 1, rows), "v": counting(20, 1, rows)}
    buffers = [zeros(1, len(each)) for each in expected]
    shape = {"heads": 4, "kv_heads": kv_heads, "dim": -1, "interleaved": interleaved}
    ranks = [
        fused_qkv(buffer, ["q", "k", "v"], rank=rank, world_size=len(buffers), **shape)
        for rank, buffer in enumerate(buffers)
    ]
    reshard([plain], ranks)
    assert values(buffers) == expected
    back = {name: np.zeros_like(each) for name, each in plain.items()}
    reshard(ranks, [back])
    assert values(back.values()) == values(plain.values())


def test_padding_is_left_alone(reshard, zeros):
    buffers = [zeros(3, 1) for _ in range(3)]
    ranks = [{"w": padded(each, 4, rank=rank)} for rank, each in enumerate(buffers)]
    reshard([{"w": padded(counting(1, 6, 1), 4)}], ranks)
    assert values(buffers) == [[1, 2, 3], [4, 0, 0], [0, 0, 0]]


def test_rows_to_uneven_columns(reshard, zeros):
    whole, buffers = counting(0, 2, 4), [zeros(2, 2), zeros(2, 2), zeros(2, 0)]
    rows = [{"w": split(whole[rank : rank + 1], rank=rank, world_size=2)} for rank in range(2)]
    columns = [
        {"w": split(each, dim=1, rank=rank, world_size=3, size=4)}
        for rank, each in enumerate(buffers)
    ]
    reshard(rows, columns)
    assert values(buffers) == [[0, 1, 4, 5], [2, 3, 6, 7], []]


def experts(stack, numbers, **parallel):
    tensors = {}
    for name, expert in stacked(stack, [f"expert{number}" for number in numbers]).items():
        tensors |= fused(expert, {f"{name}.gate": 2, f"{name}.up": 2}, **parallel)
    return tensors


def test_a_sharded_stack_of_fused_experts(reshard, zeros):
    whole, buffers = counting(0, 3, 4, 1), [zeros(2, 2, 1), zeros(2, 2, 1)]
    held = [tw.Shard(whole[:1], whole.shape), tw.Shard(whole[1:], whole.shape, (1, 0, 0))]
    ranks = [experts(each, [2, 0], rank=rank, world_size=2) for rank, each in enumerate(buffers)]
    reshard([experts(shard, range(3)) for shard in held], ranks)
    assert values(buffers) == [[8, 10, 0, 2], [9, 11, 1, 3]]


def test_a_fused_buffer_that_was_sharded_as_if_it_were_plain(reshard, zeros):
    whole, plain = counting(0, 6), {"gate": zeros(3), "up": zeros(3)}
    held = [tw.Shard(whole[at : at + 2], (6,), (at,)) for at in (0, 2, 4)]
    reshard([fused(shard, {"gate": 3, "up": 3}) for shard in held], [plain])
    assert values(plain.values()) == [[0, 1, 2], [3, 4, 5]]


def test_cupy_views_are_made_without_touching_the_gpu():
    cupy = pytest.importorskip("cupy")
    memory = cupy.cuda.UnownedMemory(4096, 2 * 4 * 3 * 4, None, device_id=0)
    stack = cupy.ndarray((2, 4, 3), np.float32, cupy.cuda.MemoryPointer(memory, 0))
    (up,) = experts(stack, [0, 1])["expert1.up"]
    assert (up.data.data.ptr, up.data.shape, up.shape) == (4096 + 6 * 3 * 4, (2, 3), (2, 3))


def test_rules_apply_in_order_and_none_leaves_out():
    tensors = {"model.h.0.wq": 1, "model.h.10.wq": 2, "value_head": 3, "norm": 4}
    rules = {r"^model\.": "", r"^h\.(\d+)\.wq": r"layers.\1.q", "value_head": None}
    assert rename(tensors, rules) == {"layers.0.q": 1, "layers.10.q": 2, "norm": 4}
    assert rename({"a": 1}, str.upper) == {"A": 1}


def test_a_renamed_module_is_still_followed():
    layer = torch.nn.Linear(2, 2, bias=False)
    renamed = rename(layer, {"weight": "w"})
    layer.weight = torch.nn.Parameter(torch.ones(2, 2))
    assert list(renamed()) == ["w"] and renamed()["w"] is layer.weight


ROWS, QKV = np.zeros((6, 2)), ["q", "k", "v"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: rename({"a": 1}, {"b": "c"}), "no name matches 'b'"),
        (lambda: rename({"a": 1, "b": 2}, {"a": "b"}), "'a' and 'b' would both be called 'b'"),
        (lambda: rename({"a": 1}, {"*.a": "b"}), r"rule '\*.a'"),
        (lambda: fused(ROWS, {"a": 6, "b": 6}), "holds 12 of .* has 6"),
        (lambda: fused(ROWS, {"a": 6}, dim=2), "no dimension 2"),
        (lambda: split(ROWS, rank=2, world_size=2), "no rank 2"),
        (lambda: split(ROWS, rank=1, world_size=2, size=11), "holds 5 of"),
        (lambda: fused_qkv(ROWS, QKV, heads=2, kv_heads=1), "is not 2 query heads"),
        (lambda: fused_qkv(ROWS, QKV, heads=9, kv_heads=3, world_size=2), "evenly over 2"),
        (lambda: fused_qkv(ROWS, QKV, heads=4, kv_heads=3), "cannot be grouped"),
        (lambda: fused_qkv(ROWS, "qkv", heads=1, kv_heads=1), "names must be"),
        (lambda: stacked(ROWS, ["a", "b"]), "needs 6 different names"),
        (lambda: padded(ROWS, 0), "size must be at least 1"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(tw.InputError, match=cause):
        call()
