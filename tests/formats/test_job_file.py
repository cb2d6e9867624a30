import random
from itertools import product

import numpy as np
import pytest
import torch

from tensorway.core.cluster.topology import Device, Node, Topology
from tensorway.core.errors import InputError
from tensorway.core.plans.problem import Hints
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import CASTABLE, DType
from tensorway.formats.boxes import blocks, uncovered
from tensorway.formats.config.job import load_job
from tensorway.formats.config.job_sets import check_saves_apart, expand, lay_out
from tensorway.formats.pattern import fill_pattern

DEVICES = tuple(Device(f"cpu:{n}") for n in range(6))
TOPOLOGY = Topology((Node("a", DEVICES), Node("s-1", DEVICES[:2]), Node("s-2", DEVICES[:1])))
JOB = """\
source:
  name: src
  devices: [a/cpu:0, a/cpu:1]
  tensors:
    l.weight: {shape: [5, 7], dtype: float32}
    n.weight: {shape: [3], dtype: bf16}
    step: {shape: [], dtype: int64}
  layout: {"*": 0}
destinations:
  - name: dst
    devices: [s-1/cpu:0, s-1/cpu:1]
    layout: {"*.weight": 1, "n.*": 0}
    dtype: float16
    save: out
"""


@pytest.fixture
def resolve(tmp_path):
    def resolve(text):
        (tmp_path / "job.yaml").write_text(text)
        job = load_job(tmp_path / "job.yaml")
        sets = expand(job, TOPOLOGY)
        check_saves_apart(sets, one_disk=False)
        return job, sets, lay_out(sets, job.source.tensors)

    return resolve


def test_the_first_rule_that_applies_wins(resolve):
    *_, layouts = resolve(JOB)
    held = {name: (h.dtype, h.boxes[0]) for name, h in layouts["dst"].ranks[1].items()}
    assert held == {
        "l.weight": (DType.float16, Box((0, 4), (5, 3))),
        "n.weight": (DType.float16, Box((2,), (1,))),
        "step": (DType.int64, Box((), ())),
    }


def chunk(tensor, count, dim, index):
    if dim == "replicate":
        return tensor
    pieces = tensor.chunk(count, dim)
    return pieces[index] if index < len(pieces) else tensor.narrow(dim, 0, 0)


