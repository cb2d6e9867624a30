"""`mark_of_copy` against NumPy, for chains of plain replicas that end in a quantised one."""

import itertools

import numpy as np

from rigs.quantized import quantize, varied
from tensorway.core.tensors.contents import Mark, mark_of_copy
from tensorway.core.tensors.dtypes import CASTABLE, DType
from tensorway.core.tensors.layout import Holding
from tensorway.core.tensors.quantized import Format

DIMS = (), ("a", "b"), ("b", "a")
PLAIN = [Holding(dtype, (16, 16), (), dims) for dtype in sorted(CASTABLE) for dims in DIMS]
FORMAT = Format.named("int8-channel")


def copied(array, held, wanted):
    array = array.T if held.dims and wanted.dims and held.dims != wanted.dims else array
    if wanted.format:
        return quantize(array, FORMAT.name)[0]
    return array if held.dtype is wanted.dtype else array.astype("f4").astype(wanted.dtype.numpy)


def test_codes_are_unchanged_only_if_they_equal_those_made_from_the_origin():
    values, unchanged = varied(0, (16, 16), np.float64), 0
    for *plain, dims in itertools.product(PLAIN, PLAIN, PLAIN, DIMS):
        chain, mark = [*plain, Holding(DType.int8, (16, 16), (), dims, FORMAT)], Mark.EXACT
        for held, wanted in itertools.pairwise(chain):
            mark = mark_of_copy(mark, held, wanted)
        if not mark & Mark.CHANGED:
            unchanged += 1
            array = start = values.astype(chain[0].dtype.numpy)
            for held, wanted in itertools.pairwise(chain):
                array = copied(array, held, wanted)
            assert array.tobytes() == copied(start, chain[0], chain[-1]).tobytes(), chain
    assert unchanged > 500
