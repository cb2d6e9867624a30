"""An argument in an unusual form either acts like its plain form, or raises an InputError."""

import numpy as np
import pytest

import tensorway as tw
from rigs.sets import WAIT, AttachedSet, weights

ONE = weights(1)
UNDECODABLE = b"\x80".decode(errors="surrogateescape")


@pytest.mark.parametrize("dtype", ["f4", "<f2", "u1", "i8", "float32", np.int16])
def test_empty_takes_numpys_codes_and_shapes(connect, dtype):
    shape = np.array([2, 3])
    shared, plain = connect("trainer").empty(shape, dtype), np.empty(shape, dtype)
    assert (shared.shape, shared.dtype) == (plain.shape, plain.dtype)


@pytest.mark.parametrize("dims", [np.array(["a", "b"]), iter("ab"), ["a", "b"]])
def test_dims_are_any_ordered_names(dims):
    assert tw.Shard(np.zeros((1, 1)), dims=dims).dims == ("a", "b")


def test_a_lone_relay_a_set_of_destinations_and_a_numpy_timeout(connect, unique):
    trainer = connect("trainer")
    policy = AttachedSet(trainer, unique("policy"), ONE)
    replicas = [AttachedSet(connect("serve"), unique(name), ONE) for name in "ab"]
    policy.write(1, ONE)
    names = {replica.name for replica in replicas}
    trainer.copy(policy.name, names, hints=tw.Hints(force_relays="gateway")).wait(np.float32(WAIT))
    for replica in replicas:
        replica.check(1, ONE)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda c: c.attach(UNDECODABLE, ONE), "must be text"),
        (lambda c: c.attach("s", {UNDECODABLE: np.zeros(1)}), "not a tensor name"),
        (lambda c: c.tensors("s").select(**{UNDECODABLE: 0}), "must be text"),
        (lambda c: c.copy("a", "b", tag=UNDECODABLE), "must be text"),
        (lambda c: c.empty((1,) * 70, "float32"), "MAX_DIMS"),
        (lambda c: c.empty(1, "float"), "unknown dtype"),
        (lambda c: c.empty(1, "f3"), "not a dtype"),
        (lambda c: tw.Shard(np.zeros(1), dims=[UNDECODABLE]), "dims"),
        (lambda c: tw.Shard(np.zeros(1), dims=3), "dims"),
        (lambda c: tw.Shard(np.zeros((1, 1)), dims={"a", "b"}), "dims"),
        (lambda c: tw.Shard(np.zeros(1), shape=[2**70]), "out of range"),
    ],
)
def test_what_cannot_be_sent_is_an_input_error(connect, call, words):
    with pytest.raises(tw.InputError, match=words):
        call(connect("trainer"))


def test_a_closed_set_awaits_no_arrival(connect, unique):
    with connect("serve").attach(unique("s"), ONE) as handle:
        pass
    with pytest.raises(tw.InputError, match="closed"):
        handle.arrival("tag")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda c: tw.RegisterSet(4096), "must be a list"),
        (lambda c: tw.RegisterSet("8MiB"), "must be a list"),
        (lambda c: tw.RegisterSet([4096.5]), "whole number"),
        (lambda c: tw.RegisterSet.uniform("4", 4096), "count of registers"),
        (lambda c: tw.RegisterSet.uniform(4, "8MiB"), "size in bytes"),
        (lambda c: tw.connect(3), "socket must be text or a path"),
        (lambda c: tw.connect("a\0b"), "socket must be text or a path"),
        (lambda c: tw.connect(timeout=float("nan")), "number of seconds"),
        (lambda c: c.tensors("s").select(page=range(10**30)), "MAX_SELECTED_INDICES"),
        (lambda c: c.copy("a", "b", hints=tw.Hints(max_paths=0)), "cannot be 0"),
    ],
)
def test_a_wrong_type_or_size_is_an_input_error(connect, call, words):
    with pytest.raises(tw.InputError, match=words):
        call(connect("trainer"))
