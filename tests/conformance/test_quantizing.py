"""A backend's codes and scales are those of the whole tensor, however the source is cut."""

import random

import ml_dtypes
import numpy as np
import pytest

from rigs.conformance.harness import any_way
from rigs.conformance.quantizing import QuantizingScene, answer, in_format
from rigs.conformance.tensors import held, split
from rigs.quantized import BLOCKS, varied
from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.region import Region

RELAYS = {"a": "ac", "c": "ac cd", "d": "cd db", "b": "db"}


def scene(cluster, wholes, format, source_boxes, to, scales=None, dims=((), ()), **options):
    """The source has a rank on a0 and one on a1. The destination is one rank on each of `to`."""
    shapes = {name: whole.shape for name, whole in wholes.items()}
    dtypes = {name: DType.of(whole.dtype) for name, whole in wholes.items()}
    source = held(cluster, "from", "a0 a1", shapes, source_boxes, dtypes, dims[0])
    turned = {name: shape[:: -1 if dims[1] else 1] for name, shape in shapes.items()}

    def halves(tensor, shape, rank):
        columns = [(0, 128), (128, shape[1] - 128)] if " " in to else [(0, shape[1])]
        return [((0, columns[rank][0]), (shape[0], columns[rank][1]))]

    destination = in_format(held(cluster, "to", to, turned, halves, dims=dims[1]), format, scales)
    return QuantizingScene(cluster, source, destination, wholes, **options)


def checkered(row, column):
    """Cuts each tensor in four. A rank has two opposite corners, which may share a block."""

    def boxes(tensor, shape, rank):
        rows, columns = (
            [(0, row), (row, shape[0] - row)],
            [(0, column), (column, shape[1] - column)],
        )
        return [tuple(zip(rows[n], columns[n ^ rank], strict=True)) for n in range(2)]

    return boxes


@pytest.mark.parametrize("format", BLOCKS)
def test_shards_that_cut_every_block_from_any_float(cluster, format):
    wholes = {"w": varied(1, (131, 200)), "x": varied(2, (131, 200))}
    wholes |= {kind: varied(3, (40, 136), kind) for kind in ("float16", "float32", "float64")}
    scene(cluster, wholes, format, checkered(37, 72), "b0 a0").run_and_check()


@pytest.mark.parametrize("format", BLOCKS)
def test_any_strides_in_small_chunks_through_relays(cluster, format):
    rng = random.Random(format)
    wholes = {"w": varied(4, (9, 150)), "x": varied(5, (5, 135), np.float32)}
    topology = cluster.topology(RegisterSet.uniform(1, 4096), **RELAYS)
    options = {"stores": (any_way(rng), any_way(rng)), "topology": topology, "chunk_size": 200}
    scene(
        cluster, wholes, format, checkered(3, rng.randrange(1, 130)), "b0 a1", **options
    ).run_and_check()


def test_scales_fall_again_and_no_peer_reads_the_source(cluster):
    wholes, topology = {"w": varied(6, (130, 256))}, cluster.topology(peer_access=True)
    exponents = DType.float8_e8m0fnu
    copy = scene(
        cluster,
        wholes,
        "fp8-block-ue8m0",
        checkered(64, 192),
        "a1 a0",
        exponents,
        topology=topology,
    )
    copy.run_and_check()
    wholes["w"] = (wholes["w"] / 64).astype(wholes["w"].dtype)
    copy.run_and_check()


def test_blocks_lie_along_the_destinations_dimensions(cluster):
    dims = ("in", "out"), ("out", "in")
    scene(
        cluster, {"w": varied(7, (160, 9))}, "mxfp8", checkered(40, 4), "b0", dims=dims
    ).run_and_check()


@pytest.mark.parametrize("format", ["fp8-block", "int8-channel", "mxfp8"])
def test_a_nan_or_an_infinity_spoils_its_block_alone(cluster, format):
    whole = varied(8, (6, 416), np.float32)
    whole[0, 3], whole[2, 130], whole[4, 415], whole[5] = np.nan, -np.inf, 3.4e38, 0
    scene(cluster, {"w": whole}, format, checkered(1, 20), "b0").run_and_check()


def test_a_views_checksums_are_those_of_what_it_gives(cluster):
    source = split(cluster, "from", "a0 a1", {"w": (10, 192)}, 0, DType.bfloat16)
    destination = in_format(split(cluster, "to", "b0", {"w": (10, 192)}), "fp8-block")
    copy = QuantizingScene(
        cluster, source, destination, {"w": varied(9, (10, 192), ml_dtypes.bfloat16)}
    )
    copy.run_and_check()
    (given,) = copy.destinations
    for rank, view in zip(copy.sources, copy.views, strict=True):
        rows = rank.layout.holding("w").boxes[0]
        box = rows._replace(offset=(rows.offset[0] + 1, 100), extent=(3, 50))
        regions = [Region("w", 0, each, DType.float8_e4m3fn) for each in (rows, box)]
        made = answer(cluster.backend(rank.device).checksum, view.id, regions)
        assert made == answer(cluster.backend(given.device).checksum, given.id, regions)
        assert len({0, *made}) == 3
