import asyncio
import threading

import ml_dtypes
import numpy as np
import pytest

import tensorway as tw
from rigs.sets import WAIT, AttachedSet, waits_for, weights

ONE, TWO, THREE = weights(1), weights(2), weights(3)


@pytest.fixture
def policy(connect, unique):
    return AttachedSet(connect("trainer"), unique("policy"), ONE, ranks=2)


@pytest.fixture
def replica(connect, unique):
    def attach(name="replica", node="serve", **options):
        return AttachedSet(connect(node), unique(name), ONE, **{"ranks": 2, "dim": 1, **options})

    return attach


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("node", ["trainer", "serve"])
def test_each_version_reaches_the_users_own_arrays(connect, unique, replica, shared, node):
    policy = AttachedSet(connect("trainer"), unique("policy"), ONE, ranks=4, shared=shared)
    rollout = replica(node=node, shared=shared)
    for version, values in enumerate((ONE, TWO, THREE)):
        policy.write(version, values)
        assert rollout.pull(policy, version=version).version == version
        np.testing.assert_array_equal(rollout.arrays[1]["w0"], values["w0"][:, 3:])
        rollout.check(version, values)


def test_a_pull_waits_until_every_rank_has_written_and_called(policy, replica):
    rollout = replica()
    first = rollout.handles[0].pull(policy.name, version=8)
    waits_for(first, f"rank 1 of {rollout.name} has not called pull")
    rollout.handles[1].pull(policy.name, version=8)
    with policy.handles[0].write(8):
        policy.fill(0, TWO)
    waits_for(first, f"rank 1 of {policy.name} has not written version 8")
    with policy.handles[1].write(8):
        policy.fill(1, TWO)
    rollout.check(8, TWO)


def test_a_version_that_is_gone_fails_at_once_and_read_raises_until_a_pull_succeeds(
    policy, replica
):
    rollout = replica()
    policy.write(1, ONE)
    policy.write(2, TWO)
    rollout.pull(policy)
    with pytest.raises(tw.TensorwayError, match=r"version 1 of .* is gone: rank 0 .* at version 2"):
        rollout.pull(policy, version=1)
    with pytest.raises(tw.TensorwayError, match="last pull failed"):
        rollout.check(2, TWO)
    assert rollout.pull(policy).bytes == 0
    rollout.check(2, TWO)


def test_one_rank_cancels_for_all(policy, replica):
    rollout = replica()
    pulls = rollout.start_pull(policy, version=5)
    waits_for(pulls[1], "has not written")
    pulls[0].cancel()
    for pull, handle in zip(pulls, rollout.handles, strict=True):
        with pytest.raises(tw.CancelledError):
            pull.wait(WAIT)
        with pytest.raises(tw.TensorwayError, match="cancelled"), handle.read():
            pass


def test_an_exception_inside_write_leaves_the_set_invalid(policy, replica):
    rollout = replica()
    policy.write(1, ONE)
    with pytest.raises(ZeroDivisionError), policy.handles[0].write(2):
        raise ZeroDivisionError
    with pytest.raises(tw.TensorwayError, match="holds no version"), policy.handles[0].read():
        pass
    waits_for(rollout.start_pull(policy)[0], f"rank 0 of {policy.name} has not written version 2")
    policy.write(2, TWO)
    rollout.check(2, TWO)


def test_versions_must_rise(policy):
    policy.write(3, ONE)
    with pytest.raises(tw.InputError, match="wrote 3, so it cannot write 3"):
        policy.write(3, TWO)
    policy.check(3, ONE)


def test_a_copy_waits_for_read_and_holds_nothing_meanwhile(connect, policy, replica):
    rollout = replica()
    policy.write(1, ONE)
    rollout.pull(policy)
    policy.write(2, TWO)
    with rollout.handles[1].read():
        copy = connect("gateway").copy(policy.name, rollout.name)
        waits_for(copy, f"rank 1 of {rollout.name} is inside read")
        rollout.check(1, ONE)
        policy.write(3, THREE)
    copy.wait(WAIT)
    rollout.check(3, THREE)


