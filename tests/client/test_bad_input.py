import subprocess
import sys

import numpy as np
import pytest

import tensorway as tw
from rigs.sets import WAIT, AttachedSet, waits_for, weights

ONE = weights(1)


def half(rank, shape=(8, 4), dtype="float32"):
    return {"w": tw.Shard(np.zeros((4, 4), dtype), shape, (4 * rank, 0))}


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"w": tw.Shard(np.zeros((4, 4)), (6, 4), (4, 0))}, r"'w' of rank 0 of s: .*outside"),
        ({"w": tw.Shard(np.zeros((4, 4)), (8, 4), (-1, 0))}, "outside"),
        ({"w": tw.Shard(np.zeros(4), (8, 4))}, "dimensions"),
        ({"w": tw.Shard(np.zeros((2, 2)), dims=("a", "a"))}, "dims"),
        ({"w": [np.zeros(2), np.zeros(3)]}, "disagree"),
        ({"w": np.zeros(2, object)}, "unknown dtype"),
        ({"w": np.zeros(2, ">f4")}, "byte order"),
        ({"w": np.zeros((1,) * 9)}, "MAX_DIMS"),
        ({"w": "text"}, "must be an array"),
        ({3: np.zeros(2)}, "not a tensor name"),
        ([np.zeros(2)], "mapping"),
    ],
)
def test_a_bad_description_is_refused_by_name(connect, tensors, words):
    with pytest.raises(tw.InputError, match=words):
        connect("trainer").attach("s", tensors)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rank": 2, "world_size": 2}, "cannot have rank 2"),
        ({"device": "cpu:7"}, "trainer/cpu:7"),
        ({"device": "cuda"}, "no GPU"),
        ({"snapshot_dtype": "bfloat16"}, "needs snapshots"),
        ({"versioned": False}, "'w' cannot be.*client.empty"),
    ],
)
def test_a_bad_option_is_refused_by_name(connect, options, words):
    with pytest.raises(tw.InputError, match=words):
        connect("trainer").attach("s", {"w": np.zeros(2)}, **options)


def test_a_rank_attaches_once(connect, unique):
    policy = AttachedSet(connect("trainer"), unique("policy"), ONE)
    policy.write(1, ONE)
    with pytest.raises(tw.InputError, match=f"rank 0 of {policy.name} is already attached"):
        AttachedSet(connect("serve"), policy.name, ONE)
    policy.check(1, ONE)


def test_a_disputed_world_size_is_told_to_the_rank_that_waits(connect, unique):
    serve, name = connect("serve"), unique("replica")
    first = serve.attach(name, half(0), rank=0, world_size=2)
    with pytest.raises(tw.InputError, match="says world_size=3, but rank 0 says 2"):
        serve.attach(name, half(1), rank=1, world_size=3)
    waits_for(first.pull("policy"), f"rank 1 of {name} has not attached (rank 1 of {name} says")


@pytest.mark.parametrize("other", [half(1, shape=(9, 4)), half(1, dtype="float16")])
def test_ranks_that_disagree_on_a_tensor_all_hear_of_it(connect, unique, other):
    policy = AttachedSet(connect("trainer"), unique("policy"), {"w": np.zeros((8, 4), "float32")})
    with policy.handles[0].write(1):
        pass
    serve, name = connect("serve"), unique("replica")
    ranks = [serve.attach(name, t, rank=r, world_size=2) for r, t in enumerate((half(0), other))]
    for pull in [rank.pull(policy.name) for rank in ranks]:
        with pytest.raises(tw.InputError, match="rank") as caught:
            pull.wait(WAIT)
        assert "'w'" in str(caught.value)
        assert name in str(caught.value)


def test_ranks_that_pull_different_versions_all_hear_of_it_and_stay_in_step(connect, unique):
    policy = AttachedSet(connect("trainer"), unique("policy"), ONE)
    rollout = AttachedSet(connect("serve"), unique("replica"), ONE, ranks=3)
    policy.write(1, ONE)
    pulls = [
        h.pull(policy.name, version=v) for h, v in zip(rollout.handles, (1, 2, 1), strict=True)
    ]
    for pull in pulls:
        with pytest.raises(
            tw.InputError, match=r"rank 1 of .* version 2 .* rank 0 pulls version 1"
        ):
            pull.wait(WAIT)
    rollout.pull(policy)
    rollout.check(1, ONE)


