"""A short run of the model-based test in `rigs.model`, and hand-solved cases for its model."""

import random

import numpy as np
import pytest

from rigs.model.contents import NAMES, Contents, Spec, deliver, draw_values
from rigs.model.runner import LENGTH, STRANDS, model_runner

# Together these do everything in AT_LEAST. A change to how sequences are drawn needs new ones.
SEEDS = (2, 4, 21, 42, 43)
# The least that the seeds must have got right, so that failing every transfer does not pass.
AT_LEAST = {
    "deliveries": 30,
    "reads": 60,
    "page copies": 5,
    "page copies when ready": 1,
    "page copies with a grant": 2,
    "withdrawn tags": 1,
    "prefetches": 3,
    "of a prefetched version": 1,
    "in a broadcast": 1,
    "from a replica's name": 1,
    "from snapshots": 1,
    "deltas": 2,
    "of a subset": 1,
    "with after": 1,
    "into ties": 1,
    "into overlaps": 1,
    "into named dims": 1,
    "into a narrow dtype": 1,
    "into staged memory": 1,
    "into a quantised tensor": 3,
    "restored trainers": 1,
    "restarts of an agent": 1,
    "restarts of the coordinator": 1,
}


def written(values, **options):
    names = frozenset(values)
    return Contents(Spec(**options), values, 1, names, names)


def zeros(**options):
    return Contents(Spec(**options), Spec(**options).allocate((2, 2)))


def test_random_sequences_show_only_what_the_model_allows():
    with model_runner() as runner:
        failures = list(runner.run(SEEDS))
    assert not failures, "\n".join(map(str, failures))
    assert {
        fact: runner.counts[fact] for fact, n in AT_LEAST.items() if runner.counts[fact] < n
    } == {}


@pytest.mark.parametrize("strand", STRANDS.values())
def test_a_seed_stands_for_one_sequence(strand):
    first, again, other = (strand.draw(random.Random(seed), LENGTH) for seed in (1, 1, 2))
    assert first == again != other


def test_the_model_pairs_dims_by_name_then_casts_then_runs_after():
    values = dict.fromkeys(NAMES, np.array([[1.2345678, 2], [3, 4]], np.float32))
    source = written(values, dims=("row", "column"))
    named = deliver(source, zeros(dims=("column", "row"), dtype="float16"), ("up",), "changes")
    assert named.values["up"].tolist() == [[2.234375, 4], [3, 5]]
    assert not named.values["gate"].any()
    assert deliver(source, zeros(), ("up",)).values["up"][0, 1] == 2


@pytest.mark.parametrize("sharing", ["tied", "overlapped"])
def test_the_model_refuses_shared_memory_only_if_the_values_conflict(sharing):
    before = zeros(**{sharing: True})
    assert deliver(written(draw_values(0, 2, agreeing=True)), before, NAMES)
    assert deliver(written(draw_values(0, 2, agreeing=False)), before, NAMES) is None


def test_the_model_fills_a_missing_tensor_only_through_a_tie():
    values = draw_values(0, 2, agreeing=False)
    source = written({name: values[name] for name in NAMES if name != "head"}, lacks="head")
    assert np.array_equal(deliver(source, zeros(tied=True), NAMES).values["head"], values["embed"])
    assert deliver(source, zeros(), NAMES) is None