def test_back_to_back_reads_do_not_starve_a_copy(connect, policy, replica):
    rollout = replica()
    policy.write(1, ONE)
    rollout.pull(policy)
    policy.write(2, TWO)
    in_step, seen = threading.Barrier(2), [0, 0]

    def serve(rank):
        while True:
            with rollout.handles[rank].read() as seen[rank]:
                in_step.wait(WAIT)
                newest = min(seen)
                in_step.wait(WAIT)
            if newest == 2:
                return

    threads = [threading.Thread(target=serve, args=(rank,), daemon=True) for rank in range(2)]
    for thread in threads:
        thread.start()
    connect("gateway").copy(policy.name, rollout.name).wait(WAIT)
    for thread in threads:
        thread.join(WAIT)
    assert seen == [2, 2]


def test_write_waits_for_a_copy_that_is_reading(connect, unique):
    big = {"w": np.full((2048, 4096), 1, np.float32)}
    policy = AttachedSet(connect("trainer"), unique("policy"), big)
    rollout = AttachedSet(connect("serve"), unique("replica"), big)
    policy.write(0, big)
    rollout.pull(policy)
    (pull,) = rollout.start_pull(policy, version=1)
    waits_for(pull, "has not written version 1")
    policy.write(1, big)
    with policy.handles[0].write(2):
        policy.arrays[0]["w"][...] = 2
    rollout.check(1, big)


def test_write_times_out_behind_a_read_and_loses_nothing(policy):
    policy.write(1, ONE)
    handle = policy.handles[0]
    with handle.read(), pytest.raises(tw.WaitTimeoutError), handle.write(2, timeout=0.05):
        pass
    policy.check(1, ONE)


def test_a_lock_inside_this_threads_own_write_is_refused_at_once(policy):
    handle = policy.handles[0]
    with handle.write(1), pytest.raises(tw.InputError, match="already inside write"):
        handle.read().__enter__()
    with handle.read() as version:
        assert version == 1


def test_overlapping_pulls_run_in_order(policy, replica):
    rollout = replica()
    policy.write(1, ONE)
    pulls = [rollout.start_pull(policy, version=version) for version in (1, 1, 2)]
    assert [pull[0].wait(WAIT).version for pull in pulls[:2]] == [1, 1]
    policy.write(2, TWO)
    rollout.check(2, TWO)


def test_one_copy_to_many_crosses_the_relay_once(connect, unique):
    values = weights(4, [(2048, 2048)])
    policy = AttachedSet(connect("trainer"), unique("policy"), values, ranks=2)
    serve = connect("serve")
    replicas = [AttachedSet(serve, unique(f"r{n}"), values, ranks=n + 1, dim=1) for n in range(3)]
    policy.write(1, values)
    result = serve.copy(policy.name, [each.name for each in replicas], version=1).wait(WAIT)
    assert result.destinations == dict.fromkeys(each.name for each in replicas)
    assert [hop.bytes for hop in result.traffic] == [values["w0"].nbytes] * 2
    for each in replicas:
        each.check(1, values)


def test_pulls_that_wait_for_one_version_are_planned_together(policy, replica):
    replicas = [replica(f"r{n}") for n in range(3)]
    pulls = [each.start_pull(policy, version=1)[0] for each in replicas]
    for pull in pulls:
        waits_for(pull, "has not written")
    policy.write(1, ONE)
    size = sum(value.nbytes for value in ONE.values())
    for pull in pulls:
        result = pull.wait(WAIT)
        assert (result.bytes, [hop.bytes for hop in result.traffic]) == (3 * size, [size, size])