@pytest.mark.parametrize("placement", list(product([0, 1, "replicate"], [0, -1, "replicate"])))
def test_meshes_cut_as_torch_chunk_does(resolve, placement):
    shapes = {f"t{r}x{c}": (r, c) for r, c in product([0, 1, 4, 7, 12], [1, 5])}
    tensors = {name: {"shape": list(shape), "dtype": "int64"} for name, shape in shapes.items()}
    mesh = [[f"a/cpu:{row * 3 + column}" for column in range(3)] for row in range(2)]
    source = {"name": "s", "devices": mesh, "tensors": tensors, "layout": {"*": list(placement)}}
    *_, layouts = resolve(str({"source": source, "destinations": [{"name": "d"}]}))
    for number, rank in enumerate(layouts["s"].ranks):
        assert str(layouts["s"].devices[number]) == f"a/cpu:{number}"
        for name, holding in rank.items():
            whole = torch.arange(np.prod(shapes[name])).reshape(shapes[name])
            expected = chunk(
                chunk(whole, 2, placement[0], number // 3), 3, placement[1], number % 3
            )
            assert torch.equal(whole[holding.boxes[0].slices], expected)


def test_fan_out(resolve):
    text = JOB.replace("devices: [s-1/cpu:0, s-1/cpu:1]", "nodes: s-*")
    _, sets, _ = resolve(text.replace("save: out", "save: out/{node}"))
    assert [(s.name, [*map(str, s.devices)], s.save) for s in sets[1:]] == [
        ("dst-s-1", ["s-1/cpu:0", "s-1/cpu:1"], "out/s-1"),
        ("dst-s-2", ["s-2/cpu:0"], "out/s-2"),
    ]


@pytest.mark.parametrize("quote", "'\"")
def test_a_no_break_space_is_kept_only_between_quotes(resolve, quote):
    text = JOB.replace("name: dst", "name: é 😀").replace(": out", f": &to {quote}my out {quote}")
    _, sets, _ = resolve(text.replace(" ", "\xa0"))
    assert (sets[1].name, sets[1].save) == ("é 😀", "my\xa0out\xa0")


def test_hints(resolve):
    job, *_ = resolve(JOB + "hints: {forbid_relays: a, max_paths: 2, chunk_size: 1MiB}")
    assert job.hints == Hints(forbid_relays=("a",), max_paths=2, chunk_size=1 << 20)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"n.*"', '"m.*"', r":12: .*the glob 'm\.\*' matches no tensor"),
        ('{"*": 0}', "{*: 0}", ":8: .*needs quotes"),
        ('"*.weight": 1', "*.weight: 1", ":12: .*needs quotes"),
        ('"*": 0', '"*": rows', ":8: .*unknown placement 'rows'"),
        ('"*": 0', '"*": [0, 1]', ":8: .*one entry per mesh axis"),
        ("[a/cpu:0, a/cpu:1]", "[[a/cpu:0, a/cpu:1], [a/cpu:2]]", ":3: .*same length"),
        ("[a/cpu:0, a/cpu:1]", "[]", ":3: .*cannot be empty"),
        ("a/cpu:1", "b/cpu:1", ":3: source.devices: unknown node 'b'"),
        ("a/cpu:1", "a/cpu:9", ":3: source.devices: unknown device 'a/cpu:9'"),
        ("a/cpu:1", "cpu:1", ":3: .*NODE/cpu:N"),
        ("name: dst", "name: src", ":10: .*two sets named 'src'"),
        ("dtype: float16", "dtype: int8", ":13: .*cannot cast to int8"),
        ("dtype: float16", "dtype: int32", ":13: .*cannot cast to int32, only to float16"),
        ("dtype: float16", "dtype: FP8", ":13: .*use the key 'quantize'"),
        ("dtype: float16", 'dtype: [{"*": f16}]', ":13: .*or a mapping like .*not a list"),
        ("dtype: float16", "quantize: [mxfp8]", ":13: .*write fp8-block, or a mapping"),
        ("dtype: float16", 'dtype: {"m.*": keep}', r":13: .*'m\.\*' matches no tensor"),
        ("dtype: float16", "dtype: {step: float16}", ":13: .*only 'int64', which cannot be cast"),
        ("dtype: float16", 'dtype: {"*": f16, "n.*": keep}', r':13: .*put this before "\*"'),
        ("dtype: float16", 'dtype: {"n.*": }', ":13: .*expected text, not nothing"),
        ("float32", "float33", ":5: .*unknown dtype 'float33'"),
        ("[5, 7]", "[5, -7]", ":5: .*at least 0"),
        ("[5, 7]", "[99999999999, 99999999999]", ":5: .*MAX_TENSOR_BYTES"),
        ("save: out", "saev: out", ":14: .*did you mean 'save'"),
        ("save: out", "save_model: out", ":14: .*config_from"),
        ("save: out", "save: out/{node}", ":14: .*only with 'nodes'"),
        ("  tensors:", "  load: x\n  tensors:", ":1: .*either 'load' or 'tensors'"),
        ("    devices: [s-1/cpu:0, s-1/cpu:1]\n", "", ":10: .*'devices' is missing"),
        ("devices: [s-1/cpu:0, s-1/cpu:1]", "nodes: t-*", r":11: .*'t-\*' matches no node"),
        ("save: out", "save: o\n  - {name: b, devices: s-1/cpu:0, save: ./o}", ":15: .*of 'dst'"),
    ],
)
def test_mistakes_name_their_place(resolve, old, new, message):
    with pytest.raises(InputError, match=f"job.yaml{message}"):
        resolve(JOB.replace(old, new))


def random_box(chance, shape):
    offset = tuple(chance.randint(0, n // 2) for n in shape)
    return Box(
        offset, tuple(chance.randint(0, n - at) for n, at in zip(shape, offset, strict=True))
    )


def test_box_arithmetic_agrees_with_numpy():
    chance = random.Random(3)
    for _ in range(500):
        shape = tuple(chance.randint(1, 6) for _ in range(chance.randint(0, 3)))
        whole = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        box, most = random_box(chance, shape), chance.randint(1, 12)
        parts = [whole[block.slices].ravel().tolist() for block in blocks(box, most)]
        assert [x for part in parts for x in part] == whole[box.slices].ravel().tolist()
        assert all(len(part) <= most for part in parts)

        covers = [random_box(chance, shape) for _ in range(chance.randint(0, 9))]
        held = np.zeros(shape, bool)
        for cover in covers:
            held[cover.slices] = True
        missing = uncovered(box, covers)
        assert (missing is None) == held[box.slices].all()
        assert missing is None or (box.contains(missing) and not held[missing.slices].any())


def pattern(name, dtype, shape, box):
    out = np.empty(box.extent, f"u{dtype.itemsize}")
    fill_pattern(name, dtype, shape, box, out)
    return out


@pytest.mark.parametrize("dtype", DType)
def test_the_pattern_depends_on_name_and_position_alone(dtype):
    shape, part = (300, 256), Box((7, 100), (290, 31))
    whole = pattern("w", dtype, shape, Box.whole(shape))
    assert np.array_equal(pattern("w", dtype, shape, part), whole[part.slices])
    assert len({row.tobytes() for row in whole}) == 300
    assert len({column.tobytes() for column in whole.T}) == 256
    assert not np.array_equal(pattern("v", dtype, shape, part), whole[part.slices])
    assert np.isfinite(whole.view(dtype.numpy)).all()
    if dtype in CASTABLE:
        assert len(np.unique(whole.view(dtype.numpy).astype(np.float16))) > 1000
