"""The host kernel's arithmetic for every 16-bit value, with and without vector instructions."""

import numpy as np
import pytest

from rigs.conformance.harness import Cluster, HostPlatform
from rigs.conformance.quantizing import QuantizingScene, in_format
from rigs.conformance.tensors import split
from rigs.quantized import BFLOAT16, BLOCKS, FP8, quantize, varied
from tensorway.backends.kernel import _native
from tensorway.core.tensors.dtypes import DType


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster(HostPlatform())
    yield cluster
    cluster.close()


@pytest.fixture(params=[True, False], ids=["vectors", "plain"])
def vectors(request):
    _native.use_vectors(request.param)
    yield
    _native.use_vectors(True)


def copy(cluster, wholes, format, dim=None):
    shapes = {name: whole.shape for name, whole in wholes.items()}
    dtypes = {name: DType.of(whole.dtype) for name, whole in wholes.items()}
    source = split(cluster, "from", "a0 a1 a0" if dim is not None else "a0", shapes, dim, dtypes)
    destination = in_format(split(cluster, "to", "a1", shapes), format)
    QuantizingScene(cluster, source, destination, wholes).run_and_check()
    cluster.clear()


@pytest.mark.parametrize("format", BLOCKS)
def test_every_value_as_the_largest_and_beside_larger_ones(cluster, vectors, format):
    every, random = np.arange(1 << 16, dtype=np.uint16), np.random.default_rng(0)
    largest = np.repeat(every[: 1 << 15 : 1 if BLOCKS[format][0] == 1 else 257, None], 32, axis=1)
    beside = (largest - random.integers(0, 3000, largest.shape).clip(0, largest)).astype(np.uint16)
    beside[:, 0] = largest[:, 0]
    beside |= random.integers(0, 2, beside.shape, np.uint16) << 15
    if BLOCKS[format][0] > 1:
        beside = np.tile(beside, 4).reshape(1, -1)
    kinds = {"bfloat16": BFLOAT16, "float16": np.float16}
    wholes = {name: beside.view(kind) for name, kind in kinds.items()}
    wholes |= {f"every {name}": every.view(kind).reshape(8, -1) for name, kind in kinds.items()}
    copy(cluster, wholes, format)


@pytest.mark.parametrize(("format", "shape"), [("fp8-block", (70, 33_000)), ("mxfp8", (260, 8300))])
def test_more_blocks_and_elements_than_are_measured_at_once(cluster, format, shape):
    copy(cluster, {"w": varied(0, shape)}, format)


def test_the_oracle_on_values_worked_out_by_hand():
    row = np.array([[7, 3.5, -0.0, 0.1]], np.float32)
    codes, scales = quantize(row, "fp8-block")
    # bfloat16 makes 0.1 a little larger, and 6.406 lies between the codes 6 and 6.5.
    assert (codes.astype(float).tolist(), scales.tolist()) == ([[448, 224, 0, 6.5]], [[2**-6]])
    codes, scales = quantize(row * 2, "int8-channel")
    assert codes.tolist() == [[127, 64, 0, 2]] and scales[0, 0] == np.float32(14) / 127
    codes, scales = quantize(row + 0.5, "mxfp8")
    assert (codes[0, 0], scales.tolist()) == (FP8(240), [[122]])