def test_one_bad_destination_does_not_fail_the_rest(connect, unique, policy, replica):
    good, serve = replica(), connect("serve")
    bad = AttachedSet(serve, unique("bad"), {**ONE, "extra": ONE["w0"], "more": ONE["w0"]})
    policy.write(1, ONE)
    copy = serve.copy(policy.name, [bad.name, good.name])
    with pytest.raises(tw.InputError, match="'extra', 'more'"):
        copy.wait(WAIT)
    assert copy.result.destinations[good.name] is None
    good.check(1, ONE)


@pytest.mark.parametrize("trainer", ["busy", "gone"])
def test_a_replica_serves_one_that_joins_later(policy, replica, trainer):
    policy.write(7, ONE)
    replica("early").pull(policy)
    late = replica("late", ranks=3, dim=0)
    if trainer == "gone":
        policy.close()
        assert late.pull(policy, version=7).traffic == []
    else:
        with policy.handles[0].write(8):
            policy.fill(0, TWO)
            assert late.pull(policy).traffic == []
    late.check(7, ONE)


def test_after_a_lossy_cast_a_replica_serves_only_that_dtype(policy, replica):
    policy.write(1, ONE)
    replica("early", dtype=ml_dtypes.bfloat16).pull(policy)
    policy.close()
    same = replica("same", dtype=ml_dtypes.bfloat16)
    same.pull(policy, version=1)
    same.check(1, ONE)
    with pytest.raises(tw.TensorwayError, match="gone"):
        replica("wide").pull(policy, version=1)


def test_a_resumed_trainer_cannot_pass_for_the_one_before(connect, policy, replica):
    policy.write(7, ONE)
    early, late = replica("early"), replica("late")
    early.pull(policy)
    policy.close()
    resumed = AttachedSet(connect("trainer"), policy.name, ONE, ranks=2)
    waits_for(late.start_pull(policy, version=7)[0], "has not written version 7")
    resumed.write(7, TWO)
    late.check(7, TWO)
    early.pull(policy)
    early.check(7, TWO)


def test_a_subset_changes_only_those_tensors_and_serves_only_them(policy, replica):
    rollout = replica()
    policy.write(1, ONE)
    rollout.pull(policy)
    policy.write(2, TWO)
    assert rollout.pull(policy, tensors=["w1"]).bytes == TWO["w1"].nbytes
    rollout.check(2, {"w0": ONE["w0"], "w1": TWO["w1"]})
    policy.close()
    late = replica("late")
    with pytest.raises(tw.TensorwayError, match="gone"):
        late.pull(policy, version=2)
    late.pull(policy, version=2, tensors="*1")
    late.check(2, {"w0": 0 * np.abs(ONE["w0"]), "w1": TWO["w1"]})


def test_after_runs_before_the_version_is_readable(policy, replica):
    rollout = replica(ranks=1, shared=False)
    entered, leave = threading.Event(), threading.Event()

    def double():
        entered.set()
        leave.wait(WAIT)
        rollout.arrays[0]["w0"] *= 2

    policy.write(1, ONE)
    (pull,) = rollout.start_pull(policy, after=double)
    assert entered.wait(WAIT)
    with pytest.raises(tw.WaitTimeoutError), rollout.handles[0].read(timeout=0.05):
        pass
    assert not pull.done()
    leave.set()
    rollout.check(1, {**ONE, "w0": 2 * ONE["w0"]})
    policy.close()
    with pytest.raises(tw.TensorwayError, match="gone"):
        replica("late").pull(policy, version=1)


@pytest.mark.parametrize("shared", [True, False])
def test_a_replica_named_as_the_source_serves_what_after_made(policy, replica, shared):
    rollout, late = replica(ranks=1, shared=shared), replica("late")
    policy.write(1, ONE)
    rollout.pull(policy, after=lambda: rollout.arrays[0]["w0"].fill(5))
    late.pull(rollout)
    late.check(1, {**ONE, "w0": np.full_like(ONE["w0"], 5)})


