"""`prefetch` brings a version beside a replica, and the pull that follows is a local copy."""

import gc

import ml_dtypes
import numpy as np
import pytest

import tensorway as tw
from rigs.sets import WAIT, AttachedSet, waits_for, weights
from tensorway.memory.memfd import shared_buffers

SQUARE = np.arange(16, dtype=np.float32).reshape(4, 4) + 1 / 3


@pytest.fixture
def serve(connect):
    return connect("serve")


@pytest.fixture
def policy(connect, unique):
    policy = AttachedSet(connect("trainer"), unique("policy"), weights(0), ranks=2)
    policy.write(1, weights(1))
    return policy


@pytest.fixture
def replica(serve, unique):
    return AttachedSet(serve, unique("replica"), weights(0), ranks=2, dim=1)


def start_prefetch(replica, source, **options):
    return [handle.prefetch(source.name, **options) for handle in replica.handles]


def prefetch(replica, source, **options):
    first, second = (each.wait(WAIT) for each in start_prefetch(replica, source, **options))
    assert first == second
    return first


def is_local(result):
    return result.bytes > 0 and result.traffic == []


def test_it_ends_inside_read_and_changes_nothing_that_is_read(policy, replica):
    replica.pull(policy)
    pending = start_prefetch(replica, policy, min_version=2)
    replica.check(1, weights(1))
    with replica.handles[0].read(WAIT), replica.handles[1].read(WAIT):
        policy.write(2, weights(2))
        result = pending[0].wait(WAIT)
    assert (result.version, result.destinations) == (2, {replica.name: None})
    assert result.traffic
    replica.check(1, weights(1))


@pytest.mark.parametrize("trainer", ["holds it", "is writing", "has moved on", "has gone"])
def test_the_pull_is_local_whatever_the_trainer_does(policy, replica, trainer):
    version = prefetch(replica, policy, verify=True).version
    if trainer == "has moved on":
        policy.write(2, weights(2))
    elif trainer == "has gone":
        policy.close()
    if trainer == "is writing":
        with policy.handles[0].write(2):
            result = replica.pull(policy, version=version, verify=True)
    else:
        result = replica.pull(policy, version=version, verify=True)
    assert is_local(result) and result.verified
    replica.check(1, weights(1))


def test_it_starts_when_all_ranks_have_called_and_they_get_one_version(policy, replica):
    early = replica.handles[0].prefetch(policy.name)
    waits_for(early, f"rank 1 of {replica.name}.prefetched")
    policy.write(2, weights(2))
    late = replica.handles[1].prefetch(policy.name)
    assert early.wait(WAIT).version == late.wait(WAIT).version == 2


def test_a_pull_of_the_newest_takes_a_newer_version_than_the_prefetched(policy, replica):
    prefetch(replica, policy)
    assert is_local(replica.pull(policy))
    policy.write(2, weights(2))
    assert replica.pull(policy).traffic
    replica.check(2, weights(2))


def test_it_runs_and_serves_others_while_the_set_is_suspended(policy, replica, serve, unique):
    for handle in replica.handles:
        handle.suspend()
    prefetch(replica, policy)
    policy.close()
    late = AttachedSet(serve, unique("late"), weights(0), ranks=3)
    late.pull(policy)
    late.check(1, weights(1))
    late.close()
    for handle in replica.handles:
        handle.resume()
    assert is_local(replica.pull(policy, version=1))
    replica.check(1, weights(1))


def test_what_after_changes_does_not_reach_a_late_joiner(policy, replica, serve, unique):
    def double(rank):
        return lambda: np.multiply(replica.arrays[rank]["w0"], 2, out=replica.arrays[rank]["w0"])

    pending = [h.prefetch(policy.name, after=double(h.rank)) for h in replica.handles]
    pending[0].wait(WAIT)
    assert not replica.arrays[0]["w0"].any()
    policy.close()
    for _ in range(2):
        assert is_local(replica.pull(policy, version=1))
        replica.check(1, weights(1) | {"w0": weights(1)["w0"] * 2})
    late = AttachedSet(serve, unique("late"), weights(0))
    late.pull(policy)
    late.check(1, weights(1))


