"""The copy kernel by itself. The conformance suite runs it on every layout and cast."""

import re

import numpy as np
import pytest

from rigs import doubles
from rigs.gpu.machines import BEST, best_machine, on_doubles
from rigs.gpu.remote import Remote
from tensorway.backends.gpu.device.gpu import CudaDevice
from tensorway.backends.gpu.device.kernels import DeviceStream, compile_kernels, cubin_for
from tensorway.backends.kernel.table import ROW
from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.tensors.dtypes import DType
from tensorway.memory.cuda import DeviceBuffer
from tensorway.memory.cuda_driver import CudaError, driver

_gpus = {}


@pytest.fixture(scope="module", params=[BEST])
def best():
    machine = best_machine()
    with Remote(machine.environment) as remote:
        yield lambda function, *arguments: remote.call(function, machine.uuids[0], *arguments)


@pytest.fixture(scope="module")
def counted():
    with Remote(on_doubles().environment) as remote:
        yield lambda function, *arguments: remote.call(function, doubles.uuid_of(0), *arguments)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_nvrtc_builds_it_with_no_warning_or_spill(architecture):
    cubin, log = compile_kernels(architecture, "--ptxas-options=-v")
    assert cubin.startswith(b"\x7fELF") and "warning" not in log
    kernels = {f"tw_{name}_kernel" for name in ("copy", "measure", "checksum")}
    assert set(re.findall(r"function '(\w+)'", log)) == kernels
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}


def test_an_unknown_gpu_is_named():
    with pytest.raises(CudaError, match="sm_11"):
        compile_kernels("sm_11")


def damage_the_cache(_, folder):
    good = cubin_for("sm_90")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        builds = []
        built = type("Build", (), {"cubin": good})
        patch.setattr(
            f"{cubin_for.__module__}.compile_kernels", lambda _: builds.append(1) or built
        )
        assert cubin_for("sm_90") == cubin_for("sm_90") == good and len(builds) == 1
        (path,) = folder.glob("tensorway/*")
        path.write_bytes(path.read_bytes()[:-1])
        assert cubin_for("sm_90") == good and len(builds) == 2
        patch.setattr(driver(), "CUDA_VERSION", 1)
        assert cubin_for("sm_90") == good and len(builds) == 3


def test_a_build_is_kept_unless_it_is_damaged_or_another_cudas(counted, tmp_path):
    counted(damage_the_cache, tmp_path)


def launch(uuid, shape, types, source, destination, start, stop):
    """One row. A side is (address, strides in bytes)."""
    gpu = _gpus.get(uuid) or _gpus.setdefault(uuid, CudaDevice(uuid, RegisterSet(())))
    wire = min(types, key=lambda dtype: dtype.itemsize)
    row = np.zeros(1, ROW)
    for side, dtype in zip(("source", "destination", "wire"), (*types, wire), strict=True):
        row[f"{side}_type"], row[f"{side}_itemsize"] = dtype, dtype.itemsize
    row["source"], row["destination"], row["ndim"] = source[0], destination[0], len(shape)
    row["size"], row["dims"]["extent"] = np.prod(shape) * wire.itemsize, 1
    row["dims"][0, : len(shape)] = [*zip(shape, source[1], destination[1], strict=True)][::-1]
    stream = gpu.take_stream()
    table = gpu.upload(row, stream)
    gpu.copy.launch(stream.handle, DeviceStream(table.address, 1), start, stop)
    gpu.finish(stream)
    gpu.return_stream(stream)


def copy_views(uuid, shape, types, skews, gaps, cut=(0, 0)):
    """Rows with gaps between them, from and to any byte. `cut` elements are left at each end."""
    images, views = [], []
    for dtype, skew, gap in zip(types, skews, gaps, strict=True):
        pitch = shape[1] * dtype.itemsize + gap
        images.append(np.full(shape[0] * pitch + 32, 0x5A, np.uint8))
        views.append(np.ndarray(shape, dtype.numpy, images[-1], skew, (pitch, dtype.itemsize)))
    views[0][...] = np.random.default_rng(0).uniform(0, 200, shape)
    buffers = [DeviceBuffer.allocate(uuid, len(image)) for image in images]
    for buffer, image in zip(buffers, images, strict=True):
        buffer.write(0, image)
    sides = [(b.address + s, v.strides) for b, s, v in zip(buffers, skews, views, strict=True)]
    first, last, width = cut[0], views[0].size - cut[1], min(t.itemsize for t in types)
    launch(uuid, shape, types, *sides, first * width, last * width)
    views[1].flat[first:last] = views[0].astype(types[1].numpy).flat[first:last]
    np.testing.assert_array_equal(buffers[1].read(0, len(images[1])), images[1])


def copy_at_random(uuid, types):
    rng = np.random.default_rng(types)
    for _ in range(60):
        shape = (rng.integers(1, 40), rng.choice([1, 3, 8, 24, 32, 129, 256, 1000]))
        skews, gaps = rng.choice([0, 0, 0, 1, 2, 4, 8, 16], (2, 2)).tolist()
        cut = rng.integers(0, shape[0] * shape[1] // 3 + 1, 2).tolist()
        copy_views(uuid, shape, types, skews, gaps, cut)


@pytest.mark.parametrize(
    "names",
    [
        ("uint8", "uint8"),
        ("int16", "int16"),
        ("float64", "float64"),
        ("float32", "bfloat16"),
        ("float16", "float32"),
        ("float32", "float64"),
    ],
    ids=" to ".join,
)
def test_any_alignment_and_range_matches_numpy(best, names):
    best(copy_at_random, tuple(map(DType.named, names)))


def count_accesses(uuid, *arguments):
    before = doubles.counters()
    copy_views(uuid, *arguments)
    return [
        doubles.counters()[name] - before[name] for name in ("wide_accesses", "narrow_accesses")
    ]


def test_accesses_are_16_bytes_where_alignment_allows(counted):
    shape, same, narrowing = (64, 512), (DType.bfloat16,) * 2, (DType.float32, DType.bfloat16)
    assert counted(count_accesses, shape, same, (0, 16), (48, 0)) == [2 * 4096, 0]
    assert counted(count_accesses, shape, same, (0, 8), (48, 0)) == [0, 2 * 8192]
    assert counted(count_accesses, shape, narrowing, (0, 0), (0, 0)) == [8192, 8192]
    wide, narrow = counted(count_accesses, shape, same, (0, 0), (0, 0), (1, 0))
    assert wide > 8000 and narrow < 200


def copy_far_apart(uuid):
    """The last 4 KiB of a stream of 6 GiB, whose rows all read one row and overlap as they land."""
    rows, width, pitch = 3 << 19, 4096, 3072
    values = np.random.default_rng(0).integers(0, 256, width, np.uint8)
    source, destination = (DeviceBuffer.allocate(uuid, n) for n in (width, rows * pitch + width))
    source.write(0, values)
    sides = (source.address, (0, 1)), (destination.address, (pitch, 1))
    launch(uuid, (rows, width), (DType.uint8,) * 2, *sides, (rows - 1) * width, rows * width)
    assert (rows - 1) * pitch > 1 << 32
    np.testing.assert_array_equal(destination.read((rows - 1) * pitch, width), values)


def test_positions_and_offsets_past_4_gib(best):
    best(copy_far_apart)
