"""A pull fills the memory that the tensors had when it was called, even if they move later."""

import numpy as np
import pytest

import tensorway as tw
from rigs.sets import WAIT, AttachedSet, weights

ONE, TWO = weights(1), weights(2)


@pytest.fixture
def policy(connect, unique):
    group = AttachedSet(connect("trainer"), unique("policy"), ONE)
    group.write(1, ONE)
    return group


@pytest.fixture(params=["shared", "staged"])
def engine(request, connect, unique):
    """The tensors, a handle that follows them, and a function that moves them as `.to()` does."""
    client, tensors = connect("serve"), {"w0": np.zeros((8, 6), "float32")}

    def move():
        moved = (client.empty if request.param == "shared" else np.empty)((8, 6), "float32")
        moved[...] = tensors["w0"]
        tensors["w0"] = moved

    move()
    return tensors, client.attach(unique("replica"), lambda: tensors), move


@pytest.mark.parametrize("after", [None, lambda: None])
def test_old_values_never_pass_for_the_version_that_was_pending(policy, engine, after):
    tensors, handle, move = engine
    handle.pull(policy.name).wait(WAIT)
    handle.pull(policy.name, version=2, after=after)
    move()
    policy.write(2, TWO)
    with pytest.raises(tw.TensorwayError), handle.read(WAIT):
        pass
    handle.pull(policy.name).wait(WAIT)
    with handle.read(WAIT) as version:
        assert version == 2
        np.testing.assert_array_equal(tensors["w0"], TWO["w0"])


def test_after_may_replace_the_tensors(policy, engine):
    tensors, handle, move = engine
    policy.write(2, TWO)
    handle.pull(policy.name, after=move).wait(WAIT)
    with handle.read(WAIT) as version:
        assert version == 2
        np.testing.assert_array_equal(tensors["w0"], TWO["w0"])


def test_old_values_never_pass_for_another_origins_equal_number(connect, unique, policy, engine):
    tensors, handle, move = engine
    trainer = connect("trainer")
    other = AttachedSet(trainer, unique("other"), TWO)
    other.write(1, TWO)
    trainer.copy(policy.name, handle.name).wait(WAIT)
    with handle.read(WAIT):
        np.testing.assert_array_equal(tensors["w0"], ONE["w0"])
    move()
    trainer.copy(other.name, handle.name).wait(WAIT)
    with pytest.raises(tw.TensorwayError, match="were replaced"), handle.read(WAIT):
        pass