def test_a_failed_after_spoils_what_a_subset_cannot_mend(policy, replica):
    rollout = replica(ranks=1)
    policy.write(1, ONE)
    with pytest.raises(tw.TensorwayError, match="ZeroDivisionError"):
        rollout.pull(policy, after=lambda: 1 / 0)
    with pytest.raises(tw.TensorwayError, match="'w0' half written"):
        rollout.pull(policy, tensors=["w1"])
    rollout.pull(policy)
    rollout.check(1, ONE)


@pytest.mark.parametrize("dtype", [None, ml_dtypes.bfloat16])
def test_snapshots_keep_the_last_versions(connect, unique, replica, dtype):
    options = {"snapshots": 2, "snapshot_dtype": dtype, "shared": False}
    policy = AttachedSet(connect("trainer"), unique("policy"), ONE, ranks=2, **options)
    rollout = replica(dtype=dtype)
    for version, values in enumerate((ONE, TWO, THREE), start=1):
        policy.write(version, values)
    with policy.handles[0].write(4):
        policy.fill(0, ONE)
        rollout.pull(policy, version=2)
        rollout.check(2, TWO)
        rollout.pull(policy, min_version=2)
        rollout.check(3, THREE)
    with pytest.raises(tw.TensorwayError, match="gone"):
        rollout.pull(policy, version=1)
    waits_for(rollout.start_pull(policy, min_version=4)[0], "rank 1 of")


def test_suspend_stops_serving_and_resume_keeps_the_plan(policy, replica):
    rollout = replica()
    policy.write(1, ONE)
    assert rollout.pull(policy).planning_seconds > 0
    policy.write(2, TWO)
    for handle in (*policy.handles, *rollout.handles):
        handle.suspend()
    with pytest.raises(tw.InputError, match="suspended"):
        policy.write(3, THREE)
    for handle in rollout.handles:
        handle.resume()
    with pytest.raises(tw.TensorwayError, match="holds no version"):
        rollout.check(1, ONE)
    pull = rollout.start_pull(policy)[0]
    waits_for(pull, "is suspended")
    for handle in policy.handles:
        handle.resume()
    assert pull.wait(WAIT).planning_seconds == 0
    rollout.check(2, TWO)


def test_a_function_is_followed_to_new_storage(connect, unique):
    trainer, serve = connect("trainer"), connect("serve")
    source, target = {"w": np.zeros(6)}, {"w": serve.empty(6, "float64")}
    policy = trainer.attach(unique("policy"), lambda: source)
    rollout = serve.attach(unique("replica"), lambda: target)
    for version in range(3):
        with policy.write(version):
            source["w"] = np.arange(6.0) + version
        target["w"] = serve.empty(6, "float64")
        rollout.pull(policy.name).wait(WAIT)
        np.testing.assert_array_equal(target["w"], np.arange(6.0) + version)
    with policy.write(3):
        target["w"] = serve.empty(6, "float64")
    serve.copy(policy, rollout).wait(WAIT)
    with pytest.raises(tw.TensorwayError, match="were replaced"), rollout.read():
        pass


def test_a_transfer_can_be_awaited(policy, replica):
    async def pull():
        return await rollout.handles[0].pull(policy.name, verify=True)

    rollout = replica(ranks=1)
    policy.write(1, ONE)
    assert asyncio.run(pull()).verified
    rollout.check(1, ONE)


def test_with_snapshots_a_thread_may_write_inside_its_own_read(connect, unique):
    policy = AttachedSet(connect("trainer"), unique("policy"), ONE, snapshots=2)
    policy.write(1, ONE)
    with policy.handles[0].read():
        policy.write(2, TWO)
    policy.check(2, TWO)


def test_with_snapshots_a_trainer_resumed_without_its_version_cannot_be_read(connect, unique):
    policy = AttachedSet(connect("trainer"), unique("policy"), ONE, snapshots=2)
    policy.write(1, ONE)
    policy.handles[0].suspend()
    policy.handles[0].resume(keep_version=False)
    with pytest.raises(tw.TensorwayError, match="holds no version"):
        policy.check(1, ONE)