def test_the_next_prefetch_waits_for_a_pull_that_was_called_before_it(policy, replica):
    prefetch(replica, policy)
    replica.pull(policy, after=lambda: None)
    policy.write(2, weights(2))
    with replica.handles[0].read(WAIT):
        pulls = replica.start_pull(policy, version=1)
        pending = start_prefetch(replica, policy, min_version=2)
        waits_for(pending[0], f"an earlier pull of {replica.name} has not ended")
    assert is_local(pulls[0].wait(WAIT))
    assert pending[0].wait(WAIT).version == 2
    replica.check(1, weights(1))


def test_a_pull_waits_only_for_a_prefetch_of_its_own_version(policy, replica):
    prefetch(replica, policy)
    pending = start_prefetch(replica, policy, min_version=2)
    assert is_local(replica.pull(policy, version=1))
    pulls = replica.start_pull(policy, version=2)
    waits_for(pulls[0], "has not written version 2")
    policy.write(2, weights(2))
    assert is_local(pulls[0].wait(WAIT)) and pending[0].wait(WAIT).traffic
    replica.check(2, weights(2))


def test_a_failed_or_cancelled_prefetch_leaves_the_set_readable(policy, replica):
    replica.pull(policy)
    prefetch(replica, policy)
    with pytest.raises(tw.TensorwayError, match=r"the prefetch of .* failed: version 0 .* gone"):
        prefetch(replica, policy, version=0)
    pending = start_prefetch(replica, policy, version=5)
    waits_for(pending[0], "has not written version 5")
    pending[1].cancel()
    with pytest.raises(tw.CancelledError):
        pending[0].wait(WAIT)
    replica.check(1, weights(1))


def test_a_subset_is_local_and_the_rest_is_never_taken_from_it(policy, replica):
    prefetch(replica, policy)
    policy.write(2, weights(2))
    prefetch(replica, policy, tensors="w1")
    policy.write(3, weights(3))
    with pytest.raises(tw.TensorwayError, match="gone"):
        replica.pull(policy, version=2)
    assert is_local(replica.pull(policy, version=2, tensors="w1"))
    replica.check(2, {"w0": np.zeros_like(weights(0)["w0"]), "w1": weights(2)["w1"]})


def test_a_restarted_trainers_version_is_not_the_prefetched_one(policy, replica, connect):
    prefetch(replica, policy)
    policy.close()
    again = AttachedSet(connect("trainer"), policy.name, weights(0))
    again.write(1, weights(7))
    replica.pull(again, version=1)
    replica.check(1, weights(7))


def test_a_restored_trainer_gives_its_own_values(policy, replica, connect):
    prefetch(replica, policy)
    replica.pull(policy)
    policy.close()
    again = AttachedSet(connect("trainer"), policy.name, weights(0), dtype="float16")
    again.pull(replica)
    with pytest.warns(tw.TransferWarning, match="were rounded"):
        replica.pull(again, version=1)
    replica.check(1, {name: whole.astype("float16") for name, whole in weights(1).items()})


def test_a_replica_that_was_named_gives_its_own_values(policy, replica, connect, unique):
    hub = AttachedSet(connect("trainer"), unique("hub"), weights(0))
    hub.pull(policy, after=lambda: hub.fill(0, weights(9)))
    prefetch(replica, policy)
    replica.pull(hub, version=1)
    replica.check(1, weights(9))
    prefetch(replica, hub)
    replica.pull(policy, version=1)
    replica.check(1, weights(1))
    hub.close()
    assert is_local(replica.pull(hub, version=1))
    replica.check(1, weights(9))


def test_a_trainers_earlier_run_is_not_pulled_through_a_replica(policy, replica, connect, unique):
    (hub := AttachedSet(connect("trainer"), unique("hub"), weights(0))).pull(policy)
    prefetch(replica, hub)
    policy.close()
    again = AttachedSet(connect("trainer"), policy.name, weights(0))
    again.write(0, weights(6))
    hub.pull(again)
    waits_for((pulls := replica.start_pull(hub, version=1))[0], "has not written version 1")
    again.write(1, weights(7))
    hub.pull(again)
    pulls[0].wait(WAIT)
    replica.check(1, weights(7))