@pytest.mark.parametrize("shared", [True, False])
def test_overlapping_memory_is_refused_and_interleaved_memory_is_not(connect, unique, shared):
    client = connect("trainer")
    memory = (client.empty if shared else np.zeros)((4, 8), "float32")
    source = client.attach(unique("source"), {"w": memory[:, :4]})
    with source.write(1):
        memory[...] = np.arange(32).reshape(4, 8)
    overlapping = client.attach(unique("overlapping"), {"w": memory[:, 3:7]})
    with pytest.raises(tw.InputError, match=f"'w' of rank 0 of {overlapping.name} overlaps"):
        overlapping.pull(source.name).wait(WAIT)
    np.testing.assert_array_equal(memory, np.arange(32).reshape(4, 8))
    client.attach(unique("beside"), {"w": memory[:, 4:]}).pull(source.name).wait(WAIT)
    np.testing.assert_array_equal(memory[:, 4:], np.arange(32).reshape(4, 8)[:, :4])


def test_a_closed_handle_says_so(connect, unique):
    client = connect("trainer")
    with client.attach(unique("s"), {"w": np.zeros(2)}) as handle:
        pass
    with pytest.raises(tw.InputError, match="closed"), handle.write(1):
        pass
    client.close()
    with pytest.raises(tw.InputError, match="closed"):
        client.copy("a", "b")


def test_no_agent(tmp_path):
    with pytest.raises(tw.TensorwayError, match=r"cannot reach an agent at .*nowhere"):
        tw.connect(tmp_path / "nowhere", timeout=0.1)


DIES_INSIDE_WRITE = """
import os, sys, numpy, tensorway
handle = tensorway.connect(sys.argv[1]).attach(sys.argv[2], {"w0": numpy.zeros((8, 6), "float32")})
with handle.write(1):
    if os.fork() == 0:  # a data loader, which outlives it
        sys.stdin.read()
        os._exit(0)
    print(flush=True)
    sys.stdin.read()
"""


def test_a_client_that_dies_releases_its_rank(relay_cluster, connect, unique):
    name = unique("policy")
    command = [sys.executable, "-c", DIES_INSIDE_WRITE, relay_cluster.socket("trainer"), name]
    rollout = AttachedSet(connect("serve"), unique("replica"), ONE)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        (pull,) = rollout.start_pull(name, version=1)
        waits_for(pull, "still inside write")
        trainer.kill()
        with pytest.raises(tw.TensorwayError, match=f"rank 0 of {name}, on trainer, died"):
            pull.wait(WAIT)
    AttachedSet(connect("trainer"), name, ONE).write(1, ONE)
    rollout.pull(name)
    rollout.check(1, ONE)


def read_only_view(array):
    view = array.view()
    view.flags.writeable = False
    return view


@pytest.mark.parametrize("shared", [True, False])
def test_a_read_only_array_can_be_a_source_and_is_never_written(connect, unique, shared):
    trainer, serve = connect("trainer"), connect("serve")
    policy = AttachedSet(trainer, unique("policy"), ONE)
    policy.write(1, ONE)
    arrays = {k: (serve.empty if shared else np.zeros)(w.shape, w.dtype) for k, w in ONE.items()}
    handle = serve.attach(unique("replica"), arrays | {"w1": read_only_view(arrays["w1"])})
    handle.pull(policy.name, tensors="*0").wait(WAIT)
    refusal = f"'w1' of rank 0 of {handle.name} is read-only"
    with pytest.raises(tw.InputError, match=refusal):
        handle.pull(policy.name)
    with pytest.raises(tw.TensorwayError, match=refusal):
        trainer.copy(policy.name, handle.name, version=1).wait(WAIT)
    assert not arrays["w1"].any()

    with handle.write(2):
        arrays["w0"][...], arrays["w1"][...] = ONE.values()
    reader = AttachedSet(trainer, unique("reader"), ONE)
    reader.pull(handle.name)
    reader.check(2, ONE)


def test_read_only_pages_are_refused(connect):
    client = connect("serve")
    with pytest.raises(tw.InputError, match="'w' cannot be: it is read-only"):
        client.attach("s", {"w": read_only_view(client.empty(4, "uint8"))}, versioned=False)


def test_a_set_is_no_destination_if_any_rank_keeps_snapshots(connect, unique):
    client, name = connect("trainer"), unique("replica")
    whole = {"w": np.ones((8, 4), "float32")}
    policy = AttachedSet(client, unique("policy"), whole)
    policy.write(1, whole)
    for rank in range(2):
        client.attach(name, half(rank), rank=rank, world_size=2, snapshots=rank)
    with pytest.raises(tw.InputError, match="keeps snapshots"):
        client.copy(policy.name, name).wait(WAIT)
