"""The copy kernel and its tables, against NumPy's views and torch's casts."""

import mmap
import random
from itertools import permutations

import numpy as np
import pytest

from rigs.conformance.harness import any_way
from rigs.conformance.tensors import hard_floats, torch_cast
from tensorway.backends.kernel import _native
from tensorway.backends.kernel.build import MappedRank, StageMemory, build_table
from tensorway.backends.kernel.checksum import checksum
from tensorway.backends.kernel.stream import HostStream
from tensorway.backends.kernel.table import ROW
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_DIMS
from tensorway.core.plans.program import STAGE, STEP, Binding, NodePlan, PieceTable, Program, Role
from tensorway.core.plans.run import Picks
from tensorway.core.system import linux
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import CASTABLE, DType
from tensorway.core.tensors.layout import Holding, RankLayout
from tensorway.core.tensors.memory_map import MemoryMap, Segment
from tensorway.core.tensors.region import Region

WHOLE = Picks()


@pytest.fixture(autouse=True, params=["vectors", "plain"])
def instructions(request):
    wanted = request.param == "vectors"
    if _native.use_vectors(wanted) != wanted:
        pytest.skip("this processor has no AVX2")
    yield
    _native.use_vectors(True)


def padded(values, fill):
    return np.array([[*values, *[fill] * (MAX_DIMS - len(values))]], np.int64)


def mapped(array, dims):
    holding = Holding(DType.of(array.dtype), array.shape, (Box.whole(array.shape),), dims)
    memory = MemoryMap(
        (Segment(0),), np.zeros(1, np.int32), np.zeros(1, np.int64), padded(array.strides, 0)
    )
    return MappedRank(RankLayout.of({"w": holding}), memory, [array.ctypes.data])


def table_of(source, destination, wire=None, box=None, picks=(WHOLE, WHOLE)):
    dims = tuple("abcdefgh"[: source.ndim])
    box = box or Box.whole(source.shape)
    pieces = PieceTable(
        np.zeros(1, np.int32),
        np.array([wire or DType.of(source.dtype)], np.uint8),
        padded(box.offset, 0),
        padded(box.extent, 1),
        np.ones(1, np.int64),
        (dims,),
        np.zeros((1, 2), np.int64),
    )
    binding = Binding("set", 0, False, np.zeros(1, np.int32))
    stages = np.array([(0, Role.SOURCE, 0, 0, 0, 1, 0, 0, 8)], STAGE)
    program = Program(DeviceId("n", "cpu:0"), (binding,), stages, np.zeros(0, STEP), (), ())
    arrays = zip((source, destination), picks, strict=True)
    sides = [StageMemory(0, 0, mapped(array, dims), own) for array, own in arrays]
    return build_table(NodePlan(pieces, (program,)), *sides)


def cast(values, dtype, wire=None, step=1):
    result = np.zeros(len(values) * step, dtype.numpy)[::step]
    table = table_of(values, result, wire or dtype)
    assert HostStream(table, WHOLE, WHOLE).copy(0, table.size) == result.nbytes
    return result


def bits(array):
    return array.view(f"u{array.itemsize}")


def strided(rng, shape, itemsize, memory):
    """Not even aligned."""
    strides = [stride * itemsize for stride in any_way(rng)(shape, itemsize)[0]]
    first = rng.randrange(64) - sum(
        min(0, (n - 1) * s) for n, s in zip(shape, strides, strict=True)
    )
    return lambda over=memory: np.ndarray(shape, f"u{itemsize}", over, first, strides)


def test_the_table_is_laid_out_as_the_header_says():
    assert ROW.itemsize == _native.ROW_SIZE


@pytest.mark.parametrize("mode", ["copy", "bypass the cache", "pack and unpack"])
def test_random_views_in_random_ranges(mode):
    rng = random.Random(mode)
    noise = np.frombuffer(rng.randbytes(1 << 20), np.uint8)
    for _ in range(150):
        shape = [rng.choice([1, 2, 3, 7]) for _ in range(rng.randint(0, 2))]
        shape += [rng.choice([1, 5, 33, 64, 150]) for _ in range(rng.randint(0, 1))]
        itemsize, memory, expected = rng.choice([1, 2, 4, 8]), noise * 0, noise * 0
        source, view = strided(rng, shape, itemsize, noise)(), strided(rng, shape, itemsize, memory)
        stream = HostStream(table_of(source, view()), WHOLE, WHOLE)
        cuts = sorted([0, source.size, *(rng.randint(0, source.size) for _ in range(3))])
        for start, stop in zip(
            np.multiply(cuts, itemsize), np.multiply(cuts[1:], itemsize), strict=False
        ):
            if mode == "pack and unpack":
                packed = np.zeros(stop - start + 1, np.uint8)
                stream.pack(start, stop, packed.ctypes.data)
                assert packed.tobytes() == source.tobytes()[start:stop] + b"\0"
                stream.unpack(start, stop, packed.ctypes.data)
            else:
                assert stream.copy(start, stop, mode == "bypass the cache") == stop - start
        view(expected)[...] = source
        assert np.array_equal(memory, expected)


