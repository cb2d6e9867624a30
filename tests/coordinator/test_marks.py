"""`mark_of_copy` against NumPy: a holder that may serve gives the bytes that the origin would."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from tensorway.core.tensors.contents import Contents, Mark, Marks, VersionId, mark_of_copy
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.layout import Holding
from tensorway.protos.convert.contents import decode_contents, encode_contents
from tensorway.protos.coordinator_pb2 import Version

DTYPES = {DType.float32: np.float32, DType.float16: np.float16, DType.bfloat16: ml_dtypes.bfloat16}
FORMS = [
    Holding(dtype, (32, 32), (), dims) for dtype in DTYPES for dims in ((), ("a", "b"), ("b", "a"))
]


def copied(array, held, wanted):
    transposes = held.dims and wanted.dims and held.dims != wanted.dims
    return (array.T if transposes else array).astype(np.float32).astype(DTYPES[wanted.dtype])


def test_a_chain_of_copies_is_unchanged_only_if_it_equals_a_direct_copy():
    values = np.random.default_rng(0).standard_normal((32, 32), np.float32)
    unchanged = 0
    for origin, *chain in itertools.product(FORMS, repeat=4):
        array = start = values.astype(DTYPES[origin.dtype])
        mark = Mark.EXACT
        for held, wanted in itertools.pairwise((origin, *chain)):
            array, mark = copied(array, held, wanted), mark_of_copy(mark, held, wanted)
        if not mark & Mark.CHANGED:
            unchanged += 1
            assert array.tobytes() == copied(start, origin, chain[-1]).tobytes(), (origin, chain)
    assert unchanged > 1000


def test_a_holder_always_serves_its_like():
    for origin, holder in itertools.product(FORMS, repeat=2):
        assert (
            not mark_of_copy(mark_of_copy(Mark.EXACT, origin, holder), holder, holder)
            & Mark.CHANGED
        )


@pytest.mark.parametrize(
    ("fidelity", "added"), [(Version.ROUNDED, Mark.ROUNDED), (Version.PRIVATE, Mark.CHANGED)]
)
def test_a_fidelity_that_an_old_agent_lowered_marks_every_tensor(fidelity, added):
    contents = Contents(VersionId("p", "e", 1), Marks.of({"head": Mark.ALIASED}, Mark.EXACT))
    message = encode_contents(contents)
    assert decode_contents(message) == contents
    message.fidelity = fidelity
    marks = decode_contents(message).marks
    assert (marks["embed"], marks["head"]) == (added, added | Mark.ALIASED)