def test_what_was_copied_in_from_another_source_is_not_pulled(policy, replica, serve, unique):
    prefetch(replica, policy)
    (other := AttachedSet(serve, unique("other"), weights(0))).write(2, weights(9))
    serve.copy(other.name, [f"{replica.name}.prefetched"]).wait(WAIT)
    waits_for((pulls := replica.start_pull(policy, version=2))[0], "has not written version 2")
    policy.write(2, weights(2))
    pulls[0].wait(WAIT)
    replica.check(2, weights(2))


def test_ties_dims_and_casts_are_kept(connect, serve, unique):
    def attach(name):
        array = np.zeros((4, 4), ml_dtypes.bfloat16)
        tied = dict.fromkeys(("embed", "head"), tw.Shard(array, dims=("column", "row")))
        return serve.attach(unique(name), tied), array

    source = {"embed": tw.Shard(SQUARE.copy(), dims=("row", "column"))}
    policy = connect("trainer").attach(unique("policy"), source)
    with policy.write(1):
        pass
    (first, first_array), (second, second_array) = attach("first"), attach("second")
    assert first.prefetch(policy.name).wait(WAIT).bytes == first_array.nbytes
    policy.close()
    for handle, array in (second, second_array), (first, first_array):
        assert is_local(handle.pull(policy.name, 1).wait(WAIT))
        assert array.tobytes() == SQUARE.T.astype(array.dtype).tobytes()
    wide = serve.attach(unique("wide"), {"embed": np.zeros_like(SQUARE)})
    with pytest.raises(tw.TensorwayError, match="gone"):
        wide.pull(policy.name, 1).wait(WAIT)


def test_it_takes_one_copy_of_the_shards_once_and_close_frees_it(connect, serve, unique):
    def large_buffers():
        gc.collect()
        return [(each.fd, len(each)) for each in shared_buffers() if len(each) % 1001 == 0]

    shape = 1001, 17 << 10
    array, small = serve.empty(shape, "uint8"), serve.empty((1001, 16), "float32")
    policy = connect("trainer").attach(unique("policy"), {"small": np.ones_like(small)})
    replica = serve.attach(unique("replica"), {"embed": array, "head": array, "small": small})
    before, seen = large_buffers(), set()
    for version in 1, 2:
        with policy.write(version):
            pass
        replica.prefetch(policy.name, tensors="small").wait(WAIT)
        seen |= set(large_buffers()) - set(before)
    assert [size for _, size in seen] == [array.nbytes + small.nbytes]
    replica.close()
    assert set(large_buffers()) <= set(before)
    with pytest.raises(tw.InputError, match="no set named"):
        serve.describe(f"{replica.name}.prefetched")


@pytest.mark.parametrize(
    ("attached", "arguments", "words"),
    [
        ({"versioned": False}, {}, "versioned=False, so it has no prefetch"),
        ({"snapshots": 1}, {}, "snapshots, so it has no prefetch"),
        ({}, {"version": 1, "min_version": 1}, "not both"),
        ({}, {"after": 3}, "after must be a function"),
    ],
)
def test_bad_input_is_refused_before_any_memory_is_taken(serve, unique, attached, arguments, words):
    replica = serve.attach(unique("replica"), {"w": serve.empty(4, "float32")}, **attached)
    with pytest.raises(tw.InputError, match=words):
        replica.prefetch("policy", **arguments)
    replica.close()
    with pytest.raises(tw.InputError, match=r"closed|no prefetch"):
        replica.prefetch("policy")
    with pytest.raises(tw.InputError, match="no set named"):
        serve.describe(f"{replica.name}.prefetched")


def test_a_broadcast_can_fill_the_prefetched_copy(policy, replica, serve):
    assert prefetch(replica, policy, tensors=[]).bytes == 0
    serve.copy(policy.name, [f"{replica.name}.prefetched"]).wait(WAIT)
    assert is_local(replica.pull(policy, version=1, verify=True))
    replica.check(1, weights(1))