@pytest.mark.parametrize("bypass_cache", [False, True])
@pytest.mark.parametrize("gap", [0, 1])
def test_runs_of_every_length_at_every_alignment(bypass_cache, gap):
    noise = np.random.default_rng(0).integers(1, 256, (600, 200), np.uint8)
    for length in range(2, 200):
        memory, expected = np.zeros((2, 600 * (length + gap) + 64), np.uint8)
        view, wanted = (
            np.ndarray((600, length), np.uint8, each, length % 64, (length + gap, 1))
            for each in (memory, expected)
        )
        wanted[...] = noise[:, :length]
        HostStream(table_of(noise[:, :length], view), WHOLE, WHOLE).copy(0, view.size, bypass_cache)
        assert np.array_equal(memory, expected), length


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize(
    ("source", "destination"), list(permutations(sorted(CASTABLE), 2)), ids=str
)
def test_casts_give_the_bits_that_torch_gives(source, destination, step):
    values = hard_floats(source)[::-1] if step == 2 else hard_floats(source)
    expected = torch_cast(values, destination)
    assert np.array_equal(bits(cast(values, destination, step=step)), bits(expected))


@pytest.mark.parametrize(
    ("source", "destination"), list(permutations(sorted(CASTABLE), 2)), ids=str
)
def test_nans_stay_nans_and_widening_is_undone_exactly(source, destination):
    rng = np.random.default_rng(0)
    infinity = bits(np.array([np.inf], source.numpy))
    payloads = np.left_shift(1, np.arange(8 * source.itemsize - 1)).astype(infinity.dtype)
    noise = np.frombuffer(rng.bytes(source.itemsize << 18), infinity.dtype)
    values = np.concatenate([noise, noise[:999] | infinity, payloads | infinity]).view(source.numpy)
    result = cast(values, destination)
    with np.errstate(invalid="ignore"):
        assert np.array_equal(np.isnan(result), np.isnan(values))
    assert np.array_equal(np.signbit(result), np.signbit(values))
    if destination.itemsize > source.itemsize:
        assert np.array_equal(bits(cast(result, source)), bits(values))


@pytest.mark.parametrize("destination", [DType.float32, DType.float64, DType.float16])
def test_a_direct_copy_goes_through_the_wire_dtype(destination):
    values = hard_floats(DType.float32)
    expected = torch_cast(torch_cast(values, DType.bfloat16), destination)
    assert np.array_equal(bits(cast(values, destination, DType.bfloat16)), bits(expected))


def test_dimensions_merge_only_where_both_sides_allow():
    whole, wider = np.zeros((4, 1, 5, 6), np.int16), np.zeros((4, 1, 5, 12), np.int16)
    (row,) = table_of(whole, whole).rows
    assert (row["ndim"], row["dims"][0].item()) == (1, (120, 2, 2))
    (row,) = table_of(whole, wider[..., :6]).rows
    assert (row["ndim"], row["dims"][:2].tolist()) == (2, [(6, 2, 2), (20, 12, 24)])


@pytest.mark.parametrize("shape", [(30, 6), (30, 3, 40), (30, 2, 3, 5)])
def test_pages_in_ranges_that_cut_them(shape):
    rng = np.random.default_rng(0)
    source = rng.integers(1, 99, [*shape[:-1], 2 * shape[-1]], np.int64)[..., : shape[-1]]
    destination, expected = np.zeros((2, *shape), np.int64)
    reads, writes = rng.integers(0, 30, 20), rng.permutation(30)[:20]
    picks = [Picks({}, ("a",), pages[:, None]) for pages in (reads, writes)]
    box = Box.whole((1, *shape[1:]))
    table = table_of(source, destination, box=box, picks=picks)
    stream, size = HostStream(table, *picks), table.size * 20
    for start in range(0, size, step := 3 * table.size + 8):
        stream.copy(start, min(start + step, size))
    expected[writes] = source[reads]
    assert np.array_equal(destination, expected)
    with pytest.raises(InputError, match="index 30 is outside dimension 'a'"):
        HostStream(table, picks[0], Picks({}, ("a",), np.full((20, 1), 30)))


@pytest.mark.parametrize(("start", "stop"), [(-4, 4), (0, 44), (8, 4), (1, 8), (0, 6)])
def test_a_range_outside_the_stream_or_inside_an_element_is_refused(start, stop):
    array = np.zeros(10, np.int32)
    with pytest.raises(ValueError, match="not whole elements"):
        HostStream(table_of(array, array), WHOLE, WHOLE).copy(start, stop)


def test_offsets_and_positions_beyond_4_gib():
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | linux.MAP_NORESERVE
    row = (1 << 32) + 24
    memories = [np.frombuffer(mmap.mmap(-1, 2 * row + 8, flags), np.uint8) for _ in range(2)]
    source = np.ndarray((2, row), np.uint8, memories[0], 0, (row + 8, 1))
    destination = np.ndarray((2, row), np.uint8, memories[1], row, (-row, 1))
    source[0, -16:], source[1, :16], source[1, -16:] = np.arange(1, 49).reshape(3, 16)
    stream = HostStream(table_of(source, destination), WHOLE, WHOLE)
    stream.copy(row - 16, row + 16)
    stream.copy(2 * row - 16, 2 * row)
    copied = [*destination[0, -16:], *destination[1, :16], *destination[1, -16:]]
    assert copied == list(range(1, 49))


def test_checksums_tell_apart_indices_that_agree_in_32_bits():
    values, shape = np.arange(16, dtype=np.uint8), (1 << 33,)
    holding = Holding(DType.uint8, shape, (Box.whole(shape),))
    regions = [Region("w", 0, Box((at,), (16,)), DType.uint8) for at in (0, 1 << 32)]
    assert len({checksum(each, holding, values.ctypes.data, [1]) for each in regions}) == 2
